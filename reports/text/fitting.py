"""What `refit` and `calibrate` did, as text."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter

from ...fitting.commands.calibrate import Calibrated
from ...fitting.commands.calibrate_serving import Narrowing
from ...fitting.commands.calibrate_traces import TracedPart
from ...fitting.commands.refit import Refit
from ...models.base.units import plural
from ..formatting import (
    footer,
    listing,
    number,
    paragraph,
    report,
    sections,
    significant,
    table,
    titled,
)

_SKIPPED_SHOWN = 10
_DEPLOYMENTS_SHOWN = 3


def refit_text(refit: Refit) -> str:
    """Show the rows that the fit used, and those that it left out or could not replay."""
    return sections(
        f"Wrote {refit.out}.",
        listing(refit.rows.items(), ["table", "rows"]),
        "\n".join(f"Left out: {rule}" for rule in refit.left_out),
        titled(
            f"{plural(len(refit.skipped), 'row')} could not be replayed:",
            "\n".join(refit.skipped[:_SKIPPED_SHOWN]),
        ),
        footer(refit.record),
    )


def calibrated_text(calibrated: Calibrated) -> str:
    """Show the error on the user's own runs and the intervals, before and after the fit."""
    if not calibrated.errors:
        return report(calibrated, f"Wrote {calibrated.out} with no change, since no run is new.")
    return report(
        calibrated,
        f"Wrote {calibrated.out}. Give it to any command as --calibration.",
        table(
            {
                "table": error.table,
                "figure": error.figure,
                "rows": error.rows,
                "error before": f"{error.before:.1%}",
                "error after": number(error.after, ".1%"),
            }
            for error in calibrated.errors
        ),
        paragraph(
            "Errors are medians. The error after is on rows left out of the fit in turn, so it "
            "needs at least two."
        ),
        *_traced(calibrated.traced),
        *_narrowings(calibrated.intervals),
    )


def _traced(parts: Sequence[TracedPart]) -> Iterator[str]:
    """Show each part of the traced steps beside its estimates."""
    rows = [
        {
            "phase": part.phase,
            "part": part.kind,
            "steps": part.steps,
            "traced ms": significant(part.measured_ms),
            "estimate before": significant(part.before_ms),
            "estimate after": significant(part.after_ms),
        }
        for part in parts
    ]
    if rows:
        yield titled("The middle traced step, whose host includes the profiler:", table(rows))


def _narrowings(intervals: Sequence[Narrowing]) -> Iterator[str]:
    """Show what the runs of the first few deployments say of each, and of its relatives."""
    deployments = [list(own) for _, own in groupby(intervals, attrgetter("deployment", "runs"))]
    for own in deployments[:_DEPLOYMENTS_SHOWN]:
        rows = (
            {
                "for": each.applies_to,
                "figure": each.figure,
                "estimate moved": f"{each.factor - 1:+.0%}",
                "interval before": _ends(each.interval_before),
                "interval after": _ends(each.interval_after),
            }
            for each in own
        )
        yield titled(f"{plural(own[0].runs, 'run')} of {own[0].deployment}:", table(rows))
    if more := deployments[_DEPLOYMENTS_SHOWN:]:
        yield paragraph(f"--json also has the other {plural(len(more), 'deployment')}.")
    if deployments:
        yield paragraph(
            "Intervals hold 90% of runs like the middle one. Another model or GPU gains only "
            "what it has in common with these runs, such as the engine and the host."
        )


def _ends(factors: tuple[float, float]) -> str:
    return " to ".join(f"{factor - 1:+.0%}" for factor in factors)
