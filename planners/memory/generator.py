"""What generates GRPO's completions, and the peak of a trainer's GPU over an iteration's phases.

The engine is sized by the one model of inference memory, in `estimators/memory/kv_pool.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from ...estimators.memory.kv_pool import KvPool, batch_memory, engine_memory, kv_pool
from ...estimators.memory.overhead import MemoryOverhead
from ...estimators.memory.startup import startup_error, state_blocks_bytes, with_startable_limit
from ...estimators.training.count import stage_count
from ...estimators.training.memory import StageMemory
from ...models.base.errors import InputError, check_choice
from ...models.base.settings import with_options
from ...models.base.units import gib, plural
from ...models.hardware.devices import Device
from ...models.hardware.tiers import HOST_SHARE
from ...models.llm.architecture import Architecture
from ...models.records.calibration import Calibration
from ...models.serving.deployment import Deployment
from ...models.serving.engine_config import EngineConfig
from ...models.serving.engines import DEFAULT_ENGINE
from ...models.serving.resolve import resolve
from ...models.training.job import Training
from ...models.training.rollout import (
    COLOCATE,
    GENERATE,
    SERVER,
    Rollout,
    completion_cap,
    prompt_tokens,
)
from ..engines.launch import start_warnings
from .model import PeakMemory, counted_peak, with_overhead
from .node_tiers import Shortage

ENGINES = ("vllm", "sglang", "trtllm")  # those that trainers can send their weights to
# The shares of a GPU that are tried for an engine.
MEMORY_FRACTIONS = tuple(twentieths / 20 for twentieths in range(2, 19))
_MAX_NUM_SEQS = 1024  # verl's default
_COLOCATED_STEP_TOKENS = 4096  # TRL's, which keeps the engine's activations small
_PASSING_PARTS = ("activations", "logits", "buffers")  # a trainer frees them after the update
_OFFLOADED = {"optimizer": ("optimizer", "master_weights"), "weights": ("weights", "gradients")}

BytesByPart = dict[str, float]


class EngineShortage(Shortage):
    """An engine whose share of a GPU does not hold its weights and one sequence."""

    def __str__(self) -> str:
        return (
            f"{gib(self.needed_bytes)} of each GPU to start the engine, whose "
            f"--rollout-memory-fraction gives it {gib(self.capacity_bytes)}"
        )


@dataclass(frozen=True, eq=False)
class Generator:
    """The replicas on `gpus` GPUs that generate a job's completions.

    Of the job, only the lengths and the batch count. What `rollout` leaves open has its default.
    """

    model: Architecture
    job: Training
    rollout: Rollout
    device: Device
    gpus: int
    calibration: Calibration

    def __post_init__(self) -> None:
        if not self.model.is_decoder:
            raise InputError(f"{self.model.name} generates no text. Use another --objective.")
        check_choice("rollout_engine", self.rollout.rollout_engine or DEFAULT_ENGINE, ENGINES)
        if not self.model.splits_over(self.tp):
            raise InputError(
                f"--rollout-tp {self.tp} does not divide the heads of {self.model.name}. Change it."
            )
        if self.gpus % self.tp:
            raise InputError(
                f"--rollout-tp {self.tp} does not divide the {plural(self.gpus, 'GPU')} of "
                "generation. Change one of them."
            )

    def changed(self, **options: object) -> "Generator":
        """Return the generator with other values of these options of `Rollout`."""
        return replace(self, rollout=with_options(self.rollout, **options))

    @property
    def tp(self) -> int:
        """The GPUs of a replica."""
        return self.rollout.rollout_tp or 1

    @property
    def replicas(self) -> int:
        """How many copies of the model share the batch."""
        return self.gpus // self.tp

    @property
    def replica_completions(self) -> int:
        """The completions that a replica generates in an iteration."""
        return -(-self.rollout.completions(self.job) // self.replicas)

    @property
    def memory_fraction(self) -> float:
        """The share of each GPU that the engine takes."""
        return self.rollout.memory_fraction

    @cached_property
    def deployment(self) -> Deployment:
        """One replica, as the options of serving describe it."""
        rollout = self.rollout
        context = prompt_tokens(self.job) + completion_cap(self.job)
        if rollout.place == GENERATE:
            stored = "nf4" if self.job.train == "qlora" else None
            return Deployment(engine="transformers", context=context, weight_dtype=stored)
        sequences = rollout.rollout_max_num_seqs or min(self.replica_completions, _MAX_NUM_SEQS)
        is_colocated = rollout.place == COLOCATE
        return Deployment(
            engine=rollout.rollout_engine or DEFAULT_ENGINE,
            tp=self.tp,
            context=context,
            memory_fraction=self.memory_fraction,
            max_num_seqs=sequences,
            max_batched_tokens=max(_COLOCATED_STEP_TOKENS, sequences) if is_colocated else None,
            cuda_graphs=rollout.rollout_cuda_graphs is not False,
        )

    @cached_property
    def config(self) -> EngineConfig:
        """That replica, with every default filled in."""
        is_offline = self.rollout.place != SERVER
        config = resolve(self.model, self.deployment, is_offline, self.device)
        return with_startable_limit(config, self.calibration)

    @cached_property
    def shortage(self) -> EngineShortage | None:
        """Why the engine does not start in its share, if it does not."""
        if self.rollout.place == GENERATE or not startup_error(self.config, self.calibration):
            return None
        pool = self.pool
        needed_bytes = max(
            pool.prefill_bytes(self.config.context), state_blocks_bytes(self.config, pool)
        )
        share_bytes = self.memory_fraction * self.device.total_bytes
        return EngineShortage("engine", share_bytes + needed_bytes - pool.size_bytes, share_bytes)

    @cached_property
    def refusals(self) -> list[str]:
        """Why the engine would not run this model on these GPUs, whatever their memory."""
        return (
            [] if self.rollout.place == GENERATE else start_warnings(self.config, self.deployment)
        )

    @cached_property
    def pool(self) -> KvPool:
        """The KV cache on each GPU."""
        return kv_pool(self.config, self.calibration)

    @property
    def holds_batch(self) -> bool:
        """Whether the pool holds all the sequences that may run at once, at their longest."""
        return self.pool.sequences(self.config.context) >= self.config.limits.max_num_seqs

    @cached_property
    def awake_bytes(self) -> BytesByPart:
        """What an engine holds on each GPU. Its pool is allocated whole, however little is used."""
        memory = engine_memory(self.config, self.calibration)
        return {
            "engine_weights": memory.weights,
            "kv_cache": max(self.pool.size_bytes + self.pool.state_pool_bytes, 0),
            "engine_overhead": sum(memory) - memory.weights,
        }

    @property
    def asleep_bytes(self) -> BytesByPart:
        """What stays during the update. Sleep frees no CUDA graphs, and none of NCCL's buffers."""
        if not self.rollout.rollout_sleep:
            return self.awake_bytes
        memory = engine_memory(self.config, self.calibration)
        return {"engine_overhead": memory.runtime + memory.graphs}

    @cached_property
    def batch_bytes(self) -> BytesByPart:
        """The weights and tensors of generating a replica's whole batch at once, with no pool."""
        memory = engine_memory(self.config, self.calibration)
        first, last = (
            batch_memory(self.config, memory, None, self.replica_completions, tokens)
            for tokens in (prompt_tokens(self.job), self.config.context)
        )
        return max(first, last | {"activations": 0}, key=lambda parts: sum(parts.values()))


def offloaded_bytes(stage: StageMemory, rollout: Rollout) -> BytesByPart:
    """Return the trainer's states that wait on the host while an engine generates."""
    states = stage.at_peak | {"gradients": stage.states.gradients}
    return {part: states[part] for name in rollout.offloaded for part in _OFFLOADED[name]}


def with_offloaded(
    tiers: Mapping[str, float], stage: StageMemory, rollout: Rollout, node_gpus: int
) -> dict[str, float]:
    """Return what a node needs in each tier, with the states that wait on its host."""
    waiting_bytes = sum(offloaded_bytes(stage, rollout).values()) * node_gpus / HOST_SHARE
    return {**tiers, "host": tiers.get("host", 0) + waiting_bytes}


def _resting_bytes(stage: StageMemory, job: Training) -> BytesByPart:
    """Return what a trainer holds between updates."""
    parts = {part: size for part, size in stage.at_peak.items() if part not in _PASSING_PARTS}
    # A buffer of gradients stays, and so do the buckets in which ranks reduce them.
    keeps_gradients = job.traits.gradient_buffer or job.dp > 1
    return parts | {"gradients": stage.states.gradients * keeps_gradients}


def _beside(peak: PeakMemory, parts: Mapping[str, float]) -> PeakMemory:
    """Return a trainer's peak with an engine's memory, which its own allocator does not touch."""
    size_bytes = sum(parts.values())
    own, *sizes = peak
    return PeakMemory(own | dict(parts), *(size + size_bytes for size in sizes))


def phase_peaks(
    generator: Generator, job: Training, stage: StageMemory, overhead: MemoryOverhead
) -> dict[str, PeakMemory]:
    """Return the peak of one of the trainer's GPUs in each phase that could be its fullest."""
    rollout = generator.rollout

    def peak(parts: BytesByPart) -> PeakMemory:
        return with_overhead(parts, overhead, job.gpus > 1)

    update = counted_peak(stage_count(generator.model, job, stage), overhead)
    resting = _resting_bytes(stage, job)
    if rollout.place == GENERATE:
        batch = dict(generator.batch_bytes)
        # A sharded model is gathered whole, since to gather it for each token would take too long.
        is_split = (job.zero == 3 and job.data_ranks > 1) or "weights" in job.offloaded
        batch["buffers"] = batch.pop("weights") * (is_split or job.tp * job.pp > 1)
        return {"update": update, "generation": peak(resting | batch)}
    # Weights go to the engine one whole tensor at a time, and the largest is the embedding.
    embedding = generator.model.embedding
    syncing = resting | {"buffers": 2 * embedding.vocabulary * embedding.hidden * job.compute_bytes}
    if rollout.place == SERVER:
        return {"update": update, "weight_sync": peak(syncing)}
    moved = dict.fromkeys(offloaded_bytes(stage, rollout), 0.0)
    awake = generator.awake_bytes
    waking = awake | {"kv_cache": 0} if rollout.rollout_sleep else awake  # the pool wakes last
    return {
        "update": _beside(update, generator.asleep_bytes),
        "generation": _beside(peak(resting | moved), awake),
        "weight_sync": _beside(peak(syncing | moved | {"weights": resting["weights"]}), waking),
    }


def fullest_phase(peaks: Mapping[str, PeakMemory]) -> tuple[str, PeakMemory]:
    """Return the phase that needs most, and its peak with an interval that covers all."""
    phase = max(peaks, key=lambda name: peaks[name].needed_bytes)
    return phase, peaks[phase]._replace(
        low_bytes=max(each.low_bytes for each in peaks.values()),
        high_bytes=max(each.high_bytes for each in peaks.values()),
    )
