"""Engines' overheads, and devices' pace and power, from counted serving runs.

They are fitted together, since power tells a busy GPU from one that waits for its host.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from ..estimators.constants import device_key
from ..models.calibration import POOLED, Calibration, Constants, Overheads, Pace, Power
from ..models.deployment import Server
from ..models.engines import UNKNOWN_VERSION
from ..models.ops import Floats
from .folds import balanced_weights
from .levels import Level, Terms, fit_levels
from .observations import OVERHEADS, PACE, POWER, START, Observation, Stack

# How far the log of a constant usually lies from its parent's, at each level: over all engines,
# by engine, by generation and by version; over all devices, by architecture and by device.
_HOST_SPREADS = (1.0, 1.0, 0.7, 0.5)
_KERNEL_SPREADS = (0.2, 0.2, 0.12, 0.07)
_UNBENCHMARKED_SPREADS = (0.7, 0.7, 0.5, 0.5)  # kernels that the kernel rows say little about
_UNBENCHMARKED = ("sampling", "collective_through_host")
_PACE_SPREADS = (0.0, 0.15, 0.15)
_POWER_SPREADS = (0.4, 0.15, 0.15)
_ROW_WEIGHT = 4.0
_WELL_MEASURED_FIGURES = 60

Keys = list[Hashable | None]


def _keys(server: Server) -> tuple[Keys, Keys]:
    """The engine's and the device's groups, from the widest level to the narrowest."""
    engine, device = server.engine, server.device
    generation = ("generation", engine.name, engine.generation) if engine.generation else None
    version = (
        None if engine.version == UNKNOWN_VERSION else ("version", engine.name, engine.version)
    )
    return (
        ["engines", ("engine", engine.name), generation, version],
        ["devices", ("architecture", device.architecture), ("device", device_key(device))],
    )


def _spreads() -> Floats:
    """[level, constant]. Engines' levels move only overheads, and devices' the rest."""
    spreads = np.zeros((len(_HOST_SPREADS) + len(_PACE_SPREADS), len(START)))
    engines, devices = spreads[: len(_HOST_SPREADS)], spreads[len(_HOST_SPREADS) :]
    for column, name in enumerate(Overheads._fields):
        usual = _UNBENCHMARKED_SPREADS if name in _UNBENCHMARKED else _KERNEL_SPREADS
        engines[:, column] = _HOST_SPREADS if name.endswith("_s") else usual
    devices.T[PACE], devices.T[POWER] = _PACE_SPREADS, _POWER_SPREADS
    return spreads


def _constants(terms: Terms, keys: Keys, part: slice, names: tuple[str, ...]) -> Constants:
    row = START * np.exp(sum(terms[key] for key in keys if key is not None))
    return dict(zip(names, row[part].tolist(), strict=True))


def fit_serving(calibration: Calibration, observations: Sequence[Observation]) -> Calibration:
    """The kernel constants stay as they are."""
    if not observations:
        return calibration
    keys = [_keys(o.server) for o in observations]
    by_level = zip(*(engine + device for engine, device in keys), strict=True)
    levels = [Level(*level) for level in zip(by_level, _spreads(), strict=True)]
    weights = _ROW_WEIGHT * balanced_weights([(o.source, o.figure) for o in observations])
    terms = fit_levels(Stack(observations).errors, weights, START, levels)

    overheads: dict[str, dict[str, Constants]] = defaultdict(dict)
    pace, power = {}, {}
    for observation, (engine_keys, device_keys) in zip(observations, keys, strict=True):
        engine, device = observation.server.engine, observation.server.device
        depths = {(POOLED, POOLED): 1, (engine.name, POOLED): 2}
        if engine.version != UNKNOWN_VERSION:
            depths[engine.name, engine.version] = 4
        for (name, version), depth in depths.items():
            if version not in overheads[name]:
                overheads[name][version] = _constants(
                    terms, engine_keys[:depth], OVERHEADS, Overheads._fields
                )
        for depth, label in enumerate((POOLED, device.architecture, device_key(device)), 1):
            if label not in pace:
                pace[label] = _constants(terms, device_keys[:depth], PACE, Pace._fields)
                power[label] = _constants(terms, device_keys[:depth], POWER, Power._fields)
    well_measured = _well_measured(observations)
    return replace(
        calibration, overheads=dict(overheads), well_measured=well_measured, pace=pace, power=power
    )


def adjust_serving(calibration: Calibration, observations: Sequence[Observation]) -> Calibration:
    """Moves the constants of these engine versions and devices, from where they stand."""
    if not observations:
        return calibration
    stack, spreads = Stack(observations), _spreads()
    starts = stack.constants(calibration)
    engines = [(o.server.engine.name, o.server.engine.version) for o in observations]
    devices = [device_key(o.server.device) for o in observations]
    levels = [Level(engines, spreads[len(_HOST_SPREADS) - 1]), Level(devices, 2 * spreads[-1])]
    weights = np.full(len(observations), _ROW_WEIGHT)
    terms = fit_levels(
        lambda factors: stack.errors(starts * factors), weights, np.ones(len(START)), levels
    )

    overheads = {name: dict(versions) for name, versions in calibration.overheads.items()}
    pace, power = dict(calibration.pace), dict(calibration.power)
    for (name, version), device, start in zip(engines, devices, starts, strict=True):
        row = (start * np.exp(terms[name, version] + terms[device])).tolist()
        own = Overheads(*row[OVERHEADS])._asdict()
        versions = overheads.setdefault(name, {POOLED: own})
        versions[POOLED if version == UNKNOWN_VERSION else version] = own
        pace[device], power[device] = Pace(*row[PACE])._asdict(), Power(*row[POWER])._asdict()
    return replace(calibration, overheads=overheads, pace=pace, power=power)


def _well_measured(observations: Sequence[Observation]) -> dict[str, list[str]]:
    """Versions with enough figures to stand in for their neighbours."""
    figures = Counter((o.server.engine.name, o.server.engine.version) for o in observations)
    versions: dict[str, list[str]] = defaultdict(list)
    for (name, version), count in sorted(figures.items()):
        if version != UNKNOWN_VERSION and count >= _WELL_MEASURED_FIGURES:
            versions[name].append(version)
    return dict(versions)
