"""The memory that a training job needs on its fullest GPU."""

from collections.abc import Mapping
from typing import Any

from ..estimators.training_memory import Parts, StageMemory
from ..estimators.unseen import Unseen
from ..models.architecture import Architecture
from ..models.calibration import Calibration
from ..models.errors import InputError
from ..models.settings import build
from ..models.stages import check_stages, distinct_stages
from ..models.training import Training
from .needs import USUAL_CONTEXT, Need, Needs, with_unseen


class TrainingNeeds(Needs):
    def __init__(
        self, model: Architecture, options: Mapping[str, Any], calibration: Calibration
    ) -> None:
        self._job = job = build(
            Training, {"context": min(model.context or 2**30, USUAL_CONTEXT), **options}
        )
        check_stages(model, job)
        model.check(job.shard)
        if job.global_batch and job.global_batch < job.batch * job.dp:
            raise InputError(
                f"--global-batch {job.global_batch} is less than --batch {job.batch} on each of "
                f"--dp {job.dp} ranks. Raise it, or lower --batch."
            )
        self._stages = [StageMemory(model, job, stage) for stage in distinct_stages(model, job)]
        self._unseen = Unseen(calibration, job.framework)
        self.batch, self.context, self.gpus = job.batch, job.context, job.gpus
        self.weight_dtype, self.is_measured = (
            self._stages[0].precision.weight_dtype,
            self._unseen.is_measured,
        )

    def _fullest(self, batch: int, context: int) -> tuple[Parts, StageMemory]:
        peaks = [(stage.at_peak(batch, context), stage) for stage in self._stages]
        return max(peaks, key=lambda peak: sum(peak[0].values()))

    def at(self, batch: int, context: int) -> Need:
        parts, stage = self._fullest(batch, context)
        return with_unseen(parts, self._unseen, self.gpus > 1, stage.doubtful_bytes(parts))

    def facts(self) -> dict[str, Any]:
        stage = self._fullest(self.batch, self.context)[1]
        states, away = stage.states, stage.offloaded(self.batch, self.context)
        sizes = {f"{name}_bytes": round(size) for name, size in states._asdict().items()}
        sizes["offloaded_bytes"] = round(sum(away.values()))
        return sizes | {"train": self._job.train, "model_states_bytes": round(sum(states))}
