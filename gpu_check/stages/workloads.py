"""Transformers' models with random weights, in built-in shapes, and their training steps."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers

from roofcast.models.checkpoints.catalogue import load_model, shipped_models

from .machine import Call, Machine, half_dtype
from .run import Cells

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CPU_SHRINKING = 32  # The CPU's sequences are this many times as short.
_CPU_SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 1024,
}
_LORA_RANK = 16
_STATE_SHARE = 0.5  # of the GPU's memory, that a job's weights and their state may take


class Shape(NamedTuple):
    """A model's sizes."""

    name: str
    model: str  # as a table names it: its id on the Hub, or the text of its config
    config: dict[str, Any]


def largest_shape(machine: Machine, names: Sequence[str], most_parameters: float) -> Shape:
    """Return the largest of these built-in models within a limit, or else the first.

    The CPU gets a tiny model of the last one's family.
    """
    if not machine.is_gpu:
        config = {"model_type": shipped_models()[names[-1]]["model_type"], **_CPU_SIZES}
        config["max_position_embeddings"] = 8192
        return Shape(f"tiny-{config['model_type']}", json.dumps(config), config)
    fitting = [name for name in names if load_model(name).parameters <= most_parameters]
    name = fitting[-1] if fitting else names[0]
    config = dict(shipped_models()[name])
    return Shape(name, config.pop("ids")[0], config)


def attention_kernel(machine: Machine) -> str:
    """Before Ampere, which brought bf16, torch has no fused kernel for grouped keys."""
    return "fused" if machine.has_bf16 else "eager"


def build_model(machine: Machine, shape: Shape, dtype: str, attention: str | None = None) -> Any:
    """Make a model on the device. It has no token that would end an answer early."""
    config = transformers.AutoConfig.for_model(**shape.config, eos_token_id=None)
    kernel = {"fused": "sdpa", "eager": "eager"}[attention or attention_kernel(machine)]
    torch.manual_seed(0)
    with machine.device:
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=DTYPES[dtype], attn_implementation=kernel
        ).eval()


def tokens_on(machine: Machine, tokens: int) -> int:
    """Return the length that a sequence has on this device."""
    return tokens if machine.is_gpu else tokens // _CPU_SHRINKING


def random_tokens(model: Any, batch: int, tokens: int) -> torch.Tensor:
    """Return a batch of sequences on the model's device."""
    return torch.randint(model.config.vocab_size, (batch, tokens), device=model.device)


def generate(model: Any, prompts: torch.Tensor, tokens: int, after_forward: Call) -> None:
    """Answer a batch of prompts greedily, with so many tokens each."""

    def note(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        after_forward()
        return scores

    answers = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=tokens,
        do_sample=False,
        logits_processor=transformers.LogitsProcessorList([note]),
    )
    if (made := answers.shape[1] - prompts.shape[1]) != tokens:
        raise ValueError(f"The answers have {made} tokens, and {tokens} were asked for.")


def engine_conditions(machine: Machine, shape: Shape) -> Cells:
    """Return the columns of a serving table that describe the deployment of `generate`."""
    return {
        "model": shape.model,
        "engine": "transformers",
        "engine_version": transformers.__version__,
        "weight_dtype": half_dtype(machine),
        "cuda_graphs": False,
        "attention": attention_kernel(machine),
        "power_limit_w": machine.lowered_power_limit_w(),
    }


class Job(NamedTuple):
    """A way to train, with the built-in models that it may take, from small to large."""

    models: tuple[str, ...]
    method: str = "full"
    weight_dtype: str = "bf16"  # fp32 weights compute in bf16 under autocast
    recompute: str = "none"


class Trainer:
    """Trains as Transformers' Trainer does by default, with fused AdamW and clipped gradients.

    On a GPU without bf16, it does so in fp32.
    """

    def __init__(self, machine: Machine, job: Job) -> None:
        self._machine = machine
        self._job = job
        self._dtype = "bf16" if machine.has_bf16 else "fp32"
        self._weight_dtype = job.weight_dtype if machine.has_bf16 else "fp32"
        self._has_autocast = self._dtype != self._weight_dtype
        copies = 4 if job.method == "full" else 1  # a weight, its gradient and two moments
        parameter_bytes = copies * DTYPES[self._weight_dtype].itemsize
        most_parameters = _STATE_SHARE * machine.free_bytes / parameter_bytes
        self._shape = largest_shape(machine, job.models, most_parameters)

    def name(self, batch: int, tokens: int) -> str:
        """Return the id of a row."""
        recomputed = " recomputed" * (self._job.recompute == "full")
        kind = f"{self._job.method} {self._weight_dtype}{recomputed}"
        return f"{self._shape.name} {kind} {batch}x{tokens}"

    def conditions(self, batch: int, tokens: int) -> Cells:
        """Return the columns of a training or a memory table that describe `step`."""
        is_full = self._job.method == "full"
        return {
            "model": self._shape.model,
            "gpus": 1,
            "framework": "transformers",
            "method": self._job.method,
            "lora_rank": None if is_full else _LORA_RANK,
            "lora_targets": None if is_full else "q+k+v+o+gate+up+down",
            "dtype": self._dtype,
            "weight_dtype": self._weight_dtype,
            "autocast": self._has_autocast,
            # PEFT keeps its adapters in fp32.
            "master_weights": "none" if is_full and self._weight_dtype == "bf16" else "fp32",
            "optimizer": "adamw",
            "fused_optimizer": True,
            "optimizer_state": self._weight_dtype if is_full else "fp32",
            "seq_len": tokens,
            "micro_batch": batch,
            "global_batch": batch,
            "recompute": self._job.recompute,
            "attention": attention_kernel(self._machine),
            "loss": "plain",
            "padded": False,
            "use_cpu": not self._machine.is_gpu,
            "notes": f"transformers {transformers.__version__} in a plain loop; random weights",
        }

    def step(self, batch: int, tokens: int) -> Call:
        """Make the model and its optimizer, and return a call that runs one step."""
        model = build_model(self._machine, self._shape, self._weight_dtype)
        if self._job.recompute == "full":  # The method was renamed in the course of release 5.
            enable = getattr(model, "activation_checkpointing_enable", None)
            (enable or model.gradient_checkpointing_enable)()
        if self._job.method == "lora":
            import peft

            adapters = peft.LoraConfig(r=_LORA_RANK, target_modules="all-linear")
            model = peft.get_peft_model(model, adapters)
        model.train()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)
        ids = random_tokens(model, batch, tokens)

        def run_step() -> None:
            with torch.autocast(ids.device.type, torch.bfloat16, self._has_autocast):
                loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()

        return run_step
