"""Maps PyTorch's ATen operators, as its profiler records them, to rows of a kernels table."""

import math
import re
from typing import Any

from ..tool_names import TOOL_NAMES
from . import tensors
from .gpu_trace import Shape, Signature
from .kinds import label_of, operator_kind

_SHORTEST_ROW = 512  # in values; an element-wise kernel's shorter rows are merged


def signature_of(name: str, args: dict[str, Any]) -> Signature:
    """Return what an operator event with these `args` does, as far as they say."""
    shape = shape_of(name, args)
    is_view = label_of("results", name) == "view"
    found = Signature(name, operator_kind(name), shape, is_row=bool(shape), is_view=is_view)
    found = found._replace(
        input_dims=args.get("Input Dims") or args.get("Input dims") or (),
        input_types=args.get("Input type") or (),
        concrete_inputs=args.get("Concrete Inputs") or (),
    )
    try:
        given = tensors.arguments(args)
        found = found._replace(inputs=tuple(each for argument in given for each in argument))
        read_bytes, output = tensors.traffic(name, given, args.get("Concrete Inputs", []))
        cells: dict[str, Any] = dict(shape or ())
        if cells.get("op") == "gemm":
            output = tensors.tensor([cells[key] for key in ("batch", "m", "n")], cells["dtype"])
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return found
    written_bytes = output.bytes if output else math.nan
    return found._replace(output=output, input_bytes=read_bytes, output_bytes=written_bytes)


def shape_of(name: str, args: dict[str, Any]) -> Shape | None:
    """Return the row for an operator event with these `args`.

    It is None if the table has no such operator, or if the shapes were not recorded.
    """
    try:
        dims = args.get("Input Dims") or args["Input dims"]
        cells = _cells(name, dims, args.get("Concrete Inputs", []))
        dtype = {"float": "fp32", "c10::Half": "fp16", "c10::BFloat16": "bf16"}[
            args["Input type"][0]
        ]
    except (LookupError, TypeError, ValueError):
        return None
    sizes = (size for key, size in cells.items() if key not in ("op", "padding"))
    is_sound = cells and all(isinstance(size, int) and size > 0 for size in sizes)
    return (*cells.items(), ("dtype", dtype)) if is_sound else None


def _cells(name: str, dims: list[Any], settings: list[str]) -> dict[str, str | int]:
    """Work out a row from the shapes of the tensor arguments and the text of the others."""
    if (first := TOOL_NAMES["aten_gemms"].get(name)) is not None:
        (*batch, m, k), (*_, n) = dims[first : first + 2]
        return {"op": "gemm", "batch": math.prod(batch), "m": m, "n": n, "k": k}
    if op := TOOL_NAMES["aten_rowwise"].get(name):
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
