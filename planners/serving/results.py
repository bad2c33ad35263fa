"""What a plan reports: the options that won, and why the others lost.

`docs/commands.md` explains the fields, which are also the keys of the JSON document.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace

from ...estimators.intervals import Certainty
from ...estimators.posterior import chance_below, quantile
from ...models.base.progress import Progress
from ...models.records.results import Record, Result
from ...models.scenarios.serving import SAFE_CONFIDENCE, Scenario
from ...sim.metrics.results import Latency, Simulation
from ...sim.metrics.summary import run_scenario
from ...sim.serving.design import Design
from ...sim.serving.run import Run
from ..engines.launch import launch_notes, router_command, serve_command
from ..space.candidates import Candidate, Layout
from ..trials.benchmark import plan_benchmark
from ..trials.loads import Load
from ..trials.measurement import MeasuringRun, choose_runs
from .outlook import Outlook, Size

_NOTABLE_CHANCE = 10  # In percent. A runner-up that is less likely to be the best is ruled out.


@dataclass(frozen=True)
class PlanOption(Simulation):
    """A deployment that met the targets: its simulation, and how to start it and check it."""

    rented_gpus: int
    headroom: float | None  # The load may grow by this factor. It is None for a single burst.
    limited_by: list[str]  # These targets fail first as the load grows.
    # What it most likely needs. Under a confidence of 50%, the middle may be out of reach.
    middle_gpus: int | None
    middle_usd_per_hour: float | None
    middle_replicas: int | None
    middle_prefill_replicas: int | None
    middle_request_rate_per_s: float | None  # Given GPUs most likely take this rate.
    chance_beats_first: float | None  # In percent, that it truly costs less, or takes more.
    ranking_within_error: bool  # That chance is too large to rule it out.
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
    _outlook: Outlook = field(repr=False, compare=False)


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
class Measurement:
    """The benchmark of one replica that would narrow an option most, and what it is worth.

    The figures `after` assume that its results bear out the middle estimate. Those of a count or a
    rate are None if it is out of reach, or is not what the plan searched for.
    """

    runs: list[MeasuringRun]
    duration_s: float
    confidence: float  # It is the plan's, or 90 if that is not over 50.
    error_left: float  # This share of the error of its step times would remain.
    safe_gpus: int | None
    safe_gpus_after: int | None
    safe_request_rate_per_s: float | None
    safe_request_rate_after_per_s: float | None


@dataclass(frozen=True)
class Plan(Result):
    """The answer of `roofcast plan`."""

    model: str
    traffic: str
    targets_ms: dict[str, float]
    percentile: float
    confidence: float
    cautious: bool  # The confidence is over 50%.
    ranked_by: str  # It is "cost" or "rate".
    options: list[PlanOption]
    measurement: Measurement | None  # It is for the first option.
    frontier: list[PlanOption] | None  # These are the best options for other targets.
    mix: GpuMix | None
    rejected: list[Rejection]
    out_of_reach: list[OutOfReach]
    message: str | None  # This says why there is no option.
    highest_confidence: float | None  # With no option, a plan exists at this confidence.
    warnings: list[str]
    record: Record
    # What the text needs to print the next commands: the user's own, and the file that it saved.
    _asked: str = field(default="roofcast plan ...", repr=False, compare=False)
    _saved: str | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Finalist:
    """A design that the search has confirmed, with the recorded run that confirmed it."""

    scenario: Scenario
    layout: Layout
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


def report_option(
    finalist: Finalist, middle: Size | None, load: Load, progress: Progress
) -> PlanOption:
    """Summarises a finalist's run as `simulate` would, and adds its commands and its benchmark."""
    scenario = finalist.scenario
    deployment = scenario.deployment
    config = finalist.design.config
    workload = finalist.run.workload
    simulation = run_scenario(scenario, progress=progress, run=finalist.run)
    middle_design = finalist.candidate.reliability.middle.sized(1, finalist.size.prefill_replicas)
    benchmark = plan_benchmark(scenario, simulation, workload, finalist.design, middle_design)
    pools = [(config.gpus, deployment.replicas)]
    prefill_command = None
    if prefill := finalist.design.prefill:
        pools.append((prefill.config.gpus, prefill.replicas))
        prefill_command = serve_command(prefill.config, deployment, workload.traits, "prefill")
    return PlanOption(
        **vars(simulation),
        **{f"bench_{name}": value for name, value in benchmark._asdict().items()},
        rented_gpus=scenario.price.rented_gpus(*pools) if scenario.price else simulation.gpus,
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
        command=serve_command(config, deployment, workload.traits, "decode" if prefill else None),
        prefill_command=prefill_command,
        router_command=router_command(config, deployment),
        launch_notes=launch_notes(config, deployment),
        scenario=scenario.to_toml(asdict(simulation.record)),
        _outlook=Outlook(
            finalist.layout,
            finalist.candidate,
            load.with_traffic(scenario.traffic),
            finalist.size,
            middle,
            finalist.headroom,
            "ttft" in finalist.limited_by,
        ),
    )
