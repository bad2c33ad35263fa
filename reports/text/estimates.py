"""The estimate of one batch, for a language model or an operator graph, as text."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from ...estimators.graphs.estimate import GraphRun
from ...estimators.kernel.tiles.activity import Activity
from ...estimators.serving.point import Estimate
from ...estimators.serving.static.knee import Knee
from ...models.base.units import duration, gib
from ..formatting import (
    listing,
    milliseconds,
    number,
    paragraph,
    report,
    significant,
    table,
    titled,
)
from .terms import bottleneck, certainty_text

# The figures that have an interval, by field, each with its label and its format.
Figures = Mapping[str, tuple[str, Callable[[float], str]]]
_SERVING_FIGURES: Figures = {
    "ttft_ms": ("time to first token", milliseconds),
    "tpot_ms": ("time per output token", milliseconds),
    "power_w": ("power, W", number),
    "output_tokens_per_s": ("output, tokens/s", number),
    "energy_j_per_output_token": ("energy, J/token", significant),
}
_POOLING_FIGURES: Figures = {
    "ttft_ms": ("latency", milliseconds),
    "power_w": ("power, W", number),
    "output_tokens_per_s": ("requests/s", number),
    "input_tokens_per_s": ("input, tokens/s", number),
    "energy_j_per_output_token": ("energy, J/request", significant),
}
_GRAPH_FIGURES: Figures = {"step_s": ("step", duration), "items_per_s": ("items/s", significant)}


def estimate_text(estimate: Estimate) -> str:
    """Show each operator in prefill and in decode, with the slowest in decode first."""
    rows: dict[str, dict[str, str]] = {}
    phases = {"prefill": "prefill", "decode": "decode step"}
    if estimate.tpot_ms is None:
        del phases["decode"]
    empty = {key: "-" for phase, title in phases.items() for key in (title, f"{phase} bound by")}
    for each in sorted(estimate.operators, key=lambda each: (each.phase, -each.time_ms)):
        row = rows.setdefault(each.name, {"operator": each.name} | empty)
        row[phases[each.phase]] = milliseconds(each.time_ms)
        row[f"{each.phase} bound by"] = each.bound_by
    figures = _SERVING_FIGURES if "decode" in phases else _POOLING_FIGURES
    exact = {"image tokens": f"{estimate.image_tokens:,}"} if estimate.image_tokens else {}
    tiles: dict[str, list[str]] = defaultdict(list)
    for each in estimate.operators:
        tiles[each.name] += filter(None, [each.gemm_tile])
    operators = table(row | {"GEMM tiles": ", ".join(tiles[name])} for name, row in rows.items())
    activity = "\n".join(
        f"Active in {phase}: " + ", ".join(map(" ".join, _activity_cells(own).items())) + "."
        for phase, own in estimate.activity.items()
    )
    knee = _knee_text(estimate.knee) if estimate.knee else "No request fits, so there is no knee."
    return _text(estimate, figures, exact, operators, activity, knee)


def _activity_cells(own: Activity | GraphRun) -> dict[str, str]:
    shares = {"SMs": own.sm_active, "DRAM": own.dram_active, "tensor cores": own.tensor_active}
    return {name: f"{share:.0%}" for name, share in shares.items() if share is not None}


def _knee_text(knee: Knee) -> str:
    """Say where throughput levels off, what stopping there gives, and how to stop there."""
    rate = number(knee.output_tokens_per_s)
    if knee.tpot_ms is None:
        rate += f" requests/s, each in {milliseconds(knee.ttft_ms)}"
    else:
        rate += f" tokens/s at {milliseconds(knee.tpot_ms)} a token"
    found = f"a batch of {knee.batch:,}, which gives {rate}."
    said = {
        None: f"Doubling adds under 10% to throughput from {found}",
        "memory": f"Throughput still grows when the KV cache is full, at {found}",
        "engine": f"Throughput still grows at the engine's limit, {found} To see beyond it, raise "
        "--max-num-seqs or --max-batched-tokens.",
    }[knee.limited_by]
    if not knee.freed_bytes:
        if knee.context and knee.flags:
            return titled(f"{said} The whole context does not fit, so give:", knee.flags)
        return paragraph(said)
    said += f" Stopping there frees {gib(knee.freed_bytes)} on each GPU"
    return titled(f"{said}, with:", knee.flags) or paragraph(f"{said}.")


def graph_text(run: GraphRun) -> str:
    """Show the operators that launch kernels, and any wait of over a thousandth of the step."""
    exact = {
        "speed of light": duration(run.bound_s),
        "peak memory": gib(run.peak_bytes),
        "power": f"{run.power_w:,.0f} W",
        "GFLOP": f"{run.flops / 1e9:,.1f}",
        "share of peak FLOPs": f"{run.share_of_peak:.0%}",
        **{f"{name} active": share for name, share in _activity_cells(run).items()},
    }
    operators = table(
        {
            "operator": operator.name,
            "kernels": operator.kernels or "-",
            "time": milliseconds(operator.time_ms),
            "bound by": operator.bound_by,
        }
        for operator in run.operators
        if operator.kernels or operator.time_ms > run.step_s
    )
    return _text(run, _GRAPH_FIGURES, exact, operators)


def _text(run: Estimate | GraphRun, figures: Figures, exact: dict[str, str], *parts: str) -> str:
    rows = [
        (label, text(getattr(run, key)), " to ".join(map(text, run.intervals[key])))
        for key, (label, text) in figures.items()
    ]
    rows += [(label, value, "") for label, value in exact.items()]
    return report(
        run,
        f"{run.model} on {run.gpus} x {run.gpu}, a batch of {run.batch:,}: "
        f"bound by {bottleneck(run.bound_by)}",
        listing(rows, ["", "estimate", "90% interval"]),
        *parts,
        paragraph(certainty_text(run.certainty)),
    )
