"""What a plan reports: the options that won, and why the others lost."""

from dataclasses import asdict, dataclass

from ...estimators.serving.confidence import Certainty
from ...models.base.progress import Progress
from ...models.records.calibration import Calibration
from ...models.records.results import Record, Result
from ...models.scenarios.serving import Scenario
from ...sim.metrics.results import Latency, Simulation
from ...sim.metrics.summary import run_scenario
from ...sim.serving.design import Design, make_design
from ...sim.serving.run import Run
from ..engines.launch import launch_notes, router_command, serve_command
from .bench import plan_benchmark


@dataclass(frozen=True)
class PlanOption(Simulation):
    """A deployment that met the targets: its simulation, and what it takes to run and check it."""

    rented_gpus: int
    headroom: float | None  # None for requests that all arrive at once
    limited_by: list[str]  # the targets that fail first as the load grows
    middle_replicas: int | None  # what the middle estimate would need, in a cautious plan
    middle_prefill_replicas: int | None
    weight_dtype: str
    kv_dtype: str
    context: int  # the longest request that the command accepts
    model_context: int | None
    command: str  # of the decoders, where the pools are apart
    prefill_command: str | None
    router_command: str | None
    launch_notes: list[str]  # what the commands hold for, and what to add to them
    bench_command: str
    bench_expects: dict[str, float | None]
    bench_load_share: float  # of the planned load on the replicas that the benchmark drives
    bench_meets_targets: bool
    scenario: str


@dataclass(frozen=True)
class Rejection:
    gpu: str
    tp: int | None
    reason: str


@dataclass(frozen=True)
class OutOfReach:
    target: str
    target_ms: float
    best_ms: float
    gpu: str
    tp: int
    replicas: int | None  # None where that is the latency with no other request


@dataclass(frozen=True)
class MixMember:
    """The replicas of one layout in a mix."""

    gpu: str
    gpus: int
    tp: int
    replicas: int
    usd_per_hour: float
    request_share: float
    takes: list[list[float]]  # of prompts up to so many tokens, this share; empty if it takes all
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
    usd_per_hour: float
    saving: float | None  # over the best single type, if there is one
    members: list[MixMember]
    met_share: float | None
    scenario: str


@dataclass(frozen=True)
class Plan(Result):
    """`docs/commands.md` explains the fields."""

    model: str
    traffic: str
    targets_ms: dict[str, float]
    percentile: float
    cautious: bool
    ranked_by: str  # cost or rate
    options: list[PlanOption]
    frontier: list[PlanOption] | None  # the best option for tighter and for looser targets
    mix: GpuMix | None
    rejected: list[Rejection]
    out_of_reach: list[OutOfReach]
    message: str | None  # why there is no option
    warnings: list[str]
    record: Record


@dataclass(frozen=True)
class Finalist:
    scenario: Scenario
    design: Design
    run: Run  # the recorded one that confirmed it
    headroom: float | None
    limited_by: list[str]
    middle_replicas: int | None = None
    middle_prefill_replicas: int | None = None


def report_option(finalist: Finalist, calibration: Calibration, progress: Progress) -> PlanOption:
    """Its figures come from its own scenario, just as `simulate` would get them."""
    scenario, server = finalist.scenario, finalist.design.costs.server
    deployment, workload = scenario.deployment, finalist.run.workload
    simulation = run_scenario(scenario, progress=progress, run=finalist.run)
    middle, traits = make_design(deployment, server, calibration), workload.traits
    benchmark = plan_benchmark(scenario, simulation, workload, finalist.design, middle)
    sender = middle.prefill
    pools = [(server.gpus, deployment.replicas)]
    pools += [(sender.costs.server.gpus, sender.replicas)] if sender else []
    price = scenario.price
    return PlanOption(
        **vars(simulation),
        rented_gpus=price.rented_gpus(*pools) if price else simulation.gpus,
        headroom=finalist.headroom,
        limited_by=finalist.limited_by,
        middle_replicas=finalist.middle_replicas,
        middle_prefill_replicas=finalist.middle_prefill_replicas,
        weight_dtype=server.precision.weight_dtype,
        kv_dtype=server.precision.kv,
        context=server.context,
        model_context=server.architecture.context,
        command=serve_command(server, deployment, traits, "decode" if sender else None),
        prefill_command=serve_command(sender.costs.server, deployment, traits, "prefill")
        if sender
        else None,
        router_command=router_command(server, deployment),
        launch_notes=launch_notes(server, deployment),
        bench_command=benchmark.command,
        bench_expects=benchmark.expects,
        bench_load_share=benchmark.load_share,
        bench_meets_targets=benchmark.meets_targets,
        scenario=scenario.to_toml(asdict(simulation.record)),
    )
