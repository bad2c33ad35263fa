"""The answer of `graph`: the time, power and memory of one step of an operator graph."""

from dataclasses import dataclass

from ...models.base.errors import InputError
from ...models.base.units import GIB, gib
from ...models.graphs.catalogue import Graph, load_graph, record_blocks
from ...models.graphs.job import GraphJob
from ...models.graphs.networks import Diffusion, Network
from ...models.graphs.passes import forward_passes, training_passes
from ...models.hardware.devices import Device
from ...models.records.calibration import MEMORY_OVERHEAD_TERMS, Calibration
from ...models.records.results import Record, Result, make_record
from ..intervals import ASSUMED_SPREAD, Certainty, Spread, make_certainty
from ..kernel.constants import is_architecture_measured, power_shares
from ..kernel.tiles.activity import activity_over
from .kernels import ACTIVE, DATASHEET, ENERGY, FLOPS, KERNELS, TIMES
from .step import graph_step

_RESOURCES = ("compute", "memory", "launch")
# It holds 90% of the measured steps on two GPUs, as `docs/graphs.md` says. No fit produces it.
_MEASURED_SPREAD = Spread(0.79, 1.33)
_MAX_MEASURED_OVERHEAD = 0.1  # No measured run loses more of its time to the host and to launches.


@dataclass(frozen=True)
class GraphOperator:
    """All the kernels of one name in a step, or one of the GPU's waits."""

    name: str
    kernels: int
    time_ms: float
    bound_by: str


@dataclass(frozen=True)
class GraphRun(Result):
    """One step of an operator graph. `docs/graphs.md` explains the fields."""

    model: str
    gpu: str
    gpus: int
    batch: int
    step_s: float
    items_per_s: float
    intervals: dict[str, tuple[float, float]]
    bound_s: float
    power_w: float
    energy_j: float
    parameters: int
    flops: float
    share_of_peak: float
    sm_active: float
    dram_active: float
    tensor_active: float | None
    activations_bytes: float
    peak_bytes: float
    fits: bool
    bound_by: str
    operators: list[GraphOperator]
    certainty: Certainty
    warnings: list[str]
    record: Record


def estimate_graph(name: str, job: GraphJob, device: Device, calibration: Calibration) -> GraphRun:
    """Estimate one step of the catalogue's graph of this name."""
    graph = load_graph(name)
    if not device.computes_in(job.dtype):
        raise InputError(f"{device.id} cannot compute in {job.dtype}. Use --dtype fp16.")
    blocks = record_blocks(graph, job)
    passes = training_passes(blocks, job.recompute) if job.train else forward_passes(blocks)
    step = graph_step(passes, job, device, calibration)
    total = step.total.tolist()
    step_s = step.time_s
    spent_s = dict(zip(_RESOURCES, total[TIMES], strict=True)) | step.waits_s
    operators = [
        GraphOperator(
            label, int(own[KERNELS]), 1e3 * float(own[TIMES].sum()), _RESOURCES[own[TIMES].argmax()]
        )
        for label, own in step.kernels.items()
    ] + [GraphOperator(wait, 0, 1e3 * wait_s, wait) for wait, wait_s in step.waits_s.items()]

    has_short_kernels = spent_s["launch"] + spent_s["host"] > _MAX_MEASURED_OVERHEAD * step_s
    uses = _unmeasured_mechanisms(graph, job, device, has_short_kernels)
    has_kin = is_architecture_measured(calibration, device)
    is_checked = has_kin and not any(uses.values())
    spread = _MEASURED_SPREAD if is_checked else ASSUMED_SPREAD
    # Measured desktop GPUs were seen to beat their datasheet, so their interval has no floor.
    low_s, high_s = spread.around(step_s, 0 if is_checked else total[DATASHEET])

    idle_energy = power_shares(calibration, device).idle * sum(step.waits_s.values())
    energy_j = job.gpus * device.tdp_w * (total[ENERGY] + idle_energy)
    peak_bytes = step.state_bytes + step.activations_bytes
    needed_bytes = peak_bytes + MEMORY_OVERHEAD_TERMS["device"]["once"] * GIB
    fits = needed_bytes <= device.memory_bytes
    too_large = (
        f"This does not fit: it takes {gib(needed_bytes)} with CUDA's own, and the GPU has "
        f"{gib(device.memory_bytes)}. The times assume that it did. Lower --batch."
    )
    items = job.batch * job.gpus
    return GraphRun(
        model=name,
        gpu=device.id,
        gpus=job.gpus,
        batch=job.batch,
        step_s=step_s,
        items_per_s=items / step_s,
        intervals={"step_s": (low_s, high_s), "items_per_s": (items / high_s, items / low_s)},
        bound_s=total[DATASHEET],
        power_w=energy_j / step_s,
        energy_j=energy_j,
        parameters=step.parameters,
        flops=total[FLOPS],
        share_of_peak=total[FLOPS] / step_s / device.flops_per_s(job.dtype),
        **vars(activity_over(step.total[ACTIVE], step_s, device)),
        activations_bytes=step.activations_bytes,
        peak_bytes=peak_bytes,
        fits=fits,
        bound_by=max(spent_s, key=spent_s.__getitem__),
        operators=sorted(operators, key=lambda each: -each.time_ms),
        certainty=make_certainty(
            "transferred" if has_kin else "datasheet", spread, "PyTorch", uses
        ),
        warnings=[] if fits else [too_large],
        record=make_record(calibration),
    )


def _unmeasured_mechanisms(
    graph: Graph, job: GraphJob, device: Device, has_short_kernels: bool
) -> dict[str, bool]:
    """Name each mechanism that no measurement covers, with whether this job uses it."""
    return {
        "diffusion": isinstance(graph, Diffusion),
        "search and sorting": not isinstance(graph, Network),
        "32-bit graphs": job.dtype in ("fp32", "tf32"),
        "short kernels": has_short_kernels,
        "compiled training": job.train and job.compile,
        "recomputation": job.recompute,
        "offloaded activations": job.offload,
        "data parallelism": job.gpus > 1,
        "graphs on other vendors' devices": device.vendor not in ("NVIDIA", ""),
    }
