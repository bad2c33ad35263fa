"""Intervals, from the errors on whole groups left out of the fit."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from ...estimators.serving.confidence import (
    NEW_DEVICE,
    NEW_MODEL,
    NEW_VERSION,
    design_group,
    error_groups,
)
from ...models.records.calibration import Calibration
from ...models.serving.engines import UNKNOWN_VERSION
from ..rows.observations import Observation, Stack
from ..solvers.folds import ROWS_TO_KNOW, assign_folds, conformal_interval
from .overheads import fit_serving

_FEWEST_ERRORS = 40  # below this, a tail is one or two rows
_PARENT_MODELS = 3  # a model's errors move together, so a parent's ends weigh as this many models

K = TypeVar("K", bound=Hashable)
Spreads = dict[str, dict[str, tuple[float, float]]]


def held_out_errors(
    kernels: Calibration,
    observations: Sequence[Observation],
    group: Callable[[Observation], K | None],
) -> Iterator[tuple[Observation, float]]:
    """Observations whose group is None always stay in the fit."""
    keys = [group(o) for o in observations]
    for fold in assign_folds([key for key in keys if key is not None]):
        seen = [o for o, key in zip(observations, keys, strict=True) if key not in fold]
        unseen = [o for o, key in zip(observations, keys, strict=True) if key in fold]
        if not seen:
            continue
        stack = Stack(unseen)
        errors = stack.errors(stack.constants(fit_serving(kernels, seen)))
        yield from zip(unseen, errors.tolist(), strict=True)


class _Miss(NamedTuple):
    groups: list[str]
    figure: str
    source: str
    shape: Hashable
    log_ratio: float  # measured over predicted


def _misses(kernels: Calibration, observations: Sequence[Observation]) -> Iterator[_Miss]:
    benchmarked = {name for by_device in kernels.kernels.values() for name in by_device}

    def version(o: Observation) -> Hashable | None:
        engine = o.server.engine
        return None if engine.version == UNKNOWN_VERSION else (engine.name, engine.version)

    def device(o: Observation) -> Hashable | None:
        """Only a device without kernel rows is wholly new once its serving rows are out."""
        return None if o.server.device.id in benchmarked else o.server.device.id

    groupings: dict[str, Callable[[Observation], Hashable | None]] = {
        NEW_MODEL: lambda o: o.shape,
        NEW_VERSION: version,
        NEW_DEVICE: device,
    }
    for novelty, group in groupings.items():
        token_errors = {}  # of each run's time for a token, which comes before its power
        for o, error in held_out_errors(kernels, observations, group):
            if o.shares_prefixes:  # its error is mostly in the hits, which a row only implies
                continue
            own, log_ratios = design_group(o.server, novelty), {o.figure: -error}
            if o.figure in ("tpot", "throughput"):
                log_ratios["step"] = -error
            if o.figure == "throughput":  # fitted as its inverse, a time
                log_ratios["throughput"] = token_errors[id(o.server)] = error
            if o.figure == "power" and id(o.server) in token_errors:
                log_ratios["energy"] = -error - token_errors[id(o.server)]
            for figure, log_ratio in log_ratios.items():
                keys = [own] if own else error_groups(o.server, novelty)
                yield _Miss(keys, figure, o.source, o.shape, log_ratio)


def fit_spreads(kernels: Calibration, observations: Sequence[Observation]) -> Spreads:
    """Conformal ends for each group, drawn towards those of the wider group that holds it."""
    members: dict[tuple[str, str], list[_Miss]] = defaultdict(list)
    for miss in _misses(kernels, observations):
        for group in miss.groups:
            members[group, miss.figure].append(miss)
    spreads: Spreads = defaultdict(dict)
    for (group, figure), own in members.items():  # a wider group comes before those inside it
        if len(own) < _FEWEST_ERRORS:
            continue
        ends = conformal_interval(
            [(miss.source, miss.log_ratio) for miss in own], alike_from=ROWS_TO_KNOW
        )
        if wider := group.rpartition("/")[0]:
            parent = np.log(spreads[wider][figure])
            models = len({miss.shape for miss in own})
            ends = (models * ends + _PARENT_MODELS * parent) / (models + _PARENT_MODELS)
        spreads[group][figure] = (math.exp(ends[0]), math.exp(ends[1]))
    return dict(spreads)
