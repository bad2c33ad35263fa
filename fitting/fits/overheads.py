"""Engines' overheads, and devices' pace and power, from counted serving runs.

They are fitted together, since power tells a busy GPU from one that waits for its host.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...estimators.kernel.constants import device_key, port_key
from ...estimators.kernel.relatives import base_architecture
from ...models.base.ops import Floats
from ...models.records.calibration import (
    OFFLOAD_FACTORS,
    POOLED,
    Calibration,
    Constants,
    DeviceFactors,
    EngineOverheads,
    PowerShares,
)
from ...models.serving.engine_config import EngineConfig
from ...models.serving.engines import UNKNOWN_VERSION
from ..rows.observations import PACE, START, Observation, Stack, split
from ..solvers.folds import balanced_weights
from ..solvers.levels import NORMAL_TAILS, Level, fit_levels
from ..solvers.orders import device_orders

# Kernel rows say little about these.
_UNBENCHMARKED = ("sampling", "collective_through_host", "dispatch", *OFFLOAD_FACTORS)
_ROW_WEIGHT = 4.0
_FAR_TAILS = 2.0  # software is now and then several times slower than its kin; hardware is not


class _Spread(NamedTuple):
    """How far the log of each class of constant usually lies from its parent's."""

    host: float = 0.0
    kernel: float = 0.0
    unbenchmarked: float = 0.0
    compute_pace: float = 0.0
    pace: float = 0.0  # on the other resources
    power: float = 0.0

    def by_constant(self) -> Floats:
        own = [
            self.host
            if name.endswith("_s")
            else self.unbenchmarked
            if name in _UNBENCHMARKED
            else self.kernel
            for name in EngineOverheads._fields
        ]
        paces = [
            self.compute_pace if name == "compute" else self.pace for name in DeviceFactors._fields
        ]
        return np.array([*own, *paces, *[self.power] * len(PowerShares._fields)])


# The levels, each from the widest to the narrowest.
_SOFTWARE = {
    "engines": _Spread(1.0, 0.2, 0.7),
    "engine": _Spread(1.0, 0.1, 0.7),
    "generation": _Spread(0.7, 0.08, 0.5),
    "version": _Spread(0.5, 0.07, 0.5),
    "port": _Spread(0.3, 0.3, 0.5),
}
_HARDWARE = {
    "devices": _Spread(power=0.4),
    "architecture": _Spread(compute_pace=0.15, pace=0.15, power=0.15),
    # GPUs of one architecture sustain different clocks, but their memory and links behave alike.
    "device": _Spread(compute_pace=0.15, pace=0.05, power=0.15),
}
_OWN_MACHINE = _Spread(compute_pace=0.3, pace=0.3, power=0.3)  # of a user's GPU


def _groups(server: EngineConfig) -> dict[str, Hashable | None]:
    """The one that it belongs to at each level. Runs of unknown version are a group too."""
    engine, device = server.engine, server.device
    names = {
        "engines": POOLED,
        "engine": engine.name,
        "generation": engine.generation and (engine.name, engine.generation),
        "version": (engine.name, engine.generation, engine.version),
        "port": port_key(engine, device),
        "devices": POOLED,
        "architecture": base_architecture(device),
        "device": device_key(device),
    }
    return {level: (level, name) if name else None for level, name in names.items()}


def fit_serving(calibration: Calibration, observations: Sequence[Observation]) -> Calibration:
    """The kernel constants stay as they are. A better GPU gets no slower pace than a lesser one."""
    if not observations:
        return calibration
    groups = [_groups(o.server) for o in observations]
    levels = [
        Level([own[name] for own in groups], spread.by_constant(), freedom)
        for kind, freedom in ((_SOFTWARE, _FAR_TAILS), (_HARDWARE, NORMAL_TAILS))
        for name, spread in kind.items()
    ]
    weights = _ROW_WEIGHT * balanced_weights([(o.source, o.figure) for o in observations])
    devices = {own["device"]: o.server.device for o, own in zip(observations, groups, strict=True)}
    orders = device_orders(devices, range(PACE.start, PACE.stop))
    terms = fit_levels(Stack(observations).errors, weights, START, levels, orders)

    overheads: dict[str, dict[str, Constants]] = defaultdict(dict)
    ports, pace, power = {}, {}, {}
    for server, own in {
        tuple(g.values()): (o.server, g) for o, g in zip(observations, groups, strict=True)
    }.values():
        engine, device = server.engine, server.device
        software, hardware = (
            START * np.exp(np.cumsum([terms.get(own[name], 0 * START) for name in kind], axis=0))
            for kind in (_SOFTWARE, _HARDWARE)
        )
        names = (POOLED, engine.name, engine.name, engine.name)
        versions = (POOLED, POOLED, engine.generation, engine.version)
        for name, version, row in zip(names, versions, software, strict=False):
            if version not in ("", UNKNOWN_VERSION):
                overheads[name][version] = split(row)[0]
        if port := port_key(engine, device):
            ports[port] = split(np.exp(terms[own["port"]]))[0]
        for label, row in zip(
            (POOLED, base_architecture(device), device_key(device)), hardware, strict=True
        ):
            _, pace[label], power[label] = split(row)
    return replace(calibration, overheads=dict(overheads), ports=ports, pace=pace, power=power)


def adjust_serving(calibration: Calibration, observations: Sequence[Observation]) -> Calibration:
    """Moves the constants of these runs' software and devices, from where they stand.

    Off CUDA that software is the port; on it, the engine's version.
    """
    if not observations:
        return calibration
    stack, groups = Stack(observations), [_groups(o.server) for o in observations]
    starts = stack.constants(calibration)
    levels = [
        Level(
            [None if g["port"] else g["version"] for g in groups],
            _SOFTWARE["version"].by_constant(),
        ),
        Level([g["port"] for g in groups], _SOFTWARE["port"].by_constant()),
        Level([g["device"] for g in groups], _OWN_MACHINE.by_constant()),
    ]
    weights = np.full(len(observations), _ROW_WEIGHT)
    terms = fit_levels(
        lambda factors: stack.errors(starts * factors), weights, np.ones(len(START)), levels
    )

    overheads = {name: dict(versions) for name, versions in calibration.overheads.items()}
    ports, pace, power = dict(calibration.ports), dict(calibration.pace), dict(calibration.power)
    on_cuda = stack.constants(replace(calibration, ports={}))
    for observation, own, start, unported in zip(
        observations, groups, starts, on_cuda, strict=True
    ):
        engine, device = observation.server.engine, observation.server.device
        row = start * np.exp(terms[own["port"] or own["version"]] + terms[own["device"]])
        moved, pace[device_key(device)], power[device_key(device)] = split(row)
        if port := port_key(engine, device):
            ports[port] = split(row / unported)[0]
        else:
            versions = overheads.setdefault(engine.name, {POOLED: moved})
            versions[POOLED if engine.version == UNKNOWN_VERSION else engine.version] = moved
    return replace(calibration, overheads=overheads, ports=ports, pace=pace, power=power)
