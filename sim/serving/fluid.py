"""A fluid model of one replica, in which the batch never varies and every request is the mean.

It is optimistic, because nothing queues. A search uses it to suggest, rank and prune candidates,
and `design_point.py` to find which costs a replica's capacity depends on.

A step here is one of a virtual engine, with the decodes and the prompts of all its data-parallel
ranks. A pipeline runs several such engines side by side.
"""

import math
from bisect import bisect_right
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np

from ...estimators.serving.lookups import Counts
from ...estimators.serving.step import PS_PER_S, StepBatch, StepBatches, StepCosts
from ...estimators.serving.step_time import TimeBreakdown
from ...models.serving.engine_config import EngineConfig
from ...models.traffic.sharing import Ints
from ...models.traffic.workloads import Workload
from .design import Design

_LOADS_TRIED = 32


def served_requests(workload: Workload, context: int) -> Ints:
    """Returns the indices of the measured requests that fit in `context` tokens."""
    measured = np.arange(len(workload))[workload.measured]
    return measured[workload.total_tokens[measured] <= context]


def cacheable_tokens(workload: Workload) -> Ints:
    """Returns how many tokens of each prompt a prefix cache of unlimited size would hold."""
    traits = workload.traits
    seen = set[int]()
    counts = np.zeros(len(workload), dtype=np.int64)
    for request, blocks in enumerate(traits.blocks or ()):
        counts[request] = sum(traits.block_tokens[block] for block in blocks if block in seen)
        seen.update(blocks)
        if traits.output_blocks is not None:
            seen.add(int(traits.output_blocks[request]))
    return np.minimum(counts, workload.input_tokens - 1)


class MeanRequest(NamedTuple):
    """The mean request of a workload, in tokens."""

    prefill_tokens: float  # These are the prompt tokens that must be computed.
    decode_tokens: float
    prefill_context: float  # The average prefill token attends to this many tokens.
    decode_context: float  # The average decode token attends to this many.
    shared_tokens: float  # Other requests may hold these tokens of its KV cache too.

    @classmethod
    def of(cls, workload: Workload, context: int, cached: Ints) -> Self:
        """Averages the measured requests that fit the context. `cached` has their cache hits."""
        served = served_requests(workload, context)
        inputs = 1.0 * workload.input_tokens[served]
        decodes = workload.output_tokens[served] - 1.0
        prefills = inputs - cached[served]
        prefill_context = prefills @ (inputs - prefills / 2) / prefills.sum()
        decode_context = decodes @ (inputs + decodes / 2) / max(decodes.sum(), 1)
        shared = cached[served].mean()
        means = prefills.mean(), decodes.mean(), prefill_context, decode_context, shared
        return cls(*map(float, means))

    @classmethod
    def fixed(cls, input_tokens: float, output_tokens: float) -> Self:
        """Returns a request of these lengths, of which no cache holds any part."""
        decodes = output_tokens - 1
        return cls(input_tokens, decodes, input_tokens / 2, input_tokens + decodes / 2, 0)

    def in_pool(self, config: EngineConfig) -> Self:
        """Returns the part of the request that a replica in this role works on."""
        if config.role == "decode":
            return self._replace(prefill_tokens=0, shared_tokens=0)
        return self._replace(decode_tokens=0) if config.role == "prefill" else self


class Step(NamedTuple):
    """A kind of step, and how many of them run for each step that a decoding request gets."""

    decodes: int
    prefill_tokens: int
    runs: float = 1


def _step_batch(
    costs: StepCosts, request: MeanRequest, decodes: int, prefill_tokens: int
) -> StepBatch:
    config = costs.config
    unit = config.mechanisms.generation.tokens_per_step  # A decode's length is counted in steps.
    context = round(request.decode_context / unit)
    below = [(decodes * min(context, math.ceil(knot / unit)), 0) for knot in config.knots]
    decode_attention_ps = costs.decode_attention_ps(decodes, decodes * context, below)[0]
    chunks = prefill_ps = 0
    rank_tokens = prefill_tokens  # of the busiest rank, which all the others wait for
    if chunk := min(prefill_tokens, round(request.prefill_tokens)):
        if (ranks := config.parallel.attention_dp) > 1:  # Ranks do not split a prompt's chunk.
            chunk = min(chunk, _prompt_room(config, request, decodes))
            rank_tokens = max(chunk, -(-prefill_tokens // ranks))
        prefix = max(0, round(request.prefill_context - chunk / 2))
        prefill_ps = costs.prefill_attention_ps(chunk, prefix) * rank_tokens // chunk
        chunks = round(rank_tokens / chunk)
        chunks = max(min(chunks, config.limits.max_num_seqs - decodes // ranks), 1)
    moved = (0.0, 0.0, 0.0)
    if costs.streaming:
        cached = [*(tokens for tokens, _ in below), decodes * context]
        moved = costs.streaming.step_bytes(decodes, prefill_tokens, cached, ())
    # Of the work at a prompt's end, only an image tower's matters. Each step has its share.
    ends: Counts = 0
    if chunk and config.mechanisms.vision.images:
        ends = prefill_tokens / request.prefill_tokens
    prompts = (chunks, rank_tokens, prefill_ps, prefill_tokens, ends)
    return decodes, decode_attention_ps, prompts, 0, moved


def step_s(costs: StepCosts, request: MeanRequest, decodes: int, prefill_tokens: int) -> float:
    """Returns the time of a step that decodes `decodes` mean requests beside `prefill_tokens`."""
    _, attention_ps, prompts, _, moved = _step_batch(costs, request, decodes, prefill_tokens)
    time_ps = costs.step_ps(decodes, attention_ps, 0, prompts)[0]
    return (costs.streamed_ps(time_ps, 0, moved)[0] if costs.streaming else time_ps) / PS_PER_S


def total_s(costs: StepCosts, request: MeanRequest, steps: list[Step]) -> float:
    """Returns the time of all the runs of these steps."""
    return sum(runs * step_s(costs, request, decodes, tokens) for decodes, tokens, runs in steps)


def breakdown(costs: StepCosts, request: MeanRequest, steps: list[Step]) -> TimeBreakdown:
    """Returns the parts of `total_s`, which say how it depends on each constant."""
    rows = []
    for step in steps:
        batch = _step_batch(costs, request, step.decodes, step.prefill_tokens)
        decodes, attention_ps, prompts, adapters, moved = batch
        rows.append((decodes, attention_ps, *prompts, adapters, *moved))
    classes = costs.steps(StepBatches(*np.array(rows, dtype=float).T))
    return TimeBreakdown(classes, np.array([step.runs for step in steps], dtype=float))


def _prompt_room(config: EngineConfig, request: MeanRequest, decodes: int) -> int:
    """Returns the most prompt tokens that one rank takes in a step that also has these decodes."""
    decode_tokens = -(-decodes // config.parallel.attention_dp) * config.decode_query_len
    room = max(config.limits.max_batched_tokens - decode_tokens, 1)
    whole = min(math.ceil(request.prefill_tokens), config.context)
    return room if config.engine.chunked else max(room, whole)


def lone_prefill(config: EngineConfig, request: MeanRequest) -> list[Step]:
    """Returns the steps in which an idle replica computes the request's prompt."""
    chunks = math.ceil(request.prefill_tokens / _prompt_room(config, request, 0))
    return [Step(0, math.ceil(request.prefill_tokens / chunks), chunks)]


def decode_steps(config: EngineConfig, request: MeanRequest) -> float:
    """Returns the steps in which the request decodes, each of which may give several tokens."""
    return request.decode_tokens / config.mechanisms.generation.tokens_per_step


def steps_at(
    config: EngineConfig, request: MeanRequest, decodes: int, prompts: float
) -> list[Step]:
    """Returns the steps of an engine that starts `prompts` requests for each round of decodes.

    Prompts arrive at random and run as soon as they can, so most steps have none. That matters
    where a step with a prompt leaves its CUDA graph, or reads experts that the others skip.
    """
    if not (tokens := prompts * request.prefill_tokens):
        return [Step(decodes, 0)]
    beside = 0 if config.engine.prefill_first else decodes
    room = _prompt_room(config, request, beside)
    chunk = room * config.parallel.attention_dp
    if decodes:
        # A prompt that exceeds a rank's room takes several steps, in which others may join it.
        # They do not if the decodes wait for it, since no request then ends to make room.
        running = prompts if config.engine.prefill_first else max(prompts, tokens / room)
        busy_tokens = running * min(request.prefill_tokens, room) / -math.expm1(-running)
        chunk = min(math.ceil(busy_tokens), chunk)
    with_prompts = Step(beside, chunk, tokens / chunk)
    without = Step(decodes, 0, 1 - with_prompts.runs * bool(beside))
    return [with_prompts, without] if decodes and without.runs > 0 else [with_prompts]


def max_batch_size(design: Design, request: MeanRequest) -> int:
    """Returns how many mean requests the scheduler and the KV cache let decode in one step."""
    config = design.config
    unshared_tokens = max(1, round(request.decode_context - request.shared_tokens))
    room = design.engine_pool.size_bytes / design.kv_pool.state.size_bytes(unshared_tokens)
    return max(1, min(config.limits.max_num_seqs * config.parallel.attention_dp, int(room)))


class Capacity(NamedTuple):
    """The most requests a second that one replica can serve, and its batch and steps then."""

    rate_per_s: float
    batch_size: int  # The requests that decode in the whole replica.
    steps: list[Step]


def capacity(design: Design, request: MeanRequest, tpot_s: float | None) -> Capacity:
    """Finds the batch that serves the most requests while each gets a token every `tpot_s`.

    By Little's law, B requests that each decode for D steps start B / D prompts a round.
    """
    config = design.config
    engines = config.virtual_engines

    def at(batch: float, prompts: float) -> tuple[Capacity, float]:
        steps = steps_at(config, request, math.ceil(batch), prompts)
        time_s = total_s(design.costs, request, steps)
        return Capacity(engines * prompts / time_s, engines * math.ceil(batch) or 1, steps), time_s

    if not (rounds := decode_steps(config, request)):
        return at(0, 1)[0]
    largest: float = max_batch_size(design, request)
    if not config.engine.prefill_first:  # Decodes and prompts share each rank's token budget.
        budget = config.limits.max_batched_tokens * config.parallel.attention_dp
        largest = min(largest, budget / (request.prefill_tokens / rounds + config.decode_query_len))
    batches = _batches_up_to(largest)
    tried: dict[float, tuple[Capacity, float]] = {}

    def decoding(batch: float) -> tuple[Capacity, float]:
        return tried.get(batch) or tried.setdefault(batch, at(batch, batch / rounds))

    # A lone decode may see no prompt at all, so the target rules out only larger batches.
    best, lone_s = decoding(batches[0])
    limit_s = (tpot_s or math.inf) * config.mechanisms.generation.tokens_per_step
    end = bisect_right(batches, limit_s, lo=1, key=lambda batch: decoding(batch)[1])
    last, last_s = decoding(batches[end - 1])
    if end < len(batches) and last_s < limit_s:  # The target is met up to between two batches.
        over, over_s = decoding(batches[end])
        share = (limit_s - last_s) / (over_s - last_s)
        rate_per_s = last.rate_per_s + share * (over.rate_per_s - last.rate_per_s)
        best = max(best, last._replace(rate_per_s=rate_per_s))
    # A smaller batch may serve more, as where it still has a CUDA graph.
    for batch in reversed(batches[:end]):
        if engines * batch / rounds / lone_s < best.rate_per_s:
            break
        best = max(best, decoding(batch)[0])
    return best


@lru_cache(maxsize=64)
def _batches_up_to(largest: float) -> tuple[float, ...]:
    """Returns rising batches that are whole numbers, but for the largest."""
    whole = np.geomspace(1, max(largest, 1), _LOADS_TRIED).round()
    return tuple(sorted(set(np.minimum(whole, largest).tolist())))
