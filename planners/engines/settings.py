"""What an engine must be told so that it runs a sized replica, in no one engine's spelling."""

import math
from dataclasses import dataclass

from ...models.checkpoints.catalogue import hub_revision
from ...models.llm.architecture import Architecture
from ...models.llm.blocks import LatentAttention
from ...models.serving.deployment import Deployment
from ...models.serving.engine_config import EngineConfig
from ...models.traffic.sharing import RequestTraits

TORCH_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
# The model types whose publisher supports a longer context by YaRN, and by how much at most.
_YARN_TYPES = ("qwen2", "qwen3", "qwen3_moe")
_MOST_YARN_FACTOR = 4


@dataclass(frozen=True)
class Yarn:
    """Rotary scaling that stretches a model's context, under the keys of a config.json."""

    factor: float
    original_max_position_embeddings: int
    rope_theta: float | None
    rope_type: str = "yarn"

    @property
    def context(self) -> int:
        """The tokens that the stretched model takes."""
        return int(self.factor * self.original_max_position_embeddings)


@dataclass(frozen=True)
class LaunchSettings:
    """None or False stands for whatever the engine does when it is not told."""

    revision: str | None = None
    host: str | None = None
    port: int | None = None
    tp: int | None = None
    context: int | None = None
    yarn: Yarn | None = None
    max_num_seqs: int | None = None
    max_batched_tokens: int | None = None
    whole_prompts: bool = False
    max_graph_tokens: int | None = None
    memory_fraction: float | None = None
    dtype: str | None = None
    quantisation: str | None = None
    deprecated_format: bool = False
    kv_dtype: str | None = None
    weights_offload_gib: int | None = None
    remote_code: bool = False
    text_only: bool = False
    adapters: bool = False
    adapter_rank: int | None = None
    adapter_slots: int | None = None
    prefix_caching: bool | None = None
    host_cache: float | None = None  # in the unit that the engine's option takes
    priorities: bool = False
    role: str | None = None


def common_settings(
    server: EngineConfig, deployment: Deployment, traits: RequestTraits, role: str | None
) -> LaunchSettings:
    """The settings whose defaults follow the same rules in vLLM and SGLang."""
    model = server.architecture
    precision = server.precision
    is_own_context = server.context == model.context and model.checkpoint.has_plain_context
    is_converted = precision.quantised != model.precision.quantised
    usual_budget = server.engine.default_limits(server.device).max_batched_tokens
    caches_prefixes = server.mechanisms.cache.prefix_caching
    return LaunchSettings(
        revision=hub_revision(model),
        tp=unless(server.parallel.tp, 1),
        context=None if is_own_context else server.context,
        yarn=_yarn(server),
        max_num_seqs=server.given_num_seqs,
        max_batched_tokens=unless(server.limits.max_batched_tokens, usual_budget),
        max_graph_tokens=server.max_graph_tokens,
        memory_fraction=deployment.memory_fraction,
        dtype=_dtype(server),
        quantisation=precision.quantised if is_converted else None,
        kv_dtype=_kv_dtype(server),
        weights_offload_gib=round(server.mechanisms.placement.weights_offload_gib) or None,
        remote_code=model.remote_code,
        text_only=server.text_only and model.takes_images and server.engine.images,
        adapters=server.has_adapters,
        adapter_rank=_adapter_rank(server),
        adapter_slots=server.adapter_slots or None,
        prefix_caching=None if caches_prefixes == server.engine.prefix_caching else caches_prefixes,
        priorities=traits.priorities is not None,
        role=role,
    )


def unless(value: int | None, default: int) -> int | None:
    """The value, or None if it is the engine's default."""
    return None if value == default else value


def running_dtype(server: EngineConfig) -> str:
    """The type of the unquantised tensors. An NVIDIA GPU that lacks bf16 runs them in fp16."""
    base = server.precision.base
    lacks_it = server.device.cuda_capability and not server.device.computes_in(base)
    return "fp16" if base == "bf16" and lacks_it else base


def _dtype(server: EngineConfig) -> str | None:
    stored = server.architecture.precision.base
    usual = server.engine.fp32_as if stored == "fp32" else stored
    return None if running_dtype(server) == usual else running_dtype(server)


def _kv_dtype(server: EngineConfig) -> str | None:
    """An engine may choose fp8 by itself, for sparse attention or a checkpoint that asks for it.
    That depends on its version and the GPU, so the type is always named for such a model."""
    if server.precision.kv == "fp8":
        return "fp8"
    model = server.architecture
    may_choose_fp8 = model.precision.kv == "fp8" or has_sparse_attention(model)
    return running_dtype(server) if may_choose_fp8 else None


def _adapter_rank(server: EngineConfig) -> int | None:
    if not server.has_adapters:
        return None
    rank = server.mechanisms.variants.adapter_rank
    return min((each for each in server.engine.adapter_ranks if each >= rank), default=rank)


def has_sparse_attention(model: Architecture) -> bool:
    """Whether an indexer chooses the tokens that attention reads, as in DeepSeek V3.2."""
    return any(
        isinstance(block, LatentAttention) and block.index_heads for block, _ in model.blocks
    )


def longest_context(model: Architecture) -> int | None:
    """The most tokens that an engine can serve the model with, by YaRN if it takes that."""
    checkpoint = model.checkpoint
    takes_yarn = model.model_type in _YARN_TYPES and checkpoint.rope_theta
    if model.context and takes_yarn and not checkpoint.rope_type:
        return _MOST_YARN_FACTOR * _trained_context(model.context)
    return model.context


def _trained_context(context: int) -> int:
    """Qwen3's configs add room for an answer to the power of two that it was trained at."""
    return 1 << (context.bit_length() - 1)


def _yarn(server: EngineConfig) -> Yarn | None:
    model = server.architecture
    if not model.context or server.context <= model.context:
        return None
    trained = _trained_context(model.context)
    return Yarn(float(math.ceil(server.context / trained)), trained, model.checkpoint.rope_theta)
