"""The verdict on a traced module."""

from collections import Counter
from dataclasses import asdict

from ...estimators.memory.overhead import FITS, MemoryOverhead
from ...estimators.memory.timeline import replay
from ...models.records.calibration import Calibration
from ...models.records.results import make_record
from ...models.training.lifetimes import TracedStep
from .advice import cheapest_gpu
from .model import PeakMemory
from .preflight import Memory, Target, judged


def traced_memory(lifetimes: TracedStep, target: Target, calibration: Calibration) -> Memory:
    """The allocator's peaks are replayed; only the context and the interval are learned."""
    unseen, device = MemoryOverhead(calibration), target.device
    timeline = replay(
        lifetimes, device.memory_bytes - unseen.context_bytes if device else float("inf")
    )
    kinds: Counter[str] = Counter()
    for tensor in timeline.live_at_peak:
        kinds[tensor.kind] += tensor.size_bytes
    allocated_bytes = max((moment.allocated_bytes for moment in timeline.moments), default=0)
    reserved_bytes = max((moment.reserved_bytes for moment in timeline.moments), default=0)
    peak_bytes = reserved_bytes + unseen.context_bytes
    levels = {"allocated": allocated_bytes, "reserved": reserved_bytes, "device": peak_bytes}
    usage = unseen.around(levels, exact_bytes=timeline.peak.tensor_bytes)
    parts = {**kinds, "overhead": peak_bytes - kinds.total()}
    need = PeakMemory(
        parts, usage.low_bytes, peak_bytes, usage.high["device"], allocated_bytes, reserved_bytes
    )
    fields = judged(need, device)
    if device and fields["verdict"] != FITS:
        fields["changes"] = cheapest_gpu(
            lambda on: need if need.high_bytes <= on.memory_bytes else None, device
        )
    return Memory(
        model=lifetimes.module,
        counted_by="traced",
        parameters=lifetimes.parameters,
        active_parameters=lifetimes.parameters,
        weights_bytes=kinds["weights"],
        basis="transferred",
        peak_tensor_bytes=timeline.peak.tensor_bytes,
        peak_phase=timeline.peak.phase,
        live_at_peak=[
            {key: value for key, value in asdict(tensor).items() if key not in ("made", "freed")}
            for tensor in timeline.live_at_peak
        ],
        timeline=timeline.moments,
        warnings=[*lifetimes.caveats, *target.warnings],
        record=make_record(calibration),
        **fields,
    )
