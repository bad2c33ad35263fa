"""Megatron-LM: the flags of a training job, and the jobs that it refuses."""

import itertools
import shlex

from ...estimators.training.activations import RESIDENT_LAYERS
from ...models.llm.blocks import Attention, Experts, Mlp
from ...models.llm.recurrent import Recurrent
from ...models.training.stages import chunk_layers
from .rows import Rows, Run, Tool, filled

_FP8_RECIPES = {"tensorwise": "tensorwise", "rowwise": "blockwise", "mxfp8": "mxfp8"}
_OPTIMIZERS = {"adamw": "adam", "adam": "adam", "sgd": "sgd", "sgd_momentum": "sgd"}
_AMPERE, _HOPPER, _BLACKWELL = 8, 9, 10  # compute capabilities
_LOW_BIT_ROWS = 32  # Transformer Engine's low-bit products take their rows in such blocks


def _stage_layout(run: Run) -> str:
    """E is the token table, t a layer and L the loss."""
    counts = map(len, chunk_layers(run.model, run.job))
    first, *middle, last = ["t" * n if n < 3 else f"t*{n}" for n in counts]
    repeats = [(chunk, len(list(same))) for chunk, same in itertools.groupby(middle)]
    inner = "".join(f"({chunk}|)*{n}" if n > 2 else f"{chunk}|" * n for chunk, n in repeats)
    separator = "," if "*" in last else ""
    return f"E{first}|{inner}{last}{separator}L"


def _cp_exchange(run: Run) -> str | None:
    """The default ring of sends cannot mask a sliding window, so such a model gathers its keys."""
    if run.exchanges_heads:
        return "a2a"
    is_windowed = any(block.window for block in run.blocks(Attention))
    return "all_gather" if run.job.cp > 1 and is_windowed else None


def _expert_tp(run: Run) -> int:
    return max(run.job.tp // run.job.ep, 1)


def _uses_fsdp(run: Run) -> bool:
    return run.job.zero >= 2


def _has_narrow_master(run: Run) -> bool:
    return run.dtypes.master in ("bf16", "fp16")


def _is_adam(run: Run) -> bool:
    return _OPTIMIZERS.get(run.job.optimizer) == "adam"


def _narrow_moment(run: Run) -> str | None:
    is_narrow = _is_adam(run) and run.dtypes.moment in ("bf16", "fp16", "fp8")
    return run.dtypes.moment if is_narrow else None


def _is_precision_aware(run: Run) -> bool:
    is_narrow = _narrow_moment(run) or (_has_narrow_master(run) and not _uses_fsdp(run))
    return bool(is_narrow) or run.job.updates_on_cpu


def _recomputes_layers(run: Run) -> bool:
    return run.job.recompute in ("full", "sqrt")


def _swaps(run: Run) -> bool:
    return "activations" in run.job.offloaded


FLAGS: Rows = {
    "--seq-length": lambda r: r.job.context,
    "--micro-batch-size": lambda r: r.job.batch,
    "--global-batch-size": lambda r: r.job.global_batch,
    "--tensor-model-parallel-size": lambda r: r.job.tp > 1 and r.job.tp,
    "--pipeline-model-parallel-size": lambda r: r.job.pp > 1 and r.job.pp,
    "--pipeline-model-parallel-layout": lambda r: r.job.pp > 1 and _stage_layout(r),
    "--context-parallel-size": lambda r: r.job.cp > 1 and r.job.cp,
    "--cp-comm-type": _cp_exchange,
    "--expert-model-parallel-size": lambda r: r.job.ep > 1 and r.job.ep,
    "--expert-tensor-parallel-size": lambda r: _expert_tp(r) != r.job.tp and _expert_tp(r),
    "--moe-token-dispatcher-type": lambda r: r.job.ep > 1 and "alltoall",
    "--moe-grouped-gemm": lambda r: r.model.experts > 0 and not 0 < r.capability < _AMPERE,
    "--sequence-parallel": lambda r: r.job.sequence_parallel,
    "--tp-comm-overlap": lambda r: r.job.tp_overlap,
    "--use-distributed-optimizer": lambda r: r.job.zero > 0,
    "--overlap-grad-reduce": lambda r: r.job.zero > 0,
    "--overlap-param-gather": lambda r: r.job.zero > 0,
    "--use-megatron-fsdp": _uses_fsdp,
    "--data-parallel-sharding-strategy": lambda r: r.job.zero == 2 and "optim_grads",
    "--ckpt-format": lambda r: _uses_fsdp(r) and "fsdp_dtensor",
    "--num-distributed-optimizer-instances": lambda r: (
        r.job.zero > 0 and r.replicas > 1 and r.replicas
    ),
    "--recompute-granularity": lambda r: (
        "full" if _recomputes_layers(r) else r.job.recompute == "selective" and "selective"
    ),
    "--recompute-method": lambda r: _recomputes_layers(r) and "uniform",
    "--recompute-num-layers": lambda r: _recomputes_layers(r) and r.recomputed_layers,
    "--cpu-offloading-num-layers": lambda r: _swaps(r) and max(r.model.layers - RESIDENT_LAYERS, 0),
    "--attention-backend": lambda r: r.job.attention == "eager" and "unfused",
    # Megatron's dropout is 0.1 unless it is told, and its masks take memory.
    "--hidden-dropout": lambda r: not r.job.dropout and 0,
    "--attention-dropout": lambda r: not r.job.dropout and 0,
    "--cross-entropy-loss-fusion": lambda r: r.job.loss == "fused",
    "--optimizer": lambda r: _OPTIMIZERS.get(r.job.optimizer) == "sgd" and "sgd",
    "--sgd-momentum": lambda r: r.job.optimizer == "sgd" and 0,
    "--optimizer-cpu-offload": lambda r: r.job.updates_on_cpu,
    "--overlap-cpu-optimizer-d2h-h2d": lambda r: r.job.updates_on_cpu,
    "--optimizer-offload-fraction": lambda r: (
        r.job.gpu_update_share > 0 and round(1 - r.job.gpu_update_share, 6)
    ),
    "--use-precision-aware-optimizer": _is_precision_aware,
    "--main-params-dtype": lambda r: (
        _has_narrow_master(r) and not _uses_fsdp(r) and r.dtypes.master
    ),
    "--megatron-fsdp-main-params-dtype": lambda r: (
        _has_narrow_master(r) and _uses_fsdp(r) and r.dtypes.master
    ),
    "--exp-avg-dtype": _narrow_moment,
    "--exp-avg-sq-dtype": _narrow_moment,
    "--bf16": lambda r: r.half_dtype == "bf16",
    "--fp16": lambda r: r.half_dtype == "fp16",
    "--grad-reduce-in-bf16": lambda r: r.half_dtype == r.dtypes.gradient == "bf16",
    "--accumulate-allreduce-grads-in-fp32": lambda r: (
        r.half_dtype == "fp16" and r.dtypes.gradient == "fp32"
    ),
    "--fp8-format": lambda r: r.job.dtype == "fp8" and "hybrid",
    "--fp8-recipe": lambda r: r.job.dtype == "fp8" and _FP8_RECIPES[r.job.fp8_recipe],
    "--fp4-format": lambda r: r.job.dtype == "nvfp4" and "e2m1",
}

ENVIRONMENT: Rows = {
    # One queue keeps collectives ahead of the products that they overlap. FSDP refuses it.
    "CUDA_DEVICE_MAX_CONNECTIONS": lambda r: (
        r.job.tp * r.job.cp > 1 and r.capability < _BLACKWELL and not _uses_fsdp(r) and "1"
    ),
    # The overlap's buffers use NVLink's multicast, which came with Hopper.
    "UB_SKIPMC": lambda r: (
        r.job.tp_overlap and (r.capability < _HOPPER or not r.has_nvlink) and "1"
    ),
}

RULES: Rows = {
    "Megatron splits a sequence into twice --cp {job.cp} parts, which {job.context:,} tokens do "
    "not allow. Change --seq-len or --cp.": lambda r: (
        r.job.cp > 1 and r.job.context % (2 * r.job.cp)
    ),
    "Sequence parallelism splits each rank's tokens over --tp {job.tp}, which does not divide "
    "them. Change --seq-len, or add --no-sequence-parallel.": lambda r: (
        r.job.sequence_parallel and r.job.context % (r.job.tp * r.job.cp)
    ),
    "Megatron overlaps tensor parallelism only with sequence parallelism. Drop --tp-overlap or "
    "--no-sequence-parallel.": lambda r: r.job.tp_overlap and not r.job.sequence_parallel,
    "Megatron trains experts under --tp only with sequence parallelism. Drop "
    "--no-sequence-parallel, or use --tp 1.": lambda r: (
        r.model.experts and r.job.tp > 1 and not r.job.sequence_parallel
    ),
    "--tp {job.tp} does not divide the width of the MLPs or experts of {model.name}, and Megatron "
    "does not pad them. Lower --tp.": lambda r: (
        any(block.width % r.job.tp for block in r.blocks(Mlp))
        or any(block.width % _expert_tp(r) for block in r.blocks(Experts))
    ),
    "Megatron cannot split experts that have biases, as those of {model.name} do. Use an --ep of "
    "at least --tp {job.tp}.": lambda r: (
        _expert_tp(r) > 1 and any(block.bias for block in r.blocks(Experts))
    ),
    "--ep {job.ep} and --tp {job.tp} leave part of a group of experts. Make one a multiple of "
    "the other.": lambda r: max(r.job.ep, r.job.tp) % min(r.job.ep, r.job.tp),
    "--ep {job.ep} does not divide the GPUs of one --shard-group. Raise the group, or lower "
    "--ep.": lambda r: r.job.zero and r.job.zero_group_size * r.job.tp % r.job.ep,
    "With --cp-exchange all_to_all, --tp times --cp must divide the KV heads of {model.name}. "
    "Lower one, or use --cp-exchange ring.": lambda r: (
        r.exchanges_heads and not r.divides_kv_heads(r.job.tp * r.job.cp)
    ),
    "Megatron deals out the heads of linear attention, so --tp times --cp must divide them. "
    "Lower one.": lambda r: any(
        block.heads % (r.job.tp * r.job.cp) for block in r.blocks(Recurrent)
    ),
    "Attention with sinks, as in {model.name}, has no ring kernel in Megatron. Add --cp-exchange "
    "all_to_all, or use --cp 1.": lambda r: r.job.cp > 1 and r.has_sinks and not r.exchanges_heads,
    "Megatron's context parallelism needs a fused attention kernel. Drop --attention eager, or "
    "use --cp 1.": lambda r: r.job.cp > 1 and r.job.attention == "eager",
    "Megatron offloads activations only without a pipeline and without recomputation. Use --pp 1 "
    "and --recompute none, or drop activations from --offload.": lambda r: (
        _swaps(r) and (r.job.pp > 1 or r.job.recompute != "none")
    ),
    "Megatron shards, offloads and narrows only Adam's state. Use --optimizer adamw, or --zero 0 "
    "with fp32 master weights and no offload.": lambda r: (
        _OPTIMIZERS.get(r.job.optimizer) == "sgd" and (r.job.zero or r.job.updates_on_cpu)
    ),
    "Megatron offloads or narrows its states only in its distributed optimizer. Use --zero 1, or "
    "leave them in fp32 on the GPU.": lambda r: (
        not r.job.zero
        and r.job.train == "full"
        and (_is_precision_aware(r) or r.job.master_weights == "none")
    ),
    "Megatron's FSDP does not drive the optimizer on the CPU. Use --zero 1, or drop optimizer "
    "from --offload.": lambda r: _uses_fsdp(r) and r.job.updates_on_cpu,
    "Megatron keeps an offloaded optimizer in fp32. Drop --optimizer-state and --master-weights, "
    "or the offload.": lambda r: (
        r.job.updates_on_cpu and (_narrow_moment(r) or _has_narrow_master(r))
    ),
    "Megatron's 16-bit master weights are fp16 outside FSDP. Use --master-weights fp16.": (
        lambda r: r.dtypes.master == "bf16" and not _uses_fsdp(r)
    ),
}

START_RULES: Rows = {
    "--fp8-recipe rowwise needs a Hopper GPU or a later one in Megatron. Use tensorwise.": (
        lambda r: r.job.dtype == "fp8" and r.job.fp8_recipe == "rowwise" and r.capability < _HOPPER
    ),
    f"Products in {{job.dtype}} take tokens in blocks of {_LOW_BIT_ROWS}, which do not divide a "
    "rank's part of a micro-batch. Change --seq-len.": lambda r: (
        r.job.dtype in ("fp8", "nvfp4")
        and r.job.batch * r.job.context % (_LOW_BIT_ROWS * r.job.cp * r.job.tp)
    ),
}

OMISSIONS: Rows = {
    "{job.train}": lambda r: r.job.train != "full",
    "{job.optimizer}": lambda r: r.job.optimizer not in _OPTIMIZERS,
    "int8 moments": lambda r: r.job.optimizer_state == "int8",
    "the {job.loss} loss": lambda r: r.job.has_chunked_loss,
    "offloaded weights": lambda r: "weights" in r.job.offloaded,
    "offloaded gradients": lambda r: "gradients" in r.job.offloaded,
    "offload to a drive": lambda r: "nvme" in r.job.offloaded.values(),
    "GPipe": lambda r: r.job.pp > 1 and r.job.schedule == "gpipe",
    "fp32 weights under 16-bit compute": lambda r: r.autocasts,
    "a compiled model": lambda r: r.job.compile,
}


def _flags(run: Run) -> str:
    words = []
    for name, value in filled(FLAGS, run).items():
        words += [name] if value is True else [name, str(value)]
    return shlex.join(words)


MEGATRON = Tool(
    name="Megatron",
    version="0.20",  # that of Megatron Core in the Megatron-LM repository
    usage="Give them to pretrain_gpt.py, beside your model's shape, data and learning rate",
    settings=_flags,
    rules=RULES,
    start_rules=START_RULES,
    omissions=OMISSIONS,
    environment=ENVIRONMENT,
    overlaps_tp=lambda run: run.has_nvlink and run.capability >= _AMPERE,
)
