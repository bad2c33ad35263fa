"""How sure a training step's time is."""

from ...models.hardware.devices import Device
from ...models.hardware.edits import EditedDevice
from ...models.llm.architecture import Architecture
from ...models.records.calibration import Calibration
from ...models.training.job import Training
from ..kernel.constants import ASSUMED_SPREAD, device_key
from ..kernel.relatives import architecture_key
from ..serving.confidence import Certainty, beats_one_of

# Each names what was left out of the fit to measure the errors of such an estimate.
NEW_JOB, NEW_FRAMEWORK = "training/model", "training/framework"
_NEW_DEVICE_WIDENING = {"measured": 1.0, "transferred": 1.2, "datasheet": 1.6}  # assumed exponents
_ASSUMED_OFFLOAD = 1.5  # the least factor either way, since no run checks the host's speed


def job_group(model: Architecture, job: Training, novelty: str) -> str:
    """Jobs whose errors are alike."""
    if model.experts:
        return f"{novelty}/experts"
    return f"{novelty}/{job.framework if novelty == NEW_JOB else 'dense'}"


class TrainingConfidence:
    def __init__(
        self, model: Architecture, job: Training, device: Device, calibration: Calibration
    ) -> None:
        fitted, self._job, self._device = calibration.training, job, device
        self._framework = job.framework if job.framework in fitted else "all measured frameworks"
        self._basis = "transferred" if architecture_key(fitted, device) in fitted else "datasheet"
        if device_key(device) in fitted:
            self._basis = "measured"
        novelty = NEW_JOB if job.framework in fitted else NEW_FRAMEWORK
        tables = [calibration.spreads.get(key) for key in (job_group(model, job, novelty), novelty)]
        low, high = next((table["step"] for table in tables if table), ASSUMED_SPREAD)
        widening = _NEW_DEVICE_WIDENING[self._basis]
        slow_widening = 1 if beats_one_of(fitted, device) else widening
        least = _ASSUMED_OFFLOAD if job.offloaded.keys() - {"activations"} else 1
        self.spread = (min(low**widening, 1 / least), max(high**slow_widening, least))

    def certainty(self, is_mixed: bool = False) -> Certainty:
        job = self._job
        mechanisms = {
            "offloaded state": job.offloaded.keys() - {"activations"},
            "tiers other than the host": set(job.offloaded.values()) - {"host"},
            "two kinds of node": is_mixed,
            "hierarchical sharding": job.zero_group_size < job.dp * job.cp,
            "all-to-all context parallelism": job.cp > 1 and job.cp_exchange == "all_to_all",
            "GPipe": job.schedule == "gpipe",
            "sqrt recomputation": job.recompute == "sqrt",
            "low-rank savers": job.factor_rank or job.optimizer_rank or job.saved_rank_share < 1,
            "forward-only or local training": not job.has_backward or job.local_losses > 1,
            "DoRA": job.train == "dora",
            "a contrastive loss": job.is_contrastive,
            "edited hardware": isinstance(self._device, EditedDevice),
        }
        unchecked = tuple(name for name, is_used in mechanisms.items() if is_used)
        return Certainty(self._basis, self.spread, self._framework, unchecked)
