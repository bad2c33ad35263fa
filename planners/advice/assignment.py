"""Chooses a GPU type for each service, so that the pool holds them all or lacks the fewest GPUs."""

from collections.abc import Mapping, Sequence

import numpy as np

from ...models.hardware.devices import Device
from .packing import smallest_pool

Needs = Mapping[Device, Sequence[int]]
"""For each GPU type on which a service meets its targets, the GPUs of each of its replicas."""

_MOST_ROUNDS = 200


def assigned_types(needs: Sequence[Needs], pool: Mapping[Device, int]) -> list[Device]:
    """Returns each service's type. The fewest GPUs are lacking, and then the fewest are used.

    An integer program counts GPUs and knows no nodes, so its score is a bound. A choice that packs
    worse than that is struck out, and the program is solved again.
    """
    from scipy.optimize import Bounds, LinearConstraint, milp

    if not needs:
        return []
    types = list(pool)
    pairs = [(service, device) for service, own in enumerate(needs) for device in own]
    gpus = np.array([sum(needs[service][device]) for service, device in pairs])
    lack_weight = float(gpus.sum() + 1)  # One GPU that is lacking outweighs all that are used.
    # The variables say which pairs are chosen, and then how many GPUs of each type are lacking.
    no_lack = np.zeros(len(types))
    is_of = [np.r_[[own == each for own, _ in pairs], no_lack] for each in range(len(needs))]
    uses = [gpus * [own == device for _, own in pairs] for device in types]
    constraints = [
        LinearConstraint(np.array(is_of), 1, 1),
        LinearConstraint(np.hstack([uses, -np.eye(len(types))]), ub=np.array([*pool.values()])),
    ]
    costs = np.r_[gpus, no_lack + lack_weight]
    bounds = Bounds(0, np.r_[np.ones(len(pairs)), no_lack + np.inf])
    best: list[Device] = []
    best_score = np.inf
    for _ in range(_MOST_ROUNDS):
        solved = milp(
            costs,
            integrality=np.ones(len(costs), dtype=int),
            bounds=bounds,
            constraints=constraints,
            options={"mip_rel_gap": 0},
        )
        if solved.x is None or costs @ solved.x > best_score - 0.5:
            break
        is_chosen = solved.x[: len(pairs)] > 0.5
        chosen = [device for (_, device), taken in zip(pairs, is_chosen, strict=True) if taken]
        score = lack_weight * _lacking_gpus(needs, chosen, pool) + gpus @ is_chosen
        if score < best_score:
            best, best_score = chosen, score
        constraints.append(LinearConstraint(np.r_[is_chosen, no_lack], ub=len(needs) - 1))
    return best


def _lacking_gpus(needs: Sequence[Needs], chosen: list[Device], pool: Mapping[Device, int]) -> int:
    sizes: dict[Device, list[int]] = {}
    for own, device in zip(needs, chosen, strict=True):
        sizes.setdefault(device, []).extend(own[device])
    return sum(max(smallest_pool(device, own) - pool[device], 0) for device, own in sizes.items())


def shortfalls(device: Device, gpus: int, services: Sequence[Sequence[int]]) -> list[int | None]:
    """Returns the GPUs that each service lacks, or None if it fits, given its replicas' sizes.

    Each is taken in turn if it still fits. A pool that grows by all the shortfalls holds them all.
    """
    held: list[int] = []
    left_out = []
    for place, sizes in enumerate(services):
        if smallest_pool(device, [*held, *sizes]) <= gpus:
            held += sizes
        else:
            left_out.append(place)
    lacking: list[int | None] = [None] * len(services)
    for place in left_out:
        held += services[place]
        lacking[place] = more = max(smallest_pool(device, held) - gpus, 0)
        gpus += more
    return lacking
