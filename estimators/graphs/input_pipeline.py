"""The time to gather scattered rows. No measurement was fitted: all constants here are assumed."""

from dataclasses import replace
from typing import NamedTuple

from ...models.graphs.input_pipeline import LINE_BYTES, SECTOR_BYTES, FeedConfig, Packing, Rows
from ...models.hardware.devices import Device
from ...models.hardware.tiers import BANDWIDTH_EFFICIENCY, TierEdits, load_tier, port_bytes_per_s
from ...models.records.calibration import Calibration
from ..kernel import constants
from ..kernel.work import FRESH_BLOCK_BYTES

_HEADER_BYTES = 24  # of a PCIe packet, with its framing
_ROUND_TRIP_S = 1.5e-6
_IN_FLIGHT_PER_GB_S = 16  # requests: PCIe 3 has 256 tags for its 16 GB/s
_THREAD_BYTES_PER_S = 10e9  # that one CPU thread copies
_THREAD_ROW_S = 100e-9  # a miss in its caches and TLB, where a row starts
_FAULT_S_PER_BYTE = 1e-6 / 4096  # for a fresh page
_HOST_LINE_BYTES = 64
_DRIVE_BLOCK_BYTES = 512
_DRIVE_READS_PER_S = 1.5e6


class Move(NamedTuple):
    """Seconds by stage, one after the other."""

    drive_s: float = 0
    cpu_s: float = 0
    network_s: float = 0
    link_s: float = 0
    peer_s: float = 0

    @property
    def total_s(self) -> float:
        return sum(self)


def fetch_time(
    rows: Rows, table_bytes: float, feed: FeedConfig, device: Device, edits: TierEdits = ()
) -> Move:
    """Through the GPUs' caches. A hit on the GPU itself is taken to be free."""
    missed = replace(rows, count=rows.count * (1 - feed.hit_share(table_bytes)))
    peer_s = rows.size_bytes * feed.peer_share(table_bytes) / port_bytes_per_s(device, "peer")
    return move(missed, feed, device, edits)._replace(peer_s=peer_s)


def move(rows: Rows, feed: FeedConfig, device: Device, edits: TierEdits = ()) -> Move:
    host = load_tier("host", device, edits)
    call_s, host_bytes_per_s = host.latency_us * 1e-6, host.internal_bytes_per_s / feed.gpus
    link_bytes_per_s = min(port_bytes_per_s(device, "host"), host_bytes_per_s)
    network_s = rows.size_bytes * feed.remote_share / port_bytes_per_s(device, "network")
    drive_s, cpu_s = _drives_s(rows, feed, device, edits), 0.0
    if feed.method in ("zero_copy", "aligned"):
        link_s = max(
            _requests_s(rows, feed.method == "aligned", device), rows.size_bytes / link_bytes_per_s
        )
        link_s = max(link_s - drive_s, 0)  # a drive writes straight into the GPU
    elif feed.method == "row_by_row":
        link_s = max(rows.count - 1, 0) * call_s + rows.size_bytes / link_bytes_per_s
    else:
        cpu_s = _gather_s(rows, feed, host_bytes_per_s)
        if feed.method == "pageable":  # the driver copies it to a pinned buffer, on one thread
            link_bytes_per_s = min(link_bytes_per_s, _THREAD_BYTES_PER_S)
        link_s = rows.size_bytes / link_bytes_per_s
    return Move(drive_s, cpu_s, network_s, call_s + link_s)


def _gather_s(rows: Rows, feed: FeedConfig, host_bytes_per_s: float) -> float:
    """The host reads whole lines, and reads each line of the buffer before it writes it."""
    work_s = rows.count * _THREAD_ROW_S + rows.size_bytes / _THREAD_BYTES_PER_S
    if feed.method == "pageable" and rows.size_bytes >= FRESH_BLOCK_BYTES:
        work_s += rows.size_bytes * _FAULT_S_PER_BYTE
    moved_bytes = rows.blocks(_HOST_LINE_BYTES) * _HOST_LINE_BYTES + 2 * rows.size_bytes
    return max(work_s * feed.gpus / feed.threads, moved_bytes / host_bytes_per_s)


def _requests_s(rows: Rows, is_aligned: bool, device: Device) -> float:
    """Whole lines go as fast as a bulk copy. Smaller requests pay as much header, and a tag."""
    count, payload_bytes = rows.requests(is_aligned)
    lines = (payload_bytes + count * _HEADER_BYTES) / (LINE_BYTES + _HEADER_BYTES)
    in_flight = _IN_FLIGHT_PER_GB_S * device.host_link_gb_s
    wire_s = lines * LINE_BYTES / port_bytes_per_s(device, "host")
    return max(wire_s, count * _ROUND_TRIP_S / in_flight)


def _drives_s(rows: Rows, feed: FeedConfig, device: Device, edits: TierEdits) -> float:
    if not feed.drives:
        return 0
    drive = load_tier("nvme", device, edits)
    read_bytes = rows.blocks(_DRIVE_BLOCK_BYTES) * _DRIVE_BLOCK_BYTES
    one_s = max(
        read_bytes / drive.link_bytes_per_s,
        rows.count / (BANDWIDTH_EFFICIENCY * _DRIVE_READS_PER_S),
    )
    return drive.latency_us * 1e-6 + one_s * feed.gpus / feed.drives


def pack_s(rows: Rows, packing: Packing, device: Device, calibration: Calibration) -> float:
    """Of strided rows in a GPU's memory: into a dense buffer there (`on_gpu`, `row_by_row`), or
    in host memory. The caller waits for it."""
    kernel = constants.kernel_constants(calibration, "elementwise/16bit", device)
    call_s = load_tier("host", device, ()).latency_us * 1e-6
    moved_bytes = rows.blocks(SECTOR_BYTES) * SECTOR_BYTES + rows.size_bytes
    memory_s = moved_bytes / (kernel.memory * device.bytes_per_s)
    link_s = rows.size_bytes / port_bytes_per_s(device, "host")
    return {
        "on_gpu": call_s + kernel.launch_s + memory_s,
        "staged": 2 * call_s + kernel.launch_s + memory_s + link_s,
        "zero_copy": call_s + kernel.launch_s + max(memory_s, link_s),
        "row_by_row": rows.count * call_s + memory_s,
    }[packing]
