"""The search for the fewest and mildest changes of options that make a job fit."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import combinations, islice, product
from typing import Any

from ...models.base.errors import flag
from .model import Ladder, MemoryModel, Options, PeakMemory

_MAX_CHANGES = 5
_MAX_KINDS_TOGETHER = 3  # in one suggestion
_FEW_STEPS = 3  # Of more, the strongest is tried first.
_USEFUL_CONTEXT = 1024  # in tokens
_ALTERS_RESULTS = ("weight_dtype", "kv_dtype", "train", "optimizer", "lora_rank")

Trial = Callable[[Options], PeakMemory | None]
"""Gives the job's peak with these options changed, or None unless it then fits."""
Bound = Callable[[Options], bool]
"""Tells whether the job can run with these options changed, and is then still too large."""


@dataclass(frozen=True)
class Change:
    """New values of some options, with which the job fits."""

    options: dict[str, Any]  # arguments of `memory`
    text: str  # the same, as flags
    peak_bytes: int  # of the changed job
    alters_results: bool  # it changes the model's output, or what the model learns
    diff: str | None = None  # the same, against the files of a trainer's --config
    note: str | None = None  # what the diff cannot do

    def renamed(self, names: Mapping[str, str]) -> "Change":
        """The change with some of its options under other names, such as those the user typed."""
        options = {names.get(key, key): value for key, value in self.options.items()}
        return replace(self, options=options, text=_flags(options))


def make_change(options: dict[str, Any], peak: PeakMemory) -> Change:
    """The change to these options, after which the job has this peak."""
    alters_results = not options.keys().isdisjoint(_ALTERS_RESULTS)
    return Change(options, _flags(options), round(peak.peak_bytes), alters_results)


def _flags(options: Options) -> str:
    return " ".join(
        flag(key if value else f"no_{key}") if isinstance(value, bool) else f"{flag(key)} {value}"
        for key, value in options.items()
    )


def _keeps_the_job(change: Change) -> bool:
    return not change.alters_results and "context" not in change.options


def smallest_changes(
    job: MemoryModel, trial: Trial, steps: list[Options], too_large: Bound = lambda _: False
) -> list[Change]:
    """Try single changes, and then the fewest together, until one leaves the job's results alone.

    `steps` come before the job's own ladders: larger tiers, and the largest batch and context that
    fit as the job is.
    """
    shortest = min(_USEFUL_CONTEXT, job.context // 2)  # any less would be another job
    ladders = [[step] for step in steps if step.get("context", shortest) >= shortest]
    ladders += filter(None, job.ladders())
    if job.batch > 1 and not any("batch" in step for step in steps):
        ladders.insert(0, [{"batch": 1}])
    changes = _combined(job, trial, too_large, ladders, base={})
    if "train" in job.query.options and job.gpus == 1 and all("dp" in c.options for c in changes):
        # Whoever has one GPU may rather have shorter sequences, and one other change.
        halved = {"context": job.context // 2}
        pairs = (_mildest(job, trial, [[halved], ladder]) for ladder in job.ladders() if ladder)
        on_one = (change for change in pairs if change and "dp" not in change.options)
        changes += islice(on_one, 1 if changes and halved["context"] >= _USEFUL_CONTEXT else 0)
    if job.savers and not any(map(_keeps_the_job, changes)):
        # All that costs only time is then taken together, and does not count among the kinds.
        lean = {**job.savers, "batch": 1} if job.batch > 1 else job.savers
        others = [ladder for ladder in ladders if ladder[0].keys().isdisjoint(lean)]
        leaner = _combined(job, trial, too_large, others, base=lean)
        changes = [*filter(_keeps_the_job, leaner), *changes] if changes else leaner
    return sorted(changes, key=lambda change: change.alters_results)[:_MAX_CHANGES]


def _combined(
    job: MemoryModel, trial: Trial, too_large: Bound, ladders: list[Ladder], base: Options
) -> list[Change]:
    """Take a step from each of ever more ladders, beside the changes in `base`."""
    changes: list[Change] = []
    for count in range(1, _MAX_KINDS_TOGETHER + 1):
        for chosen in combinations(ladders, count):
            keys = set(base).union(*(ladder[0] for ladder in chosen))
            if any(change.options.keys() <= keys for change in changes):
                continue  # fewer of these kinds are enough
            strongest = {**base} | {k: v for ladder in chosen for k, v in ladder[-1].items()}
            if math.prod(map(len, chosen)) > _FEW_STEPS and too_large(strongest):
                continue
            if change := _mildest(job, trial, [[base], *chosen]):
                changes.append(change)
            if len(changes) >= _MAX_CHANGES and any(map(_keeps_the_job, changes)):
                break
        if any(map(_keeps_the_job, changes)):
            break
    return changes


def _mildest(job: MemoryModel, trial: Trial, ladders: list[Ladder]) -> Change | None:
    """The first choice of one step from each ladder with which the job fits."""
    for steps in product(*ladders):
        wanted = {key: value for step in steps for key, value in step.items()}
        changed = {
            key: value for key, value in wanted.items() if job.query.options.get(key) != value
        }
        if changed and (peak := trial(changed)):
            return make_change(changed, peak)
    return None
