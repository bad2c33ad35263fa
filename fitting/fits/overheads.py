"""Fits the engines' overheads, and the GPUs' time factors and power, on serving runs.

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
from ..rows.observations import FACTORS, OVERHEADS, POWER, START, Observation, ObservationArrays
from ..solvers.folds import balanced_weights
from ..solvers.levels import NORMAL_TAILS, Level, fit_levels
from ..solvers.orders import device_orders

# Kernel benchmarks say little about these factors, so serving runs may move them further.
_UNBENCHMARKED = ("sampling", "collective_through_host", "dispatch", *OFFLOAD_FACTORS)
_ROW_WEIGHT = 4.0
# Degrees of freedom. Software is now and then several times slower than its kin; hardware is not.
_HEAVY_TAILS = 2.0


def _spread(
    host: float = 0,
    kernel: float = 0,
    unbenchmarked: float = 0,
    compute: float = 0,
    other_resources: float = 0,
    power: float = 0,
) -> Floats:
    """Says how far the log of each constant usually lies from its parent's, class by class.

    The first three classes are an engine's overheads, and the others belong to a GPU.
    """
    overheads = [
        host if name.endswith("_s") else unbenchmarked if name in _UNBENCHMARKED else kernel
        for name in EngineOverheads._fields
    ]
    factors = [compute if name == "compute" else other_resources for name in DeviceFactors._fields]
    return np.array([*overheads, *factors, *[power] * len(PowerShares._fields)])


# The two hierarchies, each from its widest level to its narrowest.
_SOFTWARE = {
    "engines": _spread(1.0, 0.2, 0.7),
    "engine": _spread(1.0, 0.1, 0.7),
    "generation": _spread(0.7, 0.08, 0.5),
    "version": _spread(0.5, 0.07, 0.5),
    "port": _spread(0.3, 0.3, 0.5),  # an engine on the GPUs of a vendor other than NVIDIA
}
_HARDWARE = {
    "devices": _spread(power=0.4),
    "architecture": _spread(compute=0.15, other_resources=0.15, power=0.15),
    # GPUs of one architecture sustain different clocks, but their memory and links behave alike.
    "device": _spread(compute=0.15, other_resources=0.05, power=0.15),
}
_USERS_DEVICE = _spread(compute=0.3, other_resources=0.3, power=0.3)


class _Tables(NamedTuple):
    """A vector of constants, split into the tables in which a calibration stores it."""

    overheads: Constants
    factors: Constants
    power: Constants


def _split(vector: Floats) -> _Tables:
    values = vector.tolist()
    return _Tables(
        EngineOverheads(*values[OVERHEADS])._asdict(),
        DeviceFactors(*values[FACTORS])._asdict(),
        PowerShares(*values[POWER])._asdict(),
    )


def _groups(server: EngineConfig) -> dict[str, Hashable | None]:
    """Returns a run's group at each level. An engine's runs of unknown version are a group too."""
    engine = server.engine
    device = server.device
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
    """Fits afresh, on top of the kernel constants. A better GPU never gets slower factors."""
    if not observations:
        return calibration
    groups = [_groups(each.server) for each in observations]
    levels = [
        Level([own[name] for own in groups], spread, tails)
        for hierarchy, tails in ((_SOFTWARE, _HEAVY_TAILS), (_HARDWARE, NORMAL_TAILS))
        for name, spread in hierarchy.items()
    ]
    # One server stands for all that are in the same groups.
    distinct = {
        tuple(own.values()): (each.server, own)
        for each, own in zip(observations, groups, strict=True)
    }.values()
    devices = {own["device"]: server.device for server, own in distinct}
    orders = device_orders(devices, range(FACTORS.start, FACTORS.stop))
    weights = _ROW_WEIGHT * balanced_weights([(each.source, each.figure) for each in observations])
    terms = fit_levels(ObservationArrays(observations).errors, weights, START, levels, orders).terms

    # A calibration stores the constants reached at every level, for what it has not seen below it.
    overheads: dict[str, dict[str, Constants]] = defaultdict(dict)
    ports, pace, power = {}, {}, {}
    for server, own in distinct:
        engine = server.engine
        software, hardware = (
            START * np.exp(np.cumsum([terms.get(own[name], 0 * START) for name in names], axis=0))
            for names in (_SOFTWARE, _HARDWARE)
        )
        overheads[POOLED][POOLED] = _split(software[0]).overheads
        versions = (POOLED, engine.generation, engine.version)
        for version, vector in zip(versions, software[1:-1], strict=True):
            if version not in ("", UNKNOWN_VERSION):
                overheads[engine.name][version] = _split(vector).overheads
        if port := port_key(engine, server.device):
            ports[port] = _split(np.exp(terms[own["port"]])).overheads
        labels = (POOLED, base_architecture(server.device), device_key(server.device))
        for label, vector in zip(labels, hardware, strict=True):
            _, pace[label], power[label] = _split(vector)
    return replace(calibration, overheads=dict(overheads), ports=ports, pace=pace, power=power)


def adjust_serving(calibration: Calibration, observations: Sequence[Observation]) -> Calibration:
    """Moves the constants of these runs' software and GPUs, from where they stand.

    On CUDA that software is the engine's version. Elsewhere it is the engine's port to that vendor.
    """
    if not observations:
        return calibration
    arrays = ObservationArrays(observations)
    groups = [_groups(each.server) for each in observations]
    levels = [
        Level([None if own["port"] else own["version"] for own in groups], _SOFTWARE["version"]),
        Level([own["port"] for own in groups], _SOFTWARE["port"]),
        Level([own["device"] for own in groups], _USERS_DEVICE),
    ]
    fit = fit_levels(arrays.errors, _ROW_WEIGHT, arrays.constants(calibration), levels)
    unported = arrays.constants(replace(calibration, ports={}))

    overheads = {name: dict(versions) for name, versions in calibration.overheads.items()}
    ports = dict(calibration.ports)
    pace = dict(calibration.pace)
    power = dict(calibration.power)
    for each, vector, on_cuda in zip(observations, fit.constants, unported, strict=True):
        engine = each.server.engine
        gpu = device_key(each.server.device)
        moved, pace[gpu], power[gpu] = _split(vector)
        if port := port_key(engine, each.server.device):
            ports[port] = _split(vector / on_cuda).overheads
        else:
            versions = overheads.setdefault(engine.name, {POOLED: moved})
            versions[POOLED if engine.version == UNKNOWN_VERSION else engine.version] = moved
    return replace(calibration, overheads=overheads, ports=ports, pace=pace, power=power)
