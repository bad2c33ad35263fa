"""Reading users' own settings. The round trip of printed ones is in tests/oracles."""

import json

import pytest

from roofcast.models.base.errors import InputError
from roofcast.planners.trainers.launch import read_settings


def test_a_megatron_command_takes_megatrons_defaults():
    typed = """pretrain_gpt.py --seq-length 4096 --micro-batch-size 2 --global-batch-size 64 \\
        --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --bf16 --lr 1e-4 \\
        --pipeline-model-parallel-layout 'Et*7|(t*8|)*2t*9,L' --overlap-grad-reduce \\
        --moe-token-dispatcher-type flex"""
    options, unmodelled = read_settings("megatron", 16, typed)
    expected = {
        "dp": 4,
        "zero": 0,
        "dropout": True,
        "sequence_parallel": False,
        "grad_dtype": "fp32",
        "stage_layers": [7, 8, 8, 9],
        "virtual_stages": 2,
    }
    assert {key: options[key] for key in expected} == expected
    # roofcast overlaps the reduction only in the distributed optimizer.
    assert set(unmodelled) == {"", "--lr", "--overlap-grad-reduce", "--moe-token-dispatcher-type"}


def test_auto_values_and_unknown_keys_of_a_deepspeed_config_are_unmodelled():
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu"}, "zero_hpz_partition_size": 8}
    config = {
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 4,
        "bf16": {"enabled": True},
        "zero_optimization": zero,
    }
    options, unmodelled = read_settings("deepspeed", 8, json.dumps(config))
    expected = {"global_batch": 64, "zero": 3, "offload": "optimizer:host", "dtype": "bf16"}
    assert {key: options[key] for key in expected} == expected
    assert unmodelled == {
        "train_batch_size": "auto",
        "zero_optimization.zero_hpz_partition_size": 8,
    }


def test_a_recipe_is_read_without_being_run(tmp_path):
    recipe = (
        f"open({str(tmp_path / 'ran')!r}, 'w')\nParallelismConfig(tensor_parallel_degree=2 * 2)"
    )
    options, unmodelled = read_settings("torchtitan", 8, recipe)
    assert options["tp"] == 1 and not list(tmp_path.iterdir())
    assert unmodelled["ParallelismConfig.tensor_parallel_degree"] == "2 * 2"


@pytest.mark.parametrize(
    ("framework", "settings", "message"),
    [
        ("megatron", "--tensor-model-parallel-size 3", "multiple of 3 GPUs"),
        ("deepspeed", "{", "not valid as JSON"),
        ("transformers", "[]", "no JSON object"),
        ("torchtitan", "def job(:", "not valid as Python"),
        ("nanotron", "", "megatron"),
    ],
)
def test_settings_that_cannot_be_read_are_bad_input(framework, settings, message):
    with pytest.raises(InputError, match=message):
        read_settings(framework, 8, settings)
