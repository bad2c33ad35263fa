"""Fits the memory that an engine takes for itself, on what vLLM logs as it starts."""

from collections.abc import Sequence

import numpy as np

from ...estimators.memory.kv_pool import memory_from_footprint
from ...models.base.errors import error_context
from ...models.base.ops import Floats
from ...models.base.settings import build
from ...models.base.units import GIB
from ...models.files.csv_tables import Row
from ...models.records.calibration import POOLED, Constants, EngineFootprint
from ...models.scenarios.options import read_columns
from ...models.serving.deployment import Deployment
from ...models.serving.resolve import resolve
from ..rows.typed import ModelLoader
from ..solvers.levels import Level, fit_levels, soft_l1

# Each logged column, with the field of `EngineMemory` that estimates it.
_LOGGED = {
    "activations_gib": "activations",
    "non_torch_gib": "runtime",
    "cuda_graphs_gib": "graphs",
}
_NOISE_GIB = 0.05
_SPREAD = 5.0  # of the constants' logarithms; it holds only those that no row informs


def fit_footprint(rows: Sequence[Row], models: ModelLoader) -> Constants:
    """Returns the `EngineFootprint` that best explains the rows of a start-up table."""
    logged = []
    for row in rows:
        with error_context(row.location):
            deployment = build(Deployment, read_columns(row, Deployment))
            config = resolve(models(row.text("model") or ""), deployment)
            logged += [
                (config, part, gib)
                for column, part in _LOGGED.items()
                if (gib := row.number(column))
            ]
    if not logged:
        return EngineFootprint()._asdict()

    def errors_gib(constants: Floats) -> Floats:
        footprint = EngineFootprint(*constants[0])
        return np.array(
            [
                getattr(memory_from_footprint(config, footprint), part) / GIB - gib
                for config, part, gib in logged
            ]
        )

    start = np.array(EngineFootprint())
    level = Level([POOLED] * len(logged), np.full(len(start), _SPREAD))
    fit = fit_levels(errors_gib, 1, start, [level], loss=soft_l1(_NOISE_GIB), iterations=50)
    return EngineFootprint(*fit.constants[0].tolist())._asdict()
