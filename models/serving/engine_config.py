"""One replica with nothing left to default, and the operators and bytes that follow from it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ..base.dtypes import LAYER_ROLES, Precision
from ..base.ops import AttentionOp, Collective, Counts, Gemm, Moe, Op
from ..hardware.devices import Device
from ..hardware.tiers import Tier, load_tier
from ..llm.architecture import Architecture, CountedOps
from ..llm.blocks import ParallelConfig
from ..llm.sizes import SequenceState, Stage, fullest_stage
from .allocation import (
    LayerGroups,
    adapter_slot_bytes,
    in_split_pools,
    with_padded_experts,
    without_windows,
)
from .engines import Engine, SchedulerConfig
from .mechanisms import Mechanisms
from .placement import OffloadedWeights
from .retention import View


class Throttle(NamedTuple):
    """Shares of a GPU's rated power, and of its boost clock."""

    power_limit: float = 1.0
    clock: float = 1.0


UNTHROTTLED = Throttle()


@dataclass(frozen=True)
class EngineConfig:
    """Operators and bytes are those of one GPU, and `limits` those of one attention rank."""

    architecture: Architecture
    device: Device
    parallel: ParallelConfig
    precision: Precision
    engine: Engine
    limits: SchedulerConfig
    context: int
    kv_cache_tokens: int | None = None
    offline: bool = False  # called as a library: it has other limits, and no front end
    throttle: Throttle = UNTHROTTLED
    mechanisms: Mechanisms = Mechanisms()
    draft: "EngineConfig | None" = None
    has_adapters: bool = False
    role: str | None = None  # prefill or decode, where the two have pools of their own
    # What the engine is told as it starts. Some of its rules turn on whether a flag is given.
    given_num_seqs: int | None = None
    max_graph_tokens: int | None = None
    is_context_given: bool = False
    text_only: bool = False

    @property
    def gpus(self) -> int:
        return self.parallel.tp * self.parallel.pp

    @property
    def power_limit_w(self) -> float:
        """Of all its GPUs."""
        return self.gpus * self.device.tdp_w * self.throttle.power_limit

    @property
    def decode_width(self) -> int:
        """The tokens that each decoding sequence puts in a step."""
        return 1 + self.mechanisms.generation.draft_tokens

    @property
    def takes_images(self) -> bool:
        """Whether the engine accepts images, and so keeps room for them."""
        return self.architecture.takes_images and self.engine.images and not self.text_only

    @property
    def caches_prefixes(self) -> bool:
        """Whether the pool is laid out for a prefix cache. One that only decodes is not."""
        return bool(self.mechanisms.cache.prefix_caching) and self.role != "decode"

    @cached_property
    def stage(self) -> Stage:
        """The fullest pipeline stage, with its weights as the engine loads them."""
        model = self.architecture
        if model.takes_images and not self.takes_images and self.engine.skips_tower:
            model = model.without_towers
        stage = fullest_stage(model, self.parallel, self.precision)
        return with_padded_experts(stage, self.parallel, self.precision, self.engine.mxfp4_padding)

    @cached_property
    def offloaded(self) -> OffloadedWeights:
        return self.mechanisms.placement.weights(self.stage, self.architecture.layers)

    @property
    def weights_bytes(self) -> float:
        """That stay on the GPU."""
        own_bytes = self.stage.weights_bytes - self.offloaded.stored_bytes
        if not self.draft:
            return own_bytes
        is_head = self.mechanisms.generation.draft_model is None  # it borrows both ends
        roles = self.draft.stage.weights_by_role
        lent_bytes = is_head * (roles.get("embedding", 0) + roles.get("output", 0))
        return own_bytes + self.draft.stage.weights_bytes - lent_bytes

    @cached_property
    def layer_groups(self) -> LayerGroups:
        """How an engine that groups layers lays out this model's cache."""
        return LayerGroups(self.architecture, self.parallel, self.precision)

    @cached_property
    def stored_state(self) -> SequenceState:
        """What a sequence stores in this engine, before any padding or retention policy."""
        state = self.stage.state
        # A pool for windowed layers exists only beside one for full layers.
        lacks_window_pool = self.engine.window_ratio and not state.full_bytes_per_token
        return without_windows(state) if self.engine.keeps_windows or lacks_window_pool else state

    @property
    def splits_pool(self) -> bool:
        """Whether windowed layers get a fixed share of the pool. With a given limit on sequences
        and no prefix cache, SGLang gives them just what they need."""
        is_by_need = self.given_num_seqs and not self.caches_prefixes
        return bool(self.engine.window_ratio and self.stored_state.windows and not is_by_need)

    @cached_property
    def state(self) -> SequenceState:
        """What a sequence takes from the engine's pools."""
        state = self.stored_state
        if self.engine.groups_layers:
            state = self.layer_groups.padded(state, self.engine.block_tokens)
        if self.splits_pool:
            state = in_split_pools(state, self.engine.window_ratio)
        state = self.mechanisms.retention.kept(state)
        return state.plus(self.draft.state) if self.draft else state

    def tier(self, name: str | None = None) -> Tier:
        """By default the one that takes whatever is offloaded."""
        placement = self.mechanisms.placement
        shorthands = (
            (placement.offload_tier, "cache_gib", self.mechanisms.cache.kv_offload_gib),
            ("host", "bandwidth_gb_s", placement.host_bandwidth_gb_s),
        )
        given = tuple((tier, key, value) for tier, key, value in shorthands if value is not None)
        return load_tier(name or placement.offload_tier, self.device, placement.tiers + given)

    def token_operators(self, tokens: Counts) -> CountedOps:
        """The work that depends only on the tokens of one attention rank."""
        ops = self.architecture.token_operators(tokens, self.parallel, self.precision)
        ops = [(self._as_run(op), count) for op, count in ops]
        ops += self._adapter_operators(tokens) + self._stage_transfers(tokens)
        return ops + (self.draft.token_operators(tokens) if self.draft else [])

    def cross_dp_operators(self, tokens: Counts) -> CountedOps:
        """The work that data-parallel ranks do together, on the tokens of them all."""
        ops = self.architecture.cross_dp_operators(tokens, self.parallel, self.precision)
        ops = [(self._as_run(op), count) for op, count in ops]
        return ops + (self.draft.cross_dp_operators(tokens) if self.draft else [])

    def sampling_operators(self, sequences: Counts) -> CountedOps:
        return self.architecture.sampling_operators(sequences, self.parallel, self.precision)

    def attention_operators(self, batch: Counts, new: Counts | None, prefix: Counts) -> CountedOps:
        """The work of each sequence. `new` is None for a decode step."""
        if new is not None:
            ops = self._attention(batch, new, prefix, self.mechanisms.retention.kept_views())
            return ops + (self.draft.attention_operators(batch, new, prefix) if self.draft else [])
        placement, retention = self.mechanisms.placement, self.mechanisms.retention
        views = retention.read_views()
        if share := placement.kv_offload_share:  # reads are then sparse only in the tier
            fetched = 0 if placement.computes("attention") else share
            views = _weighed(retention.kept_views(), 1 - share) + _weighed(views, fetched)
        return self._attention(batch, None, prefix, views) + self._drafting(batch, prefix)

    def offloaded_reads(self, prefix: Counts, decode: bool) -> CountedOps:
        """One sequence's attention to the part of its cache that lies in a tier."""
        retention = self.mechanisms.retention
        views = retention.read_views() if decode else retention.kept_views()
        share = self.mechanisms.placement.kv_offload_share
        ops = self._attention(1, None, prefix, _weighed(views, share))
        return [(op, count) for op, count in ops if isinstance(op, AttentionOp)]

    @cached_property
    def knots(self) -> tuple[int, ...]:
        """The lengths at which a sequence's cache, or what a step reads of it, stops growing."""
        retention = self.mechanisms.retention
        views = (*retention.kept_views(), *retention.read_views())
        found = {v.knot(w) for v in views for w in (self.architecture.window or math.inf, math.inf)}
        found.update(self.draft.knots if self.draft else ())
        return tuple(sorted(int(knot) for knot in found - {math.inf}))

    def _attention(
        self, batch: Counts, new: Counts | None, prefix: Counts, views: list[View]
    ) -> CountedOps:
        ops: CountedOps = []
        layout = (self.parallel, self.precision)
        queries = 1 + self.mechanisms.generation.draft_tokens * (new is None)
        for op, count in self.architecture.attention_operators(batch, new, prefix, *layout):
            if not isinstance(op := self._as_run(op), AttentionOp):
                ops.append((op, count))
                continue
            # Draft tokens are checked as more query heads, since they read the same cache.
            for weight, share, max_tokens in views:
                window = min(float(op.window), max_tokens)
                seen = replace(op, heads=op.heads * queries, prefix=prefix * share, window=window)
                ops.append((seen, count * weight))
        return ops

    def _drafting(self, batch: Counts, prefix: Counts) -> CountedOps:
        """The draft's first pass takes in the step's tokens, and so counts with those."""
        if not (draft := self.draft):
            return []
        passes = self.mechanisms.generation.draft_tokens
        every = draft.attention_operators(batch, None, prefix) + draft.sampling_operators(batch)
        later = draft.token_operators(batch) + draft.cross_dp_operators(batch * draft.parallel.dp)
        return [(op, n * passes) for op, n in every] + [(op, n * (passes - 1)) for op, n in later]

    def _adapter_operators(self, tokens: Counts) -> CountedOps:
        """As if the whole batch had one adapter. Each further one adds only its bytes."""
        if not self.has_adapters:
            return []
        variants, base, ops = self.mechanisms.variants, self.precision.base, CountedOps()
        for block, count in self.architecture.blocks:
            for _, role, inputs, outputs, _, copies in block.matrices(self.parallel):
                if role not in LAYER_ROLES or copies > 1:  # routed experts are left as they are
                    continue
                rank, delta = variants.adapter_rank, variants.delta_dtype
                shapes = [(inputs, outputs)] if delta else [(inputs, rank), (rank, outputs)]
                ops += [(Gemm("adapter", delta or base, tokens, *each), count) for each in shapes]
        return ops

    @cached_property
    def adapter_bytes(self) -> int:
        """Of one adapter, in all the stages."""
        return round(sum(float(op.bytes_moved) * n for op, n in self._adapter_operators(0)))

    @property
    def adapter_slots(self) -> int:
        """The adapters for which room is set aside at start-up. With 0 they share the KV pool."""
        return (self.mechanisms.variants.adapter_slots or 0) if self.has_adapters else 0

    @property
    def adapter_slots_bytes(self) -> float:
        """The room that those slots take on one GPU."""
        if not self.adapter_slots:
            return 0
        rank = self.mechanisms.variants.adapter_rank
        rank = min((each for each in self.engine.adapter_ranks if each >= rank), default=rank)
        return self.adapter_slots * adapter_slot_bytes(
            self.stage, self.parallel, self.precision, rank
        )

    def _stage_transfers(self, tokens: Counts) -> CountedOps:
        """Each GPU sends its share of the hidden state on, which is a gather between two."""
        size_bytes = 4.0 * tokens * self.architecture.embedding.hidden / self.parallel.attention_tp
        node_gpus = max(self.device.link_domain_gpus or self.device.gpus_per_node, self.parallel.tp)
        in_one_host = self.device.gpus_per_node == 1  # such cards are put side by side
        crossings = 0 if in_one_host else min((self.gpus - 1) // node_gpus, self.parallel.pp - 1)
        counts = {False: self.parallel.pp - 1 - crossings, True: crossings}
        return [
            (Collective("stage_transfer", "all_gather", size_bytes, 2, across_nodes=far), count)
            for far, count in counts.items()
            if count
        ]

    def _as_run(self, op: Op) -> Op:
        engine = self.engine
        if isinstance(op, Moe):
            skew = self.mechanisms.parallelism.expert_skew or op.skew
            return replace(op, looped=engine.loops_experts, skew=skew)
        if not isinstance(op, AttentionOp):
            return op
        is_ungrouped = op.decode and not op.latent and self.device.vendor in engine.ungrouped_on
        kv_heads = op.heads if is_ungrouped else op.kv_heads
        return replace(
            op, eager=engine.eager_attention, copied=engine.copies_cache, kv_heads=kv_heads
        )

    def __str__(self) -> str:
        weights = f"{self.architecture.name} ({self.precision.weight_dtype})"
        return f"{weights} on {self.gpus} x {self.device.id}"


def _weighed(views: list[View], weight: float) -> list[View]:
    return [view._replace(weight=view.weight * weight) for view in views if weight]
