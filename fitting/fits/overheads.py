"""Fits the engines' overheads, and the GPUs' time factors and power, on serving runs.

They are fitted together, since power tells a busy GPU from one that waits for its host.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from ...estimators.serving.constants import (
    FACTORS,
    NAMES,
    ServingConstants,
    figure_class,
    serving_groups,
)
from ...models.base.ops import Floats
from ...models.hardware.devices import Device
from ...models.records.calibration import (
    OFFLOAD_FACTORS,
    POOLED,
    Calibration,
    Constants,
    DeviceFactors,
    EngineOverheads,
    PowerShares,
    host_factors,
)
from ...models.records.error_model import OWN_SOURCE, ErrorModel
from ...models.serving.engines import UNKNOWN_VERSION
from ..rows.observations import Observation, ObservationArrays
from ..solvers.conditioning import Measurement, condition
from ..solvers.error_model import HeldOut, error_model, with_conformal_scales
from ..solvers.folds import authors_of, balanced_weights, held_out_splits
from ..solvers.levels import fit_levels, slopes_at, student
from ..solvers.priors import device_orders, prior_levels

_START = np.array([*EngineOverheads(), *DeviceFactors(), *PowerShares()])
# Kernel benchmarks say little about these factors, so serving runs may move them further.
_UNBENCHMARKED = ("sampling", "collective_through_host", *OFFLOAD_FACTORS)
# The scale of a run's miss, once its site's terms are known. Queueing makes first tokens erratic.
_NOISE = {"ttft": 0.15, "tpot": 0.04, "e2e": 0.04, "throughput": 0.04, "power": 0.04}
_RUN_WEIGHT = 0.4  # a run's figures are made of the same steps, so each is not a whole measurement
# The levels of the two hierarchies, each from the widest to the narrowest.
_SOFTWARE = ("engines", "engine", "generation", "version")
_HARDWARE = ("devices", "architecture", "device")


def _class_of(name: str) -> str:
    """Returns the class of a constant, by which `data/priors/serving.toml` gives its prior."""
    if name.startswith(("gpu_", "power_")):
        return name.partition("_")[0]
    if name in ("overall", "host", "weight_reads"):
        return name
    if name.endswith("_s"):
        return "times"
    return "unbenchmarked" if name in _UNBENCHMARKED else "kernels"


def _measurements(observations: Sequence[Observation], source: str = "") -> list[Measurement]:
    """Places each observation in the hierarchy, under its own source unless one is given."""
    return [
        Measurement(
            each.source,
            serving_groups(each.config, source or each.source),
            each.location,
            figure_class(each.config, each.figure),
        )
        for each in observations
    ]


def fit_serving(calibration: Calibration, observations: Sequence[Observation]) -> Calibration:
    """Fits afresh, on top of the kernel constants. A better GPU never gets slower factors."""
    if not observations:
        return calibration
    measurements = _measurements(observations)
    groups = [each.groups for each in measurements]
    levels = prior_levels("serving", [(name, _class_of(name)) for name in NAMES], groups)
    # One deployment stands for all that share their shipped groups.
    distinct = {
        (own["engine"], own["version"], own["port"], own["device"]): (each.config, own)
        for each, own in zip(observations, groups, strict=True)
    }.values()
    devices: dict[Hashable, Device] = {
        ("device", own["device"]): config.device for config, own in distinct
    }
    arrays = ObservationArrays(observations)
    hosts = np.array([host_factors(NAMES, each.config.device.host_speed) for each in observations])
    fit = fit_levels(
        lambda constants: arrays.errors(constants * hosts),
        # The runs of one site miss alike even beyond its terms, so they say less than their number.
        _RUN_WEIGHT * balanced_weights([each.groups["site"] for each in measurements]),
        _START,
        levels.values(),
        device_orders(devices, range(FACTORS.start, FACTORS.stop)),
        loss=student(np.array([_NOISE[each.figure] for each in observations])),
    )

    def reached(keys: Sequence[Hashable]) -> list[ServingConstants]:
        logs = np.cumsum([fit.terms.get(key, 0 * _START) for key in keys], axis=0)
        return [ServingConstants.of(vector) for vector in _START * np.exp(logs)]

    # A calibration stores the constants reached at every level, for what it has not seen below it.
    overheads: dict[str, dict[str, Constants]] = defaultdict(dict)
    ports, pace, power = {}, {}, {}
    for config, own in distinct:
        engine = config.engine
        pooled, *software = reached([(level, own[level]) for level in _SOFTWARE])
        overheads[POOLED][POOLED] = pooled.overheads._asdict()
        versions = (POOLED, engine.generation, engine.version)
        for version, constants in zip(versions, software, strict=True):
            if version not in ("", UNKNOWN_VERSION):
                overheads[engine.name][version] = constants.overheads._asdict()
        if port := own["port"]:
            ports[port] = ServingConstants.of(np.exp(fit.terms["port", port])).overheads._asdict()
        hardware = reached([(level, own[level]) for level in _HARDWARE])
        for level, constants in zip(_HARDWARE, hardware, strict=True):
            if group := own[level]:
                pace[group] = constants.device._asdict()
                power[group] = constants.power._asdict()
    noise = {figure_class(each.config, each.figure): _NOISE[each.figure] for each in observations}
    errors = calibration.errors | {"serving": error_model(fit, levels, NAMES, noise)}
    return replace(
        calibration, overheads=dict(overheads), ports=ports, pace=pace, power=power, errors=errors
    )


def held_out(fitted: Calibration, observations: Sequence[Observation]) -> HeldOut:
    """Returns the errors and slopes of observations under a fit that did not see them."""
    arrays = ObservationArrays(observations)
    constants = arrays.constants(fitted)
    return HeldOut(
        fitted.errors["serving"],
        _measurements(observations),
        arrays.errors(constants),
        slopes_at(arrays.errors, constants),
    )


def with_checked_intervals(
    fitted: Calibration, start: Calibration, observations: Sequence[Observation]
) -> Calibration:
    """Scales the intervals of `fitted` by the misses of fits from `start` that lack sources."""
    if not observations:
        return fitted
    folds = [
        held_out(fit_serving(start, seen), unseen)
        for seen, unseen in held_out_splits(observations, lambda each: authors_of(each.source))
    ]
    model = with_conformal_scales(fitted.errors["serving"], NAMES, folds)
    return replace(fitted, errors=fitted.errors | {"serving": model})


def _tpot_doubts(observations: Sequence[Observation], errors: Sequence[float]) -> list[float]:
    """Returns how far each time per token misses beyond its run's whole request.

    Clients in waves wait for each other's prompts before their first token, and clients out of step
    wait after it. A row does not say which they were, but the whole request is the same either way.
    """
    pairs = list(zip(observations, errors, strict=True))
    whole = {each.location: e for each, e in pairs if each.figure in ("e2e", "throughput")}
    return [abs(e - whole.get(each.location, e)) * (each.figure == "tpot") for each, e in pairs]


def adjust_serving(
    calibration: Calibration, observations: Sequence[Observation]
) -> tuple[Calibration, list[tuple[Observation, float]]]:
    """Conditions a calibration on a user's runs.

    Also returns the broken observations, which it left out. Each has the ratio of its time to what
    its deployment's other runs imply.
    """
    if not observations:
        return calibration, []
    arrays = ObservationArrays(observations)
    fitted = arrays.constants(calibration)

    def errors(shifts: Floats) -> Floats:
        return arrays.errors(fitted * np.exp(shifts))

    before = calibration.errors.get("serving", ErrorModel())
    doubts = _tpot_doubts(observations, arrays.errors(fitted).tolist())
    doubts = np.hypot(doubts, [each.doubt for each in observations]).tolist()
    places = zip(_measurements(observations, OWN_SOURCE), doubts, strict=True)
    measurements = [each._replace(doubt=doubt) for each, doubt in places]
    model, broken = condition(before, NAMES, measurements, errors)
    adjusted = replace(calibration, errors=calibration.errors | {"serving": model})
    return adjusted, [(observations[index], ratio) for index, ratio in broken.items()]
