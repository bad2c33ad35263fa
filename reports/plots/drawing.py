"""What all plots share: colours that survive colour blindness, plain numbers and plain names."""

import io
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ...models.base.errors import InputError, nearest
from ...models.files import StrPath, write_bytes
from ..formatting import printable, significant

# The palette of Okabe and Ito. Lines also differ in their dashes, and points in their shapes.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#555555")
_DASHES = ("-", "--", "-.", ":")
_MARKERS = "os^Dv<>PX"
_LEGEND_WIDTH = 72  # characters
_SIZE_INCHES = (6.2, 3.8)
_KINDS_LISTED = 10  # a result with more kinds of plot, such as a sweep, suggests the nearest

Drawing = Callable[[Axes], object]


class Plot(NamedTuple):
    """One of a result's plots. `kind` is the name that `result.plot(kind)` takes."""

    kind: str
    caption: str
    drawing: Drawing


def literal(name: object) -> str:
    """Escape a user's name, which between two dollar signs matplotlib would read as a formula."""
    return printable(str(name)).replace("$", r"\$")


def point_style(index: int) -> dict[str, Any]:
    """Return the style of a plot's n-th set of points."""
    return {"color": COLOURS[index % len(COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def limit_style(label: str, index: int = 0) -> dict[str, Any]:
    """Return the style of a target, a budget or a roof. The first is dotted."""
    dashes = (":", "--", "-.", "-")[index % 4]
    return {"color": "black", "linestyle": dashes, "linewidth": 1, "label": literal(label)}


def logarithmic(ax: Axes, which: str) -> None:
    """Make the axes "x", "y" or "xy" logarithmic, after drawing. A short span gets more ticks."""
    for name in which:
        ax.set(**{f"{name}scale": "log"})
        axis = ax.xaxis if name == "x" else ax.yaxis
        low, high = axis.get_view_interval()
        steps = (1,) if high > 300 * low else (1, 2, 5) if high > 5 * low else (1, 1.5, 2, 3, 5, 7)
        axis.set_major_locator(LogLocator(subs=steps))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
        axis.set_minor_formatter(NullFormatter())


def bars(sizes: Mapping[str, float], unit: str, ax: Axes) -> None:
    """Draw a labelled bar for each size, from the top down."""
    drawn = ax.barh(range(len(sizes)), list(sizes.values()), color=COLOURS[0])
    ax.bar_label(drawn, list(map(significant, sizes.values())), padding=3)
    ax.set_yticks(range(len(sizes)), list(map(literal, sizes)))
    ax.set(xlabel=unit, ylim=(len(sizes) - 0.4, -0.6))
    ax.margins(x=0.15)


def _draw(drawing: Drawing, ax: Axes) -> Axes:
    """Lines take the styles in turn. Artists that share a label share an entry of the legend."""
    ax.set_prop_cycle(color=COLOURS * len(_DASHES), linestyle=_DASHES * len(COLOURS))
    drawing(ax)
    ax.spines[["top", "right"]].set_visible(False)
    handles, labels = ax.get_legend_handles_labels()
    if entries := dict(zip(labels, handles, strict=True)):
        ax.legend(
            entries.values(),
            entries,
            ncols=max(_LEGEND_WIDTH // (max(map(len, labels)) + 6), 1),
            loc="lower left",
            bbox_to_anchor=(0, 1),  # above the data, so that it hides none
            frameon=False,
            fontsize=9,
        )
    return ax


def draw_chosen(plots: Sequence[Plot], kind: str | None, ax: Axes | None) -> Axes:
    """Draw the plot of this kind, or the first, on `ax` or on a new figure."""
    known = {plot.kind: plot.drawing for plot in plots}
    if not known:
        raise InputError("This result has nothing to plot. Print it, or call to_frame().")
    if kind is not None and kind not in known:
        choices = nearest(str(kind), known) if len(known) > _KINDS_LISTED else ", ".join(known)
        raise InputError(f"This result has no plot {kind!r}. Use one of: {choices}.")
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=_SIZE_INCHES, layout="constrained")[1]
    return _draw(known[kind or plots[0].kind], ax)


def image(drawings: Sequence[Drawing], file_type: str) -> bytes:
    """Return the drawings, one above the other, as a png, svg or pdf file."""
    width, height = _SIZE_INCHES
    figure = Figure(figsize=(width, height * len(drawings)), layout="constrained")
    panels = figure.subfigures(len(drawings), squeeze=False).flat
    for drawing, panel in zip(drawings, panels, strict=True):
        _draw(drawing, panel.subplots())
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_type, dpi=140)
    return buffer.getvalue()


def write_image(path: StrPath, *drawings: Drawing) -> None:
    """Save the drawings, as the type of image that the path's suffix names."""
    if (suffix := Path(path).suffix[1:].lower()) not in ("png", "svg", "pdf"):
        raise InputError(f"--plot {path} has no image type. End it in .png, .svg or .pdf.")
    write_bytes(path, image(drawings, suffix))
