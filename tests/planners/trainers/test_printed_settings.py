"""What `train` prints, saved and given to --config, is the same job.

Only what docs/trainers.md says that a file cannot hold is given again as options.
"""

import json
import random
import tomllib
from itertools import islice

import pytest

import roofcast
from roofcast.models.base.errors import InputError
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.training.rollout import ROLLOUT_OPTIONS

JOBS = 24  # of each kind
# A value that is listed twice is drawn twice as often, and None leaves the option out.
EVERYWHERE = {
    "seq_len": [1024, 2048],
    "micro_batch": [1, 2, 4],
    "steps": [1, 2, 4],
    "gpus": [2, 4, 8],
    "zero": [0, 0, 1, 2, 3],
    "recompute": ["none", "full"],
    "dtype": [None, None, None, "fp16", "fp32"],
    "master_weights": [None, None, None, "none", "fp32", "bf16"],
}
HUGGING_FACE = EVERYWHERE | {
    "model": ["llama-3.2-1b", "qwen3-0.6b", "gemma-2-9b"],
    "method": [None, None, "lora", "qlora", "dora"],
    "lora_rank": [None, 8, 64],
    "lora_targets": [None, "q+v"],
    "lora_dropout": [None, 0.1],
    "weight_dtype": [None] * 5 + ["fp32"],
    "optimizer": [None] * 4 + ["adamw8bit", "lion", "sgd", "paged_adamw_8bit", "adafactor"],
    "offload": ["none"] * 6 + ["optimizer", "optimizer+weights", "activations"],
    "attention": [None] * 4 + ["eager"],
}
SFT = {"loss": [None, None, "fused", "fused_linear"], "fused_ops": [None, True]}
TRL = HUGGING_FACE | {"framework": [None, "trl", "transformers"], "zero": [0, 0, 0, 2, 3]}
GRIDS = {
    "megatron": EVERYWHERE
    | {
        "model": ["llama-3.2-1b", "qwen3-0.6b"],
        "framework": ["megatron"],
        "tp": [1, 2],
        "pp": [1, 1, 2],
        "cp": [1, 1, 2],
        "recompute": ["none", "selective", "full"],
        "offload": ["none", "none", "optimizer"],
        "optimizer": [None, None, "sgd"],
    },
    "deepspeed": HUGGING_FACE | SFT | {"framework": ["deepspeed"]},
    "transformers": HUGGING_FACE | SFT | {"framework": ["transformers"]},
    "sft": TRL | {"framework": ["trl"], "loss": ["tiled"]},
    "dpo": TRL | {"objective": ["dpo"], "reference": [None, None, "none"]},
    "grpo": TRL
    | {
        "objective": ["grpo"],
        "reference": [None, "none"],
        "completion_tokens": [256],
        "num_generations": [2, 4],
        "rollout": ["colocate", "server", "generate"],
    },
}
ADAPTERS = ("method", "lora_rank", "lora_targets", "lora_dropout")
TYPES = ("dtype", "weight_dtype", "unquantised_dtype", "master_weights")
FILES = {"DeepSpeed": "ds_config.json", "Transformers": "training_args.json", "Megatron": "run.sh"}
LAYOUT = ("dp", "tp", "pp", "cp", "micro_batch", "global_batch", "zero", "recompute", "method")


def drawn_jobs(kind):
    """Yield the questions whose printed settings leave nothing out, each with its answer."""
    rng = random.Random(kind)
    while True:
        job = {key: rng.choice(values) for key, values in GRIDS[kind].items()}
        ranks = job["gpus"] // (job.get("tp", 1) * job.get("pp", 1) * job.get("cp", 1))
        job["global_batch"] = job.pop("steps") * job["micro_batch"] * ranks
        if job.get("rollout") == "server":
            job |= {"rollout_gpus": 2, "gpus": job["gpus"] + 2}
        unused = () if job.get("method") else ADAPTERS
        if job.get("method") == "qlora":
            unused = ("weight_dtype", "dtype") if job["dtype"] == "fp32" else ("weight_dtype",)
        if job.get("weight_dtype"):  # fp32 weights are their own master copy
            unused += ("master_weights",)
        job = {key: own for key, own in job.items() if own is not None and key not in unused}
        load_model(job["model"])  # An unknown name must not pass for a job that is refused.
        try:
            options = roofcast.train(gpu="h200", top=1, **job).options
        except InputError:
            continue
        for option in options:
            if all("vllm-serve" in text for text in option.settings_omit):
                yield job, option


def not_held(option):
    """Return the options of a job that its printed file has no keys for."""
    tables = (each for each in tomllib.loads(option.scenario).values() if type(each) is dict)
    job = {key: own for table in tables for key, own in table.items()}
    job = {"dtype": "bf16", "attention": "fused", **job, "gpus": option.gpus}
    if option.method == "qlora":
        job["unquantised_dtype"] = job["dtype"]
    keys = {"gpus", "rollout_gpus"}
    if option.settings_for == "DeepSpeed":
        config = json.loads(option.settings)
        keys = {"seq_len", "recompute", "attention", "loss", "fused_ops", *ADAPTERS}
        keys |= {"framework", "objective", "reference", "completion_tokens", *ROLLOUT_OPTIONS}
        keys |= set() if "optimizer" in config else {"optimizer", "optimizer_state"}
        keys |= set() if {"bf16", "fp16", "torch_autocast"} & config.keys() else set(TYPES)
        keys |= {"offload"} if "activations" in option.offload else set()
    elif option.settings_for == "Transformers":
        if "import trl" not in option.settings_code:
            keys |= {"seq_len", "attention", *TYPES, *ADAPTERS}
        if option.method != "full":
            keys.add("master_weights")
        if job.get("rollout") == "server":
            keys |= {key for key in ROLLOUT_OPTIONS if key.startswith("rollout_")}
        keys.add("rollout_max_num_seqs")
    return {key: job[key] for key in keys if key in job}


@pytest.mark.parametrize("kind", GRIDS)
def test_printed_settings_read_back_as_the_job(kind, tmp_path):
    for job, printed in islice(drawn_jobs(kind), JOBS):
        path = tmp_path / FILES[printed.settings_for]
        path.write_text(printed.settings)
        given = {"config": path, "gpu": "h200", **not_held(printed)}
        read = roofcast.train(job["model"], top=1, **given).options[0]
        for key in LAYOUT:
            assert getattr(read, key) == getattr(printed, key), (key, job)
        assert read.peak_bytes == pytest.approx(printed.peak_bytes, rel=1e-3), job
        assert read.host_bytes == printed.host_bytes, job
        sized = roofcast.memory(job["model"], **given)
        assert sized.peak_bytes == pytest.approx(printed.peak_bytes, rel=1e-3), job


def test_a_reference_model_under_zero_2_gets_the_master_weights_that_trl_starts():
    job = {"framework": "trl", "objective": "dpo", "zero": 2, "gpu": "h100", "gpus": 2}
    config = json.loads(roofcast.train("llama-3.2-1b", **job).options[0].settings)
    assert config["bf16"] == {"enabled": True}
    with pytest.raises(InputError, match="--master-weights fp32"):
        roofcast.train("llama-3.2-1b", master_weights="bf16", **job)


def test_adapters_on_experts_are_printed_without_the_dropout_that_peft_refuses():
    job = {"method": "lora", "lora_dropout": 0.1, "objective": "dpo", "gpu": "h200", "gpus": 1}
    option = roofcast.train("qwen3-30b-a3b", **job).options[0]
    assert json.loads(option.settings)["lora_dropout"] == 0
    assert any("dropout" in text for text in option.settings_omit)
