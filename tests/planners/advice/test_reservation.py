"""How many GPUs to reserve for a day's load."""

import numpy as np
import pytest

import roofcast
from roofcast.planners.advice.reservation import best_reserved, hourly_shares

ASKED = {"ttft": "1s", "tpot": "60ms", "gpu": "l40s", "tp": 1, "pp": 1, "disaggregate": False}
QUICK = {"top": 1, "savings": False, "cautious": False}
LENGTHS = {"input_tokens": 1000, "output_tokens": 50, "length_spread": 0.5}


def cost(units, reserved, discount):
    return sum(reserved * (1 - discount / 100) + max(n - reserved, 0) for n in units)


def test_the_count_is_the_least_of_the_cheapest_by_brute_force():
    rng = np.random.default_rng(0)
    for _ in range(500):
        units = rng.integers(1, 12, rng.choice([1, 4, 24, 168])).tolist()
        discount = rng.choice([1, 25, 40, 50, 75, 99, rng.uniform(1, 99)])
        costs = [round(cost(units, reserved, discount), 6) for reserved in range(13)]
        assert best_reserved(units, discount) == np.argmin(costs)


def test_an_hour_is_sized_for_its_highest_load():
    assert hourly_shares([0, 2]) == pytest.approx(np.arange(1, 25) / 24)
    spike = hourly_shares([0.1] * 21 + [1] + [0.1] * 27)  # at half past ten
    assert spike == pytest.approx([0.1] * 10 + [1] + [0.1] * 13)


def test_each_hour_needs_what_a_plan_for_its_load_does():
    levels = [0.25] * 13 + [1] * 6 + [0.25] * 6
    asked = ASKED | QUICK | LENGTHS | {"max_num_seqs": 64, "max_batched_tokens": 2048}
    plan = roofcast.plan("llama-3.1-8b", rate=60, load=levels, reserved_discount="40%", **asked)
    found = plan.reservation
    quiet = roofcast.plan("llama-3.1-8b", rate=15, **asked).options[0].gpus
    peak = plan.options[0].gpus
    units = [period.gpus for period in found.periods]
    assert units == [quiet] * 12 + [peak] * 7 + [quiet] * 5 and peak / 4 < quiet < peak
    assert (found.reserved_gpus, found.on_demand_gpus) == (quiet, peak - quiet)
    price = plan.options[0].usd_per_hour / peak
    bills = found.usd_per_day, found.all_reserved_usd_per_day, found.all_on_demand_usd_per_day
    assert bills == pytest.approx([price * cost(units, n, 40) for n in (quiet, peak, 0)])
    assert f"reserve {quiet} x l40s" in " ".join(str(plan).split())


def test_a_traces_own_hours_are_rented_in_whole_instances(write):
    """Each busy hour has a burst that one GPU cannot prefill in time."""
    sent = [40 if 9 <= hour < 13 else 2 for hour in range(24)]
    rows = (
        f"{3600 * hour + n / 100:.2f},1000,10\n" for hour in range(24) for n in range(sent[hour])
    )
    trace = write(
        "day.csv", "arrived_at,input_tokens,output_tokens\n" + "".join(rows) + "86399,9,9"
    )
    plan = roofcast.plan(
        "llama-3.1-8b", trace=trace, cloud="aws", reserved_discount=0.5, **ASKED, **QUICK
    )
    found = plan.reservation
    peak = plan.options[0].gpus
    assert [period.gpus for period in found.periods] == [peak if n > 2 else 1 for n in sent]
    assert (found.load, found.instance, found.reserved_instances) == ("trace", "g6e.xlarge", 1)
    assert peak > 1 and found.usd_per_day == pytest.approx(1.861 * (12 + 4 * (peak - 1)))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--workload chat --rate 1 --reserved-discount 100%", "like 40%"),
        ("--workload chat --rate 1 --load day", "without --reserved-discount"),
        ("--workload chat --concurrency 4 --reserved-discount 40", "Give --rate"),
        ("--workload chat --rate 1 --reserved-discount 40 --cloud gcp --spot", "on-demand price"),
        ("--trace tests/samples/day.csv --reserved-discount 40", "add --load day"),
    ],
)
def test_a_question_with_no_day_is_refused(run, root, monkeypatch, words, message):
    monkeypatch.chdir(root)
    done = run("plan llama-3.1-8b --ttft 1s", words)
    assert done.status == 2 and message in done.err
