from functools import cache

import numpy as np
import pytest

import roofcast
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.hardware.devices import load_device
from roofcast.models.records.calibration import load_calibration
from roofcast.models.scenarios.training import parse_training_options
from roofcast.models.training.job import Training
from roofcast.models.training.rollout import Rollout
from roofcast.planners.memory.generator import Generator
from roofcast.planners.training.question import read_question
from roofcast.planners.training.rollouts import generation

LLAMA = "llama-3.1-8b"
PARAMETERS = 8_030_261_248
TRAINER = {
    "objective": "grpo",
    "framework": "transformers",
    "gpu": "h100-sxm",
    "gpus": 8,
    "seq_len": 2048,
    "completion_tokens": 1536,
    "global_batch": 240,
    "micro_batch": 2,
    "recompute": "full",
    "zero": 3,
}
SERVER = {"rollout_gpus": 2, "rollout_tp": 1}


@cache
def plan(**options):
    return roofcast.train(LLAMA, **TRAINER | options)


def best(**options):
    return plan(**options).options[0]


def generator(completions, gpus=1, **options):
    job = Training(objective="grpo", context=2048, completion_tokens=1536, global_batch=completions)
    rollout = Rollout(rollout="server", **options)
    device = load_device("h100-sxm")
    return Generator(load_model(LLAMA), job, rollout, device, gpus, load_calibration(None))


def test_lengths_keep_their_mean_and_have_a_tail_up_to_the_limit():
    lengths = generation.batch_workload(generator(512, mean_completion_tokens=400)).output_tokens
    assert (lengths.mean(), lengths.max()) == (400, 1536)
    assert np.median(lengths) < 350


def test_generation_takes_what_simulate_gives_for_the_same_batch():
    own = best(**SERVER, num_generations=1, mean_completion_tokens=1536).rollout
    served = roofcast.simulate(
        LLAMA,
        gpu="h100-sxm",
        replicas=2,
        requests=240,
        input_tokens=512,
        output_tokens=1536,
        context=2048,
        max_num_seqs=120,
        memory_fraction=0.9,
        confidence=50,
    )
    assert own.kv_pool_tokens == served.kv_pool_tokens
    assert own.phase_s["generation"] == pytest.approx(served.e2e_s["p99"], rel=0.01)


def test_the_longest_completion_reads_the_weights_for_each_of_its_tokens():
    batch = generation.Generation(generator(256, 8, mean_completion_tokens=400))
    least_s = 1536 * 2 * (PARAMETERS - 128256 * 4096) / 3.35e12
    assert least_s < batch.time_s < 2 * least_s


def test_a_prompt_is_computed_about_once_for_its_group():
    batch = generation.Generation(generator(256, 4))
    assert 5 / 8 < batch.run.metrics.cached_tokens.mean() / 512 <= 7 / 8


def test_the_busiest_replicas_stand_for_a_large_batch(monkeypatch):
    some = generation.Generation(generator(8192, 32))
    monkeypatch.setattr(generation, "_ENOUGH_COMPLETIONS", 8192)
    whole = generation.Generation(generator(8192, 32))
    assert len(some.run.workload) < len(whole.run.workload) == 8192
    assert some.time_s == pytest.approx(whole.time_s, rel=0.02)
    assert some.power_w == pytest.approx(whole.power_w, rel=0.05)


def test_phases_add_up_in_turn_and_overlap_one_step_off_policy():
    in_turn, overlapped = (best(**SERVER, rollout_async=each) for each in (False, True))
    generating_s, scoring_s, update_s, sync_s = in_turn.rollout.phase_s.values()
    assert in_turn.step_s == pytest.approx(generating_s + scoring_s + update_s + sync_s)
    assert overlapped.step_s == pytest.approx(max(generating_s, scoring_s + update_s) + sync_s)
    for option in (in_turn, overlapped):
        assert sum(option.time_s.values()) == pytest.approx(option.step_s)
        assert option.step_s_low < option.step_s < option.step_s_high
        assert "a whole GRPO iteration" in option.certainty.unchecked
    assert sync_s > 2 * 2 * PARAMETERS / 450e9  # a gather and a broadcast over NVLink


def test_the_update_is_a_step_of_the_trainers_and_scoring_a_quarter_of_it():
    # Nearly the whole sequence has logits, and recomputation makes a step four forward passes.
    lengths = {"completion_tokens": 2047, "mean_completion_tokens": 2047, "reference": "none"}
    phase_s = best(**SERVER, **lengths).rollout.phase_s
    plain = best(objective="sft", completion_tokens=None, gpus=6, loss="tiled")
    assert phase_s["update"] == pytest.approx(plain.step_s, rel=0.05)
    assert phase_s["scoring"] == pytest.approx(plain.step_s / 4, rel=0.25)


def test_a_batch_is_generated_and_scored_once_for_all_its_passes():
    once, twice = (best(**SERVER, rollout_epochs=epochs).rollout for epochs in (1, 2))
    assert twice.phase_s == pytest.approx(once.phase_s | {"update": 2 * once.phase_s["update"]})
    assert best(**SERVER, rollout_epochs=2).step_s == pytest.approx(twice.iteration_s / 2)


def test_all_the_gpus_are_paid_for_and_only_real_tokens_count():
    option = best(**SERVER, tokens=10**9)
    assert (option.rollout.trainer_gpus, option.dp) == (6, 6)
    assert option.usd_per_hour == best(objective="sft", completion_tokens=None).usd_per_hour
    steps = 10**9 / (240 * (512 + 768))
    assert option.run.gpu_hours == pytest.approx(8 * steps * option.step_s / 3600, rel=0.01)
    assert 8 * 70 < option.power_w < 8 * 700


def test_the_search_finds_the_best_split():
    each_s = {n: best(rollout_async=True, rollout_gpus=n).step_s for n in (2, 3, 4, 5)}
    found = best(rollout_async=True)
    assert (found.rollout.gpus, found.step_s) == min(each_s.items(), key=lambda pair: pair[1])


def test_shared_gpus_are_listed_beside_a_split_and_nothing_goes_off_policy_unasked():
    shared, split, *_ = plan().options
    assert (shared.rollout.place, split.rollout.place) == ("colocate", "server")
    assert not split.rollout.is_async
    assert split.rollout.command.startswith("vllm serve")
    assert shared.step_s == min(best(rollout="colocate", rollout_tp=n).step_s for n in (1, 2, 4, 8))


def test_a_saved_option_repeats_and_memory_agrees_with_it(tmp_path):
    for option in plan().options[:2]:
        (path := tmp_path / "job.toml").write_text(option.scenario)
        again = roofcast.train(path).options[0]
        assert (again.step_s, again.rollout) == (option.step_s, option.rollout)
    option = best()
    job = {key: TRAINER[key] for key in TRAINER.keys() - {"gpus"}}
    sized = roofcast.memory(
        LLAMA,
        **job,
        train="full",
        dp=8,
        rollout_tp=option.rollout.tp,
        rollout_sleep=option.rollout.sleeps,
        rollout_memory_fraction=option.rollout.memory_fraction,
    )
    assert (sized.peak_bytes, sized.verdict) == (option.peak_bytes, "fits")


def test_the_trainers_own_model_generates_where_no_engine_fits():
    small = {"gpus": 1, "method": "qlora", "zero": 0, "micro_batch": 1, "global_batch": 8}
    assert best(**small, gpu="t4").rollout.place == "generate"
    refused = plan(**small, gpu="t4", rollout="colocate")
    assert not refused.options
    assert "to start the engine" in refused.message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rollout_gpus": 8}, "leaves none to train"),
        ({"rollout_gpus": 1}, "No split of 8 GPUs"),
        ({"rollout_tp": 3}, "--rollout-tp 3 does not divide"),
        ({"other_gpus": 8, "other_gpu": "a100", "gpus": 16}, "not modelled for GRPO"),
        ({"objective": "dpo", "completion_tokens": None, "rollout_tp": 2}, "--objective grpo"),
    ],
)
def test_impossible_splits_are_refused(options, message):
    with pytest.raises(roofcast.InputError, match=message):
        plan(**options)


def test_a_data_set_of_prompts_gives_the_lengths_and_the_steps(tmp_path):
    (path := tmp_path / "prompts.csv").write_text("prompt_tokens\n" + "100\n300\n" * 30)
    option = best(**SERVER, dataset=str(path), rollout_epochs=2, remove_padding=True)
    steps = 2 * 60 * 8 / 240
    assert option.run.tokens == pytest.approx(steps * 240 * (200 + 768))
    assert option.run_s == pytest.approx(steps * option.step_s, rel=0.01)
    same = best(**SERVER, mean_prompt_tokens=200, rollout_epochs=2, remove_padding=True)
    assert option.step_s == pytest.approx(same.step_s, rel=0.01)


@pytest.mark.parametrize("options", [{}, {"remove_padding": True, "rollout_epochs": 4}])
def test_the_bound_that_prunes_gpus_lies_below_a_step(options):
    question = read_question(parse_training_options({"model": LLAMA, **TRAINER, **options}), None)
    gpu_s = 8 * best(**options).step_s
    assert 0.2 * gpu_s < question.search(question.values).kernels_gpu_s() < gpu_s


def test_an_engine_spans_nodes_if_one_cannot_hold_it():
    job = {"gpus": 32, "global_batch": 32, "micro_batch": 1, "rollout": "colocate"}
    found = roofcast.train("llama-3.1-405b", **TRAINER | job, method="qlora", top=1)
    assert found.options[0].rollout.tp == 16


@pytest.mark.parametrize("gpus", [1, 8])
def test_the_bound_that_prunes_gpus_is_below_an_iteration_and_near_it(gpus):
    job = {"model": LLAMA, "objective": "grpo", "method": "lora", "gpu": "h200", "gpus": gpus}
    question = read_question(parse_training_options(job | {"global_batch": 32 * gpus}), None)
    search = question.search(question.values)
    assert 0.4 < search.kernels_gpu_s() / (gpus * search.fastest()[0].step_s) < 1
