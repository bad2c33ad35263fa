"""One layout of a training job, sized and simulated, as `train` reports it."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ...estimators.kernel import constants
from ...estimators.memory.overhead import MemoryOverhead, verdict
from ...estimators.serving.confidence import Certainty
from ...estimators.training.campaign import Pace, WholeRun, whole_run
from ...estimators.training.confidence import TrainingConfidence
from ...estimators.training.memory import StageMemory
from ...estimators.training.step_builder import StepPlanner
from ...estimators.training.step_plan import DataParallelGroup
from ...estimators.training.tasks import SPENT_ON
from ...models.hardware.edits import RoofSensitivity
from ...models.hardware.prices import Price
from ...models.hardware.tiers import port_bytes_per_s
from ...models.llm.architecture import Architecture
from ...models.records.results import Record, Result
from ...models.training.campaign import Campaign
from ...models.training.cluster import NodeGroup
from ...models.training.job import OFFLOAD_TIERS, Training
from ...models.training.passes import sequence_flops
from ...models.training.rank_parameters import RankParameters
from ...models.training.stages import chunk_layers, distinct_stages
from ...sim.training.placement import Step
from ..memory.model import PeakMemory, with_overhead
from ..memory.node_tiers import Shortage, fullest_tiers, node_tier_bytes, shortages
from ..trainers.launch import FrameworkSettings, framework_settings
from ..trainers.rows import Run


class Room(NamedTuple):
    """What the fullest GPU needs, and the fullest node in each tier."""

    need: PeakMemory
    capacity_bytes: float
    tier_bytes: dict[str, float]
    shortages: list[Shortage]

    @property
    def short_tiers(self) -> list[str]:
        """The names of the tiers that are too small."""
        return [shortage.tier for shortage in self.shortages]

    @property
    def verdict(self) -> str:
        """That of the GPU's own memory."""
        return verdict(self.need.low_bytes, self.need.high_bytes, self.capacity_bytes)

    @property
    def fits(self) -> bool:
        """Whether the middle estimate fits the GPU, and every tier holds its part."""
        return self.need.peak_bytes <= self.capacity_bytes and not self.shortages


def room(planner: StepPlanner, job: Training, roles: list[DataParallelGroup]) -> Room:
    """Size every distinct stage of a job, on each kind of node that runs it."""
    model = planner.model
    unseen = MemoryOverhead(planner.calibration, job.framework)
    needs = []
    nodes = [dict.fromkeys(OFFLOAD_TIERS, 0.0)]
    short: list[Shortage] = []
    for role in roles:
        for stage in distinct_stages(model, job, role.node_groups):
            site = role.node_groups[stage]
            memory = StageMemory(model, job, stage, role.state_share)
            parts = memory.at_peak(job.batch, job.context)
            need = with_overhead(parts, unseen, job.gpus > 1, memory.doubtful_bytes(parts))
            needs.append((need, site.device.memory_bytes))
            offloaded = memory.offloaded(job.batch, job.context)
            nodes.append(node_tier_bytes(job, offloaded, site.node_gpus))
            short += shortages(nodes[-1], {tier: site.tier(tier).free_bytes for tier in nodes[-1]})
    need, capacity_bytes = max(needs, key=lambda pair: pair[0].peak_bytes / pair[1])
    worst = {shortage.tier: shortage for shortage in sorted(short)}
    return Room(need, capacity_bytes, fullest_tiers(nodes), list(worst.values()))


@dataclass(frozen=True)
class TrainingOption:
    """`docs/training.md` explains the fields."""

    dp: int
    tp: int
    pp: int
    cp: int
    ep: int
    micro_batch: int
    micro_batches: list[int]
    virtual_stages: int
    stage_layers: list[int]
    zero: int
    shard_group: int
    recompute: str
    offload: str
    sequence_parallel: bool
    method: str
    framework: str
    step_s: float
    step_s_low: float
    step_s_high: float
    tokens_per_s_per_gpu: float
    mfu: float
    time_s: dict[str, float]
    bound_by: str
    peak_bytes: int
    at_peak: dict[str, int]
    verdict: str
    host_bytes: int
    cxl_bytes: int
    drive_bytes: int
    power_w: float
    usd_per_hour: float | None
    run: WholeRun | None
    certainty: Certainty
    settings: str
    settings_for: str
    settings_version: str
    settings_usage: str
    settings_env: dict[str, str]
    settings_code: str
    settings_omit: list[str]
    scenario: str
    _step: Step = field(repr=False, compare=False)


@dataclass(frozen=True)
class Remedy:
    options: dict[str, object]  # arguments of `train`
    text: str
    step_s: float
    alters_results: bool


@dataclass(frozen=True)
class TrainingPlan(Result):
    model: str
    gpu: str
    gpus: int
    other_gpu: str | None
    other_gpus: int
    seq_len: int
    global_batch: int
    options: list[TrainingOption]
    learning_changed_by: str | None
    message: str | None  # why there is no option
    changes: list[Remedy]
    sensitivity: list[RoofSensitivity] | None
    warnings: list[str]
    record: Record


class Simulated(NamedTuple):
    job: Training
    room: Room
    steps: list[Step]  # of each role

    @property
    def slowest(self) -> Step:
        return max(self.steps, key=lambda step: step.step_s)


def _power_w(planner: StepPlanner, found: Simulated, node_groups: tuple[NodeGroup, ...]) -> float:
    """With each device's constants from serving runs, which hold it to its limit."""
    step_s, shares = found.slowest.step_s, dict[NodeGroup, list[float]]()
    for step in found.steps:
        busy = step.stage_spent_s[:, : SPENT_ON.index("layer_collectives")].sum(axis=1) / step_s
        peaks = step.peak_shares * step.step_s / step_s
        for site, working, peak in zip(step.role.node_groups, busy, peaks, strict=True):
            power = constants.power_shares(planner.calibration, site.device)
            wanted = power.busy + power.working + power.compute * peak / max(working, 1e-9)
            shares.setdefault(site, []).append(power.idle + working * min(wanted, 1 - power.idle))
    return float(
        sum(s.gpus * s.device.tdp_w * sum(shares[s]) / len(shares[s]) for s in node_groups)
    )


def _checkpoint_bytes(model: Architecture, job: Training) -> float:
    """What is trained, and its optimizer's state."""
    holdings = RankParameters(model, replace(job, tp=1, ep=1))
    held = [holdings.ends(True, True), *map(holdings.layer, model.stack)]
    each_bytes = 0 if holdings.widths.master else holdings.widths.trained
    return sum(holdings.state_bytes(own) + own.trained * each_bytes for own in held)


def _settings(run: Run, steps: list[Step]) -> FrameworkSettings:
    """No framework has a setting that gives two kinds of rank unequal work or state."""
    printed = framework_settings(run)
    shares = {(step.role.passes, step.role.state_share) for step in steps}
    if printed.settings and len(shares) > 1:
        uneven = "the uneven split between the two kinds of GPU"
        return printed._replace(settings_omit=[*printed.settings_omit, uneven])
    return printed


def describe_training(
    planner: StepPlanner,
    found: Simulated,
    node_groups: tuple[NodeGroup, ...],
    campaign: Campaign,
    prices: list[Price | None],
    scenario: str,
) -> TrainingOption:
    model, job, step = planner.model, found.job, found.slowest
    sure = TrainingConfidence(model, job, node_groups[0].device, planner.calibration)
    sequences_per_s = (job.global_batch or 0) / step.step_s
    forward, backward = sequence_flops(model, job)
    flops_per_s = sequences_per_s * (forward + (backward if job.has_backward else forward))
    peak = sum(site.gpus * site.device.flops_per_s("bf16") for site in node_groups)
    usd = [p.total_usd_per_hour((1, s.gpus)) for p, s in zip(prices, node_groups, strict=True) if p]
    pace = Pace(
        job.gpus,
        sum(-(-site.gpus // site.node_gpus) for site in node_groups),
        sequences_per_s * job.context,
        flops_per_s,
        _power_w(planner, found, node_groups),
        sum(usd) if all(prices) else None,
        _checkpoint_bytes(model, job),
        sum(site.gpus * port_bytes_per_s(site.device, "host") for site in node_groups),
    )
    need, tiers = found.room.need, found.room.tier_bytes
    return TrainingOption(
        **{key: getattr(job, key) for key in ("dp", "tp", "pp", "cp", "ep", "virtual_stages")},
        **{key: getattr(job, key) for key in ("zero", "recompute", "offload", "framework")},
        sequence_parallel=job.sequence_parallel,
        micro_batch=job.batch,
        micro_batches=[own.role.passes for own in found.steps],
        stage_layers=list(map(len, chunk_layers(model, job))),
        shard_group=job.zero_group_size,
        method=job.train,
        step_s=step.step_s,
        step_s_low=step.step_s * sure.spread[0],
        step_s_high=step.step_s * sure.spread[1],
        tokens_per_s_per_gpu=pace.tokens_per_s / job.gpus,
        mfu=flops_per_s / peak,
        time_s=step.time_s,
        bound_by=max(step.time_s, key=step.time_s.__getitem__),
        peak_bytes=round(need.peak_bytes),
        at_peak={name: round(size) for name, size in need.parts.items() if round(size)},
        verdict=found.room.verdict,
        host_bytes=round(tiers["host"]),
        cxl_bytes=round(tiers["cxl"]),
        drive_bytes=round(tiers["nvme"]),
        power_w=pace.power_w,
        usd_per_hour=pace.usd_per_hour,
        run=whole_run(campaign, pace) if campaign.tokens or campaign.budget_usd else None,
        certainty=sure.certainty(is_mixed=len(node_groups) > 1),
        **_settings(Run(model, job, node_groups[0].device), found.steps)._asdict(),
        scenario=scenario,
        _step=step,
    )
