"""Maps operators, as PyTorch's profiler records them, to rows of a kernels table.

Most are ATen's own. The engines' and libraries' operators are read by the same rules.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..tool_names import TOOL_NAMES
from . import tensors
from .gpu_trace import GpuTrace, Numbering, Shape, Signature, Step, Tensor
from .kinds import DTYPES, KernelKind, label_of, operator_kind

_SHORTEST_ROW = 512  # in values; an element-wise kernel's shorter rows are merged
_LARGEST_SIZE = 2**40
_ATTENTION_BACKWARD = 2.5  # five products, with the scores' recomputation, for the forward's two
_FLOATS = ("fp32", "fp16", "bf16")
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class _Work(NamedTuple):
    """An operator's work, as in `Signature`."""

    cells: dict[str, Any]
    scale: float = 1.0
    is_row: bool = False
    output: Tensor | None = None

    @property
    def shape(self) -> Shape | None:
        sizes = (size for key, size in self.cells.items() if key not in ("op", "padding", "dtype"))
        is_sound = self.cells["dtype"] in DTYPES and all(0 < size < _LARGEST_SIZE for size in sizes)
        return tuple(self.cells.items()) if is_sound and self.scale > 0 else None


def signature_of(name: str, args: dict[str, Any]) -> Signature:
    """Return what an operator event with these `args` does, as far as they say."""
    found = Signature(name, operator_kind(name), is_view=label_of("results", name) == "view")
    if not (dims := args.get("Input Dims") or args.get("Input dims")):
        return found
    settings = args.get("Concrete Inputs") or []
    try:
        given = tensors.arguments(dims, args["Input type"], args.get("Input Strides"))
        inputs = tuple(each for argument in given for each in argument)
        found = found._replace(inputs=inputs, has_shapes=True)
        read_bytes, output = tensors.traffic(name, given, settings)
        found = found._replace(input_bytes=read_bytes)
        if (work := _work(name, found.kind, inputs, settings)) and (shape := work.shape):
            is_row = work.is_row and inputs[0].dtype in _FLOATS
            found = found._replace(shape=shape, scale=work.scale, is_row=is_row)
            output = work.output or output
    except _MALFORMED:
        return found
    return found._replace(output=output, output_bytes=output.bytes if output else math.nan)


def shape_of(name: str, args: dict[str, Any]) -> Shape | None:
    """Return the row that an operator is exactly, or None. All its tensors have the first type."""
    types = [args["Input type"][0] if dims else "" for dims in args["Input Dims"]]
    found = signature_of(name, args | {"Input type": types})
    return found.shape if found.is_row else None


def _work(
    name: str, kind: KernelKind, inputs: Sequence[Tensor], settings: list[str]
) -> _Work | None:
    """Work out a row from the tensor arguments and the text of the others."""
    if op := TOOL_NAMES["aten_rowwise"].get(name):
        return _rowwise(op, inputs)
    if kind == KernelKind.GEMM or name.endswith("grouped_mm"):
        return _product(name, inputs[int(label_of("first_matrix", name) or 0) :])
    if kind == KernelKind.MOE:
        return _experts(name, inputs)
    if name in ("aten::convolution", "aten::convolution_backward"):
        return _convolution(name.endswith("backward"), inputs, settings)
    if (layout := label_of("attention_layouts", name)) in ("heads_first", "tokens_first"):
        return _attention(name, layout == "heads_first", inputs, settings)
    return None


def _rowwise(op: str, inputs: Sequence[Tensor]) -> _Work | None:
    first = inputs[0]
    if op in ("add", "mul") and [each[:2] for each in inputs[1:2]] != [first[:2]]:
        return None  # a broadcast or a narrower type moves fewer bytes
    *outer, n = first.dims or (0,)
    while outer and n < _SHORTEST_ROW and op not in ("softmax", "layernorm"):
        n *= outer.pop()  # an element-wise kernel sees one flat array
    return _Work({"op": op, "m": math.prod(outer), "n": n, "dtype": first.dtype}, is_row=True)


def _gemm(batch: int, m: int, n: int, k: int, dtype: str) -> dict[str, Any]:
    return {"op": "gemm", "batch": batch, "m": m, "n": n, "k": k, "dtype": dtype}


def _product(name: str, inputs: Sequence[Tensor]) -> _Work | None:
    """Read a product of the first tensor and the next, which may be transposed or packed."""
    left, right, *others = inputs
    *outer, k = left.dims
    *stack, rows, n = right.dims if len(right.dims) > 1 else (*right.dims, 1)
    dtype = left.dtype
    if not (outer or name.startswith("aten::")):  # a generated kernel may take a bias first
        return None
    if dtype in _FLOATS and right.dtype in ("int32", "int8", "uint8"):  # only weights are narrow
        scales = next((each for each in others if each.dtype in _FLOATS), right)
        n = scales.dims[1 if len(scales.dims) == 3 else -1]
        bits = round(8 * right.bytes / (k * n))
        dtype = {4: "int4", 8: "int8_weights"}.get(bits, "")
    elif k not in (rows, n):
        return None
    elif rows != k:
        n = rows
    if left.dtype in ("uint8", "fp4_pair"):
        k, dtype = 2 * k, "mxfp4" if "mx" in name or "aiter" in name else "nvfp4"
    elif dtype == "fp8" and label_of("dtypes", name) == "fp8_block":
        dtype = "fp8_block"
    if len(outer) < 2 and stack:  # the rows are dealt out to a stack of experts
        batch, m = math.prod(stack), max(math.prod(outer) // math.prod(stack), 1)
    elif stack:
        batch, m = math.prod(np.broadcast_shapes(outer[:-1], stack)), outer[-1]
    else:
        batch, m = 1, math.prod(outer)
    output = tensors.tensor((*outer, n), left.dtype if left.dtype in _FLOATS else "bf16")
    is_row = name in TOOL_NAMES["aten_gemms"]
    return _Work(_gemm(batch, m, n, k, dtype), is_row=is_row, output=output)


def _experts(name: str, inputs: Sequence[Tensor]) -> _Work | None:
    """Read a fused expert layer: tokens, the two stacks of weights, and each token's choices."""
    if [len(each.dims) for each in inputs[:4]] != [2, 3, 3, 2]:
        return None
    tokens, up, _, choices = inputs[:4]
    (m, k), (experts, gate_and_up, stored_k) = tokens.dims, up.dims
    dtype = up.dtype if stored_k == k else label_of("dtypes", name) or "int4"
    sizes = {"m": m, "k": k, "n": gate_and_up // 2, "experts": experts}
    cells = {"op": "moe", **sizes, "top_k": min(choices.dims[1], experts), "dtype": dtype}
    return _Work(cells, output=tokens)


def _convolution(is_backward: bool, inputs: Sequence[Tensor], settings: list[str]) -> _Work:
    image, weight = inputs[is_backward:][:2]
    (batch, channels, *sides), (filters, grouped, *window) = image.dims, weight.dims
    at = 3 + is_backward
    strides, paddings, dilations = (
        np.resize(tensors.integers(text), len(sides)).tolist() for text in settings[at : at + 3]
    )
    is_transposed = settings[at + 3] == "True"
    # Each of the two gradients takes a pass like the forward one.
    passes = settings[10].split(",")[:2] if is_backward else ["True"]
    scale = sum("True" in each for each in passes)
    places = [
        side if is_transposed else (side + 2 * padding - dilation * (size - 1) - 1) // stride + 1
        for side, size, stride, padding, dilation in zip(
            sides, window, strides, paddings, dilations, strict=True
        )
    ]
    output = image if is_backward else tensors.tensor((batch, filters, *places), image.dtype)
    # The table has only square convolutions that are not grouped, dilated or transposed.
    is_square = all(each == [each[0]] * 2 for each in (sides, window, strides, paddings))
    if is_square and (channels, dilations, is_transposed) == (grouped, [1, 1], False):
        sizes = {"batch": batch, "image_size": sides[0], "k": channels, "n": filters}
        sizes |= {"kernel_size": window[0], "stride": strides[0], "padding": paddings[0]}
        return _Work(
            {"op": "conv2d", **sizes, "dtype": image.dtype}, scale, not is_backward, output
        )
    # Any other is the product that an implicit GEMM computes, once for each group.
    groups = int(settings[at + 5])
    n, k = filters // groups, grouped * math.prod(window)
    if is_transposed:
        n, k = k, n
    cells = _gemm(groups, batch * math.prod(places), n, k, image.dtype)
    return _Work(cells, scale, output=None if is_transposed else output)


def _attention(
    name: str, is_heads_first: bool, inputs: Sequence[Tensor], settings: list[str]
) -> _Work:
    is_backward = "backward" in name or "bwd" in name
    query, key = inputs[is_backward:][:2]
    (batch, heads, queries, head_dim), (_, kv_heads, length, _) = query.dims, key.dims
    if not is_heads_first:
        heads, queries, kv_heads, length = queries, heads, length, kv_heads
    # In every variant, the flag for a causal mask is the first after the dropout's probability.
    after = next((place for place, text in enumerate(settings) if "." in text), 0)
    is_causal = next((text for text in settings[after:] if text in ("True", "False")), "") == "True"
    is_square = is_causal and queries == length
    pairs = queries * (queries + 1) / 2 if is_square else queries * length
    seq_len = length if queries == 1 else round(math.sqrt(queries * length))
    work = _attending(queries == 1, batch, seq_len, batch * pairs, heads, kv_heads, head_dim)
    return _Work(
        work.cells | {"dtype": query.dtype},
        work.scale * (_ATTENTION_BACKWARD if is_backward else 1),
        name == "aten::_scaled_dot_product_flash_attention" and (is_square or queries == 1),
        tensors.tensor(query.dims, query.dtype),
    )


def _attending(
    is_decode: bool, batch: int, seq_len: int, pairs: float, heads: int, kv_heads: int, width: int
) -> _Work:
    """Return a row of attention, scaled to so many pairs of a query and a key."""
    op = "attention_decode" if is_decode else "attention_prefill"
    sizes = {"batch": batch, "seq_len": seq_len, "heads": heads, "kv_heads": min(kv_heads, heads)}
    row_pairs = batch * seq_len * (1 if is_decode else (seq_len + 1) / 2)
    return _Work({"op": op, **sizes, "head_dim": width}, pairs / row_pairs)


def with_paged_attention(trace: GpuTrace) -> GpuTrace:
    """Give an engine's attention its shape, whose lengths only the step's annotation has."""
    operators = trace.operators
    signatures = list(operators.signatures)
    is_paged = np.array([_is_paged(each) for each in signatures], bool)
    chosen = np.flatnonzero(is_paged[operators.signature])
    added = Numbering()
    signature = operators.signature.copy()
    for index, step in zip(chosen, trace.step_at(operators.start_us[chosen]), strict=True):
        plain = signatures[signature[index]]
        work = _paged(plain.inputs, trace.steps[step]) if step >= 0 else None
        if work and (shape := work.shape):
            signature[index] = len(is_paged) + added[signature[index], shape, work.scale]
            if signature[index] == len(signatures):
                signatures.append(plain._replace(shape=shape, scale=work.scale))
    return replace(trace, operators=replace(operators, signatures=signatures, signature=signature))


def _is_paged(signature: Signature) -> bool:
    has_heads = [len(each.dims) for each in signature.inputs[:2]] == [3, 3]
    return has_heads and label_of("attention_layouts", signature.name) == "paged"


def _paged(inputs: Sequence[Tensor], step: Step) -> _Work | None:
    """Read attention over a step's tokens, taking its requests to be equally long."""
    (_, heads, width), (_, kv_heads, _) = inputs[0].dims, inputs[1].dims
    if (batch := step.prefill_requests) and step.prefill_tokens and not step.decode_requests:
        seq_len = max(step.prefill_tokens // batch, 1)
        # The annotation counts the masked half of each square too.
        pairs = (
            max(step.prefill_pairs or 0, batch * seq_len**2) - batch * seq_len * (seq_len - 1) / 2
        )
        work = _attending(False, batch, seq_len, pairs, heads, kv_heads, width)
    elif (batch := step.decode_requests) and step.decode_context_tokens and not step.prefill_tokens:
        pairs = step.decode_context_tokens
        work = _attending(True, batch, max(pairs // batch, 1), pairs, heads, kv_heads, width)
    else:
        return None
    return work._replace(cells=work.cells | {"dtype": inputs[0].dtype})
