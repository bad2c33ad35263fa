"""Picks a calibration's constants for a device and an engine, borrowing where it has none."""

from collections.abc import Mapping, Sequence

import numpy as np

from ...models.base.ops import Floats
from ...models.hardware.devices import Device, catalogue
from ...models.hardware.edits import base_device
from ...models.records.calibration import (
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
from ...models.serving.engines import Engine
from .borrowing import borrowed
from .relatives import architecture_key, in_order, microarchitecture

ASSUMED_SPREAD = (0.5, 2.0)  # where a calibration has too few rows to measure one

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
_PCIE_VARIANTS = ("pcie", "host")
_NEXT_KIND = {
    "elementwise": "gemm",
    "map": "gemm",
    "norm": "gemm",
    "conv": "gemm",
    "engine_all_reduce": "all_reduce",
}


def device_key(device: Device) -> str:
    """A user's device that only shares an id with a shipped one gets no credit for its rows."""
    return device.id if catalogue().get(device.id) == base_device(device) else f"own {device.id}"


def kernel_constants(
    calibration: Calibration, name: str, device: Device, library: str = ""
) -> KernelConstants:
    """In this library, if it was measured anywhere; otherwise in the fastest."""
    device = base_device(device)
    found = _kernel(calibration, name, device, library)
    kind, variant = name.split("/")
    if variant in _PCIE_VARIANTS and not _has_kin(calibration.kernels.get(name, {}), device):
        # Another architecture's PCIe latency is no reason to beat this one's own NVLink.
        nvlink = _kernel(calibration, f"{kind}/nvlink", device, library)
        return found._replace(
            launch_s=max(found.launch_s, nvlink.launch_s), wave_s=max(found.wave_s, nvlink.wave_s)
        )
    return found


def _has_kin(by_device: Mapping[str, Constants], device: Device) -> bool:
    """Whether this device, or another of its microarchitecture, has constants in a table."""
    kin = {microarchitecture(catalogue()[key]) for key in by_device if key in catalogue()}
    return device_key(device) in by_device or microarchitecture(device) in kin


def _kernel(calibration: Calibration, name: str, device: Device, library: str) -> KernelConstants:
    kind, variant = name.split("/")
    entries = [library_entry(name, library)]
    for stand_in in (kind, _NEXT_KIND.get(kind)):
        trial: str | None = variant
        while trial and f"{stand_in}/{trial}" not in calibration.kernels:
            trial = _NEXT_VARIANT.get(trial)
        entries += [f"{stand_in}/{trial}", f"{stand_in}/16bit"]
    for entry in entries:
        by_device = calibration.kernels.get(entry, {})
        if own := by_device.get(device_key(device)):
            return KernelConstants(**own)
        if found := borrowed(entry.partition(" ")[0], by_device, device):
            return found
    return KernelConstants()


def is_well_measured(calibration: Calibration, key: str, device: Device) -> bool:
    """Whether this entry of `kernels` rests on enough rows from the device itself."""
    own, by_device = device_key(device), calibration.kernels.get(key, {})
    return own in by_device and own not in calibration.barely_measured.get(key, ())


def _of_device(by_device: Mapping[str, Constants], device: Device) -> Constants:
    own = by_device.get(device_key(device))
    return own or by_device.get(architecture_key(by_device, device)) or by_device.get(POOLED, {})


def _ordered_factors(
    by_device: Mapping[str, Constants], device: Device, usual: Constants, names: Sequence[str]
) -> Floats:
    """A device's own factors on time, or else the usual ones, in order with measured GPUs'."""

    def values(factors: Constants) -> Floats:
        return np.array([factors.get(name, 1.0) for name in names])

    if own := by_device.get(device_key(device)):
        return values(own)
    measured = {key: values(own) for key, own in by_device.items() if key in catalogue()}
    return in_order(values(usual), device, measured)


def device_factors(calibration: Calibration, device: Device) -> DeviceFactors:
    usual = _of_device(calibration.pace, device)
    return DeviceFactors(
        *_ordered_factors(calibration.pace, device, usual, DeviceFactors._fields).tolist()
    )


def training_device_factors(calibration: Calibration, device: Device) -> Floats:
    """The device's factor on each constant of `TrainerConstants`, beside that of its architecture."""
    return _ordered_factors(calibration.training, device, {}, TrainerConstants._fields)


def power_shares(calibration: Calibration, device: Device) -> PowerShares:
    return PowerShares(**_of_device(calibration.power, device))


def overheads_version(calibration: Calibration, engine: Engine) -> str:
    """Whose overheads stand for this version's: its own, its generation's, or the engine's.

    A neighbouring version predicts worse than the generation, as it may have a fault of its own.
    """
    known = calibration.overheads.get(engine.name, {})
    return next((key for key in (engine.version, engine.generation) if key in known), POOLED)


def port_key(engine: Engine, device: Device) -> str | None:
    """Off CUDA an engine runs other kernels, whose faults are not the device's."""
    if device.vendor in ("NVIDIA", ""):
        return None
    return " ".join(filter(None, (engine.name, engine.generation, "on", device.vendor)))


def engine_overheads(calibration: Calibration, engine: Engine, device: Device) -> EngineOverheads:
    versions = calibration.overheads.get(engine.name) or calibration.overheads.get(POOLED, {})
    own = EngineOverheads(**versions.get(overheads_version(calibration, engine), {}))
    port = calibration.ports.get(port_key(engine, device) or "") or _usual_port(calibration, device)
    return own._replace(**{key: getattr(own, key) * factor for key, factor in port.items()})


def _usual_port(calibration: Calibration, device: Device) -> Constants:
    """One that nobody measured is assumed to lie halfway to the vendor's others."""
    kin = [port for key, port in calibration.ports.items() if key.endswith(f" on {device.vendor}")]
    logs = np.log([[port.get(name, 1) for name in EngineOverheads._fields] for port in kin])
    return EngineOverheads(*np.exp(logs.mean(axis=0) / 2).tolist())._asdict() if kin else {}
