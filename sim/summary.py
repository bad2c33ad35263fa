"""A scenario, simulated and summed up."""

from dataclasses import dataclass

import numpy as np

from ..estimators.confidence import Certainty, Confidence
from ..estimators.memory import require_pool
from ..estimators.step import StepCosts, StepTables
from ..models.calibration import Calibration, load_calibration
from ..models.deployment import Server, resolve
from ..models.errors import DoesNotFitError, InputError
from ..models.files import StrPath
from ..models.model_catalogue import load_model
from ..models.ops import Floats
from ..models.prices import PriceList
from ..models.progress import Progress, silent
from ..models.results import Record, Result, record
from ..models.scenario import Scenario
from ..models.workloads import Workload, build_workload
from .activity import Activity
from .cluster import Design, simulate
from .run import Run

Latency = dict[str, float | None]
"""`mean`, `p50`, `p90`, `p99` and the target's percentile, over completed requests."""

_UNITS = {"ttft": ("ttft_ms", 1e3), "tpot": ("tpot_ms", 1e3), "e2e": ("e2e_s", 1.0)}


@dataclass(frozen=True)
class Simulation(Result):
    """How one design behaves. `docs/commands.md` explains the fields."""

    model: str
    gpu: str
    gpus: int
    tp: int
    pp: int
    replicas: int
    spare: int
    max_num_seqs: int
    max_batched_tokens: int
    requests: int
    completed: int
    rejected: int
    ttft_ms: Latency
    tpot_ms: Latency
    itl_ms: Latency
    e2e_s: Latency
    request_rate_per_s: float
    output_tokens_per_s: float
    power_w: float
    energy_j_per_output_token: float
    usd_per_hour: float | None
    usd_per_million_tokens: float | None
    usd_per_million_output_tokens: float | None
    prefix_hit_rate: float
    kv_pool_tokens: int
    peak_kv_share: float
    preemptions: int
    steps: int
    leaps: int
    time_shares: dict[str, float]
    bound_by: str
    overloaded: bool
    meets_targets: bool | None
    missed_targets: list[str]
    cautious: bool
    certainty: Certainty
    intervals: dict[str, dict[str, Latency]] | None
    warnings: list[str]
    record: Record


def make_design(
    scenario: Scenario,
    server: Server,
    calibration: Calibration,
    slowdown: float | None = None,
    tables: StepTables | None = None,
) -> Design:
    if slowdown is None:
        slowdown = Confidence(server, calibration).spread("step")[1] if scenario.cautious else 1.0
    deployment = scenario.deployment
    pool = require_pool(server, calibration)
    costs = StepCosts(server, calibration, slowdown, tables)
    return Design(costs, pool, deployment.replicas - deployment.spare, deployment.router)


def run_scenario(
    scenario: Scenario,
    workload: Workload | None = None,
    prices: StrPath | None = None,
    leap: bool = True,
    interval: bool = False,
    progress: Progress = silent,
) -> Simulation:
    """With `interval`, it runs twice more, with step costs at each end of theirs."""
    calibration, deployment = load_calibration(scenario.calibration), scenario.deployment
    server = resolve(load_model(scenario.model), deployment)
    design = make_design(scenario, server, calibration)
    price = PriceList(prices, (server.device.id,)).of(server.device, scenario.price)
    requests = workload or build_workload(scenario.traffic, scenario.seed)
    warnings = [*server.architecture.caveats, *requests.notes, *_length_warnings(design, requests)]

    def run_with(design: Design, task: str) -> Run:
        def watch(_: Run, sent: int) -> bool:
            progress(task, sent / len(requests))
            return False

        return simulate(design, requests, leap, watch=watch)

    run = run_with(design, "Simulating")
    activity, certainty = Activity(design, run), Confidence(server, calibration).certainty
    percentile, intervals = scenario.targets.percentile, None
    if interval:
        intervals = {}
        for end, slowdown in zip(("low", "high"), certainty.step_time_interval, strict=True):
            other = make_design(scenario, server, calibration, slowdown)
            intervals[end] = _latencies(run_with(other, f"Simulating the {end} end"), percentile)

    served = ~run.rejected[requests.measured]
    inputs, outputs = (
        a[requests.measured][served] for a in (requests.input_tokens, requests.output_tokens)
    )
    tokens_per_s = activity.output_tokens / activity.duration_s
    usd_per_hour = price.total_usd_per_hour(server.gpus, deployment.replicas) if price else None
    per_output = usd_per_hour and usd_per_hour / (tokens_per_s * 3600) * 1e6
    has_targets = bool(scenario.targets.limits_s())
    missed = run.missed(scenario.targets) if has_targets else []
    gaps_s, gap_counts = activity.token_gaps()
    return Simulation(
        model=server.architecture.name,
        gpu=server.device.id,
        gpus=server.gpus * deployment.replicas,
        tp=deployment.tp,
        pp=deployment.pp,
        replicas=deployment.replicas,
        spare=deployment.spare,
        max_num_seqs=server.limits.max_num_seqs,
        max_batched_tokens=server.limits.max_batched_tokens,
        requests=requests.measured_count,
        completed=int(np.count_nonzero(~np.isnan(run.latencies_s["e2e"]))),
        rejected=int(np.count_nonzero(~served)),
        **_latencies(run, percentile),
        itl_ms=distribution(gaps_s * 1e3, percentile, gap_counts),
        request_rate_per_s=requests.rate_per_s or tokens_per_s / float(outputs.mean()),
        output_tokens_per_s=tokens_per_s,
        power_w=activity.power_w,
        energy_j_per_output_token=activity.power_w / tokens_per_s,
        usd_per_hour=usd_per_hour,
        usd_per_million_tokens=per_output
        and per_output / (1 + float(inputs.sum() / outputs.sum())),
        usd_per_million_output_tokens=per_output,
        prefix_hit_rate=0.0,  # these replicas keep no prefix cache
        kv_pool_tokens=design.pool.tokens,
        peak_kv_share=activity.peak_kv_share,
        preemptions=run.ledger.preemptions,
        steps=int(activity.log["steps"].sum()),
        leaps=len(activity.start_s),
        time_shares=activity.time_shares,
        bound_by=activity.bound_by,
        overloaded=run.overloaded,
        meets_targets=not missed if has_targets else None,
        missed_targets=missed,
        cautious=scenario.cautious,
        certainty=certainty,
        intervals=intervals,
        warnings=warnings,
        record=record(calibration, server.engine, price, scenario.seed),
    )


def _latencies(run: Run, percentile: float) -> dict[str, Latency]:
    return {
        key: distribution(run.latencies_s[n] * per_s, percentile)
        for n, (key, per_s) in _UNITS.items()
    }


def distribution(values: Floats, percentile: float, counts: Floats | None = None) -> Latency:
    """A percentile is the least value that so many do not exceed, as a target counts them."""
    ranks = sorted({50, 90, 99, percentile})
    keys = ["mean", *(f"p{rank:g}" for rank in ranks)]
    known = ~np.isnan(values)
    if not known.any():
        return dict.fromkeys(keys)
    order = np.argsort(values[known])
    values = values[known][order]
    counts = np.ones(len(values)) if counts is None else counts[known][order]
    reached = counts.cumsum()
    places = np.searchsorted(reached, np.array(ranks) / 100 * reached[-1] * (1 - 1e-12))
    return dict(
        zip(keys, [float(values @ counts / reached[-1]), *values[places].tolist()], strict=True)
    )


def too_long(workload: Workload, limit_tokens: int) -> tuple[int, str]:
    """How many measured requests exceed a limit, and the start of a message about them."""
    lengths = workload.total_tokens[workload.measured]
    count = int(np.count_nonzero(lengths > limit_tokens))
    return (
        count,
        f"{count:,} of {len(lengths):,} requests, of up to {lengths.max():,} tokens, exceed",
    )


def context_message(workload: Workload, model: str, context: int) -> str:
    longest = workload.total_tokens[workload.measured].max()
    return (
        f"{too_long(workload, context)[1]} the context of {context:,} tokens for {model}, and are "
        f"rejected. Use a model with a longer context, or raise it with --context {longest}."
    )


def _length_warnings(design: Design, workload: Workload) -> list[str]:
    server, longest = design.costs.server, design.longest_request
    count, opening = too_long(workload, longest)
    if not count:
        return []
    fault: InputError
    if longest == server.context:
        fault = InputError(context_message(workload, server.architecture.name, longest))
    else:
        fault = DoesNotFitError(
            f"{opening} the {longest:,} that the KV pool of {server} holds, and are rejected. "
            "Raise --tp, choose a larger GPU, or use --kv-dtype fp8."
        )
    if count == workload.measured_count:
        raise fault
    return [str(fault)]
