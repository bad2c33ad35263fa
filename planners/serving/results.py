"""What a plan reports: the options that won, and why the others lost.

`docs/commands.md` explains the fields, which are also the keys of the JSON document.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from ...estimators.intervals import Certainty
from ...models.base.progress import Progress
from ...models.records.results import Record, Result
from ...models.scenarios.serving import Scenario
from ...sim.metrics.results import Latency, Simulation
from ...sim.metrics.summary import run_scenario
from ...sim.serving.design import Design
from ...sim.serving.run import Run
from ..engines.launch import launch_notes, router_command, serve_command
from ..trials.benchmark import plan_benchmark


@dataclass(frozen=True)
class PlanOption(Simulation):
    """A deployment that met the targets: its simulation, and how to start it and check it."""

    rented_gpus: int
    headroom: float | None  # The load may grow by this factor. It is None for a single burst.
    limited_by: list[str]  # These targets fail first as the load grows.
    middle_replicas: int | None  # In a cautious plan, the middle estimate would need this many.
    middle_prefill_replicas: int | None
    weight_dtype: str
    kv_dtype: str
    context: int  # The command accepts requests of up to this many tokens.
    model_context: int | None
    command: str  # In a disaggregated deployment, this starts a decode replica.
    prefill_command: str | None
    router_command: str | None
    launch_notes: list[str]  # These say what the commands hold for, and what to add to them.
    bench_command: str
    bench_expects: dict[str, float | None]
    bench_load_share: float  # The benchmark puts this share of the planned load on its replicas.
    bench_meets_targets: bool
    scenario: str  # This is the text of a scenario file.


@dataclass(frozen=True)
class Rejection:
    """A layout that is not among the options, and why."""

    gpu: str
    tp: int | None
    reason: str


@dataclass(frozen=True)
class OutOfReach:
    """A latency target, and the best that one layout reached."""

    target: str
    target_ms: float
    best_ms: float
    gpu: str
    tp: int
    replicas: int | None  # It is None if `best_ms` is the latency on an idle replica.


@dataclass(frozen=True)
class MixMember:
    """The replicas of one layout in a mix of GPU types."""

    gpu: str
    gpus: int
    tp: int
    replicas: int
    usd_per_hour: float
    request_share: float
    takes: list[list[float]]  # Each pair is a longest prompt and a share. With none, it takes all.
    ttft_ms: Latency
    tpot_ms: Latency
    bound_by: str
    certainty: Certainty
    command: str
    launch_notes: list[str]
    context: int
    model_context: int | None


@dataclass(frozen=True)
class GpuMix:
    """The cheapest way found to split the traffic among GPU types."""

    usd_per_hour: float
    saving: float | None  # This is a share of the best single type's cost, if there is one.
    members: list[MixMember]
    met_share: float | None
    scenario: str


@dataclass(frozen=True)
class Plan(Result):
    """The answer of `roofcast plan`."""

    model: str
    traffic: str
    targets_ms: dict[str, float]
    percentile: float
    cautious: bool
    ranked_by: str  # It is "cost" or "rate".
    options: list[PlanOption]
    frontier: list[PlanOption] | None  # These are the best options for other targets.
    mix: GpuMix | None
    rejected: list[Rejection]
    out_of_reach: list[OutOfReach]
    message: str | None  # This says why there is no option.
    warnings: list[str]
    record: Record


@dataclass(frozen=True)
class Finalist:
    """A design that the search has confirmed, with the recorded run that confirmed it."""

    scenario: Scenario
    design: Design
    run: Run
    middle: Design  # This is the same design with the middle estimate of step times.
    headroom: float | None = None
    limited_by: Sequence[str] = ()


def report_option(finalist: Finalist, progress: Progress) -> PlanOption:
    """Summarises a finalist's run as `simulate` would, and adds its commands and its benchmark."""
    scenario = finalist.scenario
    deployment = scenario.deployment
    config = finalist.design.config
    workload = finalist.run.workload
    simulation = run_scenario(scenario, progress=progress, run=finalist.run)
    benchmark = plan_benchmark(scenario, simulation, workload, finalist.design, finalist.middle)
    pools = [(config.gpus, deployment.replicas)]
    prefill_command = None
    if prefill := finalist.middle.prefill:
        pools.append((prefill.config.gpus, prefill.replicas))
        prefill_command = serve_command(prefill.config, deployment, workload.traits, "prefill")
    return PlanOption(
        **vars(simulation),
        **{f"bench_{name}": value for name, value in benchmark._asdict().items()},
        rented_gpus=scenario.price.rented_gpus(*pools) if scenario.price else simulation.gpus,
        headroom=finalist.headroom,
        limited_by=list(finalist.limited_by),
        middle_replicas=None,
        middle_prefill_replicas=None,
        weight_dtype=config.precision.weight_dtype,
        kv_dtype=config.precision.kv,
        context=config.context,
        model_context=config.architecture.context,
        command=serve_command(config, deployment, workload.traits, "decode" if prefill else None),
        prefill_command=prefill_command,
        router_command=router_command(config, deployment),
        launch_notes=launch_notes(config, deployment),
        scenario=scenario.to_toml(asdict(simulation.record)),
    )
