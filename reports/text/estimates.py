"""The estimate of one batch, for a language model or an operator graph, as text."""

from collections.abc import Callable, Mapping

from ...estimators.graphs.estimate import GraphRun
from ...estimators.serving.point import Estimate
from ...models.base.units import duration, gib
from ..formatting import listing, milliseconds, number, paragraph, report, significant, table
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
_GRAPH_FIGURES: Figures = {"step_s": ("step", duration), "items_per_s": ("items/s", significant)}


def estimate_text(estimate: Estimate) -> str:
    """Show each operator in prefill and in decode, with the slowest in decode first."""
    prefill = [operator for operator in estimate.operators if operator.phase == "prefill"]
    decode = [operator for operator in estimate.operators if operator.phase == "decode"]
    pairs = sorted(zip(prefill, decode, strict=True), key=lambda pair: -pair[1].time_ms)
    operators = table(
        {
            "operator": in_prefill.name,
            "prefill": milliseconds(in_prefill.time_ms),
            "prefill bound by": in_prefill.bound_by,
            "decode step": milliseconds(in_decode.time_ms),
            "decode bound by": in_decode.bound_by,
        }
        for in_prefill, in_decode in pairs
    )
    return _text(estimate, _SERVING_FIGURES, {}, operators)


def graph_text(run: GraphRun) -> str:
    """Show the operators that launch kernels, and any wait of over a thousandth of the step."""
    exact = {
        "speed of light": duration(run.bound_s),
        "peak memory": gib(run.peak_bytes),
        "power": f"{run.power_w:,.0f} W",
        "GFLOP": f"{run.flops / 1e9:,.1f}",
        "share of peak FLOPs": f"{run.share_of_peak:.0%}",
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


def _text(run: Estimate | GraphRun, figures: Figures, exact: dict[str, str], operators: str) -> str:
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
        operators,
        paragraph(certainty_text(run.certainty)),
    )
