"""One iteration of GRPO: generation, scoring, the updates, and the new weights to the engine."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from ....estimators.intervals import ASSUMED_SPREAD, Certainty, least_certain
from ....estimators.kernel.constants import power_shares
from ....estimators.memory.job_groups import job_groups
from ....estimators.memory.kv_pool import logged_tokens
from ....estimators.memory.overhead import MemoryOverhead
from ....estimators.training.memory import stage_memories
from ....estimators.training.step_builder import StepPlanner
from ....estimators.training.step_plan import DataParallelGroup
from ....models.hardware.tiers import port_bytes_per_s
from ....models.traffic.sharing import RequestTraits
from ....models.training.job import Training
from ....models.training.rollout import GENERATE, SERVER, Rollout, prompt_tokens
from ...engines.launch import serve_command
from ...memory.generator import (
    Generator,
    fullest_phase,
    offloaded_bytes,
    phase_peaks,
    with_offloaded,
)
from ...memory.node_tiers import shortages
from ..candidate import Candidate, Step
from ..layouts import Layout
from ..results import RolloutPlan
from .generation import Generation, completion_lengths

_LAYER_SYNC_S = 0.01  # assumed: a layer's ten or so tensors, each of which is a call from Python
SLEEP_S = 1  # assumed: to unmap an engine's memory, and to map it again


class Phases(NamedTuple):
    """The seconds of each phase of an iteration."""

    generation: float
    scoring: float
    update: float
    weight_sync: float

    def total_s(self, is_async: bool | None) -> float:
        """Return the time from one iteration's start to the next one's."""
        training_s = self.scoring + self.update
        busy_s = max(self.generation, training_s) if is_async else self.generation + training_s
        return busy_s + self.weight_sync


def _with_lengths(job: Training, prompt: int, completion: int) -> Training:
    return replace(job, context=prompt + completion, completion_tokens=completion)


def padded_job(job: Training, rollout: Rollout) -> Training:
    """Return the job at the length that its trainer computes for each sequence."""
    if rollout.remove_padding:
        return _with_lengths(job, rollout.mean_prompt(job), rollout.mean_tokens(job))
    return _with_lengths(job, prompt_tokens(job), int(completion_lengths(job, rollout).max()))


class Update(Candidate):
    """A trainer's layout beside a generator. It is sized for the longest sequences that are
    allowed, and timed for those that a batch has."""

    def __init__(
        self,
        planner: StepPlanner,
        layout: Layout,
        job: Training,
        groups: list[DataParallelGroup],
        generator: Generator,
    ) -> None:
        super().__init__(planner, layout, job, groups)
        self.generator = generator
        stages = stage_memories(planner.model, job)
        self._stage = max(stages, key=lambda stage: sum(stage.at_peak.values()))
        self._overhead = MemoryOverhead(planner.calibration, job_groups(planner.model, job))
        self.phase_peaks = phase_peaks(generator, job, self._stage, self._overhead)
        self.peak = fullest_phase(self.phase_peaks)[1].within(self.capacity_bytes)
        self.verdict = self.peak.need.verdict(self.capacity_bytes)
        self.oom_chance = self.peak.need.oom_chance(self.capacity_bytes)
        if generator.rollout.offloaded:
            nodes = self.groups[0].stage_nodes[0]
            tiers = with_offloaded(self.tier_bytes, self._stage, generator.rollout, nodes.node_gpus)
            lacks = shortages({"host": tiers["host"]}, {"host": nodes.tier("host").free_bytes})
            self.tier_bytes = tiers
            self.shortages = self.shortages | {lack.tier: lack for lack in lacks}
        if lack := generator.shortage:
            self.shortages = self.shortages | {lack.tier: lack}

    def room_bytes(self, generator: Generator) -> float:
        """Return how much more a generator could safely take. Below 0, it does not fit at all."""
        peaks = phase_peaks(generator, self.job, self._stage, self._overhead)
        if (
            generator.rollout.rollout_sleep
            and peaks["weight_sync"].high_bytes <= self.capacity_bytes
        ):
            peaks = {"generation": peaks["generation"]}  # Only this phase has the pool.
        return self.capacity_bytes - fullest_phase(peaks)[1].high_bytes

    @cached_property
    def steps(self) -> list[Step]:
        job = padded_job(self.job, self.generator.rollout)
        return [Step(self.planner, job, group) for group in self.groups]

    @cached_property
    def forward_s(self) -> float:
        """The time of one model's forward passes over a step's sequences."""
        step = self.slowest_step
        task_s = step.spent_s.sum(axis=1)
        models = 1 + (self.job.reference_model != "none")  # A step's forward pass runs both.
        gathers = self.job.zero == 3 and self.job.pp == 1
        stage_s = max(
            sum(
                max(task_s[unit.forward] / models, task_s[unit.all_gather] * gathers)
                for chunk in stage.chunks
                for unit in chunk.units
            )
            for stage in step.plan.stages
        )
        return float(stage_s * (step.plan.micro_batches + self.job.pp - 1))


class Iteration(Update):
    """A trainer's layout with its generator. Its `step_s` is the iteration's time for each
    optimizer step."""

    def __init__(self, update: Update, generator: Generator, generation: Generation) -> None:
        super().__init__(update.planner, update.layout, update.job, update.groups, generator)
        self._update = update
        self._generation = generation
        rollout = generator.rollout
        self._updates = rollout.updates(self.job)
        self.settled = rollout.given()

    @cached_property
    def steps(self) -> list[Step]:
        return self._update.steps

    @property
    def mean_job(self) -> Training:
        return padded_job(self.job, replace(self.generator.rollout, remove_padding=True))

    def _weight_sync_s(self) -> float:
        """Return the time to gather the weights, to hand them over, and to make room for them."""
        job, generator = self.job, self.generator
        rollout, device = generator.rollout, generator.device
        nodes = self.groups[0].stage_nodes[0]
        size_bytes = generator.config.weights_bytes * generator.tp
        host_bytes_per_s = port_bytes_per_s(device, "host")

        def link_s(gpus: int, cards: int) -> float:
            peer_s = size_bytes / port_bytes_per_s(device, "peer")
            network_s = size_bytes / (cards * nodes.network_bytes_per_s)
            return peer_s if gpus <= nodes.domain_gpus else max(peer_s, network_s)

        time_s = 0.0
        if (job.zero == 3 and job.data_ranks > 1) or job.tp * job.pp * job.ep > 1:
            time_s += link_s(job.gpus, nodes.domain_gpus)
        time_s += self._stage.offloaded["weights"] / host_bytes_per_s
        if rollout.place == GENERATE:
            return time_s
        if rollout.place == SERVER:  # One rank broadcasts them.
            time_s += link_s(job.gpus + generator.gpus, 1)
        time_s += 2 * sum(offloaded_bytes(self._stage, rollout).values()) / host_bytes_per_s
        time_s += SLEEP_S * bool(rollout.rollout_sleep)
        return time_s + generator.model.layers * _LAYER_SYNC_S

    @cached_property
    def phases(self) -> Phases:
        """The time of each phase. The reference scores a batch once, however often it is used."""
        rollout = self.generator.rollout
        forward_s = self._update.forward_s
        has_reference = self.job.reference_model != "none"
        passes = rollout.old_log_probs + has_reference
        return Phases(
            self._generation.time_s,
            passes * forward_s * self._updates / rollout.rollout_epochs,
            self._updates * (self._update.step_s - forward_s * has_reference),
            self._weight_sync_s(),
        )

    def _per_step_s(self, phases: Phases) -> float:
        return phases.total_s(self.generator.rollout.rollout_async) / self._updates

    @property
    def step_s(self) -> float:
        return self._per_step_s(self.phases)

    def breakdown_s(self) -> dict[str, float]:
        """Generation counts only as far as the trainer waits for it."""
        waited_s = self.step_s * self._updates - sum(self.phases[1:])
        phases = self.phases._replace(generation=max(waited_s, 0))
        return {name: time_s / self._updates for name, time_s in phases._asdict().items()}

    @cached_property
    def certainty(self) -> Certainty:
        """Every phase is taken to the same end of its interval, since no measured iteration says
        how far their errors cancel."""
        generation, training = self._generation.certainty, self._update.certainty
        spreads = (generation.step_time_interval, *[training.step_time_interval] * 2)
        low, high = (
            self._per_step_s(Phases(*(t * f for t, f in zip(self.phases, factors, strict=True))))
            for factors in zip(*spreads, ASSUMED_SPREAD, strict=True)
        )
        whole = least_certain([generation, training])
        return replace(
            whole,
            step_time_interval=(low / self.step_s, high / self.step_s),
            unchecked=(*whole.unchecked, "a whole GRPO iteration"),
        )

    @property
    def power_w(self) -> float:
        """Each GPU idles outside its own phases."""
        generator, phases = self.generator, self.phases
        device = generator.device
        idle_w = power_shares(self.planner.calibration, device).idle * device.tdp_w
        energy_j = (self._generation.power_w - generator.gpus * idle_w) * phases.generation
        energy_j += (self._update.power_w - self.job.gpus * idle_w) * sum(phases[1:3])
        gpus = self.job.gpus + (generator.rollout.rollout_gpus or 0)
        return gpus * idle_w + energy_j / (self.step_s * self._updates)

    @property
    def rollout(self) -> RolloutPlan:
        generator = self.generator
        rollout, config = generator.rollout, generator.config
        has_engine = rollout.place != GENERATE
        command = has_engine and serve_command(config, generator.deployment, RequestTraits(), None)
        return RolloutPlan(
            place=rollout.place,
            trainer_gpus=self.job.gpus,
            gpus=generator.gpus,
            tp=generator.tp,
            engine=config.engine.name,
            memory_fraction=generator.memory_fraction if has_engine else None,
            kv_pool_tokens=logged_tokens(config, generator.pool) if has_engine else None,
            sleeps=bool(rollout.rollout_sleep),
            is_async=bool(rollout.rollout_async),
            completions=rollout.completions(self.job),
            mean_completion_tokens=rollout.mean_tokens(self.job),
            updates=self._updates,
            iteration_s=self.step_s * self._updates,
            phase_s=self.phases._asdict(),
            phase_bytes={name: round(peak.peak_bytes) for name, peak in self.phase_peaks.items()},
            command=command or None,
        )
