"""Finds the operators of a PyTorch module's forward pass, on fake tensors."""

import math
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from ..traces.aten import shape_of
from ..traces.gpu_trace import Shape
from .lifetimes import trace_lifetimes

# The names that the PyTorch profiler gives to the 16-bit types. Any other counts as fp32.
_TYPES = {torch.float16: "c10::Half", torch.bfloat16: "c10::BFloat16"}
# These read only as much of their first argument as they write.
_GATHERS = ("aten::embedding", "aten::index", "aten::index_select", "aten::gather")
# These return a tensor without writing to it.
_UNWRITTEN = ("aten::empty", "aten::new_empty", "aten::_unsafe_view", "aten::lift")


class TracedOperators(NamedTuple):
    """The work of one forward pass."""

    calls: Counter[tuple[Shape, int]]  # by an operator's kernels row and the bytes that it moves
    outside_bytes: int  # of the weights, the inputs and the last output, which no fusion can save


def _tensors(values: Any) -> list[torch.Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _bytes(tensor: torch.Tensor) -> int:
    """Return the bytes that reading a tensor moves. Broadcast values are read once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size() * bool(tensor.numel())


def _stand_in(name: str, args: Any, kwargs: Any, output: torch.Tensor, moved_bytes: int) -> Shape:
    """Return an operator's row of a kernels table, or one with the same FLOPs or else bytes."""
    dims = [list(arg.shape) if torch.is_tensor(arg) else [] for arg in args]
    dtype = _TYPES.get(output.dtype, "float")
    settings = list(map(str, args if "conv" in name else ()))
    if "scaled_dot_product" in name:
        is_causal = kwargs.get("is_causal") or any(arg is True for arg in args[4:5])
        (batch, heads, queries, width), (_, kv_heads, length, _) = dims[:2]
        if queries > 1 and not (is_causal and queries == length):
            # The table has only causal prefill. Two causal squares of side n have n (n + 1) pairs.
            batch *= 2
            queries = length = max(round(math.sqrt(queries * length + 0.25) - 0.5), 2)
        dims = [[batch, heads, queries, width], [batch, kv_heads, length, width]]
        name = "aten::_scaled_dot_product_flash_attention"
        settings = ["True"] * 5  # the fifth is is_causal

    def shape(name: str, dims: list[list[int]]) -> Shape | None:
        return shape_of(
            name, {"Input Dims": dims, "Input type": [dtype], "Concrete Inputs": settings}
        )

    found = shape(name, dims)
    if not found and name == "aten::convolution":  # grouped, transposed or not square
        columns, *inner = dims[1]
        is_transposed = args[6]
        rows = (args[0] if is_transposed else output).numel() // columns
        found = shape("aten::mm", [[rows, math.prod(inner)], [math.prod(inner), columns]])
    # Anything else becomes a ReLU that moves as many bytes, reading and writing each value once.
    values = max(moved_bytes // (4 if dtype in _TYPES.values() else 8), 1)
    return found or shape("aten::relu", [[max(values // 1024, 1), min(values, 1024)]]) or ()


def trace_operators(module: torch.nn.Module, inputs: Any) -> TracedOperators:
    """Run a forward pass on fake tensors, and count its operators and the bytes they move."""
    calls: Counter[tuple[Shape, int]] = Counter()
    read_bytes: Counter[int] = Counter()  # by the id of each storage that no operator made
    made: dict[int, Any] = {}  # the other storages, kept alive so that no id is used twice
    last_bytes = 0

    def watch(func: Any, args: Any, kwargs: Any, outputs: Any) -> None:
        nonlocal last_bytes
        name = func._schema.name
        written = _tensors(outputs)
        if not written or func.is_view or name.startswith(_UNWRITTEN):
            return
        last_bytes = moved_bytes = sum(map(_bytes, written))
        for index, tensor in enumerate(_tensors((args, kwargs))):
            size_bytes = _bytes(tensor)
            if name in _GATHERS and index == 0:
                size_bytes = min(size_bytes, last_bytes)
            moved_bytes += size_bytes
            if id(storage := tensor.untyped_storage()) not in made:
                read_bytes[id(storage)] = min(
                    read_bytes[id(storage)] + size_bytes, storage.nbytes()
                )
        for tensor in written:
            made[id(tensor.untyped_storage())] = tensor.untyped_storage()
        calls[_stand_in(name, args, kwargs, written[0], moved_bytes), moved_bytes] += 1

    trace_lifetimes(module, inputs, watch=watch)
    return TracedOperators(calls, read_bytes.total() + last_bytes)
