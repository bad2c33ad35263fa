import json
from collections import defaultdict

import pandas as pd
import pytest

import roofcast
from roofcast.models.scenarios.serving import read_scenario, scenario_from_options

# The figure that each example's own design improves on its comparison, or `+` if it raises it.
CLAIMS = {
    "+tpot_ms": "adapters recurrent-state disaggregation-loses split-gpu",
    "+ttft_ms": "reserved-kv static-batches eviction priorities",
    "ttft_ms": "cache-tiers conversations expert-parallel kv-offload kv-window mixed-pools "
    "prefix-caching prefix-router pipeline context-parallel",
    "tpot_ms": "attention-in-storage cpu-layers deltas disaggregation-wins expert-offload kv-budget "
    "low-bit-kv nano-batches samples shared-sms sparse-reads speculation swap virtual-kv "
    "weight-offload faster-memory rewired-links unified-memory pooled-memory",
    "itl_ms": "token-budget",
}
FIGURES = {name: figure for figure, names in CLAIMS.items() for name in names.split()}


EXAMPLES = [example for example in roofcast.list_examples() if example["command"] == "simulate"]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example["name"])
def test_each_example_shows_what_it_says(run, example):
    command, figure = f"simulate example:{example['name']} --json", FIGURES[example["name"]]
    own, other = run(command).json, run(command, example["compare_with"]).json
    assert own["warnings"] == other["warnings"] == []
    rank = "p99" if example["name"] in ("priorities", "token-budget") else "mean"
    ours, theirs = (answer[figure.lstrip("+")][rank] for answer in (own, other))
    assert ours > theirs if figure.startswith("+") else ours < theirs


def test_disaggregation_wins_once_and_loses_once_and_the_output_says_why(run):
    def both(name):
        command = f"simulate example:disaggregation-{name}"
        outcomes = (run(command), run(command, "--prefill-replicas 0 --replicas 4"))
        assert len({outcome.out.partition(":")[0] for outcome in outcomes}) == 1  # the same GPUs
        return [" ".join(outcome.out.split()) for outcome in outcomes]

    apart, together = both("wins")
    assert "Meets the targets" in apart
    assert "Misses TPOT" in together and "in steps with other requests' prefills" in together
    for budget in (256, 512, 1024, 2048):  # no token budget rescues one pool
        options = {"prefill_replicas": 0, "replicas": 4, "max_batched_tokens": budget}
        assert not roofcast.simulate("example:disaggregation-wins", **options).meets_targets
    apart, together = both("loses")
    assert "Misses TPOT" in apart and "the prefill pool idles" in apart
    assert "Meets the targets" in together


def test_a_printed_example_is_a_scenario(run, write):
    path = write("mine.toml", run("examples cache-tiers").out)
    assert roofcast.simulate(path) == roofcast.simulate("example:cache-tiers")


def test_every_kind_of_setting_survives_a_scenario_file(write):
    options = {"model": "mixtral-8x7b", "gpu": "h100", "workload": "assistant", "rate": 1}
    options |= {"tp": 2, "attention_dp": 2, "turns": 2, "prefix_caching": False, "kv_window": "4k"}
    options |= {"tiers": {"nvme": {"link_gb_s": 14}}, "prefill_replicas": 2, "prefill_gpu": "a100"}
    options |= {"draft_tokens": 2, "acceptance": 0.5, "adapters": 3, "delta_dtype": "int4"}
    scenario = scenario_from_options(options)
    assert read_scenario(write("all.toml", scenario.to_toml({})), {}) == scenario


@pytest.fixture(scope="module")
def mixed():
    return roofcast.simulate("example:mixed-pools", ttft="300ms")


def test_goodput_counts_the_requests_that_meet_every_target(mixed):
    table = mixed.per_request()
    assert (table.met_targets == (table.ttft_ms <= 300)).all()
    assert 0.5 < mixed.met_share == table.met_targets.mean() < 1
    assert mixed.goodput_per_s == pytest.approx(10 * mixed.met_share, rel=0.03)


def test_the_load_over_time_obeys_littles_law():
    run = roofcast.simulate("llama-3.1-8b", gpu="l40s", workload="chat", requests=300)
    requests, load = run.per_request(), run.over_time(50)
    step_s = load.time_s[1]
    assert load.completions_per_s.sum() * step_s == pytest.approx(300)
    assert load.output_tokens_per_s.sum() * step_s == pytest.approx(requests.output_tokens.sum())
    inside_s = (requests.e2e_s - requests.front_end_s).sum()
    assert (load.waiting + load.running).sum() * step_s == pytest.approx(inside_s)


def test_the_timeline_nests_as_perfetto_needs(mixed, tmp_path):
    mixed.save_timeline(tmp_path / "run.json")
    events, tracks = (
        json.loads((tmp_path / "run.json").read_text())["traceEvents"],
        defaultdict(list),
    )
    for event in events:
        if event["ph"] == "X":
            tracks[event["tid"]].append((event["ts"], -event["dur"]))
    assert {"prefill", "decode", "handover", "cache", "request 7"} <= {e["name"] for e in events}
    for spans in tracks.values():
        open_until = []
        for start, minus_length in sorted(spans):
            open_until = [end for end in open_until if end > start]
            assert minus_length <= 0 and all(start - minus_length <= end for end in open_until)
            open_until.append(start - minus_length)


def test_the_command_writes_its_tables(run, tmp_path):
    paths = [tmp_path / name for name in ("requests.csv", "load.csv")]
    outcome = run("simulate example:swap --json --per-request", paths[0], "--over-time", paths[1])
    assert pd.read_csv(paths[0]).e2e_s.mean() == pytest.approx(outcome.json["e2e_s"]["mean"])
    assert pd.read_csv(paths[1]).kv_share.max() > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--acceptance 0.5", "does nothing without --draft-tokens"),
        ("--draft-tokens 3", "without --acceptance"),
        ("--prefill-tp 2", "does nothing without --prefill-replicas"),
        ("--prefill-replicas 1 --prefill-sm-share 0.5", "do not go together"),
        ("--prefill-replicas 1 --prefill-gpu h10O", "In the prefill pool"),
        ("--kv-offload-share 2", "--kv-offload-share 2"),
        ("--eviction fifo", "lru"),
        ("--attention-dp 2", "has no experts"),
        ("--shared-prefix-tokens 9000", "exceeds the mean prompt"),
        ("--samples 64 --max-num-seqs 8", "lower --samples"),
        ("--timeline /no/such/run.json", "cannot be written"),
    ],
)
def test_a_design_that_makes_no_sense_gets_one_message(run, options, message):
    outcome = run("simulate llama-3.1-8b --gpu h100 --workload chat --rate 1", options)
    assert outcome.status == 2 and message in outcome.err and outcome.err.count("\n") == 1
