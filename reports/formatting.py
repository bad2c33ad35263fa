"""Numbers, tables and paragraphs as plain text, in which users' names stay as they are.

Each piece is a string that also carries its HTML, so that a terminal and a page say the same.
"""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Protocol

from ..models.base.errors import flag
from ..models.base.units import duration
from ..models.files.csv_tables import as_csv
from ..models.records.results import ConfigRead, Record

WIDTH = 100  # characters
_LONG_CELL = 24  # characters, from which an HTML cell may wrap
_FIGURE = re.compile(r"[-+\d]")  # how a number starts, or the dash that stands for a missing one
_BARE_NUMBER = re.compile(r"[\d,.]+$")  # in a first column, where "8 x h100" is a name


def number(value: float | None, spec: str = ",.0f") -> str:
    """Format a number that may be missing."""
    return "-" if value is None else format(value, spec)


def significant(value: float, digits: int = 3) -> str:
    """Round to so many significant digits, but keep the whole part of a large number."""
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:.{digits}g}"


def dollars(usd: float | None) -> str:
    """Format a price without its sign. One under ten cents keeps two significant digits."""
    return number(usd, ",.2f" if usd and usd >= 0.1 else ".2g")


def microseconds(time_us: float | None) -> str:
    """Format a kernel's time, in the unit that suits it."""
    if time_us is None:
        return "-"
    unit, size_us = ("s", 1e6) if time_us >= 1e6 else ("ms", 1e3) if time_us >= 1e3 else ("us", 1)
    return f"{time_us / size_us:,.4g} {unit}"


def milliseconds(time_ms: float | None) -> str:
    """Format a latency, in the unit that suits it."""
    return "-" if time_ms is None else duration(time_ms / 1e3)


def shares_text(shares: Mapping[str, float]) -> str:
    """Return named shares, such as "compute 70%, memory 30%"."""
    return ", ".join(f"{name} {share:.0%}" for name, share in shares.items())


class Text(str):
    """A piece of plain text, and the same as HTML elements."""

    html: str


def _piece(plain: str, html: str) -> Text:
    text = Text(plain)
    text.html = html
    return text


def safe(text: str) -> str:
    """Escape text for HTML, control characters included."""
    return escape(printable(text))


def markup(text: str, tag: str = "p") -> str:
    """Return a piece's HTML. An ordinary string is escaped, and put inside `tag`."""
    return text.html if isinstance(text, Text) else f"<{tag}>{safe(text)}</{tag}>"


def cell(value: object) -> str:
    """Format a value that has no format of its own. A missing one is a dash."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    return number(value, ",.6g") if isinstance(value, float | None) else str(value)


def table(rows: Iterable[Mapping[str, object]]) -> str:
    """Return a table whose header is the keys of its rows, or "" if it has none.

    A column in which every value is None or "" is left out.
    """
    listed = list(rows)
    if not listed:
        return ""
    header = [key for key in listed[0] if any(row[key] not in (None, "") for row in listed)]
    return listing(([row[key] for key in header] for row in listed), header)


def listing(rows: Iterable[Iterable[object]], header: Sequence[str] = ()) -> str:
    """Return aligned columns, such as labels and their values, or "" if there are no rows.

    Under a header, a column that is mostly figures is aligned right.
    """
    body = [list(map(cell, row)) for row in rows]
    if not body:
        return ""
    is_right = [
        bool(header) and _holds_figures(column, _FIGURE if index else _BARE_NUMBER)
        for index, column in enumerate(zip(*body, strict=True))
    ]
    cells = [header, *body] if header else body
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligns = [">" if right else "<" for right in is_right]
    padded = ("  ".join(map("{:{}{}}".format, row, aligns, widths)).rstrip() for row in cells)
    head = f"<thead>{_html_row('th', header, is_right)}</thead>" if header else ""
    html_rows = "\n".join(_html_row("td", row, is_right) for row in body)
    html = f'<div class="rows"><table>{head}<tbody>{html_rows}</tbody></table></div>'
    return _piece("\n".join(padded), html)


def _holds_figures(column: Sequence[str], figure: re.Pattern[str]) -> bool:
    starts = [bool(figure.match(text)) for text in column if text]
    return 2 * sum(starts) >= len(starts)


def _html_row(tag: str, cells: Sequence[str], is_right: Sequence[bool]) -> str:
    html = ""
    for text, right in zip(cells, is_right, strict=True):
        classes = "right" if right else "left"
        if len(text) > _LONG_CELL:
            classes += " long"
        html += f'<{tag} class="{classes}">{safe(text)}</{tag}>'
    return f"<tr>{html}</tr>"


def paragraph(*sentences: str | None) -> str:
    """Join the sentences that are given, and wrap them to the terminal's width."""
    text = " ".join(filter(None, sentences))
    wrapped = textwrap.fill(text, WIDTH, break_long_words=False, break_on_hyphens=False)
    return _piece(wrapped, markup(text))


def titled(title: str, text: str | None) -> str:
    """Return a command, settings or a table indented under its title, or "" if there is none."""
    if not text:
        return ""
    return lines(paragraph(title), _piece(textwrap.indent(text, "  "), markup(text, "pre")))


def lines(*parts: str | None, between: str = "\n") -> str:
    """Join the parts that are not empty."""
    kept = list(filter(None, parts))
    return _piece(between.join(kept), "\n".join(map(markup, kept)))


def sections(*parts: str | None) -> str:
    """Join the parts that are not empty, with blank lines between them."""
    return lines(*parts, between="\n\n")


def warnings(messages: Iterable[str]) -> str:
    """Return a paragraph for each warning."""
    return lines(*(paragraph(f"Warning: {message}") for message in messages))


def footer(record: Record) -> str:
    """Return the line that says what it takes to get the same answer again."""
    parts = {
        "roofcast": record.version,
        "calibration": record.calibration,
        record.engine: record.engine_version,
        "prices": record.price_date,
        "seed": record.seed,
    }
    return ", ".join(f"{label} {value}" for label, value in parts.items() if value is not None)


class Answer(Protocol):
    """A result that carries its warnings and what made it."""

    @property
    def warnings(self) -> Sequence[str]: ...

    @property
    def record(self) -> Record: ...


def _config_text(config: ConfigRead) -> str:
    """Say what --config read, as the options that would give the same."""
    words = [config.read["model"]] if "model" in config.read else []
    for key, value in config.read.items():
        if isinstance(value, bool):
            words.append(flag(key if value else f"no_{key}"))
        elif key != "model":
            words.append(f"{flag(key)} {round(value, 6) if isinstance(value, float) else value}")
    return lines(
        paragraph(f"Read from the {config.tool} config: {' '.join(words)}."),
        paragraph(f"Not modelled: {', '.join(config.unmodelled)}.") if config.unmodelled else None,
        paragraph(*config.notes) if config.notes else None,
    )


def report(result: Answer, *parts: str | None) -> str:
    """Return a result's sections, followed by any config, its warnings and its footer."""
    config = getattr(result, "config", None)
    read = config and _config_text(config)
    return sections(*parts, read, warnings(result.warnings), footer(result.record))


def printable(text: str) -> str:
    """Escape control characters, which in a name would reach the terminal as commands."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def csv_text(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    """Return these columns of the rows as CSV that is safe to open in a spreadsheet."""
    cells = [columns, *([row[column] for column in columns] for row in rows)]
    return as_csv(map(_inert, row) for row in cells).removesuffix("\n")


def _inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula, unless a quote goes before it."""
    if not isinstance(value, str):
        return value
    is_formula = value.lstrip().startswith(("=", "+", "-", "@")) and not value[1:].isdecimal()
    return f"'{printable(value)}" if is_formula else printable(value)
