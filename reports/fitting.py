"""What a fit used, as text."""

from ..fitting.refit import Refit
from .text import footer, plural, sections, table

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
