"""A fleet's requests: stretched over a day, and split among its services."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ..base.errors import InputError, error_context
from ..traffic.traces import MOST_REQUESTS
from ..traffic.workloads import RequestSource, Traffic, Workload, build_workload
from .fleet import Fleet, TrafficShares
from .fleet_options import LoadProfile

_STEPS_BETWEEN_LEVELS = 64


def fleet_workloads(fleet: Fleet) -> list[Workload]:
    takers = [service for service in fleet.services if service.takes]
    parts: dict[str, Workload] = {}
    if takers:
        scenario = takers[0].scenario
        whole = profiled_workload(scenario.traffic, fleet.day, scenario.seed)
        owners = assign_services(whole, [service.takes for service in takers], scenario.seed)
        for index, service in enumerate(takers):
            if not (owners[whole.measured] == index).any():
                raise InputError(f"{service.name} takes none of the requests. Remove it.")
            parts[service.name] = select_requests(whole, owners == index)
    for index, service in enumerate(fleet.services):
        if not service.takes:
            with error_context(service.name):
                scenario = service.scenario
                parts[service.name] = profiled_workload(
                    scenario.traffic, fleet.day, scenario.seed + index
                )
    return [parts[service.name] for service in fleet.services]


def assign_services(workload: Workload, takes: list[TrafficShares], seed: int) -> NDArray[np.intp]:
    """Each request's service. The last length stands for all longer ones too."""
    classes = np.searchsorted([tokens for tokens, _ in takes[0]][:-1], workload.input_tokens)
    reached = np.cumsum([[share for _, share in own] for own in takes], axis=0)
    draws = np.random.default_rng([seed, 2]).random(len(workload)) * reached[-1][classes]
    return np.asarray(sum(draws >= row[classes] for row in reached[:-1]) + 0 * classes)


def select_requests(workload: Workload, chosen: NDArray[np.bool_]) -> Workload:
    """A turn no longer waits for the one before it, which may have gone elsewhere."""
    places = np.flatnonzero(chosen)
    first, last = np.searchsorted(places, workload.measured.indices(len(workload))[:2]).tolist()
    return replace(
        workload,
        measured=slice(first, last),
        is_periodic=False,
        arrival_s=workload.arrival_s[places],
        input_tokens=workload.input_tokens[places],
        output_tokens=workload.output_tokens[places],
        traits=replace(workload.traits.take(places), turns=None),
    )


def profiled_workload(traffic: Traffic, day: LoadProfile, seed: int) -> Workload:
    """The clock runs faster as the load rises, so bursts keep their shape. A trace is repeated."""
    if not day.duration:
        return build_workload(traffic, seed)
    source = RequestSource(traffic)
    trace = source.unscaled(traffic, seed, steady=False) if traffic.trace else None
    if not (rate := traffic.rate or (trace and trace.rate_per_s)):
        raise InputError("The load is not given. Add --rate R, for the top of the day.")
    knots = np.linspace(0, day.duration, len(day.load))
    times_s = np.linspace(0, day.duration, _STEPS_BETWEEN_LEVELS * len(knots) + 1)
    levels = np.interp((times_s[1:] + times_s[:-1]) / 2, knots, day.load) / max(day.load)
    sent = np.concatenate([[0], levels.cumsum()]) * rate * times_s[1]
    if not 2 <= (count := round(sent[-1])) <= MOST_REQUESTS:
        raise InputError(
            f"--rate and --duration make {count:,} requests. Make it from 2 to {MOST_REQUESTS:,}."
        )
    if trace:
        workload = _repeated(trace, count)
    else:
        workload = source.unscaled(replace(traffic, requests=count), seed, steady=False)
    reached = workload.arrival_s * (sent[-1] / workload.arrival_s[-1])
    return replace(workload, arrival_s=np.interp(reached, sent, times_s))


def _repeated(trace: Workload, count: int) -> Workload:
    """Requests that all came at once, or `count` that did, are spaced evenly."""
    if not trace.arrival_s[min(count, len(trace)) - 1]:
        trace = replace(trace, arrival_s=np.arange(1.0 * len(trace)))
    if len(trace) == 1:
        raise InputError("A trace of one request has no rate. Give more of them.")
    return trace.repeated(0, count)
