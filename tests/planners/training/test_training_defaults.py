"""One job has one peak in every command, and a job that cannot run never "fits"."""

import json

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import roofcast

GIB = 2**30
ADAPTERS = "--recompute full --framework transformers --json"
OFFLOADED = {"gpu": "h100", "train": "full", "offload": "optimizer+weights+gradients"}
FRAMEWORKS = ["megatron", "deepspeed", "torchtitan", "transformers", "nanotron", "generic"]


@settings(max_examples=30)
@given(
    job=st.fixed_dictionaries(
        {
            "model": st.sampled_from(["llama-3.2-1b", "llama-3.1-8b", "deepseek-v2-lite"]),
            "framework": st.sampled_from(FRAMEWORKS),
            "method": st.sampled_from(["full", "full", "lora", "qlora"]),
            "seq_len": st.sampled_from([1024, 4096]),
            "micro_batch": st.sampled_from([1, 2]),
            "recompute": st.sampled_from(["none", "selective", "full"]),
            "zero": st.sampled_from([0, 1, 2, 3, 3]),
            "dp": st.sampled_from([1, 4]),
            "tp": st.sampled_from([1, 1, 2]),
        },
        optional={
            "offload": st.just("optimizer"),
            "master_weights": st.just("none"),
            "loss": st.just("chunked"),
        },
    )
)
def test_train_memory_and_predict_give_one_peak(job, tmp_path_factory):
    job = job | {"gpu": "b300", "global_batch": 8, "pp": 1, "cp": 1, "ep": 1}
    gpus = job["dp"] * job["tp"]
    try:
        sized = roofcast.memory(**job)
    except roofcast.InputError:
        with pytest.raises(roofcast.InputError):
            roofcast.train(**job, gpus=gpus)
        return
    assume(sized.verdict == "fits")
    if job["tp"] > 1 and job["framework"] in ("deepspeed", "transformers"):
        with pytest.raises(roofcast.InputError, match="data parallelism alone"):
            roofcast.train(**job, gpus=gpus)  # It has no settings for that, which only it needs.
        return
    (option,) = roofcast.train(**job, gpus=gpus).options
    assert (option.peak_bytes, option.host_bytes) == (sized.peak_bytes, sized.host_bytes)
    table = tmp_path_factory.mktemp("jobs") / "jobs.csv"
    table.write_text(f"id,{','.join(job)}\n1,{','.join(map(str, job.values()))}\n")
    (row,) = roofcast.predict("memory", table)
    assert row["peak_device_gib"] == pytest.approx(sized.peak_bytes / GIB, rel=1e-4)  # five digits


def test_memory_takes_every_measured_job(shared_rows, shared_model):
    """They ran, so no rule may refuse them. Rows that differ only in their sizes count once."""
    keys = "framework method dtype weight_dtype optimizer zero recompute offload master_weights"
    keys = (*keys.split(), "optimizer_state", "grad_dtype", "loss", "attention")
    rows = {tuple(row[key] for key in keys): row for row in shared_rows("measured/memory.csv")}
    known = [row for row in rows.values() if row["framework"] in FRAMEWORKS]
    assert len(known) > 30
    for row in known:
        job = {key: row[key] or None for key in keys}
        assert roofcast.memory(shared_model(row["model"]), **job).peak_bytes > 0


@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_mxfp4_weights_are_trained_at_16_bits(run, method):
    outcome = run("memory gpt-oss-20b --gpu a100-40gb --train", method, ADAPTERS)
    assert outcome.status == 1 and outcome.json["weight_dtype"] == "bf16"
    assert outcome.json["weights_bytes"] > 2 * outcome.json["parameters"]


@pytest.mark.parametrize("more", ["", "--weight-dtype nf4"])
def test_bitsandbytes_leaves_experts_at_16_bits(run, more):
    command = f"memory qwen3-30b-a3b --gpu a100-40gb --train qlora --lora-targets q+k+v+o {more}"
    outcome = run(command, ADAPTERS)
    expert_weights = 48 * 128 * 3 * 2048 * 768
    assert outcome.status == 1 and outcome.json["weights_bytes"] > 2 * expert_weights
    assert run(command, ADAPTERS, "--quantised-experts").json["weights_bytes"] < expert_weights


def test_a_job_does_not_fit_if_its_host_does_not(run):
    job = OFFLOADED | {"model": "llama-3.1-70b", "recompute": "full"}
    answer = roofcast.memory(**job)
    assert (answer.verdict, answer.fits, answer.max_batch) == ("does not fit", False, 0)
    assert answer.peak_bytes < answer.capacity_bytes and answer.host_bytes > 16 * 70e9
    assert "host_memory" in answer.changes[0].options
    for change in answer.changes:
        assert roofcast.memory(**job | change.options).verdict == "fits", change.text
    with pytest.raises(roofcast.DoesNotFitError, match="host memory"):
        roofcast.require_fit(**job)
    command = "memory llama-3.1-70b --gpu h100 --train full --recompute full --offload"
    assert run(command, job["offload"]).status == 1
    assert run(command, job["offload"], "--host-memory 2TiB").status == 0


def test_offloaded_inference_needs_its_host_too():
    job = {"gpu": "rtx-4090", "context": 512, "weights_offload_share": 0.95}
    assert roofcast.memory("llama-3.1-70b", **job, host_memory="64GiB").verdict == "does not fit"
    assert roofcast.memory("llama-3.1-70b", **job, host_memory="256GiB").fits


def test_the_largest_batch_leaves_room_in_the_host():
    job = {"model": "llama-3.1-8b", "gpu": "h100", "train": "lora", "offload": "activations"}
    job |= {"host_memory": "48GiB", "loss": "fused_linear"}
    most = roofcast.memory(**job).max_batch
    assert roofcast.memory(**job, batch=most).verdict == "fits"
    assert roofcast.memory(**job, batch=most + 1).shortages


def test_offload_competes_on_time_and_a_small_host_is_named():
    job = {"model": "llama-3.1-8b", "gpu": "rtx-4090", "gpus": 8, "seq_len": 4096}
    job |= {"global_batch": 128, "top": 1, "framework": "megatron", "virtual_stages": 1}
    roomy = roofcast.train(**job, host_memory="512GiB")
    assert roomy.options[0].offload == "optimizer" and not roomy.changes
    small = roofcast.train(**job)
    (change,) = small.changes
    assert change.step_s < small.options[0].step_s / 1.5 and change.text in small.warnings[0]
    assert roofcast.train(**job | change.options).options[0].step_s <= change.step_s


def test_offload_wins_where_it_is_faster_than_a_layout_that_fits():
    job = {"model": "llama-3.1-8b", "gpu": "a100", "gpus": 2, "seq_len": 4096, "top": 1}
    job |= {"global_batch": 256, "framework": "megatron", "tp": 1, "pp": 1, "cp": 1}
    job |= {"scale_memory": 1.3}
    (plain,) = roofcast.train(**job, offload="none").options
    (best,) = roofcast.train(**job).options
    assert plain.verdict == "fits" and plain.recompute == "full"
    assert best.offload != "none" and best.step_s < 0.9 * plain.step_s


def test_a_layout_over_capacity_is_a_no_with_changes_that_fit():
    job = {"model": "llama-3.1-8b", "gpu": "h100", "gpus": 8, "framework": "deepspeed", "dp": 8}
    job |= {"seq_len": 12288, "global_batch": 64, "zero": 1, "micro_batch": 1, "recompute": "none"}
    job |= {"offload": "none", "loss": "fused_linear", "fused_ops": True}
    plan = roofcast.train(**job)
    sized = roofcast.memory(**{key: job[key] for key in job.keys() - {"gpus"}}, train="full")
    assert sized.verdict == "does not fit"
    assert not plan.options and f"{sized.peak_bytes / GIB:.1f} GiB" in plan.message
    assert {"recompute", "zero"} <= {key for each in plan.changes for key in each.options}
    for change in plan.changes:
        assert roofcast.train(**job | change.options).options, change.text


def test_where_no_one_change_is_enough_several_are_named_together():
    job = {"model": "phi-4", "gpu": "rtx-4090", "gpus": 2, "framework": "deepspeed", "zero": 1}
    job |= {"seq_len": 16384, "global_batch": 8, "micro_batch": 1, "recompute": "full"}
    change = roofcast.train(**job).changes[0]
    assert len(change.options) > 1 and not change.alters_results
    assert roofcast.train(**job | change.options).options


def test_deepspeed_holds_a_16_bit_master_copy_under_transformers():
    job = {"gpu": "h100", "gpus": 2, "seq_len": 2048, "global_batch": 16, "zero": 3}
    option = roofcast.train("llama-3.1-8b", **job, framework="transformers").options[0]
    precision = json.loads(option.settings)["bf16"]
    assert precision["bf16_master_weights_and_grads"] and precision["bf16_optimizer_states"]
    state_bytes = option.at_peak["master_weights"] + option.at_peak["optimizer"]
    assert state_bytes == pytest.approx(8.03e9 * 6 / 2, rel=1e-3)


def test_megatron_with_16_bit_gradients_takes_20_bytes_a_parameter():
    """The figure is that of Megatron's own table for its optimizers."""
    answer = roofcast.memory("llama-3.1-8b", train="full", framework="megatron", seq_len=16)
    tensors_bytes = answer.peak_bytes - answer.at_peak["overhead"]
    assert tensors_bytes == pytest.approx(20 * answer.parameters, rel=1e-3)


@pytest.mark.parametrize("objective", ["dpo", "grpo"])
@pytest.mark.parametrize("method", ["full", "lora"])
def test_post_training_gets_settings_that_have_its_loss(objective, method):
    job = {"gpu": "h100", "objective": objective, "seq_len": 1024, "global_batch": 16}
    plan = roofcast.train("llama-3.2-1b", gpus=2, method=method, top=1, **job)
    best = plan.options[0]
    assert f"trl.{objective.upper()}Config" in best.settings_code and not best.settings_omit
    assert ("master_weights" in best.at_peak) == (method == "full")
    assert any("--framework trl --loss tiled" in warning for warning in plan.warnings)


def test_adapters_are_searched_in_transformers_with_plain_data_parallelism_too():
    plan = roofcast.train("llama-3.2-1b", gpu="h100", gpus=2, method="lora")
    assert ("transformers", 0) in [(each.framework, each.zero) for each in plan.options]


def test_a_layout_that_likely_runs_out_of_memory_is_shown_but_is_no_option():
    job = {"gpu": "h100", "framework": "deepspeed", "seq_len": 8192, "global_batch": 64, "dp": 8}
    job |= {"zero": 3, "micro_batch": 1, "offload": "none"}
    sized = roofcast.memory("llama-3.1-8b", train="full", recompute="none", **job)
    scale = (sized.peak_bytes_low + sized.peak_bytes) / 2 / sized.capacity_bytes
    plan = roofcast.train("llama-3.1-8b", gpus=8, scale_memory=scale, **job)
    assert [each.recompute for each in (*plan.options, *plan.alternatives)] == ["full", "none"]
    assert len(plan.options) == 1 and "OOM" in str(plan)


def test_more_gpus_bring_a_larger_batch_if_each_has_just_one_micro_batch():
    job = {"gpu": "l4", "framework": "deepspeed", "zero": 3, "recompute": "full", "seq_len": 512}
    plan = roofcast.train("llama-3.1-8b", gpus=2, micro_batch=1, global_batch=2, **job)
    (more,) = (each for each in plan.changes if "global_batch" in each.options)
    assert more.options["gpus"] == more.options["global_batch"] and more.alters_results


def test_the_published_layout_of_llama_3_is_shown_though_it_is_tight():
    """It ran with TP 8, PP 16, sharded gradients and no recomputation (Grattafiori et al., 2024)."""
    job = {"gpu": "h100", "gpus": 16384, "seq_len": 8192, "global_batch": 2048}
    job |= {"tp": 8, "pp": 16, "dp": 128}
    for fixed in ({"zero": 2}, {"recompute": "none"}):
        plan = roofcast.train("llama-3.1-405b", **job, **fixed)
        best = min((*plan.options, *plan.alternatives), key=lambda each: each.step_s)
        assert (best.recompute, best.offload, best.verdict) == ("none", "none", "tight")
        assert best.mfu == pytest.approx(0.41, rel=0.15)


def test_a_deadline_is_not_met_with_a_layout_that_likely_runs_out_of_memory():
    job = {"gpu": "h100", "gpus": 16384, "seq_len": 8192, "global_batch": 2048, "tokens": "1T"}
    job |= {"tp": 8, "pp": 16, "dp": 128, "confidence": 50}
    free = roofcast.train("llama-3.1-405b", **job)
    safe, risky = free.options[0], free.alternatives[0]
    assert risky.oom_chance > 0.5 and risky.run.days < 0.9 * safe.run.days
    assert not roofcast.train("llama-3.1-405b", deadline=f"{0.95 * safe.run.days}d", **job).options


@pytest.mark.parametrize("degree", ["tp", "pp", "cp"])
def test_a_degree_of_zero_is_refused_by_name(degree):
    with pytest.raises(roofcast.InputError, match=f"--{degree}"):
        roofcast.train("llama-3.1-8b", gpu="h100", gpus=8, **{degree: 0})
