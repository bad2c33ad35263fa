"""One self-contained page for whoever approves the spend: the answer, plots, then the details."""

from base64 import b64encode
from collections.abc import Iterator

from ..fitting.commands.inspection import Inspection
from ..models.records.results import Result
from ..planners.advice.results import Allocation
from .display import STYLE, headline, plots, text
from .formatting import markup, safe
from .plots.drawing import image
from .text.terms import HOURS_A_MONTH, confidence_text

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


def _assumptions(result: Result) -> Iterator[str]:
    if isinstance(result, Inspection):
        replayed = " A replay runs them again by their dependencies, after any what-ifs."
        yield (
            "The measured times are the file's own. Estimates beside them come from the "
            "calibration." + replayed * hasattr(result, "replay")
        )
        return
    yield (
        "Nothing here was measured on your system. It is simulated, with costs fitted to published "
        "measurements or to those of the calibration that the details name."
    )
    if hasattr(result, "confidence"):  # it serves traffic
        yield f"{confidence_text(result.confidence)} They hold only for the traffic described."
    if isinstance(result, Allocation):
        yield "Each service's figures hold only for its traffic, as the file describes it."
        return
    yield (
        "Unless the command names a cloud or gives its own, prices are medians over GPU clouds on "
        f"the date in the details, for the GPUs alone. A month has {HOURS_A_MONTH} hours."
    )


def page(result: Result, command: str, scenario: str | None = None) -> str:
    """Return the page's HTML. `scenario` is the text of any file that the `command` names."""
    title, *summary = headline(result)
    figures = [
        f'<figure><figcaption>{safe(caption)}</figcaption><img alt="{safe(caption)}" '
        f'src="data:image/svg+xml;base64,{b64encode(image([drawing], "svg")).decode()}"></figure>'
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
        f'<h2>Plots</h2><div class="plots">{"".join(figures)}</div>' if figures else "",
        f"<h2>Details</h2>{markup(text(result))}",
        "<h2>Assumptions</h2>",
        *map(markup, _assumptions(result)),
        f"<h2>Made by</h2><pre>{safe(command)}</pre>",
        f"<p>The scenario is:</p><pre>{safe(scenario)}</pre>" if scenario else "",
        "</body></html>\n",
    ]
    return "\n".join(lines)
