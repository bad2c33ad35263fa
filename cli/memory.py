"""`roofcast memory`."""

from . import options as o
from .output import call, show


def memory(
    model: o.Model,
    gpu: o.Gpu = None,
    batch: o.Batch = None,
    tp: o.Tp = None,
    pp: o.Pp = None,
    ep: o.Ep = None,
    engine: o.Engine = None,
    engine_version: o.EngineVersion = None,
    weight_dtype: o.WeightDtype = None,
    kv_dtype: o.KvDtype = None,
    context: o.Context = None,
    max_num_seqs: o.MaxNumSeqs = None,
    max_batched_tokens: o.MaxBatchedTokens = None,
    memory_fraction: o.MemoryFraction = None,
    calibration: o.Calibration = None,
    as_json: o.Json = False,
) -> None:
    """Will it fit, and what takes the room."""
    answer = call("memory", locals())
    from ..reports.memory import memory_text

    show(answer, memory_text, as_json, is_yes=answer.fits is not False)
