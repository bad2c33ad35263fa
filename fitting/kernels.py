"""Kernel constants for each device, from a kernels table."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from ..estimators.roofline import cached_share, price
from ..estimators.work import Work, work
from ..models.calibration import Constants, Kernel
from ..models.devices import Device, load_device
from ..models.dtypes import DTYPES
from ..models.errors import InputError, blame, check_choice
from ..models.ops import Attend, Collective, Floats, Gemm, Moe, Op
from ..models.tables import Row

_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
_ATTENTION = ("attention_prefill", "attention_decode", "latent_attention_decode")
_ROTARY_DIM = 64  # of a latent entry, which the table defines; the rest is also the value
_FEWEST_ROWS = 10
_PRIOR_WEIGHT = 0.05  # holds a constant that the rows say nothing about
_LOWEST = Kernel(5e-7, 0.005, 0.02, 0.02, 1e-9, 0.5, 1.0)
_HIGHEST = Kernel(2e-4, 1.0, 1.0, 4.0, 1e-4, 8.0, 8.0)


class Benchmark(NamedTuple):
    """Timings of one kind of kernel in one library on one device."""

    work: Work
    cached: Floats
    measured_s: Floats

    def errors(self, kernel: Kernel) -> Floats:
        """The log of predicted over measured time."""
        on_link = self.work.kernel.split("/")[0].endswith(_COLLECTIVES)
        return np.log(price(self.work, kernel, on_link, self.cached).total_s / self.measured_s)


def fit_kernels(rows: Sequence[Row]) -> dict[str, dict[str, Constants]]:
    """Each library is fitted alone and the fastest is kept; engines are then fitted against it.

    One library's version may have a very slow kernel, which says nothing about the device.
    """
    fitted: dict[str, dict[str, Constants]] = defaultdict(dict)
    for (name, device), libraries in read_benchmarks(rows).items():
        kernels = [_fit(b) for b in libraries if len(b.measured_s) >= _FEWEST_ROWS]
        if kernels:
            times = [np.concatenate([b.errors(k) for b in libraries]).mean() for k in kernels]
            fitted[name][device.id] = kernels[int(np.argmin(times))]._asdict()
    return dict(fitted)


def _fit(benchmark: Benchmark) -> Kernel:
    start = np.log(Kernel())

    def residuals(logs: Floats) -> Floats:
        errors = benchmark.errors(Kernel(*np.exp(logs)))
        return np.concatenate([errors, _PRIOR_WEIGHT * (logs - start)])

    bounds = (np.log(_LOWEST), np.log(_HIGHEST))
    best = least_squares(residuals, start, bounds=bounds, loss="soft_l1", f_scale=0.1)
    return Kernel(*np.exp(best.x).tolist())


def read_benchmarks(rows: Sequence[Row]) -> dict[tuple[str, Device], list[Benchmark]]:
    """Rows of an operator that no model here uses, such as a convolution, are passed over."""
    alike: dict[tuple[str | None, ...], list[Row]] = defaultdict(list)
    for row in rows:
        if row.text("op") in ("gemm", "moe", *_ATTENTION, *_COLLECTIVES):
            labels = ("gpu", "op", "dtype", "kv_dtype", "library", "gpus")
            alike[tuple(map(row.text, labels))].append(row)
    columns: dict[tuple[str, Device, str], list[Floats]] = defaultdict(list)
    for group in alike.values():
        first = group[0]
        with blame(first.table.path):
            device, op = load_device(first.text("gpu") or ""), _operator(group)
            name, *parts, _ = work(op, device)
            measured_s = _column(group, "measured_time_us") / 1e6
        stacked = np.broadcast_arrays(*parts, cached_share(op, device), measured_s)
        columns[name, device, f"{first.text('library')} {first.text('dtype')}"].append(
            np.array(stacked)
        )
    benchmarks: dict[tuple[str, Device], list[Benchmark]] = defaultdict(list)
    for (name, device, _), pieces in columns.items():
        tensor_s, memory_s, side_s, waves, cached, measured_s = np.concatenate(pieces, axis=1)
        demand = Work(name, tensor_s, memory_s, side_s, waves)
        benchmarks[name, device].append(Benchmark(demand, cached, measured_s))
    return benchmarks


def _column(rows: Sequence[Row], name: str, default: float | None = None) -> Floats:
    values = np.empty(len(rows))
    for index, row in enumerate(rows):
        try:
            value = row.number(name) or default
            if value is None or value < 0:
                raise InputError(f"{name} is missing, or not above 0. Fill it in.")
        except InputError as error:
            raise InputError(f"line {row.line}: {error}") from None
        values[index] = value
    return values


def _operator(rows: Sequence[Row]) -> Op:
    first = rows[0]
    kind, dtype = first.text("op") or "", first.text("dtype") or "bf16"
    kv_dtype = first.text("kv_dtype") or dtype
    with blame(f"line {first.line}"):
        check_choice("dtype", dtype, DTYPES)
        check_choice("kv_dtype", kv_dtype, DTYPES)
    if kind in _COLLECTIVES:
        nccl = first.text("library") == "nccl" or kind != "all_reduce"
        return Collective(kind, kind, _column(rows, "bytes"), int(_column(rows, "gpus")[0]), nccl)
    batch = _column(rows, "batch", 1)
    if kind in _ATTENTION:
        length, heads, head_dim = (_column(rows, n) for n in ("seq_len", "heads", "head_dim"))
        decode, latent = kind != "attention_prefill", kind.startswith("latent")
        return Attend(
            kind,
            dtype,
            kv_dtype,
            decode,
            batch,
            new=1 if decode else length,
            prefix=length - 1 if decode else 0,
            heads=heads,
            kv_heads=1 if latent else _column(rows, "kv_heads"),
            head_dim=head_dim,
            value_dim=head_dim - _ROTARY_DIM * latent,
            window=_column(rows, "window", np.inf),
            latent=latent,
        )
    m, k, n = (_column(rows, name) for name in "mkn")
    if kind == "gemm":
        return Gemm(kind, dtype, m, k, n, batch)
    balanced = np.array([row.text("routing") == "balanced" for row in rows])
    experts, top_k = _column(rows, "experts"), _column(rows, "top_k")
    return Moe(kind, dtype, m, k, n, experts, top_k, balanced=balanced)
