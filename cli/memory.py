"""`roofcast memory`."""

from typing import Annotated

from ..models.base.settings import declared_options, taking
from ..models.serving.mechanisms import GROUPS, SIZING
from ..models.training.cluster import Cluster
from ..models.training.job import Training
from ..planners.memory.node_tiers import NODE_OPTIONS
from . import options as o
from .output import call, show

_DESIGN = (*SIZING, *NODE_OPTIONS, *declared_options(Training))


@taking(*GROUPS, Training, Cluster, annotate=o.as_option, only=_DESIGN)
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
    max_graph_tokens: o.MaxGraphTokens = None,
    text_only: o.TextOnly = None,
    memory_fraction: o.MemoryFraction = None,
    train: Annotated[str | None, o.training("METHOD", "full, lora, qlora or dora.")] = None,
    method: Annotated[str | None, o.training("METHOD", "The same as --train.")] = None,
    seq_len: Annotated[
        str | None, o.training("N", "The same as --context; by default 2048.")
    ] = None,
    micro_batch: Annotated[str | None, o.training("N", "The same as --batch.")] = None,
    calibration: o.Calibration = None,
    as_json: o.Json = False,
    **design: object,
) -> None:
    """Will it fit, and what takes the room.

    Without --gpu, the free memory of the local GPU decides, if there is one.
    """
    answer = call("memory", locals())
    from ..reports.text.memory import memory_text

    show(answer, memory_text, as_json, is_yes=answer.fits is not False)
