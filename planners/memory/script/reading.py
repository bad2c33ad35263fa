"""Reads a script's objects and its data into the options of a job."""

import copy
from typing import Any, NamedTuple

from ....models.base.dtypes import DTYPE_ALIASES
from ....models.base.errors import InputError
from ....models.llm.architecture import Architecture
from ....models.training.spellings import peft_targets, projections_of
from ....profilers.live.loaded import (
    LoadedModel,
    longest_example,
)
from ...trainers.reading.hugging_face import read_objects
from ...trainers.reading.results import JobRead
from ..model import Options
from .objects import Script

_OBJECTIVES = {"DPOConfig": "dpo", "GRPOConfig": "grpo", "SFTConfig": "sft"}
_TRAINED_THROUGH = ("bitsandbytes", "gptq", "awq")  # formats that stay quantised in training


def read_job(
    script: Script, loaded: LoadedModel | None, given: Options, model: Architecture | None = None
) -> JobRead:
    """The job as its arguments have it, and as the model shows it where the two differ."""
    args = script.args
    arguments: dict[str, Any]
    arguments = _as_dict(args) if args else {"per_device_train_batch_size": 1}
    if loaded:  # TRL uses these only to load a model that it is given by name
        arguments.pop("model_init_kwargs", None)
    loaded = loaded or LoadedModel("", arguments.get("model_init_kwargs") or {}, None, None)
    scheme = loaded.config.pop("quantization_config", None) or {}
    arguments["use_cpu"] = uses_cpu(script, given)
    peft = script.peft_config.to_dict() if script.peft_config else loaded.peft
    attention = loaded.attention or loaded.config.get("attn_implementation")
    job = read_objects(
        arguments,
        objective=_objective(args),
        peft=_adapters(peft, model.model_type if model else "") if peft else None,
        quantization=scheme if scheme.get("quant_method") == "bitsandbytes" else None,
        dtype=loaded.dtype,
        attn_implementation=attention or ("eager" if model and model.defaults_to_eager else None),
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


def _adapters(peft: dict[str, Any], model_type: str) -> dict[str, Any]:
    """A PEFT config whose `target_modules` name all that it adapts.

    As PEFT wraps a model, it moves the experts to `target_parameters`, and doubles the rank of
    their fused gate and up. The count does both by itself.
    """
    modules = peft.get("target_modules")
    parameters = [name for name in peft.get("target_parameters") or () if projections_of(name)]
    if not parameters:
        return peft | {"target_modules": peft_targets(model_type, modules)}
    named = [modules] if isinstance(modules, str) else list(modules or ())
    ranks = {
        name: rank
        for name, rank in (peft.get("rank_pattern") or {}).items()
        if not (name.endswith("gate_up_proj") and rank == 2 * peft["r"])
    }
    return peft | {
        "target_modules": named + parameters,
        "target_parameters": None,
        "rank_pattern": ranks,
    }


def uses_cpu(script: Script, given: Options) -> bool:
    """Whether the CPU's kernels are counted. A rehearsal that names a GPU asks about that GPU."""
    return bool(script.args) and not given.get("gpu") and script.args.device.type == "cpu"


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


def read_data(job: JobRead, script: Script, loaded: LoadedModel | None, given: Options) -> None:
    """Size for the longest example of the data or the inputs, within the arguments' own limit,
    and for the mask of a batch in which others are shorter."""
    # Only PyTorch's own kernel takes padding as a dense mask.
    if loaded and loaded.attention not in (None, "sdpa"):
        job.options["padded"] = False
    if getattr(script.args, "max_length", 0) is None and "max_length" in job.unmodelled:
        # With no limit, the length is that of the data, or else it is not known.
        job.unmodelled.remove("max_length")
        job.notes[:] = [note for note in job.notes if not note.startswith("max_length")]
        job.options.pop("seq_len", None)
    examples = _Examples([script.inputs]) if script.loader is None else script.loader
    if "context" in given or not (longest := longest_example(examples)):
        return
    tokens = min(longest.tokens, getattr(script.args, "max_length", None) or longest.tokens)
    job.options.setdefault("padded", longest.shortest_tokens < tokens)
    job.options["seq_len"] = tokens
    if longest.is_sampled:
        job.notes.append(
            f"The longest example, of {longest.tokens:,} tokens, is that of a sample of the data "
            "set. Pass seq_len= if another is longer."
        )


class _Examples(NamedTuple):
    dataset: list[Any]
