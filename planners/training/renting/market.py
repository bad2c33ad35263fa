"""Finds the best of many offers of GPUs, and searches the layouts of as few as it can.

Every offer has a lower bound on its time for a token, which is raised in stages. It starts at the
time of the kernels alone. A screening then simulates the few best layouts, and at last the whole
search runs, as it would for a user who named those GPUs. The offer with the best bound is always
the next to go a stage further, so the first to reach the end is the best (branch and bound).
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from ....estimators.intervals import ASSUMED_SPREAD, Spread
from ....estimators.memory.overhead import FITS
from ....models.base.errors import InputError
from ..candidate import Candidate
from ..describing import steady_state
from ..question import Question
from ..search import is_likely
from .choice import Choice, choice_on
from .costs import RunCost, run_cost, step_factor
from .offers import Offer, offers_of

_SCREEN_MARGIN = 0.94  # The whole search seldom finds a step below this share of a screening's.
_SAME_COST_DIGITS = 4  # Lists round their prices, so a smaller difference decides nothing.


class Stage(IntEnum):
    """How far an offer has been searched."""

    BOUNDED = 0
    SCREENED = 1
    SEARCHED = 2


class Limits(NamedTuple):
    """What a layout must keep to."""

    within_s: float = math.inf  # for the run, at the campaign's confidence
    token_s: float = math.inf  # for each token that is trained on
    token_usd: float = math.inf
    may_be_tight: bool = False

    def allow(self, within_s: float, token_s: float, token_usd: float) -> bool:
        """Whether these figures keep to the limits."""
        return within_s <= self.within_s and token_s <= self.token_s and token_usd <= self.token_usd


class Quote(NamedTuple):
    """One layout on one offer, with the cost of its run."""

    prospect: "Prospect"
    candidate: Candidate
    cost: RunCost
    token_s: float  # between checkpoints and failures

    @property
    def token_usd(self) -> float:
        """The cost of each token of the run, which ranks the offers."""
        return self.prospect.usd_per_s * self.token_s / self.cost.run.useful_share


class Prospect:
    """An offer, and what is known about it so far."""

    def __init__(self, question: Question, offer: Offer, least_gpu_s: float) -> None:
        self._question = question
        self.offer = offer
        self.least_gpu_s = least_gpu_s  # for each token
        self.stage = Stage.BOUNDED
        self.found: list[Candidate] = []  # those that fit safely come first
        self.error: InputError | None = None
        self._quotes: dict[Candidate, Quote] = {}
        # GPUs without a price are compared only with each other, by their hours.
        self.usd_per_s = (offer.rental.usd_per_hour if offer.rental else offer.gpus) / 3600

    @cached_property
    def choice(self) -> Choice:
        """The search for layouts on these GPUs."""
        return choice_on(self._question, self.offer)

    def advance(self, stage: Stage) -> None:
        """Search up to this stage."""
        if stage <= self.stage:
            return
        self.stage = stage
        try:
            search = self.choice.search
            if not search.starts():
                return
            found = search.screened() if stage == Stage.SCREENED else search.fastest()
            # A deadline may call for a faster tight layout, but never for one that likely fails.
            self.found = found + list(filter(is_likely, search.risky))
            for best in found[:1]:
                self.quote(best)
        except InputError as error:  # such as a run that so many GPUs would never finish
            self.error, self.found = error, []

    def quote(self, candidate: Candidate) -> Quote:
        """Price the run of one layout."""
        if candidate not in self._quotes:
            steady = steady_state(self._question, self.choice, candidate)
            spread = Spread(*candidate.certainty.step_time_interval)
            cost = run_cost(self._question.campaign, steady, spread)
            self._quotes[candidate] = Quote(self, candidate, cost, 1 / steady.tokens_per_s)
        return self._quotes[candidate]

    def quotes(self, limits: Limits, margin: float = 1) -> Iterable[Quote]:
        """Yield the layouts found that keep to the limits if their times shrink by `margin`."""
        for each in self.found:
            if limits.may_be_tight or each.verdict == FITS:
                quote = self.quote(each)
                figures = (quote.cost.within_s, quote.token_s, quote.token_usd)
                if limits.allow(*(margin * figure for figure in figures)):
                    yield quote


class Market:
    """All the offers for one question. What it learns about them serves every later request."""

    def __init__(self, question: Question) -> None:
        self.question = question
        self.prospects: list[Prospect] = []
        self.refused: dict[str, InputError] = {}  # by the name of a GPU that cannot run the job
        for name in question.gpu_names:
            try:
                offers = offers_of(question, name)
                search = choice_on(question, offers[-1]).search
                least_gpu_s = search.kernels_gpu_s() / question.batch_tokens(search.plain_job)
            except InputError as error:
                self.refused[name] = error
            else:
                self.prospects += [Prospect(question, offer, least_gpu_s) for offer in offers]
        if not self.prospects:
            raise next(iter(self.refused.values()))
        self.unpriced: list[Prospect] = []
        if priced := [each for each in self.prospects if each.offer.rental]:
            self.unpriced = [each for each in self.prospects if not each.offer.rental]
            self.prospects = priced
        self._alike = defaultdict(list)  # by their nodes, apart from the host's memory
        for each in self.prospects:
            self._alike[_nodes(each.offer)].append(each)
        # The least time within which a run ends, for each second that a token takes.
        tokens = question.campaign.tokens or 0
        chance = question.campaign.confidence / 100
        self._least_tokens = tokens * min(step_factor(ASSUMED_SPREAD, chance), 1)

    def cheapest(
        self, limits: Limits, stage: Stage, among: Iterable[Prospect] | None = None
    ) -> Quote | None:
        """Return the cheapest layout within the limits, on an offer searched up to `stage`."""
        prospects = self.prospects if among is None else list(among)
        return self._best(prospects, limits, stage, self.least_token_usd)

    def soonest(self, limits: Limits) -> Quote | None:
        """Return the layout whose run ends first."""
        return self._best(self.prospects, limits, Stage.SEARCHED, self.least_within_s)

    def least_token_usd(self, prospect: Prospect, limits: Limits, margin: float = 1) -> float:
        """Return a lower bound on the cost of a token, which is infinite outside the limits."""
        if prospect.stage > Stage.BOUNDED:
            quote = next(iter(prospect.quotes(limits, margin)), None)
            return margin * quote.token_usd if quote else math.inf
        token_s = prospect.least_gpu_s / prospect.offer.gpus
        token_usd = prospect.usd_per_s * token_s
        is_allowed = limits.allow(self._least_tokens * token_s, token_s, token_usd)
        return token_usd if is_allowed else math.inf

    def least_within_s(self, prospect: Prospect, limits: Limits, margin: float = 1) -> float:
        """Return a lower bound on the time within which the run ends."""
        if prospect.stage > Stage.BOUNDED:
            quote = next(iter(prospect.quotes(limits, margin)), None)
            return margin * quote.cost.within_s if quote else math.inf
        return self._least_tokens * prospect.least_gpu_s / prospect.offer.gpus

    def _best(
        self,
        prospects: list[Prospect],
        limits: Limits,
        stage: Stage,
        bound: Callable[[Prospect, Limits, float], float],
    ) -> Quote | None:
        def rank(prospect: Prospect) -> tuple[float, int, int]:
            """Of equals, the fewest GPUs come first, and then the fewest instances."""
            least = bound(prospect, limits, _SCREEN_MARGIN if prospect.stage < stage else 1)
            offer = prospect.offer
            units = offer.rental.units if offer.rental else 0
            return float(f"{least:.{_SAME_COST_DIGITS}g}"), offer.gpus, units

        ranks = {each: rank(each) for each in prospects}
        while ranks and ranks[best := min(ranks, key=ranks.__getitem__)][0] < math.inf:
            if best.stage >= stage:
                return next(iter(best.quotes(limits)))
            best.advance(Stage(best.stage + 1))
            ranks |= {each: rank(each) for each in (best, *self._raised_by(best)) if each in ranks}
        return None

    def _raised_by(self, searched: Prospect) -> list[Prospect]:
        """Raise the bounds of a multiple of these GPUs, which can gain only from their memory."""
        if not searched.found or "accumulation_steps" in self.question.values:
            return []  # A batch that grows with the GPUs makes the optimizer's step count less.
        best, offer = searched.quote(searched.found[0]), searched.offer
        share = searched.choice.search.unlimited_share(best.candidate)
        least_gpu_s = _SCREEN_MARGIN * share * offer.gpus * best.token_s
        raised = [each for each in self._alike[_nodes(offer)] if each.offer.gpus % offer.gpus == 0]
        for each in raised:
            each.least_gpu_s = max(each.least_gpu_s, least_gpu_s)
        return raised


def _nodes(offer: Offer) -> tuple[str, int | None]:
    return offer.gpu, offer.instance.gpus if offer.instance else None
