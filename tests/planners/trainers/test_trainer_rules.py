"""The search lists only what a framework starts, and a layout that it would refuse is refused."""

import json

import pytest

import roofcast

JOB = "--gpu h100 --gpus 8 --global-batch 64 --framework"


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("llama-3.1-8b", "deepspeed --zero 1 --offload weights", "only at ZeRO stage 3"),
        ("llama-3.1-8b", "deepspeed --zero 2 --offload optimizer:nvme", "to a drive only"),
        ("llama-3.1-8b", "deepspeed --zero 3 --shard-group 4", "MiCS"),
        (
            "llama-3.1-8b",
            "deepspeed --zero 2 --offload optimizer --gpu-update-share 0.3",
            "stage 3",
        ),
        ("llama-3.1-8b", "deepspeed --optimizer-state bf16", "16-bit master"),
        ("llama-3.1-8b", "deepspeed --tp 2", "data parallelism alone"),
        ("qwen3-30b-a3b", "transformers --method dora", "no DoRA for the experts"),
        ("gpt-oss-20b", "transformers --method lora --weight-dtype mxfp4", "cannot train"),
        ("llama-3.1-8b", "megatron --tp 2 --tp-overlap --no-sequence-parallel", "only with seq"),
        ("llama-3.1-8b", "megatron --pp 2 --offload activations", "without a pipeline"),
        ("llama-3.1-8b", "megatron --dtype fp8 --fp8-recipe mxfp8", "Blackwell"),
        ("mixtral-8x7b", "megatron --tp 2 --no-sequence-parallel", "experts under --tp"),
        ("gpt-oss-20b", "megatron --tp 4 --ep 2", "biases"),
        ("llama-3.2-3b", "torchtitan --pp 2", "tied embeddings"),
        ("qwen3-30b-a3b", "torchtitan --tp 4 --ep 2", "at least --tp 4"),
        ("qwen3-30b-a3b", "torchtitan --tp 8 --ep 8", "KV heads"),
        ("llama-3.1-8b", "torchtitan --dtype fp8", "MXFP8"),
        ("llama-3.1-8b", "torchtitan --pp 8 --micro-batch 16 --virtual-stages 1", "1F1B"),
    ],
)
def test_a_layout_that_would_not_start_is_refused(run, model, options, message):
    outcome = run("train", model, "--seq-len 4096", JOB, options)
    assert outcome.status == 2 and message in outcome.err and outcome.err.count("\n") == 1


def test_a_patched_framework_is_sized_with_no_settings(run):
    options = "deepspeed --zero 3 --shard-group 4 --patched --json"
    best = run("train llama-3.1-8b --seq-len 4096", JOB, options).json["options"][0]
    assert (best["shard_group"], best["settings"]) == (4, "")


def test_a_sequence_that_the_degrees_do_not_divide_is_not_split():
    job = {"gpu": "h100", "gpus": 8, "seq_len": 4097, "global_batch": 16, "top": 24}
    options = roofcast.train("llama-3.1-8b", **job, framework="megatron").options
    assert options and {(option.tp, option.cp) for option in options} == {(1, 1)}


def test_deepspeed_never_offloads_weights_below_stage_3():
    job = {"gpu": "h100", "gpus": 8, "seq_len": 10240, "global_batch": 64, "top": 24}
    job |= {
        "framework": "deepspeed",
        "recompute": "none",
        "loss": "fused_linear",
        "fused_ops": True,
    }
    options = roofcast.train("llama-3.1-8b", **job).options
    zeros = [json.loads(option.settings)["zero_optimization"] for option in options]
    assert {zero["stage"] for zero in zeros if "offload_param" in zero} == {3}


@pytest.mark.parametrize("framework", ["megatron", "deepspeed", "transformers", "torchtitan"])
def test_the_search_chooses_nothing_that_the_settings_leave_out(framework):
    job = {"gpu": "l40s", "gpus": 2, "seq_len": 8192, "global_batch": 8, "top": 24}
    options = roofcast.train("llama-3.1-8b", **job, framework=framework).options
    assert any(option.offload != "none" for option in options)
    assert all(option.settings and not option.settings_omit for option in options)


def test_the_text_has_the_version_the_environment_and_the_code(run):
    command = "train llama-3.1-8b --seq-len 8192 --micro-batch 1 --recompute full"
    megatron = run(command, JOB, "megatron --tp 2 --pp 1 --cp 1 --zero 1").out
    assert "Megatron 0.20" in megatron and "export CUDA_DEVICE_MAX_CONNECTIONS=1" in megatron
    assert "activation_checkpointing_enable()" in run(command, JOB, "deepspeed").out


def test_a_users_folder_stays_text_in_the_code(root, write):
    config = write(
        "it's\"; import os #/config.json", (root / "tests/samples/config.json").read_text()
    )
    job = {"gpu": "h200", "gpus": 8, "seq_len": 512, "global_batch": 8, "framework": "deepspeed"}
    code = roofcast.train(config.parent, **job).options[0].settings_code
    assert str(config.parent.resolve()) in compile(code, "settings", "exec").co_consts


@pytest.mark.parametrize(("more", "is_omitted"), [("", True), ("--even-split", False)])
def test_an_uneven_split_is_named_as_the_users_to_set_up(run, more, is_omitted):
    best = run("train example:train-mixed-gpus --json", more).json["options"][0]
    assert bool(best["settings_omit"]) == is_omitted


def test_a_split_model_is_refused_for_that_before_its_shard_group(run):
    options = "transformers --ep 2 --zero 3 --shard-group 2"
    assert "data parallelism alone" in run("train qwen3-30b-a3b --seq-len 4096", JOB, options).err
