"""A mix of GPU types: its members, the prompts that each takes, and their commands."""

from collections.abc import Iterator
from itertools import groupby

from ....estimators.intervals import least_certain
from ....planners.serving.results import GpuMix, MixMember
from ...formatting import dollars, lines, paragraph, table, titled
from ..bills import instances_cell, price_lines
from ..terms import bottleneck, certainty_text
from .launch import context_cap
from .options import latency_cells


def mix_certainty(mix: GpuMix) -> str:
    """Say how sure the step times of the least sure member are."""
    return certainty_text(least_certain([member.certainty for member in mix.members]))


def mix_sections(mix: GpuMix, rank: str) -> Iterator[str]:
    """Show the members and how to start each, or say that no mix is cheaper."""
    if mix.saving == 0:
        yield "No mix of GPU types is cheaper than the first option."
        return
    members = table(
        {
            "GPUs": f"{member.gpus} x {member.gpu}",
            "TP": member.tp,
            "instances": instances_cell(member),
            "$/hour": dollars(member.usd_per_hour),
            "requests": f"{member.request_share:.0%}",
            **latency_cells(member, rank),
            "bound by": bottleneck(member.bound_by),
        }
        for member in mix.members
    )
    saving = f", {mix.saving:.0%} less than the first option" if mix.saving else ""
    yield lines(f"The cheapest mix costs ${dollars(mix.usd_per_hour)} an hour{saving}:", members)
    yield lines(*map(paragraph, price_lines(mix.members)))
    yield paragraph("For its least sure GPU:", mix_certainty(mix))
    for member in mix.members:
        title = f"The {member.gpu} replicas take {_routed_prompts(member)}. Start each with:"
        yield lines(titled(title, member.command), context_cap(member))
    yield paragraph(*dict.fromkeys(note for member in mix.members for note in member.launch_notes))


def _routed_prompts(member: MixMember) -> str:
    """Say which prompts a member gets. Neighbouring lengths with the same share are joined."""
    spans = []
    start = 1.0
    for share, buckets in groupby(member.takes, key=lambda pair: pair[1]):
        end = list(buckets)[-1][0]
        lengths = "tokens or more" if end == member.takes[-1][0] else f"to {end:,.0f} tokens"
        if share > 0:
            part = "all" if share == 1 else f"{share:.0%} of"
            spans.append(f"{part} prompts of {start:,.0f} {lengths}")
        start = end + 1
    return ", and ".join(spans)
