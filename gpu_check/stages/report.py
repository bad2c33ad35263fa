"""Prints each measurement beside its prediction by the shipped calibration. It needs no GPU."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import roofcast

from ..results import TABLES, RefusedError
from .replay import TRACED_STEPS, WHAT_IF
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


def _trace_lines(timed: Row, inspected: Row) -> list[list[str]]:
    """Set each replay beside its trace, and the what-if beside the real CUDA graph."""
    lines = [["trace", "measured us a step", "replayed", "error"]]
    if "eager_step_us" in timed:
        lines.append(["decode, with no profiler", _number(timed["eager_step_us"]), "", ""])
    for name, found in inspected.items():
        traced_us = found["span_us"] / TRACED_STEPS  # It is 0 where no GPU worked.
        measured_us = timed.get("graph_step_us") if name == WHAT_IF else traced_us
        ends = ("span_us", "span_us_low", "span_us_high")
        replayed_us, low_us, high_us = (found["replay"][end] / TRACED_STEPS for end in ends)
        interval = f" ({_number(low_us)} to {_number(high_us)})" if low_us < high_us else ""
        measured = _number(measured_us) if measured_us else ""
        error = f"{replayed_us / measured_us - 1:+.1%}" if measured_us else ""
        lines.append([name, measured, _number(replayed_us) + interval, error])
    return lines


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
    print("Figures are measured / predicted (90% interval). A * marks a miss.")
    for table in filter(results.rows, TABLES):
        _print_predictions(run, table)
    if timed := results.findings("trace"):
        _print_table(_trace_lines(timed, results.findings("replay")))
    if tests := results.findings("tests"):
        lines = [[name.rpartition("::")[2], outcome] for name, outcome in tests.items()]
        _print_table([["tests", "outcome"], *lines])
