"""Advice as diffs. `patch` applies each, and the job is then read and answered again."""

import re
import shutil
import subprocess

import pytest

import roofcast
from roofcast.models.base.errors import DoesNotFitError
from roofcast.planners.trainers.editing.texts import edit_script, edit_toml, edit_yaml

pytestmark = pytest.mark.skipif(not shutil.which("patch"), reason="needs the patch program")

FACTORY = "llama-factory/examples/train_"
SAMPLES = [  # the files, a GPU that is too small, and what the files leave open
    ("axolotl/llama3-8b-full-fsdp.yaml", "l4", {"gpus": 2, "context": 16384}),
    ("axolotl/llama3.2-1b-lora-dpo.yml", "l4", {}),
    ("axolotl/qwen2.5-0.5b-dpo.yaml", "l4", {}),
    ("axolotl/qwen3-32b-qlora.yaml", "l4", {}),
    (f"{FACTORY}full/qwen3_full_sft.yaml", "a40", {}),
    (f"{FACTORY}lora/llama3_lora_sft_ds3.yaml", "l4", {}),
    (f"{FACTORY}lora/qwen3_lora_dpo.yaml", "l4", {}),
    (f"{FACTORY}qlora/qwen3_lora_sft_otfq.yaml", "rtx-3060", {"context": 4096}),
    ("trl/zephyr-7b-sft-full.yaml accelerate/fsdp.yaml", "l4", {}),
    ("trl/zephyr-7b-dpo-full.yaml accelerate/fsdp.yaml", "l4", {"model": "mistral-7b"}),
    ("trl/llama3.1-8b-qlora.yaml accelerate/fsdp-qlora.yaml", "rtx-3060", {}),
    ("trl/qwen2.5-3b-grpo.yaml accelerate/deepspeed-zero3.yaml", "rtx-3060", {}),
    ("trl/zephyr-7b-sft-full.yaml deepspeed/zero2-offload.json", "l4", {"gpus": 2}),
    ("trl/zephyr-7b-sft-full.yaml deepspeed/zero3-offload-all.json", "l4", {"gpus": 2}),
    ("trl/zephyr-7b-sft-full.yaml deepspeed/zero3-offload-adamw.json", "l4", {"gpus": 2}),
    ("torchtune/llama3.1-70b-full.yaml", "l4", {"gpus": 8}),
    ("torchtune/llama3.1-8b-lora-dpo.yaml", "l4", {"gpus": 2}),
    ("torchtune/llama3.1-8b-qlora-single-device.yaml", "rtx-3060", {"context": 4096}),
    ("torchtune/qwen2.5-7b-full-single-device.yaml", "l4", {"context": 4096}),
    ("torchtitan/deepseek_v3_16b.toml", "a40", {"gpus": 16}),
    ("torchtitan/llama3_70b.toml", "a40", {"gpus": 64}),
    ("torchtitan/llama3_8b.toml", "l4", {"gpus": 16}),
    ("verl/_generated_ppo_trainer.yaml", "l4", {"model": "qwen3-4b"}),
    ("verl/gsm8k_multiturn_grpo.yaml", "l4", {"model": "qwen3-4b"}),
    ("verl/user-grpo-lora.yaml", "a100-sxm-40gb", {"model": "qwen3-4b"}),
]  # fmt: skip
MEGATRON = """\
#!/bin/bash
MBS=4  # sequences
ARGS=(
    --seq-length 8192
    --micro-batch-size $MBS
    --global-batch-size 64 --bf16
    --recompute-activations
    --use-distributed-optimizer
)
torchrun --nproc_per_node 4 pretrain_gpt.py "${ARGS[@]}"
"""
VERL = """\
python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo \\
    actor_rollout_ref.model.path=Qwen/Qwen3-4B \\
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=32 \\
    data.max_response_length=2048 actor_rollout_ref.rollout.n=4
"""
ARGUMENTS = (
    "torchrun --nproc_per_node=2 sft.py --model_name_or_path Qwen/Qwen3-4B --bf16 True \\\n"
    "  --per_device_train_batch_size 4 --gradient_checkpointing False --max_length 4096"
)
AXOLOTL = (
    "# caf\N{LATIN SMALL LETTER E WITH ACUTE}\nbase_model: Qwen/Qwen3-4B\nhub_token: opensesame\n"
    "micro_batch_size: 8  # sequences\nwandb_api_key: opensesame\nsequence_len: 4096\nadapter: lora"
)


def patch(diff, *flags):
    command = ["patch", "-p0", "--force", "--binary", "--no-backup-if-mismatch", *flags]
    subprocess.run(command, input=diff.encode(), check=True, capture_output=True)


def left_over(change, given):
    """The options for the next run: those that no note replaces, and the GPUs that one asks for."""
    note = change.note or ""
    options = {k: v for k, v in given.items() if k != "context" or "--seq-len" not in note}
    if count := re.search(r"--gpus (\d+)", note):
        options["gpus"] = int(count[1])
    elif change.options.keys() & {"gpus", "dp"}:
        options.pop("gpus", None)
    return options | {k: change.options[k] for k in ("gpu", "host_memory") if k in change.options}


def check_promises(files, **given):
    answer = roofcast.memory(config=files, **given)
    assert any(change.diff for change in answer.changes)
    for change in answer.changes:
        if change.diff:
            patch(change.diff)
        again = roofcast.memory(config=files, **left_over(change, given))
        assert (again.peak_bytes, again.verdict) == (change.peak_bytes, "fits"), change
        if "global batch" not in (change.note or ""):
            assert again.config.read.get("global_batch") == answer.config.read.get("global_batch")
        if change.diff:
            patch(change.diff, "--reverse")
    return answer


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(("files", "gpu", "given"), SAMPLES, ids=[each[0] for each in SAMPLES])
def test_a_samples_diffs_give_what_they_promise(shared, folder, files, gpu, given):
    shutil.copytree(shared / "samples/trainers", folder / "t", copy_function=shutil.copyfile)
    for path in (folder / "t", *(folder / "t").rglob("*")):
        path.chmod(0o700)
    check_promises([f"t/{name}" for name in files.split()], gpu=gpu, **given)


@pytest.mark.parametrize(
    ("text", "given"), [(MEGATRON, {"model": "qwen3-4b"}), (VERL, {}), (ARGUMENTS, {})]
)
def test_a_scripts_diffs_give_what_they_promise(folder, text, given):
    (folder / "run.sh").write_text(text)
    check_promises("run.sh", gpu="h100", **given)
    assert (folder / "run.sh").read_text() == text


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_diff_keeps_the_files_bytes_and_shows_no_other_line(folder, encoding, end):
    (folder / "my job.yml").write_text(AXOLOTL, encoding, newline=end)
    answer = check_promises("my job.yml", gpu="h100")
    assert "opensesame" not in f"{answer.to_dict()} {answer}"
    smaller = next(change for change in answer.changes if "micro_batch" in change.options)
    assert f"+micro_batch_size: {smaller.options['micro_batch']}  # sequences{end}" in smaller.diff


def test_a_line_with_a_secret_is_described_and_not_shown(folder):
    (folder / "run.sh").write_text(f"{ARGUMENTS} --hub_token opensesame")
    changes = roofcast.memory(config="run.sh", gpu="h100").changes
    assert "opensesame" not in str(changes)
    assert any("Set --gradient_checkpointing to True" in (each.note or "") for each in changes)


@pytest.mark.parametrize("given", [{}, {"batch": 4}, {"batch": 4, "global_batch": 16}])
def test_a_deepspeed_config_alone_gets_advice_on_the_trainers_arguments_too(folder, given):
    (folder / "ds.json").write_text(
        '{"zero_optimization": {"stage": 2}, "bf16": {"enabled": true}}'
    )
    job = {"model": "llama-3.2-3b", "config": "ds.json", "gpu": "l40s", "gpus": 2, "context": 3072}
    changes = roofcast.memory(**job, **given).changes
    assert any("in the trainer's own arguments" in (change.note or "") for change in changes)
    for change in changes:
        again = roofcast.memory(**job | given | change.options)
        assert (again.peak_bytes, again.verdict) == (change.peak_bytes, "fits"), change


def test_axolotl_shards_adapters_with_fsdp_and_needs_no_other_file(folder):
    text = "base_model: qwen3-32b\nadapter: qlora\nload_in_4bit: true\ngradient_checkpointing: true"
    (folder / "job.yml").write_text(text)
    changes = check_promises("job.yml", gpu="l4").changes
    assert any("+fsdp_version: 2" in (change.diff or "") for change in changes)


def test_an_error_has_the_files_own_keys(folder):
    (folder / "job.yml").write_text(AXOLOTL)
    with pytest.raises(DoesNotFitError, match=r"in job.yml:\n(.*\n)? +-micro_batch_size: 8"):
        roofcast.require_fit(config="job.yml", gpu="h100")


def test_a_change_that_the_tool_has_no_key_for_is_not_suggested(folder):
    """The TOML of TorchTitan cannot ask for a chunked loss, which its later recipes can."""
    (folder / "a.toml").write_text('[job]\n[model]\nname = "qwen3"\nflavor = "0.6B"\n')
    answer = roofcast.memory(config="a.toml", gpu="a40")
    typed = roofcast.memory(**answer.config.read, gpu="a40")
    assert any("loss" in change.options for change in typed.changes)
    assert answer.changes and not any("loss" in change.options for change in answer.changes)


@pytest.mark.parametrize("more", [{}, {"micro_batch": 1, "tp": 2, "pp": 2}])
def test_the_changes_and_options_of_train_give_what_they_promise(folder, more):
    (folder / "run.sh").write_text(MEGATRON)
    given = {"config": "run.sh", "gpu": "h100", "top": 1}
    plan = roofcast.train("llama-3.1-8b", **given, **more)
    edited = [each for each in plan.options or plan.changes if each.diff]
    assert edited and bool(plan.options) == bool(more)
    for each in edited:
        patch(each.diff)
        count = re.search(r"--gpus (\d+)", each.note or "")
        again = roofcast.train("llama-3.1-8b", **given, gpus=count and int(count[1]))
        assert again.options[0].step_s == pytest.approx(each.step_s)
        patch(each.diff, "--reverse")


@pytest.mark.parametrize(
    ("text", "settings", "wanted"),
    [
        ("a: True # why\nb:\n", {"a": False, "b": 2}, "a: False # why\nb: 2\n"),
        ("a: &n 1\nb: *n\nc: *n\n", {"a": 2, "b": 3}, "a: &n 2\nb: 3\nc: *n\n"),
        ("a:\n  b: 1 # b\n# c\n", {"a.c": 2, "d.e": 3}, "a:\n  b: 1 # b\n  c: 2\nd:\n  e: 3\n# c\n"),
        ("a:\n  b: 1\n  c: 2\n", {"a.b": None, "a.d": None}, "a:\n  c: 2\n"),
        ('{\n\t"a": {},\n\t"b": "x"\n}', {"a.c": 1, "d": 2}, '{\n\t"d": 2,\n\t"a": {"c": 1},\n\t"b": "x"\n}'),
    ],
)  # fmt: skip
def test_yaml_and_json_keep_their_layout(text, settings, wanted):
    assert edit_yaml(text, settings) == wanted


def test_toml_keeps_its_layout():
    text = "[a]\n# x = 0\nx = 'o#p' # why\n[b]\nx = 1\n"
    wanted = '[a]\ny = true\n# x = 0\nx = "q" # why\n[b]\nx = 1\n\n[c]\nz = 2\n'
    assert edit_toml(text, {"a.x": "q", "a.y": True, "c.z": 2}) == wanted


def test_a_script_keeps_its_layout():
    text = "N=${N:-4}\nM=2\n# --a 9\nrun \\\n  --a $N \\\n  --b $M --c $M \\\n  --d\necho\n"
    wanted = "N=${N:-1}\nM=2\n# --a 9\nrun \\\n  --e \\\n  --a $N \\\n  --b 3 --c $M \\\n\necho\n"
    assert edit_script(text, {"--a": 1, "--b": 3, "--d": None, "--e": True}, ["--a"]) == wanted


def test_more_gpus_are_offered_where_the_tool_then_runs_a_smaller_job(shared):
    # On 8 GPUs this file has none to shard over, and TorchTitan then computes in fp32.
    job = {"config": shared / "samples/trainers/torchtitan/llama3_70b.toml", "gpu": "h100"}
    (change,) = roofcast.train(gpus=8, **job).changes
    assert roofcast.train(**job, **change.options).options[0].step_s == change.step_s
    assert not roofcast.train(gpus=change.options["gpus"] // 2, **job).options


def test_a_tight_job_on_one_gpu_is_offered_a_change_that_stays_on_it(shared):
    job = {"config": shared / "samples/trainers/axolotl/qwen3-32b-qlora.yaml", "gpu": "rtx-4090"}
    (change,) = (each for each in roofcast.memory(**job).changes if "lora_rank" in each.options)
    assert "+lora_r:" in change.diff and "lora_alpha" not in change.diff and change.alters_results
    assert roofcast.memory(**job, **change.options).verdict == "fits"
