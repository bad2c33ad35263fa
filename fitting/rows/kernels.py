"""Reads the rows of a kernels table as operators, with alike rows gathered into arrays."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...estimators.kernel.constants import Library
from ...models.base.dtypes import DTYPES, value_bytes
from ...models.base.errors import InputError, check_choice, check_range, flag
from ...models.base.ops import (
    COLLECTIVES,
    EXCHANGE_KERNELS,
    EXCHANGES,
    Collective,
    ExpertExchange,
    Floats,
    Gemm,
    Moe,
    Op,
    Tile,
)
from ...models.base.units import tile
from ...models.checkpoints.catalogue import load_model
from ...models.files.csv_tables import Row
from ...models.hardware.devices import Device, load_device
from ...models.records.kernel_rows import DEFAULT_SIZES, SHAPE_COLUMNS, row_operator
from ...models.serving.engines import engine_name
from . import layers
from .typed import ModelLoader

_DEEPEP_NODES_PER_TOKEN = 4  # The benchmark of its normal kernels routes as DeepSeek-V3 does.
_LARGEST_SIZE = 2**44
# Rows that agree in these columns differ only in their shapes.
_LABELS = (
    *("gpu", "op", "dtype", "kv_dtype", "library", "library_version"),
    *("gpus", "nodes", "cold", "kernel", "model", "gemm_tile"),
)
# The columns of each operator's shape, in the order that `_operator` takes them.
_SHAPES = {
    **SHAPE_COLUMNS,
    **dict.fromkeys(COLLECTIVES, ("bytes", "gpus")),
    **dict.fromkeys(EXCHANGES, ("m", "k", "experts", "top_k", "sms", "gpus")),
    **layers.SHAPES,
}
_DEFAULT_SIZES = DEFAULT_SIZES | {"sms": 0, "past_tokens": 0}


class Benchmark(NamedTuple):
    """Rows that differ only in their shapes, as one operator whose sizes are arrays."""

    rows: list[Row]
    device: Device
    library: Library
    op: Op
    warm: bool  # the kernel was repeated, so its data may have stayed in L2
    measured_s: Floats = np.empty(0)  # each row's time, where it was read


def read_benchmarks(
    rows: Sequence[Row], models: ModelLoader = load_model
) -> tuple[list[Benchmark], list[tuple[Row, InputError]]]:
    """Returns the benchmarks, and each row that could not be read with its fault."""
    models = cache(models)
    alike = defaultdict(list)
    faults = []
    for row in rows:
        try:
            shape = _shape(row)
            alike[*map(row.text, _LABELS), layers.form(_word(row, "op"), shape)].append(
                (row, shape)
            )
        except InputError as error:
            faults.append((row, error))
    benchmarks = []
    for group in alike.values():
        members = [row for row, _ in group]
        first = members[0]
        try:
            library, op = _operator(members, models, *np.array([shape for _, shape in group]).T)
            device = load_device(first.text("gpu") or "")
            if isinstance(op, Collective) and (nodes := first.count("nodes")):
                op = _over_nodes(op, nodes, device)
            benchmarks.append(Benchmark(members, device, library, op, not first.number("cold")))
        except InputError as error:
            faults += [(row, error) for row in members]
    return benchmarks, faults


def _over_nodes(op: Collective, nodes: int, device: Device) -> Collective:
    """Places a collective on so many nodes. A count of GPUs alone implies that they are full."""
    if nodes == -(-op.gpus // device.gpus_per_node) or device.domain_gpus > device.gpus_per_node:
        return op
    if nodes != op.gpus:
        raise InputError(
            f"{op.gpus} GPUs in {nodes} nodes are not modelled, since a node of {device.id} has "
            f"{device.gpus_per_node}. Use all of each node's GPUs or one, or give a --gpu file "
            "with your gpus_per_node."
        )
    return replace(op, across_nodes=True)


def read_operator(row: Row) -> tuple[Library, Op]:
    """Reads one row's library and operator, whatever its GPU."""
    return _operator([row], load_model, *np.array([_shape(row)], float).T)


def _word(row: Row, column: str) -> str:
    return (row.text(column) or "").lower()


def _library_name(row: Row) -> str:
    """Returns the row's library, or else the one in which such a kernel usually runs."""
    if named := _word(row, "library"):
        return engine_name(named) or named.removeprefix("py")
    if _word(row, "op") in COLLECTIVES:
        return "nccl"
    return "torch" if _word(row, "dtype") == "fp32" else "vllm"


def _shape(row: Row) -> list[float]:
    kind = _word(row, "op")
    if kind not in _SHAPES:
        raise InputError(f"op is {kind[:40]!r}. Use one of: {', '.join(_SHAPES)}.")
    sizes = {}
    for name in _SHAPES[kind]:
        given = row.number(name, whole=True)
        value = given or _DEFAULT_SIZES.get(name)
        if value is None or not 0 <= (given or 0) <= _LARGEST_SIZE:
            raise InputError(f"{kind} needs {name}, as a count above 0. Fill it in.")
        sizes[name] = value
    for few, many in (("top_k", "experts"), ("kv_heads", "heads")):
        if sizes.get(few, 0) > sizes.get(many, np.inf):
            raise InputError(f"{few} exceeds {many}. Mend either.")
    if kind == "conv2d" and sizes["kernel_size"] > sizes["image_size"] + 2 * sizes["padding"]:
        raise InputError("kernel_size exceeds the padded image. Mend either.")
    return list(sizes.values())


def _balanced(rows: Sequence[Row]) -> NDArray[np.bool_]:
    return np.array([_word(row, "routing") == "balanced" for row in rows])


def _exchange(rows: Sequence[Row], kind: str, dtype: str, *sizes: Floats) -> ExpertExchange:
    tokens, hidden, experts, top_k, sms, gpus = sizes
    check_range("gpus", int(gpus[0]), 2, 256)
    if (kernel := _word(rows[0], "kernel")) not in EXCHANGE_KERNELS:
        raise InputError(f"kernel is {kernel[:40]!r}. Use one of: {', '.join(EXCHANGE_KERNELS)}.")
    return ExpertExchange(
        kind,
        kind,
        tokens * hidden * value_bytes(dtype),
        int(gpus[0]),
        dtype=dtype,
        kernel=kernel,
        experts=experts,
        top_k=top_k,
        sms=sms,
        balanced=_balanced(rows),
        most_nodes=_DEEPEP_NODES_PER_TOKEN,
    )


def _tile(given: str) -> Tile:
    try:
        return tile("gemm_tile", given)
    except InputError as error:  # It is a column here, and no option.
        raise InputError(str(error).replace(flag("gemm_tile"), "gemm_tile")) from None


def _operator(rows: Sequence[Row], models: ModelLoader, *sizes: Floats) -> tuple[Library, Op]:
    """Builds the operator of alike rows from an array for each column of their shape."""
    first = rows[0]
    library = Library(_library_name(first), first.text("library_version") or "")
    kind = _word(first, "op")
    dtype = _word(first, "dtype") or "bf16"
    kv_dtype = _word(first, "kv_dtype") or dtype
    check_choice("dtype", dtype, DTYPES)
    check_choice("kv_dtype", kv_dtype, DTYPES)
    if (given_tile := first.text("gemm_tile")) and kind != "gemm":
        raise InputError(f"gemm_tile applies to gemm, and not to {kind}. Leave it empty.")
    if kind in COLLECTIVES:
        gpus = int(sizes[1][0])
        check_range("gpus", gpus, 2, 256)
        # The engines bring an all-reduce of their own, and leave other collectives to NCCL.
        is_nccl = library.name not in ("vllm", "trtllm", "sglang") or kind != "all_reduce"
        return library, Collective(kind, kind, sizes[0], gpus, is_nccl)
    if kind in EXCHANGES:
        return library, _exchange(rows, kind, dtype, *sizes)
    if kind == layers.WHOLE_LAYER:
        return library, layers.whole_layer(first, models, dtype, kv_dtype, *sizes)
    if kind in layers.SHAPES:
        return library, layers.operator(kind, _word(first, "kernel"), dtype, kv_dtype, *sizes)
    op = row_operator(kind, dtype, kv_dtype, *sizes)
    if given_tile and isinstance(op, Gemm):
        return library, replace(op, tile=_tile(given_tile))
    return library, replace(op, balanced=_balanced(rows)) if isinstance(op, Moe) else op
