"""The fluid model against the simulator, and the design point of separate pools."""

import numpy as np
import pytest

import roofcast
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.records.calibration import load_calibration
from roofcast.models.scenarios.serving import scenario_from_options
from roofcast.models.serving.resolve import resolve
from roofcast.sim.serving.design import make_design
from roofcast.sim.serving.design_point import Reliability, TrafficShape
from roofcast.sim.serving.fluid import MeanRequest, capacity, steps_at, total_s

SMALL = {"model": "qwen3-30b-a3b", "gpu": "h100", "max_num_seqs": 16}
RANKS = {"tp": 4, "ep": 4, "attention_dp": 4}
DRAFT = {"draft_tokens": 3, "acceptance": 0.8}


def reliability_of(**options):
    scenario = scenario_from_options(
        {"rate": 1, "input_tokens": 1000, "output_tokens": 200} | options
    )
    calibration = load_calibration()
    config = resolve(load_model(scenario.model), scenario.deployment)
    middle = make_design(scenario.deployment, config, calibration)
    return Reliability(middle, TrafficShape(scenario), scenario.targets, calibration)


@pytest.mark.parametrize(
    ("options", "inputs", "outputs"),
    [
        (RANKS, 1000, 200),
        (RANKS | {"max_batched_tokens": 512}, 2000, 100),
        (RANKS | {"max_batched_tokens": 512, "engine": "sglang"}, 2000, 100),
        (RANKS | {"max_batched_tokens": 1024}, 5000, 1),
        ({"pp": 2}, 3000, 1),
        ({"pp": 2, "kv_cache_tokens": 20_000}, 1000, 200),
        (DRAFT, 4000, 1000),
    ],
)
def test_capacity_is_what_a_saturated_replica_serves(options, inputs, outputs):
    design = reliability_of(**SMALL | options).middle
    most = capacity(design, MeanRequest.fixed(inputs, outputs), None)
    traffic = {
        "input_tokens": inputs,
        "output_tokens": outputs,
        "length_spread": 0.5 * (outputs > 1),
    }
    run = roofcast.simulate(
        **SMALL | options | traffic, concurrency=128, requests=500, cautious=False
    )
    assert most.rate_per_s == pytest.approx(run.request_rate_per_s, rel=0.12)


@pytest.mark.parametrize("options", [RANKS, {"pp": 2}, DRAFT])
def test_the_batch_at_a_target_gives_that_tpot(options):
    options = SMALL | options | {"max_num_seqs": 256, "input_tokens": 1000, "output_tokens": 200}
    most = capacity(reliability_of(**options).middle, MeanRequest.fixed(1000, 200), 0.02)
    run = roofcast.simulate(
        **options, length_spread=0.5, concurrency=most.batch_size, requests=500, cautious=False
    )
    assert run.tpot_ms["mean"] == pytest.approx(20, rel=0.15)


def test_capacity_stays_within_the_cuda_graphs_where_a_larger_batch_serves_less():
    options = {"model": "qwen3-0.6b", "gpu": "h100", "max_num_seqs": 48, "max_graph_tokens": 32}
    design, request = reliability_of(**options).middle, MeanRequest.fixed(10, 1000)
    rates = [
        batch
        / 999
        / total_s(design.costs, request, steps_at(design.config, request, batch, batch / 999))
        for batch in range(1, 49)
    ]
    assert rates[-1] < 0.8 * max(rates)
    assert capacity(design, request, None).rate_per_s == pytest.approx(max(rates), rel=0.1)


def test_a_less_certain_gpu_counts_in_whichever_pool_it_is():
    def margins(decode, prefill):
        """For each pool, the logarithm of the capacity that it loses at the design point."""
        pools = {"gpu": decode, "prefill_gpu": prefill, "prefill_replicas": 1}
        reliability = reliability_of(model="llama-3.1-8b", **pools, ttft=1, tpot=0.05)
        middle, safe = (reliability.capacities(reliability.design_at(p)) for p in (0.5, 0.9))
        return np.log([a.rate_per_s / b.rate_per_s for a, b in zip(middle, safe, strict=True)])

    known, unknown = margins("h100", "h100"), margins("mi355x", "mi355x")
    assert (unknown > 1.2 * known).all()
    assert margins("h100", "mi355x") == pytest.approx([known[0], unknown[1]])
    assert margins("mi355x", "h100") == pytest.approx([unknown[0], known[1]])
