"""Small steps that several ideas take."""

from collections.abc import Mapping
from typing import Any

from ..models.base.errors import InputError
from ..models.hardware.devices import Device

KernelRow = dict[str, int | str]  # of a kernels table


def gemm_row(m: int, k: int, n: int, batch: int = 1, calls: int = 1) -> KernelRow:
    return {"op": "gemm", "dtype": "fp32", "m": m, "k": k, "n": n, "batch": batch, "calls": calls}


def bottleneck(parts: Mapping[str, float]) -> str:
    return max(parts, key=parts.__getitem__)


def speed_of_light(roofs_s: Mapping[str, float]) -> dict[str, Any]:
    return {"bound_us": 1e6 * max(roofs_s.values()), "bound_by": bottleneck(roofs_s)}


def clock_hz(device: Device) -> float:
    if device.boost_mhz is None:
        raise InputError(f"{device.id} has no clock. Add boost_mhz to a device file.")
    return 1e6 * device.boost_mhz
