import itertools
import json
import math
import shlex

import numpy as np
import pytest

import roofcast
from roofcast.estimators.training.campaign import SteadyState, best_interval_s, whole_run
from roofcast.models.training.campaign import Campaign

GIB = 2**30
SMALL = "train llama-3.1-8b --gpu rtx-4090 --gpus 1 --seq-len 2048 --global-batch 16"
NODES = {"model": "llama-3.1-8b", "gpu": "a100", "gpus": 16, "seq_len": 4096, "global_batch": 32}
# The figure that each example's own setting lowers against its comparison, or with `+` raises.
CLAIMS = {
    "peak_bytes": "context contrastive dora experts factored-weights forward-only host-offload "
    "local-losses low-rank-activations low-rank-optimizer masked-optimizer paged-optimizer qlora "
    "sqrt-recompute tensor tiled-loss zero dpo",
    "+peak_bytes": "gpipe",
    "step_s": "activation-offload drive-offload fp8 hierarchical mixed-gpus mixed-networks pipeline "
    "split-update grpo grpo-split",
    "days": "budget whole-run",
}
FIGURES = {f"train-{name}": figure for figure, names in CLAIMS.items() for name in names.split()}
EXAMPLES = [example for example in roofcast.list_examples() if example["command"] == "train"]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example["name"])
def test_each_example_shows_what_it_says(run, example):
    command, figure = f"train example:{example['name']} --json", FIGURES[example["name"]]
    options = [run(command, more).json["options"][0] for more in ("", example["compare_with"])]
    ours, theirs = ((option | (option["run"] or {}))[figure.lstrip("+")] for option in options)
    assert ours > theirs if figure.startswith("+") else ours < theirs
    assert run(f"train example:{example['name']}").status == 0


@pytest.fixture(scope="module")
def plan():
    return roofcast.train(**NODES)


def test_the_search_finds_what_simulating_every_layout_does(plan):
    times_s, grid = [], itertools.product((1, 2, 4), (1, 2, 4), (1, 2), (1, 2), (1, 4), (1, 3))
    for layout in grid:
        fixed = dict(
            zip(("tp", "pp", "cp", "micro_batch", "virtual_stages", "zero"), layout, strict=True)
        )
        try:
            found = roofcast.train(**NODES, **fixed, offload="none", top=1).options
        except roofcast.InputError:
            continue
        times_s += [option.step_s for option in found if option.verdict == "fits"]
    assert len(times_s) > 40
    assert plan.options[0].step_s <= 1.01 * min(times_s)


def test_an_options_scenario_repeats_it_and_its_parts_add_up(plan, write):
    for option in plan.options:
        (again,) = roofcast.train(write("job.toml", option.scenario)).options
        assert (again.step_s, again.peak_bytes) == (option.step_s, option.peak_bytes)
        assert sum(option.time_s.values()) == pytest.approx(option.step_s)
        assert sum(option.at_peak.values()) == pytest.approx(option.peak_bytes)
        assert option.dp * option.tp * option.pp * option.cp == 16 and 0.3 < option.mfu < 0.75


def test_memory_agrees_with_train(plan):
    best = roofcast.train(**NODES, framework="deepspeed", top=1).options[0]
    job = {
        key: getattr(best, key) for key in ("dp", "zero", "shard_group", "recompute", "micro_batch")
    }
    job |= {"framework": "deepspeed", "offload": best.offload, "global_batch": 32}
    sized = roofcast.memory("llama-3.1-8b", gpu="a100", train="full", seq_len=4096, **job)
    assert sized.peak_bytes == best.peak_bytes


def test_126_layers_run_on_16_stages():
    job = {"gpu": "h200", "gpus": 1024, "seq_len": 4096, "global_batch": 512, "tp": 8, "pp": 16}
    best = roofcast.train("llama-3.1-405b", **job, virtual_stages=1).options[0]
    assert best.stage_layers == [7, *[8] * 14, 7]
    words = shlex.split(best.settings)
    assert words[words.index("--pipeline-model-parallel-layout") + 1] == "Et*7|(t*8|)*14t*7,L"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("llama-3.1-8b --gpus 24 --tp 3", "Use 2 or 4"),
        ("mixtral-8x7b --gpus 48 --ep 3", "Use 2 or 4"),
        ("llama-3.1-8b --gpus 8 --ep 2", "has no experts"),
        ("llama-3.1-8b --gpus 8 --dp 8 --micro-batch 4", "Use 3 or 6"),
        ("llama-3.1-8b --gpus 8 --pp 3", "Use 2 or 4"),
        ("llama-3.1-8b --gpus 7 --tp 1 --pp 1", "or --global-batch 42 or 49"),
        ("llama-3.1-8b --gpus 8 --dp 2 --tp 1 --pp 1 --cp 1", "Use 8"),
        ("llama-3.1-8b --gpus 8 --pp 2 --virtual-stages 1 --stage-layers 10,10", "Give 32 layers"),
        ("llama-3.1-8b --gpus 8 --offload optimiser", "optimizer, weights"),
        ("llama-3.1-8b --gpus 8 --host-memory 192", "with the unit"),
        ("llama-3.1-8b --gpus 8 --checkpointing blocking", "without --tokens"),
        ("llama-3.1-8b --gpus 8 --tokens 1T --gpu-mtbf 1h --restart 9h", "never reach"),
        ("llama-3.1-8b --gpus 8 --other-gpus 8", "leaves none"),
        ("llama-3.1-8b --gpus 37", "Use --gpus 24; or --global-batch 37 or 74"),
        ("llama-3.1-8b --gpus 8 --dtype nvfp4", "does not compute in nvfp4"),
        ("llama-3.1-8b --gpus 8 --lora-rank 64", "are for adapters"),
        ("llama-3.1-8b --other-gpus 2", "Give one --gpu, and --gpus"),
        ("example:swap", "describes serving"),
    ],
)
def test_a_layout_that_does_not_divide_is_refused_with_the_nearest(run, options, message):
    outcome = run("train", options, "--gpu h100 --seq-len 4096 --global-batch 48")
    assert outcome.status == 2 and message in outcome.err and outcome.err.count("\n") == 1


def test_one_small_gpu_offloads_and_states_the_host_memory(run):
    best = run(SMALL, "--host-memory 192GiB --json").json["options"][0]
    assert best["method"] == "full" and best["peak_bytes"] < 23.5 * GIB
    assert 8.03e9 * 14 < best["host_bytes"] < 192 * GIB and best["drive_bytes"] == 0
    assert json.loads(best["settings"])["zero_optimization"]["offload_optimizer"]["device"] == "cpu"


def test_with_too_little_host_memory_each_named_change_works(run):
    outcome = run(SMALL, "--host-memory 32GiB --json")
    assert outcome.status == 1 and "32.0 GiB" in outcome.json["message"]
    changes = outcome.json["changes"]
    assert {"host_memory", "drive", "gpus"} < {key for each in changes for key in each["options"]}
    for change in changes:
        assert run(SMALL, "--host-memory 32GiB", change["text"]).status == 0
    lossy = run(SMALL, "--host-memory 32GiB --try-lossy --json").json
    assert lossy["learning_changed_by"] == next(c["text"] for c in changes if c["alters_results"])


def test_a_fixed_job_gets_the_verdict_of_memory_and_is_listed_unless_it_cannot_fit():
    job = {"gpu": "h100", "global_batch": 4, "micro_batch": 4, "offload": "none", "zero": 0}
    job |= {"framework": "transformers", "recompute": "full"}
    seen = set()
    for seq_len in (2048, *range(6144, 12288, 768), 16384):
        sized = roofcast.memory("llama-3.2-3b", train="full", seq_len=seq_len, **job)
        if (case := (sized.verdict, sized.fits)) in seen:
            continue
        seen.add(case)
        plan = roofcast.train("llama-3.2-3b", gpus=1, seq_len=seq_len, **job)
        listed = [(each.verdict, each.oom_chance) for each in plan.options or plan.alternatives]
        expected = [(sized.verdict, pytest.approx(sized.oom_chance))]
        assert listed == expected * (sized.verdict != "does not fit")
        assert bool(plan.options) == sized.fits != bool(plan.changes)
    assert len(seen) == 4


def test_no_stage_of_an_expert_model_is_overlooked():
    job = {"gpu": "h200", "seq_len": 4096, "global_batch": 1024, "top": 1}
    layout = {"tp": 1, "pp": 16, "ep": 8, "micro_batch": 1, "zero": 1, "recompute": "full"}
    plan = roofcast.train("deepseek-v3", **job, **layout, gpus=256, offload="none")
    assert plan.options[0].peak_bytes > 671e9 * 16 / 256


def test_fp8_gains_no_more_than_its_peak_does():
    job = {
        "gpu": "h100",
        "gpus": 64,
        "seq_len": 4096,
        "global_batch": 256,
        "tp": 1,
        "pp": 4,
        "ep": 8,
    }
    wide, narrow = (
        roofcast.train("mixtral-8x7b", **job, micro_batch=1, recompute="full", dtype=dtype).options[
            0
        ]
        for dtype in ("bf16", "fp8")
    )
    assert 1 < wide.time_s["products"] / narrow.time_s["products"] < 2.2


def test_stages_on_slower_gpus_get_fewer_layers():
    mixed = {"gpu": "h100", "other_gpus": 8, "other_gpu": "a100", "split_by": "stages", "pp": 2}
    uneven, even = (
        roofcast.train(**NODES | mixed, virtual_stages=1, even_split=flag).options[0]
        for flag in (False, True)
    )
    assert uneven.stage_layers[0] > 2 * uneven.stage_layers[1] and uneven.step_s < even.step_s


def test_the_best_interval_is_youngs_when_failures_are_rare():
    assert best_interval_s(10, 1e-7) == pytest.approx(math.sqrt(2 * 10 / 1e-7), rel=1e-3)


def test_a_runs_length_is_that_of_drawn_failures():
    steady = SteadyState(1000, 125, 1e6, 1e17, 5e5, 2000, 1e12, 1e13)
    settings = {"checkpointing": "blocking", "storage_gb_s": 10, "gpu_mtbf": 2000 * 3600}
    run = whole_run(Campaign(tokens=2e13, **settings), steady)
    rng, wall_s = np.random.default_rng(0), 0.0
    for _ in range(round(2e7 / run.checkpoint_every_s)):
        needed_s = segment_s = run.checkpoint_every_s + run.checkpoint_stall_s
        while (failure_s := rng.exponential(7200)) < needed_s:
            wall_s, needed_s = wall_s + failure_s, 600 + 100 + segment_s
        wall_s += needed_s
    assert run.days == pytest.approx(wall_s / 86400, rel=0.015)
    assert run.usd == pytest.approx(run.gpu_hours * 2)
    for factor in (0.5, 2):
        every = {"checkpoint_every": factor * run.checkpoint_every_s}
        assert whole_run(Campaign(tokens=2e13, **settings, **every), steady).days > run.days
    bought = whole_run(Campaign(budget_usd=run.usd, **settings), steady)
    assert bought.tokens == pytest.approx(2e13)
    assert 6 * bought.optimal_parameters * bought.optimal_tokens == pytest.approx(2e7 * 1e17)


ROWS = "id,model,gpu,gpus,framework,zero,seq_len,micro_batch,global_batch,recompute\n" + "".join(
    f"{n},llama-3.2-3b,l40s,4,deepspeed,3,{1024 * n},2,32,full\n" for n in (1, 2, 3, 4)
)


def test_calibrating_on_a_few_slow_steps_moves_the_prediction(write, tmp_path):
    before = roofcast.predict("training", write("jobs.csv", ROWS))
    header, *lines = ROWS.splitlines()
    slow = [f"{line},{1.3 * row['step_s']}" for line, row in zip(lines, before, strict=True)]
    table = write("slow.csv", "\n".join([f"{header},measured_step_s", *slow]))
    (error,) = roofcast.calibrate(table, out=tmp_path / "own.json").errors
    assert error.before == pytest.approx(0.3 / 1.3, abs=0.01) and error.after < 0.1
    for row in before:
        assert row["step_s_low"] < row["step_s"] < row["step_s_high"]
        assert row["tokens_per_s_per_gpu"] == pytest.approx(
            8 * 1024 * int(row["id"]) / row["step_s"], rel=1e-4
        )


def test_memory_seeks_the_largest_micro_batch_only_among_those_that_a_job_may_have(write):
    config = {"model_type": "gpt2", "n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": 8}
    path = write("config.json", json.dumps(config | {"n_positions": 2**25}))
    memory = roofcast.memory(path, gpu="h100", train="full", context=1, global_batch=4 * 10**6)
    assert (memory.max_batch, memory.max_context) == (10**6, 2**24)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--weight-dtype nf4", "Full training cannot update"),
        ("--local-losses 17", "exceeds the 16 layers"),
        ("--optimizer-in-backward --micro-batch 1 --dp 8 --tp 1 --cp 1 --pp 1", "micro-batch"),
        ("--other-gpus 3 --tp 2 --cp 1 --pp 1 --split-by stages", "--other-gpus 3 is no multiple"),
        ("--tp 3 --pp 3 --cp 3", "--tp 3"),
    ],
)
def test_options_that_no_layout_can_take_are_named(run, options, message):
    outcome = run("train llama-3.2-1b --gpu h100 --gpus 8 --seq-len 512 --global-batch 64", options)
    assert outcome.status == 2 and message in outcome.err
