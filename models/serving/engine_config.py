"""One replica of a serving engine with every default filled in, and the bytes that it loads."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..base.dtypes import LAYER_ROLES, Precision, value_bytes
from ..base.ops import FloatOrArray, Gemm
from ..base.units import GIB, round_up
from ..ggml.buffers import LargestPass, compute_buffer_bytes
from ..ggml.ops import MIN_TOKENS_TO_FETCH, GgmlGraph
from ..hardware.devices import Device
from ..hardware.tiers import Tier, load_tier
from ..llm.architecture import Architecture, CountedOps
from ..llm.blocks import ParallelConfig
from ..llm.residual import NGRAM_ROLE
from ..llm.sizes import SequenceState, Stage, fullest_stage
from . import allocation
from .deployment import Mechanisms
from .engines import EngineSpec, SchedulerConfig
from .placement import OffloadedWeights


class Throttle(NamedTuple):
    """The shares of its rated power and of its boost clock to which a GPU is held."""

    power_share: float = 1.0
    clock_share: float = 1.0


UNTHROTTLED = Throttle()


@dataclass(frozen=True)
class EngineConfig:
    """A model, a GPU type, an engine and its settings. `resolve` makes one from a `Deployment`.

    Bytes are those of one GPU of the fullest pipeline stage, unless a docstring says otherwise.
    """

    architecture: Architecture
    device: Device
    parallel: ParallelConfig
    precision: Precision  # as the engine loads the model
    engine: EngineSpec
    limits: SchedulerConfig  # of each data-parallel attention group
    context: int  # the longest request in tokens, which vLLM calls max_model_len
    kv_cache_tokens: int | None = None  # the KV pool's size, where the user fixes it
    offline: bool = False  # the engine runs as a library, with other limits and no HTTP front end
    throttle: Throttle = UNTHROTTLED
    mechanisms: Mechanisms = Mechanisms()
    draft: "EngineConfig | None" = None  # the model or head that drafts speculative tokens
    has_adapters: bool = False  # requests name LoRA adapters
    role: str | None = None  # prefill or decode, where the two are disaggregated
    all_to_all: str | None = None  # the kernel that sends tokens to experts; see `dispatch.py`
    # What the user gave, since some of an engine's rules turn on whether a flag is set at all.
    given_num_seqs: int | None = None
    max_graph_tokens: int | None = None
    is_context_given: bool = False
    text_only: bool = False

    @property
    def gpus(self) -> int:
        """The GPUs of the replica."""
        return self.parallel.tp * self.parallel.pp

    @property
    def nodes(self) -> int:
        """The machines that the replica spans."""
        return -(-self.gpus // self.device.gpus_per_node)

    @property
    def virtual_engines(self) -> int:
        """The batches that the replica's pipeline keeps in flight."""
        return self.parallel.pp if self.engine.overlaps_stages else 1

    @property
    def replica_power_limit_w(self) -> float:
        """The power limit of all its GPUs together."""
        return self.gpus * self.device.tdp_w * self.throttle.power_share

    @property
    def decode_query_len(self) -> int:
        """The tokens that each decoding sequence puts in a step: its own, and any draft tokens."""
        return 1 + self.mechanisms.generation.draft_tokens

    @property
    def takes_images(self) -> bool:
        """Whether the engine accepts images, and so keeps room for them."""
        return self.architecture.takes_images and self.engine.images and not self.text_only

    @property
    def caches_prefixes(self) -> bool:
        """Whether the KV pool is laid out for a prefix cache. A decode-only replica's is not."""
        return bool(self.mechanisms.cache.prefix_caching) and self.role != "decode"

    def tier(self, name: str | None = None) -> Tier:
        """A memory tier beside the GPU: by default, the one that takes whatever is offloaded."""
        placement = self.mechanisms.placement
        shorthands = (
            (placement.offload_tier, "cache_gib", self.mechanisms.cache.kv_offload_gib),
            ("host", "capacity_gib", placement.host_memory and placement.host_memory / GIB),
            ("host", "bandwidth_gb_s", placement.host_bandwidth_gb_s),
        )
        given = tuple((tier, key, value) for tier, key, value in shorthands if value is not None)
        return load_tier(name or placement.offload_tier, self.device, placement.tiers + given)

    # Weights

    @cached_property
    def stage(self) -> Stage:
        """The fullest pipeline stage, with its weights as the engine loads them."""
        model = self.architecture
        skips_tower = model.takes_images and not self.takes_images and self.engine.skips_tower
        precision = self.precision
        if self.engine.host_embedding and not self.device.has_unified_memory:
            precision = replace(precision, stored=(*precision.stored, ("embedding", 0)))
        if self.engine.host_ngrams and not self.device.has_unified_memory:
            precision = replace(precision, stored=(*precision.stored, (NGRAM_ROLE, 0)))
        stage = fullest_stage(model, self.parallel, precision, towers=not skips_tower)
        padding = self.engine.mxfp4_padding
        return allocation.with_padded_experts(stage, self.parallel, self.precision, padding)

    @cached_property
    def offloaded(self) -> OffloadedWeights:
        """The part of the stage's weights that lies in the offload tier."""
        offloaded = self.mechanisms.placement.weights(self.stage, self.architecture)
        # ggml copies a tensor at a time, into its compute buffer.
        return offloaded._replace(buffer_bytes=0) if self.engine.backend else offloaded

    def gpu_layers_share(self, tokens: FloatOrArray) -> FloatOrArray:
        """The share of the layers that the GPU computes. Small steps may leave some to the tier."""
        if not self.mechanisms.placement.computes("weights"):
            return 1.0
        share = 1 - self.offloaded.dense_share * np.less(tokens, MIN_TOKENS_TO_FETCH)
        return np.maximum(share, 1 / self.architecture.layers)

    @property
    def micro_batch_tokens(self) -> int:
        """The most tokens that go through the model at once."""
        budget = self.limits.max_batched_tokens
        return min(budget, self.engine.pass_tokens or budget)

    @cached_property
    def ggml_graph(self) -> GgmlGraph:
        """What turns the model's operators into llama.cpp's."""
        offloaded = self.offloaded
        # Where whole layers are on the host, the GPU's time is cut by their share instead.
        has_only_experts = offloaded.expert_bytes and not offloaded.dense_share
        host_share = 0.0
        if has_only_experts and self.mechanisms.placement.computes("weights"):
            host_share = offloaded.expert_bytes / self.stage.weights_by_role["experts"]
        return GgmlGraph(self.architecture, self.precision, host_share)

    @property
    def compute_buffer_bytes(self) -> float:
        """The buffer that llama.cpp reserves on each GPU for the tensors of a forward pass."""
        sequences, tokens = self.limits.max_num_seqs, self.micro_batch_tokens
        moved = {"experts": self.offloaded.expert_bytes, "mlp": self.offloaded.dense_bytes}
        fetched_bytes = (
            self.precision.matrix_bytes(matrix)
            for block, _ in self.architecture.blocks
            for matrix in block.matrices(self.parallel)[-1:]  # A gate is a tensor of its own.
            if moved.get(matrix.role)
        )
        largest = LargestPass(
            tokens,
            outputs=tokens if self.engine.reserves_logits else sequences * self.decode_query_len,
            context=round_up(self.context, self.engine.block_tokens),
            sequences=self.given_num_seqs or 1,
            eager=self.engine.eager_attention,
            fetched_bytes=max(fetched_bytes, default=0),
        )
        return compute_buffer_bytes(self.architecture, self.precision, largest)

    @property
    def weights_bytes(self) -> float:
        """The weights that stay on the GPU, the draft's included."""
        own_bytes = self.stage.weights_bytes - self.offloaded.stored_bytes
        if not self.draft:
            return own_bytes
        # A draft head, unlike a draft model, borrows the target's embedding. It borrows the output
        # layer too, unless it has a vocabulary of its own.
        generation = self.mechanisms.generation
        borrowed = ("embedding",) if generation.draft_vocabulary else ("embedding", "output")
        roles = self.draft.stage.weights_by_role
        borrowed_bytes = 0 if generation.draft_model else sum(roles.get(r, 0) for r in borrowed)
        return own_bytes + self.draft.stage.weights_bytes - borrowed_bytes

    # KV cache and recurrent state

    @cached_property
    def stored_state(self) -> SequenceState:
        """What a sequence stores in this engine, before any padding or KV cache budget."""
        state = self.stage.state
        # SGLang has a pool for windowed layers only beside one for full layers.
        lacks_window_pool = self.engine.window_ratio and not state.full_bytes_per_token
        if self.engine.keeps_windows or lacks_window_pool:
            return SequenceState(state.token_bytes, fixed_bytes=state.fixed_bytes)
        if self.engine.backend:  # A windowed layer's cache also has room for a micro-batch.
            windows = tuple(
                (round_up(window + self.micro_batch_tokens, self.engine.block_tokens), size_bytes)
                for window, size_bytes in state.windows
            )
            return state._replace(windows=windows)
        return state

    @cached_property
    def state(self) -> SequenceState:
        """What a sequence takes from the engine's pools: padded, budgeted, and with the draft's."""
        state = self.stored_state
        if self.engine.groups_layers:
            # Any draft token may be the last one accepted, so each has blocks for its own state.
            state = self.layer_groups.allocated(state, self.engine, states=self.decode_query_len)
        if self.splits_pool:
            state = allocation.in_split_pools(state, self.engine.window_ratio)
        state = self.mechanisms.retention.kept(state)
        return state.plus(self.draft.state) if self.draft else state

    @cached_property
    def layer_groups(self) -> allocation.LayerGroups:
        """How vLLM's hybrid KV cache manager lays out this model's layers."""
        return allocation.LayerGroups(self.architecture, self.parallel, self.precision)

    @property
    def splits_pool(self) -> bool:
        """Whether windowed layers get a fixed share of the pool, as they do in SGLang.

        With a given limit on sequences and no prefix cache, it gives them just what they need.
        """
        is_by_need = self.given_num_seqs and not self.caches_prefixes
        return bool(self.engine.window_ratio and self.stored_state.windows and not is_by_need)

    @cached_property
    def kv_gpu_share(self) -> float:
        """The share of a running request's KV cache that is on the GPU."""
        return self.mechanisms.placement.kv_gpu_share(self.architecture, self.parallel)

    @cached_property
    def knots(self) -> tuple[int, ...]:
        """The lengths in tokens at which a sequence's cache, or what a step reads of it, stops
        growing in some layers. Bytes and times are linear in the length between these knots."""
        retention = self.mechanisms.retention
        views = retention.kept_views() + retention.read_views()
        windows = (*self.architecture.knots, math.inf)
        knots = {view.knot(window) for view in views for window in windows}
        knots.update(window for window, _ in self.state.windows if self.engine.backend)
        knots.update(self.draft.knots if self.draft else ())
        return tuple(sorted(map(int, knots - {math.inf})))

    # LoRA adapters

    def adapter_operators(self, tokens: FloatOrArray) -> CountedOps:
        """The GEMMs of one adapter on `tokens`, or none where requests name no adapter.

        A step is timed as if its whole batch had one adapter. Each further one adds only its bytes.
        """
        if not self.has_adapters:
            return []
        rank = self.mechanisms.variants.adapter_rank
        delta_dtype = self.mechanisms.variants.delta_dtype
        dtype = delta_dtype or self.precision.base
        ops: CountedOps = []
        for block, count in self.architecture.blocks:
            for m in block.matrices(self.parallel):
                if m.role in LAYER_ROLES and m.copies == 1:  # routed experts are left as they are
                    widths = (m.inputs, m.outputs) if delta_dtype else (m.inputs, rank, m.outputs)
                    ops += [
                        (Gemm("adapter", dtype, tokens, k, n), count) for k, n in pairwise(widths)
                    ]
        return ops

    @cached_property
    def adapter_bytes(self) -> int:
        """One adapter's weights, summed over one GPU of each stage."""
        return round(sum(float(op.bytes_moved) * count for op, count in self.adapter_operators(0)))

    @property
    def adapter_slots(self) -> int:
        """The adapters for which room is set aside at start-up. With 0 they share the KV pool."""
        return (self.mechanisms.variants.adapter_slots or 0) if self.has_adapters else 0

    @property
    def adapter_slots_bytes(self) -> float:
        """The room that those slots take, at the next rank that the engine supports."""
        if not self.adapter_slots:
            return 0
        rank = self.mechanisms.variants.adapter_rank
        rank = min((each for each in self.engine.adapter_ranks if each >= rank), default=rank)
        values = rank * allocation.adapter_slot_values(self.stage, self.parallel)
        return self.adapter_slots * values * value_bytes(self.precision.base)

    def __str__(self) -> str:
        weights = f"{self.architecture.name} ({self.precision.weight_dtype})"
        return f"{weights} on {self.gpus} x {self.device.id}"
