"""One self-contained page for whoever approves the spend: the answer, plots, then the details."""

from base64 import b64encode
from collections.abc import Iterator

from ..estimators.serving.confidence import least_certain
from ..fitting.commands.inspection import Inspection, TraceInspection
from ..models.base.units import duration, gib
from ..models.records.results import Result
from ..models.scenarios.serving import missed_text
from ..planners.serving.results import Plan
from ..planners.training.job_queue import QueueRun
from ..planners.training.results import TrainingPlan
from ..sim.fleet.results import FleetRun
from ..sim.metrics.results import Simulation
from .display import text
from .formatting import plural
from .markup import STYLE, markup, safe
from .plots.drawing import image
from .plots.registry import plots
from .text.fleets import span_text
from .text.inspection import microseconds
from .text.serving import LIMITS, certainty_text, dollars, gpus_text
from .text.training import SPENT

_HOURS_A_MONTH = 730
_PAGE_STYLE = """
body { font: 16px/1.45 system-ui, sans-serif; color: #1a1a1a; background: white;
  max-width: 62em; margin: 0 auto; padding: 1em }
h1 { font-size: 1.5em; line-height: 1.25; overflow-wrap: anywhere }
h2 { font-size: 1.15em; margin-top: 1.8em; border-bottom: 2px solid #0072B2 }
.plots { display: grid; gap: 1.2em;
  grid-template-columns: repeat(auto-fill, minmax(min(100%, 26em), 1fr)) }
figure { margin: 0 } figcaption { font-weight: 600 } img { width: 100% }
table { font-size: .9em }
"""


def _price(usd_per_hour: float | None) -> str:
    if not usd_per_hour:
        return ""
    return f", for ${dollars(usd_per_hour)} an hour (${usd_per_hour * _HOURS_A_MONTH:,.0f} a month)"


def _verdict(run: Simulation | FleetRun) -> str:
    if run.meets_targets is None:
        return "No latency target was set."
    missed = missed_text(run.missed_targets)
    return "It meets the targets." if run.meets_targets else f"It misses {missed}."


def _answer(result: Result) -> list[str]:
    """A title, and then what limits it and how sure it is."""
    match result:
        case Plan(mix=mix) if mix and mix.saving != 0:
            gpus = " and ".join(f"{member.gpus} x {member.gpu}" for member in mix.members)
            title = f"{result.model} on {gpus}{_price(mix.usd_per_hour)}"
            sure = certainty_text(least_certain([member.certainty for member in mix.members]))
            return [title, f"This mix meets the targets for {result.traffic}.", sure]
        case Plan(options=[best, *_]):
            title, *others = _answer(best)
            goal = "takes more" if result.ranked_by == "rate" else "costs less"
            return [title, f"For {result.traffic}, no option tried {goal}.", *others]
        case Simulation():
            return [
                f"{result.model} on {gpus_text(result)}{_price(result.usd_per_hour)}",
                "It is overloaded. " * result.overloaded
                + f"{_verdict(result)} It is bound by {LIMITS[result.bound_by]}.",
                certainty_text(result.certainty),
            ]
        case TrainingPlan(options=[best, *_]):
            whole = best.run and f", and {best.run.days:,.1f} days in all"
            cost = f", for ${best.run.usd:,.0f}" if best.run and best.run.usd else None
            return [
                f"{result.model} trains on {plural(result.gpus, 'GPU')} at {duration(best.step_s)} "
                f"a step{whole or ''}{cost or _price(best.usd_per_hour)}",
                f"Each {result.gpu} needs {gib(best.peak_bytes)} ({best.verdict}). The largest "
                f"part of a step is: {SPENT[best.bound_by]}.",
                certainty_text(best.certainty),
            ]
        case Plan() | TrainingPlan():
            return [f"No option was found for {result.model}", result.message or ""]
        case FleetRun():
            cost = f", for ${dollars(result.usd)}" * bool(result.usd)
            limits = " and ".join(dict.fromkeys(LIMITS[s.bound_by] for s in result.services))
            return [
                f"Up to {plural(result.gpus, 'GPU')} over {span_text(result.duration_s)}{cost}",
                f"{_verdict(result)} It is bound by {limits}.",
                certainty_text(result.certainty),
            ]
        case QueueRun():
            cost = f", for ${dollars(result.usd)}" * bool(result.usd)
            title = f"The jobs take {span_text(result.duration_s)} on {result.gpus} x "
            return [title + result.gpu + cost, certainty_text(result.certainty)]
        case TraceInspection(bound_by=str(limit)):
            busy = f"{result.gpu_busy_us / (result.span_us or 1):.0%}"
            title = f"The GPU is busy for {busy} of {microseconds(result.span_us)}"
            return [title, f"It is bound by the {'GPU' if limit == 'gpu' else 'host'}."]
    assert isinstance(result, Inspection)
    return [f"What this {result.format} file shows"]


def _assumptions(result: Result) -> Iterator[str]:
    if isinstance(result, Inspection):
        yield "The times are the file's own. Estimates beside them come from the calibration."
        return
    yield (
        "Nothing here was measured on your system. It is simulated, with costs fitted to published "
        "measurements or to those of the calibration that the details name."
    )
    if isinstance(result, Plan | Simulation | FleetRun):
        end = "slow end" if result.cautious else "middle"
        yield f"The figures are for the {end} of the estimates, and for the traffic described."
    yield (
        "Unless the command gives its own, prices are medians over GPU clouds on the date in the "
        f"details, for the GPUs alone. A month has {_HOURS_A_MONTH} hours."
    )


def page(result: Result, command: str, scenario: str | None = None) -> str:
    """`scenario` is the text of the file that the command names."""
    title, *summary = _answer(result)
    figures = [
        f'<figure><figcaption>{safe(caption)}</figcaption><img alt="{safe(caption)}" '
        f'src="data:image/svg+xml;base64,{b64encode(image(drawing, "svg")).decode()}"></figure>'
        for _, caption, drawing in plots(result)
    ]
    lines = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">",
        f"<title>{safe(title)}</title><style>{_PAGE_STYLE}{STYLE}</style></head>",
        f'<body class="roofcast"><h1>{safe(title)}</h1>',
        *map(markup, summary),
        *(f"<p><b>Warning:</b> {safe(each)}</p>" for each in getattr(result, "warnings", ())),
        f'<h2>Plots</h2><div class="plots">{"".join(figures)}</div>' * bool(figures),
        f"<h2>Details</h2>{markup(text(result))}",
        "<h2>Assumptions</h2>",
        *map(markup, _assumptions(result)),
        f"<h2>Made by</h2><pre>{safe(command)}</pre>",
        f"<p>The scenario is:</p><pre>{safe(scenario)}</pre>" if scenario else "",
        "</body></html>\n",
    ]
    return "\n".join(lines)
