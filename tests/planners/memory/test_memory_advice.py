"""What `memory` and `train` suggest works as it is printed, and the two take the same jobs."""

import pytest

import roofcast

GIB = 2**30
STEP = {"seq_len": 2048, "global_batch": 32}


@pytest.mark.parametrize(
    "job",
    [
        "llama-3.1-8b --gpu h100 --method full --seq-len 8192 --micro-batch 2 --dp 8 --zero 3",
        "qwen3-8b --gpu l4 --method lora --seq-len 4096 --micro-batch 4 --framework transformers",
    ],
)
def test_a_change_can_be_added_to_a_command_that_uses_the_names_of_train(run, job):
    changes = run("memory", job, "--json").json["changes"]
    added = [change for change in changes if "gpu" not in change["options"]]
    assert {"seq_len", "micro_batch", "method"} & {key for c in added for key in c["options"]}
    for change in added:
        answer = run("memory", job, change["text"], "--json").json
        assert answer["verdict"] == "fits", change["text"]


@pytest.mark.parametrize("framework", ["megatron", "deepspeed"])
def test_a_job_that_needs_many_changes_gets_one_that_train_prints_in_full(framework):
    job = {"gpu": "l4", "method": "full", "framework": framework, "micro_batch": 2, **STEP}
    job |= {"seq_len": 8192, "recompute": "none", "attention": "eager"}
    change = roofcast.memory("qwen3-32b", **job).changes[0]
    assert not change.alters_results and len(change.options) > 3
    changed = {"dp": 1, "tp": 1, "pp": 1, "cp": 1, **job, **change.options}
    plan = roofcast.train("qwen3-32b", gpus=changed["dp"] * changed["tp"], **changed)
    assert plan.options[0].verdict == "fits" and not plan.options[0].settings_omit


def test_a_suggested_batch_divides_the_step():
    job = {"gpu": "h100", "train": "lora", "recompute": "full", "batch": 32, **STEP}
    answer = roofcast.memory("llama-3.1-8b", **job)
    batches = [change.options["batch"] for change in answer.changes if "batch" in change.options]
    assert 32 % answer.max_batch and batches == [2 ** (answer.max_batch.bit_length() - 1)]


def test_every_batch_up_to_the_largest_fits_though_the_peak_falls_again():
    job = {"gpu": "b300", "seq_len": 3264, "method": "qlora", "pp": 3, "ep": 2, "zero": 2}
    job |= {"recompute": "selective", "global_batch": 18, "loss": "chunked", "fused_ops": True}
    answers = [roofcast.memory("qwen3-30b-a3b", micro_batch=n, **job) for n in range(1, 8)]
    assert [answer.verdict for answer in answers] == [*["fits"] * 5, "tight", "fits"]
    assert {answer.max_batch for answer in answers} == {5}


def test_megatron_is_not_told_to_train_adapters():
    job = {"gpu": "l4", "framework": "megatron", "method": "full", "host_memory": "32GiB", **STEP}
    changes = roofcast.memory("llama-3.1-8b", **job).changes
    changes += roofcast.train("llama-3.1-8b", gpus=1, **job).changes
    assert changes and not any("lora" in change.text for change in changes)


def test_a_lower_limit_is_suggested_where_vllm_lacks_blocks_for_recurrent_state():
    job = {"gpu": "h100", "context": 4096, "max_num_seqs": 1024}
    change = roofcast.memory("qwen3.5-27b", **job).changes[0]
    assert change.options == {"max_num_seqs": 256}
    assert roofcast.memory("qwen3.5-27b", **job | change.options).engine_starts


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"engine_version": "0.6.6", "context": "16k", "max_batched_tokens": 2048}, "prompt whole"),
        ({"train": "lora", "dtype": "fp8"}, "does not compute in fp8"),
    ],
)
def test_a_job_that_cannot_start_does_not_fit_for_having_room(job, message):
    with pytest.raises(roofcast.InputError, match=message):
        roofcast.require_fit("llama-3.1-8b", gpu="a100", **job)


@pytest.mark.parametrize(
    "options",
    [
        {"framework": "megatron", "optimizer_state": "bf16"},
        {"framework": "deepspeed", "offload": "optimizer:nvme"},
    ],
)
def test_both_commands_supply_the_stage_and_the_drive_that_an_option_needs(options):
    job = {"gpu": "h100", "method": "full", "micro_batch": 1, "recompute": "full", "dp": 8, **STEP}
    answer = roofcast.memory("llama-3.1-8b", **job, **options)
    plan = roofcast.train("llama-3.1-8b", gpus=8, top=4, **job, **options)
    assert answer.fits and answer.peak_bytes in [option.peak_bytes for option in plan.options]


def test_a_gh200_has_the_memory_of_its_grace_cpu():
    job = {"gpu": "gh200", "train": "full", "offload": "optimizer+gradients+weights"}
    held = roofcast.memory("qwen3-14b", recompute="full", **job)
    assert held.fits and 128 * GIB < held.host_bytes < 480e9
    too_large = roofcast.memory("qwen3-32b", recompute="full", **job)
    assert not too_large.fits and 480e9 < too_large.host_bytes < 1024 * GIB


def test_train_lists_a_tight_layout_that_the_user_gave():
    job = {"gpu": "h100", "framework": "deepspeed", "method": "full", "dp": 8, "zero": 3}
    job |= {"global_batch": 64, "micro_batch": 1, "recompute": "none"}
    are_likely = set()
    for seq_len in range(6144, 8704, 256):  # from a job that fits to one that does not
        sized = roofcast.memory("llama-3.1-8b", seq_len=seq_len, **job)
        is_likely = sized.oom_chance <= 0.5
        if sized.verdict == "tight" and is_likely not in are_likely:
            are_likely.add(is_likely)
            plan = roofcast.train("llama-3.1-8b", gpus=8, seq_len=seq_len, **job)
            (listed,) = plan.options if is_likely else plan.alternatives
            assert (listed.verdict, listed.oom_chance) == ("tight", pytest.approx(sized.oom_chance))
    assert are_likely == {True, False}


def test_an_unknown_tier_is_refused_by_name():
    with pytest.raises(roofcast.InputError, match="'tape'"):
        roofcast.train("llama-3.1-8b", gpu="h100", gpus=8, offload="optimizer:tape", **STEP)


def test_of_tight_layouts_one_with_room_to_spare_is_preferred():
    job = {"gpu": "h100", "framework": "deepspeed", "zero": 3, "recompute": "full"}
    job |= {"offload": "none", "seq_len": 2048, "global_batch": 16}
    sizes = {
        batch: roofcast.memory("llama-3.1-8b", train="full", dp=8, batch=batch, **job)
        for batch in (1, 2)
    }
    scale = 0.99 * sizes[1].peak_bytes_high / sizes[1].capacity_bytes
    assert sizes[2].peak_bytes_low < scale * sizes[2].capacity_bytes  # so both are tight
    best = roofcast.train("llama-3.1-8b", gpus=8, scale_memory=scale, **job).options[0]
    assert (best.micro_batch, best.verdict) == (1, "tight")


def test_no_narrower_type_is_advised_where_the_engine_refuses_it():
    answer = roofcast.memory("gemma-3-12b", gpu="t4", tp=4, context=1024)
    assert answer.weight_dtype == "fp32" and answer.changes
    assert not any("weight_dtype" in change.options for change in answer.changes)


def test_training_offloads_nothing_from_unified_memory():
    job = {"gpu": "gb10", "seq_len": 4096}
    plan = roofcast.train("llama-3.1-8b", **job, gpus=1, global_batch=64, host_memory="256GiB")
    assert not plan.options and "host" not in str(plan)


def test_llama_cpp_is_advised_no_more_gpus_than_one_machine_has():
    answer = roofcast.memory(
        "deepseek-v3", gpu="rtx-4090", engine="llama.cpp", weight_dtype="q4_k_m", context=8192
    )
    assert all(c.options.get("tp", 1) * c.options.get("pp", 1) <= 8 for c in answer.changes)
