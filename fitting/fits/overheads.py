"""Fits the engines' overheads, and the GPUs' time factors and power, on serving runs.

They are fitted together, since power tells a busy GPU from one that waits for its host.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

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
from ..solvers.levels import fit_levels
from ..solvers.priors import device_orders, prior_levels

# Kernel benchmarks say little about these factors, so serving runs may move them further.
_UNBENCHMARKED = ("sampling", "collective_through_host", "dispatch", *OFFLOAD_FACTORS)
_ROW_WEIGHT = 4.0
# The name and the class of each constant of `START`, by which `data/priors.toml` gives its prior.
_CONSTANTS = [
    *(
        (
            name,
            "host"
            if name.endswith("_s")
            else "unbenchmarked"
            if name in _UNBENCHMARKED
            else "kernel",
        )
        for name in EngineOverheads._fields
    ),
    *((f"gpu_{name}", "gpu_other") for name in DeviceFactors._fields),
    *((f"power_{name}", "power") for name in PowerShares._fields),
]
# The levels of the two hierarchies, each from the widest to the narrowest.
_SOFTWARE = ("engines", "engine", "generation", "version")
_HARDWARE = ("devices", "architecture", "device")


def _overheads(vector: Floats) -> Constants:
    return EngineOverheads(*vector[OVERHEADS].tolist())._asdict()


def _device_tables(vector: Floats) -> tuple[Constants, Constants]:
    factors = DeviceFactors(*vector[FACTORS].tolist())
    return factors._asdict(), PowerShares(*vector[POWER].tolist())._asdict()


def _groups(config: EngineConfig) -> dict[str, Hashable | None]:
    """Returns a run's group at each level. An engine's runs of unknown version are a group too."""
    engine = config.engine
    device = config.device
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
    groups = [_groups(each.config) for each in observations]
    levels = prior_levels("serving", _CONSTANTS, groups).values()
    # One server stands for all that are in the same groups.
    distinct = {
        tuple(own.values()): (each.config, own)
        for each, own in zip(observations, groups, strict=True)
    }.values()
    devices = {own["device"]: config.device for config, own in distinct}
    orders = device_orders(devices, range(FACTORS.start, FACTORS.stop))
    weights = _ROW_WEIGHT * balanced_weights([(each.source, each.figure) for each in observations])
    terms = fit_levels(ObservationArrays(observations).errors, weights, START, levels, orders).terms

    # A calibration stores the constants reached at every level, for what it has not seen below it.
    overheads: dict[str, dict[str, Constants]] = defaultdict(dict)
    ports, pace, power = {}, {}, {}
    for config, own in distinct:
        engine = config.engine
        software, hardware = (
            START * np.exp(np.cumsum([terms.get(own[name], 0 * START) for name in names], axis=0))
            for names in (_SOFTWARE, _HARDWARE)
        )
        overheads[POOLED][POOLED] = _overheads(software[0])
        versions = (POOLED, engine.generation, engine.version)
        for version, vector in zip(versions, software[1:], strict=True):
            if version not in ("", UNKNOWN_VERSION):
                overheads[engine.name][version] = _overheads(vector)
        if port := port_key(engine, config.device):
            ports[port] = _overheads(np.exp(terms[own["port"]]))
        labels = (POOLED, base_architecture(config.device), device_key(config.device))
        for label, vector in zip(labels, hardware, strict=True):
            pace[label], power[label] = _device_tables(vector)
    return replace(calibration, overheads=dict(overheads), ports=ports, pace=pace, power=power)


def adjust_serving(calibration: Calibration, observations: Sequence[Observation]) -> Calibration:
    """Moves the constants of these runs' software and GPUs, from where they stand.

    On CUDA that software is the engine's version. Elsewhere it is the engine's port to that vendor.
    """
    if not observations:
        return calibration
    arrays = ObservationArrays(observations)
    groups = [_groups(each.config) for each in observations]
    groups = [own | {"version": None} if own["port"] else own for own in groups]
    levels = prior_levels("serving_adjusted", _CONSTANTS, groups).values()
    fit = fit_levels(arrays.errors, _ROW_WEIGHT, arrays.constants(calibration), levels)
    unported = arrays.constants(replace(calibration, ports={}))

    overheads = {name: dict(versions) for name, versions in calibration.overheads.items()}
    ports = dict(calibration.ports)
    pace = dict(calibration.pace)
    power = dict(calibration.power)
    for each, vector, on_cuda in zip(observations, fit.constants, unported, strict=True):
        engine = each.config.engine
        gpu = device_key(each.config.device)
        moved = _overheads(vector)
        pace[gpu], power[gpu] = _device_tables(vector)
        if port := port_key(engine, each.config.device):
            ports[port] = _overheads(vector / on_cuda)
        else:
            versions = overheads.setdefault(engine.name, {POOLED: moved})
            versions[POOLED if engine.version == UNKNOWN_VERSION else engine.version] = moved
    return replace(calibration, overheads=overheads, ports=ports, pace=pace, power=power)
