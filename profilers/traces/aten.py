"""Maps PyTorch's ATen operators, as its profiler records them, to rows of a kernels table."""

import math
import re
from typing import Any

from .gpu_trace import Shape

_DTYPES = {"float": "fp32", "c10::Half": "fp16", "c10::BFloat16": "bf16"}
# The GEMMs, each with the index of its first matrix among its arguments. A bias may come before.
_GEMMS = {"aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1, "aten::baddbmm": 1}
_SHORTEST_ROW = 512  # in values; an element-wise kernel's shorter rows are merged
_ROWWISE = {
    "aten::add": "add",
    "aten::add_": "add",
    "aten::mul": "mul",
    "aten::mul_": "mul",
    "aten::relu": "relu",
    "aten::relu_": "relu",
    "aten::gelu": "gelu",
    "aten::_softmax": "softmax",
    "aten::native_layer_norm": "layernorm",
}


def shape_of(name: str, args: dict[str, Any]) -> Shape | None:
    """Return the row for an operator event with these `args`.

    It is None if the table has no such operator, or if the shapes were not recorded.
    """
    dims = args.get("Input Dims") or args.get("Input dims")
    if not dims:
        return None
    try:
        cells = _cells(name, dims, args.get("Concrete Inputs", []))
        dtype = _DTYPES[args["Input type"][0]]
    except (IndexError, KeyError, TypeError, ValueError):
        return None
    sizes = (size for key, size in cells.items() if key not in ("op", "padding"))
    is_sound = cells and all(isinstance(size, int) and size > 0 for size in sizes)
    return (*cells.items(), ("dtype", dtype)) if is_sound else None


def _cells(name: str, dims: list[Any], settings: list[str]) -> dict[str, str | int]:
    """Work out a row from the shapes of the tensor arguments and the text of the others."""
    if name in _GEMMS:
        (*batch, m, k), (*_, n) = dims[_GEMMS[name] :][:2]
        return {"op": "gemm", "batch": math.prod(batch), "m": m, "n": n, "k": k}
    if op := _ROWWISE.get(name):
        if op in ("add", "mul") and dims[0] != dims[1]:  # a broadcast moves fewer bytes
            return {}
        *outer, n = dims[0]
        while outer and n < _SHORTEST_ROW and op not in ("softmax", "layernorm"):
            n *= outer.pop()  # an element-wise kernel sees one flat array
        return {"op": op, "m": math.prod(outer), "n": n}
    if name == "aten::convolution":
        (batch, inputs, height, width), (outputs, grouped, side, other) = dims[:2]
        stride, padding, dilation = (int(re.split(r"\D+", text)[1]) for text in settings[3:6])
        # The table has only square convolutions that are not grouped, dilated or transposed.
        if (height, side, inputs, dilation, settings[6]) == (width, other, grouped, 1, "False"):
            return {
                "op": "conv2d",
                "batch": batch,
                "image_size": height,
                "k": inputs,
                "n": outputs,
                "kernel_size": side,
                "stride": stride,
                "padding": padding,
            }
    if name == "aten::_scaled_dot_product_flash_attention":
        (batch, heads, queries, head_dim), (_, kv_heads, length, _) = dims[:2]
        if queries == 1 or (queries == length and settings[4] == "True"):  # that is is_causal
            op = "attention_decode" if queries == 1 else "attention_prefill"
            sizes = {"batch": batch, "seq_len": length, "heads": heads, "kv_heads": kv_heads}
            return {"op": op, **sizes, "head_dim": head_dim}
    return {}
