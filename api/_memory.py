"""Pre-flight memory."""

import os
import warnings
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from roofcast.models.base.errors import DoesNotFitError, InputError, flag
from roofcast.models.base.settings import declared_options, taking
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.files import StrPath
from roofcast.models.records.calibration import load_calibration
from roofcast.models.scenarios.options import parse_options, with_design
from roofcast.models.scenarios.training import TRAINING_ALIASES
from roofcast.models.serving.deployment import Deployment
from roofcast.models.serving.mechanisms import GROUPS, SIZING
from roofcast.models.training.cluster import Cluster
from roofcast.models.training.job import Training
from roofcast.planners.memory.inference import ENGINE_OPTIONS
from roofcast.planners.memory.node_tiers import NODE_OPTIONS
from roofcast.planners.memory.preflight import Memory, find_target, preflight

_TRAINING_ONLY = (
    {f.name for f in fields(Training)} - {f.name for f in fields(Deployment)} - {"batch"}
)
_DESIGN = (
    *SIZING,
    *NODE_OPTIONS,
    *(key for key in declared_options(Training) if key not in ("optimizer", "loss")),
)
_TRACED = ("model", "example_inputs", "optimizer", "loss", "gpu", "calibration")


@taking(*GROUPS, Training, Cluster, only=_DESIGN)
def memory(
    model: Any,
    example_inputs: Any = None,
    *,
    gpu: StrPath | None = None,
    context: int | str | None = None,
    batch: int | str | None = None,
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    weight_dtype: str | None = None,
    kv_dtype: str | None = None,
    engine: str | None = None,
    engine_version: str | None = None,
    memory_fraction: float | None = None,
    max_num_seqs: int | None = None,
    max_batched_tokens: int | str | None = None,
    max_graph_tokens: int | str | None = None,
    text_only: bool | None = None,
    train: str | None = None,
    method: str | None = None,
    seq_len: int | str | None = None,
    micro_batch: int | None = None,
    optimizer: Any = None,
    loss: str | Callable[[Any], Any] | None = None,
    calibration: StrPath | None = None,
    **design: Any,
) -> Memory:
    """Whether a job fits on each of its GPUs, and what takes the room.

    `model` is a name or a path, sized analytically: for inference, inside an `engine`, or to
    `train`. Or it is a `torch.nn.Module`, traced on fake tensors with `example_inputs`. Then
    `optimizer` is a name, a class, a function of the parameters or an instance, and `loss` is a
    function of the output. Without `gpu`, the local GPU's free memory decides, if there is one.
    `design` takes the cache budgets and the offload of docs/designs.md, or a job's settings
    from docs/training.md. What is offloaded must fit the node's `host_memory` too.
    """
    given = {
        key: value for key, value in with_design(locals(), _DESIGN).items() if value is not None
    }
    if not isinstance(model, str | os.PathLike):
        return _traced(given)
    if example_inputs is not None:
        raise InputError("example_inputs goes with a torch module. Give batch and context instead.")
    spelling = {key: alias for alias, key in TRAINING_ALIASES.items() if alias in given}
    for alias, key in TRAINING_ALIASES.items():
        if alias in given and key in given:
            raise InputError(f"{flag(alias)} and {flag(key)} mean the same. Drop one.")
        if alias in given:
            given[key] = given.pop(alias)
    if "train" not in given and (stray := _TRAINING_ONLY & given.keys()):
        raise InputError(f"{flag(min(stray))} is for training. Add --train full, lora or qlora.")
    if "train" in given and (stray := given.keys() & {*ENGINE_OPTIONS, *SIZING, "kv_dtype"}):
        raise InputError(f"{flag(min(stray))} is for inference. Drop it, or --train.")
    answer = preflight(load_model(model), parse_options(given), load_calibration(calibration))
    return replace(answer, changes=[change.renamed(spelling) for change in answer.changes])


def _traced(given: dict[str, Any]) -> Memory:
    if not hasattr(given.get("model"), "named_parameters"):
        raise InputError("model is neither a name, a path nor a torch.nn.Module. Give one of them.")
    if "example_inputs" not in given:
        raise InputError("A module needs example_inputs: a tensor, a tuple or a dict of them.")
    if stray := given.keys() - _TRACED:
        raise InputError(
            f"{min(stray)} does not apply to a module, which is traced as it is. Drop it."
        )
    if not callable(given.get("loss", callable)):
        raise InputError("loss, for a module, is a function from its output to a number. Give one.")
    from roofcast.planners.memory.traced import traced_memory
    from roofcast.profilers.live.lifetimes import trace_lifetimes

    target = find_target(os.fspath(given["gpu"]) if "gpu" in given else None)
    calibration = load_calibration(given.get("calibration"))
    step = (given["model"], given["example_inputs"], given.get("optimizer"), given.get("loss"))
    return traced_memory(
        trace_lifetimes(*step, as_cuda=target.device is not None), target, calibration
    )


def require_fit(
    model: Any, example_inputs: Any = None, *, strict: bool = False, **options: Any
) -> Memory:
    """`memory`, for the top of a script: raises DoesNotFitError, saying what would fit.

    A tight job whose middle estimate fits only warns, unless `strict`.
    """
    from roofcast.reports.text.memory import verdict_text

    answer = memory(model, example_inputs, **options)
    if answer.verdict is None:
        raise InputError("No GPU is present to check against. Name one with gpu=.")
    if answer.verdict != "fits":
        text = f"{answer.model}: {verdict_text(answer)}"
        if strict or not answer.fits:
            raise DoesNotFitError(text)
        warnings.warn(text, stacklevel=2)
    return answer
