"""Reads from the screen which closed loops should lie on each GPU type's curve."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...models.base.ops import Floats
from ..screen.queueing import LoadCurves
from ..screen.screening import Screened
from ..space.candidates import Candidate, Pool
from ..space.search_space import usd_per_hour_of

_POINTS = 60  # These are shared among the GPU types, but each has a number between the next two.
_FEWEST_POINTS = 6
_MOST_POINTS = 14
_BATCHES = 24  # Each layout is read at this many batch sizes.
_DECODE_REPLICAS = np.arange(1, 9)[:, None]  # Separate pools are tried with so many decoders.
_USUAL_GPUS = 72  # Without --gpus, a point takes no more than a rack, unless its replicas do.
_PREFILL_UTILISATION = 0.9
_PROMPTS_IN_FLIGHT = 2  # A busy prefill rank computes one prompt while about one more waits.
_SIZE_PENALTY = 0.04  # Twice the GPUs must give each of them about 3% more.
_FLAT_SHARE = 0.96  # The curve starts where the merit has fallen to this share of the most.
_TOP_SHARE = 0.98  # It ends at this share of the highest speed.
_MERIT_WEIGHT = 0.3  # In spacing the points, a fall in merit counts this much of a rise in speed.
_NEAR_SHARE = 0.8  # One pool is simulated too if it promises this share of what two do.


class Proposal(NamedTuple):
    """A deployment under a closed loop, and what the screen expects of it."""

    tokens_per_s_per_user: float
    merit: float  # It is the requests a second of each rented GPU, less a penalty for size.
    candidate: Candidate
    replicas: int
    prefill_replicas: int
    clients: int


def proposals(screened: Screened, most_gpus: int | None) -> list[Proposal]:
    """Returns the best closed loops of each GPU type, and the cheapest of all, at many speeds."""
    curves = {
        pool: LoadCurves(*(each[row] for each in group.curves))
        for groups in screened.curves.values()
        for group in groups
        for row, pool in enumerate(group.pools)
    }
    by_type: dict[str, list[Proposal]] = defaultdict(list)
    for candidate in sorted(screened.candidates, key=lambda each: each.complexity):
        offer = candidate.layout.offer
        is_one_type = all(pool.layout.offer.name == offer.name for pool in candidate.pools)
        if is_one_type and not candidate.is_dominated:
            limit = min(most_gpus or math.inf, offer.available_gpus or math.inf)
            by_type[offer.name] += _loads(candidate, curves, limit)
    # The screen does not time offloaded weights, so those would crowd out the replicas that fit.
    for name, found in by_type.items():
        by_type[name] = [p for p in found if not p.candidate.main.replica.is_offloaded] or found
    count = min(max(_POINTS // max(len(by_type), 1), _FEWEST_POINTS), _MOST_POINTS)
    chosen = [each for found in by_type.values() for each in _spread(found, count)]
    chosen += _spread([_by_dollar(p) for found in by_type.values() for p in found], _MOST_POINTS)
    return list({each[2:]: each for each in chosen}.values())


def _by_dollar(proposal: Proposal) -> Proposal:
    """Makes the merit that of a dollar, so that GPU types compare."""
    price = proposal.candidate.layout.offer.price
    return proposal._replace(merit=proposal.merit / price.usd_per_hour * price.gpus if price else 0)


def _loads(
    candidate: Candidate, curves: dict[Pool, LoadCurves], most_gpus: float
) -> Iterator[Proposal]:
    """Yields a candidate at each batch size, with the replicas that make most of their GPUs."""
    own = curves[candidate.main]
    batches = np.unique(np.geomspace(1, max(own.batch[-1], 1), _BATCHES).round())
    speeds = 1 / np.interp(batches, own.batch, own.mean_tpot_s)
    rates_per_s = batches * np.interp(batches, own.batch, own.rate_per_s / own.batch)
    replicas = _DECODE_REPLICAS * np.ones_like(batches)
    gpus = replicas * candidate.layout.gpus
    clients = replicas * batches
    prefills = np.zeros_like(replicas)
    if pool := candidate.prefill:
        busy = replicas * rates_per_s / curves[pool].rate_per_s[-1]
        prefills = np.ceil(busy / _PREFILL_UTILISATION)
        gpus += prefills * pool.layout.gpus
        config = pool.replica.config
        clients += busy * _PROMPTS_IN_FLIGHT * config.parallel.attention_dp * config.virtual_engines
    if most_gpus == math.inf:
        most_gpus = max(_USUAL_GPUS, 2 * sum(each.layout.gpus for each in candidate.pools))
    merits = replicas * rates_per_s / _rented(candidate, gpus) / gpus**_SIZE_PENALTY
    merits *= gpus <= most_gpus
    for column, row in enumerate(merits.argmax(axis=0).tolist()):
        if merit := float(merits[row, column]):
            counts = (round(each[row, column]) for each in (replicas, prefills, clients))
            yield Proposal(float(speeds[column]), merit, candidate, *counts)


def _rented(candidate: Candidate, gpus: Floats) -> Floats:
    """Returns the rent in GPUs at their lowest price, so that a point fills what it pays for."""
    if not (price := candidate.layout.offer.price):
        return gpus
    usd_per_hour = usd_per_hour_of(candidate.layout, gpus, bool(candidate.prefill))
    return np.round(usd_per_hour / price.usd_per_hour * price.gpus, 3)


def _spread(found: list[Proposal], points: int) -> list[Proposal]:
    """Picks the best at each of some speeds, and beside two pools a single one that is near."""
    found.sort(key=lambda each: -each.merit)
    chosen = []
    for speed in _speeds(found, points):
        quick = [each for each in found if each.tokens_per_s_per_user >= speed]
        if first := next(_startable(quick), None):
            near = (each for each in quick if each.merit >= _NEAR_SHARE * first.merit)
            single = next(_startable([each for each in near if not each.prefill_replicas]), first)
            chosen += [first, single]
    return chosen


def _speeds(by_merit: list[Proposal], points: int) -> list[float]:
    """Returns speeds that lie evenly along the curve on logarithmic axes, from where it falls."""
    if not (by_merit := [each for each in by_merit if each.merit]):
        return []
    speeds = np.maximum.accumulate([each.tokens_per_s_per_user for each in by_merit])
    merits = np.array([each.merit for each in by_merit])
    first = int(np.count_nonzero(merits >= _FLAT_SHARE * merits[0])) - 1
    last = max(int(np.searchsorted(speeds, _TOP_SHARE * speeds[-1])), first)
    speeds, merits = speeds[first : last + 1], merits[first : last + 1]
    along = np.log(speeds) - _MERIT_WEIGHT * np.log(merits)
    places = np.searchsorted(along, np.linspace(along[0], along[-1], points))
    return [float(speed) for speed in np.unique(speeds[np.minimum(places, len(speeds) - 1)])]


def _startable(found: list[Proposal]) -> Iterator[Proposal]:
    """Completing a candidate takes time, so only those that would be chosen are checked."""
    return (each for each in found if not each.candidate.fault)
