"""The memory that a training job needs on its fullest GPU."""

from collections.abc import Mapping
from typing import Any

from ..estimators.training_memory import Parts, StageMemory
from ..estimators.unseen import Unseen
from ..models.architecture import Architecture
from ..models.calibration import Calibration
from ..models.devices import Device
from ..models.errors import InputError
from ..models.stages import check_stages, distinct_stages
from ..models.training import frameworks
from ..models.training_defaults import training_job
from .needs import USUAL_CONTEXT, Need, Needs, with_unseen
from .tier_room import fullest_tiers, node_tier_bytes
from .trainer_rows import Run
from .trainers import refusals


class TrainingNeeds(Needs):
    """One layout of a training job, with its framework's defaults."""

    def __init__(
        self,
        model: Architecture,
        options: Mapping[str, Any],
        calibration: Calibration,
        device: Device | None = None,
    ) -> None:
        context = min(model.context or USUAL_CONTEXT, USUAL_CONTEXT)
        self._job = job = training_job({"context": context, **options}, device)
        check_stages(model, job)
        model.check(job.shard)
        if job.global_batch and job.global_batch < job.batch * job.dp:
            raise InputError(
                f"--global-batch {job.global_batch} is less than --batch {job.batch} on each of "
                f"--dp {job.dp} ranks. Raise it, or lower --batch."
            )
        if messages := refusals(Run(model, job)):
            raise InputError(messages[0])
        self._stages = [StageMemory(model, job, stage) for stage in distinct_stages(model, job)]
        self._unseen = Unseen(calibration, job.framework)
        self.batch = job.batch
        self.context = job.context
        self.gpus = job.gpus
        self.weight_dtype = self._stages[0].precision.weight_dtype
        self.is_measured = self._unseen.is_measured
        if frameworks()[job.framework].has_rules and not job.patched:
            self.context_multiple = job.tp * job.cp * min(job.cp, 2)

    def _fullest(self, batch: int, context: int) -> tuple[Parts, StageMemory]:
        peaks = [(stage.at_peak(batch, context), stage) for stage in self._stages]
        return max(peaks, key=lambda peak: sum(peak[0].values()))

    def at(self, batch: int, context: int) -> Need:
        parts, stage = self._fullest(batch, context)
        return with_unseen(parts, self._unseen, self.gpus > 1, stage.doubtful_bytes(parts))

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
