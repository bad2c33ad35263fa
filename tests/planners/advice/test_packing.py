"""Packing and the choice of GPU types, against trying everything."""

import itertools
import random
from dataclasses import replace
from functools import cache

import pytest

from roofcast.models.hardware.devices import load_device
from roofcast.planners.advice.assignment import assigned_types, shortfalls
from roofcast.planners.advice.packing import placed, smallest_pool

H100, L40S, GB200 = map(load_device, ("h100", "l40s", "gb200"))
SIZES = (1, 2, 2, 3, 3, 4, 5, 6, 8, 16)


@cache
def fits(node, gpus, sizes):
    """Tries every node for every replica. One that is larger than a node takes whole ones."""
    pieces = [min(size, node) for size in sizes for _ in range(0, size, node)]

    def put(rooms, rest):
        return not rest or any(
            put([*rooms[:n], room - rest[0], *rooms[n + 1 :]], rest[1:])
            for n, room in enumerate(rooms)
            if room >= rest[0] and room not in rooms[:n]
        )

    return put([min(node, gpus - first) for first in range(0, gpus, node)], pieces)


def fewest(node, sizes):
    return next(gpus for gpus in itertools.count(sum(sizes)) if fits(node, gpus, tuple(sizes)))


def test_the_smallest_pool_is_that_of_trying_every_placement():
    rng = random.Random(0)
    cases = [[4, 3, 3, 2, 2, 2], *(rng.choices(SIZES, k=rng.randint(1, 7)) for _ in range(150))]
    assert any(fewest(8, sizes) > sum(sizes) for sizes in cases)
    for sizes in cases:
        gpus = smallest_pool(H100, sizes)
        assert gpus == fewest(8, sizes), sizes
        places = placed(H100, gpus, sizes)
        taken = [number for own in places for number in own]
        assert list(map(len, places)) == sizes
        assert len(set(taken)) == len(taken) and max(taken) < gpus
        assert [len({n // 8 for n in own}) for own in places] == [-(-size // 8) for size in sizes]


def test_a_replica_stays_in_one_rack_and_a_small_one_in_one_node():
    assert placed(GB200, 144, [64, 64, 16]) is None
    places = placed(GB200, 144, sizes := [64, 48, 24, 3, 2, 2])
    assert all(len({n // 72 for n in own}) == 1 for own in places)
    assert [len({n // 4 for n in own}) for own in places] == [-(-size // 4) for size in sizes]


def lack_and_use(needs, types, pool):
    sizes = {device: [] for device in pool}
    for own, device in zip(needs, types, strict=True):
        sizes[device] += own[device]
    lack = (max(fewest(d.gpus_per_node, sizes[d]) - gpus, 0) for d, gpus in pool.items())
    return sum(lack), sum(map(sum, sizes.values()))


@pytest.mark.parametrize("seed", range(40))
def test_no_other_choice_of_types_lacks_fewer_gpus_or_uses_fewer(seed):
    rng = random.Random(seed)
    devices = [H100, replace(L40S, gpus_per_node=4), load_device("a100")][: rng.randint(2, 3)]
    pool = {device: rng.randint(0, 18) for device in devices}
    needs = [
        {
            device: [rng.choice(SIZES[:-1])] * rng.randint(1, 2)
            for device in rng.sample(devices, rng.randint(1, len(devices)))
        }
        for _ in range(rng.randint(2, 4))
    ]
    best = min(lack_and_use(needs, types, pool) for types in itertools.product(*needs))
    assert lack_and_use(needs, assigned_types(needs, pool), pool) == best


def test_nodes_can_rule_out_the_choice_with_the_fewest_gpus():
    needs = [{H100: [5, 5]}, {H100: [5], L40S: [8]}]
    assert assigned_types(needs, {H100: 16, L40S: 8}) == [H100, L40S]


def test_the_shortfalls_add_up_to_what_holds_everything():
    assert shortfalls(H100, 8, [[4], [8], [2], [4, 4]]) == [None, 6, None, 8]
    assert shortfalls(H100, 16, [[6], [6], [4]]) == [None, None, 4]
