"""What an answer shows of the offers: the cheapest, those that end sooner, and why others lost."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ....estimators.memory.overhead import FITS
from ....models.base.units import long_duration, plural
from ....models.hardware.devices import load_device
from ..results import GpuType
from ..search import is_likely
from .market import Limits, Market, Prospect, Quote, Stage
from .offers import is_rented_singly

_SOONER_SHARES = (0.6, 0.2)  # of the cheapest option's time: twice the GPUs, and eight times
_MOST_SOONER_COST = 2  # over its cost
_RISKY_COST = 0.95  # over its cost, below which a tight layout is shown
# Listed layouts differ in one of these.
_DISTINCT = ("gpus", "tp", "pp", "cp", "ep", "zero", "offload")
_TYPE, _TYPE_AND_COUNT = slice(1), slice(3)  # of the fields of an offer


def best_quote(market: Market) -> tuple[Quote | None, Limits]:
    """Return the cheapest layout in time, and its limits. A tight one is the last resort."""
    within_s = market.question.campaign.deadline or math.inf
    for limits in (Limits(within_s), Limits(within_s, may_be_tight=True)):
        if best := market.cheapest(limits, Stage.SEARCHED):
            break
    return best, limits


def layouts_on(prospect: Prospect, limits: Limits, top: int) -> tuple[list[Quote], list[Quote]]:
    """Return the options and the alternatives on one offer.

    The best layouts are followed by a faster tight one, which is an alternative if it more likely
    runs out of memory than not. Layouts that differ only in details, such as the micro-batch,
    count as one.
    """
    firsts: dict[tuple[object, ...], Quote] = {}
    for quote in prospect.quotes(limits):
        firsts.setdefault(tuple(getattr(quote.candidate.job, key) for key in _DISTINCT), quote)
        if len(firsts) == top:
            break
    listed = list(firsts.values())
    tight = (
        quote
        for quote in map(prospect.quote, prospect.choice.search.risky)
        if quote.cost.within_s <= limits.within_s and quote not in listed
    )
    faster = next(tight, None)
    if faster and not is_likely(faster.candidate):
        return listed, [faster]
    if faster and top > 1:
        listed[top - 1 :] = [faster]
    return listed, []


def _searched(market: Market, limits: Limits, among: Iterable[Prospect]) -> Quote | None:
    """Return what a user who named them would get on the GPUs that screening finds cheapest."""
    if not (screened := market.cheapest(limits, Stage.SCREENED, among)):
        return None
    gpus = screened.prospect.offer[_TYPE_AND_COUNT]
    same = (each for each in market.prospects if each.offer[_TYPE_AND_COUNT] == gpus)
    return market.cheapest(limits, Stage.SEARCHED, same) or screened


def cheapest_quotes(market: Market, best: Quote, limits: Limits, top: int) -> list[Quote]:
    """Return the best of each of the cheapest types of GPU, or with few types, of other counts."""
    listed = [best]
    for key in (_TYPE, _TYPE_AND_COUNT):
        while len(listed) < top:
            seen = [each.prospect.offer[key] for each in listed]
            others = (each for each in market.prospects if each.offer[key] not in seen)
            if not (quote := _searched(market, limits, others)):
                break
            listed.append(quote)
    return sorted(listed, key=lambda quote: quote.token_usd)


def alternatives(market: Market, listed: list[Quote], limits: Limits) -> list[Quote]:
    """Return the cheapest ways to end much sooner than the first, and a cheaper tight layout."""
    best = listed[0]
    affordable = limits._replace(token_usd=_MOST_SOONER_COST * best.token_usd)
    quotes = [
        _searched(market, affordable._replace(token_s=share * best.token_s), market.prospects)
        for share in _SOONER_SHARES
    ]
    cheaper = [
        quote
        for each in market.prospects
        for quote in map(each.quote, each.choice.search.risky if each.found else [])
        if is_likely(quote.candidate)
        and quote.token_usd < _RISKY_COST * best.token_usd
        and quote.cost.within_s <= limits.within_s
    ]
    quotes.insert(0, min(cheaper, key=lambda quote: quote.token_usd, default=None))
    return [quote for quote in dict.fromkeys(quotes) if quote and quote not in listed]


def gpu_types(market: Market, best: Quote | None, limits: Limits) -> Iterator[GpuType]:
    """Say how each type of GPU fared, from the cheapest."""
    by_type: dict[str, list[Prospect]] = {}
    for each in sorted(market.prospects, key=lambda each: market.least_token_usd(each, limits)):
        by_type.setdefault(each.offer.device.id, []).append(each)
    for gpu, prospects in by_type.items():
        fared = _fared(market, gpu, prospects, best, limits)
        if is_rented_singly(market.question, prospects[0].offer.device):
            fared = replace(fared, reason=f"is rented singly, and {fared.reason}")
        yield fared
    for gpu in dict.fromkeys(each.offer.device.id for each in market.unpriced):
        yield GpuType(gpu, None, "has no price. Give one with --prices")
    for name, error in market.refused.items():
        gpu = load_device(name).id
        cause = str(error).partition(". ")[0].removesuffix(".")
        yield GpuType(gpu, None, cause.removeprefix(f"{gpu} "))


def _fared(
    market: Market, gpu: str, prospects: list[Prospect], best: Quote | None, limits: Limits
) -> GpuType:
    """Describe one type of GPU, whose offers come in the order of their bounds."""
    first = prospects[0]
    if best and gpu == best.prospect.offer.device.id:
        return GpuType(gpu, 1.0, "is the cheapest")
    if best and (least_usd := market.least_token_usd(first, limits)) < math.inf:
        ratio = max(least_usd / best.token_usd, 1)
        if first.stage == Stage.BOUNDED:
            return GpuType(gpu, ratio, f"would cost at least {_floored(ratio)} times as much")
        return GpuType(
            gpu, ratio, f"costs {ratio:.2f} times as much on {plural(first.offer.gpus, 'GPU')}"
        )
    found = [candidate for each in prospects for candidate in each.found]
    if best and any(
        any(each.quotes(limits._replace(may_be_tight=True))) for each in prospects if each.found
    ):
        return GpuType(gpu, None, "has only layouts that may run out of memory")
    if not found and all(each.stage > Stage.BOUNDED for each in prospects):
        most = max(each.offer.gpus for each in prospects)
        return GpuType(
            gpu, None, f"has no layout that starts and fits, on up to {plural(most, 'GPU')}"
        )
    any_time = Limits(may_be_tight=not any(each.verdict == FITS for each in found))
    least_s = min(market.least_within_s(each, any_time) for each in prospects)
    return GpuType(gpu, None, f"misses the deadline: it needs at least {long_duration(least_s)}")


def _floored(ratio: float) -> str:
    return f"{math.floor(100 * ratio) / 100:.2f}"
