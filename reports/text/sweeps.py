"""A sweep as text: its main columns, and why points failed."""

from typing import Any

from ...planners.sweeps.sweep import Sweep
from ..formatting import lines, paragraph, plural, sections, table

_SHOWN = {
    "simulate": (
        *("ttft_ms.p99", "tpot_ms.p99", "output_tokens_per_s", "usd_per_hour"),
        *("meets_targets", "overloaded", "bound_by"),
    ),
    "train": ("step_s", "mfu", "dp", "tp", "pp", "micro_batch", "bound_by"),
    "fleet": ("gpu_hours", "duration_s", "usd", "peak_power_w", "met_share", "meets_targets"),
}
_MOST_CAUSES = 10


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "-" if value is None else str(value)


def main_figures(sweep: Sweep) -> list[str]:
    return [k for k in _SHOWN[sweep.command] if any(r.get(k) is not None for r in sweep.rows)]


def sweep_text(sweep: Sweep) -> str:
    columns = list(dict.fromkeys([*sweep.varied, *main_figures(sweep)]))
    causes = [
        paragraph(", ".join(f"{key}={row[key]}" for key in sweep.varied) + f": {cause}")
        for row in sweep.rows
        if (cause := row["error"] or row.get("message"))
    ]
    counts = [plural(len(sweep.rows), "point"), f"{sweep.failed:,} failed"]
    return sections(
        table(columns, [[_cell(row[key]) for key in columns] for row in sweep.rows], left=()),
        lines(*causes[:_MOST_CAUSES]),
        paragraph(
            f"{', '.join(counts)}, {sweep.resumed:,} stored earlier. --out FILE writes all "
            f"{len(sweep.rows[0])} columns, with each point's limit and certainty."
        ),
    )
