"""The time and the cost of a run on one layout, and the time within which it surely ends."""

import math
from statistics import NormalDist
from typing import NamedTuple

from ....estimators.intervals import Spread
from ....estimators.posterior import END_CHANCE, quantile
from ....estimators.training.campaign import SteadyState, WholeRun, whole_run
from ....models.training.campaign import Campaign

_MANY_FAILURES = 100  # from so many, their number is taken to be normally distributed


class RunCost(NamedTuple):
    """A run's expected totals, and how far its time may lie from them."""

    run: WholeRun
    spread: Spread  # of a step's time
    within_s: float  # It ends within this time, at the campaign's confidence.

    @property
    def time_s(self) -> float:
        """The middle estimate, with checkpoints and the expected failures."""
        return self.run.days * 86400


def run_cost(campaign: Campaign, steady: SteadyState, spread: Spread) -> RunCost:
    """Price a run. Steps may be slower than estimated, and failures more than expected.

    The two are independent, so their margins add in squares. The last checkpoint counts too.
    """
    run = whole_run(campaign, steady)
    time_s = run.days * 86400
    chance = campaign.confidence / 100
    slower_s = time_s * (step_factor(spread, chance) - 1)
    # A failure loses half of the work since the last checkpoint, and the time to start again.
    failure_s = min(run.checkpoint_every_s, time_s) / 2 + campaign.restart + run.checkpoint_write_s
    unlucky_s = max(_most_failures(run.failures, chance) - run.failures, 0) * failure_s
    margin_s = math.hypot(slower_s, unlucky_s) if slower_s > 0 else slower_s
    return RunCost(run, spread, time_s + margin_s + run.checkpoint_write_s)


def step_factor(spread: Spread, chance: float) -> float:
    """Return the factor on the estimate that real steps stay below with this chance."""
    wide = spread.widened(abs(quantile(chance)) / quantile(END_CHANCE))
    return wide.high if chance >= 0.5 else wide.low


def _most_failures(expected: float, chance: float) -> float:
    """Return the quantile of a Poisson distribution."""
    if expected >= _MANY_FAILURES:
        return NormalDist(expected, math.sqrt(expected)).inv_cdf(chance)
    count = 0
    below = term = math.exp(-expected)
    while below < chance:
        count += 1
        term *= expected / count
        below += term
    return count
