"""What all plots share: colours that survive colour blindness, plain numbers and plain names."""

import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ...models.base.errors import InputError
from ...models.files import StrPath, write_bytes
from ..formatting import printable

# Of Okabe and Ito. Lines also differ in their dashes, and points in their shapes.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#555555")
_DASHES = ("-", "--", "-.", ":")
_MARKERS = "os^Dv<>PX"
_LEGEND_CHARACTERS = 72  # across
SIZE_INCHES = (6.2, 3.8)

Drawing = Callable[[Axes], object]


def literal(name: object) -> str:
    """Between two dollar signs, matplotlib would read a name as a formula."""
    return printable(str(name)).replace("$", r"\$")


def line(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": _DASHES[index % len(_DASHES)]}


def point(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def limit(label: str, index: int = 0) -> dict[str, Any]:
    """The style of a target, a budget or a roof."""
    dashes = (":", "--", "-.", "-")[index % 4]
    return {"color": "black", "linestyle": dashes, "linewidth": 1, "label": literal(label)}


def logarithmic(ax: Axes, which: str) -> None:
    """Call it after drawing: a short span also gets ticks at 2 and 5."""
    for name in which:
        ax.set(**{f"{name}scale": "log"})
        axis = ax.xaxis if name == "x" else ax.yaxis
        low, high = axis.get_view_interval()
        steps = (1,) if high > 300 * low else (1, 2, 5) if high > 5 * low else (1, 1.5, 2, 3, 5, 7)
        axis.set_major_locator(LogLocator(subs=steps))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
        axis.set_minor_formatter(NullFormatter())


def bars(ax: Axes, sizes: Mapping[str, float], unit: str) -> None:
    """From the top down, each with its number."""
    drawn = ax.barh(range(len(sizes)), list(sizes.values()), color=COLOURS[0])
    numbers = [f"{size:,.0f}" if size >= 100 else f"{size:.3g}" for size in sizes.values()]
    ax.bar_label(drawn, numbers, padding=3)
    ax.set_yticks(range(len(sizes)), list(map(literal, sizes)))
    ax.set(xlabel=unit, ylim=(len(sizes) - 0.4, -0.6))
    ax.margins(x=0.15)


def draw(drawing: Drawing, ax: Axes) -> Axes:
    drawing(ax)
    ax.spines[["top", "right"]].set_visible(False)
    if labels := ax.get_legend_handles_labels()[1]:  # above the data, so that it hides none
        columns = max(_LEGEND_CHARACTERS // (max(map(len, labels)) + 6), 1)
        ax.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, fontsize=9)
    return ax


def image(drawing: Drawing, kind: str) -> bytes:
    figure, buffer = Figure(figsize=SIZE_INCHES, layout="constrained"), io.BytesIO()
    draw(drawing, figure.subplots())
    figure.savefig(buffer, format=kind, dpi=140)
    return buffer.getvalue()


def write_image(path: StrPath, drawing: Drawing) -> None:
    if (suffix := Path(path).suffix[1:].lower()) not in ("png", "svg", "pdf"):
        raise InputError(f"--plot {path} has no image type. End it in .png, .svg or .pdf.")
    write_bytes(path, image(drawing, suffix))
