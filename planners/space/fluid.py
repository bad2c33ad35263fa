"""A fluid model of one replica, in which traffic is perfectly even and every request is the mean.

It is optimistic, because nothing queues. The search uses it only to rank and prune candidates.
"""

from typing import NamedTuple, Self

import numpy as np

from ...estimators.serving.step import PS_PER_S, StepCosts
from ...models.traffic.sharing import Ints
from ...models.traffic.workloads import Workload
from ...sim.serving.design import Design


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
        served = np.zeros(len(workload), dtype=bool)
        served[workload.measured] = workload.total_tokens[workload.measured] <= context
        inputs = 1.0 * workload.input_tokens[served]
        decodes = workload.output_tokens[served] - 1.0
        prefills = inputs - cached[served]
        prefill_context = prefills @ (inputs - prefills / 2) / prefills.sum()
        decode_context = decodes @ (inputs + decodes / 2) / max(decodes.sum(), 1)
        shared = cached[served].mean()
        means = prefills.mean(), decodes.mean(), prefill_context, decode_context, shared
        return cls(*map(float, means))


def step_s(costs: StepCosts, request: MeanRequest, decodes: int, prefill_tokens: int) -> float:
    """Returns the time of a step that decodes `decodes` mean requests beside `prefill_tokens`."""
    context = round(request.decode_context)
    below = [(decodes * min(context, knot), 0) for knot in costs.server.knots]
    decode_ps = costs.decode_ps(decodes, decodes * context, below)[0]
    prefill_ps = 0
    if chunk := min(prefill_tokens, round(request.prefill_tokens)):
        prefix = max(0, round(request.prefill_context - chunk / 2))
        prefill_ps = costs.chunk_ps(chunk, prefix) * prefill_tokens // chunk
    prompts = (0, prefill_tokens, prefill_ps, prefill_tokens, 0)
    time_s = costs.step_ps(decodes, decode_ps, 0, prompts)[0] / PS_PER_S
    if streaming := costs.streaming:  # A plan may offload weights, but never the running KV cache.
        size_bytes = streaming.step_bytes(decodes, prefill_tokens, (), ())[0] * streaming.factors[0]
        transit_s = size_bytes / streaming.transit_bytes_per_s * costs.slowdown
        time_s = max(time_s, transit_s) + min(time_s, transit_s) * streaming.exposed
    return time_s


def max_batch_size(design: Design, request: MeanRequest) -> int:
    """Returns how many mean requests the scheduler and the KV cache let decode at once."""
    unshared_tokens = max(1, round(request.decode_context - request.shared_tokens))
    room = design.kv_pool.size_bytes / design.kv_pool.state.size_bytes(unshared_tokens)
    return max(1, min(design.costs.server.limits.max_num_seqs, int(room)))


class Capacity(NamedTuple):
    """The most requests a second that one replica can serve, and its decode batch at that rate."""

    rate_per_s: float
    batch_size: int


def capacity(design: Design, request: MeanRequest, tpot_s: float | None) -> Capacity:
    """Finds the step size that serves the most requests while a step stays within `tpot_s`.

    With even traffic, every step holds prefill and decode tokens in the mean request's ratio.
    """
    request_tokens = request.prefill_tokens + request.decode_tokens
    largest: float = design.costs.server.limits.max_batched_tokens
    if request.decode_tokens:
        full_batch = max_batch_size(design, request) * request_tokens / request.decode_tokens
        largest = min(largest, full_batch)
    best = Capacity(0.0, 1)
    for tokens in np.unique(np.geomspace(1, largest, 48).astype(int)).tolist():
        decodes = int(tokens * request.decode_tokens / request_tokens)
        time_s = step_s(design.costs, request, decodes, tokens - decodes)
        # A lone decode may see no prompt at all, so the target rules out only larger batches.
        if decodes <= 1 or time_s <= (tpot_s or time_s):
            best = max(best, Capacity(tokens / request_tokens / time_s, max(decodes, 1)))
    return best
