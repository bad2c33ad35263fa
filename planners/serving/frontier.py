"""Finds what tighter and looser latency targets would cost, by planning for each."""

from collections.abc import Callable
from dataclasses import replace

from ...models.base.progress import Progress, with_progress
from ...models.base.settings import with_options
from ...models.scenarios.serving import Scenario
from .results import Plan, PlanOption

_TARGET_FACTORS = (1 / 4, 1 / 3, 1 / 2, 3 / 4, 1, 3 / 2, 2, 4)


def with_frontier(
    plan: Plan, scenario: Scenario, plan_for: Callable[[Scenario], Plan], progress: Progress
) -> Plan:
    """Adds the Pareto frontier: from tight targets to loose, each option that beats all before."""

    def score(option: PlanOption) -> float:
        return -option.request_rate_per_s if plan.ranked_by == "rate" else option.usd_per_hour or 0

    frontier: list[PlanOption] = []
    for factor in with_progress(_TARGET_FACTORS, "Tracing the frontier", progress):
        targets = {name: limit_s * factor for name, limit_s in scenario.targets.limits_s().items()}
        options = (plan if factor == 1 else plan_for(with_options(scenario, **targets))).options
        if options and (not frontier or score(options[0]) < score(frontier[-1])):
            frontier.append(options[0])
    return replace(plan, frontier=frontier)
