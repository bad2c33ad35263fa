"""The files of Transformers' front ends, against options written by hand from each tool's source."""

import json

import pytest

import roofcast
from roofcast.models.base.errors import InputError
from roofcast.planners.trainers.reading.hugging_face import read_objects

EVERY = "q+k+v+o+gate+up+down"
HF = {"framework": "transformers", "recompute": "full", "loss": "plain"}
FUSED = {"optimizer": "adamw_torch_fused"}
LIGER = {"loss": "fused_linear", "fused_ops": True}
# DeepSpeed casts the weights itself, and updates an fp32 copy.
DEEPSPEED = {"master_weights": "fp32", "autocast": False}
EVERYTHING = "optimizer+gradients+weights"
PADDED_PAIRS = {"padded": True}  # with no kernel named, PyTorch's own takes their mask
FACTORY = "llama-factory/examples/"


def sizes(context, batch, steps, dp=8):
    return {"context": context, "batch": batch, "global_batch": batch * steps * dp, "dp": dp}


BY_HAND = {
    "axolotl/qwen3-32b-qlora.yaml": (
        "qwen3-32b",
        HF | sizes(2048, 1, 2) | {"train": "qlora", "lora_targets": "q+k+v+o+up+down"},
        {"optimizer": "adamw_torch_4bit", "loss": "fused_linear", "offload": "activations"},
        {"fused_adapters": True},
    ),
    "axolotl/llama3-8b-full-fsdp.yaml": (
        "llama-3.1-8b",
        HF | LIGER | sizes(4096, 2, 4) | {"zero": 3, "weight_dtype": "fp32", "offload": EVERYTHING},
    ),
    "axolotl/qwen2.5-0.5b-dpo.yaml": (
        "qwen2.5-0.5b",
        HF | sizes(2048, 2, 4) | {"objective": "dpo", "optimizer": "adamw8bit"},
    ),
    "axolotl/llama3.2-1b-lora-dpo.yml": (
        "llama-3.2-1b",
        HF | sizes(4096, 2, 4) | {"objective": "dpo", "optimizer": "adamw8bit"},
        {"train": "lora", "lora_rank": 32, "weight_dtype": "int8_weights"},
    ),
    f"{FACTORY}train_full/qwen3_full_sft.yaml": (
        "qwen3-4b",
        HF | FUSED | DEEPSPEED | sizes(2048, 1, 2) | {"zero": 3},
    ),
    f"{FACTORY}train_lora/qwen3_lora_dpo.yaml": (
        "qwen3-4b",
        HF | FUSED | sizes(2048, 1, 8) | {"train": "lora", "lora_rank": 8, "objective": "dpo"},
        PADDED_PAIRS,
    ),
    f"{FACTORY}train_qlora/qwen3_lora_sft_otfq.yaml": (
        "qwen3-4b",
        HF | FUSED | sizes(2048, 1, 8) | {"train": "qlora", "lora_rank": 8},
    ),
    f"{FACTORY}train_lora/llama3_lora_sft_ds3.yaml": (
        "meta-llama/Meta-Llama-3-8B-Instruct",
        HF | FUSED | DEEPSPEED | sizes(2048, 1, 2) | {"train": "lora", "lora_rank": 8, "zero": 3},
    ),
    "trl/zephyr-7b-sft-full.yaml accelerate/fsdp.yaml": (
        "mistral-7b-v0.1",
        HF | sizes(2048, 16, 1) | {"zero": 3, "weight_dtype": "fp32", "optimizer": "adamw_torch"},
    ),
    "accelerate/fsdp.yaml trl/zephyr-7b-dpo-full.yaml": (
        "mistral-7b-v0.1",
        HF | sizes(1024, 8, 2) | {"zero": 3, "weight_dtype": "fp32", "optimizer": "adamw_torch"},
        {"objective": "dpo", **PADDED_PAIRS},
    ),
    "trl/llama3.1-8b-qlora.yaml accelerate/fsdp-qlora.yaml": (
        "llama-3.1-8b",
        HF | LIGER | sizes(1024, 8, 2) | {"train": "qlora", "zero": 3, "offload": EVERYTHING},
        {"double_quant": False, "trained_modules": "embed+head", "lora_dropout": 0.05},
    ),
    "trl/qwen2.5-3b-grpo.yaml accelerate/deepspeed-zero3.yaml": (
        "qwen2.5-3b",
        HF | FUSED | DEEPSPEED | sizes(256 + 1024, 1, 8, dp=7) | {"zero": 3, "objective": "grpo"},
        {"completion_tokens": 1024, "rollout": "server", "rollout_gpus": 1},
    ),
    **{
        f"deepspeed/{name}.json": (
            "llama-3.1-8b",
            DEEPSPEED | {"framework": "deepspeed", "dp": 8, "zero": zero, "offload": offload},
        )
        for name, zero, offload in [
            ("zero2-offload", 2, "optimizer"),
            ("zero3-offload-all", 3, "optimizer+weights"),
            ("zero3-offload-adamw", 3, "optimizer+weights"),
        ]
    },
}


@pytest.mark.parametrize("names", BY_HAND)
def test_a_sample_gives_the_answer_of_its_options_by_hand(shared, names):
    model, *parts = BY_HAND[names]
    options = {"train": "full"} | {key: value for part in parts for key, value in part.items()}
    paths = [shared / "samples/trainers" / name for name in names.split()]
    is_named = not names.startswith("deepspeed") and "zephyr-7b-dpo" not in names
    answer = roofcast.memory(None if is_named else model, config=paths, gpus=8, gpu="h100")
    by_hand = roofcast.memory(model, gpu="h100", **options)
    assert (answer.at_peak, answer.host_bytes) == (by_hand.at_peak, by_hand.host_bytes)
    again = roofcast.memory(**answer.config.read | {"model": answer.model}, gpu="h100")
    spelled_otherwise = {"config": None, "changes": None}
    assert again.to_dict() | spelled_otherwise == answer.to_dict() | spelled_otherwise


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Write files, give the first or the `given` ones as --config, and return what was read."""
    monkeypatch.chdir(tmp_path)

    def read(files, given=None):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text if isinstance(text, str) else json.dumps(text))
        return roofcast.memory("llama-3.2-1b", config=given or [*files][:1], gpu="b200").config

    return read


def has(config, **expected):
    assert {key: config.read.get(key) for key in expected} == expected


def test_an_absent_key_has_its_own_tools_default(read):
    config = read({"a.yml": "base_model: x\nadapter: lora\nlora_r: 4"})
    has(config, seq_len=512, micro_batch=1, recompute="none", lora_targets="q+v")
    config = read({"f.yaml": "model_name_or_path: x\nstage: sft"})
    has(config, method="lora", lora_rank=8, lora_targets=EVERY, seq_len=2048, micro_batch=8)
    has(config, recompute="full")
    config = read({"t.yaml": "model_name_or_path: x\nuse_peft: true"})
    has(config, lora_rank=16, lora_targets="q+v", seq_len=1024, weight_dtype="fp32", dtype="bf16")
    has(config, recompute="full", loss="tiled")
    config = read({"t.yaml": "model_name_or_path: x\nmax_seq_length: 4096"})
    has(config, recompute="none", loss="plain", seq_len=4096)


@pytest.mark.parametrize(
    ("text", "bytes_each"),
    [
        ("base_model: x\nbf16: true", 8),
        ("base_model: x\nbf16: false", 16),
        ("base_model: x\nbf16: true\nfsdp_version: 2\nfsdp_config: {offload_params: false}", 16),
        ("finetuning_type: full\nbf16: true", 16),
        ("finetuning_type: full\npure_bf16: true", 8),
        ("model_name_or_path: x\nbf16: true", 16),
        ("model_name_or_path: x\nbf16: true\ndtype: bfloat16", 8),
    ],
)
def test_bf16_means_other_states_in_each_tool(tmp_path, text, bytes_each):
    (tmp_path / "job.yaml").write_text(text)
    answer = roofcast.memory("llama-3.2-1b", config=tmp_path / "job.yaml")
    assert answer.model_states_bytes == pytest.approx(bytes_each * answer.parameters, rel=1e-3)


ZERO_2 = {"zero_optimization": {"stage": 2}, "bf16": {"enabled": "auto"}}
TRL = "model_name_or_path: x\nper_device_train_batch_size: 2\ngradient_accumulation_steps: 3\n"


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (
            "accelerate launch --config_file c/fsdp.yaml --num_processes=4 run_dpo.py "
            "--config c/trl.yaml --per_device_train_batch_size 5",
            {"dp": 4, "zero": 2, "global_batch": 60, "objective": "dpo"},
        ),
        (
            "N=2\ntorchrun --nnodes 2 --nproc-per-node $N train.py --deepspeed c/ds.json \\\n"
            "  --bf16 True --model_max_length 333 --gradient_checkpointing False",
            {"dp": 4, "zero": 2, "seq_len": 333, "recompute": "none", "master_weights": "fp32"},
        ),
        (
            "deepspeed --include localhost:0,1,2 train.py --deepspeed c/ds.json --fp16",
            {"dp": 3, "dtype": "fp16", "global_batch": 24},
        ),
        (
            "trl grpo --config c/trl.yaml --use_vllm --num_generations 4 --num_processes 2",
            {"objective": "grpo", "rollout": "colocate", "reference": "none", "dp": 2},
        ),
        (
            "CUDA_VISIBLE_DEVICES=0,1 llamafactory-cli train c/trl.yaml cutoff_len=64 lora_rank=2",
            {"dp": 2, "seq_len": 64, "method": "lora", "lora_rank": 2},
        ),
        (
            "CUDA_VISIBLE_DEVICES=0,1,2 trl sft --config c/trl.yaml --accelerate_config zero1 "
            "--num_processes 2",
            {"dp": 2, "zero": 1},
        ),
        (
            "axolotl preprocess c/axolotl.yml\naxolotl train c/axolotl.yml --micro-batch-size 7",
            {"micro_batch": 7, "zero": 2},
        ),
    ],
)
def test_a_launch_command_overrides_the_files_that_it_names(read, script, expected):
    files = {
        "scripts/run.sh": script,
        "c/trl.yaml": TRL,
        "c/ds.json": ZERO_2,
        "c/axolotl.yml": "base_model: x\nmicro_batch_size: 1\ndeepspeed: c/ds.json",
        "c/fsdp.yaml": "distributed_type: FSDP\nnum_processes: 8\n"
        "fsdp_config: {fsdp_version: 2, fsdp_reshard_after_forward: false}",
    }
    config = read(files)
    has(config, **expected)
    assert config.unmodelled == []


def test_options_override_a_file_and_what_went_with_them(tmp_path):
    path = tmp_path / "a.yml"
    path.write_text(
        "base_model: llama-3.2-1b\nadapter: lora\nload_in_8bit: true\nlora_r: 64\n"
        "optimizer: paged_adamw_8bit\ngradient_accumulation_steps: 2"
    )
    own = {"train": "full", "optimizer": "sgd", "batch": 3, "gpus": 2}
    expected = roofcast.memory(
        "llama-3.2-1b", framework="transformers", context=512, global_batch=12, padded=True, **own
    )
    assert roofcast.memory(config=path, **own).at_peak == expected.at_peak


@pytest.mark.parametrize(
    ("text", "own", "by_hand"),
    [
        ("stage: sft\nbf16: true", {"train": "full"}, {"weight_dtype": "fp32"}),
        ("stage: sft\nbf16: true\ndeepspeed: z2.json", {"train": "full"}, DEEPSPEED | {"zero": 2}),
        (
            "finetuning_type: full\nbf16: true\npure_bf16: true\nenable_liger_kernel: true",
            {"objective": "dpo"},
            {"train": "full", "fused_ops": True, "loss": "plain"},
        ),
    ],
)
def test_types_and_loss_follow_an_override_as_in_the_tool(tmp_path, text, own, by_hand):
    (tmp_path / "f.yaml").write_text(text)
    answer = roofcast.memory("llama-3.2-1b", config=tmp_path / "f.yaml", **own)
    options = HF | FUSED | sizes(2048, 8, 1, dp=1) | {"padded": True} | own | by_hand
    assert answer.at_peak == roofcast.memory("llama-3.2-1b", **options).at_peak


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{TRL}num_processes: 4", {"dp": 4, "micro_batch": 2, "global_batch": 24}),
        (f"{TRL}beta: 0.1\nwarmup_ratio: 0.1\nuse_liger_kernel: true", {"loss": "fused_linear"}),
        (f"{TRL}beta: 0.1\ntorch_dtype: auto\nuse_liger_kernel: true", {"loss": "plain"}),
        ("base_model: x\nadapter: qlora", {"method": "qlora"}),
        ("base_model: x\ngradient_checkpointing: 'yes'", {"recompute": "full"}),
        ("{adapter: lora, base_model: x}", {"method": "lora"}),
        ("usual: &u\n  base_model: x\n  sequence_len: 64\n<<: *u", {"seq_len": 64}),
    ],
)
def test_ordinary_variants(read, text, expected):
    config = read({"a.yml": text})
    has(config, **expected)
    assert config.unmodelled == []


@pytest.mark.parametrize(
    ("more", "micro_batch"),
    [
        ({}, 8),
        ({"gradient_accumulation_steps": 2}, 4),
        ({"gradient_accumulation_steps": "auto"}, None),
    ],
)
def test_deepspeed_works_out_the_micro_batch_that_is_absent(tmp_path, more, micro_batch):
    (tmp_path / "ds.json").write_text(json.dumps(ZERO_2 | {"train_batch_size": 64} | more))
    config = roofcast.memory("llama-3.2-1b", config=tmp_path / "ds.json", gpus=8).config
    has(config, micro_batch=micro_batch, global_batch=64)
    assert any("--method lora" in note for note in config.notes)


@pytest.mark.parametrize(("batch", "named"), [(2, []), (16, ["per_device_eval_batch_size"])])
def test_a_larger_batch_for_evaluation_is_named(read, batch, named):
    text = f"{TRL}eval_strategy: epoch\nper_device_eval_batch_size: {batch}"
    assert read({"a.yml": text}).unmodelled == named


@pytest.mark.parametrize("loss", ["plain", "tiled"])
def test_a_loss_that_the_printed_trl_does_not_run_is_named(loss):
    job = {"gpu": "h100", "gpus": 1, "framework": "trl", "objective": "dpo", "loss": loss}
    omitted = roofcast.train("llama-3.2-1b", **job, seq_len=512).options[0].settings_omit
    assert bool(omitted) == (loss != "tiled")


def test_advice_for_more_gpus_keeps_the_accumulation_and_fits(tmp_path):
    path = tmp_path / "a.yml"
    path.write_text("base_model: llama-3.1-8b\ngradient_checkpointing: true\nsequence_len: 1024")
    job = {"config": path, "gpu": "l40s", "gpus": 1}
    changes = [each for each in roofcast.memory(**job).changes if "gpus" in each.options]
    assert changes
    for change in changes:
        assert roofcast.memory(**job | change.options).peak_bytes == change.peak_bytes


def test_unknown_keys_are_named_and_no_value_of_theirs_is_kept(read, tmp_path):
    text = (
        "base_model: x\nlearning_rate: 1e-4\nhub_token: hf_SECRET\nwandb_api_key: SECRET\n"
        "tiled_mlp: true\nrelora: false\noptimizer: muon\nmy_key: SECRET\n"
        f"other: !!python/object/apply:os.system ['touch {tmp_path}/ran']"
    )
    config = read({"a.yml": text})
    assert sorted(config.unmodelled) == ["my_key", "optimizer", "other", "tiled_mlp"]
    assert "SECRET" not in repr(config) and not (tmp_path / "ran").exists()


def test_a_deepspeed_config_may_have_comments_and_tells_its_ranks(read):
    text = """{ // as Hjson allows
\t"train_batch_size": 24, "train_micro_batch_size_per_gpu": "2",  # a note
\t"gradient_accumulation_steps": 4, "wandb": {"project": "http://a#b"},
\t"zero_optimization": {"stage": 1,},
}"""
    has(read({"ds.json": text}), gpus=3, zero=1, global_batch=24, micro_batch=2, dtype="fp32")


def test_a_missing_deepspeed_file_is_taken_by_its_name_and_said_so(read):
    config = read({"a.yml": "base_model: x\ndeepspeed: deepspeed_configs/zero3_bf16.json"})
    has(config, zero=3)
    assert config.unmodelled == ["deepspeed"] and "zero3_bf16.json is not here" in config.notes[0]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.yml": "base_model: x\ndeepspeed: ds.json"}, "names ds.json, which is not here"),
        ({"a.yml": "base_model: x\nmicro_batch_size: 0"}, "micro_batch_size is not a positive"),
        ({"a.yml": "base_model: x\nsequence_len: long"}, "sequence_len is not a positive"),
        ({"a.yml": "base_model: x\n  y: ["}, "not valid YAML"),
        ({"a.yml": "base_model: x", "f.yml": "stage: sft"}, "axolotl and llama-factory"),
        ({"f.yml": "finetuning_type: lora\nstage: ppo"}, "PPO"),
    ],
)
def test_a_file_that_cannot_be_read_is_bad_input(read, files, message):
    with pytest.raises(InputError, match=message):
        read(files, list(files))


@pytest.mark.parametrize(
    "job",
    [
        {"framework": "transformers", "zero": 0, "recompute": "full", "optimizer": "adamw8bit"},
        {"framework": "transformers", "zero": 3, "master_weights": "none", "loss": "fused_linear"},
        {"framework": "transformers", "zero": 0, "objective": "dpo", "loss": "tiled"},
        {"framework": "transformers", "zero": 0, "loss": "tiled", "recompute": "none"},
        {"framework": "deepspeed", "zero": 2, "offload": "optimizer", "autocast": False},
    ],
)
def test_printed_settings_read_back_as_the_job(tmp_path, job):
    where = {"gpu": "h100", "gpus": 4, "seq_len": 1024}
    plain = {"recompute": "none", "loss": "plain", "offload": "none"}
    plan = roofcast.train("llama-3.2-1b", global_batch=16, **where, **plain | job)
    (tmp_path / "printed.json").write_text(plan.options[0].settings)
    own = plain if job["framework"] == "deepspeed" else {}  # Its config has no keys for these.
    own = {key: value for key, value in own.items() if key != "offload"}
    again = roofcast.train("llama-3.2-1b", config=tmp_path / "printed.json", **where, **own)
    assert again.config.unmodelled == []
    for field in ("settings", "step_s", "peak_bytes"):
        assert getattr(again.options[0], field) == getattr(plan.options[0], field)


def test_a_run_is_as_long_as_its_steps_or_its_local_data_set(tmp_path):
    (tmp_path / "data.jsonl").write_text(f"{json.dumps({'input_ids': [1] * 100})}\n" * 48)
    path = tmp_path / "job.yaml"
    job = f"{TRL}dataset_name: data.jsonl\nnum_train_epochs: 2\nmax_length: 128\n"
    question = {"config": path, "gpu": "h100", "gpus": 2}
    path.write_text(job)
    config = roofcast.train("llama-3.2-1b", **question).config
    assert config.read["dataset"].endswith("data.jsonl") and config.read["epochs"] == 2
    path.write_text(f"{job}max_steps: 10")
    has(roofcast.train("llama-3.2-1b", **question).config, tokens=10 * 12 * 128, dataset=None)


@pytest.mark.parametrize("keys", ["beta: 0.1", "num_generations: 2\nmax_completion_length: 64"])
def test_max_steps_is_the_number_of_steps_for_pairs_and_completions_too(tmp_path, keys):
    (tmp_path / "job.yaml").write_text(f"{TRL}max_steps: 10\n{keys}")
    plan = roofcast.train("llama-3.2-1b", config=tmp_path / "job.yaml", gpu="h100", gpus=1)
    step_tokens = plan.options[0].tokens_per_s_per_gpu * plan.options[0].step_s
    assert plan.config.read["tokens"] / step_tokens == pytest.approx(10)


def test_a_scripts_objects_are_read_like_files():
    arguments = {"per_device_train_batch_size": 2, "bf16": True, "deepspeed": ZERO_2, "seed": 1}
    adapters = {"r": 4, "target_modules": {"v_proj", "k_proj"}, "bias": "none"}
    job = read_objects(arguments, peft=adapters, quantization={"load_in_4bit": True})
    expected = {"method": "qlora", "lora_rank": 4, "lora_targets": "k+v", "zero": 2}
    assert {key: job.options[key] for key in expected} == expected and not job.unmodelled
