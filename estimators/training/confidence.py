"""How sure a training step's time is: which measured errors apply, and what none covers."""

from ...models.hardware.devices import Device
from ...models.hardware.edits import EditedDevice
from ...models.llm.architecture import Architecture
from ...models.records.calibration import Calibration
from ...models.training.job import Training
from ..intervals import Certainty, Spread, make_certainty, measured_spreads, widest
from ..kernel.constants import device_key
from ..kernel.relatives import architecture_key, beats_one_of

# Each names what was left out of the fit to measure the errors of such an estimate.
NEW_JOB = "training/model"
NEW_FRAMEWORK = "training/framework"
_WIDENING_BY_BASIS = {"measured": 1.0, "transferred": 1.2, "datasheet": 1.6}  # These are assumed.
_OFFLOAD_SPREAD = Spread(1 / 1.5, 1.5)  # It is assumed, since no run checks the host's speed.


def job_group(model: Architecture, job: Training, novelty: str) -> str:
    """Return the group of jobs whose errors are like this one's, as a key of `spreads`."""
    if model.experts:
        return f"{novelty}/experts"
    return f"{novelty}/{job.framework if novelty == NEW_JOB else 'dense'}"


def training_certainty(
    model: Architecture,
    job: Training,
    device: Device,
    calibration: Calibration,
    is_mixed: bool = False,
) -> Certainty:
    """Return how sure a job's step time is. `is_mixed` says that it spans two kinds of node."""
    fitted = calibration.training
    basis = "transferred" if architecture_key(fitted, device) in fitted else "datasheet"
    if device_key(device) in fitted:
        basis = "measured"
    novelty = NEW_JOB if job.framework in fitted else NEW_FRAMEWORK
    spreads = measured_spreads(calibration, novelty, job_group(model, job, novelty))
    measured = widest(spreads.get("step"))
    spread = measured.widened(_WIDENING_BY_BASIS[basis])
    if beats_one_of(fitted, device):
        spread = spread._replace(high=measured.high)
    if offloads_state := job.offloaded.keys() - {"activations"}:
        spread = widest(spread, _OFFLOAD_SPREAD)

    uses = {
        "offloaded state": offloads_state,
        "tiers other than the host": set(job.offloaded.values()) - {"host"},
        "two kinds of node": is_mixed,
        "hierarchical sharding": job.zero_group_size < job.data_ranks,
        "all-to-all context parallelism": job.cp > 1 and job.cp_exchange == "all_to_all",
        "GPipe": job.schedule == "gpipe",
        "sqrt recomputation": job.recompute == "sqrt",
        "low-rank savers": job.factor_rank or job.optimizer_rank or job.saved_rank_share < 1,
        "forward-only or local training": not job.has_backward or job.local_losses > 1,
        "DoRA": job.train == "dora",
        "a contrastive loss": job.is_contrastive,
        "edited hardware": isinstance(device, EditedDevice),
    }
    framework = job.framework if job.framework in fitted else "all measured frameworks"
    return make_certainty(basis, spread, framework, uses)
