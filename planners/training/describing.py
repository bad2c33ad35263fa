"""How a simulated layout on rented GPUs becomes an option of `train`'s answer."""

import math
from dataclasses import asdict, replace

from ...estimators.training.campaign import SteadyState
from ...models.hardware.bills import billed
from ...models.hardware.tiers import port_bytes_per_s
from ...models.llm.architecture import Architecture
from ...models.records.results import Record, make_record
from ...models.scenarios.training import training_toml
from ...models.training.job import Training
from ...models.training.passes import sequence_flops
from ...models.training.rank_parameters import RankParameters
from ...models.training.rollout import rollout_of
from ...models.training.stages import chunk_layers, count_layers
from ..trainers.launch import trainer_for
from .candidate import Candidate
from .layouts import Layout
from .question import Question
from .renting.choice import Choice
from .renting.costs import RunCost
from .results import TrainingOption


def _checkpoint_bytes(model: Architecture, job: Training) -> float:
    """Return the size of the optimizer's state, and of the trained weights if it has no copy."""
    whole = RankParameters(model, replace(job, tp=1, ep=1))
    each_bytes = 0 if whole.master_bytes else whole.trained_bytes
    layers = count_layers(model, range(model.layers))
    states = [(whole.ends(True, True), 1), *((whole.layer(each), n) for each, n in layers.items())]
    return sum(
        n * (whole.optimizer_bytes(state) + state.trained * each_bytes) for state, n in states
    )


def steady_state(question: Question, choice: Choice, candidate: Candidate) -> SteadyState:
    """Return a layout's throughput, power and cost between checkpoints and failures."""
    job = candidate.mean_job
    model = candidate.planner.model
    node_groups = choice.search.node_groups
    sequences_per_s = (job.global_batch or 0) / candidate.step_s
    forward, backward = sequence_flops(model, job)
    return SteadyState(
        gpus=choice.search.gpus,
        nodes=sum(math.ceil(nodes.gpus / nodes.node_gpus) for nodes in node_groups),
        tokens_per_s=question.step_tokens(job) / candidate.step_s,
        flops_per_s=sequences_per_s * (forward + (backward if job.has_backward else forward)),
        power_w=candidate.power_w,
        usd_per_hour=choice.usd_per_hour,
        checkpoint_bytes=_checkpoint_bytes(model, job),
        host_bytes_per_s=sum(n.gpus * port_bytes_per_s(n.device, "host") for n in node_groups),
    )


def choice_record(choice: Choice) -> Record:
    """Return the versions and the price that a choice's figures come from."""
    rental = choice.rentals[0]
    return make_record(choice.search.planner.calibration, price=rental.price if rental else None)


def _scenario(choice: Choice, candidate: Candidate) -> str:
    """Return the scenario file that repeats a layout."""
    job = candidate.job
    chosen = {key: getattr(job, key) for key in (*Layout._fields, "framework")}
    settled = {**choice.values, **job.given(), **chosen, "shard_group": job.zero_group_size}
    return training_toml({**settled, **candidate.settled}, asdict(choice_record(choice)))


def describe(
    question: Question, choice: Choice, candidate: Candidate, cost: RunCost
) -> TrainingOption:
    """Return a layout as `train` reports it."""
    job = candidate.job
    node_groups = choice.search.node_groups
    step = candidate.slowest_step
    time_s = candidate.breakdown_s()
    certainty = candidate.certainty
    low, high = certainty.step_time_interval
    steady = steady_state(question, choice, candidate)
    peak_flops_per_s = sum(nodes.gpus * nodes.device.flops_per_s("bf16") for nodes in node_groups)

    rollout = rollout_of(candidate.settled, job)
    settings = trainer_for(question.planner.model, job, node_groups[0].device, rollout).settings()
    shares = {(group.micro_batches, group.state_share) for group in candidate.groups}
    if settings.settings and len(shares) > 1:  # no framework has a setting for this
        settings.settings_omit.append("the uneven split between the two kinds of GPU")

    same_names = ("dp", "tp", "pp", "cp", "ep", "virtual_stages", "zero", "recompute", "offload")
    usd = cost.run.usd
    is_budget = question.campaign.budget_usd  # Slower steps then mean fewer tokens.
    least, most = (1, 1) if is_budget else (low, high)
    return TrainingOption(
        gpu=node_groups[0].device.id,
        gpus=steady.gpus,
        global_batch=job.global_batch or 0,
        usd=usd,
        usd_low=usd and least * usd,
        usd_high=usd and most * usd,
        run_s=cost.time_s,
        run_s_low=least * cost.time_s,
        run_s_high=most * cost.time_s,
        within_s=cost.time_s if is_budget else cost.within_s,
        **{name: getattr(job, name) for name in same_names},
        sequence_parallel=job.sequence_parallel,
        framework=job.framework,
        micro_batch=job.batch,
        micro_batches=[group.micro_batches for group in candidate.groups],
        stage_layers=list(map(len, chunk_layers(question.planner.model, job))),
        shard_group=job.zero_group_size,
        method=job.train,
        step_s=candidate.step_s,
        step_s_low=low * candidate.step_s,
        step_s_high=high * candidate.step_s,
        tokens_per_s_per_gpu=steady.tokens_per_s / steady.gpus,
        padding_share=question.batches.padding_share(job) if question.batches else None,
        mfu=steady.flops_per_s / peak_flops_per_s,
        time_s=time_s,
        bound_by=max(time_s, key=time_s.__getitem__),
        peak_bytes=round(candidate.peak.peak_bytes),
        at_peak={name: round(size) for name, size in candidate.peak.parts.items() if round(size)},
        verdict=candidate.verdict,
        oom_chance=candidate.oom_chance,
        host_bytes=round(candidate.tier_bytes["host"]),
        cxl_bytes=round(candidate.tier_bytes["cxl"]),
        drive_bytes=round(candidate.tier_bytes["nvme"]),
        power_w=steady.power_w,
        usd_per_hour=steady.usd_per_hour,
        **billed(choice.rentals[0]),
        run=cost.run if question.has_run else None,
        certainty=certainty,
        **settings._asdict(),
        scenario=_scenario(choice, candidate),
        rollout=candidate.rollout,
        _step=step,
    )
