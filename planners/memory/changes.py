"""The smallest changes that would make a job fit."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...models.base.errors import flag
from .change_ladders import Ladder, Options, inference_ladders, training_ladders
from .model import MemoryModel, PeakMemory

_MOST_CHANGES = 5
_MOST_TOGETHER = 3  # kinds of change in one suggestion
_USEFUL_CONTEXT = 1024
_ALTERS_RESULTS = ("weight_dtype", "kv_dtype", "train", "optimizer")

Trial = Callable[[Options], PeakMemory | None]
"""What the job needs with these options changed, or None unless it then fits."""


@dataclass(frozen=True)
class Change:
    options: dict[str, Any]  # arguments of `memory`
    text: str
    peak_bytes: int
    alters_results: bool  # the model's output, or what it learns

    def renamed(self, names: Mapping[str, str]) -> "Change":
        """Return the change with some of its options under other names, such as the user's."""
        options = {names.get(key, key): value for key, value in self.options.items()}
        return replace(self, options=options, text=_flags(options))


def _flags(options: Options) -> str:
    return " ".join(f"{flag(key)} {value}" for key, value in options.items())


def smallest_changes(
    options: Options, needs: MemoryModel, trial: Trial, smaller: list[Options]
) -> list[Change]:
    """Single changes, and then the fewest together, until one leaves the job's results alone.

    `smaller` has the steps that the caller found: larger tiers, and the largest batch and context
    that fit as they are.
    """
    shortest = min(_USEFUL_CONTEXT, needs.context // 2)  # any less is another job
    ladders = [[step] for step in smaller if step.get("context", shortest) >= shortest]
    kinds = training_ladders if "train" in options else inference_ladders
    ladders += filter(None, kinds(options, needs))
    if needs.batch > 1 and not any("batch" in step for step in smaller):
        ladders.insert(0, [{"batch": 1}])
    changes = _combined(ladders, options, trial)
    if needs.savers and not any(map(_keeps_the_job, changes)):
        # All that costs only time is then taken together, and counts as no change.
        lean = {**needs.savers, "batch": 1} if needs.batch > 1 else needs.savers
        others = [ladder for ladder in ladders if ladder[0].keys().isdisjoint(lean)]
        leaner = _combined(others, options, trial, lean)
        changes = [*filter(_keeps_the_job, leaner), *changes] if changes else leaner
    return sorted(changes, key=lambda change: change.alters_results)[:_MOST_CHANGES]


def _combined(
    ladders: list[Ladder], options: Options, trial: Trial, base: Options | None = None
) -> list[Change]:
    """Take a step from each of ever more ladders, beside the changes in `base`."""
    changes: list[Change] = []
    for count in range(1, _MOST_TOGETHER + 1):
        for chosen in itertools.combinations(ladders, count):
            keys = {key for ladder in chosen for key in ladder[0]}.union(base or ())
            if any(change.options.keys() <= keys for change in changes):
                continue  # a part of it is enough
            steps = (
                {key: value for step in combo for key, value in step.items()}
                for combo in itertools.product([base or {}], *chosen)
            )
            if change := next(filter(None, (_tried(step, options, trial) for step in steps)), None):
                changes.append(change)
            if len(changes) >= _MOST_CHANGES and any(map(_keeps_the_job, changes)):
                break
        if any(map(_keeps_the_job, changes)):
            break
    return changes


def _keeps_the_job(change: Change) -> bool:
    return not change.alters_results and "context" not in change.options


def _tried(step: Options, options: Options, trial: Trial) -> Change | None:
    changed = {key: value for key, value in step.items() if options.get(key) != value}
    need = trial(changed) if changed else None
    if need is None:
        return None
    alters_results = not changed.keys().isdisjoint(_ALTERS_RESULTS)
    return Change(changed, _flags(changed), round(need.peak_bytes), alters_results)
