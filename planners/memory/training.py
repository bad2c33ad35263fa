"""The memory that a training job needs on its fullest GPU."""

from collections.abc import Mapping
from typing import Any

from ...estimators.memory.overhead import MemoryOverhead
from ...estimators.training.memory import BytesByPart, StageMemory
from ...models.base.errors import InputError
from ...models.hardware.devices import Device
from ...models.llm.architecture import Architecture
from ...models.records.calibration import Calibration
from ...models.training.defaults import check_dtype_supported, named_framework, training_job
from ...models.training.job import Training
from ...models.training.stages import check_stages, distinct_stages
from ..trainers.launch import leaner_loss, omissions, refusals
from ..trainers.rows import Run
from .model import USUAL_CONTEXT, MemoryModel, PeakMemory, with_overhead
from .node_tiers import fullest_tiers, node_tier_bytes

_NEED_HARDWARE = ("fp8", "nvfp4")  # PyTorch computes in the wider types on any GPU


def _starting_job(
    model: Architecture, options: Mapping[str, Any], device: Device | None
) -> Training:
    """Unless a ZeRO stage is given, the job has the lowest at which its framework starts it."""
    job = training_job(options, device)
    if "zero" in options or not refusals(Run(model, job)):
        return job
    stages = (stage for stage in named_framework(options).zeros if stage > job.zero)
    jobs = (training_job({**options, "zero": stage}, device) for stage in stages)
    return next((each for each in jobs if not refusals(Run(model, each))), job)


class TrainingNeeds(MemoryModel):
    """One layout of a training job, with its framework's defaults."""

    def __init__(
        self,
        model: Architecture,
        options: Mapping[str, Any],
        calibration: Calibration,
        device: Device | None = None,
    ) -> None:
        context = min(model.context or USUAL_CONTEXT, USUAL_CONTEXT)
        if device and options.get("dtype") in _NEED_HARDWARE:
            check_dtype_supported(device, options)
        self._job = job = _starting_job(model, {"context": context, **options}, device)
        check_stages(model, job)
        model.check_parallel(job.parallel)
        if job.global_batch and job.global_batch < job.batch * job.dp:
            raise InputError(
                f"--global-batch {job.global_batch} is less than --batch {job.batch} on each of "
                f"--dp {job.dp} ranks. Raise it, or lower --batch."
            )
        run = Run(model, job)
        if messages := refusals(run):
            raise InputError(messages[0])
        self.omissions = omissions(run)
        leanest = {"attention": "fused", "loss": leaner_loss(run) or job.loss, "recompute": "full"}
        self.savers = {key: value for key, value in leanest.items() if getattr(job, key) != value}
        self._stages = [StageMemory(model, job, stage) for stage in distinct_stages(model, job)]
        self._unseen = MemoryOverhead(calibration, job.framework)
        self.batch = job.batch
        self.context = job.context
        self.gpus = job.gpus
        self.weight_dtype = self._stages[0].precision.weight_dtype
        self.is_measured = self._unseen.is_measured
        if named_framework(options).has_rules and not job.patched:
            self.context_multiple = job.tp * job.cp * min(job.cp, 2)

    def _fullest(self, batch: int, context: int) -> tuple[BytesByPart, StageMemory]:
        peaks = [(stage.at_peak(batch, context), stage) for stage in self._stages]
        return max(peaks, key=lambda peak: sum(peak[0].values()))

    def at(self, batch: int, context: int) -> PeakMemory:
        parts, stage = self._fullest(batch, context)
        return with_overhead(parts, self._unseen, self.gpus > 1, stage.doubtful_bytes(parts))

    def tier_bytes(self, node_gpus: int) -> dict[str, float]:
        """Return what the fullest node of so many GPUs needs in each tier."""
        offloads = (stage.offloaded(self.batch, self.context) for stage in self._stages)
        return fullest_tiers([node_tier_bytes(self._job, own, node_gpus) for own in offloads])

    def facts(self) -> dict[str, Any]:
        stage = self._fullest(self.batch, self.context)[1]
        states, away = stage.states, stage.offloaded(self.batch, self.context)
        sizes = {f"{name}_bytes": round(size) for name, size in states._asdict().items()}
        sizes["offloaded_bytes"] = round(sum(away.values()))
        return sizes | {"train": self._job.train, "model_states_bytes": round(sum(states))}
