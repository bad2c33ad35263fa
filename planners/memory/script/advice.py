"""Says a change of options in the names that a Transformers script has for them."""

from dataclasses import replace
from typing import Any

from ....models.llm.architecture import Architecture
from ....models.scenarios.options import parse_options
from ....models.training.defaults import training_job
from ...engines.syntax import nested
from ...engines.table import load_table
from ...trainers.huggingface import Transformers
from ..changes import Change
from ..model import Options

# How a script sets what is not among its TrainingArguments, by option, or by option and value.
_ELSEWHERE = {
    "context": "sequences of at most {} tokens",
    "attention": "from_pretrained(attn_implementation='sdpa')",
    "weight_dtype=bf16": "from_pretrained(dtype='bfloat16')",
    "train=lora": "LoraConfig(r=16, target_modules='all-linear')",
    "train=qlora": "LoRA, BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)",
    "dp": "on {} GPUs",
    "gpu": "another GPU: {}",
    "host_memory": "{} of host memory",
    "cxl_memory": "{} of CXL memory",
    "drive": "a drive of {}",
}
# The keys of a DeepSpeed config that the Trainer takes from its own arguments.
_FILLED_IN = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


def in_script_terms(change: Change, model: Architecture, options: Options, args: Any) -> Change:
    """The change with its `text` in the names of `args`. Its `options` stay those of `memory`."""
    phrases = dict(_ELSEWHERE)
    if hasattr(args, "max_length"):
        phrases["context"] = "max_length={}"
    if options["train"] == "dora":
        phrases["train=lora"] = "LoraConfig(use_dora=False)"
    changed = {**options, **parse_options(change.options)}
    own, engine = _settings(model, options)
    new, new_engine = _settings(model, changed)
    if differing := _differing(engine, new_engine):
        new["deepspeed"] = nested(differing)
    words = [f"{name}={value!r}" for name, value in nested(_differing(own, new)).items()]
    for key, value in change.options.items():
        if phrase := phrases.get(key) or phrases.get(f"{key}={value}"):
            words.append(phrase.format(value))
    return replace(change, text=", ".join(words) or change.text)


def _settings(model: Architecture, options: Options) -> tuple[dict[str, Any], dict[str, Any]]:
    """The TrainingArguments that `train` would print for a job, and its DeepSpeed config."""
    trainer = Transformers(model, training_job(options))
    arguments = load_table("transformers").write("settings", trainer)
    arguments["gradient_accumulation_steps"] = trainer.job.micro_batches  # even if it is 1
    engine = load_table("deepspeed").write("settings", trainer) if trainer.uses_deepspeed else {}
    return arguments, engine | {key: "auto" for key in _FILLED_IN if key in engine}


def _differing(old: Options, new: Options) -> dict[str, Any]:
    return {name: value for name, value in new.items() if old.get(name) != value}
