"""What an engine keeps on each GPU, and the KV pool that remains."""

import math
from typing import NamedTuple

from ...models.base.dtypes import Precision, value_bytes
from ...models.base.errors import DoesNotFitError
from ...models.base.units import GIB, MIB, gib
from ...models.llm.architecture import Architecture
from ...models.llm.blocks import Experts, ParallelConfig
from ...models.llm.sizes import SequenceState
from ...models.records.calibration import Calibration, EngineFootprint
from ...models.serving.cuda_graphs import captured_graphs
from ...models.serving.engine_config import EngineConfig
from .memory_sglang import state_pool, static_fraction

CUDA_CONTEXT_BYTES = 0.5 * GIB  # assumed; a pool sized from total memory does not see it
_SORT_BYTES = 2 * (4 + 8)  # for each logit: a radix sort's two buffers of values and of indices
# The calibration's graph memory is that of vLLM's usual graphs: 51 sizes for each kind of step.
_USUAL_GRAPHS = 102
_USUAL_GRAPH_TOKENS = 512
_LIVE_HIDDEN_STATES = 6  # the residual, its norm, the projections, and the block's output


class EngineMemory(NamedTuple):
    """Bytes on each GPU."""

    weights: float
    activations: float
    runtime: float
    graphs: float
    tables: float  # of rotations and adapters' slots, less any weights that stay on the host


def forward_bytes(model: Architecture, parallel: ParallelConfig, precision: Precision) -> float:
    """For each token, the peak of a pass without gradients, which comes in the widest block."""
    widest = 0
    for block, _ in model.blocks:
        if matrices := block.matrices(parallel):
            copies = block.top_k if isinstance(block, Experts) else 1
            widest = max(widest, copies * (sum(m.outputs for m in matrices) + matrices[-1].inputs))
    return (widest + _LIVE_HIDDEN_STATES * model.embedding.hidden) * value_bytes(precision.base)


def engine_memory(server: EngineConfig, footprint: EngineFootprint) -> EngineMemory:
    model, parallel, precision, engine = (
        server.architecture,
        server.parallel,
        server.precision,
        server.engine,
    )
    stage, (sequences, tokens) = server.stage, server.limits
    tokens = min(tokens, engine.pass_tokens or tokens)
    base_bytes = value_bytes(precision.base)
    # Expert kernels keep a workspace for a full step's rows, also while the sampler runs.
    experts = [block for block, _ in model.blocks if isinstance(block, Experts)]
    rows = max((b.top_k * (b.matrices(parallel)[1].outputs + b.hidden) for b in experts), default=0)
    rows = rows * parallel.dp // parallel.ep if parallel.dp > 1 else rows
    if precision.of("experts") == "mxfp4" and not engine.mxfp4_workspace:
        rows = 0
    if engine.pool == "none":  # it reserves nothing, so its limit on sequences costs no room
        sequences = 1
    elif engine.pool == "static":  # it warms up only the batches that it captures
        sequences = min(sequences, max(captured_graphs(server).decode.max_tokens, 1))
    logit_bytes = footprint.logit_bytes + (_SORT_BYTES if engine.sorts_logits else 0)
    sampling_bytes = sequences * model.embedding.vocabulary * logit_bytes
    table_bytes = model.rotary_values * base_bytes
    if engine.host_embedding:  # llama.cpp, which also computes rotations as it goes
        table_bytes = -stage.weights_by_role.get("embedding", 0)
    return EngineMemory(
        weights=server.weights_bytes + server.offloaded.buffer_bytes,
        activations=max(
            tokens * forward_bytes(model, parallel, precision),
            sampling_bytes + tokens * rows * base_bytes,
        ),
        runtime=footprint.runtime_bytes + footprint.collective_bytes * (parallel.tp > 1),
        graphs=_graph_bytes(server, footprint),
        tables=table_bytes + server.adapter_slots_bytes,
    )


def _graph_bytes(server: EngineConfig, footprint: EngineFootprint) -> float:
    """Each graph records every layer's kernels, and all share the largest one's activations."""
    graphs = captured_graphs(server)
    if not graphs.max_tokens:
        return 0
    layers_bytes = footprint.graph_layer_bytes * server.architecture.layers / server.parallel.pp
    count = len(graphs.decode.sizes) + len(graphs.prefill.sizes)
    if not count:  # the engine does not say which sizes it captures
        return footprint.graph_bytes + layers_bytes
    more_tokens = max(graphs.max_tokens - _USUAL_GRAPH_TOKENS, 0)
    more_bytes = more_tokens * forward_bytes(server.architecture, server.parallel, server.precision)
    return footprint.graph_bytes + layers_bytes * count / _USUAL_GRAPHS + more_bytes


def server_memory(server: EngineConfig, calibration: Calibration) -> EngineMemory:
    return engine_memory(server, EngineFootprint(**calibration.footprint))


def pool_bytes(server: EngineConfig, memory: EngineMemory) -> float:
    """Negative where the engine cannot start. `data/engines.toml` names the rules."""
    engine, total = server.engine, server.device.memory_bytes
    loaded = memory.weights + memory.tables + memory.runtime
    if engine.pool == "total":
        taken = loaded + memory.activations + memory.graphs * engine.graphs_in_pool
        return engine.memory_fraction * total - taken
    if engine.pool == "static":
        static_bytes = static_fraction(server) * (total - memory.runtime - CUDA_CONTEXT_BYTES)
        image_bytes = engine.image_cache_mib * MIB if server.takes_images else 0
        return static_bytes - memory.weights - memory.tables - image_bytes
    free_bytes = total - sum(memory) - CUDA_CONTEXT_BYTES
    if engine.pool in ("free", "none"):
        return engine.memory_fraction * free_bytes - engine.margin_gib * GIB
    # The margin guards the device, so it takes nothing from a fraction that leaves as much free.
    margin_bytes = max(engine.margin_gib * GIB, 0.75 * memory.activations)
    return min(engine.memory_fraction * total - sum(memory), free_bytes - margin_bytes)


class KvPool(NamedTuple):
    """The cache on one GPU, and what a sequence takes from it."""

    size_bytes: int
    block_tokens: int
    state: SequenceState
    in_flight_tokens: int = 0  # of a prompt, which windowed layers hold beside their window
    state_copies: int = 1  # of its recurrent state, that a request may hold at once
    # Where recurrent state has a pool of its own: its size, and the requests that it seats.
    state_pool_bytes: int = 0
    sequence_slots: int | None = None

    @property
    def tokens(self) -> int:
        """How many it holds, in sequences shorter than any window. 0 if none is ever cached."""
        block_bytes = self.state.token_bytes * self.block_tokens
        return max(0, int(block_bytes and self.size_bytes // block_bytes)) * self.block_tokens

    def sequence_bytes(self, tokens: int) -> float:
        return self.state.size_bytes(tokens, self.block_tokens)

    def prefill_bytes(self, tokens: int) -> float:
        """The most that a sequence holds, which is while its prompt runs."""
        windows = tuple(
            (window + self.in_flight_tokens, size) for window, size in self.state.windows
        )
        state = SequenceState(
            self.state.full_bytes_per_token, windows, self.state.fixed_bytes * self.state_copies
        )
        return state.size_bytes(tokens, self.block_tokens)

    def batch_bytes(self, batch: int, tokens: int) -> float:
        """The size at which the pool runs `batch` sequences, the last still in its prompt."""
        size_bytes = (batch - 1) * self.sequence_bytes(tokens) + self.prefill_bytes(tokens)
        if self.sequence_slots is None or batch <= self.sequence_slots:
            return size_bytes
        # The two pools grow in proportion.
        return max(size_bytes, abs(self.size_bytes) * (1 + batch) / (1 + self.sequence_slots))

    def sequences(self, tokens: int) -> int:
        """How many sequences of this length it runs at once."""
        others = (self.size_bytes - self.prefill_bytes(tokens)) // self.sequence_bytes(tokens)
        most = max(int(others) + 1, 0)
        return most if self.sequence_slots is None else min(most, self.sequence_slots)


def kv_pool(
    server: EngineConfig, calibration: Calibration, sharers: int = 1, gpu_bytes: float | None = None
) -> KvPool:
    """With an offloaded cache, the size counts both parts. `sharers` replicas pool one tier.

    `gpu_bytes` replaces what the engine would leave.
    """
    engine = server.engine
    full, windows, fixed = server.state
    whole_windows = tuple((window, math.ceil(each_bytes)) for window, each_bytes in windows)
    state = SequenceState(math.ceil(full), whole_windows, math.ceil(fixed))
    size_bytes = gpu_bytes or pool_bytes(server, server_memory(server, calibration))
    states_bytes, sequence_slots = 0.0, None
    if engine.state_ratio and state.fixed_bytes and state.token_bytes:
        states_bytes, sequence_slots = state_pool(server, size_bytes)
        size_bytes -= states_bytes
        state = state._replace(fixed_bytes=0)
    if server.kv_cache_tokens:
        size_bytes = server.kv_cache_tokens * counted_token_bytes(server, state)
    placement = server.mechanisms.placement
    if placement.kv_offload_share:
        size_bytes = min(
            size_bytes / placement.kv_gpu_share(server.architecture, server.parallel),
            tier_room_bytes(server, sharers) / server.gpus / placement.kv_offload_share,
        )
    # A retention policy is taken to drop tokens as it goes, unlike the model's own windows.
    steps = 0 if server.mechanisms.retention.given() else engine.steps_in_flight
    return KvPool(
        int(size_bytes),
        engine.block_tokens,
        state,
        in_flight_tokens=steps * server.limits.max_batched_tokens,
        state_copies=engine.state_copies if server.mechanisms.cache.prefix_caching else 1,
        state_pool_bytes=int(states_bytes),
        sequence_slots=sequence_slots,
    )


def counted_token_bytes(server: EngineConfig, state: SequenceState) -> float:
    """The bytes behind each token of a pool's size. SGLang counts those of its full layers."""
    if server.splits_pool and state.full_bytes_per_token:
        return state.full_bytes_per_token
    return state.token_bytes


def logged_tokens(server: EngineConfig, pool: KvPool) -> int:
    """The pool's size in tokens, as this version of the engine counts it in its log."""
    state = pool.state
    if not state.token_bytes:
        return pool.sequences(server.context) * server.context
    if server.engine.counts_requests:
        requests = max(pool.size_bytes, 0) / pool.prefill_bytes(server.context)
        return int(requests * server.context) if state.windows or state.fixed_bytes else pool.tokens
    return pool._replace(state=SequenceState(counted_token_bytes(server, state))).tokens


def tier_room_bytes(server: EngineConfig, sharers: int = 1) -> float:
    """What one replica's weights leave of its offload tier. A pooled tier holds them once."""
    tier, weights_bytes = server.tier(), server.offloaded.stored_bytes * server.gpus
    if weights_bytes > tier.free_bytes:
        raise DoesNotFitError(
            f"{server} offloads {gib(weights_bytes)} of weights, and the {tier.name} tier has room "
            f"for {gib(tier.free_bytes)}. Offload less, or raise capacity_gib under "
            f"[tiers.{tier.name}] in a scenario."
        )
    return (tier.free_bytes - weights_bytes) / (sharers if tier.pooled else 1)


def require_pool(
    server: EngineConfig, calibration: Calibration, tokens: int = 1, sharers: int = 1
) -> KvPool:
    """The pool, if it holds a sequence of `tokens`."""
    tier_room_bytes(server)
    pool = kv_pool(server, calibration, sharers)
    weights, *others = server_memory(server, calibration)
    # A pool whose size is given says nothing of the weights.
    has_room = pool.sequence_bytes(tokens) <= pool.size_bytes and pool.sequence_slots != 0
    if has_room and weights < server.device.memory_bytes:
        return pool
    cache = f", and {tokens:,} tokens of cache {gib(pool.sequence_bytes(tokens))}" * (tokens > 1)
    raise DoesNotFitError(
        f"{server} does not fit: each GPU has {gib(server.device.memory_bytes)}; its weights take "
        f"{gib(weights)}, the engine {gib(sum(others))} and a margin{cache}. "
        "Raise --tp, choose a larger GPU, quantise with --weight-dtype, or offload."
    )
