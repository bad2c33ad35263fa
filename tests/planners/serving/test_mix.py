import itertools
import math

import numpy as np
import pytest

import roofcast
from roofcast.planners.serving.mix_ilp import GpuLimit, cheapest_mix

QUESTION = "plan llama-3.1-8b --workload chat --ttft 3s --tpot 100ms --tp 1 --mix"
GPUS = "--gpu h100 --gpu l40s --no-disaggregate --no-cautious --top 1"


def can_carry(loads, rentals):
    """Of two classes: filling the kinds that are relatively best at the first one is optimal."""
    first_left, second = 1.0, 0.0
    for kind in np.argsort(loads[:, 0] / loads[:, 1]):
        taken = min(first_left, rentals[kind] / loads[kind, 0])
        first_left -= taken
        second += (rentals[kind] - taken * loads[kind, 0]) / loads[kind, 1]
    return first_left < 1e-9 and second > 1 - 1e-9


@pytest.mark.parametrize("seed", range(40))
def test_the_programme_equals_brute_force(seed):
    rng = np.random.default_rng(seed)
    loads, prices = rng.uniform(0.2, 4, (3, 2)), rng.uniform(0.5, 5, 3)
    if seed % 3 == 0:
        loads[0, 1] = math.inf  # too slow for long prompts
    most = rng.integers(1, 9, 3).tolist()
    limits = [GpuLimit(np.eye(3, dtype=int)[kind], most[kind]) for kind in range(3)]
    limits.append(GpuLimit([1, 2, 4], 14))
    costs = [
        np.dot(rentals, prices)
        for rentals in itertools.product(*(range(count + 1) for count in most))
        if np.dot(rentals, [1, 2, 4]) <= 14 and can_carry(loads, rentals)
    ]
    found = cheapest_mix(loads, prices, limits)
    assert bool(found) == bool(costs)
    if found:
        rentals, shares = found
        assert np.dot(rentals, prices) == pytest.approx(min(costs))
        assert shares.sum(axis=0) == pytest.approx(1)
        assert ((np.nan_to_num(loads, posinf=1e9) * shares).sum(axis=1) - rentals).max() < 1e-6


def test_a_mix_is_never_dearer_than_one_type_and_its_scenario_meets_the_targets(
    run, tmp_path, trace_of
):
    savings, trace = [], trace_of(workload="chat", rate=1, requests=1500)
    question = (QUESTION.replace("--workload chat", ""), GPUS, "--trace", trace)
    for rate in (2, 24):
        plan = run(*question, f"--rate {rate} --json --save", tmp_path / "mix.toml").json
        mix, single = plan["mix"], plan["options"][0]
        assert mix["usd_per_hour"] <= single["usd_per_hour"]
        assert mix["saving"] == pytest.approx(1 - mix["usd_per_hour"] / single["usd_per_hour"])
        fleet = roofcast.fleet(tmp_path / "mix.toml")
        assert fleet.meets_targets
        assert sum(service.requests for service in fleet.services) % 1500 == 0  # whole passes
        assert fleet.usd / fleet.duration_s * 3600 == pytest.approx(mix["usd_per_hour"])
        savings.append(mix["saving"])
    assert min(savings) == 0 < max(savings)


def test_a_mix_serves_what_no_type_has_enough_gpus_for(run):
    alone = run(QUESTION.removesuffix("--mix"), "--gpu h100 --gpus 1 --no-cautious --json").json
    rate = 1.15 * alone["options"][0]["request_rate_per_s"]
    outcome = run(QUESTION, GPUS, f"--rate {rate} --available h100=1 --available l40s=2 --json")
    assert outcome.status == 0 and not outcome.json["options"]
    used = {member["gpu"]: member["gpus"] for member in outcome.json["mix"]["members"]}
    assert used["h100-sxm"] == 1 and 1 <= used["l40s"] <= 2


def test_it_says_when_no_mix_will_do_either(run):
    outcome = run(QUESTION, GPUS, "--rate 200 --available h100=1 --available l40s=1 --json")
    assert outcome.status == 1 and "No mix" in outcome.json["message"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--concurrency 8", "Give --rate"),
        ("--rate 5 --available h100", "--available"),
        ("--rate 5 --available h100=-1", "--available"),
        ("--rate 5 --available l4=2", "Add --gpu l4"),
    ],
)
def test_bad_input(run, words, message):
    outcome = run(QUESTION, GPUS, words)
    assert outcome.status == 2 and message in outcome.err
