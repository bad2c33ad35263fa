"""The pre-flight check of whether a job fits in GPU memory."""

import os
import warnings
from dataclasses import replace
from typing import Annotated, Any, Unpack, get_args

import roofcast
from roofcast._command import (
    AnyConfigs,
    ModelOrConfig,
    command,
    config_editor,
    configured,
    is_module,
)
from roofcast._option_types import MemoryOptions
from roofcast.models.base.errors import DoesNotFitError, InputError, flag
from roofcast.models.base.settings import declared_options, options_for
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.files import StrPath
from roofcast.models.records.calibration import load_calibration
from roofcast.models.scenarios.options import ALL_OPTIONS, parse_options
from roofcast.models.scenarios.serving import SERVING_OPTIONS, Scenario
from roofcast.models.scenarios.training import TRAINING_ALIASES, TRAINING_OPTIONS
from roofcast.models.training.cluster import Cluster
from roofcast.models.training.job import Training
from roofcast.models.training.rollout import Rollout
from roofcast.planners.memory.preflight import Memory, find_target, preflight
from roofcast.planners.memory.ranks import by_ranks, with_gpus

_SERVING = options_for("memory", Scenario)
_TRAINING = declared_options(Training, Rollout) | {
    "batch": ALL_OPTIONS["batch"]._replace(help="Sequences at once; in training, a micro-batch."),
    "train": ALL_OPTIONS["train"]._replace(help="Size training: full, lora, qlora or dora."),
    "gpus": TRAINING_OPTIONS["gpus"]._replace(
        help="How many GPUs train, in place of --dp.", panel=Training.title
    ),
    "accumulation_steps": TRAINING_OPTIONS["accumulation_steps"]._replace(panel=Training.title),
}
_ALIASES = {
    alias: ALL_OPTIONS[alias]._replace(help=f"The same as {flag(key)}.", panel=Training.title)
    for alias, key in TRAINING_ALIASES.items()
}
# Where serving and training share a name, the help and the panel are those of serving.
_OPTIONS = _SERVING | _TRAINING | _SERVING | _ALIASES | options_for("memory", Cluster)
_TRAINING_ONLY = _TRAINING.keys() - SERVING_OPTIONS.keys() - {"batch"}
_INFERENCE_ONLY = _SERVING.keys() - _TRAINING.keys() - {"gpu", "calibration"}

_ModelOrModule = Annotated["StrPath | roofcast._types.Module | None", get_args(ModelOrConfig)[1]]


@command(_OPTIONS, common=("config", "gpu", "context", "batch", "tp", "engine", "train"))
def memory(
    model: _ModelOrModule = None,
    example_inputs: "roofcast._types.ExampleInputs | None" = None,
    *,
    config: AnyConfigs = (),
    **options: Unpack[MemoryOptions],
) -> Memory:
    """Whether a job fits in GPU memory, and what takes the room.

    It sizes inference, or with --train or a trainer's --config a training job. Without --gpu, the
    free memory of the local GPU decides, if there is one. What is offloaded must fit --host-memory
    too.

    In Python, `model` may be a `torch.nn.Module`, which is traced on fake tensors with
    `example_inputs`. Then `optimizer` is a name, a class, a function of the parameters or an
    instance, and `loss` is a function of the output.
    """
    given: dict[str, Any] = dict(options)
    spelling = {key: alias for alias, key in TRAINING_ALIASES.items() if alias in given}
    for key, alias in spelling.items():
        if key in given:
            raise InputError(f"{flag(alias)} and {flag(key)} mean the same. Drop one.")
        given[key] = given.pop(alias)
    if is_module(model, example_inputs):
        from roofcast.planners.memory.traced import module_memory

        target = find_target(os.fspath(given["gpu"]) if "gpu" in given else None)
        calibration = load_calibration(given.get("calibration"))
        given |= {"config": config} if config else {}
        return module_memory(model, example_inputs, given, target, calibration)
    if not isinstance(model, str | os.PathLike | None):
        raise InputError("model is neither a name, a path nor a torch.nn.Module. Give one of them.")
    if example_inputs is not None:
        raise InputError("example_inputs goes with a torch module. Give batch and context instead.")
    names_gpus = "gpus" in given
    own = given | {"model": model}
    given, read = configured("memory", config, own)
    if "train" not in given and (stray := given.keys() & _TRAINING_ONLY):
        raise InputError(f"{flag(min(stray))} is for training. Add --train full, lora or qlora.")
    if "train" in given and (stray := given.keys() & _INFERENCE_ONLY):
        raise InputError(f"{flag(min(stray))} is for inference. Drop it, or --train.")
    calibration = load_calibration(options.get("calibration"))
    architecture = load_model(given.pop("model"))
    values = by_ranks(parse_options(given))
    editor = config_editor("memory", config, own) if read and "train" in values else None
    answer = preflight(architecture, values, calibration, editor=editor)
    # The suggested changes use the names that the user did.
    changes = [with_gpus(change, values) if names_gpus else change for change in answer.changes]
    changes = [change.renamed(spelling) for change in changes]
    return replace(answer, changes=changes, config=read)


@command(_OPTIONS)
def require_fit(
    model: _ModelOrModule = None,
    example_inputs: "roofcast._types.ExampleInputs | None" = None,
    *,
    config: AnyConfigs = (),
    strict: bool = False,
    **options: Unpack[MemoryOptions],
) -> Memory:
    """`memory`, for the top of a script: raises DoesNotFitError, saying what would fit.

    A tight job whose middle estimate fits only warns, unless `strict`.
    """
    from roofcast.reports.text.memory import verdict_text

    answer = memory(model, example_inputs, config=config, **options)
    if answer.verdict is None:
        raise InputError("No GPU is present to check against. Name one with gpu=.")
    if answer.verdict != "fits":
        text = f"{answer.model}: {verdict_text(answer)}"
        if strict or not answer.fits:
            raise DoesNotFitError(text)
        warnings.warn(text, stacklevel=4)  # the caller's line, above the frames of `command`
    return answer
