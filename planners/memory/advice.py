"""The largest batch and context that fit a job's GPU and node, and the changes that would fit.

A job fits safely when the high end of its interval does, and its node holds what it offloads.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from ...models.base.errors import InputError
from ...models.base.units import GIB, MOST_TOKENS
from ...models.hardware.devices import Device, catalogue
from ...models.scenarios.options import parse_options
from ...models.scenarios.training import as_fields
from ...models.training.job import MAX_MICRO_BATCH
from ...models.training.stages import divisors
from ..search import first_passing
from .changes import Change, make_change, smallest_changes
from .inference import InferenceMemory
from .model import MemoryModel, Options, PeakMemory, Query
from .node_tiers import NODE_OPTIONS, TIER_SIZE_OPTIONS
from .ranks import by_ranks

if TYPE_CHECKING:
    from ..trainers.editing.diffs import Editor


def size_job(query: Query) -> MemoryModel:
    """The memory model of the training or inference job that the options describe."""
    if "train" not in query.options:
        return InferenceMemory(query)
    if query.options.get("objective") == "grpo":
        from .grpo import GrpoMemory

        return GrpoMemory(query)
    from .training import TrainingMemory  # it loads every trainer, which would slow a cold start

    return TrainingMemory(query)


def largest_sizes(job: MemoryModel, device: Device) -> dict[str, int]:
    """The batch and the context up to which the job fits safely, each with the other as given.

    Either is 0 where even the smallest does not fit.
    """

    def largest(key: str, limit: int, multiple: int, peak: Callable[[int], PeakMemory]) -> int:
        """The search counts in steps of `multiple`."""

        def spare_bytes(count: int) -> float:
            return device.memory_bytes - peak(count * multiple).high_bytes

        def node_is_short(count: int) -> bool:
            # A step's size changes no tier, and GRPO would refuse some of them.
            options = {**job.query.options, key: count * multiple, "accumulation_steps": None}
            return bool(size_job(job.query._replace(options=options, device=device)).shortages)

        most = limit // multiple
        most = _last_before(
            lambda count: spare_bytes(count) < 0, most, _secant_root(spare_bytes, most)
        )
        if job.tier_bytes:
            most = _last_before(node_is_short, most, guess=most)
        return most * multiple

    max_context = min(max(job.query.model.context or MOST_TOKENS, job.context), MOST_TOKENS)
    return {
        "batch": largest("batch", _batch_limit(job, device), 1, lambda n: job.at(n, job.context)),
        "context": largest(
            "context", max_context, job.context_multiple, partial(job.at, job.batch)
        ),
    }


def _batch_limit(job: MemoryModel, device: Device) -> int:
    """Where the search for a batch ends, so that it meets none that fits above one that does not.

    Under a global batch, a larger batch makes fewer micro-batches, and the peak may fall. It does
    rise within a run of batches that make equally many, so only each run's last batch is tried.
    """
    options = job.query.options
    sequences: int = options.get("global_batch", MAX_MICRO_BATCH) // options.get("dp", 1)
    if "global_batch" not in options:
        return sequences
    limit = min(sequences, MAX_MICRO_BATCH)
    batch = 1
    while batch < limit and job.at(batch, job.context).high_bytes <= device.memory_bytes:
        micro_batches = sequences // (batch + 1)
        batch = min(sequences // micro_batches, limit)
    return batch


def _last_before(fails: Callable[[int], bool], limit: int, guess: int) -> int:
    """The largest count up to `limit` that does not fail, or 0."""
    first_failing = first_passing(fails, 1, limit, guess)
    return limit if first_failing is None else first_failing - 1


def _secant_root(spare_bytes: Callable[[int], float], limit: int) -> int:
    """A guess at the count that leaves nothing spare. Memory is nearly linear in it, so a few
    secants land beside that count, and save most of a bisection's steps."""
    last, count = 1, max(limit, 1)
    last_bytes = spare_bytes(last)
    for _ in range(4):
        if (size_bytes := spare_bytes(count)) == last_bytes:
            break
        root = count - size_bytes * (count - last) / (size_bytes - last_bytes)
        last, last_bytes = count, size_bytes
        count = min(max(int(root), 1), limit)
    return count


def advise(
    job: MemoryModel, device: Device, largest: dict[str, int], editor: "Editor | None" = None
) -> list[Change]:
    """The smallest changes with which the job fits, given its `largest_sizes`, and a larger GPU.

    With an `editor`, only those count that the job's own files can make, and each has its diff.
    """

    def trial(step: Options) -> PeakMemory | None:
        peak = _fitting(job, step, device)
        if not (peak and editor):
            return peak
        edit = editor.edit(step)
        return edit and _fitting(job, {}, device, edit.options)

    def too_large(step: Options) -> bool:
        if "dp" in step and (sequences := job.query.options.get("global_batch")):
            # Any more ranks would be refused, which tells nothing of the fewer.
            step = {**step, "dp": min(step["dp"], sequences // step.get("batch", job.batch))}
        try:
            return _changed(job, step, device).peak.high_bytes > device.memory_bytes
        except InputError:
            return False

    if editor:
        job.savers = {key: own for key, own in job.savers.items() if editor.edit({key: own})}
    options = job.query.options
    steps_kept = options.get("accumulation_steps", 0) if editor else 0
    if share := options.get("global_batch", 0) // options.get("dp", 1) or steps_kept * job.batch:
        # A micro-batch must divide a rank's part of the global batch.
        batches = (n for n in divisors(share)[::-1] if n <= largest["batch"])
        largest = largest | {"batch": next((n for n in batches if trial({"batch": n})), 0)}
    larger_tiers = {
        TIER_SIZE_OPTIONS[short.tier]: f"{math.ceil(short.needed_bytes / GIB)}GiB"
        for short in job.shortages
        if short.tier in TIER_SIZE_OPTIONS
    }
    steps: list[Options] = [larger_tiers] if larger_tiers else []
    steps += [{key: size} for key, size in largest.items() if size]
    # A step that ends a shortage, or gives an engine more room, may raise the peak.
    bounds = [too_large] if "train" in options and not job.shortages else []
    changes = smallest_changes(job, trial, steps, *bounds)
    if editor:
        edited = {each.text: each for each in (_with_diff(c, options, editor) for c in changes)}
        changes = list(edited.values())
    return changes + cheapest_gpu(lambda other: _fitting(job, {}, other), device)


def _with_diff(change: Change, options: Options, editor: "Editor") -> Change:
    """The change with its diff, and with any other options that the same keys set."""
    edit = editor.edit(change.options)
    assert edit
    changed = as_fields(edit.changed)
    unused = "global_batch" if "accumulation_steps" in options else "accumulation_steps"
    changed = {key: value for key, value in changed.items() if key not in ("gpus", unused)}
    change = replace(change, options=change.options | changed, diff=edit.diff, note=edit.note)
    return change.renamed({})


def cheapest_gpu(fitting: Callable[[Device], PeakMemory | None], above: Device) -> list[Change]:
    """The cheapest larger GPU, of those that `plan` considers, on which the job fits, if any does.

    `fitting` gives the job's peak on a GPU, or None unless it fits there safely.
    """
    from ...models.hardware.price_lists import PriceList  # Only a job that does not fit needs it.

    prices = {
        device: price.usd_per_hour
        for device in catalogue().values()
        if device.plan_default and (price := PriceList().of(device))
    }
    for device in sorted(prices, key=prices.__getitem__):
        if device.memory_bytes > above.memory_bytes and (peak := fitting(device)):
            return [make_change({"gpu": device.id}, peak)]
    return []


def _changed(
    job: MemoryModel, step: Options, device: Device, whole: Options | None = None
) -> MemoryModel:
    """The job with some options changed, or on its node with a `whole` set of others."""
    options = {**job.query.options, **parse_options(step)}
    if whole:
        node = {key: options[key] for key in NODE_OPTIONS if key in options}
        options = node | by_ranks(parse_options({k: whole[k] for k in whole if k != "model"}))
    return size_job(job.query._replace(options=options, device=device))


def _fitting(
    job: MemoryModel, step: Options, device: Device, whole: Options | None = None
) -> PeakMemory | None:
    """The changed job's peak, if it fits safely and its framework can set it up as it was sized."""
    try:
        other = _changed(job, step, device, whole)
        if (peak := other.peak).high_bytes > device.memory_bytes or other.shortages:
            return None
    except InputError:  # the model, the framework or the GPU does not take the change
        return None
    options = other.query.options
    is_uneven = options.get("global_batch", 0) % (other.batch * options.get("dp", 1))
    if (is_uneven and step.keys() & {"batch", "dp"}) or set(other.omissions) - set(job.omissions):
        return None
    return peak
