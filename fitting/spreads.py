"""Intervals, from the errors on whole groups left out of the fit."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from ..estimators.confidence import NEW_DEVICE, NEW_MODEL, NEW_VERSION, engine_group
from ..estimators.constants import POOLED
from ..models.calibration import Calibration
from ..models.engines import UNKNOWN_VERSION
from .observations import Observation, Stack
from .overheads import fit_serving

FOLDS = 5
_FEWEST_ERRORS = 40  # below this, a tail is one or two rows
_TAIL = 0.05

K = TypeVar("K", bound=Hashable)
Spreads = dict[str, dict[str, tuple[float, float]]]


def deal(keys: Sequence[K]) -> list[set[K]]:
    """Whole groups into folds of about equal size, the largest first."""
    sizes = Counter(keys)
    folds: list[set[K]] = [set() for _ in range(FOLDS)]
    for key, _ in sizes.most_common():
        min(folds, key=lambda fold: sum(sizes[k] for k in fold)).add(key)
    return [fold for fold in folds if fold]


def held_out_errors(
    kernels: Calibration,
    observations: Sequence[Observation],
    group: Callable[[Observation], K | None],
) -> Iterator[tuple[Observation, float]]:
    """Observations whose group is None always stay in the fit."""
    keys = [group(o) for o in observations]
    for fold in deal([key for key in keys if key is not None]):
        seen = [o for o, key in zip(observations, keys, strict=True) if key not in fold]
        unseen = [o for o, key in zip(observations, keys, strict=True) if key in fold]
        errors = Stack(unseen).errors(fit_serving(kernels, seen))
        yield from zip(unseen, errors.tolist(), strict=True)


def fit_spreads(kernels: Calibration, observations: Sequence[Observation]) -> Spreads:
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
    ratios: dict[tuple[str, str], list[tuple[str, float]]] = defaultdict(list)
    for novelty, group in groupings.items():
        for o, error in held_out_errors(kernels, observations, group):
            own = engine_group(o.server.engine.name, o.server.engine.generation)
            # These are measured over predicted. Throughput was fitted as its inverse, a time.
            figures = {o.figure: error if o.figure == "throughput" else -error}
            if o.figure in ("tpot", "throughput"):
                figures["step"] = -error
            for figure, log_ratio in figures.items():
                for engines in {POOLED} if novelty == NEW_DEVICE else {POOLED, own}:
                    ratios[f"{novelty}/{engines}", figure].append((o.source, log_ratio))
    spreads: Spreads = defaultdict(dict)
    for (key, figure), errors in ratios.items():
        if len(errors) >= _FEWEST_ERRORS:
            spreads[key][figure] = _ends(errors)
    return dict(spreads)


def _ends(errors: list[tuple[str, float]]) -> tuple[float, float]:
    """The conformal 5% and 95% points, with a large source's rows weighed down."""
    sizes = Counter(source for source, _ in errors)
    weights = np.array([sizes[source] ** -0.5 for source, _ in errors])
    tail = max(0, _TAIL - 1 / (len(errors) + 1))
    values = np.array([error for _, error in errors])
    low, high = np.exp(
        np.quantile(values, [tail, 1 - tail], weights=weights, method="inverted_cdf")
    )
    return float(low), float(high)
