"""Moves each measured kernel to every other GPU that measured its shape, as `--to-gpu` does.

    python benchmarks/moved_kernels.py ../shared            # five fits, of half a minute each
    python benchmarks/moved_kernels.py ../shared --stored   # with those of the last run

The target is left out of the fit, with the other GPUs of its fold, which may include the source.
As with a trace, the engine is told, but not its version. docs/replay.md quotes the tables.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas

from roofcast.estimators.kernel.learned.features import kernel_family
from roofcast.estimators.kernel.relatives import microarchitecture
from roofcast.estimators.kernel.roofline import datasheet_s
from roofcast.estimators.posterior import END_CHANCE, quantile
from roofcast.estimators.traces.factors import Factors
from roofcast.estimators.traces.scaling import Scaler
from roofcast.estimators.traces.typical import (
    STREAMING,
    Kind,
    by_kind,
    collective_by_kind,
    nearest_tokens,
)
from roofcast.fitting.fits.corrections import fit_corrections
from roofcast.fitting.fits.kernels import fit_kernels, read_timed_benchmarks
from roofcast.fitting.rows.kernels import Benchmark
from roofcast.fitting.solvers.folds import assign_folds
from roofcast.models.base.ops import Collective, Floats, Gemm, Moe, Op, Rowwise
from roofcast.models.hardware.devices import catalogue
from roofcast.models.records.calibration import Calibration, load_calibration
from roofcast.models.records.measurements import read_cases

STORE = Path(__file__).resolve().parents[1] / "build" / "held_out"
_NOT_SHAPE = ("id", "source", "gpu", "library_version", "measured_time_us", "measured_power_w")
_METHODS = ("by shape", "by kind", "by kind and tokens", "target alone", "datasheets")


def measured_pairs(path: Path) -> pandas.DataFrame:
    """Returns the id of each row, with each other GPU's time for its shape, type and library."""
    rows = pandas.read_csv(path, dtype=str, keep_default_na=False)
    rows["shape"] = rows.groupby([name for name in rows if name not in _NOT_SHAPE]).ngroup()
    rows["target_s"] = rows.measured_time_us.astype(float) / 1e6
    targets = rows[["shape", "gpu", "target_s"]].rename(columns={"gpu": "target"})
    pairs = rows[["shape", "gpu", "id"]].merge(targets)
    return pairs[pairs.gpu != pairs.target]


def _rows_of(op: Op, rows: np.ndarray) -> Op:
    return replace(op, **{k: v[rows] for k, v in vars(op).items() if isinstance(v, np.ndarray)})


def _by_kind(scaler: Scaler, op: Op, measured_s: Floats, with_tokens: bool) -> Factors:
    if isinstance(op, Collective):
        return collective_by_kind(scaler, op, 1.0, measured_s)
    name = STREAMING if isinstance(op, Rowwise) else op.name
    kind = Kind((name,), op.dtype, getattr(op, "kv_dtype", op.dtype), keeps_dtype=True)
    if not (with_tokens and isinstance(op, Gemm | Moe)):
        return by_kind(scaler, kind, measured_s)
    factors = Factors.ones(len(measured_s))
    tokens = np.array([nearest_tokens(m) for m in op.m])
    for each in np.unique(tokens):
        rows = np.flatnonzero(tokens == each)
        factors.put(rows, by_kind(scaler, kind._replace(tokens=(each, each)), measured_s[rows]))
    return factors


def moved(
    timed: list[Benchmark], pairs: pandas.DataFrame, calibration: Calibration
) -> Iterator[pandas.DataFrame]:
    """Yields the pairs with each method's time over the measured one, and its deviations."""
    places = pandas.DataFrame(
        [(r.text("id"), b, i) for b, each in enumerate(timed) for i, r in enumerate(each.rows)],
        columns=["id", "benchmark", "row"],
    )
    gpus = catalogue()
    scalers = cache(lambda a, b, engine: Scaler(gpus[a], gpus[b], calibration, engine=engine))
    for (gpu, target, index), own in pairs.merge(places).groupby(["gpu", "target", "benchmark"]):
        source, rows = timed[index], own.row.to_numpy()
        op, measured_s = _rows_of(source.op, rows), source.measured_s[rows]
        scaler = scalers(gpu, target, "trtllm" if source.library.name == "trtllm" else "vllm")
        source_s, plain = scaler.by_shape(op)
        # A trace's collectives include waiting, so their misses say nothing.
        is_plain = isinstance(op, Collective)
        by_shape = plain if is_plain else scaler.by_shape(op, measured_s=measured_s).factors
        ideal = datasheet_s(op, scaler.target) / datasheet_s(op, scaler.source)
        methods = (
            by_shape,
            _by_kind(scaler, op, measured_s, False),
            _by_kind(scaler, op, measured_s, True),
            (plain.factor * source_s / measured_s, np.nan, np.nan),
            (ideal, np.nan, np.nan),
        )
        is_kin = microarchitecture(scaler.source) == microarchitecture(scaler.target)
        own = own.assign(kind=kernel_family(op), same_sm=is_kin)
        for method, (factor, below, above) in zip(_METHODS, methods, strict=True):
            ratio = measured_s * factor / own.target_s
            yield own.assign(method=method, ratio=ratio, below=below, above=above)


def scores(answers: pandas.DataFrame, by: str) -> pandas.DataFrame:
    """Returns each method's median error, and its interval's coverage and median width, in %."""
    low, high = (
        np.exp(sign * quantile(END_CHANCE) * answers[side])
        for sign, side in ((-1, "below"), (1, "above"))
    )
    is_inside = (low * answers.ratio <= 1) & (high * answers.ratio >= 1)
    groups = answers.assign(
        error=(answers.ratio - 1).abs(), inside=is_inside.where(low.notna()), width=high - low
    ).groupby([by, "method"])
    table = 100 * groups.agg({"error": "median", "inside": "mean", "width": "median"}).astype(float)
    table = table.unstack().swaplevel(axis=1)[list(_METHODS)].dropna(axis=1).round(1)
    table["pairs", ""] = groups.size().unstack()[_METHODS[0]]
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path)
    parser.add_argument("--stored", action="store_true", help="fit only the folds not stored")
    arguments = parser.parse_args()
    path = next(arguments.shared.glob("measured/kernels.csv*"))
    timed = read_timed_benchmarks(read_cases(path, "kernels"))
    pairs = measured_pairs(path)
    STORE.mkdir(parents=True, exist_ok=True)
    parts = []
    for index, fold in enumerate(assign_folds(b.device.id for b in timed for _ in b.rows)):
        fitted = STORE / f"moved-kernels.fold{index}.calibration.json"
        if not (arguments.stored and fitted.exists()):
            seen = [each for each in timed if each.device.id not in fold]
            fit_corrections(fit_kernels(seen), seen).save(fitted)
        own = pairs[pairs.target.isin(fold)].assign(source_fitted=lambda p, f=fold: ~p.gpu.isin(f))
        parts += moved(timed, own, load_calibration(fitted))
    answers = pandas.concat(parts, ignore_index=True).assign(all="all")
    for by in ("all", "source_fitted", "same_sm", "kind", "target"):
        print(scores(answers, by).to_string(), end="\n\n")


if __name__ == "__main__":
    main()
