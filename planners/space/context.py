"""The context length that a plan's replicas must have room for."""

import math

from ...models.base.errors import InputError
from ...models.llm.architecture import Architecture
from ...models.scenarios.serving import Scenario
from ...models.traffic.workloads import Workload
from ...sim.metrics.scenario_warnings import context_message, count_too_long
from ..engines.settings import longest_context

CONTEXT_STEP = 1024  # Planned contexts are multiples of this many tokens.
_CONVERSATION_MARGIN = 1.5  # Endless traffic brings conversations this much longer than a sample's.


def round_up_context(tokens: float) -> int:
    """Rounds a length up to a multiple of `CONTEXT_STEP`."""
    return math.ceil(tokens / CONTEXT_STEP) * CONTEXT_STEP


def needed_context(
    model: Architecture, scenario: Scenario, workload: Workload
) -> tuple[int, list[str]]:
    """Returns the context in tokens, with a warning if a few requests are longer than that."""
    traffic = scenario.traffic
    longest = float(workload.total_tokens.max())
    if not traffic.trace:  # Generated traffic goes on, so in time it reaches its longest lengths.
        if (traffic.shared.turns or 1) > 1:
            longest *= _CONVERSATION_MARGIN
        else:
            longest = max(
                longest, traffic.longest("input_tokens") + traffic.longest("output_tokens")
            )
    rounded = round_up_context(longest)
    context = scenario.deployment.context or min(rounded, model.context or rounded)
    too_long = count_too_long(workload, context)
    if not too_long:
        return context, []
    message = context_message(workload, model.name, context, longest_context(model))
    if too_long > scenario.targets.allowed_misses(workload.measured_count):
        raise InputError(message)
    return context, [message]
