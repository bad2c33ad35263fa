import math
from types import SimpleNamespace

import numpy as np
import pytest

import roofcast
from roofcast.planners.advice.break_even import lowest_crossing

QUESTION = {"input_tokens": 1000, "output_tokens": 200, "ttft": "1s", "tpot": "40ms", "gpu": "h100"}
QUICK = {"top": 1, "savings": False, "tp": 1, "disaggregate": False, "length_spread": 0.5}


def rent(rate_per_s):
    """A replica costs $4 and takes 10 requests a second, of which queues need 3 sqrt(rate)."""
    return 4 * np.ceil((rate_per_s + 3 * np.sqrt(rate_per_s)) / 10)


def cheapest(rate_per_s, under=math.inf):
    return SimpleNamespace(usd_per_hour=rent(rate_per_s)) if rent(rate_per_s) < under else None


@pytest.mark.parametrize("usd_per_rate", [1000, 5, 1.1, 0.9, 0.75, 0.65])
def test_the_crossing_is_the_lowest_on_a_fine_grid(usd_per_rate):
    rates = np.geomspace(1e-3, 1e3, 200_000)
    lowest = rates[rent(rates) <= usd_per_rate * rates][0]
    rate_per_s, size = lowest_crossing(cheapest, cheapest(1e-3), usd_per_rate)
    assert rate_per_s == pytest.approx(lowest, rel=0.011)
    assert size.usd_per_hour == rent(rate_per_s) <= usd_per_rate * rate_per_s


@pytest.mark.parametrize("usd_per_rate", [0.39, 0.1, 1e-9])
def test_an_api_under_the_cost_of_a_full_replica_always_wins(usd_per_rate):
    for is_capped in (False, True):
        assert lowest_crossing(cheapest, cheapest(1e-3), usd_per_rate, is_capped) is None


def test_the_break_even_load_pays_for_its_plan():
    plan = roofcast.plan("llama-3.1-8b", rate=30, api_price=[0.05, 0.25], **QUESTION, **QUICK)
    found = plan.break_even
    usd_per_rate = 3600 * (1000 * 0.05 + 200 * 0.25) / 1e6
    assert found.api_usd_per_hour == pytest.approx(30 * usd_per_rate)
    there = roofcast.plan("llama-3.1-8b", rate=found.request_rate_per_s, **QUESTION, **QUICK)
    assert there.options[0].usd_per_hour == found.usd_per_hour
    assert found.request_rate_per_s == pytest.approx(found.usd_per_hour / usd_per_rate, rel=0.011)
    assert "breaks even" in " ".join(str(plan).split())


def test_a_cheap_api_is_said_to_win_at_any_load():
    plan = roofcast.plan("llama-3.1-8b", rate=5, api_price="$0.002", **QUESTION, **QUICK)
    assert plan.break_even.request_rate_per_s is None
    assert "cheaper at any load." in " ".join(str(plan).split())


@pytest.mark.parametrize("price", ["0", "-1", "1,2,3", "free", "nan", ","])
def test_a_bad_price_is_refused(run, price):
    done = run("plan llama-3.1-8b --workload chat --rate 1 --ttft 1s", f"--api-price={price}")
    assert done.status == 2 and "--api-price" in done.err
