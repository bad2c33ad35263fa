"""Judges a study's predictions against its published claim, by the rule of the study's level."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...models.records.results import Displayable, Record, Result
from ...models.scenarios.study import Claim, Study
from .experiments import Prediction

REPRODUCED_WITHIN = 0.20  # A reproduced figure is within this share of the published one.
BOUNDED_WITHIN = 0.25  # A bounded range of predictions comes within this share of it.
WIDEST_SPAN = 3.0  # That range's ends differ by at most this factor.


@dataclass(frozen=True)
class Finding(Result):
    """The answer of `roofcast study`. `docs/using-studies.md` explains the fields."""

    id: str
    level: str
    published: float | None
    predicted: float | None
    holds: bool | None
    name: str
    idea: str
    metric: str
    claim: str
    published_high: float | None
    published_each: list[float]
    predicted_low: float | None
    predicted_high: float | None
    misses: list[str]
    cause: str | None
    share_of_limit: float | None
    beats_limit: bool | None
    as_published: bool
    in_fit: bool
    setups: list[Prediction]
    assumptions: list[str]
    leaves_out: str | None
    sources: list[str]
    edits: list[str]
    record: Record


class Findings(list[Finding], Displayable):
    """The findings of several studies, as a list that also prints, tabulates and plots."""


def _reproduced_misses(claim: Claim, predicted: Sequence[float]) -> list[str]:
    errors = [ours / theirs - 1 for ours, theirs in zip(predicted, claim.values, strict=False)]
    worst = max(errors, key=abs)
    return [f"is {worst:+.0%} off"] if abs(worst) > REPRODUCED_WITHIN else []


def _bounded_misses(claim: Claim, predicted: Sequence[float]) -> list[str]:
    low = min(predicted)
    high = max(predicted)
    misses = []
    if claim.above is not None and low <= claim.above:
        misses.append(f"is not always above {claim.above:g}")
    if claim.below is not None and high >= claim.below:
        misses.append(f"is not always below {claim.below:g}")
    least, most = sorted((abs(low), abs(high)))
    if low * high < 0 or most > WIDEST_SPAN * least:
        misses.append(f"spans over a factor of {WIDEST_SPAN:g}")
    for first in claim.values:
        last = first if claim.high is None else claim.high
        if high < first - BOUNDED_WITHIN * abs(first):
            misses.append(f"stays {1 - high / first:.0%} short")
        elif low > last + BOUNDED_WITHIN * abs(last):
            misses.append(f"stays {low / last - 1:.0%} over")
    return misses


def judge_study(
    study: Study, setups: list[Prediction], as_published: bool, made_by: Record
) -> Finding:
    """Judges the claim, but only on its published setup. With no `setups`, it only describes it."""
    claim = study.claim
    predicted = [setup.predicted for setup in setups]
    is_judged = as_published and bool(setups)
    rule = {"reproduced": _reproduced_misses, "bounded": _bounded_misses}.get(study.level)
    misses = rule(claim, predicted) if rule and is_judged else []
    share = None
    if study.level == "limit" and is_judged and all(predicted):
        share = max(theirs / ours for ours, theirs in zip(predicted, claim.values, strict=False))
    return Finding(
        id=study.id,
        level=study.level,
        published=next(iter(claim.values), None),
        predicted=next(iter(predicted), None),
        holds=not misses if rule and is_judged else None,
        name=study.name,
        idea=study.idea,
        metric=study.metric,
        claim=claim.text,
        published_high=claim.high,
        published_each=claim.values,
        predicted_low=min(predicted, default=None),
        predicted_high=max(predicted, default=None),
        misses=misses,
        cause=study.cause if study.cause and (misses or (share or 0) > 1) else None,
        share_of_limit=share,
        beats_limit=None if share is None else share > 1,
        as_published=as_published,
        in_fit=study.in_fit,
        setups=setups,
        assumptions=study.assumptions,
        leaves_out=study.leaves_out or None,
        sources=[claim.source, *study.sources],
        edits=study.edits,
        record=made_by,
    )
