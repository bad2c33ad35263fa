"""Suggests batch limits that pace a replica, so that even its fullest steps meet a TPOT target."""

from ...models.scenarios.serving import Scenario
from ...sim.serving.design import Design
from ...sim.serving.fluid import MeanRequest, max_batch_size, step_s

SMALLEST_MEASURED_BUDGET = 1024
"""The smallest token budget among the runs that the shipped calibration was fitted on."""

_TOKEN_BUDGETS = (256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192)
_SEQUENCE_LIMITS = (4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768)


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
    largest = max_batch_size(design, request)
    if fixed.max_num_seqs is None and step_s(costs, request, largest, 0) > tpot_s:
        smaller = (limit for limit in _SEQUENCE_LIMITS if limit < largest)
        fast = (limit for limit in smaller if step_s(costs, request, limit, 0) <= 0.9 * tpot_s)
        sequences = max(fast, default=sequences)
    engine = design.config.engine
    if engine.prefill_first:  # Decodes wait for a whole prompt, however it is chunked.
        return [(sequences, budget)]
    budgets = []
    if fixed.max_batched_tokens is None and engine.chunked:
        lower = [b for b in _TOKEN_BUDGETS if (fixed.max_num_seqs or 0) <= b < budget]
        decodes = min(batch_size, sequences, _TOKEN_BUDGETS[0])
        passing = sum(step_s(costs, request, decodes, b - decodes) <= tpot_s for b in lower)
        # The likeliest winner comes first, because the first of equals is kept.
        places = [max(passing - 1, 0) + offset for offset in (1, 0, -1, 2, 3)]
        budgets = [lower[place] for place in places if 0 <= place < len(lower)]
        if SMALLEST_MEASURED_BUDGET in lower and max(budgets) < SMALLEST_MEASURED_BUDGET:
            budgets.append(SMALLEST_MEASURED_BUDGET)
    return [(min(sequences, b), b) for b in (*budgets, budget)]
