"""Answers to every row of a serving table, with intervals."""

import math
from functools import cache

from ..estimators.confidence import Confidence
from ..models.calibration import Calibration
from ..models.errors import InputError
from ..models.files import StrPath
from ..models.measurements import read_cases
from ..models.model_catalogue import load_model
from ..models.progress import Progress, silent, tracked
from .cases import Case, read_case
from .replay import COLUMNS, TAILS, Replay

Answer = dict[str, str | float | None]

_FIGURES = COLUMNS | TAILS
SERVING_COLUMNS = ("id", *(c + end for c in _FIGURES for end in ("", "_low", "_high")), "error")


def predict_serving(
    cases: StrPath, calibration: Calibration, progress: Progress = silent
) -> list[Answer]:
    answers, models = [], cache(load_model)
    for number, row in enumerate(tracked(read_cases(cases, "serving"), "Predicting", progress), 1):
        answer: Answer = dict.fromkeys(SERVING_COLUMNS) | {"id": row.text("id") or str(number)}
        try:
            answer |= _answer(read_case(row, models), calibration)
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
