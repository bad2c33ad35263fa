"""The memory that an engine takes for itself, from vLLM's start-up logs."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import least_squares

from ...estimators.serving.memory import engine_memory
from ...models.base.errors import error_context
from ...models.base.ops import Floats
from ...models.base.settings import build
from ...models.base.units import GIB
from ...models.files.csv_tables import Row
from ...models.records.calibration import Constants, EngineFootprint
from ...models.scenarios.options import parse_options
from ...models.serving.deployment import Deployment, resolve
from ...models.serving.engine_config import EngineConfig
from ..rows.serving import ModelLoader

_LOGGED = ("activations_gib", "non_torch_gib", "cuda_graphs_gib")
_PRIOR_WEIGHT = 0.01


def startup_server(row: Row, models: ModelLoader) -> EngineConfig:
    names = ("gpu", "engine", "engine_version", "weight_dtype", "kv_dtype")
    numbers = ("tp", "pp", "context", "memory_fraction")
    options = {n: row.text(n) for n in names} | {n: row.number(n) for n in numbers}
    return resolve(models(row.text("model") or ""), build(Deployment, parse_options(options)))


def fit_footprint(rows: Sequence[Row], models: ModelLoader) -> Constants:
    runs = []
    for row in rows:
        with error_context(f"{row.table.path}, line {row.line}"):
            runs.append((startup_server(row, models), [row.number(name) for name in _LOGGED]))
    start = np.log(EngineFootprint())

    def residuals_gib(logs: Floats) -> Floats:
        footprint, errors = EngineFootprint(*np.exp(logs)), list(_PRIOR_WEIGHT * (logs - start))
        for s, logged in runs:
            _, *sizes, _ = engine_memory(s, footprint)
            errors += [size / GIB - gib for size, gib in zip(sizes, logged, strict=True) if gib]
        return np.array(errors)

    best = least_squares(residuals_gib, start, loss="soft_l1", f_scale=0.05)
    return EngineFootprint(*np.exp(best.x).tolist())._asdict()
