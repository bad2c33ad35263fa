"""Reads logs of `nvidia-smi` and `dcgmi dmon`: what each GPU's sensors showed over time."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...models.base.errors import InputError, error_context
from ...models.base.ops import Floats
from ...models.files import StrPath, read_text
from ...models.files.csv_tables import separator_of
from ...models.files.timestamps import read_timestamps
from ..tool_names import TOOL_NAMES

TIME = "time_s"
POWER = "power_w"
ENERGY = "energy_mj"  # a counter, in millijoules
_READING_NAMES: dict[str, str] = TOOL_NAMES["sensors"]
_GPU_COLUMNS = ("index", "gpu", "entity", "uuid", "pci.bus_id")  # these tell GPUs apart
_NUMBER_AND_UNIT = re.compile(r"(\d{1,30}(?:[.,]\d+)?)(?: ?[A-Za-z%]{1,3})?")

_Samples = dict[int, dict[str, str]]
"""By line number, the cells of each line that holds one GPU's readings."""
Series = dict[str, Floats]
"""One GPU's readings over time, by name. A sample that lacks a reading has NaN."""


@dataclass(frozen=True)
class Reading:
    """One sensor's values over a log, in the unit that its name gives."""

    mean: float
    peak: float
    samples: int


@dataclass(frozen=True)
class GpuLog:
    """The summary of one GPU's readings."""

    gpu: str
    duration_s: float | None
    energy_j: float | None  # from the energy counter, or else the integral of the power
    readings: dict[str, Reading]


@dataclass(frozen=True)
class SensorLog:
    """A log's samples. Without a header, its columns are `timestamp`, `column 2` and so on."""

    path: StrPath
    samples: _Samples

    def series(self, columns: Sequence[str] = ()) -> dict[str, Series]:
        """Return each GPU's readings in order of time. `columns` stands in for a missing header."""
        with error_context(self.path):
            samples = {line: _named(each, columns) for line, each in self.samples.items()}
            times_s = _times_s(samples)
        rows = list(samples.values())
        names = dict.fromkeys(name for row in rows for name in row)
        readings = {TIME: times_s}
        for name in names:
            values = np.array([_number(row.get(name, "")) for row in rows])
            if name not in (*_GPU_COLUMNS, "date") and not np.isnan(values).all():
                readings.setdefault(_READING_NAMES.get(name, name), values)
        if len(readings) == 1:
            raise InputError(
                f"{self.path}: holds no reading. Log for longer, or query other fields."
            )
        if key := next((name for name in _GPU_COLUMNS if name in names), None):
            gpus = [row.get(key, "0").removeprefix("GPU_") for row in rows]
        else:
            gpus = _gpus_by_poll_order(times_s)
        order = np.argsort(times_s, kind="stable")
        owners = np.array(gpus)[order]
        return {
            gpu: {name: values[order[owners == gpu]] for name, values in readings.items()}
            for gpu in dict.fromkeys(gpus)
        }


def read_query(path: StrPath) -> SensorLog:
    """Read the output of `nvidia-smi --query-gpu ... --format=csv`, whose header may repeat."""
    lines = read_text(path).split("\n")
    names: list[str] = []
    samples = {}
    filled = list(filter(str.strip, lines))
    separator = separator_of(filled[len(filled) // 2])  # a line that is no title, and is whole
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for cells in filter(any, reader):
            headings = [cell.partition("[")[0].strip().lower() for cell in cells]
            if any(name in _READING_NAMES or name == "timestamp" for name in headings):
                names = headings
                continue
            if not names and re.match(r"\d{4}[-/]\d\d[-/]\d\d", cells[0]):
                names = ["timestamp", *(f"column {n}" for n in range(2, len(cells) + 1))]
            if len(cells) == len(names):  # a log that was stopped mid-line has a short last row
                samples[reader.line_num] = dict(zip(names, map(str.strip, cells), strict=True))
    except csv.Error as error:
        raise InputError(f"{path}: {error}. Check its quotes.") from None
    return SensorLog(path, samples)


def read_dmon(path: StrPath) -> SensorLog:
    """Read the output of `nvidia-smi dmon` or `dcgmi dmon`, whose first comment is the header."""
    names: list[str] = []
    samples = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        cells = re.sub(r"^\s*(GPU(?:-C?I)?) (\d+)", r"\1_\2", line).lstrip("#").split()
        if line.startswith("#"):
            names = names or [cell.lower() for cell in cells]
        # DCGM's line of units starts with ID, and has no # as nvidia-smi's does.
        elif cells and len(cells) == len(names) and cells[0] != "ID":
            samples[number] = dict(zip(names, cells, strict=True))
    return SensorLog(path, samples)


def _named(sample: dict[str, str], columns: Sequence[str]) -> dict[str, str]:
    """Put the user's names in place of the numbered ones."""
    if columns and len(columns) != len(sample):
        raise InputError(
            f"--columns names {len(columns)} columns, and the log has {len(sample)}. "
            "Name each, as in --query-gpu."
        )
    if not columns or "column 2" not in sample:
        return sample
    return dict(zip((name.strip().lower() for name in columns), sample.values(), strict=True))


def _number(cell: str) -> float:
    """Read a cell such as `410.25 W`. One such as `[N/A]` gives NaN."""
    found = _NUMBER_AND_UNIT.fullmatch(cell)
    return float(found[1].replace(",", ".")) if found else np.nan


def _times_s(samples: _Samples) -> Floats:
    """Return each sample's time in seconds, or NaN in a log that has no times."""
    if not samples or not all("timestamp" in s or "time" in s for s in samples.values()):
        return np.full(len(samples), np.nan)
    texts = [
        s.get("timestamp", f"{s.get('date', '20000101')} {s.get('time')}") for s in samples.values()
    ]
    times_s = read_timestamps(texts, list(samples))
    has_dates = any("timestamp" in s or "date" in s for s in samples.values())
    # The clock of `dmon -o T` has no date, and starts again at midnight.
    return times_s if has_dates else np.unwrap(times_s, period=86400)


def _gpus_by_poll_order(times_s: Floats) -> list[str]:
    """Number the GPUs of a log that does not name them.

    One poll of several GPUs shows as a burst of lines that come close together, in a fixed order.
    """
    gaps_s = np.diff(times_s)
    if len(gaps_s) < 2 or np.isnan(gaps_s).any():
        return ["0"] * len(times_s)
    poll_interval_s = np.quantile(gaps_s, 0.95, method="higher")
    starts = np.flatnonzero(gaps_s > poll_interval_s / 4) + 1
    sizes = np.diff(starts, prepend=0, append=len(times_s))
    gpus = int(np.median(sizes)) if np.mean(sizes == np.median(sizes)) > 0.9 else 1
    return [str(rank % gpus) for size in sizes.tolist() for rank in range(size)]


def summarise(gpu: str, series: Series) -> GpuLog:
    """Reduce one GPU's series to its duration, its energy, and each reading's mean and peak."""
    known = {
        name: each[~np.isnan(each)] for name, each in series.items() if not np.isnan(each).all()
    }
    energy_j = None
    if ENERGY in known:
        # A reload of the driver resets the counter, so only its rises count.
        energy_j = float(np.maximum(np.diff(known[ENERGY]), 0).sum()) / 1e3
    elif POWER in known and TIME in known:
        has_power = ~np.isnan(series[POWER])
        energy_j = float(np.trapezoid(known[POWER], series[TIME][has_power]))
    readings = {
        name: Reading(float(values.mean()), float(values.max()), len(values))
        for name, values in known.items()
        if name not in (TIME, ENERGY)
    }
    return GpuLog(gpu, float(np.ptp(known[TIME])) if TIME in known else None, energy_j, readings)


def loaded_power_w(series: Series) -> float | None:
    """Return the mean power under load, without the idle time before and after a run.

    The load lasts from the first reading in the upper half of the power's range to the last.
    """
    power_w = series.get(POWER, np.zeros(0))
    power_w = power_w[~np.isnan(power_w)]
    if not len(power_w):
        return None
    high = np.flatnonzero(power_w >= (power_w.min() + power_w.max()) / 2)
    return float(power_w[high[0] : high[-1] + 1].mean())
