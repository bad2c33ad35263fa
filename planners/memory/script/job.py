"""The pre-flight check of a script's own objects: a Transformers model, and how it is trained."""

import copy
import os
from dataclasses import replace
from typing import Any, NamedTuple

from ....estimators.memory.overhead import MemoryOverhead
from ....models.base.dtypes import DTYPE_ALIASES
from ....models.base.errors import InputError, error_context
from ....models.base.settings import declared_options
from ....models.checkpoints.catalogue import described_model, load_model
from ....models.llm.architecture import Architecture
from ....models.records.calibration import Calibration, load_calibration
from ....models.scenarios.options import parse_options
from ....models.scenarios.training import TRAINING_ALIASES
from ....models.training.job import Training
from ....models.training.rollout import Rollout
from ....profilers.live.loaded import (
    LoadedModel,
    is_a,
    is_transformers,
    longest_example,
    own_gpu,
    read_model,
)
from ....profilers.live.nvml import LocalGpu
from ...trainers.reading.applying import job_options
from ...trainers.reading.hugging_face import read_objects
from ...trainers.reading.results import JobRead
from ..model import Options
from ..preflight import Memory, find_target, preflight
from ..ranks import by_ranks
from . import ASSUMED_LENGTH
from .advice import in_script_terms

_OBJECTIVES = {"DPOConfig": "dpo", "GRPOConfig": "grpo", "SFTConfig": "sft"}
_TRAINED_THROUGH = ("bitsandbytes", "gptq", "awq")  # formats that stay quantised in training
_TAKEN = {*declared_options(Training, Rollout), *TRAINING_ALIASES}
# How far a model's parameters may differ from its config's before a warning, and before a refusal.
_NOTED_SHARE, _REFUSED_SHARE = 0.02, 0.1


class Script(NamedTuple):
    """What a script has. Only a running Trainer has the last two."""

    model: Any  # a name, a config or a module
    args: Any = None
    peft_config: Any = None
    inputs: Any = None
    loader: Any = None
    optimizer: Any = None

    @property
    def has_trainer(self) -> bool:
        """Whether any object says how the model is trained."""
        return self.args is not None or self.peft_config is not None


def gather_script(model: Any, second: Any, peft_config: Any, args: Any) -> Script:
    """The objects that `memory` is given. Its second argument is inputs, or one of the last two."""
    if is_a(second, "TrainingArguments") and args is None:
        second, args = None, second
    elif is_a(second, "PeftConfig") and not is_a(peft_config, "PeftConfig"):
        second, peft_config, args = None, second, args or peft_config
    if args is not None and not is_a(args, "TrainingArguments"):
        raise InputError(
            f"args is a {type(args).__name__}. Give TrainingArguments, or a config of TRL's."
        )
    if peft_config is not None and not is_a(peft_config, "PeftConfig"):
        raise InputError(
            f"peft_config is a {type(peft_config).__name__}. Give PEFT's, such as a LoraConfig."
        )
    if not is_a(model, "Module"):
        if not (isinstance(model, str | os.PathLike) or is_transformers(model)):
            raise InputError(
                "model is neither a name, a path, a torch.nn.Module nor a Transformers config. "
                "Give one of them."
            )
        if second is not None:
            raise InputError(
                "example_inputs goes with a torch module. Give batch and context instead."
            )
    elif second is None and not is_transformers(model):
        raise InputError("A module needs example_inputs: a tensor, a tuple or a dict of them.")
    return Script(model, args, peft_config, second)


def script_memory(script: Script, given: Options) -> Memory:
    """Size the job of these objects. The options of `memory` that are `given` override them."""
    if script.inputs is not None and not script.has_trainer:
        return _traced(script, given)
    calibration = load_calibration(given.get("calibration"))
    loaded = read_model(script.model) if is_transformers(script.model) else None
    try:
        model = _architecture(script.model, loaded)
    except InputError as error:
        if not is_a(script.model, "Module"):
            raise
        if script.inputs is None:
            raise InputError(
                f"{error} To trace the module instead, call "
                "memory(model, example_inputs, args=args) with its largest micro-batch."
            ) from None
        return _traced_instead(script, given, str(error))
    if not (script.has_trainer or "train" in given):
        engine = {"engine": "transformers"} if model.is_decoder else {}
        options = parse_options(engine | dict(given))
        return preflight(model, options, calibration, _own_gpu(script, options, calibration))

    job = _read(script, loaded, given)
    if "context" not in given:
        _set_length(job, script)
    options, read = job_options(job, "memory", given, _TAKEN)
    if given.get("train") in ("lora", "dora") and "weight_dtype" in job.options:
        options.setdefault("weight_dtype", job.options["weight_dtype"])  # it is loaded already
    options = by_ranks(parse_options(options))
    answer = preflight(model, options, calibration, _own_gpu(script, options, calibration))
    warnings = list(answer.warnings)
    # GRPO's prompts are still text, so only the arguments could limit them.
    has_limit = "context" in given or getattr(script.args, "max_prompt_length", None)
    is_guessed = "context" not in options or (options.get("objective") == "grpo" and not has_limit)
    if is_guessed and model.embedding.vocabulary:
        warnings.append(f"{ASSUMED_LENGTH}, so it is taken as {answer.context:,}. Pass seq_len=.")
    changes = [in_script_terms(each, model, options, script.args) for each in answer.changes]
    return replace(answer, warnings=warnings, changes=changes, config=read)


def _architecture(given: Any, loaded: LoadedModel | None) -> Architecture:
    """The model that a name or a config describes. A module must have about its parameters."""
    if isinstance(given, str | os.PathLike):
        return load_model(given)
    if loaded is None:
        raise InputError(f"{type(given).__name__} is not a Transformers model.")
    with error_context(loaded.name):
        model = described_model(loaded.config, loaded.name, loaded.name)
    share = abs(loaded.parameters / model.parameters - 1) if loaded.parameters else 0
    if share <= _NOTED_SHARE:
        return model
    text = (
        f"{loaded.name} has {loaded.parameters:,} parameters, but its config describes "
        f"{model.parameters:,}."
    )
    if share > _REFUSED_SHARE:
        raise InputError(text)
    return replace(model, caveats=(*model.caveats, f"{text} Those are what is counted."))


def _read(script: Script, loaded: LoadedModel | None, given: Options) -> JobRead:
    """The job as its arguments have it, and as the model shows it where the two differ."""
    args = script.args
    arguments: dict[str, Any]
    arguments = _as_dict(args) if args else {"per_device_train_batch_size": 1}
    if loaded:  # TRL uses these only to load a model that it is given by name
        arguments.pop("model_init_kwargs", None)
    loaded = loaded or LoadedModel("", arguments.get("model_init_kwargs") or {}, None, None)
    scheme = loaded.config.pop("quantization_config", None) or {}
    if given.get("gpu"):  # A rehearsal on the CPU asks about the named GPU.
        arguments["use_cpu"] = False
    job = read_objects(
        arguments,
        objective=_objective(args),
        peft=script.peft_config.to_dict() if script.peft_config else loaded.peft,
        quantization=scheme if scheme.get("quant_method") == "bitsandbytes" else None,
        dtype=loaded.dtype,
        attn_implementation=loaded.attention,
    )
    options = job.options
    ranks = args.world_size if args else 1
    if ranks > 1 or {"gpus", "tp", "pp", "cp"}.isdisjoint({*options, *given}):
        options["gpus"] = ranks
    if loaded.recomputes:
        options["recompute"] = "full"
    if loaded.adapter_dtype and not script.peft_config:
        options["master_weights"] = "fp32" if loaded.adapter_dtype == "float32" else "none"
    is_full = given.get("train", options["method"]) == "full"
    if scheme.get("quant_method") in _TRAINED_THROUGH:
        if is_full:
            raise InputError("A quantised model is trained through adapters. Pass its peft_config.")
        if scheme["quant_method"] != "bitsandbytes" and options.pop("weight_dtype", None):
            options["unquantised_dtype"] = DTYPE_ALIASES.get(str(loaded.dtype))
    if is_full and loaded.trained_share < 1:
        if not loaded.trained_share:
            raise InputError(f"{loaded.name} has no parameter to train. Pass its peft_config.")
        options["trained_share"] = max(loaded.trained_share, 1e-6)
    return job


def _as_dict(args: Any) -> dict[str, Any]:
    """The arguments' values. `to_dict` rewrites the dicts among them, so it gets copies."""
    own = copy.copy(args)
    vars(own).update({k: copy.deepcopy(v) for k, v in vars(args).items() if isinstance(v, dict)})
    return dict(own.to_dict())


def _objective(args: Any) -> str:
    """The objective of these arguments. TRL's other trainers keep more than any that is counted."""
    for kind in type(args).__mro__:
        if kind.__name__ in _OBJECTIVES:
            return _OBJECTIVES[kind.__name__]
        if kind.__module__.startswith("trl."):
            raise InputError(
                f"The trainer of {kind.__name__} is not modelled. TRL's SFTConfig, DPOConfig and "
                "GRPOConfig are."
            )
    return "sft"


def _set_length(job: JobRead, script: Script) -> None:
    """Size for the longest example of the data or the inputs, within the arguments' own limit."""
    examples = _Examples([script.inputs]) if script.loader is None else script.loader
    if not (longest := longest_example(examples)):
        return
    limit = getattr(script.args, "max_length", None) or longest.tokens
    job.options["seq_len"] = min(longest.tokens, limit)
    if longest.is_sampled:
        job.notes.append(
            f"The longest example, of {longest.tokens:,} tokens, is that of a sample of the data "
            "set. Pass seq_len= if another is longer."
        )


class _Examples(NamedTuple):
    dataset: list[Any]


def _own_gpu(script: Script, options: Options, calibration: Calibration) -> LocalGpu | None:
    """This process's GPU, if it uses one and the job names none."""
    if options.get("gpu"):
        return None
    # A reference model, a generator and a sharded optimizer lie outside the model's own tensors.
    has_copies = options.get("objective", "sft") != "sft" or options.get("dp", 1) > 1
    is_all_counted = has_copies or bool(getattr(script.args, "deepspeed", None))
    context_bytes = MemoryOverhead(calibration).context_bytes
    return own_gpu(script.model, script.optimizer, context_bytes, is_all_counted)


def _traced(script: Script, given: Options) -> Memory:
    """Trace a module on its inputs, with only the options that are given."""
    from ..traced import module_memory

    calibration = load_calibration(given.get("calibration"))
    gpu = os.fspath(given["gpu"]) if "gpu" in given else None
    own = _own_gpu(script._replace(optimizer=given.get("optimizer")), given, calibration)
    return module_memory(script.model, script.inputs, given, find_target(gpu, own=own), calibration)


def _traced_instead(script: Script, given: Options, cause: str) -> Memory:
    """Trace a module that no config describes, with what a trace can take from its arguments."""
    if script.peft_config:
        raise InputError(f"{cause} To trace it, apply peft_config with get_peft_model first.")
    read = _read(script, None, given).options
    options = {
        "optimizer": read.get("optimizer", "adamw"),
        "dtype": read.get("dtype", "fp32"),
    }
    if "global_batch" not in given:
        options["accumulation_steps"] = read.get("micro_batches", 1)
    answer = _traced(script, options | dict(given))
    caveat = (
        f"{cause} So it is traced as it is, on the inputs, with only the precision, the optimizer "
        "and the gradient accumulation of its arguments."
    )
    return replace(answer, warnings=[caveat, *answer.warnings])
