"""Whether a job fits: the verdict, the largest batch and context that do, and what to change."""

import math
import os
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ...estimators.memory.overhead import DOES_NOT_FIT, FITS
from ...estimators.memory.timeline import Moment
from ...models.base.errors import InputError
from ...models.base.settings import declared_options
from ...models.base.units import GIB, MIB, gib
from ...models.hardware.devices import Device, catalogue, find_device, load_device
from ...models.llm.architecture import Architecture
from ...models.records.calibration import Calibration
from ...models.records.results import Configurable, Record, make_record
from ...models.serving.engines import ENGINE_OPTIONS
from ...models.training.cluster import Cluster
from ...profilers.live.nvml import LocalGpu, visible_gpus
from .advice import advise, largest_sizes, size_job
from .changes import Change
from .model import Options, PeakMemory, Query
from .node_tiers import NODE_OPTIONS

if TYPE_CHECKING:
    from ..trainers.editing.diffs import Editor


@dataclass(frozen=True)
class Memory(Configurable):
    """The answer of `memory`. Bytes are for the fullest GPU. `docs/memory.md` has the fields."""

    model: str
    counted_by: str  # analytic or traced
    parameters: int
    active_parameters: int
    weights_bytes: int
    peak_bytes: int
    peak_bytes_low: int
    peak_bytes_high: int
    at_peak: dict[str, int]
    bound_by: str
    basis: str  # measured, or transferred from other kinds of job
    warnings: list[str]
    record: Record
    kv_bytes: int = 0
    offloaded_bytes: int = 0
    host_bytes: int = 0  # for each node
    shortages: list[str] = field(default_factory=list)  # the node's tiers that are too small
    peak_tensor_bytes: int | None = None  # in training or from a trace
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    gpu: str | None = None
    capacity_bytes: int | None = None
    verdict: str | None = None
    oom_chance: float | None = None
    fits: bool | None = None
    changes: list[Change] = field(default_factory=list)
    batch: int | None = None
    context: int | None = None
    max_batch: int | None = None
    max_context: int | None = None
    weight_dtype: str | None = None
    kv_dtype: str | None = None
    weights_by_role: dict[str, int] | None = None
    # With an engine:
    kv_pool_bytes: int | None = None
    kv_pool_tokens: int | None = None
    engine_starts: bool | None = None
    max_concurrency: int | None = None
    # In training:
    train: str | None = None
    gradients_bytes: int | None = None
    master_weights_bytes: int | None = None
    optimizer_bytes: int | None = None
    model_states_bytes: int | None = None
    reference_bytes: int | None = None  # the copy of the model that DPO or GRPO compares with
    phase_bytes: dict[str, int] | None = None  # under GRPO, the peak of each phase
    # From a trace:
    peak_phase: str | None = None
    live_at_peak: list[dict[str, Any]] | None = field(default=None, repr=False)
    timeline: list[Moment] | None = field(default=None, repr=False)


class Target(NamedTuple):
    """The GPU that a job is judged against, if there is one, and warnings about that choice."""

    device: Device | None
    warnings: list[str]


def find_target(gpu: str | None, gpus: int = 1, own: LocalGpu | None = None) -> Target:
    """The named GPU, taken to be empty. Without a name, the free memory of whichever has the least
    among the first `gpus` local ones. A process that already uses a GPU gives its `own`."""
    if gpu is not None:
        return Target(load_device(gpu), [])
    if not (local := [own] * gpus if own else visible_gpus()[:gpus]):
        return Target(None, [])
    if unread := next((each for each in local if each.free_bytes is None), None):
        if device := find_device(unread.name):
            warning = "The local GPU does not report its memory, so it counts as empty."
            return Target(device, [warning])
        raise InputError(
            f"The local GPU, {unread.name}, does not report its memory. Name it with --gpu."
        )
    tightest = min(local, key=lambda each: each.free_bytes or 0)
    free_bytes = tightest.free_bytes or 0
    # Only its memory matters here, so an unknown GPU may borrow any other facts.
    like = find_device(tightest.name) or catalogue()["l4"]
    free_mib = max(free_bytes // MIB, 1)
    device = replace(like, id=f"the local {tightest.name}", memory_mib=free_mib + 1, reserved_mib=1)
    warnings = []
    if len(local) < gpus:
        warnings.append(f"The job needs {gpus} GPUs, and this machine shows {len(local)}.")
    if (used_bytes := (tightest.total_bytes or 0) - free_bytes) > GIB:
        warnings.append(f"{gib(used_bytes)} of the local GPU is in use, so only the rest counts.")
    return Target(device, warnings)


def peak_fields(peak: PeakMemory, device: Device | None) -> dict[str, Any]:
    """The fields of a result that follow from a job's peak and from the GPU's capacity."""
    if device:
        peak = peak.within(device.memory_bytes)
    parts = {name: round(size) for name, size in peak.shown_parts.items() if round(size)}
    fields: dict[str, Any] = {
        "peak_bytes": round(peak.peak_bytes),
        "peak_bytes_low": round(peak.low_bytes),
        "peak_bytes_high": round(peak.high_bytes),
        "peak_allocated_bytes": round(peak.allocated_bytes),
        "peak_reserved_bytes": round(peak.reserved_bytes),
        "at_peak": parts,
        "bound_by": max(parts, key=parts.__getitem__),
    }
    if device is None:
        return fields
    return fields | {
        "gpu": device.id,
        "capacity_bytes": round(device.memory_bytes),
        "verdict": peak.need.verdict(device.memory_bytes),
        "oom_chance": peak.need.oom_chance(device.memory_bytes),
        "fits": peak.needed_bytes <= device.memory_bytes,
    }


def preflight(
    model: Architecture,
    options: Options,
    calibration: Calibration,
    own: LocalGpu | None = None,
    editor: "Editor | None" = None,
) -> Memory:
    """Size a job, and judge it against its GPU and against the node that holds what it offloads."""
    gpus = math.prod(options.get(degree, 1) for degree in ("dp", "cp", "tp", "pp"))
    for key in NODE_OPTIONS:
        declared_options(Cluster)[key].check(key, options.get(key))
    device, warnings = find_target(options.get("gpu"), max(gpus, 1), own)
    # The local GPU decides, and so does this machine's memory, unless that is the GPU's own.
    if device and "gpu" not in options and not device.has_unified_memory:
        host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        options = {"host_memory": host_bytes, **options}
    job = size_job(Query(model, options, calibration, device))
    fields = peak_fields(job.peak, device) | job.result_fields()
    if job.shortages:
        fields |= {"verdict": DOES_NOT_FIT, "oom_chance": 1.0, "fits": False}
    warnings = [*model.caveats, *warnings, *job.warnings()]
    if model.context and job.context > model.context:
        warnings.append(f"{job.context:,} tokens exceed the model's context of {model.context:,}.")
    if device:
        largest = largest_sizes(job, device)
        fields |= {f"max_{key}": size for key, size in largest.items()}
        if job.engine and not model.is_decoder:  # requests that wait take no memory
            fields["max_batch"] = None
        if fields["verdict"] != FITS:
            fields["changes"] = advise(job, device, largest, editor)
    elif options.keys() & ENGINE_OPTIONS:
        warnings.append("An engine's pool depends on the GPU. Add --gpu.")
    return Memory(
        model=model.name,
        counted_by="analytic",
        parameters=model.parameters,
        active_parameters=model.active_parameters,
        batch=job.batch,
        context=job.context,
        weight_dtype=job.weight_dtype,
        host_bytes=round(job.tier_bytes.get("host", 0)),
        shortages=list(map(str, job.shortages)),
        basis="measured" if job.is_measured else "transferred",
        warnings=warnings,
        record=make_record(calibration, job.engine),
        **fields,
    )
