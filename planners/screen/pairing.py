"""Pairs decode pools with the prefill pools that suit them best."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from ..engines.pairing import pairing_refusal
from ..space.candidates import Candidate, Pool
from ..space.search_space import SearchSpace

_PREFILLS_TRIED = 8  # The pools hardly interact, so the best few prefill pools suit any decoder.


def paired(
    decodes: Sequence[Pool], prefills: Sequence[Pool], space: SearchSpace
) -> list[Candidate]:
    """Gives each decode pool the best few prefill pools that can hand their caches to it.

    They are of its own GPU type and, if the space allows that, the best few of the other types.
    """
    by_type: dict[str, list[Pool]] = defaultdict(list)
    ranked = sorted(prefills, key=_rank)
    for pool in ranked:
        by_type[pool.layout.offer.name].append(pool)
    chosen: dict[object, list[Pool]] = {}
    for decode in decodes:
        if decode.replica not in chosen:
            name = decode.layout.offer.name
            others = [
                each for each in ranked if space.pairs_gpu_types and each.layout.offer.name != name
            ]
            chosen[decode.replica] = [
                each
                for group in (by_type[name], others)
                for each in islice(_partners(decode, group, space), _PREFILLS_TRIED)
            ]
    return [Candidate(decode, each) for decode in decodes for each in chosen[decode.replica]]


def _rank(pool: Pool) -> tuple[float, float]:
    """Orders by the cost of whole replicas, if the load is known, and then by that of a request."""
    price = pool.layout.offer.price
    if not (price and pool.replicas):
        return 0, pool.layout.gpus / pool.rate_per_s
    replica_usd = pool.layout.gpus * price.usd_per_hour / price.gpus
    return math.ceil(pool.replicas) * replica_usd, replica_usd / pool.rate_per_s


def _partners(decode: Pool, prefills: Sequence[Pool], space: SearchSpace) -> Iterator[Pool]:
    for prefill in prefills:
        has_room = space.has_room((decode.layout, 1), (prefill.layout, 1))
        if has_room and not pairing_refusal(prefill.replica.config, decode.replica.config):
            yield prefill
