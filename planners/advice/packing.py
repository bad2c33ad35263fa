"""Places replicas on a fixed number of GPUs, so that none is split where its links are slow.

The GPUs fill whole nodes, and any that are left over make one smaller node. Where NVLink joins the
nodes of a rack, the rack takes the node's part. Either is called a domain here.
"""

from collections.abc import Sequence
from itertools import pairwise

from ...models.base.units import round_up
from ...models.hardware.devices import Device
from ..search import first_passing

_MOST_STATES = 2000  # Sizes that do not divide one another are packed in this many ways at once.


def placed(device: Device, gpus: int, replica_gpus: Sequence[int]) -> list[list[int]] | None:
    """Returns the numbers of each replica's GPUs, counted through the pool, or None if they do not
    fit. A replica that is larger than a domain takes whole ones."""
    domain = device.domain_gpus
    pieces = sorted(
        (
            (min(size, domain), replica)
            for replica, size in enumerate(_held_gpus(device, each) for each in replica_gpus)
            for _ in range(0, size, domain)
        ),
        key=lambda piece: -piece[0],
    )
    free = [range(first, min(first + domain, gpus)) for first in range(0, gpus, domain)]
    rooms = _rooms([size for size, _ in pieces], list(map(len, free)))
    if rooms is None:
        return None
    found: list[list[int]] = [[] for _ in replica_gpus]
    for (size, replica), room in zip(pieces, rooms, strict=True):
        chosen = next(place for place, own in enumerate(free) if len(own) == room)
        found[replica] += free[chosen][:size]
        free[chosen] = free[chosen][size:]
    return [own[:size] for own, size in zip(found, replica_gpus, strict=True)]


def smallest_pool(device: Device, replica_gpus: Sequence[int]) -> int:
    """Returns the fewest GPUs on which these replicas can be placed."""
    domain = device.domain_gpus
    fewest = sum(replica_gpus)
    most = sum(round_up(size, domain) for size in replica_gpus)
    found = first_passing(
        lambda gpus: placed(device, gpus, replica_gpus) is not None, fewest, most, fewest
    )
    return found or 0


def _held_gpus(device: Device, gpus: int) -> int:
    """Returns the GPUs that a replica keeps from others, which may be more than it uses."""
    node = device.gpus_per_node
    if gpus > node:
        return round_up(gpus, node)
    if device.link_domain_gpus:  # Shares that divide a node stay inside one, as the rack fills.
        return next(share for share in range(gpus, node + 1) if node % share == 0)
    return gpus


def _rooms(sizes: list[int], free: list[int]) -> list[int] | None:
    """Packs bins. For each of the falling `sizes`, it returns the room of the bin that takes it.

    If each size divides those before it, the tightest bin is always right. Otherwise the others
    are tried too. A state counts the bins with each amount of room, so equal bins count once.
    """
    if sum(sizes) > sum(free):
        return None
    width = 1 if all(a % b == 0 for a, b in pairwise(sizes)) else _MOST_STATES
    start = tuple(map(free.count, range(max(free, default=0) + 1)))
    states: dict[tuple[int, ...], list[int]] = {start: []}
    for size in sizes:
        after: dict[tuple[int, ...], list[int]] = {}
        for counts, rooms in states.items():
            for room in range(size, len(counts)):
                if counts[room] and len(after) < width:
                    left = list(counts)
                    left[room] -= 1
                    left[room - size] += 1
                    after.setdefault(tuple(left), [*rooms, room])
        states = after
    return next(iter(states.values()), None)
