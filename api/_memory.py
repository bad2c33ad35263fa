"""Pre-flight memory."""

from roofcast.estimators.preflight import Memory, preflight
from roofcast.models import units
from roofcast.models.calibration import load_calibration
from roofcast.models.deployment import Deployment
from roofcast.models.errors import check_range
from roofcast.models.files import StrPath
from roofcast.models.model_catalogue import load_model
from roofcast.models.scenario import build, parse_options


def memory(
    model: StrPath,
    *,
    gpu: StrPath | None = None,
    tp: int = 1,
    pp: int = 1,
    ep: int = 1,
    context: int | str | None = None,
    batch: int | str = 1,
    weight_dtype: str | None = None,
    kv_dtype: str | None = None,
    engine: str | None = None,
    engine_version: str | None = None,
    memory_fraction: float | None = None,
    max_num_seqs: int | None = None,
    max_batched_tokens: int | str | None = None,
    calibration: StrPath | None = None,
) -> Memory:
    """Whether `batch` sequences of `context` tokens fit, and what takes the room on each GPU."""
    deployment = build(Deployment, parse_options(locals()))
    sequences = units.count("batch", batch)
    check_range("batch", sequences, 1, 10**6)
    served = any((engine, engine_version, memory_fraction, max_num_seqs, max_batched_tokens))
    return preflight(
        load_model(model), deployment, sequences, load_calibration(calibration), served
    )
