"""Small steps that several ideas take."""

from collections.abc import Mapping

from ..models.base.errors import InputError
from ..models.hardware.devices import Device

KernelRow = dict[str, int | str]  # a row of the table of kernels that `roofcast.bound` takes


def gemm_row(m: int, k: int, n: int, batch: int = 1, calls: int = 1) -> KernelRow:
    """Return a row for fp32 GEMMs of an m x k by a k x n matrix, `batch` of them in each call."""
    return {"op": "gemm", "dtype": "fp32", "m": m, "k": k, "n": n, "batch": batch, "calls": calls}


def bottleneck(parts: Mapping[str, float]) -> str:
    """Return the name of the largest part."""
    return max(parts, key=parts.__getitem__)


def speed_of_light(roofs_s: Mapping[str, float]) -> dict[str, float | str]:
    """Return the least time of a kernel that works on all its roofs at once, and the slowest."""
    return {"bound_us": 1e6 * max(roofs_s.values()), "bound_by": bottleneck(roofs_s)}


def clock_hz(device: Device) -> float:
    """Return the GPU's boost clock."""
    if device.boost_mhz is None:
        raise InputError(f"{device.id} has no clock. Add boost_mhz to a device file.")
    return 1e6 * device.boost_mhz
