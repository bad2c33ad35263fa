"""What a fit used, as text."""

from ...fitting.commands.calibrate import Calibrated
from ...fitting.commands.refit import Refit
from ..formatting import footer, paragraph, plural, sections, table, warnings

_SKIPPED_SHOWN = 10


def refit_text(refit: Refit) -> str:
    heading = [f"{plural(len(refit.skipped), 'row')} could not be replayed:"] * bool(refit.skipped)
    return sections(
        f"Wrote {refit.out}.",
        table(["table", "rows"], [(kind, f"{count:,}") for kind, count in refit.rows.items()]),
        "\n".join(f"Left out: {rule}" for rule in refit.left_out),
        "\n".join(heading + refit.skipped[:_SKIPPED_SHOWN]),
        footer(refit.record),
    )


def calibrated_text(done: Calibrated) -> str:
    rows = [
        (
            e.table,
            e.figure,
            f"{e.rows:,}",
            f"{e.before:.1%}",
            "-" if e.after is None else f"{e.after:.1%}",
        )
        for e in done.errors
    ]
    return sections(
        f"Wrote {done.out}. Give it to any command as --calibration.",
        table(["table", "figure", "rows", "error before", "error after"], rows),
        paragraph(
            "Errors are medians. The error after is on rows left out of the fit in turn, so it "
            "needs at least two."
        ),
        warnings(done.warnings),
        footer(done.record),
    )
