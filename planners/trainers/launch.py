"""A training job in the settings of its framework, or the reason why that would not start it."""

from dataclasses import replace
from typing import NamedTuple

from .deepspeed import DEEPSPEED
from .megatron import MEGATRON
from .rows import OWN_CODE, Rows, Run, Tool, applying, filled
from .torchtitan import TORCHTITAN
from .transformers import TRANSFORMERS, TRANSFORMERS_WITH_DEEPSPEED, uses_deepspeed

_TOOLS = {
    "megatron": MEGATRON,
    "deepspeed": DEEPSPEED,
    "torchtitan": TORCHTITAN,
    "transformers": TRANSFORMERS,
}
_LEANER_LOSSES = ("fused_linear", "chunked", "fused")
_GPU_RULES: Rows = {
    "--fp8-recipe mxfp8 needs a GPU with block-scaled products, such as Blackwell. Use "
    "tensorwise.": lambda r: (
        r.job.dtype == "fp8"
        and r.job.fp8_recipe == "mxfp8"
        and r.device
        and not r.device.computes_in("mxfp4")
    ),
}


class FrameworkSettings(NamedTuple):
    """`docs/training.md` explains the fields. All are empty where roofcast prints no settings."""

    settings: str
    settings_for: str
    settings_version: str
    settings_usage: str
    settings_env: dict[str, str]
    settings_code: str
    settings_omit: list[str]  # what was sized, and must be set up in another way


def tool_of(run: Run) -> Tool | None:
    """Return the tool whose settings start this job, if roofcast knows one."""
    tool = _TOOLS.get(run.job.framework)
    return TRANSFORMERS_WITH_DEEPSPEED if tool is TRANSFORMERS and uses_deepspeed(run) else tool


def refusals(run: Run) -> list[str]:
    """Return a message for each reason why the job's framework cannot run it.

    For a run on a device, these include what only that GPU or the printed release cannot start.
    """
    tool = tool_of(run)
    if tool is None or run.job.patched:
        return []
    rules = {**tool.rules, **tool.start_rules, **_GPU_RULES} if run.device else tool.rules
    return applying(rules, run)


def omissions(run: Run) -> list[str]:
    """Return what the job assumes and its framework has no setting for."""
    tool = tool_of(run)
    if tool is None:
        return []
    return list(dict.fromkeys(applying(OWN_CODE, run) + applying(tool.omissions, run)))


def leaner_loss(run: Run) -> str | None:
    """Return the leanest loss that the framework has a setting for, if it beats the job's own."""
    for loss in _LEANER_LOSSES:
        if loss == run.job.loss or run.job.is_contrastive:
            break
        if set(omissions(replace(run, job=replace(run.job, loss=loss)))) <= set(omissions(run)):
            return loss
    return None


def framework_settings(run: Run) -> FrameworkSettings:
    """Return the settings that start this job as it was sized."""
    tool = tool_of(run)
    if tool is None or run.job.patched:
        return FrameworkSettings("", "", "", "", {}, "", [])
    return FrameworkSettings(
        settings=tool.settings(run),
        settings_for=tool.name,
        settings_version=tool.version,
        settings_usage=tool.usage,
        settings_env=filled(tool.environment, run),
        settings_code=tool.code(run),
        settings_omit=omissions(run),
    )


class Trainer(Run):
    """A job on a model, as its framework would run it."""

    def refusals(self) -> list[str]:
        return refusals(self)

    def omissions(self) -> list[str]:
        return omissions(self)

    def leaner_loss(self) -> str | None:
        return leaner_loss(self)

    def settings(self) -> FrameworkSettings:
        return framework_settings(self)

    @property
    def overlaps_tp(self) -> bool:
        tool = tool_of(self)
        return tool is not None and tool.overlaps_tp(self)


trainer_for = Trainer
