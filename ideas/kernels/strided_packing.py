"""Strided blocks in a GPU's memory, packed into one dense message.

The study `tempi` uses it.
"""

from typing import Literal

from roofcast import InputError

from ...estimators.kernel.constants import kernel_constants
from ...models.hardware.tiers import load_tier, port_bytes_per_s
from .. import Count, Figures, GpuSetup
from .._rows import SECTOR_BYTES, Rows


class Setup(GpuSetup):
    """A message made of blocks that start `pitch_bytes` apart."""

    message_bytes: Count
    block_bytes: Count
    pitch_bytes: Count
    packing: Literal["on_gpu", "staged", "zero_copy", "row_by_row"] = "on_gpu"


def run(setup: Setup) -> Figures:
    """Return the seconds of every way of packing, and the speed of the chosen one.

    The message ends up on the GPU for `on_gpu` and `row_by_row`, and otherwise in host memory.
    """
    if setup.block_bytes > min(setup.pitch_bytes, setup.message_bytes):
        raise InputError("block_bytes exceeds pitch_bytes or message_bytes. Lower it.")
    rows = Rows(setup.message_bytes / setup.block_bytes, setup.block_bytes, setup.pitch_bytes)
    device = setup.device
    kernel = kernel_constants(setup.constants, "elementwise/16bit", device)
    call_s = load_tier("host", device, ()).latency_us * 1e-6
    moved_bytes = rows.blocks(SECTOR_BYTES) * SECTOR_BYTES + rows.size_bytes
    memory_s = moved_bytes / (kernel.memory * device.bytes_per_s)
    link_s = rows.size_bytes / port_bytes_per_s(device, "host")
    times_s = {
        "on_gpu_s": call_s + kernel.launch_s + memory_s,
        "staged_s": 2 * call_s + kernel.launch_s + memory_s + link_s,
        "zero_copy_s": call_s + kernel.launch_s + max(memory_s, link_s),
        "row_by_row_s": rows.count * call_s + memory_s,
    }
    return times_s | {"bytes_per_s": setup.message_bytes / times_s[f"{setup.packing}_s"]}
