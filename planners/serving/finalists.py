"""Turns a design that the search has confirmed into an option of the plan."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from ...estimators.posterior import chance_below, quantile
from ...models.hardware.devices import Device
from ...models.hardware.mig import is_slice, setup_notes
from ...models.hardware.prices import whole_nodes
from ...models.scenarios.serving import SAFE_CONFIDENCE, Scenario
from ...sim.metrics.summary import run_scenario
from ...sim.serving.design import Design
from ...sim.serving.run import Run
from ..engines.launch import launch_notes, router_command, serve_commands, worker_command
from ..space.candidates import Candidate
from ..space.search_space import rented_gpus
from ..trials.benchmark import plan_benchmark
from ..trials.loads import Load
from ..trials.measurement import choose_runs
from .brackets import Size
from .outlook import Outlook
from .results import Measurement, PlanOption

_NOTABLE_CHANCE = 10  # In percent. A runner-up that is less likely to be the best is ruled out.


@dataclass(frozen=True)
class Finalist:
    """A design that the search has confirmed, with the recorded run that confirmed it."""

    scenario: Scenario
    candidate: Candidate
    design: Design
    size: Size
    run: Run
    headroom: float | None = None
    limited_by: Sequence[str] = ()


def plan_measurement(option: PlanOption) -> Measurement:
    """Chooses the runs for an option, and reads their worth from its outlook."""
    outlook = option._outlook
    runs, error_left = choose_runs(outlook.candidate.reliability, outlook.candidate.design)
    confidence = option.confidence if option.cautious else SAFE_CONFIDENCE
    # A smaller error at this chance is as far out as today's error is at a lower one.
    chances = confidence / 100, chance_below(quantile(confidence / 100) * error_left)
    is_rate = bool(outlook.sized.rate_per_s)
    gpus, gpus_after = (None if is_rate else outlook.gpus_at(chance) for chance in chances)
    rate, rate_after = ((is_rate and outlook.rate_at(chance)) or None for chance in chances)
    duration_s = sum(run.duration_s for run in runs)
    return Measurement(runs, duration_s, confidence, error_left, gpus, gpus_after, rate, rate_after)


def ranked_against(option: PlanOption, first: PlanOption) -> PlanOption:
    """Adds the chance that the option is in truth better than the first."""
    percent = round(100 * option._outlook.chance_to_beat(first._outlook))
    return replace(
        option, chance_beats_first=percent, ranking_within_error=percent >= _NOTABLE_CHANCE
    )


def _nodes(finalist: Finalist) -> int:
    """Counts the machines of all the pools. Where a price is a node's, they are of that size."""
    design = finalist.design
    price = finalist.scenario.price
    by_type: dict[tuple[Device, int], list[tuple[int, int]]] = {}
    for pool in design.pools:
        config = pool.config
        node_gpus = max(config.device.gpus_per_node, config.gpus // config.nodes)
        is_own = config.device == design.config.device and not is_slice(config.device)
        if price and price.gpus > 1 and is_own:
            node_gpus = price.gpus
        replicas = finalist.size.replicas if pool is design else pool.replicas
        by_type.setdefault((config.device, node_gpus), []).append((config.gpus, replicas))
    return sum(whole_nodes(node_gpus, *pools) for (_, node_gpus), pools in by_type.items())


def report_option(finalist: Finalist, middle: Size | None, load: Load) -> PlanOption:
    """Summarises a finalist's run as `simulate` would, and adds its commands and its benchmark."""
    scenario = finalist.scenario
    deployment = scenario.deployment
    config = finalist.design.config
    workload = finalist.run.workload
    simulation = run_scenario(scenario, run=finalist.run)
    middle_design = finalist.candidate.reliability.middle.sized(1, finalist.size.prefill_replicas)
    benchmark = plan_benchmark(scenario, simulation, workload, finalist.design, middle_design)
    prefill_commands = prefill_worker = None
    if prefill := finalist.design.prefill:
        prefill_commands = serve_commands(prefill.config, deployment, workload.traits, "prefill")
        prefill_worker = worker_command(prefill.config, deployment, workload.traits, "prefill")
    role = "decode" if prefill else None
    commands = serve_commands(config, deployment, workload.traits, role)
    prefill_gpu = simulation.pools[-1].gpu
    return PlanOption(
        **vars(simulation),
        **{f"bench_{name}": value for name, value in benchmark._asdict().items()},
        ep=config.parallel.ep,
        attention_dp=config.parallel.attention_dp,
        dcp=config.parallel.dcp,
        prefill_gpu=None if prefill_gpu == simulation.gpu else prefill_gpu,
        nodes=simulation.instances or _nodes(finalist),
        rented_gpus=rented_gpus(*finalist.size.pools),
        headroom=finalist.headroom,
        limited_by=list(finalist.limited_by),
        middle_gpus=middle and middle.gpus,
        middle_usd_per_hour=middle and middle.usd_per_hour,
        middle_replicas=middle and middle.replicas,
        middle_prefill_replicas=(middle and middle.prefill_replicas) or None,
        middle_request_rate_per_s=middle and middle.rate_per_s,
        chance_beats_first=None,
        ranking_within_error=False,
        weight_dtype=config.precision.weight_dtype,
        kv_dtype=config.precision.kv,
        context=config.context,
        model_context=config.architecture.context,
        command=commands[0],
        prefill_command=prefill_commands[0] if prefill_commands else None,
        node_commands=commands,
        prefill_node_commands=prefill_commands,
        worker_command=worker_command(config, deployment, workload.traits, role),
        prefill_worker_command=prefill_worker,
        router_command=router_command(config, deployment),
        launch_notes=[*launch_notes(config, deployment), *setup_notes(config.device)],
        scenario=scenario.to_toml(asdict(simulation.record)),
        _outlook=Outlook(
            finalist.candidate,
            load.with_traffic(scenario.traffic),
            finalist.size,
            middle,
            finalist.headroom,
            "ttft" in finalist.limited_by,
        ),
    )
