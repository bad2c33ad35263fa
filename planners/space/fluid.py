"""A fluid model of one replica, in which traffic is perfectly even and every request is the mean.

It is optimistic, because nothing queues. The search uses it only to suggest, rank and prune
candidates.
"""

from typing import NamedTuple, Self

import numpy as np

from ...estimators.serving.step import PS_PER_S, StepCosts
from ...models.scenarios.serving import Scenario
from ...models.traffic.sharing import Ints
from ...models.traffic.workloads import Workload
from ...sim.serving.design import Design
from ..trials.sampling import served_requests

SMALLEST_MEASURED_BUDGET = 1024
"""The smallest token budget among the runs that the shipped calibration was fitted on."""

_TOKEN_BUDGETS = (256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192)
_SEQUENCE_LIMITS = (4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768)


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


def _step_s(costs: StepCosts, request: MeanRequest, decodes: int, prefill_tokens: int) -> float:
    """Returns the time of a step that decodes `decodes` mean requests beside `prefill_tokens`."""
    context = round(request.decode_context)
    below = [(decodes * min(context, knot), 0) for knot in costs.config.knots]
    decode_attention_ps = costs.decode_attention_ps(decodes, decodes * context, below)[0]
    prefill_ps = 0
    if chunk := min(prefill_tokens, round(request.prefill_tokens)):
        prefix = max(0, round(request.prefill_context - chunk / 2))
        prefill_ps = costs.prefill_attention_ps(chunk, prefix) * prefill_tokens // chunk
    prompts = (0, prefill_tokens, prefill_ps, prefill_tokens, 0)
    time_s = costs.step_ps(decodes, decode_attention_ps, 0, prompts)[0] / PS_PER_S
    if streaming := costs.streaming:  # A plan may offload weights, but never the running KV cache.
        size_bytes = streaming.step_bytes(decodes, prefill_tokens, (), ())[0] * streaming.factors[0]
        transit_s = size_bytes / streaming.transit_bytes_per_s * costs.slowdown
        time_s = max(time_s, transit_s) + min(time_s, transit_s) * streaming.exposed
    return time_s


def _max_batch_size(design: Design, request: MeanRequest) -> int:
    """Returns how many mean requests the scheduler and the KV cache let decode at once."""
    unshared_tokens = max(1, round(request.decode_context - request.shared_tokens))
    room = design.kv_pool.size_bytes / design.kv_pool.state.size_bytes(unshared_tokens)
    return max(1, min(design.config.limits.max_num_seqs, int(room)))


class Capacity(NamedTuple):
    """The most requests a second that one replica can serve, and its decode batch at that rate."""

    rate_per_s: float
    batch_size: int


def capacity(design: Design, request: MeanRequest, tpot_s: float | None) -> Capacity:
    """Finds the step size that serves the most requests while a step stays within `tpot_s`.

    With even traffic, every step holds prefill and decode tokens in the mean request's ratio.
    """
    request_tokens = request.prefill_tokens + request.decode_tokens
    largest: float = design.config.limits.max_batched_tokens
    if request.decode_tokens:
        full_batch = _max_batch_size(design, request) * request_tokens / request.decode_tokens
        largest = min(largest, full_batch)
    best = Capacity(0.0, 1)
    for tokens in np.unique(np.geomspace(1, largest, 48).astype(int)).tolist():
        decodes = int(tokens * request.decode_tokens / request_tokens)
        time_s = _step_s(design.costs, request, decodes, tokens - decodes)
        # A lone decode may see no prompt at all, so the target rules out only larger batches.
        if decodes <= 1 or time_s <= (tpot_s or time_s):
            best = max(best, Capacity(tokens / request_tokens / time_s, max(decodes, 1)))
    return best


def paced_limits(
    design: Design, request: MeanRequest, batch_size: int, scenario: Scenario
) -> list[tuple[int, int]]:
    """Lists batch limits near those at which even a full step meets the TPOT target.

    Lower limits trade a longer wait for the first token against even gaps after it. Each pair has
    the sequences and the tokens of a step, and may be the design's own. `batch_size` is that of
    the design's `Capacity`.
    """
    tpot_s = scenario.targets.tpot
    fixed = scenario.deployment
    costs = design.costs
    if tpot_s is None or not request.decode_tokens:
        return []
    sequences, budget = design.config.limits
    largest = _max_batch_size(design, request)
    if fixed.max_num_seqs is None and _step_s(costs, request, largest, 0) > tpot_s:
        smaller = (limit for limit in _SEQUENCE_LIMITS if limit < largest)
        fast = (limit for limit in smaller if _step_s(costs, request, limit, 0) <= 0.9 * tpot_s)
        sequences = max(fast, default=sequences)
    engine = design.config.engine
    if engine.prefill_first:  # Decodes wait for a whole prompt, however it is chunked.
        return [(sequences, budget)]
    budgets = []
    if fixed.max_batched_tokens is None and engine.chunked:
        lower = [b for b in _TOKEN_BUDGETS if (fixed.max_num_seqs or 0) <= b < budget]
        decodes = min(batch_size, sequences, _TOKEN_BUDGETS[0])
        passing = sum(_step_s(costs, request, decodes, b - decodes) <= tpot_s for b in lower)
        # The likeliest winner comes first, because the first of equals is kept.
        places = [max(passing - 1, 0) + offset for offset in (1, 0, -1, 2, 3)]
        budgets = [lower[place] for place in places if 0 <= place < len(lower)]
        if SMALLEST_MEASURED_BUDGET in lower and max(budgets) < SMALLEST_MEASURED_BUDGET:
            budgets.append(SMALLEST_MEASURED_BUDGET)
    return [(min(sequences, b), b) for b in (*budgets, budget)]
