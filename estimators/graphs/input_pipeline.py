"""The time to gather scattered rows. No measurement was fitted: all constants here are assumed."""

from dataclasses import replace
from typing import NamedTuple

from ...models.graphs.input_pipeline import LINE_BYTES, SECTOR_BYTES, FeedConfig, Packing, Rows
from ...models.hardware.devices import Device
from ...models.hardware.tiers import BANDWIDTH_EFFICIENCY, TierEdits, load_tier, port_bytes_per_s
from ...models.records.calibration import Calibration
from ..kernel import constants
from ..kernel.work import FRESH_BLOCK_BYTES

_HEADER_BYTES = 24  # A PCIe packet has this header, with its framing.
_ROUND_TRIP_S = 1.5e-6
_IN_FLIGHT_PER_GB_S = 16  # PCIe 3 has tags for 256 requests in flight, at its 16 GB/s.
_THREAD_BYTES_PER_S = 10e9  # One CPU thread copies this fast.
_THREAD_ROW_S = 100e-9  # The start of each row misses the CPU's caches and TLB.
_FAULT_S_PER_BYTE = 1e-6 / 4096  # Each fresh page takes a fault.
_HOST_LINE_BYTES = 64
_DRIVE_BLOCK_BYTES = 512
_DRIVE_READS_PER_S = 1.5e6


class FetchTime(NamedTuple):
    """The seconds of each stage of a fetch. The stages run one after the other."""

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
) -> FetchTime:
    """Return the time to fetch rows through the GPUs' caches. A local hit is taken to be free."""
    missed = replace(rows, count=rows.count * (1 - feed.hit_share(table_bytes)))
    peer_s = rows.size_bytes * feed.peer_share(table_bytes) / port_bytes_per_s(device, "peer")
    return uncached_time(missed, feed, device, edits)._replace(peer_s=peer_s)


def uncached_time(rows: Rows, feed: FeedConfig, device: Device, edits: TierEdits = ()) -> FetchTime:
    """Return the time to bring rows from the host or its drives into a GPU."""
    host = load_tier("host", device, edits)
    call_s = host.latency_us * 1e-6
    host_bytes_per_s = host.internal_bytes_per_s / feed.gpus
    link_bytes_per_s = min(port_bytes_per_s(device, "host"), host_bytes_per_s)
    network_s = rows.size_bytes * feed.remote_share / port_bytes_per_s(device, "network")
    drive_s = _drives_s(rows, feed, device, edits)
    cpu_s = 0.0
    if feed.method in ("zero_copy", "aligned"):
        link_s = max(
            _requests_s(rows, feed.method == "aligned", device), rows.size_bytes / link_bytes_per_s
        )
        link_s = max(link_s - drive_s, 0)  # A drive writes straight into the GPU.
    elif feed.method == "row_by_row":
        link_s = max(rows.count - 1, 0) * call_s + rows.size_bytes / link_bytes_per_s
    else:
        cpu_s = _gather_s(rows, feed, host_bytes_per_s)
        if feed.method == "pageable":  # The driver copies it to a pinned buffer, on one thread.
            link_bytes_per_s = min(link_bytes_per_s, _THREAD_BYTES_PER_S)
        link_s = rows.size_bytes / link_bytes_per_s
    return FetchTime(drive_s, cpu_s, network_s, call_s + link_s)


def _gather_s(rows: Rows, feed: FeedConfig, host_bytes_per_s: float) -> float:
    """Time the CPU's gather, which reads whole lines, also of the buffer that it writes."""
    work_s = rows.count * _THREAD_ROW_S + rows.size_bytes / _THREAD_BYTES_PER_S
    if feed.method == "pageable" and rows.size_bytes >= FRESH_BLOCK_BYTES:
        work_s += rows.size_bytes * _FAULT_S_PER_BYTE
    moved_bytes = rows.blocks(_HOST_LINE_BYTES) * _HOST_LINE_BYTES + 2 * rows.size_bytes
    return max(work_s * feed.gpus / feed.threads, moved_bytes / host_bytes_per_s)


def _requests_s(rows: Rows, is_aligned: bool, device: Device) -> float:
    """Time zero-copy reads. A request for less than a line still pays a header and a tag."""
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
    """Return the seconds that a caller waits to pack strided rows of a GPU's memory densely.

    The buffer is on the GPU for `on_gpu` and `row_by_row`, and otherwise in host memory.
    """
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
