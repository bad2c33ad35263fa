"""Sorts the kernels of a trace by what is known of them, and finds the factor on each."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...models.base.dtypes import DTYPES, value_bytes
from ...models.base.ops import Floats
from ...models.records.kernel_rows import DEFAULT_SIZES, SHAPE_COLUMNS
from ...profilers.traces import kinds
from ...profilers.traces.gpu_trace import Flags, GpuTrace, Ids, Phase, Shape, Signature, take
from ...profilers.traces.kinds import HEAVY, KernelKind
from .factors import Factors, equal_rows
from .scaling import Rows, Scaler
from .typical import STREAMING, Kind, by_kind, nearest_tokens

_LIGHT = (KernelKind.ROWWISE, KernelKind.INDEXING)
_OPS = {KernelKind.GEMM: "gemm", KernelKind.MOE: "moe", KernelKind.CONVOLUTION: "conv2d"}
_TRAINING = (Phase.FORWARD, Phase.BACKWARD)
_MOST_DECODED = 256  # tokens in a step of decode, and the fewest in one of prefill or training
_PRODUCTS_PER_LAYER = 2  # A table times an expert layer whole, and a trace each of its products.
_STREAMED_ROW = 4096  # values
_DECODES = re.compile(r"decod|xqa|paged_attention|splitkv|forgen|_3d\b", re.IGNORECASE)
_IS_LATENT = re.compile(r"mla(?![a-z])|mla(decode|paged)", re.IGNORECASE)


class Resized(NamedTuple):
    """What another batch does to each of some kernels, copies and collectives."""

    work: Floats  # its new size over the old
    shape: Ids  # the index into `shapes` of the new shape of its operator, or -1
    shapes: Sequence[Shape] = ()


def shape_signatures(trace: GpuTrace) -> Ids:
    """Return the signature that says what each kernel does, or -1 where its shape is unknown.

    That of a GEMM or a convolution does not cover the light kernels that help it.
    """
    signatures = trace.operators.signatures
    is_sized = np.array([_shape(each) is not None for each in signatures], bool)
    is_heavy = np.array([each.kind in HEAVY for each in signatures], bool)
    signature = take(trace.operators.signature, _operators(trace))
    is_own = np.where(
        take(is_heavy, signature, False), ~np.isin(trace.kind, _LIGHT), ~np.isin(trace.kind, HEAVY)
    )
    return np.where(take(is_sized, signature, False) & is_own & _computes(trace), signature, -1)


def kernel_factors(trace: GpuTrace, scaler: Scaler, resized: Resized) -> Factors:
    """Return the factor on each entry of a trace. Those of copies and collectives are 1."""
    factors = Factors.ones(len(trace.name))
    kernels = _Kernels(trace, resized)
    signature = shape_signatures(trace)
    call_s = _mean_call_us(trace, signature) / 1e6
    for rows, new_rows, keeps_dtype, members in kernels.by_shape(signature):
        entries = np.concatenate(members)
        places = np.repeat(np.arange(len(members)), list(map(len, members)))
        measured_s = call_s[signature[[each[0] for each in members]]]
        scaled = scaler.by_rows(rows, new_rows, keeps_dtype, measured_s)
        factors.put(entries, scaled.factors.at(places))
    for kind, entries in kernels.by_kind(np.flatnonzero(_computes(trace) & (signature < 0))):
        whole_us = trace.duration_us[entries] * (_PRODUCTS_PER_LAYER if "moe" in kind.ops else 1)
        factors.put(entries, by_kind(scaler, kind, whole_us / 1e6, trace.blocks[entries]))
    return factors


def _operators(trace: GpuTrace) -> Ids:
    """Return the operator whose arguments may say what each entry does."""
    return np.where((trace.call >= 0) | trace.is_replayed, trace.call, trace.operator)


def _mean_call_us(trace: GpuTrace, signature: Ids) -> Floats:
    """Return for each signature the mean time of its row's work in one call of all its kernels."""
    known = signature >= 0
    calls = np.bincount(trace.operators.signature[np.unique(_operators(trace)[known])])
    rows = np.maximum(calls, 1) * [each.scale for each in trace.operators.signatures[: len(calls)]]
    return np.asarray(np.bincount(signature[known], trace.duration_us[known]) / rows)


def _computes(trace: GpuTrace) -> Flags:
    return np.asarray(trace.is_kernel & (trace.kind != KernelKind.COLLECTIVE))


def _shape(signature: Signature) -> Shape | None:
    """Return an operator's row, or for one pass over known tensors, a row that moves as much."""
    if signature.shape and can_price(signature.shape):
        return signature.shape
    size_bytes = signature.input_bytes + signature.output_bytes
    if signature.kind != KernelKind.ROWWISE or not size_bytes > 0:
        return None
    is_half = signature.output and signature.output.dtype in ("fp16", "bf16")
    dtype = "bf16" if is_half else "fp32"
    values = math.ceil(size_bytes / 2 / value_bytes(dtype))
    row = min(values, _STREAMED_ROW)
    return ("op", STREAMING), ("m", round(values / row)), ("n", row), ("dtype", dtype)


def can_price(shape: Shape) -> bool:
    """Tell whether a kernels table has this shape's operator and type."""
    cells = dict(shape)
    return cells.get("op") in SHAPE_COLUMNS and cells.get("dtype") in DTYPES


def row_sizes(shape: Shape) -> list[float]:
    """Return a shape's sizes, in the order of its operator's `SHAPE_COLUMNS`."""
    cells = {**DEFAULT_SIZES, **dict(shape)}
    return [float(cells[column]) for column in SHAPE_COLUMNS[str(cells["op"])]]


class _Kernels:
    """Groups a trace's kernels, so that each distinct question is asked once."""

    def __init__(self, trace: GpuTrace, resized: Resized) -> None:
        self._trace = trace
        self._resized = resized
        self._phase = trace.phase_at(trace.issued_us)
        # A kernel whose name has no type is taken to have that of most of the trace's products.
        is_named = trace.dtype >= 0
        weights = trace.duration_us * np.where(np.isin(trace.kind, HEAVY), 1, 1e-6)
        times_us = np.bincount(trace.dtype[is_named], weights[is_named])
        usual = kinds.DTYPES[times_us.argmax()] if len(times_us) else "bf16"
        self._usual = usual if DTYPES[usual].bits >= 16 else "bf16"

    def by_shape(self, signature: Ids) -> Iterator[tuple[Rows, Rows, bool, list[Ids]]]:
        """Yield alike rows before and after, whether their type stays, and each one's kernels."""
        trace, resized = self._trace, self._resized
        columns = (signature, trace.dtype, self._phase, resized.shape, resized.work)
        alike = defaultdict(list)
        for entry, members in equal_rows(np.flatnonzero(signature >= 0), *columns):
            recorded = trace.operators.signatures[signature[entry]]
            shape = _shape(recorded) or ()
            cells = dict(shape)
            op, dtype = str(cells["op"]), str(cells["dtype"])
            if recorded.kind in HEAVY and (dtype, self._named_dtype(entry)) == ("fp32", "tf32"):
                dtype = "tf32"  # Only a kernel's name shows that.
            old = row_sizes(shape)
            new = [max(round(old[0] * resized.work[entry]), 1), *old[1:]]
            if recorded.shape and resized.shape[entry] >= 0:
                new = row_sizes((*resized.shapes[resized.shape[entry]], ("op", op)))
            keeps_dtype = recorded.kind not in HEAVY and self._is_spared(entry, dtype)
            is_batched = cells.get("batch", 1) != 1
            labels = op, dtype, str(cells.get("kv_dtype", dtype)), keeps_dtype, is_batched
            alike[labels].append((old, new, members))
        for (op, dtype, kv_dtype, keeps_dtype, _), found in alike.items():
            olds, news, members_of_each = zip(*found, strict=True)
            before, after = (Rows(op, dtype, kv_dtype, np.array(each).T) for each in (olds, news))
            yield before, after, keeps_dtype, list(members_of_each)

    def by_kind(self, entries: Ids) -> Iterator[tuple[Kind, Ids]]:
        """Yield each `Kind` among these entries, with those that are of it."""
        trace = self._trace
        counts = [step.tokens for step in trace.steps]
        nearest = np.array([count and nearest_tokens(count) for count in counts], float)
        tokens = take(nearest, trace.step_at(trace.issued_us), 0)
        is_training = any(span.phase == Phase.BACKWARD for span in trace.phases)
        alike = defaultdict(list)
        columns = (trace.name, self._phase, tokens, self._resized.work)
        for entry, members in equal_rows(entries, *columns):
            phase = Phase(self._phase[entry])
            has_many = phase == Phase.PREFILL or (is_training and phase in _TRAINING)
            kind = self._kind(entry, phase, has_many)
            if tokens[entry]:
                kind = kind._replace(tokens=(tokens[entry], tokens[entry]))
            elif phase == Phase.DECODE or has_many:
                kind = kind._replace(
                    tokens=(_MOST_DECODED, np.inf) if has_many else (0, _MOST_DECODED)
                )
            alike[kind._replace(work=self._resized.work[entry])].append(members)
        return ((kind, np.concatenate(members)) for kind, members in alike.items())

    def _kind(self, entry: int, phase: Phase, has_many_tokens: bool) -> Kind:
        kind, name = self._trace.kind[entry], self._trace.names[self._trace.name[entry]]
        dtype = self._named_dtype(entry) or self._usual
        if kind in _OPS:
            return Kind((_OPS[kind],), dtype, dtype)
        wide = dtype if DTYPES[dtype].bits >= 16 else "bf16"
        if kind != KernelKind.ATTENTION:
            wide = "fp32" if wide == "tf32" else wide
            light = Kind((STREAMING,), wide, wide, keeps_dtype=self._is_spared(entry, wide))
            return light._replace(is_guessed=kind != KernelKind.ROWWISE)
        decode = "latent_attention_decode" if _IS_LATENT.search(name) else "attention_decode"
        kv_dtype = "fp8" if dtype == "fp8" else wide
        if has_many_tokens:
            return Kind(("attention_prefill",), kv_dtype, kv_dtype)
        is_decode = phase == Phase.DECODE or _DECODES.search(name)
        return Kind((decode,) if is_decode else ("attention_prefill", decode), wide, kv_dtype)

    def _named_dtype(self, entry: int) -> str | None:
        index = self._trace.dtype[entry]
        return kinds.DTYPES[index] if index >= 0 else None

    def _is_spared(self, entry: int, dtype: str) -> bool:
        """Tell whether a light kernel keeps its type when the model's changes.

        The optimizer's do, and so do those that already differ from the model, such as its loss.
        """
        is_usual = DTYPES[dtype].bits == DTYPES[self._usual].bits
        return bool(self._phase[entry] == Phase.OPTIMIZER or not is_usual)
