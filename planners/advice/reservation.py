"""Says how many GPUs to reserve for a day's load, and how many to rent on demand.

Each hour is sized in the simulator, with the design and the confidence of a plan's option, so a
small pool gets the greater headroom that it needs. A reserved rental is paid for in every hour. It
is therefore worth having if the share of hours that need it exceeds the share of the price that
the discount leaves.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from ...models.base.errors import InputError
from ...models.base.ops import Floats
from ...models.base.progress import Progress, with_progress
from ...models.base.shipped import shipped_toml
from ...models.hardware.bills import SAME_PRICE, Rental, billed, rental_at
from ...models.hardware.prices import Price
from ...models.traffic.workloads import Workload
from ..search import first_passing
from ..serving.question import Question
from ..serving.results import Period, Plan, PlanOption, Reservation
from ..trials.sampling import stratified_sample
from ..trials.trial import quick_trial

_HOUR_S = 3600
_DAY_HOURS = 24
_FEWEST_TRACE_HOURS = 20  # A shorter trace would leave out too much of a day's troughs or peaks.
_MOST_TRACE_HOURS = 92 * _DAY_HOURS
_MOST_GROWTH = 4  # A trace's worst hour may take this many times the replicas of the whole trace.


_Counts = tuple[int, int]  # These are the replicas that take traffic, and those that only prefill.


class _Hour(NamedTuple):
    rate_per_s: float
    counts: _Counts


def check_reservable(question: Question, levels: Sequence[float] | None) -> None:
    """Raises an InputError, before any search, for a question that has no day to reserve for."""
    traffic = question.scenario.traffic
    if not question.is_priced:
        raise InputError("--reserved-discount needs the GPUs' price. Give one with --prices.")
    if question.space.spot:
        raise InputError("--reserved-discount is off the on-demand price. Drop it, or --spot.")
    if question.finds_max_rate or traffic.concurrency or not question.load.workload.rate_per_s:
        raise InputError(
            "--reserved-discount needs a load that varies over the day. Give --rate, for the top "
            "of the day, or a --trace of a whole day."
        )
    if traffic.trace and not levels:
        hours = _trace_times_s(question)[-1] / _HOUR_S
        if not _FEWEST_TRACE_HOURS <= hours <= _MOST_TRACE_HOURS:
            raise InputError(
                f"--reserved-discount takes the day from the trace, which lasts {hours:,.3g} "
                "hours. Give one of a day to three months, or add --load day to make it the peak."
            )


def find_reservation(
    question: Question,
    plan: Plan,
    discount: float,
    levels: Sequence[float] | None,
    progress: Progress,
) -> Reservation:
    """Returns the split of the option whose day costs least. `discount` is in percent.

    `levels` is the load over a day, as a fleet takes it. By default a trace has its own.
    """
    day = shipped_toml("load.toml")["day"]
    load = "day" if list(levels or day) == day else "levels"
    if question.scenario.traffic.trace and not levels:
        load = "trace"
    found: list[Reservation] = []
    for place, option in enumerate(plan.options):
        if option.prefill_gpu:
            continue
        if load == "trace":
            hours = _trace_hours(question, option, progress)
        else:
            hours = _curve_hours(option, hourly_shares(levels or day), progress)
        found += _splits(option, place, hours, discount, load)
    if not found:
        raise InputError(
            "--reserved-discount splits one type of GPU or instance, and no option keeps to one "
            "all day. Add --no-disaggregate."
        )
    least_usd = SAME_PRICE * min(each.usd_per_day for each in found)
    cheapest = (each for each in found if each.usd_per_day <= least_usd)
    return min(cheapest, key=lambda each: (each.option, each.instances or 0))


def _splits(
    option: PlanOption, place: int, hours: list[_Hour], discount: float, load: str
) -> Iterator[Reservation]:
    """Yields the best split at each price. Smaller instances may follow the load more closely."""
    layouts = [layout for layout, _ in option._outlook.sized.pools]
    counts = [(hour.counts[0] + option.spare, hour.counts[1]) for hour in hours]
    pools = [[(e.needs, n) for e, n in zip(layouts, own, strict=False)] for own in counts]
    for price in layouts[0].offer.prices:
        found = (rental_at(price, layouts[0].offer.device, own) for own in pools)
        if len(units := [rental.units for rental in found if rental]) < len(hours):
            continue
        reserved = best_reserved(units, discount)
        periods = [
            Period(
                n,
                round(hour.rate_per_s, 6),
                *counts[n],
                gpus=sum(needs.gpus * replicas for needs, replicas in pools[n]),
                rented_gpus=units[n] * price.gpus,
            )
            for n, hour in enumerate(hours)
        ]
        yield Reservation(
            discount=discount,
            option=place,
            gpu=option.gpu,
            reserved_gpus=reserved * price.gpus,
            on_demand_gpus=(max(units) - reserved) * price.gpus,
            reserved_instances=reserved if price.instance else None,
            usd_per_day=_usd_per_day(price, units, reserved, discount),
            all_reserved_usd_per_day=_usd_per_day(price, units, max(units), discount),
            all_on_demand_usd_per_day=_usd_per_day(price, units, 0, discount),
            load=load,
            periods=periods,
            **billed(Rental(price, max(units))),
        )


def best_reserved(units: Sequence[int], discount: float) -> int:
    """Returns how many rentals to reserve, given those that each hour needs.

    Of equally cheap counts it gives the least, which commits to less.
    """
    break_even_hours = math.floor(len(units) * (1 - discount / 100) + 1e-9)
    return [*sorted(units, reverse=True), 0][break_even_hours]


def _usd_per_day(price: Price, units: Sequence[int], reserved: int, discount: float) -> float:
    on_demand = sum(max(needed - reserved, 0) for needed in units) / len(units)
    return round(_DAY_HOURS * price.usd_per_hour * (reserved * (1 - discount / 100) + on_demand), 4)


def hourly_shares(levels: Sequence[float]) -> list[float]:
    """Returns each hour's highest load, as a share of the day's.

    The levels are evenly spaced from midnight to midnight, and joined by straight lines.
    """
    knots_h = np.linspace(0, _DAY_HOURS, len(levels))
    shares = np.divide(levels, max(levels))
    at_ends = np.interp(np.arange(_DAY_HOURS + 1), knots_h, shares)
    highest = np.maximum(at_ends[:-1], at_ends[1:])
    np.maximum.at(highest, np.minimum(knots_h.astype(int), _DAY_HOURS - 1), shares)
    return [float(share) for share in highest]


def _planned(option: PlanOption) -> _Counts:
    return option.replicas - option.spare, option.prefill_replicas


def _shrunk(passes: Callable[[_Counts], bool], counts: _Counts, share: float) -> _Counts:
    """Takes from each pool in turn what it can spare. The load is `share` of what these took."""

    def fewest(is_enough: Callable[[int], bool], most: int) -> int:
        return (most > 1 and first_passing(is_enough, 1, most - 1, math.ceil(most * share))) or most

    decoders = fewest(lambda n: passes((n, counts[1])), counts[0])
    return decoders, fewest(lambda n: passes((decoders, n)), counts[1])


def _curve_hours(option: PlanOption, shares: list[float], progress: Progress) -> list[_Hour]:
    """Sizes each level as the plan sized the peak. A lighter load never needs more replicas."""
    design = option._outlook.candidate.design
    load = option._outlook.load
    load = load.with_traffic(replace(load.traffic, warm_up=None))

    def passes(share: float, counts: _Counts) -> bool:
        return not (
            share and load.scaled(share).confirm(design.sized(*counts), record=False).missed
        )

    needs = {1.0: _planned(option)}
    for share in with_progress(sorted({*shares} - {1.0}, reverse=True), "Sizing the day", progress):
        heavier = min(needs)
        needs[share] = _shrunk(partial(passes, share), needs[heavier], share / heavier)
    peak_per_s = load.traffic.rate or load.workload.rate_per_s or 0
    return [_Hour(share * peak_per_s, needs[share]) for share in shares]


def _trace_times_s(question: Question) -> Floats:
    """Returns the arrivals on the trace's own clock, before any --rate scales it."""
    load = question.load
    own = load.source.workload(replace(load.traffic, rate=None), load.scenario.seed, steady=False)
    return own.arrival_s - float(own.arrival_s[0])


def _trace_hours(question: Question, option: PlanOption, progress: Progress) -> list[_Hour]:
    """Sizes each hour for its own requests, so that it meets the targets by itself.

    The plan's percentile is over the whole trace, so the busiest hour may need more than it has.
    """
    workload = question.load.workload
    times_s = _trace_times_s(question)
    speed_up = times_s[-1] / workload.arrival_s[-1]
    count = round(times_s[-1] / _HOUR_S)  # What is left over joins the last hour.
    starts = [*np.searchsorted(times_s, _HOUR_S * np.arange(count)).tolist(), len(times_s)]
    sent = np.diff(starts)
    hours = []
    for hour in with_progress(range(count), "Sizing the day", progress):
        counts = 1, min(option.prefill_replicas, 1)
        if sent[hour]:
            requests = stratified_sample(workload.excerpt(*starts[hour : hour + 2]))
            counts = _sized_for(requests, question, option, sent[hour] / sent.max())
        hours.append(_Hour(float(sent[hour] / _HOUR_S * speed_up), counts))
    return hours


def _sized_for(requests: Workload, question: Question, option: PlanOption, share: float) -> _Counts:
    """Shrinks the option for these requests or, if it misses with them, grows it."""
    design = option._outlook.candidate.design
    planned = _planned(option)
    layouts = [layout for layout, _ in option._outlook.sized.pools]

    @cache
    def passes(counts: _Counts) -> bool:
        return not quick_trial(design.sized(*counts), requests, question.load.targets).missed

    def grown(larger: int) -> _Counts:
        decoders, prefills = (math.ceil(n * larger / max(planned)) for n in planned)
        return decoders, prefills

    if (counts := _shrunk(passes, planned, share)) != planned or passes(planned):
        return counts
    sizes = range(max(planned) + 1, _MOST_GROWTH * max(planned) + 1)
    allowed = [n for n in sizes if question.space.has_room(*zip(layouts, grown(n), strict=False))]
    larger = allowed and first_passing(lambda n: passes(grown(n)), allowed[0], allowed[-1], 0)
    # In a quiet hour, one request that is too long for any size may decide the percentile.
    return _shrunk(passes, grown(larger), 1) if larger else planned
