"""What made a trace: the GPU, where the trace names none of the catalogue, and the engine."""

import math
import re
from collections.abc import Sequence

from ...models.hardware.devices import Device
from ...profilers.traces.gpu_trace import GpuTrace
from ..posterior import END_CHANCE, quantile

_GENERATION = re.compile(r"(?:cutlass_|\bsm_?|_sm)(\d{2,3})(?!\d)|\b(volta|turing|ampere)_")
_CAPABILITIES = {"volta": 7.0, "turing": 7.5, "ampere": 8.0}
_UNLIKE = 0.1  # It is assumed that a board of another name may differ this much from its like.
# Other engines borrow TensorRT-LLM's kernels, but it borrows none of theirs.
_TRTLLM = re.compile(r"tensorrt_llm|^trtllm::")
_OTHER_ENGINE = re.compile(r"vllm|sglang|sgl_")


def possible_gpus(traces: Sequence[GpuTrace], target: Device | None) -> list[Device]:
    """List the GPUs that agree with all the traces. The first is taken to have made them.

    That is the target, if it is among them. Libraries name kernels after the oldest generation
    that runs them, so of GPUs with equally many SMs only the oldest that can run all remain.
    """
    first, *others = (trace.alike_gpus for trace in traces)
    found = [gpu for gpu in first if all(gpu in each for each in others)]
    named = _GENERATION.findall(" ".join(traces[0].names))
    least = max((_CAPABILITIES.get(word) or int(digits) / 10 for digits, word in named), default=0)
    if able := [each for gpu in found if 0 < least <= (each := gpu.cuda_capability or 0)]:
        found = [gpu for gpu in found if gpu.cuda_capability == min(able)]
    return sorted(found, key=lambda gpu: gpu != target)


def source_deviations(possible: Sequence[Device]) -> tuple[float, float]:
    """Return the deviations below and above a moved time, if any of these GPUs made the trace."""
    gains = [
        math.log(getattr(gpu, figure) / getattr(possible[0], figure))
        for gpu in possible
        for figure in ("bandwidth_gb_s", "fp16_tflops")
    ]
    reach = quantile(END_CHANCE)
    return max(-min(gains), _UNLIKE) / reach, max(*gains, _UNLIKE) / reach


def assumption(trace: GpuTrace, possible: Sequence[Device]) -> str:
    """Say which GPU is taken to have made a trace."""
    first, *others = (gpu.id for gpu in possible)
    named = f"names its GPU only as {trace.gpu_name!r}" if trace.gpu_name else "names no GPU"
    rest = f" It may also be {' or '.join(others)}." if others else ""
    return (
        f"The trace {named}, so it is replayed as made on {first}, which agrees with what it "
        f"records.{rest} If you know the GPU, give --gpu."
    )


def traced_engine(traces: Sequence[GpuTrace]) -> str:
    """Name the measured library whose kernels are most like those of the traces."""
    names = {name for trace in traces for name in trace.names}
    names |= {each.name for trace in traces for each in trace.operators.signatures}
    is_trtllm = any(map(_TRTLLM.search, names)) and not any(map(_OTHER_ENGINE.search, names))
    return "trtllm" if is_trtllm else "vllm"
