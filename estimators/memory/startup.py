"""Whether an engine starts with its settings, and the limit on sequences that it then runs with."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace

from ...models.base.units import gib
from ...models.records.calibration import Calibration
from ...models.serving.engine_config import EngineConfig
from .kv_pool import (
    CUDA_CONTEXT_BYTES,
    KvPool,
    counted_token_bytes,
    engine_memory,
    free_bytes,
    kv_pool,
    logged_tokens,
    require_pool,
)
from .sglang_pool import default_requests

USUAL_MEMORY_FRACTION = 0.9  # what people give an engine where they set its share of a GPU
_RAISED_MEMORY_FRACTION = 0.95  # what they give one that does not start with its default

# A limit that roofcast chooses counts on only this share of the blocks for recurrent state, since
# the pool is an estimate. That costs nothing, as a running sequence takes two blocks or more.
_SURE_BLOCKS_SHARE = 0.8
_MIN_USEFUL_SEQUENCES = 16  # a lower limit on sequences saves next to nothing


def startup_error(config: EngineConfig, calibration: Calibration, tokens: int | None = None) -> str:
    """Why the engine would not start and serve a request of `tokens`, or "" if it would.

    `tokens` is by default the server's whole context. The reason is a clause with no full stop.
    """
    tokens = tokens or config.context
    pool = kv_pool(config, calibration)
    weights_bytes = engine_memory(config, calibration).weights
    weights = f"{gib(weights_bytes)} of weights on each GPU of {gib(config.device.memory_bytes)}"
    if config.adapter_slots:
        weights += f", and {gib(config.adapter_slots_bytes)} of slots for adapters,"
    if pool.size_bytes <= 0 or weights_bytes >= config.device.memory_bytes:
        return f"{weights} leave no room for a KV cache"
    given_tokens = config.kv_cache_tokens
    if given_tokens and given_tokens > (most := _max_pool_tokens(config, calibration)):
        return (
            f"--kv-cache-tokens {given_tokens} needs {gib(pool.size_bytes)} beside "
            f"{weights.rstrip(',')}; the largest pool that fits has {most:,} tokens"
        )
    if pool.sequence_slots == 0:
        return f"{weights} leave too little room for the recurrent state of one request"
    paged_adapter_bytes = 0 if config.adapter_slots else config.adapter_bytes
    if pool.prefill_bytes(tokens) + paged_adapter_bytes > pool.size_bytes:
        return f"{weights} leave no room for a request of {tokens:,} tokens"
    if error := token_budget_error(config, tokens):
        return error
    if (needed_bytes := state_blocks_bytes(config, pool)) > pool.size_bytes:
        sequences = config.limits.max_num_seqs
        return (
            f"{config.engine.name} needs a block of recurrent state for each of its {sequences:,} "
            f"sequences, and the pool has {int(sequences * pool.size_bytes / needed_bytes):,}"
        )
    return ""


def token_budget_error(config: EngineConfig, tokens: int) -> str:
    """Why the engine refuses its token budget for a request of `tokens`, or "" if it does not."""
    engine = config.engine
    budget = config.limits.max_batched_tokens
    if engine.checks_context and not engine.chunked and config.is_context_given and budget < tokens:
        return (
            f"{engine.name} {engine.version} runs each prompt whole, and a step of {budget:,} "
            f"tokens does not hold a request of {tokens:,}"
        )
    return ""


def state_blocks_bytes(config: EngineConfig, pool: KvPool) -> float:
    """The least pool that the engine's limit on sequences needs, or 0 if it asks for none.

    vLLM captures a decode graph for its whole limit, with a block of state for each sequence.
    """
    engine = config.engine
    if not (engine.checks_states and engine.graph_tokens and config.layer_groups.state_blocks):
        return 0
    block_bytes = pool.state.fixed_bytes / (
        config.layer_groups.state_blocks * config.decode_query_len
    )
    return config.limits.max_num_seqs * block_bytes


def max_startable_sequences(
    config: EngineConfig, calibration: Calibration, tokens: int | None = None
) -> int:
    """The largest limit on sequences, up to the server's own, that it safely starts with.

    It is 0 if no limit cures the server's `startup_error`.
    """

    def refuses(trial: EngineConfig) -> bool:
        is_near = _lacks_state_blocks(trial, calibration)
        return is_near or bool(startup_error(trial, calibration, tokens))

    return _largest_limit(config, refuses)


def with_startable_limit(config: EngineConfig, calibration: Calibration) -> EngineConfig:
    """The server with a lower limit on sequences, if none was given and the engine would refuse
    its own default for want of blocks of recurrent state."""
    is_at_risk = config.state.fixed_bytes and not config.given_num_seqs
    if not (is_at_risk and _lacks_state_blocks(config, calibration, share=1)):
        return config
    sequences = _largest_limit(config, lambda trial: _lacks_state_blocks(trial, calibration))
    return with_given_limit(config, sequences) if sequences else config


def limit_warnings(asked: EngineConfig, started: EngineConfig) -> list[str]:
    """Tell the user of a limit that `with_startable_limit` had to choose."""
    if started.given_num_seqs == asked.given_num_seqs:
        return []
    return [
        f"{asked.engine.name} does not start with its default of {asked.limits.max_num_seqs:,} "
        "sequences, as each needs a block of recurrent state. This answer is for "
        f"--max-num-seqs {started.given_num_seqs}, with which it starts."
    ]


def lower_limits(config: EngineConfig, batch: int) -> Iterator[dict[str, int]]:
    """Options that halve the limit on sequences again and again, while it still admits `batch`."""
    sequences = config.limits.max_num_seqs
    while (sequences := sequences // 2) >= max(batch, _MIN_USEFUL_SEQUENCES):
        yield {"max_num_seqs": sequences}


def with_running_limit(config: EngineConfig, pool: KvPool) -> EngineConfig:
    """The server with the limit on sequences that it really runs with, since SGLang lowers its
    limit to suit its pools."""
    sequences = config.limits.max_num_seqs
    if pool.sequence_slots is not None:
        sequences = min(sequences, pool.sequence_slots)
    if config.engine.pool == "static" and not config.given_num_seqs:
        sequences = min(sequences, default_requests(config, logged_tokens(config, pool)))
    limits = config.limits._replace(max_num_seqs=sequences)
    return config if limits == config.limits else replace(config, limits=limits)


def measured_run_pool(config: EngineConfig, calibration: Calibration, replicas: int) -> KvPool:
    """The pool of a run that is known to have started. Where the engine's defaults leave no room,
    whoever ran it must have raised the memory fraction."""
    pool = kv_pool(config, calibration, replicas)
    memory = engine_memory(config, calibration)
    total_bytes = config.device.memory_bytes
    gpu_share = config.kv_gpu_share
    # Only these are certain. Buffers for offloaded layers are an estimate, as activations are.
    certain_bytes = CUDA_CONTEXT_BYTES + config.weights_bytes + memory.tables
    room_bytes = (total_bytes - certain_bytes) / gpu_share
    needed_bytes = pool.sequence_bytes(config.context) * config.virtual_engines
    if config.engine.pool == "none":  # nothing is set aside, and the whole batch ran
        needed_bytes = max(needed_bytes, min(needed_bytes * config.limits.max_num_seqs, room_bytes))
    if pool.size_bytes < needed_bytes <= room_bytes:
        raised_bytes = _RAISED_MEMORY_FRACTION * total_bytes - sum(memory)
        return kv_pool(config, calibration, replicas, max(needed_bytes * gpu_share, raised_bytes))
    return require_pool(config, calibration, config.context * config.virtual_engines, replicas)


def with_given_limit(config: EngineConfig, sequences: int) -> EngineConfig:
    """The server as it is when its command states this limit on sequences."""
    limits = config.limits._replace(max_num_seqs=sequences)
    return replace(config, limits=limits, given_num_seqs=sequences)


def _largest_limit(config: EngineConfig, refuses: Callable[[EngineConfig], bool]) -> int:
    """A lower limit never needs more memory, so bisection finds the last that passes."""
    limits = range(1, config.limits.max_num_seqs + 1)
    return bisect_left(limits, True, key=lambda limit: refuses(with_given_limit(config, limit)))


def _lacks_state_blocks(
    config: EngineConfig, calibration: Calibration, share: float = _SURE_BLOCKS_SHARE
) -> bool:
    """Whether `share` of the pool is too little for a block of state for each sequence."""
    pool = kv_pool(config, calibration)
    return state_blocks_bytes(config, pool) > share * max(pool.size_bytes, 0)


def _max_pool_tokens(config: EngineConfig, calibration: Calibration) -> int:
    """The largest pool that the user may ask for, which may take the engine's margin too."""
    usual = replace(config, kv_cache_tokens=None)
    pool = kv_pool(usual, calibration)
    all_free_bytes = free_bytes(usual, engine_memory(usual, calibration))
    size_bytes = max(
        pool.size_bytes, kv_pool(usual, calibration, gpu_bytes=all_free_bytes).size_bytes
    )
    token_bytes = counted_token_bytes(config, pool.state)
    return max(int(size_bytes // token_bytes), 0) if token_bytes else 0
