"""Prints each measurement beside its prediction by the shipped calibration. It needs no GPU."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import roofcast

from ..results import TABLES, RefusedError, Results
from .replay import CALIBRATED, TRACED_STEPS
from .run import Run

Row = Mapping[str, Any]
# The figures that are shown, of the tables that get a line for each row.
_FIGURES = {
    "power": ("time_us", "power_w"),
    "serving": ("ttft_ms", "tpot_ms", "power_w"),
    "training": ("step_s",),
    "memory": ("peak_allocated_gib", "peak_reserved_gib", "oom"),
}
_VERDICTS = {0: "fits", 0.5: "tight", 1: "does not fit"}


class _Pair(NamedTuple):
    """A measurement, and its prediction with the ends of the interval."""

    measured: float
    predicted: float
    low: float
    high: float

    @property
    def is_inside(self) -> bool:
        return self.low <= self.measured <= self.high

    def __str__(self) -> str:
        measured, predicted, low, high = map(_number, self)
        return f"{measured} / {predicted} ({low} to {high}){'' if self.is_inside else ' *'}"


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _pair(measured: float | str | None, answer: Row, figure: str) -> _Pair | None:
    if not measured or answer.get(figure) is None:
        return None
    return _Pair(float(measured), *(answer[figure + end] for end in ("", "_low", "_high")))


def _cell(row: Row, answer: Row, figure: str) -> str:
    measured = row.get(f"measured_{figure}") or ""
    if figure == "oom" and answer.get(figure) is not None:
        is_wrong = abs(answer[figure] - int(measured)) == 1
        return f"{('ran', 'ran out')[int(measured)]} / {_VERDICTS[answer[figure]]}{' *' * is_wrong}"
    return str(_pair(measured, answer, figure) or measured)


def _print_table(lines: Sequence[Sequence[str]]) -> None:
    """Print the columns that have a cell under their heading."""
    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    if padded:
        print("", *("  ".join(line).rstrip() for line in zip(*padded, strict=True)), sep="\n")


def _kernel_lines(answered: Sequence[tuple[Row, Row]]) -> list[list[str]]:
    """There are hundreds of these rows, so they get a line for each kind."""
    kinds = defaultdict(list)
    for row, answer in answered:
        if pair := _pair(row["measured_time_us"], answer, "time_us"):
            kinds[f"{row['op']} {row['dtype']}"].append(pair)
    lines = [["kernels", "rows", "median error", "median bias", "inside"]]
    for kind, pairs in sorted(kinds.items()):
        errors = [pair.predicted / pair.measured - 1 for pair in pairs]
        inside = statistics.fmean(pair.is_inside for pair in pairs)
        error, bias = statistics.median(map(abs, errors)), statistics.median(errors)
        lines.append([kind, str(len(pairs)), f"{error:.0%}", f"{bias:+.0%}", f"{inside:.0%}"])
    return lines


def _print_predictions(run: Run, table: str) -> None:
    rows = run.results.rows(table)
    try:
        answers = roofcast.predict(TABLES[table], run.results.table(table))
    except roofcast.InputError as error:
        answers = [{"error": str(error)}] * len(rows)
    answered = list(zip(rows, answers, strict=True))
    if figures := _FIGURES.get(table):
        lines = [[row["id"], *(_cell(row, a, each) for each in figures)] for row, a in answered]
        _print_table([[table, *figures], *lines])
    else:
        _print_table(_kernel_lines(answered))
    if errors := [answer["error"] for answer in answers if answer["error"]]:
        print(f"{len(errors)} of these rows have no prediction. The first says: {errors[0]}")
        run.failures.append(table)


def _replay_line(name: str, found: Row, measured_us: float | None) -> list[str]:
    ends = ("span_us", "span_us_low", "span_us_high")
    replayed_us, low_us, high_us = (found["replay"][end] / TRACED_STEPS for end in ends)
    interval = f" ({_number(low_us)} to {_number(high_us)})" if low_us < high_us else ""
    measured = _number(measured_us) if measured_us else ""
    error = f"{replayed_us / measured_us - 1:+.1%}" if measured_us else ""
    return [name, measured, _number(replayed_us) + interval, error]


def _trace_lines(results: Results) -> list[list[str]]:
    """Set each replay beside its trace, and each what-if beside the real run that it predicts."""
    steps_us = results.findings("step_us")
    lines = [["trace", "measured us a step", "replayed", "error"]]
    for name, step_us in steps_us.items():
        lines.append([f"{name}, with no profiler", _number(step_us), "", ""])
    for name, found in results.findings("replay").items():  # The span is 0 where no GPU worked.
        lines.append(_replay_line(name, found, found["span_us"] / TRACED_STEPS))
    for name, found in results.findings("what_ifs").items():
        lines.append(_replay_line(f"decode {found['what_ifs']}", found, steps_us.get(name)))
    return lines


def _print_calibrations(calibrated: Row) -> None:
    """Show each trace's parts, and how its table gains from the host's speed and from the trace."""
    parts = [["calibrate on a trace", "measured ms", "before", "after"]]
    errors = [["median error", "with no host speed", "with it", "and the trace"]]
    for table, found in calibrated.items():
        for part in found.get("traced", ()):
            times = (_number(part[f"{key}_ms"]) for key in ("measured", "before", "after"))
            parts.append([f"{part['phase']} {part['kind']}", *times])
        if medians := found.get("median_errors"):
            cells = ("" if each is None else f"{each:.0%}" for each in medians)
            errors.append([f"{table} {CALIBRATED[table]}", *cells])
    _print_table(parts)
    _print_table(errors)
    for found in calibrated.values():
        if "refused" in found:
            print(f"`calibrate` refused a trace. {found['refused']}")


def print_report(run: Run) -> None:
    """Print the tables. A prediction that is far off is a finding, but a missing one is a fault."""
    results = run.results
    if not (machine := results.findings("machine")):
        raise RefusedError(f"{results.folder} has no results yet. Run the whole check first.")
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    print(f"\n{machine['name']}, as {machine['gpu']}, with {versions}.")
    if not machine["is_gpu"]:
        print("This is a rehearsal on the CPU, with tiny models. It says nothing about any GPU.")
    elif not machine["has_own_memory"]:
        print("The GPU shares its memory with the host or another program, so no job filled it.")
    if machine["is_gpu"] and not machine["has_nvml"]:
        print("NVML does not answer here, so no power was read.")
    if machine["is_gpu"] and ".toml" in machine["gpu"]:
        print("The catalogue lacks this GPU, so the predictions rest on the peaks measured here.")
    if limit_w := machine["power_limit_w"]:
        print(f"Its power is capped at {limit_w:.0f} W, which only the serving rows can state.")
    print(f"The host's speed is {machine['host_speed']}, as the serving and training rows state.")
    print("Figures are measured / predicted (90% interval). A * marks a miss.")
    for table in filter(results.rows, TABLES):
        _print_predictions(run, table)
    for name, table in results.findings("too_large").items():
        if name not in (row["id"] for row in results.rows(table)):
            print(f"The {table} case {name} ran out of memory, and is left out.")
    _print_table(_trace_lines(results))
    _print_calibrations(results.findings("calibrate"))
    if tests := results.findings("tests"):
        lines = [[name.rpartition("::")[2], outcome] for name, outcome in tests.items()]
        _print_table([["tests", "outcome"], *lines])
