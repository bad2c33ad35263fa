import re

import numpy as np
import pytest

import roofcast
from roofcast.estimators.serving.power import mva_slowdowns
from roofcast.models.scenarios.fleet_options import AdmissionConfig, LoadProfile
from roofcast.models.scenarios.fleet_traffic import profiled_workload
from roofcast.models.traffic.workloads import Traffic
from roofcast.sim.training.job_queue import QueuedJob, run_queue

SMALL = 'format = 1\nmodel = "llama-3.1-8b"\ngpu = "h100"\nworkload = "chat"\nttft = "2s"\n'
HALF = 'share_by = "mps"\ngpu_share = 0.5\n'


@pytest.fixture
def small(write):
    return lambda extra="", **options: roofcast.fleet(write("f.toml", SMALL + extra), **options)


def compared(run, name, words=""):
    example = next(each for each in roofcast.list_examples() if each["name"] == f"fleet-{name}")
    command = f"fleet example:fleet-{name} --json {words}"
    return run(command).json, run(command, example["compare_with"]).json


@pytest.mark.parametrize("extra", ["replicas = 2", "prefill_replicas = 1", "pp = 2", "tp = 2"])
def test_with_no_control_a_fleet_is_a_simulation(write, extra):
    path = write("f.toml", f"{SMALL}rate = 10\nrequests = 600\nwarm_up = 0\n{extra}")
    fleet, alone = roofcast.fleet(path, host_w=0, tick="0.5s"), roofcast.simulate(path)
    for key in ("ttft_ms", "tpot_ms", "e2e_s"):
        assert getattr(fleet.services[0], key) == pytest.approx(getattr(alone, key))
    assert fleet.mean_power_w == pytest.approx(alone.power_w, rel=0.05)
    assert fleet.gpu_hours == pytest.approx(alone.gpus * fleet.duration_s / 3600)
    assert fleet.usd == pytest.approx(alone.usd_per_hour * fleet.duration_s / 3600)


def test_arrivals_follow_the_load():
    day = LoadProfile(duration=4000, load=(0.0, 2.0))
    arrival_s = profiled_workload(Traffic(workload="chat", rate=10), day, 0).arrival_s
    counts = np.histogram(arrival_s, 4, (0, 4000))[0]
    assert counts == pytest.approx([1250, 3750, 6250, 8750], rel=0.07)


def test_over_the_shipped_day_scaling_saves_gpu_hours_at_the_same_targets():
    day = roofcast.fleet("example:fleet-autoscaling")
    assert day.duration_s >= 86_400 and day.meets_targets and not day.fixed.missed_targets
    assert day.gpu_hours < 0.85 * day.fixed.gpu_hours
    table = day.over_time()
    assert table.serving.min() < table.serving.max()
    assert (2 * table.serving - table.prefill_serving).between(0, 1).mean() > 0.98


def test_over_the_shipped_day_caps_keep_the_row_in_budget_apart_from_their_delay():
    day = roofcast.fleet("example:fleet-capping")
    (row,), (search, batch) = day.budgets, day.services
    assert day.nameplate_w > row.budget_w and day.meets_targets
    over = "".join("x" if watts > row.budget_w else " " for watts in day.over_time().power_w)
    assert 5 * max(map(len, over.split()), default=0) == row.longest_over_s <= 40 + 2 * 5
    assert batch.capped_share > search.capped_share


def test_without_caps_that_row_stays_over_its_budget(run):
    capped, free = compared(run, "capping", "--duration 20min --load 1")
    assert capped["budgets"][0]["over_s"] < free["budgets"][0]["over_s"] / 5
    assert "Nothing caps it" in free["warnings"][0]


def test_each_rack_keeps_its_own_budget(small):
    extra = "replicas = 16\nnodes_per_rack = 1\n"
    run = small(extra, rate=150, duration="3min", rack_budget_w="6kW", cap_delay="10s")
    assert run.racks == 2 and run.budgets[0].peak_w > 6000
    assert run.budgets[0].over_s <= 20 and run.over_time().power_w[6:].max() <= 12_000


def test_a_larger_latency_cost_buys_more_servers():
    tight, loose = (
        roofcast.fleet("example:fleet-oversubscription", duration="8min", latency_cost=cost)
        for cost in (0.2, 5)
    )
    tight, loose = tight.oversubscription, loose.oversubscription
    assert tight.nameplate_gpus == 48 < tight.gpus < loose.gpus  # 30 kW over 600 W, in whole pairs
    assert max(tight.latency_costs.values()) <= 0.2


@pytest.mark.parametrize("seed", range(3))
def test_servers_that_are_never_capped_cost_no_time(small, seed):
    row = {"replicas": 4, "rate": 2, "duration": "1min", "row_budget_w": "4.2kW"}
    room = small(**row, capping=False, latency_cost=0, seed=seed).oversubscription
    assert room.gpus > room.nameplate_gpus == 4 and set(room.latency_costs.values()) == {0}


def test_busy_share_is_the_load_of_one_request_at_a_time(small):
    """By Little's law, as long as hardly any request waits."""
    run = small("max_num_seqs = 1", replicas=8, rate=1, duration="10min")
    (service,) = run.services
    busy_s = service.completed * service.e2e_s["mean"]
    assert run.busy_share == pytest.approx(busy_s / (3600 * run.gpu_hours), rel=0.03)


def test_a_share_that_is_too_small_is_named(small):
    with pytest.raises(roofcast.DoesNotFitError, match=r"with --gpu-share 0\.1\. Raise it\.$"):
        small(rate=1, share_by="mps", gpu_share=0.1)


def test_a_controller_scales_and_caps_after_the_delays(small):
    def control(fleet):
        (pool,) = fleet.pools
        pool.scale(1 if fleet.time_s < 100 else 2)
        pool.set_cap(0.5 if fleet.time_s >= 250 else 1)

    delays = {"startup": "30s", "weights_gb_s": 0.5, "cap_delay": "20s", "tick": "1s"}
    run = small(replicas=2, rate=10, duration="400s", host_w=0, controllers=[control], **delays)
    table, startup_s = run.over_time().set_index("time_s"), 30 + 16.06 / 0.5
    assert run.services[0].startup_s == pytest.approx(startup_s, abs=0.1)
    assert table.gpus[99] == 1 and table.gpus[101] == 2
    assert table.serving[162] == 1 and table.serving[163] == 2
    assert table.power_w.loc[260:269].min() > 700 >= round(table.power_w.loc[272:].max())
    assert run.services[0].completed == 4000 and run.gpu_hours < run.fixed.gpu_hours


@pytest.mark.parametrize(
    ("policy", "target", "rate"),
    [("utilisation", 0.7, 1), ("queue", 8, 16), ("decode_tokens", 1000, 16)],
)
def test_each_policy_follows_the_load(small, policy, target, rate):
    scaling = {"autoscale": policy, "scale_target": target, "scale_down_after": "1min"}
    run = small(replicas=6, rate=rate, duration="30min", load="0.1,0.1,1,1", **scaling)
    serving = run.over_time().set_index("time_s").serving
    assert serving[500] == 1 < serving[1700]


def test_pools_that_share_racks_keep_caches_off_the_uplinks(run):
    together, apart = compared(run, "topology", "--duration 8min")
    assert together["meets_targets"] and apart["missed_targets"][0] == "ttft"


def test_the_mixed_example_needs_its_fast_gpu(run):
    mixed, cheap = compared(run, "mix")
    assert mixed["meets_targets"] and not cheap["meets_targets"]


def test_contention_has_its_closed_forms():
    assert mva_slowdowns([[0.4, 0.3]]) == pytest.approx([1])
    assert mva_slowdowns([[1.0]] * 3) == pytest.approx([3] * 3)
    assert mva_slowdowns([[1.0, 0], [0, 1.0]]) == pytest.approx([1, 1])
    # Two alike that are busy half the time: p = d(1 + p) / (1 + dp) gives p = 0.618.
    assert mva_slowdowns([[0.5]] * 2) == pytest.approx([1.309] * 2, abs=1e-3)


def test_neighbours_slow_each_other_and_most_in_time_slices(run, write):
    mps, slices = compared(run, "sharing", "--duration 2min")
    text = run("examples fleet-sharing").out
    apart = run(
        "fleet --json --duration 2min", write("a.toml", re.sub(r"(share_by|gpu_share).*", "", text))
    ).json
    assert (apart["gpus"], mps["gpus"], slices["gpus"]) == (2, 1, 1)
    tpots_ms = [each["services"][0]["tpot_ms"]["mean"] for each in (apart, mps, slices)]
    assert tpots_ms[0] < tpots_ms[1] < tpots_ms[2]
    assert "a shared GPU" in mps["services"][0]["certainty"]["unchecked"]


def test_a_mig_instance_is_not_slowed_by_its_neighbour(small):
    def tpot_ms(rate):
        services = f"[[services]]\nrate = 2\n[[services]]\nrate = {rate}\n"
        run = small(HALF + services, share_by="mig", duration="1min")
        assert run.gpus == 1
        return run.services[0].tpot_ms

    assert tpot_ms(0.1) == tpot_ms(4)


@pytest.mark.parametrize(
    ("admission", "peak", "ends_s"),
    [
        ("exclusive", 4, [10, 20]),
        ("memory", 6, [10, 20]),
        ("memory", 4, [20, 20]),
        ("utilisation", 4, [10, 20]),
    ],
)
def test_admission_by_hand(admission, peak, ends_s):
    jobs = [QueuedJob(0, 10, 1.0, peak)] * 2
    assert run_queue(jobs, 1, 10, AdmissionConfig(admission=admission))[1] == pytest.approx(ends_s)


def test_the_example_queue_ends_sooner_when_jobs_share(run):
    shared, alone = compared(run, "jobs")
    assert shared["duration_s"] < alone["duration_s"] == shared["exclusive_duration_s"]


@pytest.mark.parametrize("extra", ["", "prefill_replicas = 2", "pp = 2", "tp = 2"])
@pytest.mark.parametrize("retries", [0, 100])
def test_no_request_is_lost_count_of_under_failures(small, extra, retries):
    losses = {"gpu_mtbf": "10min", "spot_mtbf": "4min", "spot_notice": "1s", "repair": "10s"}
    run = small(extra, replicas=3, rate=6, duration="5min", startup="2s", retries=retries, **losses)
    (service,) = run.services
    assert service.completed + service.failed == service.requests == 1800
    assert sum(each.requests_lost for each in run.outages) >= service.retried + service.failed > 0
    assert (service.failed if retries else service.retried) == 0


def test_gpus_fail_at_their_rate_and_take_their_replica_with_them(small):
    fast = {"repair": 0, "startup": 0, "weights_gb_s": 1e5}
    run = small("tp = 2", replicas=8, rate=0.1, duration="1h", gpu_mtbf="5min", **fast)
    (gpu,) = run.outages
    assert gpu.count == pytest.approx(16 * 12, rel=0.2)
    assert (gpu.most_gpus, gpu.most_serving_share) == (2, 1 / 8)


def test_spares_keep_the_targets_through_a_lost_node(run):
    spared, bare = compared(run, "failures", "--duration 40min")
    assert spared["meets_targets"] and not bare["meets_targets"]
    assert spared["outages"][0]["most_gpus"] == 8


def test_the_controller_of_the_manual_runs(root, capsys):
    exec(re.search(r"```python\n(.*?)```", (root / "docs/fleets.md").read_text(), re.DOTALL)[1], {})
    assert float(capsys.readouterr().out.split()[0]) < 32 * 20.5 / 60


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ('duration = "1h"', "Add --rate"),
        ('rate = 1\nload = "day"', "--duration"),
        ('rate = 1\nautoscale = "queue"', "--scale-target"),
        ('rate = 1e5\nduration = "24h"', "requests"),
        ("rate = 1\noutages = 3", "not a list"),
        ("rate = 1\nservices = 3", "[[services]]"),
        ("rate = 1\nlatency_cost = 0.1", "--row-budget-w"),
        (f"rate = 1\ntp = 2\n{HALF}", "one GPU"),
        ('rate = 1\n[[services]]\ntick = "3s"', "whole fleet"),
        ("rate = 1\n[[services]]\ntakes = [[512, 0.5]]", "add up to 0.5"),
    ],
)
def test_bad_input(run, write, extra, message):
    outcome = run("fleet", write("f.toml", SMALL + extra))
    assert outcome.status == 2 and message in outcome.err


def test_the_fewest_replicas_cannot_exceed_the_most(small):
    with pytest.raises(roofcast.InputError, match="--min-replicas 3 exceeds the 2"):
        small(rate=1, autoscale="utilisation", replicas=3, spare=1, min_replicas=3)


def test_a_fleet_has_its_busiest_services_limit_and_every_services_doubts(small):
    idle = 'name = "idle"\nrate = 0.1\nclock_mhz = 1500'
    busy = 'name = "busy"\nrate = 5\ninput_tokens = 4000\noutput_tokens = 2'
    fleet = small(f"[[services]]\n{idle}\n[[services]]\n{busy}", duration=30)
    assert [service.bound_by for service in fleet.services] == ["memory", "compute"]
    assert fleet.bound_by == "compute" and "a locked clock" in fleet.certainty.unchecked
