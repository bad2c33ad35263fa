import json

import pytest

import roofcast
from roofcast.models.base.units import GIB

LLAMA = "llama-3.1-8b"
WEIGHTS_BYTES = 2 * 8_030_261_248
KV_TOKEN_BYTES = 2 * 32 * 8 * 128 * 2  # keys and values, layers, heads, their width, bf16
JOB = {
    "train": "lora",
    "objective": "grpo",
    "gpu": "h100-sxm",
    "context": 2048,
    "completion_tokens": 1024,
    "recompute": "full",
    "global_batch": 64,
}


def grpo(model=LLAMA, **options):
    return roofcast.memory(model, **JOB | options)


def engine_bytes(answer):
    return sum(answer.at_peak[part] for part in ("engine_weights", "kv_cache", "engine_overhead"))


def test_an_engine_that_stays_awake_adds_its_whole_share_to_the_update():
    alone = grpo(rollout="server")
    beside = grpo(rollout="colocate", rollout_memory_fraction=0.4)
    assert beside.peak_phase == "update"
    assert engine_bytes(beside) == pytest.approx(0.4 * beside.capacity_bytes, rel=0.01)
    assert beside.phase_bytes["update"] - alone.phase_bytes["update"] == pytest.approx(
        engine_bytes(beside)
    )


def test_its_pool_is_that_of_a_server_with_the_same_settings():
    beside = grpo(rollout_memory_fraction=0.4)
    server = roofcast.memory(
        LLAMA,
        gpu="h100-sxm",
        context=2048,
        memory_fraction=0.4,
        max_num_seqs=64,
        max_batched_tokens=4096,
    )
    assert beside.kv_pool_tokens == server.kv_pool_tokens > 0


def test_an_engine_that_sleeps_meets_only_the_trainers_states():
    awake, asleep = (grpo(rollout_memory_fraction=0.6, rollout_sleep=s) for s in (False, True))
    assert asleep.peak_phase == "generation"
    assert "activations" not in asleep.at_peak
    assert awake.phase_bytes["update"] - asleep.phase_bytes["update"] > 0.55 * awake.capacity_bytes


def test_states_that_wait_on_the_host_leave_the_gpu_during_generation():
    job = {"train": "full", "dp": 8, "zero": 3, "rollout_sleep": True}
    kept = grpo(**job, rollout_memory_fraction=0.7)
    moved = grpo(**job, rollout_memory_fraction=0.7, rollout_offload="optimizer")
    states_bytes = 12 * WEIGHTS_BYTES / 2  # two moments and a master copy
    saved_bytes = kept.phase_bytes["generation"] - moved.phase_bytes["generation"]
    assert saved_bytes == pytest.approx(states_bytes / 8, rel=0.15)
    assert states_bytes <= moved.host_bytes < 1.3 * states_bytes


def test_with_no_engine_a_ranks_whole_batch_has_a_cache_and_shards_are_gathered():
    answer = grpo(global_batch=1024, dp=8, zero=3, context=1100)
    assert answer.peak_phase == "generation"
    assert answer.at_peak["kv_cache"] == 1024 // 8 * 1100 * KV_TOKEN_BYTES
    assert answer.at_peak["buffers"] == WEIGHTS_BYTES
    assert "--rollout colocate" in answer.warnings[-1]


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"rollout_memory_fraction": 0.15}, "rollout_memory_fraction"),
        ({"model": "llama-3.1-70b", "train": "qlora", "rollout": "server"}, "rollout_tp"),
    ],
)
def test_an_engine_that_does_not_start_does_not_fit_and_the_advice_cures_it(options, cure):
    answer = grpo(**options)
    assert (answer.verdict, answer.engine_starts, answer.max_batch) == ("does not fit", False, 0)
    assert list(answer.changes[0].options) == [cure]
    cured = grpo(**options | answer.changes[0].options)
    assert (cured.verdict, cured.engine_starts) == ("fits", True)


def test_sleep_is_advised_where_the_update_and_the_engine_fit_only_in_turn():
    answer = grpo(rollout_memory_fraction=0.6, batch=8)
    assert answer.verdict != "fits"
    assert "--rollout-sleep" in [change.text for change in answer.changes]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "sft", "completion_tokens": None, "rollout": "server"}, "--objective grpo"),
        ({"rollout": "generate", "rollout_tp": 2}, "--rollout-tp cannot go with --rollout gen"),
        ({"rollout_sleep": True, "rollout_gpus": 2}, "cannot go with one --rollout"),
        ({"rollout_tp": 2}, "does not divide the 1 GPU"),
        ({"rollout_engine": "tgi"}, "vllm"),
        ({"mean_completion_tokens": 2000}, "--completion-tokens that is no less"),
        ({"rollout_batch": 32}, "less than the --global-batch"),
        ({"num_generations": 6}, "does not divide the 64 completions"),
    ],
)
def test_options_that_contradict_each_other_are_refused(options, message):
    with pytest.raises(roofcast.InputError, match=message):
        grpo(**options)


def test_the_peak_that_a_user_of_trl_reported(shared):
    reports = json.loads((shared / "faults" / "reports.json").read_text())
    (report,) = (each for each in reports if "grpo" in each["args"])
    answer = roofcast.memory(
        shared / report["args"][1],
        train="full",
        objective="grpo",
        batch=4,
        seq_len=3072,
        gpu="a100-sxm-80gb",
    )
    assert answer.peak_bytes / GIB == pytest.approx(report["right"] / GIB, rel=report["tolerance"])


def test_a_completion_that_is_assumed_or_cut_is_named():
    assert "up to 1,024 of" in grpo(rollout="server", completion_tokens=None).warnings[0]
    assert "cut to 2,047" in grpo(rollout="server", completion_tokens=4096).warnings[0]
    assert not grpo(rollout="server").warnings
