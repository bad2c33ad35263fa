"""Measures the intervals of serving figures, from the errors on whole groups left out of a fit."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...estimators.serving.confidence import (
    NEW_DEVICE,
    NEW_MODEL,
    NEW_VERSION,
    design_group,
    error_groups,
)
from ...models.records.calibration import Calibration, Intervals
from ...models.serving.engines import UNKNOWN_VERSION
from ..rows.observations import Observation, ObservationArrays
from ..solvers.folds import ROWS_TO_KNOW, conformal_interval, held_out_splits
from .overheads import fit_serving

_FEWEST_ERRORS = 40  # with fewer, one or two rows would set a tail
# One model's errors move together, so a group counts its models. Its parent weighs as this many.
_PARENT_MODELS = 3


class _Miss(NamedTuple):
    """One held-out error of one figure."""

    observation: Observation
    novelty: str  # what was new to the fit: the model, the engine's version or the GPU
    figure: str
    log_ratio: float  # of the measurement over the prediction


def _misses(kernels: Calibration, observations: Sequence[Observation]) -> Iterator[_Miss]:
    benchmarked = {name for by_device in kernels.kernels.values() for name in by_device}

    def version(each: Observation) -> Hashable | None:
        engine = each.config.engine
        return None if engine.version == UNKNOWN_VERSION else (engine.name, engine.version)

    def device(each: Observation) -> Hashable | None:
        """Only a GPU without kernel rows is wholly new once its serving rows are left out."""
        return None if each.config.device.id in benchmarked else each.config.device.id

    groupings: dict[str, Callable[[Observation], Hashable | None]] = {
        NEW_MODEL: lambda each: each.config.architecture.shape,
        NEW_VERSION: version,
        NEW_DEVICE: device,
    }
    for novelty, group in groupings.items():
        for seen, unseen in held_out_splits(observations, group):
            errors = ObservationArrays(unseen).errors_with(fit_serving(kernels, seen))
            token_errors = {}  # by run; its time per token comes before its power
            for each, error in zip(unseen, errors.tolist(), strict=True):
                if (
                    each.shares_prefixes
                ):  # its error is mostly in the hits, which a row only implies
                    continue
                run = id(each.config)
                log_ratios = {each.figure: -error}
                if each.figure in ("tpot", "throughput"):
                    log_ratios["step"] = -error
                if each.figure == "throughput":  # it was fitted as its inverse, a time
                    log_ratios["throughput"] = token_errors[run] = error
                if each.figure == "power" and run in token_errors:
                    log_ratios["energy"] = -error - token_errors[run]
                yield from (_Miss(each, novelty, *pair) for pair in log_ratios.items())


def fit_spreads(kernels: Calibration, observations: Sequence[Observation]) -> dict[str, Intervals]:
    """Returns each group's conformal intervals, drawn towards those of the group that holds it."""
    members = defaultdict(list)
    for miss in _misses(kernels, observations):
        config = miss.observation.config
        design = design_group(config, miss.novelty)
        for group in [design] if design else error_groups(config, miss.novelty):
            members[group, miss.figure].append(miss)
    spreads: dict[str, Intervals] = defaultdict(dict)
    for (group, figure), misses in members.items():  # a wider group comes before those inside it
        if len(misses) < _FEWEST_ERRORS:
            continue
        errors = [(miss.observation.source, miss.log_ratio) for miss in misses]
        ends = conformal_interval(errors, alike_from=ROWS_TO_KNOW)
        if wider := group.rpartition("/")[0]:
            parent = np.log(spreads[wider][figure])
            models = len({miss.observation.config.architecture.shape for miss in misses})
            ends = (models * ends + _PARENT_MODELS * parent) / (models + _PARENT_MODELS)
        spreads[group][figure] = tuple(np.exp(ends))
    return dict(spreads)
