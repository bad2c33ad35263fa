"""Trains small models for real on the CPU, and stores the peak of their tensors.

Each job of `trl_cases.py` takes two steps in TRL's trainer, or for the plain loss of SFT in that
of Transformers. The peak is the most bytes that PyTorch's allocator had handed out at once, from
the load to the last update, so it includes what kernels take while they run.

A job with `use_cpu` runs untouched. In the others, `_as_on_cuda` stands in for the few kernels
that keep other tensors on a GPU.
"""

import contextlib
import gc
import itertools
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import datasets
import peft
import tokenizers
import torch
import transformers
import trl
from trl.kernels import chunked_logprob

from oracles.answers import write_answers
from oracles.trainers.trl_cases import CASES, Options

os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # the profiler sees only this thread's allocations
_STEPS = 2  # the second holds the optimizer's state from its start
_OPTIMIZERS = {True: "adamw_torch_fused", False: "adamw_torch"}


def _load(folder: str, options: Options) -> Any:
    """Load the saved model, quantised under QLoRA."""
    stored = options.get("weight_dtype")
    dtype = torch.float32 if "fp32" in (stored, options.get("dtype")) else torch.bfloat16
    quantisation = transformers.BitsAndBytesConfig(
        load_in_4bit=stored is None,
        load_in_8bit=stored == "int8_weights",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=dtype,
        attn_implementation="eager" if options.get("attention") == "eager" else "sdpa",
        **({"quantization_config": quantisation} if options["train"] == "qlora" else {}),
    )
    model.config.use_cache = False
    if options.get("unquantised_dtype") == "fp32":
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    return model


def _with_adapters(model: Any, options: Options) -> Any:
    if options["train"] == "full":
        return model
    targets = [f"{name}_proj" for name in options.get("lora_targets", "").split("+") if name]
    config = peft.LoraConfig(
        r=options.get("lora_rank", 16),
        target_modules=targets or "all-linear",
        lora_dropout=options.get("lora_dropout", 0),
        use_dora=options["train"] == "dora",
        task_type="CAUSAL_LM",
    )
    is_fp32 = options.get("master_weights") != "none"
    return peft.get_peft_model(model, config, autocast_adapter_dtype=is_fp32)


def word_tokenizer() -> Any:
    """Return a tokenizer of the words a and b."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0, "a": 1, "b": 2}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="end", pad_token="end"
    )


def _trainer(folder: str, options: Options) -> transformers.Trainer:
    """Build the trainer that the options describe, on sequences of the full length.

    In a `padded` job, every other sequence is a token shorter.
    """
    batch, context = options["batch"], options["context"]
    examples = options.get("global_batch", batch)
    is_mixed = options.get("dtype", "bf16") == "bf16" and options.get("autocast", True)
    arguments = {
        "output_dir": folder,
        "use_cpu": True,
        "bf16": is_mixed,
        "optim": options.get("optimizer") or _OPTIMIZERS[options.get("fused_optimizer", True)],
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": examples // batch,
        "gradient_checkpointing": options.get("recompute") == "full",
        "max_steps": _STEPS,
        "save_strategy": "no",
        "disable_tqdm": True,
        "train_sampling_strategy": "sequential",
    }
    tokenizer = word_tokenizer()
    model = _with_adapters(_load(folder, options), options)
    rows, is_padded = _STEPS * examples, options.get("padded", False)
    if options.get("objective") == "dpo":
        rejected = "b " * (context - 2 - is_padded)
        pair = {"prompt": "a ", "chosen": "a " * (context - 2), "rejected": rejected}
        return trl.DPOTrainer(
            model,
            args=trl.DPOConfig(**arguments, max_length=context),
            train_dataset=datasets.Dataset.from_list([pair] * rows),
            processing_class=tokenizer,
        )
    if completion := options.get("completion_tokens"):
        return trl.GRPOTrainer(
            model,
            reward_funcs=lambda completions, **_: list(map(float, range(len(completions)))),
            args=trl.GRPOConfig(
                **arguments,
                num_generations=batch,
                max_completion_length=completion,
                generation_kwargs={"min_new_tokens": completion},
                beta=0.1 * (options["reference"] == "copy"),
            ),
            train_dataset=datasets.Dataset.from_dict(
                {"prompt": ["a " * (context - completion)] * rows}
            ),
            processing_class=tokenizer,
        )
    tokens = torch.randint(3, model.config.vocab_size, (rows, context)).tolist()
    tokens = [ids[: context - is_padded * (row % 2)] for row, ids in enumerate(tokens)]
    data = datasets.Dataset.from_dict({"input_ids": tokens, "labels": tokens})
    if options["loss"] == "plain":
        collator = transformers.DataCollatorForSeq2Seq(tokenizer) if is_padded else None
        plain = transformers.TrainingArguments(**arguments)
        return transformers.Trainer(model, plain, collator, data)
    settings = trl.SFTConfig(**arguments, max_length=context)
    return trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer)


class _Dropout(torch.autograd.Function):
    """Allocates what CUDA's fused dropout does: its output, and a byte of mask for each value."""

    @staticmethod
    def forward(context: Any, values: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(torch.ones_like(values, dtype=torch.bool))
        return values.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        (mask,) = context.saved_tensors
        return gradient.clone().masked_fill_(mask, 0)


@contextlib.contextmanager
def _as_on_cuda() -> Iterator[None]:
    """Stand in for CUDA's kernels where they keep less, or more, than the CPU's.

    Triton's kernels work on a tile of logits in place, and cuBLAS adds a 16-bit product to an fp32
    sum with no copies, so their stand-ins do nothing. An unfused AdamW updates all parameters
    at once.
    """

    def dropout(values: torch.Tensor, p: float, training: bool, *_: object) -> torch.Tensor:
        return _Dropout.apply(values) if training and p else values

    def nothing(*_: object, **__: object) -> None:
        return None

    is_enabled = torch.is_autocast_enabled  # PEFT asks it about CUDA
    kernels = dict.fromkeys(("_forward_tile", "_backward_tile", "_addmm_fp32"), nothing)
    with (
        mock.patch.multiple(chunked_logprob, **kernels),
        mock.patch("torch.is_autocast_enabled", lambda device="cpu": is_enabled(device)),
        mock.patch("torch.nn.functional.dropout", dropout),
        mock.patch("torch.optim.adam._default_to_fused_or_foreach", lambda *_, **__: (False, True)),
    ):
        yield


def profiled(config: Options, options: Options) -> Any:
    """Load a model with random weights and train it, and return the profiler's events."""
    kernels = contextlib.nullcontext if options.get("use_cpu") else _as_on_cuda
    profile = partial(torch.profiler.profile, profile_memory=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        shape = transformers.AutoConfig.for_model(**config)
        # No job holds this type, so its weights are copies and never views of the mapped file.
        transformers.AutoModelForCausalLM.from_config(shape).half().save_pretrained(folder)
        gc.collect()  # or an earlier job's tensors would be freed within this one's profile
        with kernels(), profile() as profiler:
            trainer = _trainer(folder, options)
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()
    return profiler.profiler.kineto_results.events()


def peak_bytes(events: Any) -> int:
    """Return the highest running sum of allocations and frees."""
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(itertools.accumulate(size_bytes for _, size_bytes in changes))


def quieten() -> None:
    """Turn off the libraries' warnings and progress bars."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()


if __name__ == "__main__":
    quieten()
    write_answers(
        "trl",
        ({"case": name, "peak_bytes": peak_bytes(profiled(*case))} for name, case in CASES.items()),
    )
