"""Chooses the candidates of a changed question that are compared with a plan's first option."""

import math
from dataclasses import replace

from ..screen.screening import Screened
from ..serving.question import Question
from ..space.candidates import Candidate
from ..space.search_space import pools_usd_per_hour

_LEAST_GAIN = 1.03  # The screen must expect a change to raise a layout's rate by this factor.
_LAYOUTS_TRIED = 3
_LIMITS_TRIED = 2  # The first option's own layout is tried with so many batch limits.


def rivals(question: Question, first: Candidate) -> list[Candidate]:
    """Returns the candidates that take no more liberties than the first option does.

    A plan may pass over a cheaper design whose token budget is below the measured range. A host
    cache is slow to simulate, and seldom matters where the first option does without one.
    """
    found = [c for c in question.screened.candidates if first.is_unchecked or not c.is_unchecked]
    if first.has_host_cache or not any(each.has_host_cache for each in found):
        return [each for each in found if not each.is_dominated]
    return [replace(each, is_dominated=False) for each in found if not each.has_host_cache]


def promising(question: Question, first: Candidate, before: Screened) -> list[Candidate]:
    """Returns the screen's best rivals: of a few layouts, of one pool, and of `first`'s layout.

    `before` is the unchanged question's screen. A layout that gains little on it has already lost.
    """
    spare = question.space.spare

    def guessed_usd(candidate: Candidate) -> float:
        pools = ((pool.layout, math.ceil(pool.replicas) + spare) for pool in candidate.pools)
        return pools_usd_per_hour(*pools) or (math.inf if candidate.layout.offer.price else 0)

    def guessed_per_s(candidate: Candidate) -> float:
        main, prefill = candidate.main, candidate.prefill
        most = question.space.most_replicas(main.layout)
        if not prefill:
            return most * main.rate_per_s
        # The pools share the GPUs at best in the ratio in which they fill together.
        even = most * main.layout.gpus / candidate.gpus_per_rate / main.rate_per_s
        return max(
            min(
                count * main.rate_per_s,
                question.space.most_replicas(prefill.layout, (main.layout, count))
                * prefill.rate_per_s,
            )
            for count in (max(math.floor(even), 1), math.ceil(even))
        )

    def rank(candidate: Candidate) -> tuple[float, float]:
        guess = -guessed_per_s(candidate) if question.finds_max_rate else guessed_usd(candidate)
        return guess, candidate.gpus_per_rate

    known: dict[object, float] = {}
    for each in before.candidates:
        if not each.is_unchecked:
            key = tuple(each.layout_keys)
            known[key] = min(known.get(key, math.inf), each.gpus_per_rate)

    def gains(candidate: Candidate) -> bool:
        needed = known.get(tuple(candidate.layout_keys), math.inf)
        return not candidate.is_unchecked and _LEAST_GAIN * candidate.gpus_per_rate < needed

    ranked = sorted(filter(gains, rivals(question, first)), key=rank)
    single = [each for each in ranked if not each.prefill]
    alike = [each for each in ranked if each.layout_keys == first.layout_keys]
    by_layouts: dict[object, Candidate] = {}
    for each in ranked:
        by_layouts.setdefault(tuple(each.layout_keys), each)
    varied = list(by_layouts.values())[:_LAYOUTS_TRIED]
    return list(dict.fromkeys([*varied, *single[:1], *alike[:_LIMITS_TRIED]]))
