"""Plans that rent whole instances, MIG slices, or GPUs with no price."""

import tomllib

import pytest

import roofcast
from roofcast.models.hardware.instances import shipped_instances

ASKED = {"input_tokens": 1000, "output_tokens": 100, "ttft": "2s", "tpot": "60ms"}
QUICK = {"top": 1, "savings": False, "cautious": False}
LISTED = {each.instance: each for each in shipped_instances()}


def check_bill(bill):
    listed = LISTED[bill.instance]
    assert (bill.cloud, bill.gpu, bill.region) == (listed.cloud, listed.gpu, listed.region)
    assert bill.instances * listed.gpus >= bill.gpus
    assert bill.usd_per_hour == pytest.approx(bill.instances * listed.usd_per_hour)


def test_idle_gpus_are_paid_for_and_the_saved_scenario_repeats_the_bill(tmp_path):
    saved = tmp_path / "best.toml"
    asked = {"gpu": "h100", "tp": 2, "pp": 1, "rate": 2, "cloud": ["azure", "aws"], "save": saved}
    plan = roofcast.plan("llama-3.1-8b", **ASKED, **QUICK, **asked)
    best = plan.options[0]
    assert (best.instance, best.instances, best.gpus, best.usd_per_hour) == (
        "p5.48xlarge",
        1,
        2,
        55.04,
    )
    assert [(each.cloud, each.usd_per_hour) for each in plan.other_clouds] == [("azure", 98.32)]
    text = " ".join(str(plan).split())
    assert all(part in text for part in ("us-east-1", "2026-07-20", "6 are idle and paid for"))
    again = roofcast.simulate(saved, replicas=5, requests=20)
    assert (again.instance, again.usd_per_hour) == ("p5.48xlarge", 2 * 55.04)
    assert roofcast.simulate(saved, cloud="lambda", requests=20).usd_per_hour == 8.38
    assert roofcast.simulate(saved, gpu="h200", requests=20).cloud == "aws"


def test_a_clouds_own_gpus_are_considered_and_every_bill_is_its_own():
    asked = {"rate": 25, "cloud": "runpod", "mix": True, "api_price": 1, "cautious": False}
    plan = roofcast.plan("llama-3.1-8b", **ASKED, **asked, top=2)
    seen = {each.gpu for each in (*plan.options, *plan.rejected)}
    assert seen == {each.gpu for each in LISTED.values() if each.cloud == "runpod"}
    for bill in (*plan.options, *plan.mix.members, *plan.savings, plan.break_even):
        check_bill(bill)
    assert all(each.tp * each.pp == 1 and not each.prefill_replicas for each in plan.options)


def test_the_curve_rents_instances():
    asked = {"input_tokens": 200, "output_tokens": 20, "requests": 50, "disaggregate": False}
    curve = roofcast.plan("llama-3.1-8b", gpu="h100", gpus=2, cloud="aws", **asked).curve
    assert {point.instance for point in curve} == {"p5.4xlarge", "p5.48xlarge"}
    for point in curve:
        assert point.tp * point.pp <= point.instance_gpus
        tokens_per_h = 3600 * point.gpus * point.tokens_per_s_per_gpu
        usd_per_hour = point.instances * LISTED[point.instance].usd_per_hour
        assert point.usd_per_million_output_tokens == pytest.approx(
            1e6 * usd_per_hour / tokens_per_h
        )


def test_offloaded_weights_need_an_instance_with_the_memory():
    asked = {"input_tokens": 100, "output_tokens": 4, "rate": 0.01, "ttft": "60s", "gpus": 1}
    best = roofcast.plan("llama-3.1-70b", gpu="l40s", cloud="aws", **asked, **QUICK).options[0]
    assert 64 < best.mechanisms["weights_offload_gib"] < 110 and best.instance == "g6e.4xlarge"


def test_a_cache_that_no_instance_holds_is_the_reason_given():
    asked = {"gpu": "l40s", "cloud": "aws", "rate": 1, "kv_offload_gib": 1600}
    plan = roofcast.plan("llama-3.1-8b", **ASKED, **QUICK, **asked)
    assert not plan.options and "g6e.48xlarge has 8 GPUs, 192 vCPUs and 1,536.0 GiB" in plan.message


def test_a_host_cache_is_no_larger_than_its_instance_allows():
    asked = {"gpu": "l40s", "cloud": "aws", "tp": 1, "pp": 1, "disaggregate": False}
    plan = roofcast.plan("llama-3.1-8b", workload="assistant", rate=1, ttft="3s", **asked, **QUICK)
    candidate = plan.options[0]._outlook.candidate
    assert plan.options[0].instance == "g6e.xlarge"
    assert 16 < candidate.host_cache_gib < 32 - 8  # Without a cloud it is 1.5 times the GPU's 44.


def test_without_a_cloud_the_large_ones_prices_are_given():
    plan = roofcast.plan("llama-3.1-8b", gpu="h100", tp=1, rate=2, **ASKED, **QUICK)
    assert (plan.options[0].cloud, plan.options[0].instances) == (None, None)
    assert [each.usd_per_hour for each in plan.other_clouds] == [6.88, 11.0612, 98.32]
    assert "--cloud" in str(plan)


def test_slices_are_planned_one_to_a_replica_and_within_the_hosts_cores(write):
    asked = {"gpu": "h100:1g.10gb", "cloud": "aws", "spare": 4, "rate": 1}
    best = roofcast.plan("llama-3.2-1b", **ASKED, **QUICK, **asked).options[0]
    # Five engines need 20 vCPUs, and the one H100 of a p5.4xlarge comes with 16.
    assert (best.gpus, best.tp, best.instances, best.usd_per_hour) == (5, 1, 2, 13.76)
    assert "--max-num-seqs" in best.command and "--max-num-batched-tokens" in best.command
    assert f"-cgi {','.join(['1g.10gb'] * 7)} -C" in " ".join(best.launch_notes)
    saved = write("best.toml", best.scenario)
    assert roofcast.simulate(saved, requests=20).usd_per_hour == 13.76
    fleet = roofcast.fleet(saved, duration="20s")
    assert fleet.usd / fleet.gpu_hours * 5 == pytest.approx(13.76)


def test_a_gpu_with_no_price_is_planned_for_the_fewest_gpus():
    plan = roofcast.plan("llama-3.1-8b", gpu="h20", rate=2, **ASKED, top=2, cautious=False)
    assert [(each.gpus, each.usd_per_hour) for each in plan.options] == [(1, None), (2, None)]
    assert "--prices" in plan.warnings[-1] and "$" not in str(plan).partition("GPUs  ")[0]
    assert "price" not in tomllib.loads(plan.options[0].scenario)
