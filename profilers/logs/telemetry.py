"""Logs of `nvidia-smi` and `dcgmi dmon`: what each GPU's sensors read over time."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np

from ...models.base.errors import InputError, error_context
from ...models.base.ops import Floats
from ...models.files import StrPath, read_text
from ...models.files.timestamps import read_timestamps
from .formats import SMI_QUERY

TIME, POWER, ENERGY = "time_s", "power_w", "energy_mj"
# The names that the three tools give to one reading.
_FIELDS = {
    POWER: ("power.draw", "power.draw.average", "power.draw.instant", "pwr", "power"),
    ENERGY: ("totec",),
    "utilisation_percent": ("utilization.gpu", "sm", "gputl"),
    "memory_busy_percent": ("utilization.memory", "mem", "mcutl"),
    "memory_used_mib": ("memory.used", "fb", "fbusd"),
    "clock_mhz": ("clocks.sm", "clocks.current.sm", "pclk", "smclk"),
    "temperature_c": ("temperature.gpu", "gtemp", "tmptr"),
}
_USUAL_NAMES = {name: field for field, names in _FIELDS.items() for name in names}
_IDENTIFIERS = ("index", "gpu", "entity", "uuid", "pci.bus_id")
_READING = re.compile(r"(\d{1,30}(?:[.,]\d+)?)(?: ?[A-Za-z%]{1,3})?")

Sample = dict[str, str]
Series = dict[str, Floats]  # NaN where a sample lacks the reading


@dataclass(frozen=True)
class Reading:
    mean: float
    peak: float
    samples: int


@dataclass(frozen=True)
class GpuLog:
    gpu: str
    duration_s: float | None
    energy_j: float | None  # from the counter, or else the power over the timestamps
    readings: dict[str, Reading]


def _queried(path: StrPath, lines: list[str], columns: Sequence[str]) -> Iterator[Sample]:
    """Without a header or `columns`, only the timestamp can be told."""
    separator = max(";\t,", key=lines[len(lines) // 2].count) if ";" not in lines[-1] else ";"
    names = [name.strip().lower() for name in columns]
    for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True):
        headings = [cell.partition("[")[0].strip().lower() for cell in cells]
        if any(name in _USUAL_NAMES or name == "timestamp" for name in headings):
            names = headings
        elif not names and _seconds(cells[0]) is not None:
            names = ["timestamp", *(f"column {place}" for place in range(2, len(cells) + 1))]
        if len(cells) == len(names) and names is not headings:
            yield dict(zip(names, map(str.strip, cells), strict=True))
    if columns and len(columns) != lines[0].count(separator) + 1:
        raise InputError(
            f"--columns names {len(columns)} columns, which {path} has not. "
            "Name each, as in --query-gpu."
        )


def _monitored(lines: list[str]) -> Iterator[Sample]:
    """Headers repeat, each with a line of units. A log stopped mid-line has a short last row."""
    names: list[str] = []
    for line in lines:
        cells = re.sub(r"^\s*(GPU(?:-C?I)?) (\d+)", r"\1_\2", line).lstrip("#").split()
        if line.startswith("#"):
            names = names or [cell.lower() for cell in cells]
        elif len(cells) == len(names):
            yield dict(zip(names, cells, strict=True))


def _seconds(text: str) -> float | None:
    try:
        moment = datetime.fromisoformat(text.strip().replace("/", "-"))
    except ValueError:
        return None
    return (moment.replace(tzinfo=None) - datetime(2000, 1, 1)).total_seconds()


def _times_s(samples: list[Sample], text: str) -> Floats:
    """The tools' own spelling is read line by line; a spreadsheet's needs the whole column."""
    stamps = [s.get("timestamp") or f"{s.get('date', '20000101')} {s.get('time')}" for s in samples]
    times_s = np.array([_seconds(stamp) for stamp in stamps], float)
    if not (samples and "timestamp" in samples[0] and np.isnan(times_s).all()):
        return times_s
    numbered = enumerate(text.split("\n"), 1)
    lines = [next((n for n, line in numbered if stamp in line), 0) for stamp in stamps]
    return read_timestamps(stamps, lines)


def _places_in_bursts(times_s: Floats) -> list[str]:
    """With no index column, one poll of several GPUs shows as lines that come close together."""
    gaps_s = np.diff(times_s)
    if len(gaps_s) < 2 or np.isnan(gaps_s).any():
        return ["0"] * len(times_s)
    firsts = np.append(
        0, np.flatnonzero(gaps_s > np.quantile(gaps_s, 0.95, method="higher") / 4) + 1
    )
    sizes = np.diff(firsts, append=len(times_s))
    gpus = int(np.median(sizes)) if np.mean(sizes == np.median(sizes)) > 0.9 else 1
    return [str(place % gpus) for size in sizes.tolist() for place in range(size)]


def read_telemetry(path: StrPath, kind: str, columns: Sequence[str] = ()) -> dict[str, Series]:
    """By GPU."""
    text = read_text(path)
    lines = [line for line in text.split("\n") if line.strip(" ,;\t")]
    try:
        samples = list(_queried(path, lines, columns) if kind == SMI_QUERY else _monitored(lines))
    except csv.Error as error:
        raise InputError(f"{path}: {error}. Check its quotes.") from None
    with error_context(path):
        times_s = _times_s(samples, text)
    key = next((name for name in _IDENTIFIERS if samples and name in samples[0]), None)
    gpus = (
        [s.get(key, "0").removeprefix("GPU_") for s in samples]
        if key
        else _places_in_bursts(times_s)
    )
    every = {TIME: times_s}
    for name in dict.fromkeys(name for sample in samples for name in sample):
        found = (_READING.fullmatch(sample.get(name, "")) for sample in samples)
        values = np.array([float(f[1].replace(",", ".")) if f else np.nan for f in found])
        if name not in (*_IDENTIFIERS, "date") and not np.isnan(values).all():
            every.setdefault(_USUAL_NAMES.get(name, name), values)
    if len(every) == 1:
        raise InputError(f"{path}: holds no reading. Log for longer, or query other fields.")
    series, owners = {}, np.array(gpus)
    for gpu in dict.fromkeys(gpus):
        own = np.flatnonzero(owners == gpu)
        own = own[np.argsort(times_s[own], kind="stable")]
        series[gpu] = {name: values[own] for name, values in every.items()}
    return series


def summarise(gpu: str, series: Series) -> GpuLog:
    known = {name: values[~np.isnan(values)] for name, values in series.items()}
    known = {name: values for name, values in known.items() if len(values)}
    energy_j = None
    if ENERGY in known:
        energy_j = float(np.maximum(np.diff(known[ENERGY]), 0).sum()) / 1e3  # a reload resets it
    elif POWER in known and TIME in known:
        both = ~np.isnan(series[POWER] + series[TIME])
        energy_j = float(np.trapezoid(series[POWER][both], series[TIME][both]))
    readings = {
        name: Reading(float(values.mean()), float(values.max()), len(values))
        for name, values in known.items()
        if name not in (TIME, ENERGY)
    }
    return GpuLog(gpu, float(np.ptp(known[TIME])) if TIME in known else None, energy_j, readings)


def loaded_power_w(series: Series) -> float | None:
    """The mean from the first reading in the upper half of its range to the last."""
    power_w = series.get(POWER, np.zeros(0))
    power_w = power_w[~np.isnan(power_w)]
    if not len(power_w):
        return None
    high = np.flatnonzero(power_w >= (power_w.min() + power_w.max()) / 2)
    return float(power_w[high[0] : high[-1] + 1].mean())
