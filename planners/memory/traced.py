"""The pre-flight check of a PyTorch module, from the tensors of a traced step."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from ...estimators.memory.overhead import FITS, MemoryOverhead, overhead_features
from ...estimators.memory.timeline import replay
from ...models.base.errors import InputError
from ...models.base.settings import declared_options
from ...models.records.calibration import Calibration
from ...models.records.results import make_record
from ...models.scenarios.options import parse_options
from ...models.training.job import Training
from ...models.training.lifetimes import TracedStep
from ...profilers.live.lifetimes import leading_size, trace_lifetimes
from .advice import cheapest_gpu
from .model import Options, peak_memory
from .preflight import Memory, Target, peak_fields
from .ranks import by_ranks

_PARSED = ("dtype", "batch", "global_batch", "accumulation_steps")
_OPTIONS = {*_PARSED, "optimizer", "loss", "gpu", "calibration"}


def module_memory(
    module: Any, inputs: object, given: Options, target: Target, calibration: Calibration
) -> Memory:
    """Trace a module on one micro-batch of inputs, with the options of `memory` as given."""
    if stray := given.keys() - _OPTIONS:
        raise InputError(
            f"{min(stray)} does not apply to a module, which is traced as it is. Drop it."
        )
    if "loss" in given and not callable(given["loss"]):
        raise InputError("loss, for a module, is a function from its output to a number. Give one.")
    stated = {key: given[key] for key in _PARSED if key in given}
    if "dtype" in stated:
        stated["dtype"] = str(stated["dtype"]).removeprefix("torch.")
    options = parse_options(stated)
    for key in options.keys() - {"accumulation_steps"}:
        declared_options(Training)[key].check(key, options[key])
    if options.keys() & {"global_batch", "accumulation_steps"} and "optimizer" not in given:
        raise InputError("Accumulating gradients needs an optimizer. Add one.")
    passes, caveats = _passes(options, leading_size(inputs))
    step = trace_lifetimes(
        module,
        inputs,
        given.get("optimizer"),
        given.get("loss"),
        as_cuda=target.device is not None,
        dtype=options.get("dtype"),
        passes=passes,
    )
    return traced_memory(replace(step, caveats=[*step.caveats, *caveats]), target, calibration)


def _passes(options: Options, rows: int) -> tuple[int, list[str]]:
    """The passes of a step over inputs whose first dimension is `rows`, and what was assumed."""
    batch = options.get("batch", max(rows, 1))
    if "accumulation_steps" in options:
        return by_ranks({**options, "batch": batch})["accumulation_steps"], []
    global_batch = options.get("global_batch", batch)
    if global_batch >= batch:
        return math.ceil(global_batch / batch), []
    if "batch" in options:
        raise InputError(f"global_batch {global_batch} is less than batch {batch}. Raise it.")
    return global_batch, [
        f"The inputs' {rows:,} rows are more than global_batch, so they are taken as one example, "
        f"of which a step has {global_batch:,}. Pass batch= if they are several."
    ]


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
