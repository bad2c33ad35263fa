"""What to change when no layout of a training job fits, or when more memory would speed it up.

Each change is checked by searching again with it.
"""

import math
from collections.abc import Collection, Iterator
from itertools import islice, product

from ...estimators.memory.overhead import TIGHT
from ...models.base.errors import InputError
from ...models.base.units import GIB, gib
from ...models.scenarios.training import as_arguments
from ...models.training.cluster import MAX_GPUS, MAX_TIER_BYTES
from ...models.training.defaults import Options
from ..memory.node_tiers import TIER_SIZE_OPTIONS
from ..trainers.launch import trainer_for
from .candidate import Candidate
from .layouts import Layout
from .results import Remedy
from .search import MAX_SIMULATED, Search, as_flags, step_s

_MAX_DOUBLINGS = 10  # of the GPUs
_FEW_SIMULATED = 4  # layouts, where the search for a remedy may be large
_WORTHWHILE_SPEED_UP = 1.1
_MEMORY_SAVERS = ("batch", "recompute", "zero", "offload")
# Changes to what is learned, from the mildest.
_LOSSY: tuple[Options, ...] = (
    {"optimizer": "adamw8bit", "master_weights": "none"},
    {"optimizer": "adamw8bit", "master_weights": "none", "optimizer_rank": 256},
    {"train": "lora"},
    {"train": "qlora"},
)


def remedies(search: Search) -> list[Remedy]:
    """Return changes with any one of which the job fits. The least disruptive come first."""
    harmless = list(_other_layouts(search))
    if (loss := search.leaner_loss()) and (found := _fitting(search, loss, most=_FEW_SIMULATED)):
        harmless.append(_remedy(loss, found[0]))
    changes = [*harmless, *_larger_tiers(search), *islice(_more_gpus(search), 1)]
    if all(each.alters_results for each in changes):
        changes[:0] = islice(_all_together(search, loss), 1)
    lossy = islice(lossy_plans(search), 2)
    return changes + [_remedy(options, found[0], True) for options, found in lossy]


def _fitting(
    search: Search, options: Options, freed: Collection[str] = (), most: int = MAX_SIMULATED
) -> list[Candidate]:
    """Return the layouts that fit after a change. One that contradicts the user's has none."""
    try:
        return search.changed(options, freed).fastest(most)
    except InputError:
        return []


def _remedy(options: Options, best: Candidate, alters_results: bool = False) -> Remedy:
    return Remedy(as_arguments(options), as_flags(options), best.step_s, alters_results)


def _tier_size(candidate: Candidate, tier: str) -> Options:
    """Return the option that makes a tier just large enough for a layout."""
    return {TIER_SIZE_OPTIONS[tier]: f"{math.ceil(candidate.tier_bytes[tier] / GIB)}GiB"}


def _layout_changes(search: Search, best: Candidate, keys: Collection[str]) -> dict[str, object]:
    """Return those of these options in which a layout differs from what the user asked for."""
    given = {"offload": "none", **search.fixed}
    chosen = vars(best.job) | {"shard_group": best.job.zero_group_size}
    return {key: chosen[key] for key in keys if key in given and chosen[key] != given[key]}


def _other_layouts(search: Search) -> list[Remedy]:
    """Free each memory saver that the user fixed; failing that all of them, and then the layout."""
    if search.fixed.keys().isdisjoint(Layout._fields):
        return []
    savers = [key for key in _MEMORY_SAVERS if key in (*search.fixed, "offload")]
    for attempts in ([[key] for key in savers], [savers], [Layout._fields]):
        if fitting := [
            _remedy(_layout_changes(search, best, keys), best)
            for keys in attempts
            for best in _fitting(search, {}, keys)[:1]
        ]:
            return fitting
    return []


def _larger_tiers(search: Search) -> Iterator[Remedy]:
    """Yield the least host memory or drive that would do, or more CXL memory if that ran out."""
    tiers = ["host", "nvme"]
    if search.nearest and "cxl" in search.nearest.shortages:
        tiers.append("cxl")
    for tier in tiers:
        found = _fitting(search, {TIER_SIZE_OPTIONS[tier]: MAX_TIER_BYTES})
        if using := [each for each in found if each.tier_bytes[tier]]:
            least = min(using, key=lambda each: each.tier_bytes[tier])
            yield _remedy(_tier_size(least, tier), least)


def _doublings(search: Search) -> list[int]:
    """Return the factors by which the GPUs may grow. With two kinds of node, they may not."""
    return [] if search.cluster.other_gpus else [2 << n for n in range(_MAX_DOUBLINGS)]


def _more_gpus(search: Search) -> Iterator[Remedy]:
    """Yield more GPUs and, if a rank's micro-batch is fixed, also more with a batch that grows."""
    same_batch = ("gpus", "dp")
    growing = [(*same_batch, "global_batch")] if "batch" in search.fixed else []
    for keys, factor in product([same_batch, *growing], _doublings(search)):
        more = {key: search.values[key] * factor for key in keys if key in search.values}
        if more["gpus"] <= MAX_GPUS and (found := _fitting(search, more, most=_FEW_SIMULATED)):
            yield _remedy(more, found[0], "global_batch" in more)


def _all_together(search: Search, loss: Options) -> Iterator[Remedy]:
    """Free the layout, take the leaner loss and ample host memory, and add GPUs until it fits."""
    for factor in (1, *_doublings(search)):
        gpus = min(search.gpus * factor, MAX_GPUS)
        ample = {**loss, "gpus": gpus, "host_memory": MAX_TIER_BYTES}
        for best in _fitting(search, ample, Layout._fields, _FEW_SIMULATED):
            options = {**_layout_changes(search, best, Layout._fields), **loss}
            if gpus != search.gpus:
                options["gpus"] = gpus
            if best.tier_bytes["host"] > search.node_groups[0].tier("host").free_bytes:
                options |= _tier_size(best, "host")
            yield _remedy(options, best)


def lossy_plans(search: Search) -> Iterator[tuple[Options, list[Candidate]]]:
    """Yield each change to what is learned that fits, from the mildest, with its layouts."""
    method = search.fixed.get("train", "full")
    for options in _LOSSY:
        new_method = options.get("train")
        is_smaller = method == "full" or new_method == "qlora" != method
        is_open = options.keys().isdisjoint(search.fixed.keys() - {"train"})
        found = _fitting(search, options) if is_smaller and is_open else []
        # Adapters are no remedy in a framework that has none.
        if found and new_method not in trainer_for(search.model, found[0].job).omissions():
            yield options, found


def more_host_memory(search: Search, best: Candidate) -> Remedy | None:
    """Return the host memory with which an offloading layout would be much faster than `best`."""
    offloading = min(search.short_of_host, key=step_s, default=None)
    if offloading and offloading.step_s * _WORTHWHILE_SPEED_UP <= best.step_s:
        return _remedy(_tier_size(offloading, "host"), offloading)
    return None


def shortfall(search: Search) -> str:
    """Say what the layout that came nearest to fitting lacks."""
    if not (nearest := search.nearest):
        return "No layout fits."
    peak = nearest.peak
    lacks = list(map(str, nearest.shortages.values()))
    if peak.peak_bytes > nearest.capacity_bytes:
        lacks.insert(0, f"{gib(peak.peak_bytes)} on a GPU of {gib(nearest.capacity_bytes)}")
    text = f"No layout fits. The nearest needs {', and '.join(lacks)}."
    if nearest.verdict == TIGHT and not nearest.shortages:
        text += f" It is tight, with a chance of {nearest.oom_chance:.0%} of running out of memory."
    return text
