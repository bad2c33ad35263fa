"""Training jobs for the trainers' oracles, with the settings that roofcast prints for each.

Most are drawn from a grid and kept if roofcast's own rules let them start, so the oracles check
that those rules are complete. The rest are what the real search prints.
"""

import hashlib
import json
import random
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import roofcast
from roofcast.models.base.errors import InputError
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.hardware.devices import load_device
from roofcast.models.scenarios.training import parse_training_options
from roofcast.models.training.defaults import training_job
from roofcast.models.training.rollout import rollout_of
from roofcast.models.training.stages import balanced_layers, check_divides, chunk_layers
from roofcast.planners.trainers.launch import trainer_for
from roofcast.planners.trainers.trainer import FrameworkSettings, Trainer

Options = dict[str, Any]
Grid = Mapping[str, Sequence[Any]]

_GPUS = ["a100", "h100", "h100", "h200", "l40s", "b200", "b200", "mi300x"]
_DENSE = ["llama-3.1-8b", "llama-3.1-70b", "llama-3.2-1b", "qwen3-8b", "qwen3-0.6b"]
_EXPERTS = ["qwen3-30b-a3b", "gpt-oss-20b", "deepseek-v2-lite"]
# A value that is listed twice is drawn twice as often, and None leaves the option out.
_EVERYWHERE: Grid = {
    "gpu": _GPUS,
    "seq_len": [2048, 4096, 8192, 4100, 3001],
    "micro_batch": [1, 1, 2],
    "passes": [1, 2, 4, 8, 8],
    "dp": [1, 2, 4, 8],
    "recompute": ["none", "none", "selective", "full"],
    "master_weights": [None] * 5 + ["none", "fp32", "bf16"],
    "optimizer_state": [None] * 6 + ["bf16", "fp32"],
    "grad_dtype": [None] * 5 + ["fp32"],
    "shard_group": [None] * 4 + [2, 4],
}
_SPLIT: Grid = {
    "tp": [1, 1, 2, 4, 8],
    "pp": [1, 1, 2, 4],
    "cp": [1, 1, 2, 4],
    "ep": [1, 2, 4, 8],
    "virtual_stages": [1, 1, 2, 4],
    "cp_exchange": [None, None, "all_to_all"],
    "sequence_parallel": [None] * 4 + [False],
    "tp_overlap": [None, True],
    "dtype": [None] * 4 + ["fp8", "fp8", "nvfp4", "fp16"],
    "fp8_recipe": [None, "rowwise", "mxfp8"],
}
_HUGGING_FACE: Grid = {
    "model": [*_DENSE, *_EXPERTS],
    "zero": [0, 1, 2, 3, 3],
    "method": [None] * 4 + ["lora", "lora", "qlora", "dora"],
    "lora_targets": [None, "q+v", "q+k+v+o"],
    "dtype": [None] * 6 + ["fp16", "fp32"],
    "weight_dtype": [None] * 9 + ["fp32"],
    "optimizer": [None] * 6 + ["adamw8bit", "lion", "sgd", "paged_adamw", "adafactor"],
    "offload": [None] * 4
    + ["optimizer", "optimizer", "weights", "optimizer+weights", "activations"]
    + ["optimizer:nvme+weights:nvme"],
    "gpu_update_share": [None] * 5 + [0.3],
    "loss": [None, None, "fused", "fused_linear"],
    "fused_ops": [None, True],
    "attention": [None] * 5 + ["eager"],
}
GRIDS: dict[str, Grid] = {
    "megatron": {
        **_EVERYWHERE,
        **_SPLIT,
        "model": [*_DENSE, *_EXPERTS, "mixtral-8x7b", "qwen2.5-7b", "gemma-2-9b", "deepseek-v3"],
        "zero": [0, 1, 1, 1, 2, 3],
        "recompute": ["none", "none", "selective", "full", "sqrt"],
        "offload": [None] * 3 + ["optimizer", "activations"],
        "gpu_update_share": [None] * 5 + [0.3],
        "optimizer": [None] * 8 + ["sgd", "sgd_momentum"],
        "loss": [None, "fused"],
        "dropout": [None] * 5 + [True],
        "attention": [None] * 7 + ["eager"],
    },
    "torchtitan": {
        **_EVERYWHERE,
        **_SPLIT,
        "model": [*_DENSE, *_EXPERTS, "qwen3.5-27b", "qwen3.5-35b-a3b"],
        "zero": [0, 2, 3, 3, 3],
        "schedule": [None] * 4 + ["gpipe"],
        "offload": [None] * 5 + ["optimizer"],
        "method": [None] * 5 + ["lora"],
        "lora_targets": [None, "q+k+v+o"],
        "loss": [None, "chunked"],
        "compile": [None, None, False],
    },
    "deepspeed": {**_EVERYWHERE, **_HUGGING_FACE},
    "transformers": {**_EVERYWHERE, **_HUGGING_FACE},
    "trl_settings": {
        **_EVERYWHERE,
        "framework": ["trl"],
        "model": ["llama-3.2-1b", "qwen3-0.6b", "gemma-2-9b", "qwen3-30b-a3b"],
        "objective": ["sft", "dpo", "grpo"],
        "loss": ["tiled"],
        "micro_batch": [2, 4],  # The oracle's one rank must hold a whole group of completions.
        "zero": [0, 0, 0, 1, 2, 3],
        "method": [None, None, "lora", "qlora", "qlora", "dora"],
        "lora_targets": [None, "q+v"],
        "lora_dropout": [None, 0.1],
        "trained_modules": [None, None, None, "head"],
        "optimizer": [None] * 4 + ["adamw8bit", "adafactor"],
        "attention": [None] * 4 + ["eager"],
        "reference": [None, None, "none"],
        "completion_tokens": [4],
        "num_generations": [2],
        "rollout": ["generate", "colocate", "server"],
    },
}
_DRAWN = {
    "megatron": 120,
    "torchtitan": 70,
    "deepspeed": 50,
    "transformers": 50,
    "trl_settings": 50,
}
_GENERATION = ("completion_tokens", "num_generations", "rollout")
_SEARCHED = [
    ("llama-3.1-8b", "h100", 8, 8192, 64),
    ("llama-3.1-8b", "rtx-4090", 1, 2048, 16),
    ("llama-3.1-8b", "l40s", 4, 4096, 32),
    ("llama-3.2-3b", "mi300x", 8, 32768, 8),
    ("llama-3.1-70b", "a100", 64, 4096, 128),
    ("qwen3-30b-a3b", "b200", 16, 4096, 128),
    ("gpt-oss-20b", "h200", 16, 8192, 32),
]


class Case(NamedTuple):
    """A job, and what roofcast prints for it."""

    options: Options
    trainer: Trainer
    printed: FrameworkSettings

    @property
    def digest(self) -> str:
        """A fingerprint of the printed text, by which a test sees that it has not changed."""
        text = [self.printed.settings, self.printed.settings_env, self.printed.settings_code]
        return hashlib.sha256(json.dumps(text).encode()).hexdigest()[:12]

    def answer(self, resolved: Options) -> Options:
        """Return what an oracle stores of this case."""
        return {"options": self.options, "printed": self.digest, "resolved": resolved}


def make_case(options: Options) -> Case:
    """Return the case of these options, or raise InputError if roofcast would not start it."""
    model = load_model(options["model"])
    device = load_device(options["gpu"])
    values = parse_training_options(options)
    chunks = values.get("pp", 1) * values.get("virtual_stages", 1)
    if chunks > 1 and "stage_layers" not in values:
        values["stage_layers"] = balanced_layers(model, (1,) * chunks, values.get("pp", 1))
    job = training_job(values, device)
    check_divides(model, job)
    trainer = trainer_for(model, job, device, rollout_of(values, job))
    if not device.computes_in(job.dtype):
        raise InputError(f"{device.id} does not compute in {job.dtype}.")
    if messages := trainer.refusals():
        raise InputError(messages[0])
    return Case(options, trainer, trainer.settings())


def _draw(framework: str, rng: random.Random) -> Options:
    drawn = {key: rng.choice(values) for key, values in GRIDS[framework].items()}
    drawn["global_batch"] = drawn.pop("passes") * drawn["dp"] * drawn["micro_batch"]
    applies = {
        "ep": load_model(drawn["model"]).experts > 0,
        "virtual_stages": drawn.get("pp", 1) > 1,
        **dict.fromkeys(("lora_targets", "lora_dropout", "trained_modules"), drawn.get("method")),
        "reference": drawn.get("objective") != "sft",
        **dict.fromkeys(_GENERATION, drawn.get("objective") == "grpo"),
        "fp8_recipe": drawn.get("dtype") == "fp8",
    }
    kept = {key: own for key, own in drawn.items() if own is not None and applies.get(key, True)}
    return {"framework": framework, **kept}


def _drawn(framework: str) -> Iterator[Case]:
    rng = random.Random(framework)
    count = 0
    while count < _DRAWN[framework]:
        try:
            case = make_case(_draw(framework, rng))
        except InputError:
            continue
        if not case.printed.settings_omit:
            count += 1
            yield case


def _searched(framework: str) -> Iterator[Case]:
    for model, gpu, gpus, seq_len, global_batch in _SEARCHED:
        question = {"gpus": gpus, "seq_len": seq_len, "global_batch": global_batch}
        plan = roofcast.train(model, gpu=gpu, framework=framework, host_memory="1TiB", **question)
        for option in plan.options:
            job = tomllib.loads(option.scenario)["training"]
            case = make_case({"model": model, "gpu": gpu, **job})
            assert case.printed.settings == option.settings, case.options
            yield case


def cases(framework: str) -> list[Case]:
    """Return every case of a framework."""
    is_searched = "objective" not in GRIDS[framework]
    return [*_drawn(framework), *(_searched(framework) if is_searched else ())]


def sized(trainer: Trainer) -> Options:
    """Return what roofcast assumed, under the names that the oracles give to what tools resolve."""
    job = trainer.job
    is_adam = job.optimizer in ("adam", "adamw")
    return {
        "dp": job.dp,
        "tp": job.tp,
        "pp": job.pp,
        "cp": job.cp,
        "ep": job.ep,
        "expert_tp": max(job.tp // job.ep, 1),
        "stage_layers": [len(chunk) for chunk in chunk_layers(trainer.model, job)],
        "seq_len": job.context,
        "micro_batch": job.batch,
        "passes": job.micro_batches,
        "zero": job.zero,
        "shard_group": job.zero_group_size if job.zero else 1,
        "sequence_parallel": job.sequence_parallel,
        "tp_overlap": job.tp_overlap,
        "recompute": "full" if job.recompute == "sqrt" else job.recompute,
        "offload": sorted(
            part for part in job.offloaded if part != "optimizer" or job.updates_on_cpu
        ),
        "gpu_update_share": job.gpu_update_share,
        "dtype": job.dtype,
        "weights": trainer.precision.weight_dtype,
        "gradients": trainer.dtypes.gradient,
        "master": trainer.dtypes.master,
        "moments": trainer.dtypes.moment if is_adam else None,
        "updated": trainer.dtypes.trained
        if trainer.dtypes.master == "none"
        else trainer.dtypes.master,
        "dropout": bool(job.dropout),
        "attention": job.attention,
        "loss": job.loss,
        "fused_ops": job.has_fused_ops,
        "method": "lora" if job.train == "qlora" else job.train,
        "adapters": job.is_full or [job.lora_rank, job.lora_dropout, trainer.dtypes.trained],
        "has_reference_copy": job.reference_model == "copy",
        "rollout": trainer.rollout and trainer.rollout.place,
    }


def differences(trainer: Trainer, resolved: Options) -> Options:
    """Return the facts that a tool resolved to something other than what was sized."""
    assumed = sized(trainer)
    return {key: (own, assumed[key]) for key, own in resolved.items() if own != assumed[key]}
