"""A sweep as text: its main columns, and why points failed."""

from ...models.base.units import plural
from ...planners.sweeps.sweep import Sweep
from ..formatting import lines, listing, paragraph, sections, significant, warnings

_MAIN_FIGURES = {
    "simulate": (
        "ttft_ms.p99",
        "tpot_ms.p99",
        "output_tokens_per_s",
        "usd_per_hour",
        "meets_targets",
        "overloaded",
        "bound_by",
    ),
    "train": ("step_s", "mfu", "dp", "tp", "pp", "micro_batch", "bound_by"),
    "fleet": ("gpu_hours", "duration_s", "usd", "peak_power_w", "met_share", "meets_targets"),
}
_CAUSES_SHOWN = 10


def sweep_text(sweep: Sweep) -> str:
    """Show a row for each point, with the varied options and the main figures."""
    columns = [*sweep.varied, *main_figures(sweep)]
    causes = [
        paragraph(", ".join(f"{key}={row[key]}" for key in sweep.varied) + f": {cause}")
        for row in sweep.rows
        if (cause := row["error"] or row.get("message"))
    ]
    return sections(
        listing(([_rounded(row[key]) for key in columns] for row in sweep.rows), columns),
        lines(*causes[:_CAUSES_SHOWN]),
        warnings(_shared_warnings(sweep)),
        paragraph(
            f"{plural(len(sweep.rows), 'point')}, {sweep.failed:,} failed, {sweep.resumed:,} "
            f"stored earlier. --out FILE writes all {len(sweep.rows[0])} columns, with each "
            "point's limit and certainty."
        ),
    )


def _shared_warnings(sweep: Sweep) -> list[str]:
    """Return what every point of a model warns of. The rest is in the column `warnings`."""
    shared: dict[object, list[str]] = {}
    for row in (row for row in sweep.rows if not row["error"]):
        own = (row.get("warnings") or "").split("; ")
        model = row.get("model")
        shared[model] = [part for part in shared.get(model, own) if part in own]
    return list(filter(None, dict.fromkeys(map("; ".join, shared.values()))))


def main_figures(sweep: Sweep) -> list[str]:
    """Return the columns that matter most for the sweep's command, where any point has them."""
    keys = _MAIN_FIGURES[sweep.command]
    return [key for key in keys if any(row.get(key) is not None for row in sweep.rows)]


def _rounded(value: object) -> object:
    return significant(value, 4) if isinstance(value, float) else value
