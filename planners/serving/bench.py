"""The benchmark that would check a plan. vLLM's client drives either engine."""

import math
from typing import NamedTuple

import numpy as np

from ...models.scenarios.serving import Scenario
from ...models.serving.engine_config import EngineConfig
from ...models.traffic.sharing import Sharing
from ...models.traffic.workloads import Traffic, Workload, build_workload
from ...sim.metrics.results import Simulation, distribution
from ...sim.serving.cluster import simulate
from ...sim.serving.design import Design
from ..engines.launch import command_line
from .trials import whole_trial

_BENCH_DURATION_S = 300
_ENOUGH_REQUESTS = 3000  # for a 99th percentile, if they take less than that
_BENCH_LIFETIMES = 4  # the least duration, in mean request times, so that the batch fills
_FEWEST_REQUESTS = 100
_REQUESTS_PER_CLIENT = 10
_WIDEST_SPREAD = 0.9  # vLLM's range ratio must stay below 1
_RAMP = 1.25  # a closed loop's requests are released this much faster than it finishes them
_SEEDS = 3  # on which a benchmark must pass, since the real client draws its own requests
_LOAD_SHARES = (1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.35, 0.2, 0.1)  # tried in turn
_LEAST_OPEN_SHARE = 0.7  # below it, a closed loop checks a fuller batch than a lighter rate does


class Benchmark(NamedTuple):
    """A command, and the middle estimate of its latencies at the plan's percentile."""

    command: str
    expects: dict[str, float | None]
    load_share: float  # of the planned load on the replicas that it drives
    meets_targets: bool  # with the step times that the plan was sized for


class _Client(NamedTuple):
    """What `vllm bench serve` sends. A closed loop has a rate too, which ramps it up."""

    traffic: Traffic
    ramp_rate_per_s: float | None

    def workload(self, seed: int) -> Workload:
        requests = build_workload(self.traffic, seed, steady=False)
        return requests.ramped(self.ramp_rate_per_s, seed) if self.ramp_rate_per_s else requests


def plan_benchmark(
    scenario: Scenario, planned: Simulation, workload: Workload, sized: Design, middle: Design
) -> Benchmark:
    """A benchmark that meets the plan's targets if steps take no longer than they were `sized` for.

    One replica is checked alone, and pools that are apart are checked together. A lone replica
    gets bursts that a router would have spread over the others, and a benchmark starts cold. So
    the load is the largest part of the replica's share at which the benchmark passes. A share so
    light that it would take hours is raised, if the benchmark still passes.
    """
    sharers = 1 if sized.prefill else sized.replicas
    server, targets = sized.costs.server, scenario.targets
    checked = sized.sized(sized.replicas // sharers)

    def client_at(load_share: float, is_closed: bool) -> _Client:
        return _client(scenario, planned, workload, server, load_share / sharers, is_closed)

    def passes(choice: tuple[float, bool]) -> bool:
        client = client_at(*choice)
        trials = (whole_trial(checked, client.workload(seed), targets) for seed in range(_SEEDS))
        return not any(missed for missed, _ in trials)

    is_closed = bool(workload.concurrency)
    choices = [(share, is_closed) for share in _LOAD_SHARES]
    if workload.rate_per_s:
        quick = _FEWEST_REQUESTS / _BENCH_DURATION_S / (planned.request_rate_per_s / sharers)
        raised = [(round(quick / 2**step), False) for step in range(8) if quick / 2**step >= 2]
        near = [choice for choice in choices if choice[0] >= _LEAST_OPEN_SHARE]
        choices = [*raised, *near, *((share, True) for share in _LOAD_SHARES)]
    passing = next(filter(passes, choices), None)
    load_share, is_closed = passing or (1, is_closed)
    client = client_at(load_share, is_closed)
    run = simulate(middle.sized(checked.replicas), client.workload(0), record=False)
    rank = targets.percentile
    expects = {
        f"{name}_ms": distribution(run.latencies_s[name] * 1e3, rank)[f"p{rank:g}"]
        for name in ("ttft", "tpot")
    }
    return Benchmark(_command(server, client, rank), expects, load_share, passing is not None)


def _client(
    scenario: Scenario,
    planned: Simulation,
    workload: Workload,
    server: EngineConfig,
    share: float,
    is_closed: bool,
) -> _Client:
    """A share of the load, as near as `vllm bench serve` can make it: uniform random lengths,
    after one prefix that gives the same hit rate."""
    served = workload.total_tokens[workload.measured] <= server.context
    columns = (workload.input_tokens, workload.output_tokens)
    lengths = [column[workload.measured][served] for column in columns]
    # Below the tail, most prompts are shorter than the mean, and a target may count on that.
    usual_prompt = min(lengths[0].mean(), np.percentile(lengths[0], scenario.targets.percentile))
    inputs = max(1, round(usual_prompt))
    outputs = max(1, min(round(lengths[1].mean()), server.context - inputs))
    prefix = min(int(planned.prefix_hit_rate * inputs), inputs - 1)
    spread = min(
        math.sqrt(3) * min(float(np.std(column) / column.mean()) for column in lengths),
        _WIDEST_SPREAD,
        (server.context - 2) / (inputs + outputs) - 1,
        1 - 1 / min(inputs - prefix, outputs),
    )
    if (above_median := scenario.targets.percentile / 50 - 1) > 0:
        # The benchmark's prompt at the target's percentile is no longer than the traffic's.
        hard_prompt = float(np.percentile(lengths[0], scenario.targets.percentile))
        spread = min(spread, (hard_prompt - inputs) / (inputs - prefix) / above_median)
    rate_per_s = planned.request_rate_per_s * share
    clients = ramp_rate_per_s = None
    if is_closed:
        # By Little's law, so many requests are in the system at the planned rate.
        population = planned.request_rate_per_s * (planned.e2e_s["mean"] or 0)
        clients = max(round((workload.concurrency or population) * share), 1)
        ramp_rate_per_s = _rounded(_RAMP * rate_per_s) if clients > 1 else None
        requests = max(_REQUESTS_PER_CLIENT * clients, _FEWEST_REQUESTS)
    elif workload.rate_per_s:
        filling = _BENCH_LIFETIMES * rate_per_s * (planned.e2e_s["mean"] or 0)
        requests = round(
            max(min(rate_per_s * _BENCH_DURATION_S, _ENOUGH_REQUESTS), filling, _FEWEST_REQUESTS)
        )
    else:  # they are all sent at once
        requests = max(round(len(workload) * share), 1)
    sent = Traffic(
        input_tokens=inputs,
        output_tokens=outputs,
        length_spread=max(0, math.floor(spread * 100 + 0.01) / 100),
        rate=_rounded(rate_per_s) if workload.rate_per_s and not is_closed else None,
        concurrency=clients,
        burstiness=None if is_closed else scenario.traffic.burstiness,
        requests=min(requests, 20_000),
        sharing=Sharing(shared_prefix_tokens=prefix or None),
    )
    return _Client(sent, ramp_rate_per_s)


def _rounded(rate_per_s: float) -> float:
    """To three digits, so that what is printed is what was simulated."""
    return max(float(f"{rate_per_s:.3g}"), 1e-6)


def _command(server: EngineConfig, client: _Client, percentile: float) -> str:
    traffic = client.traffic
    prefix = traffic.sharing.shared_prefix_tokens or 0
    options = {
        "--model": server.architecture.source,
        "--dataset-name": "random",
        "--random-input-len": round(traffic.mean("input_tokens")) - prefix,
        "--random-prefix-len": prefix,
        "--random-output-len": traffic.output_tokens,
        "--random-range-ratio": traffic.length_spread,
        "--request-rate": traffic.rate or client.ramp_rate_per_s,
        "--burstiness": traffic.burstiness,
        "--max-concurrency": traffic.concurrency,
        "--num-prompts": traffic.requests,
        "--metric-percentiles": f"{percentile:g}",
    }
    flags = {"--ignore-eos": True, "--trust-remote-code": server.architecture.remote_code}
    given = {name: value or None for name, value in options.items()}
    return command_line(["vllm", "bench", "serve"], {**given, **flags})
