"""The pre-flight check of a PyTorch module, from the tensors of a traced step."""

import math
from collections import Counter

from ...estimators.memory.overhead import FITS, MemoryOverhead, overhead_features
from ...estimators.memory.timeline import replay
from ...models.records.calibration import Calibration
from ...models.records.results import make_record
from ...models.training.lifetimes import TracedStep
from .advice import cheapest_gpu
from .model import peak_memory
from .preflight import Memory, Target, peak_fields


def traced_memory(step: TracedStep, target: Target, calibration: Calibration) -> Memory:
    """The allocator's peaks are replayed; only the CUDA context and the interval are learned."""
    overhead = MemoryOverhead(calibration)
    device = target.device
    timeline = replay(step, device.memory_bytes - overhead.context_bytes if device else math.inf)
    parts: Counter[str] = Counter()
    for tensor in timeline.live_at_peak:
        parts[tensor.kind] += tensor.size_bytes
    reserved_bytes = max((moment.reserved_bytes for moment in timeline.moments), default=0)
    levels = {
        "allocated": max((moment.allocated_bytes for moment in timeline.moments), default=0),
        "reserved": reserved_bytes,
        "device": reserved_bytes + overhead.context_bytes,
    }
    features = overhead_features({}, distributed=False) | {"exact": timeline.peak.tensor_bytes}
    peak = peak_memory(parts, overhead.around(levels, features))
    fields = peak_fields(peak, device)
    if device and fields["verdict"] != FITS:
        fields["changes"] = cheapest_gpu(
            lambda other: peak if peak.high_bytes <= other.memory_bytes else None, device
        )
    return Memory(
        model=step.module,
        counted_by="traced",
        parameters=step.parameters,
        active_parameters=step.parameters,
        weights_bytes=parts["weights"],
        basis="transferred",
        peak_tensor_bytes=timeline.peak.tensor_bytes,
        peak_phase=timeline.peak.phase,
        live_at_peak=[
            {key: getattr(tensor, key) for key in ("name", "kind", "shape", "size_bytes")}
            for tensor in timeline.live_at_peak
        ],
        timeline=timeline.moments,
        warnings=[*step.caveats, *target.warnings],
        record=make_record(calibration),
        **fields,
    )
