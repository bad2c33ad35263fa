"""Whether an engine starts with its settings, and the limit on sequences that it then runs with."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from ...models.base.units import gib
from ...models.records.calibration import Calibration
from ...models.serving.engine_config import EngineConfig
from .memory import (
    CUDA_CONTEXT_BYTES,
    KvPool,
    counted_token_bytes,
    kv_pool,
    logged_tokens,
    server_memory,
)
from .memory_sglang import default_requests

# A limit that roofcast chooses counts on only this share of the blocks for recurrent state, since
# the pool is an estimate. That costs nothing, as a running sequence takes two blocks or more.
_SURE_BLOCKS_SHARE = 0.8


def startup_error(server: EngineConfig, calibration: Calibration, tokens: int | None = None) -> str:
    """Why the engine would not start and serve a request of `tokens`, or "" if it would.

    `tokens` is by default the server's whole context. The reason is a clause with no full stop.
    """
    tokens = tokens or server.context
    pool = kv_pool(server, calibration)
    memory = server_memory(server, calibration)
    weights = f"{gib(memory.weights)} of weights on each GPU of {gib(server.device.memory_bytes)}"
    if server.adapter_slots:
        weights += f", and {gib(server.adapter_slots_bytes)} of slots for adapters,"
    if pool.size_bytes <= 0 or memory.weights >= server.device.memory_bytes:
        return f"{weights} leave no room for a KV cache"
    if server.kv_cache_tokens and server.kv_cache_tokens > (
        most := _most_tokens(server, calibration)
    ):
        return (
            f"--kv-cache-tokens {server.kv_cache_tokens} needs {gib(pool.size_bytes)} beside "
            f"{weights.rstrip(',')}; the largest pool that fits has {most:,} tokens"
        )
    if pool.sequence_slots == 0:
        return f"{weights} leave too little room for the recurrent state of one request"
    paged_adapter_bytes = 0 if server.adapter_slots else server.adapter_bytes
    if pool.prefill_bytes(tokens) + paged_adapter_bytes > pool.size_bytes:
        return f"{weights} leave no room for a request of {tokens:,} tokens"
    if fault := budget_fault(server, tokens):
        return fault
    if _lacks_state_blocks(server, pool):
        return (
            f"{server.engine.name} needs a block of recurrent state for each of its "
            f"{server.limits.max_num_seqs:,} sequences, and the pool has "
            f"{_state_blocks(server, pool):,}"
        )
    return ""


def budget_fault(server: EngineConfig, tokens: int) -> str:
    """Why the engine refuses its token budget for a request of `tokens`, or "" if it does not."""
    engine = server.engine
    budget = server.limits.max_batched_tokens
    if engine.checks_context and not engine.chunked and server.is_context_given and budget < tokens:
        return (
            f"{engine.name} {engine.version} runs each prompt whole, and a step of {budget:,} "
            f"tokens does not hold a request of {tokens:,}"
        )
    return ""


def max_startable_sequences(
    server: EngineConfig, calibration: Calibration, tokens: int | None = None
) -> int:
    """The largest limit on sequences, up to the server's own, that it safely starts with.

    It is 0 if no limit cures the server's `start_fault`.
    """

    def refuses(trial: EngineConfig) -> bool:
        is_near = _lacks_state_blocks(trial, kv_pool(trial, calibration), _SURE_BLOCKS_SHARE)
        return is_near or bool(startup_error(trial, calibration, tokens))

    return _largest_limit(server, refuses)


def with_startable_limit(server: EngineConfig, calibration: Calibration) -> EngineConfig:
    """The server with a lower limit on sequences, if none was given and the engine would refuse
    its own default for want of blocks of recurrent state."""

    def refuses(trial: EngineConfig, share: float = 1) -> bool:
        return _lacks_state_blocks(trial, kv_pool(trial, calibration), share)

    if server.given_num_seqs or not server.state.fixed_bytes or not refuses(server):
        return server
    sequences = _largest_limit(server, lambda trial: refuses(trial, _SURE_BLOCKS_SHARE))
    return _given_limit(server, sequences) if sequences else server


def limit_warnings(asked: EngineConfig, started: EngineConfig) -> list[str]:
    """Tells the user of a limit that `with_starting_limit` had to choose."""
    if started.given_num_seqs == asked.given_num_seqs:
        return []
    return [
        f"{asked.engine.name} does not start with its default of {asked.limits.max_num_seqs:,} "
        "sequences, as each needs a block of recurrent state. This answer is for "
        f"--max-num-seqs {started.given_num_seqs}, with which it starts."
    ]


def max_running_sequences(server: EngineConfig, pool: KvPool) -> int:
    """The most sequences that run at once. SGLang lowers its limit to suit its pools."""
    limits = [server.limits.max_num_seqs]
    if pool.sequence_slots is not None:
        limits.append(pool.sequence_slots)
    if server.engine.pool == "static" and not server.given_num_seqs:
        limits.append(default_requests(server, logged_tokens(server, pool)))
    return min(limits)


def state_blocks_bytes(server: EngineConfig, pool: KvPool) -> float:
    """The least pool that the engine's limit on sequences needs, or 0 if it asks for none.

    vLLM captures a decode graph for its whole limit, with a block of state for each sequence.
    """
    engine = server.engine
    if not (engine.checks_states and engine.graph_tokens and server.layer_groups.state_blocks):
        return 0
    block_bytes = pool.state.fixed_bytes / server.layer_groups.state_blocks
    return server.limits.max_num_seqs * block_bytes


def _given_limit(server: EngineConfig, sequences: int) -> EngineConfig:
    limits = server.limits._replace(max_num_seqs=sequences)
    return replace(server, limits=limits, given_num_seqs=sequences)


def _largest_limit(server: EngineConfig, refuses: Callable[[EngineConfig], bool]) -> int:
    """A lower limit never needs more memory, so bisection finds the last that passes."""
    limits = range(1, server.limits.max_num_seqs + 1)
    return bisect_left(limits, True, key=lambda limit: refuses(_given_limit(server, limit)))


def _state_blocks(server: EngineConfig, pool: KvPool) -> int:
    return int(server.limits.max_num_seqs * pool.size_bytes / state_blocks_bytes(server, pool))


def _lacks_state_blocks(server: EngineConfig, pool: KvPool, share: float = 1) -> bool:
    return state_blocks_bytes(server, pool) > share * max(pool.size_bytes, 0)


def _most_tokens(server: EngineConfig, calibration: Calibration) -> int:
    """The largest pool that may be given, which takes the engine's margin too."""
    usual = replace(server, kv_cache_tokens=None)
    free_bytes = server.device.memory_bytes - sum(server_memory(usual, calibration))
    pools = [
        kv_pool(usual, calibration),
        kv_pool(usual, calibration, gpu_bytes=free_bytes - CUDA_CONTEXT_BYTES),
    ]
    token_bytes = counted_token_bytes(server, pools[0].state)
    if not token_bytes:
        return 0
    return max(int(max(pool.size_bytes for pool in pools) // token_bytes), 0)
