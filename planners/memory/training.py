"""A training job's peak memory, from the model in `estimators/training/memory.py`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from ...estimators.memory.job_groups import job_groups
from ...estimators.memory.overhead import MemoryOverhead
from ...estimators.training.count import stage_count
from ...estimators.training.memory import StageMemory, stage_memories
from ...models.base.errors import InputError
from ...models.base.units import gib
from ...models.hardware.mig import check_not_sliced
from ...models.training.cluster import check_offload
from ...models.training.defaults import (
    check_dtype_supported,
    framework_warnings,
    named_framework,
    training_job,
)
from ...models.training.job import Training
from ...models.training.rank_parameters import training_precision
from ...models.training.rollout import rollout_of
from ...models.training.stages import check_stages
from ..trainers.launch import trainer_for
from .model import (
    UNKNOWN_PADDING,
    USUAL_CONTEXT,
    Ladder,
    MemoryModel,
    Options,
    PeakMemory,
    Query,
    counted_peak,
)
from .node_tiers import fullest_tiers, node_tier_bytes

_NOTED_CHANCE = 0.05  # of running out of memory, that padding may add without a warning
_NEED_HARDWARE = ("fp8", "nvfp4")  # PyTorch computes in the wider types on any GPU
_OFFLOADS = ("optimizer", "optimizer+gradients+weights+activations")
_LOW_BIT_STATES = ("int8", "fp8", "int4")
_LORA_RANKS = (64, 32, 16, 8, 4)
_SMALLER_METHODS = {"full": ("lora", "qlora"), "dora": ("lora", "qlora"), "lora": ("qlora",)}


def _job(query: Query) -> Training:
    """The job with its framework's defaults. Unless a ZeRO stage is given, it has the lowest at
    which that framework starts it."""
    model, options, _, device = query
    if device and options.get("dtype") in _NEED_HARDWARE:
        check_dtype_supported(device, options)
    options = {"context": min(model.context or USUAL_CONTEXT, USUAL_CONTEXT), **options}
    if steps := options.get("accumulation_steps"):
        options["global_batch"] = steps * options.get("batch", 1) * options.get("dp", 1)
    job = training_job(options, device)
    if "zero" in options or not trainer_for(model, job).refusals():
        return job
    stages = (stage for stage in named_framework(options).zero_stages if stage > job.zero)
    jobs = (training_job({**options, "zero": stage}, device) for stage in stages)
    return next((each for each in jobs if not trainer_for(model, each).refusals()), job)


class TrainingMemory(MemoryModel):
    """One layout of a training job. A job that its framework would refuse raises InputError."""

    def __init__(self, query: Query) -> None:
        model = query.model
        self.query = query
        self._job = job = _job(query)
        if query.device:
            check_not_sliced(query.device, job.gpus)
            check_offload(query.device, query.options.get("offload", "none"))
        self._rollout = rollout_of(query.options, job)
        check_stages(model, job)
        model.check_parallel(job.parallel)
        if job.global_batch and job.global_batch < job.batch * job.dp:
            raise InputError(
                f"--global-batch {job.global_batch} is less than --batch {job.batch} on each of "
                f"--dp {job.dp} ranks. Raise it, or lower --batch."
            )
        self._trainer = trainer_for(model, job)
        if refusals := self._trainer.refusals():
            raise InputError(refusals[0])
        self._overhead = MemoryOverhead(query.calibration, job_groups(model, job))
        self.batch = job.batch
        self.context = job.context
        self.gpus = job.gpus
        self.weight_dtype = training_precision(model, job).weight_dtype
        self.is_measured = self._overhead.is_measured
        if named_framework(query.options).has_rules and not job.patched:
            # A sequence splits evenly over the TP ranks, and into two chunks for each CP rank.
            self.context_multiple = job.tp * job.cp * min(job.cp, 2)

    @cached_property
    def omissions(self) -> Sequence[str]:
        return self._trainer.omissions()

    @cached_property
    def savers(self) -> Options:
        loss = self._trainer.leaner_loss() or self._job.loss
        leanest = {"attention": "fused", "loss": loss, "recompute": "full"}
        return {key: value for key, value in leanest.items() if getattr(self._job, key) != value}

    def _fullest(self, job: Training) -> StageMemory:
        """The pipeline stage with the highest peak."""
        first, *others = stage_memories(self.query.model, job)
        if not others:
            return first
        return max(first, *others, key=lambda stage: self._counted(job, stage).peak_bytes)

    def _counted(self, job: Training, stage: StageMemory) -> PeakMemory:
        return counted_peak(stage_count(self.query.model, job, stage), self._overhead)

    def at(self, batch: int, context: int) -> PeakMemory:
        job = replace(self._job, batch=batch, context=context)
        if steps := self.query.options.get("accumulation_steps"):
            job = replace(job, global_batch=min(steps * batch * job.dp, 10**8))
        return self._counted(job, self._fullest(job))

    def warnings(self) -> list[str]:
        return [*framework_warnings(self.query.options), *self._doubts()]

    def _doubts(self) -> Iterator[str]:
        """Say what the options leave open, if it decides whether the job fits on its GPU."""
        device, job = self.query.device, self._job
        if device is None:
            return
        if job.use_cpu:
            yield "The sizes are those of the CPU's kernels. For a GPU's, add --no-use-cpu."
        if self.peak.needed_bytes > device.memory_bytes:
            return
        if (load_bytes := self._fullest(job).possible_load_bytes) > device.memory_bytes:
            yield (
                f"Transformers 5 puts all {gib(load_bytes)} of a quantised model on each GPU "
                "before it is sharded, which does not fit. Release 4 does not, nor does a tool "
                "with its own loader. Say which you have with --loads-whole or --no-loads-whole."
            )
        if job.padded is None and job.traits.hugging_face_models and job.attention == "fused":
            job = replace(job, padded=True)
            padded = self._counted(job, self._fullest(job))
            chance = padded.need.oom_chance(device.memory_bytes)
            if chance > self.peak.need.oom_chance(device.memory_bytes) + _NOTED_CHANCE:
                yield (
                    f"{UNKNOWN_PADDING}. With it, PyTorch's attention takes a dense mask, and the "
                    f"chance of running out of memory is {chance:.0%}. FlashAttention takes none. "
                    "Say which you have with --padded or --no-padded."
                )

    def _offloaded(self, node_gpus: int) -> dict[str, float]:
        stages = stage_memories(self.query.model, self._job)
        return fullest_tiers([node_tier_bytes(self._job, s.offloaded, node_gpus) for s in stages])

    def result_fields(self) -> dict[str, Any]:
        stage = self._fullest(self._job)
        return {
            **{f"{name}_bytes": round(size) for name, size in stage.states._asdict().items()},
            "model_states_bytes": round(sum(stage.states)),
            "reference_bytes": round(stage.reference_bytes),
            "peak_tensor_bytes": round(sum(stage.at_peak.values())),
            "offloaded_bytes": round(sum(stage.offloaded.values())),
            "train": self._job.train,
        }

    def ladders(self) -> Iterator[Ladder]:
        options = self.query.options
        for key, value in self.savers.items():
            yield [{key: value}]
        if options.get("dp", 1) > 1:
            yield [{"zero": stage} for stage in range(options.get("zero", 0) + 1, 4)]
        if "offload" not in options:
            yield [{"offload": parts} for parts in _OFFLOADS]
        yield [{**step, "zero": 3} for step in self._doublings("dp")]
        if "tp" in named_framework(options).parallelisms:
            yield self._doublings("tp")
        job = self._job
        if job.optimizer in ("adam", "adamw") and job.optimizer_state not in _LOW_BIT_STATES:
            yield [{"optimizer": "adamw8bit"}]
        if not job.is_full:
            yield [{"lora_rank": rank} for rank in _LORA_RANKS if rank < job.lora_rank]
        methods: Ladder = [{"train": each} for each in _SMALLER_METHODS.get(options["train"], ())]
        if "weight_dtype" not in options:
            yield methods
        elif options["weight_dtype"] == "fp32" and self._job.dtype == "bf16":
            half = {"weight_dtype": "bf16"}
            yield [half, *({**half, **step} for step in methods if step["train"] == "lora")]
