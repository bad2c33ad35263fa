"""Runs the settings and code that are printed for TRL, and takes a step with its trainer.

The code runs as printed, but loads a tiny model of the same family with random weights. One CPU
has neither vLLM nor FSDP, so those are turned off once TRL has accepted the arguments. DeepSpeed
runs on one rank.
"""

import contextlib
import io
import json
import os
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import accelerate
import datasets
import transformers
import trl

from oracles.trainers.cases import Case, Options
from oracles.trainers.checks import DTYPE_NAMES, check
from oracles.trainers.deepspeed_oracle import for_one_cpu, random_model, start_one_rank
from oracles.trainers.trl_oracle import quieten, word_tokenizer

_TINY = {
    **dict.fromkeys(
        ("hidden_size", "intermediate_size", "moe_intermediate_size", "vocab_size"), 64
    ),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_hidden_layers"), 2),
    **dict.fromkeys(("num_experts", "num_experts_per_tok"), 2),
}
_EXAMPLES = {
    "sft": {"text": "a b a b"},
    "dpo": {"prompt": "a ", "chosen": "a a", "rejected": "b b b"},
    "grpo": {"prompt": "a b "},
}


def _run_code(case: Case) -> Options:
    """Save the printed file and a tiny model, run the printed code, and return its variables."""
    if case.printed.settings_for == "DeepSpeed":
        Path("ds_config.json").write_text(for_one_cpu(json.loads(case.printed.settings)))
    else:
        Path("training_args.json").write_text(case.printed.settings)
    random_model(case, _TINY).save_pretrained("tiny")
    variables: Options = {}
    exec(case.printed.settings_code.replace(case.trainer.model.source, "tiny"), variables)
    return variables


def _trained(case: Case, args: Any, model: Any) -> Any:
    """Return TRL's trainer after one step."""
    job = case.trainer.job
    args.use_vllm, args.fsdp, args.fsdp_plugin_args = False, None, None
    args.max_steps, args.save_strategy, args.disable_tqdm = 1, "no", True
    if model.config._attn_implementation == "flex_attention":  # It has no backward pass on a CPU.
        model.set_attn_implementation("eager")
    rewards = {"reward_funcs": lambda completions, **_: list(map(float, range(len(completions))))}
    trainer = getattr(trl, f"{job.objective.upper()}Trainer")(
        model,
        args=args,
        train_dataset=datasets.Dataset.from_list([_EXAMPLES[job.objective]] * job.global_batch),
        processing_class=word_tokenizer(),
        **(rewards if job.objective == "grpo" else {}),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    assert trainer.train().global_step == 1
    return trainer


def _resolve(case: Case) -> Options:
    variables = _run_code(case)
    args, model = variables["args"], variables["model"]
    adapters = getattr(model, "peft_config", {}).get("default")
    is_4_bit = getattr(model, "is_loaded_in_4bit", False)
    resolved = {
        "micro_batch": args.per_device_train_batch_size,
        "passes": args.gradient_accumulation_steps,
        "recompute": "full" if args.activation_checkpointing else "none",
        "weights": "nf4" if is_4_bit else DTYPE_NAMES[str(model.dtype)],
        "attention": "eager" if model.config._attn_implementation == "eager" else "fused",
        "method": "full" if not adapters else "dora" if adapters.use_dora else "lora",
    }
    if case.trainer.rollout:
        resolved["rollout"] = args.vllm_mode if args.use_vllm else "generate"
    else:
        resolved["seq_len"] = args.max_length
    trainer = _trained(case, args, model)
    resolved["has_reference_copy"] = getattr(trainer, "ref_model", None) is not None
    if adapters and not args.deepspeed:  # DeepSpeed casts them, and has a master copy.
        layer = next(each for each in model.modules() if getattr(each, "lora_A", None))
        dropout = getattr(layer.lora_dropout["default"], "p", 0)
        dtype = DTYPE_NAMES[str(layer.lora_A["default"].weight.dtype)]
        resolved["adapters"] = [adapters.r, dropout, dtype]
    return resolved


def resolve(case: Case) -> Options:
    """Return what TRL makes of a case, in a folder that holds its printed file."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()),
        mock.patch.dict(os.environ),  # The arguments tell accelerate of DeepSpeed through it.
    ):
        try:
            return _resolve(case)
        finally:
            transformers.integrations.deepspeed.unset_hf_deepspeed_config()
            accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


if __name__ == "__main__":
    start_one_rank()
    quieten()
    vars(transformers.training_args)["is_torch_bf16_gpu_available"] = lambda: True
    check(("trl_settings",), resolve)
