"""What a file's job takes from its model and its attention kernel, by each tool's source."""

import pytest

import roofcast

TRL = "model_name_or_path: x\n"
AXOLOTL = "base_model: x\n"
FACTORY = TRL + "stage: sft\n"
TUNE = (
    "model: {_component_: torchtune.models.gemma2.gemma2_9b}\n"
    "optimizer: {_component_: torch.optim.AdamW}\nbatch_size: 1\n"
)


@pytest.fixture
def answer(tmp_path):
    def answer(model, text, **options):
        (tmp_path / "job.yaml").write_text(text)
        return roofcast.memory(model, config=tmp_path / "job.yaml", **options)

    return answer


@pytest.mark.parametrize(
    ("model", "text", "is_eager"),
    [
        ("gemma-2-9b", TRL, True),
        ("gemma-2-9b", TRL + "attn_implementation: flash_attention_2", False),
        ("llama-3.2-1b", TRL, False),
        ("gpt-oss-20b", AXOLOTL, True),
        ("gpt-oss-20b", AXOLOTL + "flex_attention: true", False),
        ("gpt-oss-20b", FACTORY, False),  # It fetches a kernel with sinks.
        ("gemma-2-9b", FACTORY + "flash_attn: auto", True),
        ("gemma-2-9b", FACTORY + "flash_attn: fa2", False),
        ("gemma-2-9b", TUNE, True),
    ],
)
def test_a_model_that_pytorchs_kernel_cannot_run_is_eager(answer, model, text, is_eager):
    assert (answer(model, text).config.read.get("attention") == "eager") == is_eager


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (TRL + "use_peft: true\nmax_length: 8192", "+attn_implementation: flex_attention"),
        (FACTORY + "cutoff_len: 8192\nenable_liger_kernel: true", "+flash_attn: fa2"),
    ],
)
def test_advice_names_a_kernel_that_runs_the_model(answer, text, line):
    changes = answer("gemma-2-9b", text + "\nbf16: true", gpu="h100", batch=3).changes
    assert any(line in (change.diff or "") for change in changes)


@pytest.mark.parametrize(
    ("text", "padded"),
    [
        (TRL, True),
        (TRL + "attn_implementation: flash_attention_2", False),
        (TRL + "packing: true", None),
        (TRL + "packing: true\nbeta: 0.1", True),  # Pairs are never packed.
        (AXOLOTL + "sdp_attention: true", True),
        (AXOLOTL + "flash_attention: true", False),
        (FACTORY, True),
        ('{"per_device_train_batch_size": 4}', None),  # The script chooses its collator.
    ],
)
def test_a_batch_has_a_dense_mask_under_pytorchs_kernel_unless_it_is_packed(answer, text, padded):
    assert answer("llama-3.2-1b", text).config.read.get("padded") is padded


@pytest.mark.parametrize(
    ("model", "text", "targets"),
    [
        ("nemotron-3-nano", TRL + "use_peft: true", "q+k+v+o"),
        ("gpt-oss-20b", TRL + "use_peft: true\nlora_target_modules: all-linear", "q+k+v+o"),
        ("gpt-oss-20b", FACTORY, "q+k+v+o"),
        (
            "gpt-oss-20b",
            AXOLOTL + "adapter: lora\nlora_target_linear: true\n"
            "lora_target_parameters: [mlp.experts.gate_up_proj, mlp.experts.down_proj]",
            "q+k+v+o+gate+up+down",
        ),
    ],
)
def test_pefts_targets_depend_on_the_model(answer, model, text, targets):
    assert answer(model, text).config.read["lora_targets"] == targets


def test_only_some_keys_change_how_a_sharded_model_loads(answer):
    fsdp = "adapter: qlora\nfsdp_config: {cpu_ram_efficient_loading: true}"
    assert answer("llama-3.2-1b", AXOLOTL + fsdp, gpus=2).config.read["loads_whole"] is False
    zero = "distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 3, zero3_init_flag: false}"
    config = answer("llama-3.2-1b", zero, gpus=2).config
    assert "loads_whole" not in config.read and "--loads-whole" in " ".join(config.notes)


def test_a_servers_gpus_come_beside_the_ranks_that_a_file_counts(answer):
    text = "distributed_type: MULTI_GPU\nnum_processes: 4"
    server = {"objective": "grpo", "rollout": "server", "global_batch": 64}
    for more, gpus in (({}, 5), ({"rollout_gpus": 2}, 6)):
        read = answer("llama-3.2-1b", text, **server, **more).config.read
        assert (read["dp"], read["gpus"]) == (4, gpus)
