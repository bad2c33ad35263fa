"""The answer for an operator graph."""

from dataclasses import dataclass

from ...models.base.errors import InputError
from ...models.base.units import GIB, gib
from ...models.graphs.catalogue import Graph, GraphJob, load_graph
from ...models.graphs.networks import Diffusion, Network
from ...models.graphs.passes import forward_passes, training_passes
from ...models.hardware.devices import Device, catalogue
from ...models.records.calibration import MEMORY_OVERHEAD_TERMS, Calibration
from ...models.records.results import Record, Result, make_record
from ..kernel import constants
from ..kernel.constants import ASSUMED_SPREAD
from ..kernel.relatives import base_architecture
from ..serving.confidence import Certainty, measured_devices
from .kernels import ENERGY, FLOPS, KERNELS, LEAST, TIMES
from .step import graph_step

_RESOURCES = ("compute", "memory", "launch")
_SPREAD = (0.79, 1.33)  # holds 90% of the measured steps on two GPUs; see docs/graphs.md
_LONG_KERNELS = 0.1  # the most time that measured runs lose to the host and to launches


@dataclass(frozen=True)
class GraphOperator:
    name: str
    kernels: int
    time_ms: float  # of all of them
    bound_by: str


@dataclass(frozen=True)
class GraphRun(Result):
    """`docs/graphs.md` explains the fields."""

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
    activations_bytes: float
    peak_bytes: float
    fits: bool
    bound_by: str
    operators: list[GraphOperator]
    certainty: Certainty
    warnings: list[str]
    record: Record


def estimate_graph(name: str, job: GraphJob, device: Device, calibration: Calibration) -> GraphRun:
    graph = load_graph(name)
    if not device.computes_in(job.dtype):
        raise InputError(f"{device.id} cannot compute in {job.dtype}. Use --dtype fp16.")
    blocks = job.blocks(graph)
    passes = training_passes(blocks, job.recompute) if job.train else forward_passes(blocks)
    step = graph_step(passes, job, device, calibration)
    total, step_s, items = step.total, step.time_s, job.batch * job.gpus
    spent_s = dict(zip(_RESOURCES, total[TIMES].tolist(), strict=True)) | step.waits_s
    operators = [
        GraphOperator(
            label, int(own[KERNELS]), 1e3 * float(own[TIMES].sum()), _RESOURCES[own[TIMES].argmax()]
        )
        for label, own in step.kernels.items()
    ] + [GraphOperator(wait, 0, 1e3 * wait_s, wait) for wait, wait_s in step.waits_s.items()]
    is_short = spent_s["launch"] + spent_s["host"] > _LONG_KERNELS * step_s
    certainty = _certainty(graph, job, device, calibration, is_short)
    low_s, high_s = (step_s * end for end in certainty.step_time_interval)
    if certainty.step_time_interval == ASSUMED_SPREAD:  # desktop GPUs were seen to run past it
        low_s = max(low_s, float(total[LEAST]))
    idle_s = constants.power_shares(calibration, device).idle * sum(step.waits_s.values())
    energy_j = job.gpus * device.tdp_w * (float(total[ENERGY]) + idle_s)
    peak_bytes = step.state_bytes + step.activations_bytes
    needed_bytes = peak_bytes + MEMORY_OVERHEAD_TERMS["device"]["once"] * GIB
    fits = needed_bytes <= device.memory_bytes
    too_large = (
        f"This does not fit: it takes {gib(needed_bytes)} with CUDA's own, and the GPU has "
        f"{gib(device.memory_bytes)}. The times assume that it did. Lower --batch."
    )
    return GraphRun(
        model=name,
        gpu=device.id,
        gpus=job.gpus,
        batch=job.batch,
        step_s=step_s,
        items_per_s=items / step_s,
        intervals={"step_s": (low_s, high_s), "items_per_s": (items / high_s, items / low_s)},
        bound_s=float(total[LEAST]),
        power_w=energy_j / step_s,
        energy_j=energy_j,
        parameters=step.parameters,
        flops=float(total[FLOPS]),
        share_of_peak=float(total[FLOPS]) / step_s / device.flops_per_s(job.dtype),
        activations_bytes=step.activations_bytes,
        peak_bytes=peak_bytes,
        fits=fits,
        bound_by=max(spent_s, key=spent_s.__getitem__),
        operators=sorted(operators, key=lambda each: -each.time_ms),
        certainty=certainty,
        warnings=[] if fits else [too_large],
        record=make_record(calibration),
    )


def _certainty(
    graph: Graph, job: GraphJob, device: Device, calibration: Calibration, is_short: bool
) -> Certainty:
    mechanisms = {
        "diffusion": isinstance(graph, Diffusion),
        "search and sorting": not isinstance(graph, Network),
        "32-bit graphs": job.dtype in ("fp32", "tf32"),
        "short kernels": is_short,
        "compiled training": job.train and job.compile,
        "recomputation": job.recompute,
        "offloaded activations": job.offload,
        "data parallelism": job.gpus > 1,
        "graphs on other vendors' devices": device.vendor not in ("NVIDIA", ""),
    }
    unchecked = tuple(name for name, is_used in mechanisms.items() if is_used)
    measured = measured_devices(calibration) & set(catalogue())
    is_known = base_architecture(device) in {
        base_architecture(catalogue()[name]) for name in measured
    }
    spread = _SPREAD if is_known and not unchecked else ASSUMED_SPREAD
    return Certainty("transferred" if is_known else "datasheet", spread, "PyTorch", unchecked)
