"""A sized replica as the named values that the rows of an engine's table look up."""

import math
from typing import Any

from ...models.checkpoints.catalogue import hub_revision
from ...models.llm.architecture import Architecture
from ...models.llm.blocks import Attention, LatentAttention
from ...models.serving.engine_config import EngineConfig
from ...models.serving.engines import SchedulerConfig
from .table import load_table

# The model types whose publisher supports a longer context by YaRN, and by how much at most.
_YARN_TYPES = ("qwen2", "qwen3", "qwen3_moe")
_MOST_YARN_FACTOR = 4
# The matrices whose inputs tensor parallelism splits.
_ROW_PARALLEL = ("attention_output", "mixer_out", "mlp_down", "shared_experts_down", "experts_down")
_FINEST_GROUP = 32  # weights to a scale, to which an engine can refine the groups of experts


def launch_values(config: EngineConfig) -> dict[str, Any]:
    """Return what the engine must be told. None stands for what it would choose by itself."""
    model = config.architecture
    precision = config.precision
    is_own_context = config.context == model.context and model.checkpoint.has_plain_context
    uncast_dtype = config.engine.fp32_as if model.precision.base == "fp32" else model.precision.base
    return {
        "model": model.source,
        "revision": hub_revision(model),
        "tp": config.parallel.tp,
        "context": None if is_own_context else config.context,
        "max_graph_tokens": config.max_graph_tokens,
        "cast_to": None if running_dtype(config) == uncast_dtype else running_dtype(config),
        "quantise_to": None if precision.quantised == model.precision.quantised else "fp8",
        "kv_dtype": _kv_dtype(config),
        "weights_offload_gib": round(config.mechanisms.placement.weights_offload_gib) or None,
        "text_only": config.text_only and model.takes_images and config.engine.images,
        "adapter_rank": _adapter_rank(config),
        "adapter_slots": config.adapter_slots or None,
        "prefix_caching": config.mechanisms.cache.prefix_caching,
    }


def replica_facts(config: EngineConfig) -> dict[str, Any]:
    """Return the facts about the model, the GPU and the engine that rows test or quote."""
    model = config.architecture
    device = config.device
    engine = config.engine
    capability = device.cuda_capability or math.nan  # no comparison holds for another vendor
    facts = {
        "model_name": model.name,
        "model_type": model.model_type,
        "model_context": model.context,
        "remote_code": model.remote_code,
        "takes_images": model.takes_images,
        "quant_method": model.checkpoint.quant_method,
        "group_size": model.checkpoint.group_size,
        "has_sparse_attention": _has_sparse_attention(model),
        "has_plain_attention": _has_plain_attention(model),
        "has_recurrent_state": config.stage.state.fixed_bytes > 0,
        "is_hybrid": model.window or config.stage.state.fixed_bytes,
        "quantised": config.precision.quantised,
        "running_dtype": running_dtype(config),
        "served_context": config.context,
        "has_adapters": config.has_adapters,
        "vendor": device.vendor,
        "runtime": "HIP" if device.vendor == "AMD" else "CUDA",
        "gpu_target": device.compute_capability,
        "capability": capability,
        "cuda_major": capability // 1,
        "is_before_ada": capability < 8.9,
        "way_to_bf16": "--weight-dtype bf16"
        if device.computes_in("bf16")
        else "a GPU that has bf16",
        "version": engine.version,
        "generation": engine.generation,
        "chunks_prompts": engine.chunked,
        "caches_prefixes_by_default": engine.prefix_caching,
    }
    refines = load_table(engine.name).applies("refines_expert_scales", facts, engine.version)
    return facts | {"misaligned_inputs": _misaligned_inputs(config, refines)}


def limits_to_give(config: EngineConfig, default: SchedulerConfig) -> dict[str, int | None]:
    """Return the scheduler's limits by name, with None for those that equal the `default`."""
    return {
        name: None if limit == getattr(default, name) else limit
        for name, limit in config.limits._asdict().items()
    }


def running_dtype(config: EngineConfig) -> str:
    """Return the type of the unquantised tensors. An NVIDIA GPU that lacks bf16 uses fp16."""
    base = config.precision.base
    lacks_it = config.device.cuda_capability and not config.device.computes_in(base)
    return "fp16" if base == "bf16" and lacks_it else base


def _kv_dtype(config: EngineConfig) -> str | None:
    """An engine may choose fp8 by itself, for sparse attention or a checkpoint that asks for it.
    That depends on its version and the GPU, so the type is always named for such a model."""
    if config.precision.kv == "fp8":
        return "fp8"
    model = config.architecture
    may_choose_fp8 = model.precision.kv == "fp8" or _has_sparse_attention(model)
    return running_dtype(config) if may_choose_fp8 else None


def _adapter_rank(config: EngineConfig) -> int | None:
    """The engine takes only certain ranks, so the adapters' own is rounded up to one."""
    if not config.has_adapters:
        return None
    rank = config.mechanisms.variants.adapter_rank
    return min((each for each in config.engine.adapter_ranks if each >= rank), default=rank)


def _has_sparse_attention(model: Architecture) -> bool:
    """Whether an indexer chooses the tokens that attention reads, as in DeepSeek V3.2."""
    return any(
        isinstance(block, LatentAttention) and block.index_heads for block, _ in model.blocks
    )


def _has_plain_attention(model: Architecture) -> bool:
    """Whether FlashInfer can run every layer: no latent attention, sinks or very wide heads."""
    return not model.has_latent_attention and not any(
        isinstance(block, Attention) and (block.sinks or block.head_dim > 256)
        for block, _ in model.blocks
    )


def _misaligned_inputs(config: EngineConfig, refines_experts: bool) -> int | None:
    """Return a matrix's inputs on one GPU, if TP cuts through weights that share a scale."""
    if config.parallel.tp == 1:
        return None
    group = config.architecture.checkpoint.group_size
    expert_group = min(group, _FINEST_GROUP) if refines_experts else group
    for block, _ in config.architecture.blocks:
        for matrix in block.matrices(config.parallel):
            is_split = matrix.name in _ROW_PARALLEL and matrix.role in config.precision.roles
            if is_split and matrix.inputs % (expert_group if matrix.role == "experts" else group):
                return matrix.inputs
    return None


def longest_context(model: Architecture) -> int | None:
    """Return the most tokens that an engine can serve the model with, by YaRN if it takes that."""
    checkpoint = model.checkpoint
    takes_yarn = model.model_type in _YARN_TYPES and checkpoint.rope_theta
    if model.context and takes_yarn and not checkpoint.rope_type:
        return _MOST_YARN_FACTOR * _trained_context(model.context)
    return model.context


def _trained_context(context: int) -> int:
    """Qwen3's configs add room for an answer to the power of two that it was trained at."""
    return 1 << (context.bit_length() - 1)


def yarn_overrides(config: EngineConfig, key: str, has_theta: bool) -> dict[str, Any] | None:
    """Return the changes to config.json that stretch the model's context, if it is too short.

    The rotary scaling goes under `key`, and includes the base frequency if `has_theta`.
    """
    model = config.architecture
    if not model.context or config.context <= model.context:
        return None
    trained = _trained_context(model.context)
    factor = math.ceil(config.context / trained)
    scaling = {
        "factor": float(factor),
        "original_max_position_embeddings": trained,
        **({"rope_theta": model.checkpoint.rope_theta} if has_theta else {}),
        "rope_type": "yarn",
    }
    return {"max_position_embeddings": factor * trained, key: scaling}
