"""Predicting measured runs, and fitting to them."""

from collections.abc import Sequence

from roofcast.fitting.predict import Answer, predict_table
from roofcast.fitting.refit import Refit, refit_folder
from roofcast.models.calibration import load_calibration
from roofcast.models.files import StrPath, check_writable
from roofcast.models.results import record
from roofcast.reports.progress import progress_bar


def predict(kind: str, cases: StrPath, *, calibration: StrPath | None = None) -> list[Answer]:
    """A row of figures and 90% intervals for each row of the CSV table `cases`.

    A row that cannot be answered has its cause in `error`.
    """
    with progress_bar() as progress:
        return predict_table(kind, cases, load_calibration(calibration), progress)


def refit(folder: StrPath, *, out: StrPath, without: str | Sequence[str] = ()) -> Refit:
    """Fit every constant afresh on a folder of measurement tables, and write them to `out`.

    Each of `without`, like "serving.gpu=l4,a10g", leaves the matching rows out.
    """
    check_writable(out)
    rules = [without] if isinstance(without, str) else list(without)
    with progress_bar() as progress:
        calibration, rows, skipped = refit_folder(folder, rules, progress)
    calibration.save(out)
    return Refit(str(out), rows, rules, skipped, record(load_calibration(out)))
