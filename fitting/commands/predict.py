"""Answers every row of a table of cases, with a 90% interval around each figure."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from ...estimators.kernel.tiles.gemm import Tiling, tilings
from ...estimators.kernel.timer import KernelTimer
from ...estimators.memory.job_groups import job_groups
from ...estimators.memory.overhead import DOES_NOT_FIT, TIGHT, MemoryOverhead
from ...estimators.posterior import END_CHANCE
from ...estimators.serving.confidence import ServingConfidence
from ...estimators.training.confidence import training_certainty
from ...models.base.errors import InputError
from ...models.base.ops import Gemm
from ...models.base.progress import Progress, no_progress, with_progress
from ...models.base.units import GIB
from ...models.checkpoints.catalogue import load_model
from ...models.files import StrPath
from ...models.files.csv_tables import Row
from ...models.records.calibration import Calibration
from ...models.records.measurements import misspelt_columns, read_cases
from ..rows.kernels import read_benchmarks
from ..rows.replay import COLUMNS, TAIL_COLUMNS, Replay
from ..rows.serving import read_case
from ..rows.training import PEAK_COLUMNS, STEP_COLUMNS, TrainingCase, case_reader, read_memory_case

Answer = dict[str, str | float | None]  # a row of the output: `id`, the figures and `error`
Figures = dict[str, Any]  # All are numbers, but for the tile of a GEMM.
Outcomes = Iterator[tuple[Row, Figures | InputError]]

_SERVING_COLUMNS = COLUMNS | TAIL_COLUMNS


def _with_ends(*columns: str) -> list[str]:
    return [column + end for column in columns for end in ("", "_low", "_high")]


def _cells(column: str, values: Iterable[float]) -> Figures:
    """Names and rounds a figure's estimate, its low end and its high end."""
    pairs = zip(_with_ends(column), values, strict=True)
    return {name: float(f"{value:.6g}") for name, value in pairs}


def _kernel_outcomes(rows: Sequence[Row], calibration: Calibration, progress: Progress) -> Outcomes:
    benchmarks, faults = read_benchmarks(rows)
    yield from faults
    timer = KernelTimer(calibration)
    for alike, device, library, op, warm, _ in with_progress(benchmarks, "Predicting", progress):
        times_s, low_s, high_s, _ = timer.timing(op, device, library, warm)
        times_us = 1e6 * np.transpose([times_s, low_s, high_s])
        watts = np.outer(timer.power_w(op, device, times_s), [1, *timer.power_spread])
        watts = watts.clip(max=device.tdp_w)
        cut = tilings(op, device) if isinstance(op, Gemm) else []
        for place, row in enumerate(alike):
            figures = _cells("time_us", times_us[place]) | _cells("power_w", watts[place])
            if cut:
                figures |= cut[place]._asdict() | {"waves": round(cut[place].waves, 4)}
            yield row, figures


def _answer_serving(row: Row, calibration: Calibration) -> Figures:
    case = read_case(row, load_model).as_calibrated(calibration)
    confidence = ServingConfidence(case.config, calibration, case.length_assumed)
    replay = Replay(case, calibration)
    estimates = replay.figures()
    limits = replay.limits()
    of = {
        name: confidence.sensitivity(name, replay.nearest_breakdown(name))
        for name in ("ttft", "tpot", "e2e", "throughput", "power")
    }
    spreads = {name: confidence.spread(sensitivity) for name, sensitivity in of.items()}
    spreads["energy"] = confidence.energy_spread(of["power"], of["throughput"])
    # Under arrivals that do not wait, slower steps can multiply a latency, so run both ends.
    chances = (1 - END_CHANCE, END_CHANCE) if case.load == "rate" else ()
    deviations = [confidence.design_point([of["tpot"]], chance) for chance in chances]
    ends = [Replay(case, calibration, deviation).figures() for deviation in deviations]
    answer: Figures = {}
    for column, (figure, unit) in _SERVING_COLUMNS.items():
        if math.isnan(value := estimates[figure]):
            continue
        reach = [*spreads[figure.removesuffix("_p99")].around(value)]
        reach += [figures[figure] for figures in ends]
        least, most = limits.get(figure, (0, math.inf))
        low = max(min(reach), min(least, value))
        high = min(max(reach), max(most, value))
        answer |= _cells(column, np.array([value, low, high]) / unit)
    return answer


def answer_training(case: TrainingCase, calibration: Calibration) -> Figures:
    """Returns a job's step time and its throughput, each with its interval."""
    step_s, plan, counts = case.critical_path(calibration)
    low, high = training_certainty(plan, counts, calibration).step_time_interval
    times_s = step_s * np.array([1, low, high])
    rates = case.tokens_per_gpu / times_s[[0, 2, 1]]  # the longest time gives the lowest rate
    return _cells("step_s", times_s) | _cells("tokens_per_s_per_gpu", rates)


def _answer_memory(row: Row, calibration: Calibration) -> Figures:
    case = read_memory_case(row, load_model)
    overhead = MemoryOverhead(calibration, job_groups(case.model, case.job))
    logged, *others = map(overhead.usage, case.stages)
    need = max((usage.need for usage in (logged, *others)), key=lambda need: need.middle)
    capacity_bytes = case.device.memory_bytes
    said = need.verdict(capacity_bytes)
    # A run that fits stays under the GPU's size, since its allocator then keeps less.
    ceiling_bytes = math.inf if said == DOES_NOT_FIT else capacity_bytes
    answer = {"oom": {DOES_NOT_FIT: 1, TIGHT: 0.5}.get(said, 0)}
    answer["oom_chance"] = round(need.oom_chance(capacity_bytes), 4)
    for level, column in PEAK_COLUMNS.items():
        sizes = [logged.middle[level], logged.low[level], logged.high[level]]
        answer |= _cells(column, np.minimum(sizes, ceiling_bytes) / GIB)
    return answer


# The columns of the answers to each kind of table.
_ANSWER_COLUMNS = {
    "kernels": [*_with_ends("time_us", "power_w"), *Tiling._fields],
    "serving": _with_ends(*_SERVING_COLUMNS),
    "training": _with_ends(*STEP_COLUMNS),
    "memory": [*_with_ends(*PEAK_COLUMNS.values()), "oom", "oom_chance"],
}


def predict_rows(
    kind: str, rows: Sequence[Row], calibration: Calibration, progress: Progress = no_progress
) -> Outcomes:
    """Yields each row with its figures, or with the reason why it has none, in any order."""
    if kind == "kernels":
        yield from _kernel_outcomes(rows, calibration, progress)
        return
    read_training = case_reader(cache(load_model), calibration)
    for row in with_progress(rows, "Predicting", progress):
        try:
            if kind == "serving":
                yield row, _answer_serving(row, calibration)
            elif kind == "memory":
                yield row, _answer_memory(row, calibration)
            else:
                yield row, answer_training(read_training(row), calibration)
        except InputError as error:
            yield row, error


def predict_table(
    kind: str, cases: StrPath, calibration: Calibration, progress: Progress = no_progress
) -> list[Answer]:
    """Returns an answer for each row of the file `cases`, in its order."""
    if not isinstance(kind, str) or kind not in _ANSWER_COLUMNS:
        raise InputError(
            f"predict {kind!r:.60} is not known. Use one of: {', '.join(_ANSWER_COLUMNS)}."
        )
    rows = read_cases(cases, kind)
    empty = dict.fromkeys([*_ANSWER_COLUMNS[kind], "error"])
    answers: dict[int, Answer] = {
        row.line: {"id": row.text("id") or str(number), **empty}
        for number, row in enumerate(rows, 1)
    }
    for row, found in predict_rows(kind, rows, calibration, progress):
        answers[row.line] |= (
            {"error": f"line {row.line}: {found}"} if isinstance(found, InputError) else found
        )
    answered = (row for row in rows if kind != "kernels" and not answers[row.line]["error"])
    models = map(load_model, dict.fromkeys(str(row.text("model")) for row in answered))
    for note in (*misspelt_columns(rows), *(each for model in models for each in model.caveats)):
        warnings.warn(note, stacklevel=5)  # the line that called `roofcast.predict`
    return list(answers.values())
