"""The pre-flight check of whether a job fits in GPU memory."""

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Unpack, get_args

import roofcast
from roofcast._command import AnyConfigs, ModelOrConfig, command, config_editor, configured
from roofcast._option_types import MemoryOptions
from roofcast.models.base.errors import DoesNotFitError, InputError, flag
from roofcast.models.base.settings import declared_options, options_for
from roofcast.models.base.validation import check_keys
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.files import StrPath
from roofcast.models.hardware.devices import load_device
from roofcast.models.records.calibration import load_calibration
from roofcast.models.scenarios.options import ALL_OPTIONS, parse_options
from roofcast.models.scenarios.serving import SERVING_OPTIONS, Scenario
from roofcast.models.scenarios.training import TRAINING_ALIASES, TRAINING_OPTIONS
from roofcast.models.training.cluster import Cluster
from roofcast.models.training.job import Training
from roofcast.models.training.rollout import Rollout
from roofcast.planners.memory.model import UNKNOWN_PADDING
from roofcast.planners.memory.preflight import Memory, preflight
from roofcast.planners.memory.ranks import by_ranks, with_gpus
from roofcast.planners.memory.script import ASSUMED_LENGTH

if TYPE_CHECKING:
    from roofcast.profilers.live.loaded import MeasuredPeak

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

_ModelOrModule = Annotated[
    "StrPath | roofcast._types.Module | roofcast._types.HfConfig | None", get_args(ModelOrConfig)[1]
]


def _by_field(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the options under their fields' names, and the aliases that the user wrote."""
    given = dict(options)
    spelling = {key: alias for alias, key in TRAINING_ALIASES.items() if alias in given}
    for key, alias in spelling.items():
        if key in given:
            raise InputError(f"{flag(alias)} and {flag(key)} mean the same. Drop one.")
        given[key] = given.pop(alias)
    return given, spelling


def _check_kind(given: Mapping[str, Any], is_training: bool) -> None:
    if not is_training and (stray := given.keys() & _TRAINING_ONLY):
        raise InputError(f"{flag(min(stray))} is for training. Add --train full, lora or qlora.")
    if is_training and (stray := given.keys() & _INFERENCE_ONLY):
        raise InputError(f"{flag(min(stray))} is for inference. Drop it, or --train.")


@command(_OPTIONS, common=("config", "gpu", "context", "batch", "tp", "engine", "train"))
def memory(
    model: _ModelOrModule = None,
    example_inputs: "roofcast._types.ExampleInputs | roofcast._types.HfConfig | None" = None,
    peft_config: "roofcast._types.HfConfig | None" = None,
    *,
    args: "roofcast._types.HfConfig | None" = None,
    config: AnyConfigs = (),
    **options: Unpack[MemoryOptions],
) -> Memory:
    """Whether a job fits in GPU memory, and what takes the room.

    It sizes inference, or with --train or a trainer's --config a training job. Without --gpu, the
    free memory of the local GPU decides, if there is one. What is offloaded must fit --host-memory
    too.

    In Python, `model` may be a Transformers model or its config. Its TrainingArguments follow it,
    or are `args`, and `peft_config` adds adapters. Any `torch.nn.Module` is traced on fake tensors
    with `example_inputs`. Then `optimizer` is a name, a class, a function of the parameters or an
    instance, and `loss` is a function of the output.
    """
    given, spelling = _by_field(options)
    objects = (example_inputs, peft_config, args)
    if not isinstance(model, str | os.PathLike | None) or any(o is not None for o in objects):
        from roofcast.planners.memory.script.job import script_memory
        from roofcast.planners.memory.script.objects import gather_script

        if config:
            raise InputError("config does not apply to a script's own objects. Drop it.")
        script = gather_script(model, *objects)
        if script.inputs is None:
            _check_kind(given, script.has_trainer or "train" in given)
        return script_memory(script, given)
    names_gpus = "gpus" in given
    own = given | {"model": model}
    given, read = configured("memory", config, own)
    _check_kind(given, "train" in given)
    calibration = load_calibration(options.get("calibration"))
    architecture = load_model(given.pop("model"))
    values = by_ranks(parse_options(given))
    editor = None
    if read and "train" in values:
        editor = config_editor("memory", config, own)
        spelling |= {key: alias for alias, key in TRAINING_ALIASES.items() if key not in options}
    answer = preflight(architecture, values, calibration, editor=editor)
    # The suggested changes use the names that the user did, or else those of `config.read`.
    changes = [with_gpus(change, values) if names_gpus else change for change in answer.changes]
    changes = [change.renamed(spelling) for change in changes]
    return replace(answer, changes=changes, config=read)


@command(_OPTIONS)
def require_fit(
    model: _ModelOrModule = None,
    example_inputs: "roofcast._types.ExampleInputs | roofcast._types.HfConfig | None" = None,
    peft_config: "roofcast._types.HfConfig | None" = None,
    *,
    args: "roofcast._types.HfConfig | None" = None,
    config: AnyConfigs = (),
    strict: bool = False,
    **options: Unpack[MemoryOptions],
) -> Memory:
    """`memory`, for the top of a script: raises DoesNotFitError, saying what would fit.

    A tight job whose middle estimate fits only warns, unless `strict`.
    """
    answer = memory(model, example_inputs, peft_config, args=args, config=config, **options)
    if answer.verdict is None:
        raise InputError("No GPU is present to check against. Name one with gpu=.")
    if text := _objection(answer):
        if answer.verdict != "fits" and (strict or not answer.fits):
            raise DoesNotFitError(text)
        warnings.warn(text, stacklevel=4)  # the caller's line, above the frames of `command`
    return answer


def _objection(answer: Memory) -> str:
    """Return what a script should be told of an answer, which is nothing if it surely fits."""
    from roofcast.reports.text.memory import verdict_text

    verdict = [] if answer.verdict == "fits" else [f"{answer.model}: {verdict_text(answer)}"]
    left = answer.config.unmodelled if answer.config and answer.train else []
    unmodelled = [f"These settings are not modelled: {', '.join(left)}."] * bool(left)
    padding = [text for text in answer.warnings if text.startswith(UNKNOWN_PADDING)]
    return "\n".join(verdict + _assumed_length(answer) + padding + unmodelled)


def _assumed_length(answer: Memory) -> list[str]:
    return [text for text in answer.warnings if text.startswith(ASSUMED_LENGTH)]


class FitCallback:
    """`require_fit` as a callback of Transformers' Trainer, which checks before the first step.

    It reads the trainer's model, arguments and longest example, and the options of `memory`
    override them. On a GPU, it prints the measured peak beside the predicted one after two steps.
    They are then in `answer` and `measured`.
    """

    def __init__(self, *, strict: bool = False, **options: Unpack[MemoryOptions]) -> None:
        check_keys(options, _OPTIONS.keys() - _INFERENCE_ONLY)
        self._given, _ = _by_field({k: v for k, v in options.items() if v is not None})
        for key, value in parse_options(self._given).items():
            _OPTIONS[key].check(key, value)
        if "gpu" in self._given:
            load_device(self._given["gpu"])
        self._strict = strict
        self._steps = 0
        self.answer: Memory | None = None
        self.measured: MeasuredPeak | None = None

    def __getattr__(self, name: str) -> Callable[..., None]:
        """Ignore the Trainer's other events, as its base class for callbacks would."""
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *_, **__: None

    def on_train_begin(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        """Raise DoesNotFitError if the job does not fit. What is in doubt only warns."""
        from roofcast.planners.memory.script.job import script_memory
        from roofcast.planners.memory.script.objects import Script

        self._steps, self.answer, self.measured = 0, None, None
        loader, optimizer = trainer.get("train_dataloader"), trainer.get("optimizer")
        script = Script(trainer["model"], args, loader=loader, optimizer=optimizer)
        try:
            self.answer = answer = script_memory(script, self._given)
        except InputError as error:
            if self._strict:
                raise
            warnings.warn(f"The job's memory was not checked. {error}", stacklevel=2)
            return
        is_elsewhere = args.use_cpu and "gpu" not in self._given
        if answer.verdict is None or is_elsewhere or not (text := _objection(answer)):
            return
        # Sequences may be shorter than was assumed, and the Trainer may lower its own batch.
        may_shrink = (_assumed_length(answer) and answer.max_context) or args.auto_find_batch_size
        if answer.verdict != "fits" and (self._strict or not (answer.fits or may_shrink)):
            raise DoesNotFitError(text)
        warnings.warn(text, stacklevel=2)

    def on_step_end(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        """Report the peak after the second step, the first to start with the optimizer's state."""
        from roofcast.profilers.live.loaded import measured_peak
        from roofcast.reports.text.memory import measured_text

        self._steps += 1
        if self._steps == 2 and self.answer and not args.use_cpu:
            self.measured = measured_peak()
            if self.measured and state.is_world_process_zero:
                print(measured_text(self.answer, *self.measured))
