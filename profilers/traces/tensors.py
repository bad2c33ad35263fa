"""Works out the tensors that an operator reads and writes, from its recorded arguments."""

import math
from typing import Any

import numpy as np

from ..tool_names import TOOL_NAMES
from .gpu_trace import Tensor
from .kinds import label_of

_TYPES: dict[str, tuple[str, float]] = {
    spelling: (dtype, row["bytes"])
    for dtype, row in TOOL_NAMES["aten_dtypes"].items()
    for spelling in row["names"]
}
_BYTES = dict(_TYPES.values())


def _type(spelling: str) -> tuple[str, float] | None:
    return _TYPES.get(spelling.lower().removeprefix("c10::"))


def element_bytes(spelling: str) -> float:
    """Return the bytes of one value of a type as PyTorch spells it, or NaN."""
    return (_type(spelling) or ("", math.nan))[1]


def tensor(dims: Any, dtype: str) -> Tensor:
    """Return a dense tensor."""
    return Tensor(tuple(dims), dtype, math.prod(map(float, dims)) * _BYTES[dtype])


def arguments(
    all_dims: list[Any], types: list[str], all_strides: list[Any] | None
) -> list[list[Tensor]]:
    """Return the tensors of each argument: one, none for a setting, or those of a list.

    The type of a list's tensors is not recorded. They are taken to be fp32, under an empty name.
    """
    all_strides = all_strides or [[]] * len(all_dims)
    found = []
    for dims, spelling, strides in zip(all_dims, types, all_strides, strict=True):
        if known := _type(spelling):
            stored = [size for size, step in zip(dims, strides or dims, strict=False) if step]
            size_bytes = 0.0 if 0 in dims else tensor(stored, known[0]).bytes
            found.append([Tensor(tuple(map(int, dims)), known[0], size_bytes)])
        elif spelling == "TensorList":
            found.append([tensor(each, "fp32")._replace(dtype="") for each in dims])
        else:
            found.append([])
    return found


def traffic(
    name: str, given: list[list[Tensor]], settings: list[str]
) -> tuple[float, Tensor | None]:
    """Return the bytes that an operator reads, and its result if its name gives a rule for that."""
    inputs = [each for argument in given for each in argument]
    read_bytes = sum(each.bytes for each in inputs)
    first = inputs[0]
    dtype = first.dtype or "fp32"
    match label_of("results", name):
        case "view":
            return 0.0, first._replace(bytes=0.0)
        case "overwrites":
            return read_bytes - first.bytes, first
        case "first":
            return read_bytes, tensor(first.dims, dtype)
        case "broadcast" | "compares" as rule:
            # Floats win over integers, and tensors over single values.
            widest = max(inputs, key=lambda t: (bool(t.dims), "f" in t.dtype, _BYTES[t.dtype]))
            dims = np.broadcast_shapes(*(each.dims for each in inputs))
            return read_bytes, tensor(dims, "bool" if rule == "compares" else widest.dtype)
        case "joins":
            return read_bytes, tensor([round(read_bytes / _BYTES[dtype])], dtype)
        case "updates":
            return read_bytes, tensor(
                [round(sum(t.bytes for t in given[0]) / _BYTES[dtype])], dtype
            )
        case "reduces":
            axes = (
                [axis % len(first.dims) for axis in integers(settings[1])] if settings[1:] else []
            )
            kept = [size for axis, size in enumerate(first.dims) if axes and axis not in axes]
            return read_bytes, tensor(kept, dtype)
        case "embeds":
            rows = tensor((*inputs[1].dims, *first.dims[1:]), dtype)
            return rows.bytes + inputs[1].bytes, rows
        case "selects":
            sizes = list(first.dims)
            sizes[int(settings[1]) if settings else 0] = math.prod(inputs[1].dims)
            rows = tensor(sizes, dtype)
            return rows.bytes + inputs[1].bytes, rows
        case "gathers":
            rows = tensor(inputs[1].dims, dtype)
            return rows.bytes + inputs[1].bytes, rows
        case "last":
            return read_bytes - inputs[-1].bytes, inputs[-1]
        case "rotates":  # the queries and keys, in place, by a few rows of a long table
            turned = tensor([sum(math.prod(each.dims) for each in inputs[1:-1])], inputs[1].dtype)
            return turned.bytes, turned
        case "stores":  # the keys and values, into a few slots of a large cache
            stored = tensor([math.prod(first.dims) + math.prod(inputs[1].dims)], inputs[2].dtype)
            return first.bytes + inputs[1].bytes, stored
        case "sparse":
            return math.nan, None
    return read_bytes, None


def integers(setting: str) -> list[int]:
    """Read a recorded setting such as `[1, 1]`."""
    return [int(part) for part in setting.strip("[]").split(",") if part.strip()]
