"""A result's text as HTML, so that both say the same. Everything in it is escaped."""

from functools import partial
from html import escape

from .formatting import Block, Paragraph, Parts, Table, printable

# Scoped, and in the colours of its surroundings, since a notebook shows it among other things.
STYLE = """
.roofcast p { margin: .7em 0; max-width: 50em; white-space: pre-line; overflow-wrap: anywhere }
.roofcast pre { margin: .5em 0; padding: .6em .8em; background: #8881; border-radius: 4px;
  white-space: pre-wrap; overflow-wrap: anywhere; font-size: .85em }
.roofcast .rows { overflow-x: auto; margin: .9em 0 }
.roofcast table { border-collapse: collapse; margin: 0; table-layout: auto;
  font-variant-numeric: tabular-nums }
.roofcast th, .roofcast td { padding: .25em .6em; text-align: right; white-space: nowrap;
  vertical-align: top; border-bottom: 1px solid #8884 }
.roofcast .left { text-align: left }
.roofcast .long { white-space: normal; min-width: 11em }
"""
_LONG_CELL = 24  # characters, from which a cell may wrap


def safe(text: str) -> str:
    """Escape text for HTML, control characters included."""
    return escape(printable(text))


def _cell(tag: str, text: str, is_left: bool) -> str:
    classes = "left" if is_left else "right"
    if len(text) > _LONG_CELL:
        classes += " long"
    return f'<{tag} class="{classes}">{safe(text)}</{tag}>'


def _table(table: Table) -> str:
    def row(tag: str, cells: list[str]) -> str:
        return f"<tr>{''.join(map(partial(_cell, tag), cells, table.is_left))}</tr>"

    head = f"<thead>{row('th', table.header)}</thead>" if table.header else ""
    body = "\n".join(row("td", cells) for cells in table.rows)
    return f'<div class="rows"><table>{head}<tbody>{body}</tbody></table></div>'


def markup(part: str) -> str:
    """Return a piece of text from `formatting.py` as the HTML elements that suit it."""
    match part:
        case Parts():
            return "\n".join(map(markup, part.parts))
        case Table():
            return _table(part)
        case Block(inner=Table() as table):
            return _table(table)
        case Block():
            return f"<pre>{safe(part.inner)}</pre>"
        case Paragraph():
            return f"<p>{safe(part.unwrapped)}</p>"
    return f"<p>{safe(part)}</p>"


def fragment(text: str) -> str:
    """Return styled HTML. Its classes keep Jupyter from reading two dollar signs as a formula."""
    classes = "roofcast tex2jax_ignore mathjax_ignore"
    return f'<style>{STYLE}</style><div class="{classes}">{markup(text)}</div>'
