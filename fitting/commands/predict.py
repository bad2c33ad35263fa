"""Answers to every row of a table of cases, with intervals."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache

import numpy as np

from ...estimators.kernel.timer import KernelTimer
from ...estimators.serving.confidence import ServingConfidence
from ...models.base.errors import InputError
from ...models.base.progress import Progress, no_progress, with_progress
from ...models.checkpoints.catalogue import load_model
from ...models.files import StrPath
from ...models.files.csv_tables import Row
from ...models.records.calibration import Calibration
from ...models.records.measurements import misspelt_columns, read_cases
from ..fits import memory, training
from ..rows.kernels import read_benchmarks
from ..rows.replay import COLUMNS, TAILS, Replay
from ..rows.serving import ServingCase, read_case

Answer = dict[str, str | float | None]
Figures = Mapping[str, str | float | None]
Answerer = Callable[
    [Sequence[Row], Calibration, Progress], Iterable[tuple[Row, Figures | InputError]]
]

_FIGURES = COLUMNS | TAILS


def _with_ends(columns: Iterable[str]) -> list[str]:
    return [column + end for column in columns for end in ("", "_low", "_high")]


def _row_by_row(answer: Callable[[Row, Calibration], Figures]) -> Answerer:
    def answer_rows(
        rows: Sequence[Row], calibration: Calibration, progress: Progress
    ) -> Iterator[tuple[Row, Figures | InputError]]:
        for row in with_progress(rows, "Predicting", progress):
            try:
                yield row, answer(row, calibration)
            except InputError as error:
                yield row, error

    return answer_rows


def _answer_kernels(
    rows: Sequence[Row], calibration: Calibration, progress: Progress
) -> Iterator[tuple[Row, Figures | InputError]]:
    (benchmarks, faults), timer = read_benchmarks(rows), KernelTimer(calibration)
    yield from faults
    for own, device, library, op, warm in with_progress(benchmarks, "Predicting", progress):
        times_s, low_s, high_s, _ = timer.timing(op, device, library, warm)
        times_us = 1e6 * np.array([times_s, low_s, high_s])
        watts = np.outer([1, *timer.power_spread], timer.power_w(op, device, times_s))
        figures = np.vstack([times_us, np.minimum(watts, device.tdp_w)]).T.tolist()
        for row, values in zip(own, figures, strict=True):
            yield row, {c: float(f"{v:.6g}") for c, v in zip(_KERNEL_COLUMNS, values, strict=True)}


def _answer_training(
    rows: Sequence[Row], calibration: Calibration, progress: Progress
) -> Iterable[tuple[Row, Figures | InputError]]:
    read = training.case_reader(cache(load_model), calibration)
    answer = _row_by_row(lambda row, own: training.answer_training(read(row), own))
    return answer(rows, calibration, progress)


_KERNEL_COLUMNS = _with_ends(["time_us", "power_w"])
# For each kind of table, its answers' columns and how to get them.
KINDS: dict[str, tuple[list[str], Answerer]] = {
    "kernels": (_KERNEL_COLUMNS, _answer_kernels),
    "serving": (
        _with_ends(_FIGURES),
        _row_by_row(lambda row, c: _answer(read_case(row, load_model), c)),
    ),
    "training": (_with_ends(training.COLUMNS), _answer_training),
    "memory": (
        [*_with_ends(memory.COLUMNS.values()), "oom"],
        _row_by_row(
            lambda row, c: memory.answer_memory(memory.read_memory_case(row, load_model), c)
        ),
    ),
}


def predict_table(
    kind: str, cases: StrPath, calibration: Calibration, progress: Progress = no_progress
) -> list[Answer]:
    if not isinstance(kind, str) or kind not in KINDS:
        raise InputError(f"predict {kind!r:.60} is not known. Use one of: {', '.join(KINDS)}.")
    (columns, answer_rows), rows = KINDS[kind], read_cases(cases, kind)
    answers: dict[int, Answer] = {
        row.line: {"id": row.text("id") or str(number), **dict.fromkeys([*columns, "error"])}
        for number, row in enumerate(rows, 1)
    }
    for row, found in answer_rows(rows, calibration, progress):
        answers[row.line] |= (
            {"error": f"line {row.line}: {found}"} if isinstance(found, InputError) else found
        )
    for note in misspelt_columns(rows):
        warnings.warn(note, stacklevel=3)
    return list(answers.values())


def _answer(case: ServingCase, calibration: Calibration) -> Answer:
    sure = ServingConfidence(case.server, calibration, case.length_assumed)
    replay = Replay(case, calibration)
    middle, limits = replay.figures(), replay.limits()
    # Under arrivals that do not wait, slower steps can multiply a latency, so run both ends.
    slowdowns = sure.spread("step") if case.load == "rate" else ()
    ends = [Replay(case, calibration, slowdown).figures() for slowdown in slowdowns]
    answer: Answer = {}
    for column, (figure, unit) in _FIGURES.items():
        if math.isnan(value := middle[figure]):
            continue
        reach = [value * factor for factor in sure.spread(figure.removesuffix("_p99"))]
        reach += [figures[figure] for figures in ends]
        least, most = limits.get(figure, (0, math.inf))
        low, high = max(min(reach), min(least, value)), min(max(reach), max(most, value))
        for end, found in (("", value), ("_low", low), ("_high", high)):
            answer[column + end] = float(f"{found / unit:.6g}")
    return answer
