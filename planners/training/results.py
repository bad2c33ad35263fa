"""The answer of `train`, and how a simulated layout is described in it."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace

from ...estimators.intervals import Certainty
from ...estimators.kernel.constants import power_shares
from ...estimators.training.campaign import SteadyState, WholeRun, whole_run
from ...estimators.training.confidence import training_certainty
from ...estimators.training.tasks import SPENT_ON
from ...models.hardware.bills import Billed, Rental, billed
from ...models.hardware.edits import RoofSensitivity
from ...models.hardware.tiers import port_bytes_per_s
from ...models.llm.architecture import Architecture
from ...models.records.results import Record, Result
from ...models.training.campaign import Campaign
from ...models.training.cluster import NodeGroup
from ...models.training.defaults import Options
from ...models.training.job import Training
from ...models.training.passes import sequence_flops
from ...models.training.rank_parameters import RankParameters
from ...models.training.stages import chunk_layers
from ..trainers.launch import trainer_for
from .candidate import Candidate, Step


@dataclass(frozen=True)
class TrainingOption(Billed):
    """One layout that fits, with its step time, its memory and its framework's settings.

    `docs/training.md` explains each field.
    """

    dp: int
    tp: int
    pp: int
    cp: int
    ep: int
    micro_batch: int
    micro_batches: list[int]  # in a step, for each kind of data-parallel rank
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
    time_s: dict[str, float]  # where the step's time goes
    bound_by: str
    peak_bytes: int
    at_peak: dict[str, int]  # the bytes of each part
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
    _step: Step = field(repr=False, compare=False)  # for the plot of the pipeline


@dataclass(frozen=True)
class Remedy:
    """A change to the question with which a layout fits, or is much faster."""

    options: dict[str, object]  # as arguments of `train`
    text: str  # the same, as command-line flags
    step_s: float
    alters_results: bool  # whether it changes what is learned


@dataclass(frozen=True)
class TrainingPlan(Result):
    """The fastest layouts of a training job, or what would make one fit."""

    model: str
    gpu: str
    gpus: int
    other_gpu: str | None
    other_gpus: int
    seq_len: int
    global_batch: int
    options: list[TrainingOption]
    learning_changed_by: str | None  # the flags that `try_lossy` added
    message: str | None  # why there is no option
    changes: list[Remedy]
    sensitivity: list[RoofSensitivity] | None
    warnings: list[str]
    record: Record
    _values: Options = field(repr=False, compare=False)  # the question, with any instance it chose


def _power_w(candidate: Candidate, node_groups: tuple[NodeGroup, ...]) -> float:
    """Return the mean power of all the GPUs, from the constants that serving runs have fitted."""
    step_s = candidate.step_s
    tdp_shares = defaultdict(list)  # of each stage, by its nodes
    for step in candidate.steps:
        kernels_s = step.stage_spent_s[:, : SPENT_ON.index("layer_collectives")].sum(axis=1)
        stages = zip(step.group.stage_nodes, kernels_s / step_s, step.peak_s / step_s, strict=True)
        for nodes, busy_share, peak_share in stages:
            power = power_shares(candidate.planner.calibration, nodes.device)
            wanted = power.busy + power.working + power.compute * peak_share / max(busy_share, 1e-9)
            tdp_shares[nodes].append(power.idle + busy_share * min(wanted, 1 - power.idle))
    return float(
        sum(n.gpus * n.device.tdp_w * sum(tdp_shares[n]) / len(tdp_shares[n]) for n in node_groups)
    )


def _checkpoint_bytes(model: Architecture, job: Training) -> float:
    """Return the size of the optimizer's state, and of the trained weights if it has no copy."""
    whole = RankParameters(model, replace(job, tp=1, ep=1))
    each_bytes = 0 if whole.master_bytes else whole.trained_bytes
    states = [whole.ends(True, True), *map(whole.layer, model.stack)]
    return sum(whole.optimizer_bytes(state) + state.trained * each_bytes for state in states)


def describe(
    candidate: Candidate,
    node_groups: tuple[NodeGroup, ...],
    rentals: list[Rental | None],
    campaign: Campaign,
    scenario: str,
) -> TrainingOption:
    """Return a layout as `train` reports it. `rentals` has an entry for each kind of node."""
    job = candidate.job
    model = candidate.planner.model
    device = node_groups[0].device
    step = max(candidate.steps, key=lambda step: step.step_s)
    time_s = step.breakdown_s()
    is_mixed = len(node_groups) > 1
    calibration = candidate.planner.calibration
    certainty = training_certainty(step.plan, step.critical_path, calibration, is_mixed)
    low, high = certainty.step_time_interval

    sequences_per_s = (job.global_batch or 0) / step.step_s
    forward, backward = sequence_flops(model, job)
    costs = [rental.usd_per_hour for rental in rentals if rental]
    steady = SteadyState(
        gpus=job.gpus,
        nodes=sum(math.ceil(nodes.gpus / nodes.node_gpus) for nodes in node_groups),
        tokens_per_s=sequences_per_s * job.context,
        flops_per_s=sequences_per_s * (forward + (backward if job.has_backward else forward)),
        power_w=_power_w(candidate, node_groups),
        usd_per_hour=sum(costs) if all(rentals) else None,
        checkpoint_bytes=_checkpoint_bytes(model, job),
        host_bytes_per_s=sum(n.gpus * port_bytes_per_s(n.device, "host") for n in node_groups),
    )
    peak_flops_per_s = sum(nodes.gpus * nodes.device.flops_per_s("bf16") for nodes in node_groups)

    settings = trainer_for(model, job, device).settings()
    shares = {(group.micro_batches, group.state_share) for group in candidate.groups}
    if settings.settings and len(shares) > 1:  # no framework has a setting for this
        settings.settings_omit.append("the uneven split between the two kinds of GPU")

    same_names = ("dp", "tp", "pp", "cp", "ep", "virtual_stages", "zero", "recompute", "offload")
    return TrainingOption(
        **{name: getattr(job, name) for name in same_names},
        sequence_parallel=job.sequence_parallel,
        framework=job.framework,
        micro_batch=job.batch,
        micro_batches=[group.micro_batches for group in candidate.groups],
        stage_layers=list(map(len, chunk_layers(model, job))),
        shard_group=job.zero_group_size,
        method=job.train,
        step_s=step.step_s,
        step_s_low=low * step.step_s,
        step_s_high=high * step.step_s,
        tokens_per_s_per_gpu=steady.tokens_per_s / job.gpus,
        mfu=steady.flops_per_s / peak_flops_per_s,
        time_s=time_s,
        bound_by=max(time_s, key=time_s.__getitem__),
        peak_bytes=round(candidate.peak.peak_bytes),
        at_peak={name: round(size) for name, size in candidate.peak.parts.items() if round(size)},
        verdict=candidate.verdict,
        host_bytes=round(candidate.tier_bytes["host"]),
        cxl_bytes=round(candidate.tier_bytes["cxl"]),
        drive_bytes=round(candidate.tier_bytes["nvme"]),
        power_w=steady.power_w,
        usd_per_hour=steady.usd_per_hour,
        **billed(rentals[0]),
        run=whole_run(campaign, steady) if campaign.given() else None,
        certainty=certainty,
        **settings._asdict(),
        scenario=scenario,
        _step=step,
    )
