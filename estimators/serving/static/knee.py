"""The batch past which throughput hardly grows, and the memory that stopping there frees."""

from bisect import bisect_left
from dataclasses import dataclass, replace

import numpy as np

from ....models.base.ops import Floats
from ....models.base.units import GIB
from ....models.serving.engine_config import EngineConfig
from ...memory.kv_pool import KvPool, kv_pool
from ...memory.startup import state_blocks_bytes, with_given_limit, with_running_limit
from .steps import StaticBatch

KNEE_GAIN = 1.1  # From the knee on, no doubling of the batch multiplies throughput by more.
# The batches that are priced: 1 to 16, and then eight equal steps in each doubling, to 16,384.
_SIZES = np.r_[1:8, np.outer(2.0 ** np.arange(11), np.arange(8, 16)).ravel(), 2**14]
_SPARE_BYTES = 0.5 * GIB  # A smaller pool keeps this beyond its need, since its size is estimated.
_FRACTIONS = [percent / 100 for percent in range(1, 101)]


@dataclass(frozen=True)
class Knee:
    """The batch at the knee. `docs/commands.md` explains the fields."""

    batch: int
    limited_by: str | None  # memory or engine, if that limit comes before the knee
    largest_batch: int
    output_tokens_per_s: float
    ttft_ms: float
    tpot_ms: float | None
    freed_bytes: int
    max_num_seqs: int
    memory_fraction: float | None
    context: int | None  # a limit on tokens, where the server's own would not start
    flags: str | None = None


def knee_of(sizes: Floats, throughput: Floats) -> float:
    """Return the first of some rising sizes from which no doubling gains much.

    A dip, such as that beyond the largest CUDA graph, counts as level.
    """
    best = np.maximum.accumulate(throughput)
    still_grows = np.interp(2 * sizes, sizes, best) > KNEE_GAIN * best
    return float(sizes[np.flatnonzero(still_grows).max(initial=-1) + 1])


def find_knee(static: StaticBatch, pool: KvPool) -> Knee | None:
    """Return the knee, or the largest batch that can run if that is less. With none, it is None."""
    config = static.config
    limits = {
        "memory": pool.sequences(static.context) // config.virtual_engines,
        "engine": with_running_limit(config, pool).limits.max_num_seqs,
    }
    if not static.decode_steps:  # With nothing to decode, the prompts of one step are the batch.
        in_a_step = max(config.limits.max_batched_tokens // static.input_tokens, 1)
        limits["engine"] = min(limits["engine"], in_a_step)
    limit = min(limits, key=limits.__getitem__)
    if not (largest := limits[limit]):
        return None
    ranks = config.parallel.attention_dp
    sizes = np.union1d(_SIZES, [largest])
    prefill_s = static.prefill(ranks * sizes).time.total_s
    decode_s = (
        0 * sizes if config.architecture.pooling else static.decode(ranks * sizes).time.total_s
    )
    throughput = ranks * sizes * static.output_tokens / (prefill_s + static.decode_steps * decode_s)
    unlimited = knee_of(sizes, throughput)
    sequences = min(int(unlimited), largest)
    place = sizes.searchsorted(sequences)
    limited_by = limit if unlimited > largest else None
    # To start, vLLM needs room for one request of the whole context, and llama.cpp for one a slot.
    whole = sequences if config.engine.backend else 1
    context = None if pool.sequences(config.context) >= whole else static.context
    fraction, freed_bytes = None, 0
    if limited_by != "memory":
        fraction, freed_bytes = _smaller_pool(
            static, pool, sequences, largest, context or config.context
        )
    return Knee(
        batch=ranks * sequences,
        limited_by=limited_by,
        largest_batch=ranks * largest,
        output_tokens_per_s=float(throughput[place]),
        ttft_ms=1e3 * static.ttft_s(ranks * sequences, prefill_s[place]),
        tpot_ms=None if config.architecture.pooling else 1e3 * float(decode_s[place]),
        freed_bytes=freed_bytes,
        max_num_seqs=sequences,
        memory_fraction=fraction,
        context=context,
    )


def _smaller_pool(
    static: StaticBatch, pool: KvPool, sequences: int, largest: int, longest: int
) -> tuple[float | None, int]:
    """Return the least memory fraction that holds so many sequences, and the bytes that it frees.

    It also holds one request of the `longest` length.

    An engine fills its share of the GPU whatever its limit on sequences, so only a smaller share
    frees anything. One that has no such share takes what its sequences need, so it frees
    what the `largest` batch would take beyond these.
    """
    config = with_given_limit(static.config, sequences)
    if not pool.sequence_bytes(static.context):  # An encoder has no cache.
        return None, 0
    if config.engine.backend or config.engine.pool == "none":
        return None, round((largest - sequences) * pool.sequence_bytes(static.context))
    in_flight = sequences * config.virtual_engines

    def pool_at(fraction: float) -> tuple[EngineConfig, KvPool]:
        trial = replace(config, engine=replace(config.engine, memory_fraction=fraction))
        return trial, kv_pool(trial, static.calibration)

    def holds(fraction: float) -> bool:
        trial, own = pool_at(fraction)
        needs_bytes = own.batch_bytes(in_flight, static.context), own.prefill_bytes(longest)
        return max(*needs_bytes, state_blocks_bytes(trial, own)) + _SPARE_BYTES <= own.size_bytes

    fraction = _FRACTIONS[bisect_left(_FRACTIONS, True, hi=len(_FRACTIONS) - 1, key=holds)]
    _, smaller = pool_at(fraction)
    freed_bytes = pool.size_bytes + pool.state_pool_bytes
    freed_bytes -= smaller.size_bytes + smaller.state_pool_bytes
    return (fraction, freed_bytes) if freed_bytes > 0 and holds(fraction) else (None, 0)
