"""An operator graph's answer as text."""

from ...estimators.graphs.estimate import GraphRun
from ...models.base.units import duration, gib
from ..formatting import footer, paragraph, sections, table, warnings
from .serving import LIMITS, certainty_text, milliseconds


def _rate(per_s: float) -> str:
    return f"{per_s:,.0f}" if 100 <= per_s < 1e7 else f"{per_s:.3g}"


def graph_text(run: GraphRun) -> str:
    figures = [
        (label, text(getattr(run, key)), " to ".join(map(text, run.intervals[key])))
        for key, label, text in (("step_s", "step", duration), ("items_per_s", "items/s", _rate))
    ]
    figures += [
        ("speed of light", duration(run.bound_s), ""),
        ("peak memory", gib(run.peak_bytes), ""),
        ("power", f"{run.power_w:,.0f} W", ""),
        ("GFLOP", f"{run.flops / 1e9:,.1f}", ""),
        ("share of peak FLOPs", f"{run.share_of_peak:.0%}", ""),
    ]
    rows = [
        (each.name, f"{each.kernels or '-'}", milliseconds(each.time_ms), each.bound_by)
        for each in run.operators
        if each.kernels or each.time_ms > run.step_s  # a wait of a thousandth
    ]
    return sections(
        f"{run.model} on {run.gpus} x {run.gpu}, a batch of {run.batch:,}: "
        f"bound by {LIMITS[run.bound_by]}",
        table(["", "estimate", "90% interval"], figures),
        table(["operator", "kernels", "time", "bound by"], rows, left=(0, 3)),
        paragraph(certainty_text(run.certainty)),
        warnings(run.warnings),
        footer(run.record),
    )
