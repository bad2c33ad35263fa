"""The printed words for keys that several results share, and the sentences that they share."""

import re
from collections.abc import Sequence
from dataclasses import fields
from textwrap import indent, wrap
from typing import TYPE_CHECKING

from ...models.base.errors import flag
from ...models.base.shipped import shipped_toml
from ...models.llm.blocks import ParallelConfig
from ..formatting import dollars, lines, listing, table, titled

if TYPE_CHECKING:  # `roofcast memory` imports this module, and must start quickly
    from ...estimators.intervals import Certainty
    from ...models.hardware.edits import RoofSensitivity

TERMS: dict[str, dict[str, str]] = shipped_toml("terms.toml")
"""For each kind of key, such as `request_phases`, the words that are printed for it."""

HOURS_A_MONTH = 730


def memory_part(part: str) -> str:
    """Return the words for a part of a GPU's memory."""
    return TERMS["memory_parts"].get(part, part)


def bottleneck(bound_by: str) -> str:
    """Return the words for a result's `bound_by`, which is a resource or the name of an option."""
    return TERMS["bottlenecks"].get(bound_by, f"the {flag(bound_by)} limit")


def layout_text(result: object) -> str:
    """Name the layout of a result that has each degree as a key, or nothing if it has no `tp`."""
    degrees = {each.name: getattr(result, each.name) for each in fields(ParallelConfig)}
    return str(ParallelConfig(**degrees)) if degrees["tp"] else ""


def certainty_text(certainty: "Certainty", confidence: float | None = None) -> str:
    """Say how sure the step times are and, given a `confidence`, what the figures stand for."""
    low, high = certainty.step_time_interval
    kind = "90% interval"
    if certainty.unchecked:
        kind = f"an assumed range: no measurement covers {' or '.join(certainty.unchecked)}"
    text = (
        f"Steps take {low:.2f} to {high:.2f} times the middle estimate ({kind}), "
        f"{TERMS['bases'][certainty.basis]}, with the overheads of {certainty.overheads_from}."
    )
    return text if confidence is None else f"{text} {confidence_text(confidence)}"


def confidence_text(confidence: float) -> str:
    """Say which step times a result's figures are for."""
    if confidence == 50:
        return "These figures are for the middle."
    return f"These figures are for steps that real ones beat with a chance of {confidence:g}%."


def sensitivity_text(roofs: "list[RoofSensitivity] | None") -> str:
    """Show how the figures change when each resource is scaled. The first matters most."""
    if not roofs:
        return ""
    rows = (
        {f"{roof.factor:g} times the": TERMS["roofs"][roof.name]}
        | {TERMS["figures"][key]: f"{change:+z.1%}" for key, change in roof.changes.items()}
        for roof in roofs
    )
    return lines(table(rows), f"It is most sensitive to the {TERMS['roofs'][roofs[0].name]}.")


def remedies_text(
    rows: list[tuple[str, str, str]], edits: Sequence[str] = (), goal: str = "fit"
) -> str:
    """List changes that would make a job fit, each with its cost, any caveat, and any edit."""
    text = listing(rows)
    if any(edits):
        pairs = zip(text.split("\n"), edits, strict=True)
        text = "\n".join(f"{row}\n{indent(edit, '    ')}".rstrip() for row, edit in pairs)
    return titled(f"Any one of these would {goal}:", text)


def edit_text(diff: str | None, note: str | None) -> str:
    """Show each file of a diff with its changed lines, and then what else to do."""
    kept = (line for line in (diff or "").splitlines() if not re.match(r"@@|\\|--- .*\t$", line))
    shown = [re.sub(r"^\+\+\+ (.*)\t$", r"in \1:", line) for line in kept]
    return "\n".join([*shown, *wrap(note or "", 90)])


def cost_clause(usd: float | None) -> str:
    """Return ", for $12.30" to end a sentence with, or nothing if no price is known."""
    return f", for ${dollars(usd)}" if usd else ""


def hourly_cost_clause(usd_per_hour: float | None) -> str:
    """Return the same clause for a price by the hour, with what a month would cost."""
    if not usd_per_hour:
        return ""
    return f"{cost_clause(usd_per_hour)} an hour (${usd_per_hour * HOURS_A_MONTH:,.0f} a month)"


def chance_text(chance: float) -> str:
    """Show a chance in whole percent. Too few runs were measured to tell more near 0 and 1."""
    if chance < 0.01:
        return "under 1%"
    return "over 99%" if chance > 0.99 else f"{chance:.0%}"


def tiling_text(gemm_tile: str, split_k: int | None) -> str:
    """Name a GEMM's tile, with the splits of its inner side if it has any."""
    return gemm_tile if split_k == 1 else f"{gemm_tile}, split {split_k}"
