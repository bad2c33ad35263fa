"""The bytes that operators move, alone and fused."""

import math
from collections import Counter
from collections.abc import Sequence

from ....profilers.traces.gpu_trace import Signature, Tensor


def result_of(call: Signature) -> Tensor | None:
    """Return an operator's result, which is taken to be as large as its first input if unknown."""
    return call.output or (call.inputs[0] if call.inputs else None)


def own_bytes(call: Signature) -> float:
    """Return what an operator reads and writes, or NaN if its shapes were not recorded."""
    result = result_of(call)
    return call.input_bytes + result.bytes if result else math.nan


def is_in_place(call: Signature) -> bool:
    """Tell whether an operator writes over its first input, as aten::add_ does."""
    return call.name.endswith("_") and not call.name.endswith("__")


def outer_bytes(calls: Sequence[Signature]) -> float:
    """Return what operators would move as one kernel, or NaN if their shapes were not recorded.

    A trace does not say which tensor is which, so they are told by their sizes. An input is the
    result of an earlier operator if one of its size is still unused. Of the others, no more of a
    size are read than the most that one operator takes. Results that stay unused are written, and
    so is each tensor that is read and changed in place.
    """
    unused = Counter[float]()
    missing, most, changed = Counter[float](), Counter[float](), Counter[float]()
    for call in calls:
        result = result_of(call)
        if not result or math.isnan(call.input_bytes):
            return math.nan
        # An operator such as aten::copy_ does not read its first input.
        is_overwritten = call.input_bytes < sum(each.bytes for each in call.inputs)
        taken = Counter(each.bytes for each in call.inputs[is_overwritten:])
        missing += taken - unused
        unused -= taken
        most |= taken
        unused[result.bytes] += 1
        changed[result.bytes] += is_in_place(call)
    read = missing & most
    written = unused | (changed & read)
    return sum(size * count for size, count in (read + written).items())
