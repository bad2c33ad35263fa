"""Engines' overheads, and devices' pace and power, from counted serving runs."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from ..estimators.constants import POOLED
from ..estimators.parts import KINDS
from ..models.calibration import Calibration, Constants, Overheads, Pace, Power
from ..models.devices import Device
from ..models.engines import UNKNOWN_VERSION, Engine
from ..models.ops import Floats
from .levels import Level, Terms, fit_levels
from .observations import Observation, Stack

# How far a log constant usually lies from its parent's: over all engines, by engine, by
# generation, by version; and over all devices, by architecture, by device.
_HOST_SPREADS = (1.0, 1.0, 0.7, 0.4)
_KERNEL_SPREADS = (0.2, 0.25, 0.15, 0.1)
_PACE_SPREADS = (0.0, 0.15, 0.15)
_POWER_SPREADS = (0.4, 0.15, 0.15)
_WELL_MEASURED_LATENCIES = 40
_WELL_MEASURED_SHAPES = 2


def _engine_keys(engine: Engine) -> list[Hashable | None]:
    is_known = engine.version != UNKNOWN_VERSION
    generation = ("generation", engine.name, engine.generation) if engine.generation else None
    version = ("version", engine.name, engine.version) if is_known else None
    return ["engines", ("engine", engine.name), generation, version]


def _device_keys(device: Device) -> list[Hashable | None]:
    return ["devices", ("architecture", device.architecture), ("device", device.id)]


def _levels(keys: list[list[Hashable | None]], spreads: Sequence[Floats]) -> list[Level]:
    return [Level(*level) for level in zip(zip(*keys, strict=True), spreads, strict=True)]


def _summed(terms: Terms, keys: Sequence[Hashable | None], start: Floats) -> list[float]:
    return list(map(float, start * np.exp(sum(terms[key] for key in keys if key is not None))))


def _by_device(
    terms: Terms, devices: set[Device], start: Floats, names: tuple[str, ...]
) -> dict[str, Constants]:
    table = {}
    for device in devices:
        for depth, label in enumerate((POOLED, device.architecture, device.id), 1):
            values = _summed(terms, _device_keys(device)[:depth], start)[-len(names) :]
            table[label] = dict(zip(names, values, strict=True))
    return table


def fit_serving(calibration: Calibration, observations: Sequence[Observation]) -> Calibration:
    """The kernel constants stay as they are. Power is fitted last, on the fitted times."""
    if timed := [o for o in observations if o.figure != "power"]:
        calibration = _fit_times(calibration, Stack(timed))
    if powered := [o for o in observations if o.figure == "power"]:
        calibration = _fit_power(calibration, Stack(powered))
    return calibration


def _fit_times(calibration: Calibration, stack: Stack) -> Calibration:
    servers = [o.server for o in stack.observations]
    names = (*Overheads._fields, *(f"pace_{name}" for name in Pace._fields))
    is_host = np.array([name.endswith("_s") for name in names])
    is_kernel = np.isin(names, (*KINDS, "launch"))
    engine_spreads = [
        h * is_host + k * is_kernel for h, k in zip(_HOST_SPREADS, _KERNEL_SPREADS, strict=True)
    ]
    pace_spreads = [spread * ~(is_host | is_kernel) for spread in _PACE_SPREADS]
    levels = [
        *_levels([_engine_keys(s.engine) for s in servers], engine_spreads),
        *_levels([_device_keys(s.device) for s in servers], pace_spreads),
    ]
    start = np.array([*Overheads(), *Pace()])
    terms = fit_levels(
        lambda c: np.log(stack.times_s(c) / stack.measured), stack.weights, start, levels
    )

    overheads: dict[str, dict[str, Constants]] = defaultdict(dict)
    for engine in {(s.engine.name, s.engine.version): s.engine for s in servers}.values():
        keys = _engine_keys(engine)
        labels = {(POOLED, POOLED): keys[:1], (engine.name, POOLED): keys[:2]}
        if engine.version != UNKNOWN_VERSION:
            labels[engine.name, engine.version] = keys
        for (name, version), chain in labels.items():
            overheads[name][version] = dict(
                zip(Overheads._fields, _summed(terms, chain, start), strict=False)
            )
    return replace(
        calibration,
        overheads=dict(overheads),
        well_measured=_well_measured(stack.observations),
        pace=_by_device(terms, {s.device for s in servers}, start, Pace._fields),
    )


def _well_measured(observations: Sequence[Observation]) -> dict[str, list[str]]:
    """Versions with enough figures, of more than one model, to stand in for their neighbours."""
    by_version: dict[tuple[str, str], list[Observation]] = defaultdict(list)
    for o in observations:
        by_version[o.server.engine.name, o.server.engine.version].append(o)
    versions: dict[str, list[str]] = defaultdict(list)
    for (name, version), own in sorted(by_version.items()):
        is_varied = len({o.shape for o in own}) >= _WELL_MEASURED_SHAPES
        if version != UNKNOWN_VERSION and is_varied and len(own) >= _WELL_MEASURED_LATENCIES:
            versions[name].append(version)
    return dict(versions)


def _fit_power(calibration: Calibration, stack: Stack) -> Calibration:
    devices, timing = [o.server.device for o in stack.observations], stack.timing(calibration)
    start = np.array(Power())
    spreads = [np.full(len(start), spread) for spread in _POWER_SPREADS]
    terms = fit_levels(
        lambda power: np.log(stack.power_shares(timing, power) / stack.measured),
        stack.weights,
        start,
        _levels([_device_keys(device) for device in devices], spreads),
    )
    return replace(calibration, power=_by_device(terms, set(devices), start, Power._fields))
