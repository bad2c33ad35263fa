"""Picks a calibration's constants for a device and an engine, and borrows where it has none."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...models.base.ops import EXCHANGE_KERNELS, Collective, Floats, Op
from ...models.hardware.devices import Device, catalogue
from ...models.hardware.edits import base_device
from ...models.records.calibration import (
    ANY_KERNEL,
    LATER_KERNELS,
    POOLED,
    Calibration,
    Constants,
    DeviceFactors,
    EngineOverheads,
    KernelConstants,
    PowerShares,
    TrainerConstants,
    library_entry,
)
from ...models.records.error_model import Evidence, Groups
from ...models.serving.engines import EngineSpec
from .borrowing import borrowed_constants
from .relatives import architecture_key, base_architecture, catalogued, in_order, microarchitecture

NEW_GPU = "new GPU"  # Under this key, a user's kernel rows name their GPU if no fit had seen it.
_ROWS_TO_KNOW = 30  # With so many such rows, it counts as measured.
# Where nobody measured a variant or a kind of kernel, the one most like it stands in.
_NEXT_VARIANT = {
    "fp8_block": "fp8",
    "int8": "fp8",
    "fp4": "fp8",
    "weights4": "weights8",
    "xgmi": "nvlink",
    "network": "nvlink",
    "host": "pcie",
}
_NEXT_KIND = {
    "elementwise": "gemm",
    "map": "gemm",
    "norm": "gemm",
    "conv": "gemm",
    "mamba2_decode": "delta_rule_decode",
    "mamba2_prefill": "delta_rule_prefill",
    "indexer_scores_decode": "gemm",  # Like a GEMM of few rows, it streams one operand once.
    "engine_all_reduce": "all_reduce",
}


class Library(NamedTuple):
    """A library of kernels, such as vllm, trtllm, nccl or torch."""

    name: str = ""
    version: str = ""


def library_key(library: Library, op: Op) -> str:
    """Return the name under which a library's constants for an operator are stored."""
    return library.name if isinstance(op, Collective) else f"{library.name} {op.dtype}"


def device_key(device: Device) -> str:
    """Return the name under which a device's constants are stored.

    A user's device that only shares its id with a shipped one gets no credit for that one's rows.
    """
    device = base_device(device)
    return device.id if catalogue().get(device.id) == device else f"own {device.id}"


def kernel_constants(
    calibration: Calibration, name: str, device: Device, library: str = ""
) -> KernelConstants:
    """Return the constants of the kernel `name`, such as "gemm/fp8", on a device.

    They are those of `library` if it was measured on any GPU, and otherwise those of the fastest.
    """
    device = base_device(device)
    kind, variant = name.split("/")
    if kind == "sparse_attention_decode":
        # It was timed only within a layer that nothing had compiled. That layer's floor is mostly
        # small kernels, which an engine fuses.
        dense = kernel_constants(calibration, f"latent_attention_decode/{variant}", device)
        layer = kernel_constants(calibration, f"sparse_layer_decode/{variant}", device)
        return layer._replace(launch_s=min(layer.launch_s, dense.launch_s))
    found = _nearest_constants(calibration, kind, variant, device, library)
    if variant in ("pcie", "host") and not _has_kin(calibration.kernels.get(name, {}), device):
        # Another architecture's PCIe latency is no reason to beat this one's own NVLink.
        nvlink = _nearest_constants(calibration, kind, "nvlink", device, library)
        return found._replace(
            launch_s=max(found.launch_s, nvlink.launch_s), wave_s=max(found.wave_s, nvlink.wave_s)
        )
    return found


def _has_kin(by_device: Mapping[str, Constants], device: Device) -> bool:
    """Tell whether this device, or another of its microarchitecture, has constants in a table."""
    measured = map(microarchitecture, catalogued(by_device))
    return device_key(device) in by_device or microarchitecture(device) in measured


def _nearest_constants(
    calibration: Calibration, kind: str, variant: str, device: Device, library: str
) -> KernelConstants:
    """Try ever less similar kernels, until one was measured on this or any other GPU."""
    entries = [library_entry(f"{kind}/{variant}", library)]
    next_kind = "all_to_all" if kind.startswith(EXCHANGE_KERNELS) else _NEXT_KIND.get(kind)
    for stand_in in (kind, next_kind):
        trial: str | None = variant
        while trial and f"{stand_in}/{trial}" not in calibration.kernels:
            trial = _NEXT_VARIANT.get(trial)
        entries += [f"{stand_in}/{trial}", f"{stand_in}/16bit"]
    for entry in entries:
        by_device = calibration.kernels.get(entry, {})
        if own := by_device.get(device_key(device)):
            return KernelConstants(**own)
        if donors := {gpu: KernelConstants(**by_device[gpu.id]) for gpu in catalogued(by_device)}:
            return borrowed_constants(entry.partition(" ")[0], donors, device)
    return KernelConstants()


def _own_kernel_rows(calibration: Calibration) -> list[Evidence]:
    return calibration.errors["kernels"].evidence if "kernels" in calibration.errors else []


def kernel_groups(calibration: Calibration, entry: str, device: Device) -> Groups:
    """Return the groups of an entry of `Calibration.kernels` on a device, in its model of error.

    A level that a fit has measured has no group. One that only a user has measured keeps it.
    """
    own = {site.groups.get("device") for site in _own_kernel_rows(calibration)}
    barely = calibration.barely_measured.get(entry, ())
    fitted = {
        gpu: constants
        for gpu, constants in calibration.kernels.get(entry, {}).items()
        if f"{entry} on {gpu}" not in own and gpu not in barely
    }
    key = device_key(device)
    kind = microarchitecture(device) or key
    return {
        "architecture": None if _has_kin(fitted, device) else f"{entry} on {kind}",
        "device": None if key in fitted else f"{entry} on {key}",
        "site": f"{entry} on {key}",
    }


def measured_devices(calibration: Calibration) -> set[str]:
    """Return the keys of the devices with enough rows of kernels or of serving."""
    rows: Counter[str | None] = Counter()
    for site in _own_kernel_rows(calibration):
        rows[site.groups.get(NEW_GPU)] += site.runs
    few = [gpu for gpu, count in rows.items() if count < _ROWS_TO_KNOW]
    # A few layers' kernels say little about the GEMMs that take most of a step.
    usual = (own for name, own in calibration.kernels.items() if not name.startswith(LATER_KERNELS))
    named = set(calibration.pace).union(*usual)
    return named.difference(few, calibration.barely_measured.get(ANY_KERNEL, ()))


def is_architecture_measured(calibration: Calibration, device: Device) -> bool:
    """Tell whether one of `measured_devices` is a shipped GPU of this device's architecture."""
    measured = catalogued(measured_devices(calibration))
    return base_architecture(device) in map(base_architecture, measured)


def _narrowest(by_device: Mapping[str, Constants], device: Device) -> Constants:
    """Return a table's entry for the device, or else its architecture's, or else the pooled one."""
    own = by_device.get(device_key(device))
    return own or by_device.get(architecture_key(by_device, device)) or by_device.get(POOLED, {})


def _ordered_factors(
    by_device: Mapping[str, Constants], device: Device, usual: Constants, names: Sequence[str]
) -> Floats:
    """Return a device's own factors on time, or the usual ones held between measured GPUs'."""

    def values(factors: Constants) -> Floats:
        return np.array([factors.get(name, 1.0) for name in names])

    if own := by_device.get(device_key(device)):
        return values(own)
    measured = {gpu: values(by_device[gpu.id]) for gpu in catalogued(by_device)}
    return in_order(values(usual), device, measured)


def device_factors(calibration: Calibration, device: Device) -> DeviceFactors:
    """Return how much longer each resource takes inside a model than in kernel benchmarks."""
    usual = _narrowest(calibration.pace, device)
    factors = _ordered_factors(calibration.pace, device, usual, DeviceFactors._fields)
    return DeviceFactors(*factors.tolist())


def training_device_factors(calibration: Calibration, device: Device) -> Floats:
    """Return the device's factor on each of `TrainerConstants`, beyond its architecture's."""
    return _ordered_factors(calibration.training, device, {}, TrainerConstants._fields)


def power_shares(calibration: Calibration, device: Device) -> PowerShares:
    """Return the shares of its rated power that a device draws for each activity."""
    return PowerShares(**_narrowest(calibration.power, device))


def overheads_version(calibration: Calibration, engine: EngineSpec) -> str:
    """Return whose overheads stand for a version's: its own, its generation's, or the engine's.

    A neighbouring version predicts worse than the generation, as it may have a fault of its own.
    """
    known = calibration.overheads.get(engine.name, {})
    return next((key for key in (engine.version, engine.generation) if key in known), POOLED)


def port_key(engine: EngineSpec, device: Device) -> str | None:
    """Name an engine's port to another vendor, such as "sglang on AMD", or return None on CUDA.

    A port runs other kernels, whose faults are not the device's.
    """
    if engine.backend == "vulkan":  # It runs the same shaders on every vendor's GPUs.
        return f"{engine.name} with Vulkan"
    if device.vendor in ("NVIDIA", ""):
        return None
    return " ".join(filter(None, (engine.name, engine.generation, "on", device.vendor)))


def engine_overheads(
    calibration: Calibration, engine: EngineSpec, device: Device
) -> EngineOverheads:
    """Return the overheads of an engine's version, times the factors of its port."""
    versions = calibration.overheads.get(engine.name) or calibration.overheads.get(POOLED, {})
    own = EngineOverheads(**versions.get(overheads_version(calibration, engine), {}))
    port = calibration.ports.get(port_key(engine, device) or "") or _usual_port(calibration, device)
    return own._replace(**{key: getattr(own, key) * factor for key, factor in port.items()})


def _usual_port(calibration: Calibration, device: Device) -> Constants:
    """Assume that an unmeasured port lies halfway from CUDA to the vendor's other ports.

    Each factor is the square root of the geometric mean of theirs.
    """
    kin = [port for key, port in calibration.ports.items() if key.endswith(f" on {device.vendor}")]
    names = EngineOverheads._fields if kin else ()
    return {
        name: math.prod(port.get(name, 1) for port in kin) ** (0.5 / len(kin)) for name in names
    }
