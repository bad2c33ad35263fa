"""What a tighter or a looser latency target would cost."""

from collections.abc import Callable
from dataclasses import replace

from ...models.base.progress import Progress, with_progress
from ...models.scenarios.serving import Scenario
from .results import Plan, PlanOption

_SCALES = (1 / 4, 1 / 3, 1 / 2, 3 / 4, 1, 3 / 2, 2, 4)  # of both targets


def with_frontier(
    plan: Plan, scenario: Scenario, best_of: Callable[[Scenario], Plan], progress: Progress
) -> Plan:
    """From the tightest targets to the loosest, each option that does better than all before."""

    def score(option: PlanOption) -> float:
        return -option.request_rate_per_s if plan.ranked_by == "rate" else option.usd_per_hour or 0

    limits_s, frontier = scenario.targets.limits_s(), list[PlanOption]()
    for scale in with_progress(_SCALES, "Tracing the frontier", progress):
        targets = replace(scenario.targets, **{name: s * scale for name, s in limits_s.items()})
        found = plan if scale == 1 else best_of(replace(scenario, targets=targets))
        frontier += [o for o in found.options[:1] if not frontier or score(o) < score(frontier[-1])]
    return replace(plan, frontier=frontier)
