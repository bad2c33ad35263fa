"""Gives each option and change of a training plan as a diff against the job's own files."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

from ...models.base.errors import InputError
from ...models.training.defaults import Options
from ..trainers.editing.diffs import Edit, Editor
from .results import Remedy, TrainingOption, TrainingPlan
from .search import as_flags

_GROWTH = (2, 4, 8, 16, 32)  # the factors by which the GPUs are multiplied
_CHOSEN = ("tp", "pp", "cp", "ep", "dp", "micro_batch", "virtual_stages", "zero", "recompute")
_SIZES = ("gpus", "dp", "global_batch", "accumulation_steps")


def with_diffs(
    plan: TrainingPlan, editor: Editor, plan_for: Callable[[Options], TrainingPlan]
) -> TrainingPlan:
    """Return the plan without the changes that the files cannot make, and with the others' diffs.

    `plan_for` answers a job that is given as arguments of `train`.
    """
    changes = list(_changes(plan, editor, plan_for))
    if not (plan.options or plan.soonest or changes or "gpus" in plan.searched):
        changes += islice(_more_gpus(plan, editor, plan_for), 1)
    return replace(
        plan,
        options=[_with_diff(option, editor) for option in plan.options],
        alternatives=[_with_diff(option, editor) for option in plan.alternatives],
        changes=changes,
    )


def _brings_others(edit: Edit, change: Options) -> bool:
    return any(key not in _SIZES and change.get(key) != own for key, own in edit.changed.items())


def _with_diff(option: TrainingOption, editor: Editor) -> TrainingOption:
    """The diff also has what the user's own options override."""
    chosen = {key: getattr(option, key) for key in (*_CHOSEN, "offload", "method")}
    chosen["global_batch"] = option.dp * option.micro_batch * option.micro_batches[0]
    if len(set(option.stage_layers)) > 1:
        chosen["stage_layers"] = tuple(option.stage_layers)
    own = editor.overrides
    # An override that the tool has no key for stays an option of roofcast's.
    change = {k: v for k, v in (own | chosen).items() if k not in own or editor.edit({k: v})}
    edit = editor.edit(change)
    if not edit or _brings_others(edit, change):
        return replace(option, note="The config has no keys that give just this job.")
    return replace(option, diff=edit.diff, note=edit.note)


def _changes(
    plan: TrainingPlan, editor: Editor, plan_for: Callable[[Options], TrainingPlan]
) -> Iterator[Remedy]:
    for change in plan.changes:
        if not (edit := editor.edit(change.options)):
            continue
        change = replace(change, diff=edit.diff, note=edit.note)
        if not (edit.diff and _brings_others(edit, change.options)):
            yield change
            continue
        try:  # The keys set other options too, so the job that they give is answered anew.
            found = plan_for(edit.options).options
        except InputError:
            continue
        for best in found[:1]:
            if change.run_s:
                change = replace(change, run_s=best.run_s, usd=best.usd)
            yield replace(change, step_s=best.step_s)


def _more_gpus(
    plan: TrainingPlan, editor: Editor, plan_for: Callable[[Options], TrainingPlan]
) -> Iterator[Remedy]:
    """Yield the counts of GPUs on which the files fit. A tool may run another job on more."""
    for factor in _GROWTH:
        more: dict[str, object] = {"gpus": plan.gpus * factor}
        if not (edit := editor.edit(more)):
            continue
        try:
            found = plan_for(edit.options).options
        except InputError:
            continue
        for best in found[:1]:
            is_larger = best.global_batch != plan.global_batch
            yield Remedy(
                more, as_flags(more), best.step_s, is_larger, diff=edit.diff, note=edit.note
            )
