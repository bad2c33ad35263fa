"""Rows of a kernels table as operators, with alike rows gathered into arrays."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...estimators.kernel.timer import Library
from ...models.base.dtypes import DTYPES
from ...models.base.errors import InputError, check_choice, check_range
from ...models.base.ops import (
    COLLECTIVES,
    ROWWISE,
    AttentionOp,
    Collective,
    Conv,
    Floats,
    Gemm,
    Moe,
    Op,
    Rowwise,
)
from ...models.files.csv_tables import Row
from ...models.hardware.devices import Device, load_device
from ...models.serving.engines import engine_name

_ATTENTION = ("attention_prefill", "attention_decode", "latent_attention_decode")
_ROTARY_DIM = 64  # of a latent entry, which the table defines; the rest is also the value
_LARGEST_SIZE = 2**44
_LABELS = ("gpu", "op", "dtype", "kv_dtype", "library", "library_version", "gpus", "cold")
# Each operator's numbers, with their defaults; None for one that must be given.
_SIZES: dict[str, dict[str, float | None]] = {
    "gemm": {"m": None, "k": None, "n": None, "batch": 1},
    "moe": dict.fromkeys(("m", "k", "n", "experts", "top_k")),
    "conv2d": {
        "batch": 1,
        "image_size": None,
        "k": None,
        "n": None,
        "kernel_size": None,
        "stride": 1,
        "padding": 0,
    },
    **{
        op: {
            "batch": 1,
            "seq_len": None,
            "heads": None,
            "kv_heads": 0,
            "head_dim": None,
            "window": np.inf,
        }
        for op in _ATTENTION
    },
    **{op: dict.fromkeys(("m", "n")) for op in ROWWISE},
    **{op: dict.fromkeys(("bytes", "gpus")) for op in COLLECTIVES},
}


class Benchmark(NamedTuple):
    """Rows that differ only in their shapes."""

    rows: list[Row]
    device: Device
    library: Library
    op: Op
    warm: bool  # it was repeated, and its data may have stayed in cache


def read_benchmarks(rows: Sequence[Row]) -> tuple[list[Benchmark], list[tuple[Row, InputError]]]:
    """The benchmarks, and the rows that could not be read."""
    alike: dict[tuple[str | None, ...], list[tuple[Row, list[float]]]] = defaultdict(list)
    faults = []
    for row in rows:
        try:
            sizes = _sizes(row)
            alike[tuple(map(row.text, _LABELS))].append((row, sizes))
        except InputError as error:
            faults.append((row, error))
    benchmarks = []
    for group in alike.values():
        own, first = [row for row, _ in group], group[0][0]
        library = _library(first)
        try:
            op = _operator(own, library, *np.array([sizes for _, sizes in group]).T)
            benchmarks.append(
                Benchmark(
                    own, load_device(first.text("gpu") or ""), library, op, not first.number("cold")
                )
            )
        except InputError as error:
            faults += [(row, error) for row in own]
    return benchmarks, faults


def read_operator(row: Row) -> tuple[Library, Op]:
    """One row, whatever its GPU."""
    library = _library(row)
    return library, _operator([row], library, *np.array([_sizes(row)], float).T)


def _library(row: Row) -> Library:
    return Library(_library_name(row), row.text("library_version") or "")


def _library_name(row: Row) -> str:
    """Where none is named, the one in which such a kernel usually runs."""
    if named := (row.text("library") or "").lower():
        return engine_name(named) or named.removeprefix("py")
    if (row.text("op") or "").lower() in COLLECTIVES:
        return "nccl"
    return "torch" if (row.text("dtype") or "").lower() == "fp32" else "vllm"


def _sizes(row: Row) -> list[float]:
    kind = (row.text("op") or "").lower()
    if kind not in _SIZES:
        raise InputError(f"op is {kind[:40]!r}. Use one of: {', '.join(_SIZES)}.")
    sizes = {}
    for name, default in _SIZES[kind].items():
        given = row.number(name, whole=True)
        if (value := given or default) is None or not 0 <= (given or 0) <= _LARGEST_SIZE:
            raise InputError(f"{kind} needs {name}, as a count above 0. Fill it in.")
        sizes[name] = value
    if sizes.get("top_k", 0) > sizes.get("experts", 0):
        raise InputError("top_k exceeds experts. Mend either.")
    if sizes.get("kv_heads", 0) > sizes.get("heads", 0):
        raise InputError("kv_heads exceeds heads. Mend either.")
    if sizes.get("kernel_size", 0) > sizes.get("image_size", 0) + 2 * sizes.get("padding", 0):
        raise InputError("kernel_size exceeds the padded image. Mend either.")
    return list(sizes.values())


def _operator(rows: Sequence[Row], library: Library, *sizes: Floats) -> Op:
    kind, dtype = (rows[0].text("op") or "").lower(), (rows[0].text("dtype") or "bf16").lower()
    kv_dtype = (rows[0].text("kv_dtype") or dtype).lower()
    check_choice("dtype", dtype, DTYPES)
    check_choice("kv_dtype", kv_dtype, DTYPES)
    if kind == "gemm":
        return Gemm(kind, dtype, *sizes)
    if kind == "conv2d":
        return Conv(kind, dtype, *sizes)
    if kind in ROWWISE:
        return Rowwise(kind, dtype, *sizes)
    if kind == "moe":
        m, k, n, experts, top_k = sizes
        balanced = np.array([(row.text("routing") or "").lower() == "balanced" for row in rows])
        return Moe(kind, dtype, m, k, n, experts, top_k, balanced=balanced)
    if kind in COLLECTIVES:
        check_range("gpus", gpus := int(sizes[1][0]), 2, 256)
        is_nccl = library.name not in ("vllm", "trtllm", "sglang") or kind != "all_reduce"
        return Collective(kind, kind, sizes[0], gpus, is_nccl)
    batch, length, heads, kv_heads, head_dim, window = sizes
    decode, latent = kind != "attention_prefill", kind.startswith("latent")
    return AttentionOp(
        kind,
        dtype,
        kv_dtype,
        decode,
        batch,
        new=1 if decode else length,
        prefix=length - 1 if decode else 0,
        heads=heads,
        kv_heads=1 if latent else np.where(kv_heads, kv_heads, heads),
        head_dim=head_dim,
        value_dim=np.maximum(head_dim - _ROTARY_DIM * latent, 1),
        window=window,
        latent=latent,
    )
