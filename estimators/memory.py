"""What an engine keeps on each GPU, and the KV pool that remains."""

import math
from typing import NamedTuple

from ..models.architecture import Architecture, SequenceState
from ..models.blocks import Attention, Experts, LatentAttention, Mlp, Shard
from ..models.calibration import Calibration, Footprint
from ..models.deployment import Server
from ..models.dtypes import Precision, value_bytes
from ..models.engines import Limits
from ..models.errors import DoesNotFitError
from ..models.units import GIB, gib

CUDA_CONTEXT_BYTES = 0.5 * GIB  # assumed; a pool sized from total memory does not see it
_LIVE_HIDDEN_STATES = 6  # the residual, its norm, the projections, and the block's output


class EngineMemory(NamedTuple):
    """Bytes on each GPU."""

    weights: float
    activations: float
    runtime: float
    graphs: float


def forward_bytes(model: Architecture, shard: Shard, precision: Precision, tokens: float) -> float:
    """The peak of one pass without gradients, which comes in the widest block."""
    widest = 0
    for block, _ in model.blocks:
        if isinstance(block, Attention | LatentAttention | Mlp | Experts):
            copies = block.top_k if isinstance(block, Experts) else 1
            values = (
                sum(m.outputs for m in block.matrices(shard)) + block.matrices(shard)[-1].inputs
            )
            widest = max(widest, copies * values)
    values = widest + _LIVE_HIDDEN_STATES * model.embedding.hidden
    return tokens * values * value_bytes(precision.base)


def engine_memory(
    model: Architecture, shard: Shard, precision: Precision, limits: Limits, footprint: Footprint
) -> EngineMemory:
    logits = limits.max_num_seqs * model.embedding.vocabulary
    # Expert kernels keep a workspace for a full step's rows, also while the sampler runs.
    experts = [block for block, _ in model.blocks if isinstance(block, Experts)]
    row_values = max(
        (b.top_k * (b.matrices(shard)[1].outputs + b.hidden) for b in experts), default=0
    )
    workspace_bytes = limits.max_batched_tokens * row_values * value_bytes(precision.base)
    return EngineMemory(
        weights=sum(model.weights_bytes(shard, precision).values()),
        activations=max(
            forward_bytes(model, shard, precision, limits.max_batched_tokens),
            logits * footprint.logit_bytes + workspace_bytes,
        ),
        runtime=footprint.runtime_bytes + footprint.collective_bytes * (shard.tp > 1),
        graphs=footprint.graph_bytes + footprint.graph_layer_bytes * model.layers / shard.pp,
    )


def server_memory(server: Server, calibration: Calibration) -> EngineMemory:
    layout = (server.architecture, server.shard, server.precision, server.limits)
    memory = engine_memory(*layout, Footprint(**calibration.footprint))
    if server.engine.host_embedding:
        roles = server.architecture.weights_bytes(server.shard, server.precision)
        memory = memory._replace(weights=memory.weights - roles.get("embedding", 0))
    return memory if server.engine.graph_tokens else memory._replace(graphs=0)


def pool_bytes(server: Server, memory: EngineMemory) -> float:
    """Negative where the engine cannot start. `data/engines.toml` names the three rules."""
    engine, total = server.engine, server.device.memory_bytes
    loaded = memory.weights + memory.runtime + memory.activations
    if engine.pool == "total":
        return engine.memory_fraction * total - loaded - memory.graphs * engine.graphs_in_pool
    warm = loaded + memory.graphs + CUDA_CONTEXT_BYTES
    if engine.pool == "free":
        return engine.memory_fraction * (total - warm)
    least_margin = (3 if server.device.vendor == "AMD" else 1) * GIB
    return engine.memory_fraction * total - warm - max(least_margin, 0.75 * memory.activations)


class KvPool(NamedTuple):
    size_bytes: int
    block_tokens: int
    state: SequenceState

    @property
    def tokens(self) -> int:
        """How many tokens it holds, in sequences shorter than any window."""
        block_bytes = self.state.size_bytes(1) * self.block_tokens
        return max(0, int(self.size_bytes // block_bytes)) * self.block_tokens

    def sequence_bytes(self, tokens: int) -> float:
        """In whole blocks."""
        state, block = self.state, self.block_tokens
        windowed = min(tokens, state.window or tokens)
        full_bytes = -(-tokens // block) * state.full_bytes_per_token
        return block * (full_bytes + -(-windowed // block) * state.window_bytes_per_token)

    def longest_sequence(self, context: int) -> int:
        """The most tokens, up to `context`, that one sequence can have."""
        fits, too_long = 0, context + 1
        while too_long - fits > 1:
            middle = (fits + too_long) // 2
            if self.sequence_bytes(middle) <= self.size_bytes:
                fits = middle
            else:
                too_long = middle
        return fits


def kv_pool(server: Server, calibration: Calibration) -> KvPool:
    full, windowed, window = server.architecture.state(server.shard, server.precision)
    state = SequenceState(math.ceil(full), math.ceil(windowed), window)
    if server.kv_cache_tokens:
        size_bytes = server.kv_cache_tokens * state.size_bytes(1)
    else:
        size_bytes = pool_bytes(server, server_memory(server, calibration))
    return KvPool(int(size_bytes), server.engine.block_tokens, state)


def require_pool(server: Server, calibration: Calibration, tokens: int = 1) -> KvPool:
    """The pool, if it holds a sequence of `tokens`."""
    pool = kv_pool(server, calibration)
    if pool.sequence_bytes(tokens) <= pool.size_bytes:
        return pool
    weights, *others = server_memory(server, calibration)
    cache = f", and {tokens:,} tokens of cache {gib(pool.sequence_bytes(tokens))}" * (tokens > 1)
    raise DoesNotFitError(
        f"{server} does not fit: each GPU has {gib(server.device.memory_bytes)}; its weights take "
        f"{gib(weights)}, the engine {gib(sum(others))} and a margin{cache}. "
        "Raise --tp, choose a larger GPU, or quantise with --weight-dtype."
    )
