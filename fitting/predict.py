"""Answers to every row of a table of cases, with intervals."""

import math
from collections.abc import Callable, Iterable, Mapping

from ..estimators.confidence import Confidence
from ..models.calibration import Calibration
from ..models.errors import InputError
from ..models.files import StrPath
from ..models.measurements import read_cases
from ..models.model_catalogue import load_model
from ..models.progress import Progress, silent, tracked
from ..models.tables import Row
from . import memory
from .cases import Case, read_case
from .replay import COLUMNS, TAILS, Replay

Answer = dict[str, str | float | None]

_FIGURES = COLUMNS | TAILS


def _with_ends(columns: Iterable[str]) -> list[str]:
    return [column + end for column in columns for end in ("", "_low", "_high")]


# For each kind of table, its answers' columns and how to get them.
KINDS: dict[
    str, tuple[list[str], Callable[[Row, Calibration], Mapping[str, str | float | None]]]
] = {
    "serving": (_with_ends(_FIGURES), lambda row, c: _answer(read_case(row, load_model), c)),
    "memory": (
        [*_with_ends(memory.COLUMNS.values()), "oom"],
        lambda row, c: memory.answer_memory(memory.read_memory_case(row, load_model), c),
    ),
}


def predict_table(
    kind: str, cases: StrPath, calibration: Calibration, progress: Progress = silent
) -> list[Answer]:
    if kind not in KINDS:
        raise InputError(f"predict {kind!r} is not known. Use one of: {', '.join(KINDS)}.")
    answers, (columns, answer_row) = [], KINDS[kind]
    for number, row in enumerate(tracked(read_cases(cases, kind), "Predicting", progress), 1):
        answer: Answer = {"id": row.text("id") or str(number), **dict.fromkeys([*columns, "error"])}
        try:
            answer |= answer_row(row, calibration)
        except InputError as error:
            answer["error"] = f"line {row.line}: {error}"
        answers.append(answer)
    return answers


def _answer(case: Case, calibration: Calibration) -> Answer:
    sure = Confidence(case.server, calibration, case.guessed)
    middle = Replay(case, calibration).figures()
    # Under arrivals that do not wait, slower steps can multiply a latency, so run both ends.
    slowdowns = sure.spread("step") if case.load == "rate" else ()
    ends = [Replay(case, calibration, slowdown).figures() for slowdown in slowdowns]
    answer: Answer = {}
    for column, (figure, unit) in _FIGURES.items():
        if math.isnan(value := middle[figure]):
            continue
        reach = [value * factor for factor in sure.spread(figure.removesuffix("_p99"))]
        reach += [figures[figure] for figures in ends]
        for end, found in (("", value), ("_low", min(reach)), ("_high", max(reach))):
            answer[column + end] = float(f"{found / unit:.6g}")
    return answer
