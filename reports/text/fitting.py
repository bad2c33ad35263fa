"""What `refit` and `calibrate` did, as text."""

from ...fitting.commands.calibrate import Calibrated
from ...fitting.commands.refit import Refit
from ...models.base.units import plural
from ..formatting import footer, listing, number, paragraph, report, sections, table, titled

_SKIPPED_SHOWN = 10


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
    """Show the error on the user's own runs, before and after the fit."""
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
    )
