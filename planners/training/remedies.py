"""What to change when no layout of a training job fits, or when more memory would speed it up."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ...estimators.memory.overhead import TIGHT
from ...models.base.errors import InputError
from ...models.base.units import GIB, gib
from ...models.scenarios.training import TRAINING_ALIASES
from ...models.training.cluster import MOST_GPUS
from ..memory.node_tiers import TIER_SIZE_OPTIONS
from ..trainers.launch import omissions
from ..trainers.rows import Run
from .layouts import Options, Split
from .results import Remedy, Simulated
from .search import SIMULATED, Search, flags

_AMPLE_BYTES = 2**60
_MOST_DOUBLINGS = 10
_FEW = 4  # layouts that are simulated for a remedy
_WORTHWHILE_SPEED_UP = 1.1
_SAVERS = ("batch", "recompute", "zero", "offload")
# Changes to what is learned, from the mildest.
_LOSSY: tuple[Options, ...] = (
    {"optimizer": "adamw8bit", "master_weights": "none"},
    {"optimizer": "adamw8bit", "master_weights": "none", "optimizer_rank": 256},
    {"train": "lora"},
    {"train": "qlora"},
)


def _remedy(options: Options, found: Simulated, alters_results: bool = False) -> Remedy:
    names = {own: alias for alias, own in TRAINING_ALIASES.items()}
    named = {names.get(key, key): value for key, value in options.items()}
    return Remedy(named, flags(options), found.slowest.step_s, alters_results)


def _tier_size(found: Simulated, tier: str) -> Options:
    return {TIER_SIZE_OPTIONS[tier]: f"{math.ceil(found.room.tier_bytes[tier] / GIB)}GiB"}


def lossy_plans(search: Search) -> Iterator[tuple[Options, list[Simulated]]]:
    """Yield each change to what is learned that fits, from the mildest, with its layouts."""
    method = search.own.get("train", "full")
    for options in _LOSSY:
        is_smaller = method == "full" or (options.get("train") == "qlora" and method != "qlora")
        is_open = options.keys().isdisjoint(search.own.keys() - {"train"})
        found = _fastest(search.changed(options)) if is_smaller and is_open else []
        # Adapters are no remedy in a framework that has none.
        if found and options.get("train") not in omissions(Run(search.planner.model, found[0].job)):
            yield options, found


def _fastest(search: Search, most: int = SIMULATED) -> list[Simulated]:
    """A change may contradict another of the user's options, and is then no remedy."""
    try:
        return search.fastest(most)
    except InputError:
        return []


def _layout_changes(search: Search, found: Simulated, keys: list[str]) -> dict[str, Any]:
    """Of these options, those in which a layout differs from what the user asked for."""
    given = {"offload": "none", **search.own}
    values = vars(found.job) | {"shard_group": found.job.zero_group_size}
    return {key: values[key] for key in keys if key in given and values[key] != given[key]}


def _other_layouts(search: Search) -> Iterator[Remedy]:
    """Each saver that the user fixed is left open alone; failing that, the whole layout is."""
    given = {"offload": "none", **search.own}
    savers = [key for key in _SAVERS if key in given]
    layout = [key for key in Split._fields if key in given]
    if search.own.keys().isdisjoint(layout):
        return
    for attempts in ([[key] for key in savers], [savers], [layout]):
        plans = [(keys, _fastest(search.changed({}, keys))) for keys in attempts]
        fitting = [(keys, found[0]) for keys, found in plans if found]
        for keys, best in fitting:
            yield _remedy(_layout_changes(search, best, keys), best)
        if fitting:
            return


def _leaner_loss(search: Search) -> Iterator[Remedy]:
    if (loss := search.leaner_loss) and (found := search.changed(loss).fastest(_FEW)):
        yield _remedy(loss, found[0])


def _all_together(search: Search) -> Iterator[Remedy]:
    """Open the layout, take a leaner loss and ample host memory, and add GPUs until it fits."""
    loss = search.leaner_loss
    freed = list(Split._fields)
    for power in range(1 if search.cluster.other_gpus else _MOST_DOUBLINGS + 1):
        gpus = min(search.values["gpus"] * 2**power, MOST_GPUS)
        opened = search.changed({**loss, "gpus": gpus, "host_memory": _AMPLE_BYTES}, freed)
        if found := _fastest(opened, _FEW):
            best = found[0]
            options = {**_layout_changes(search, best, freed), **loss}
            if gpus != search.values["gpus"]:
                options["gpus"] = gpus
            if best.room.tier_bytes["host"] > search.node_groups[0].tier("host").free_bytes:
                options |= _tier_size(best, "host")
            yield _remedy(options, best)
            return


def _larger_tiers(search: Search) -> Iterator[Remedy]:
    for tier in ("host", "nvme", "cxl"):
        if tier == "cxl" and not (search.nearest and tier in search.nearest.short_tiers):
            continue
        found = search.changed({TIER_SIZE_OPTIONS[tier]: _AMPLE_BYTES}).fastest()
        if using := [each for each in found if each.room.tier_bytes[tier]]:
            least = min(using, key=lambda each: each.room.tier_bytes[tier])
            yield _remedy(_tier_size(least, tier), least)


def _more_gpus(search: Search) -> Iterator[Remedy]:
    if search.cluster.other_gpus:
        return
    for power in range(1, _MOST_DOUBLINGS + 1):
        more = {
            key: search.values[key] * 2**power for key in ("gpus", "dp") if key in search.values
        }
        if more["gpus"] > MOST_GPUS:
            return
        if found := search.changed(more).fastest(_FEW):
            yield _remedy(more, found[0])
            return


def remedies(search: Search) -> list[Remedy]:
    """Return changes with any one of which the job fits. The least disruptive come first."""
    kinds = (_other_layouts, _leaner_loss, _larger_tiers, _more_gpus)
    harmless = [remedy for kind in kinds for remedy in kind(search)]
    harmless = harmless or list(_all_together(search))
    lossy = islice(lossy_plans(search), 2)
    return harmless + [_remedy(options, found[0], True) for options, found in lossy]


def more_host_memory(search: Search, best: Simulated) -> Remedy | None:
    """Return the host memory with which an offloading layout would be much faster than `best`."""
    found = search.fastest_with_more_host()
    if found and found.slowest.step_s * _WORTHWHILE_SPEED_UP <= best.slowest.step_s:
        return _remedy(_tier_size(found, "host"), found)
    return None


def shortfall(search: Search) -> str:
    """Say what the layout that came nearest to fitting lacks."""
    if not (own := search.nearest):
        return "No layout fits."
    lacks = list(map(str, own.shortages))
    if own.need.peak_bytes > own.capacity_bytes:
        lacks.insert(0, f"{gib(own.need.peak_bytes)} on a GPU of {gib(own.capacity_bytes)}")
    text = f"No layout fits. The nearest needs {', and '.join(lacks)}."
    if own.verdict == TIGHT and not own.shortages:
        text += (
            f" It is tight: with no spare blocks in the allocator it may need only "
            f"{gib(own.need.low_bytes)}, but most such jobs run out of memory."
        )
    return text
