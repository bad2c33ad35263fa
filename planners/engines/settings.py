"""A sized replica as the named values that the rows of an engine's table look up."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

from ...models.base.units import round_up
from ...models.checkpoints.catalogue import hub_revision
from ...models.llm.architecture import Architecture
from ...models.llm.attention import Attention
from ...models.llm.sparse import PooledAttention
from ...models.serving.deployment import Deployment
from ...models.serving.engine_config import EngineConfig
from ...models.serving.resolve import resolve, resolve_prefill
from ...models.traffic.sharing import RequestTraits
from .checkpoints import (
    CHECKPOINT,
    TOKENIZER,
    USUAL_FORMATS,
    drafter,
    loads_gguf,
    model_facts,
    served_checkpoint,
)
from .table import load_table

# The shell variables that stand for what a plan cannot know.
HEAD_ADDRESS = "$HEAD_ADDRESS"
NODE_RANK = "$NODE_RANK"
DRAFT_HEAD = "$DRAFT_HEAD"
VARIABLES = (HEAD_ADDRESS, NODE_RANK, CHECKPOINT, DRAFT_HEAD, TOKENIZER)

# The matrices whose inputs tensor parallelism splits.
_ROW_PARALLEL = ("attention_output", "mixer_out", "mlp_down", "shared_experts_down", "experts_down")
_MOST_API_SERVERS = 8  # for each GPU, which is about the cores that come with one
_FINEST_GROUP = 32  # weights to a scale, to which an engine can refine the groups of experts


class Replica:
    """What an engine must be told to start a replica, and the facts that its rows test or quote.

    A setting of None is one that the engine would choose by itself. A planner asks about hundreds
    of layouts, so whatever takes more than a look-up is worked out only when a row asks for it.
    """

    def __init__(
        self, config: EngineConfig, deployment: Deployment, traits: RequestTraits, role: str | None
    ) -> None:
        fraction = deployment.mechanisms.phases.prefill_memory_fraction
        if role == "prefill" and fraction:
            deployment = replace(deployment, memory_fraction=fraction)
        self.config = config
        self.deployment = deployment
        self.role = role
        self.table = load_table(config.engine.name)
        self.has_priorities = traits.priorities is not None
        self.has_adapters = config.has_adapters
        self.adapter_slots = config.adapter_slots or None
        self.cuda_graphs = deployment.cuda_graphs
        self.prefix_caching = config.mechanisms.cache.prefix_caching
        self.weights_offload_gib = round(config.mechanisms.placement.weights_offload_gib) or None
        self.has_peers = deployment.replicas > 1 or deployment.mechanisms.phases.prefill_replicas

        engine = config.engine
        self.title = self.table.facts["title"]
        self.version = engine.version
        self.generation = engine.generation
        self.chunks_prompts = engine.chunked
        self.caches_prefixes_by_default = engine.prefix_caching

        self.architecture = model = config.architecture
        self.model_name = model.name
        self.model_type = model.model_type
        self.model_context = model.context
        self.served_context = config.context
        is_own_context = config.context == model.context and model.checkpoint.has_plain_context
        self.context = None if is_own_context else config.context
        self.remote_code = model.remote_code
        self.takes_images = model.takes_images
        self.text_only = config.text_only and model.takes_images and engine.images
        self.images = config.mechanisms.vision.images
        self.turns = 1 if traits.turns is None else int(traits.turns.max()) + 1
        self.pooling = model.pooling
        self.is_encoder = not model.is_decoder
        self.fills_masks = model.fills_masks
        self.experts = model.experts

        self.quantised = config.precision.quantised
        self.running_dtype = running_dtype(config)
        uncast_dtype = engine.fp32_as if model.precision.base == "fp32" else model.precision.base
        self.cast_to = None if self.running_dtype == uncast_dtype else self.running_dtype
        self.model = served_checkpoint(config)
        self.needs_checkpoint = self.model != model.source and not loads_gguf(engine.name)
        is_converted = self.quantised != model.precision.quantised and not self.needs_checkpoint
        self.quantise_to = self.quantised if is_converted else None
        self.quant_method, self.group_size = (
            USUAL_FORMATS.get(self.quantised or "", ("", 1))
            if self.needs_checkpoint
            else (model.checkpoint.quant_method, model.checkpoint.group_size)
        )

        device = config.device
        self.vendor = device.vendor
        self.runtime = "HIP" if device.vendor == "AMD" else "CUDA"
        self.gpu_target = device.compute_capability
        self.capability = device.cuda_capability or math.nan  # no comparison holds for others
        self.cuda_major = self.capability // 1
        self.is_before_ada = self.capability < 8.9
        # NVLink joins the GPUs of several nodes, and they are enough for the replica.
        self.is_in_rack = config.gpus <= (device.link_domain_gpus or 0)

        parallel = config.parallel
        self.tp, self.pp, self.ep, self.dcp = parallel.tp, parallel.pp, parallel.ep, parallel.dcp
        self.attention_dp = parallel.attention_dp
        self.attention_tp = parallel.attention_tp
        self.has_attention_dp = self.attention_dp > 1
        self.spreads_experts = self.ep > 1
        self.splits_experts = self.ep < self.tp  # several GPUs hold a part of each expert
        self.all_to_all = config.all_to_all
        # These copies of experts give every GPU the same number.
        self.redundant_experts = -model.experts % self.ep or None
        self.gpus = config.gpus
        self.nodes = config.nodes
        self.node_gpus = self.gpus // self.nodes
        self.node_rank: int | str = 0

        generation = config.mechanisms.generation
        self.draft_tokens = generation.draft_tokens or None
        self.drafter = drafter(model, generation, engine.name, engine.version)
        self.needs_draft_head = self.drafter == "eagle3" and not generation.draft_model

    def __getitem__(self, name: str) -> Any:
        """Return what a row names: a value of this class, or else an option as it was given."""
        try:
            return getattr(self, name)
        except AttributeError:
            return self._options[name]

    @cached_property
    def _options(self) -> dict[str, Any]:
        unset = dict.fromkeys(self.deployment.option_values())
        return unset | self.deployment.given() | model_facts(self.architecture)

    def planned_options(self) -> dict[str, Any]:
        """Return the options that a plan gives this replica, where the defaults would not do."""
        return {}

    @staticmethod
    def as_options(read: dict[str, Any]) -> dict[str, Any]:
        """Turn the values that were read from a command into roofcast's options."""
        return read

    # The model and its types

    @property
    def revision(self) -> str | None:
        """The branch, tag or commit to load."""
        return None if self.needs_checkpoint else hub_revision(self.architecture)

    @property
    def quant_tool(self) -> str:
        """The tool that makes the checkpoint which the user must supply."""
        return "AMD's Quark" if self.quant_method == "quark" else "NVIDIA's ModelOpt"

    @property
    def way_to_bf16(self) -> str:
        """What the user must change to run the model in bf16."""
        has_bf16 = self.config.device.computes_in("bf16")
        return "--weight-dtype bf16" if has_bf16 else "a GPU that has bf16"

    @cached_property
    def kv_dtype(self) -> str | None:
        """An engine may choose fp8 by itself, for sparse attention or a checkpoint that asks for
        it. That depends on its version and the GPU, so the type is always named for such a model.
        """
        if self.config.precision.kv == "fp8":
            return "fp8"
        may_ask = self.architecture.precision.kv == "fp8" or self.needs_checkpoint
        return self.running_dtype if may_ask or self.has_sparse_attention else None

    @property
    def adapter_rank(self) -> int | None:
        """The engine takes only certain ranks, so the adapters' own is rounded up to one."""
        if not self.has_adapters:
            return None
        rank = self.config.mechanisms.variants.adapter_rank
        ranks = self.config.engine.adapter_ranks
        return min((each for each in ranks if each >= rank), default=rank)

    @property
    def has_latent_attention(self) -> bool:
        """Whether keys and values are cached as one low-rank vector."""
        return self.architecture.has_latent_attention

    @cached_property
    def has_sparse_attention(self) -> bool:
        """Whether an indexer chooses the tokens that attention reads, as in DeepSeek V3.2."""
        return self.has_latent_attention and self.architecture.has_indexer

    @property
    def has_pooled_attention(self) -> bool:
        """Whether attention reads entries that each pool several tokens, as in DeepSeek V4."""
        return any(isinstance(block, PooledAttention) for block, _ in self.architecture.blocks)

    @property
    def has_mixed_types(self) -> bool:
        """Whether the quantised matrices have several types."""
        return len({each.dtype for _, each in self.config.precision.formats if each}) > 1

    @property
    def has_plain_attention(self) -> bool:
        """Whether FlashInfer can run every layer."""
        return has_plain_attention(self.architecture)

    @property
    def has_recurrent_state(self) -> bool:
        """Whether some layers keep a state in place of a KV cache."""
        return self.config.stage.state.fixed_bytes > 0

    @property
    def is_hybrid(self) -> bool:
        """Whether some layers keep less than every token."""
        return bool(self.architecture.window) or self.has_recurrent_state

    @cached_property
    def misaligned_inputs(self) -> int | None:
        """A matrix's inputs on one GPU, if TP cuts through weights that share a scale."""
        group = self.group_size
        if self.tp == 1 or group == 1:
            return None
        refines = self.table.applies("refines_expert_scales", self, self.version)
        groups = {"experts": min(group, _FINEST_GROUP) if refines else group}
        roles = self.config.precision.roles
        for block, _ in self.architecture.blocks:
            for matrix in block.matrices(self.config.parallel):
                is_split = matrix.name in _ROW_PARALLEL and matrix.role in roles
                if is_split and matrix.inputs % groups.get(matrix.role, group):
                    return matrix.inputs
        return None

    # Images

    @property
    def image_limit(self) -> dict[str, int] | None:
        """The most images of a prompt, which holds those of all earlier turns. With no videos, the
        engine sets no memory aside for them."""
        return {"image": self.images * self.turns, "video": 0} if self.images else None

    @property
    def api_servers(self) -> int | None:
        """Each API server prepares images on one thread. So many keep up with the GPUs, even if
        those ran at their peak."""
        config = self.config
        if not (given := config.mechanisms.vision.taken_by(self.architecture)):
            return None
        products = given.tower.values * given.each.patches
        products += (self.architecture.active_parameters - given.tower.values) * given.each.tokens
        gpu_s = 2 * given.images * products / self.gpus / config.device.flops_per_s("fp16")
        host_s = given.host_s / (config.device.host_speed or 1)
        servers = min(math.ceil(host_s / gpu_s), _MOST_API_SERVERS * self.node_gpus)
        return servers if servers > self.attention_dp else None

    # The layout

    @property
    def uneven_bytes(self) -> float:
        """What its fullest GPU holds beyond what `EngineConfig` counts for each."""
        return 0

    @property
    def straddles_nodes(self) -> bool:
        """Whether the nodes would get unequal shares of the replica, a stage or a rank."""
        groups = (self.tp, self.attention_tp)
        return bool(self.gpus % self.nodes) or any(
            gpus % self.node_gpus and self.node_gpus % gpus for gpus in groups
        )

    @property
    def step_tokens(self) -> int:
        """The token budget of one rank."""
        return step_tokens(self.config, self.batches)

    @property
    def batches(self) -> int:
        """The batches of a pipeline that share the engine's one limit on sequences."""
        return 1

    @cached_property
    def peer(self) -> EngineConfig | None:
        """A replica of the other pool, if that pool has another GPU architecture."""
        phases = self.deployment.mechanisms.phases
        if not (self.role and phases.prefill_gpu):
            return None
        if self.role == "decode":
            peer = resolve_prefill(self.config, self.deployment)
        else:
            peer = resolve(self.architecture, self.deployment)
        return peer if peer and gpu_family(peer) != gpu_family(self.config) else None

    # Speculation

    @property
    def acceptance_length(self) -> float:
        """The mean tokens that a step gives a sequence."""
        return self.config.mechanisms.generation.tokens_per_step

    @property
    def accepted_tokens(self) -> float:
        """Those of them that were drafted."""
        return self.acceptance_length - 1

    @property
    def draft_path(self) -> str | None:
        """The checkpoint of the draft model or head, where that is not the model's own."""
        if self.needs_draft_head:
            return DRAFT_HEAD
        draft = self.config.draft
        return draft.architecture.source if draft and self.drafter != "mtp" else None

    @property
    def draft_is_unsplit(self) -> bool:
        """Whether the draft model's heads do not divide over the GPUs that split the model's."""
        draft = self.config.draft
        return bool(draft and draft.parallel.attention_tp != self.attention_tp)


def has_plain_attention(model: Architecture) -> bool:
    """Whether FlashInfer can run every layer: no latent attention, sinks or very wide heads."""
    return not model.has_latent_attention and not any(
        isinstance(block, Attention) and (block.sinks or block.head_dim > 256)
        for block, _ in model.blocks
    )


def step_tokens(config: EngineConfig, batches: int = 1) -> int:
    """Return the token budget that a rank is started with, for so many batches that share it.

    It sizes the buffers of data-parallel ranks, so those that only decode get no more than their
    sequences can use, in whole KV blocks.
    """
    sequences, tokens = config.limits
    if config.role != "decode" or config.parallel.attention_dp == 1:
        return tokens
    used = sequences * config.decode_query_len * batches
    return min(round_up(used, page_tokens(config)), tokens)


def page_tokens(config: EngineConfig) -> int:
    """Return the tokens of a KV block on one GPU, which is what the engines call its size."""
    return config.engine.block_tokens // config.parallel.dcp


def gpu_family(config: EngineConfig) -> str:
    """Return the GPU's major architecture, which decides an engine's attention kernels."""
    return str(config.device.compute_capability).partition(".")[0]


def running_dtype(config: EngineConfig) -> str:
    """Return the type of the unquantised tensors. An NVIDIA GPU that lacks bf16 uses fp16."""
    base = config.precision.base
    lacks_it = config.device.cuda_capability and not config.device.computes_in(base)
    return "fp16" if base == "bf16" and lacks_it else base
