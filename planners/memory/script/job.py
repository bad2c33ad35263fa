"""The pre-flight check of a script's own objects: a Transformers model, and how it is trained."""

import os
from dataclasses import replace
from typing import Any

from ....estimators.memory.overhead import MemoryOverhead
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
    own_gpu,
    read_model,
)
from ....profilers.live.nvml import LocalGpu
from ...trainers.reading.applying import job_options
from ..model import Options
from ..preflight import Memory, find_target, preflight
from ..ranks import by_ranks
from . import ASSUMED_LENGTH
from .advice import in_script_terms
from .objects import Script
from .reading import read_data, read_job, uses_cpu

_TAKEN = {*declared_options(Training, Rollout), *TRAINING_ALIASES}
# How far a model's parameters may differ from its config's before a warning, and before a refusal.
_NOTED_SHARE, _REFUSED_SHARE = 0.02, 0.1
_AS_ON_GPU = (
    "The arguments train on the CPU, but the sizes are those of the GPU's kernels. To count the "
    "tensors of this very run, pass use_cpu=True."
)
_AS_ON_CPU = "The trainer has no GPU, so the sizes are those of the CPU's kernels. Name a gpu=."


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

    job = read_job(script, loaded, given, model)
    read_data(job, script, loaded, given)
    options, read = job_options(job, "memory", given, _TAKEN)
    if given.get("train") in ("lora", "dora") and "weight_dtype" in job.options:
        options.setdefault("weight_dtype", job.options["weight_dtype"])  # it is loaded already
    options = by_ranks(parse_options(options))
    answer = preflight(model, options, calibration, _own_gpu(script, options, calibration))
    warnings = list(answer.warnings)
    if script.args and "use_cpu" not in given and script.args.use_cpu != uses_cpu(script, given):
        warnings.append(_AS_ON_GPU if script.args.use_cpu else _AS_ON_CPU)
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
    read = read_job(script, None, given).options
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
