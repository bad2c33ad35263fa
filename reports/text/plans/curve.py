"""The curve of speed against cost: the cheapest point at each speed, and each GPU type's ends."""

import math
from collections.abc import Iterator

from ....planners.serving.results import CurvePoint, Plan
from ...formatting import dollars, lines, milliseconds, paragraph, significant, table
from ..bills import instances_cell, price_lines
from ..terms import confidence_text
from .options import POOLS_KEY, layout_cells

_FEW_TYPES = 2  # With no more GPU types than this, every point is listed.


def curve_sections(plan: Plan) -> Iterator[str]:
    """Show the points that matter most. The JSON document has them all."""
    yield f"{plan.model}: {plan.traffic}"
    if not plan.curve:
        yield paragraph(plan.message)
        return
    by_type: dict[str, list[CurvePoint]] = {}
    for point in plan.curve:
        by_type.setdefault(point.gpu, []).append(point)
    cheapest = [point for point in plan.curve if point.is_cheapest]
    if len(by_type) <= _FEW_TYPES or not cheapest:
        for gpu, points in by_type.items():
            yield lines(f"The best layout of {gpu} at each speed:", _points_table(plan, points))
    else:
        yield lines("The cheapest deployment at each speed:", _points_table(plan, cheapest))
        yield lines("Each GPU type, at its most throughput and at its fastest:", _ends(by_type))
    shown = plan.curve if len(by_type) <= _FEW_TYPES else cheapest
    yield lines(*map(paragraph, price_lines(shown)))
    yield paragraph(
        _meaning(plan),
        POOLS_KEY if any(point.prefill_replicas for point in plan.curve) else "",
        "To size a service, add --rate and --tpot: 50 tokens/s is --tpot 20ms.",
    )


def curve_headline(plan: Plan) -> list[str]:
    """Headline the curve with its two ends."""
    points = plan.curve or []
    ends = [point for point in points if point.is_cheapest] or points
    slowest, fastest = (_point_text(ends[end]) for end in (0, -1))
    return [
        f"{plan.model}: speed against cost",
        f"For {plan.traffic}, the curve runs from {slowest} to {fastest}.",
        _meaning(plan),
    ]


def _point_text(point: CurvePoint) -> str:
    text = f"{significant(point.tokens_per_s_per_user)} tokens/s for each user on {point.gpu}"
    usd = point.usd_per_million_output_tokens
    return f"{text} (${dollars(usd)} for a million output tokens)" if usd else text


def _meaning(plan: Plan) -> str:
    dtypes = sorted({_dtypes(point) for point in plan.curve or ()})
    return (
        f"The weights and the KV cache are {' or '.join(dtypes)}. "
        "Tokens a second are output tokens, and a user's are one over the mean TPOT. Each point is "
        "a closed loop that keeps its GPUs busy, so a service with room for peaks costs more. "
        f"{confidence_text(plan.confidence)}"
    )


def _dtypes(point: CurvePoint) -> str:
    return f"{point.weight_dtype}/{point.kv_dtype}"


def _points_table(plan: Plan, points: list[CurvePoint]) -> str:
    dtypes_differ = len(set(map(_dtypes, plan.curve or ()))) > 1
    return table(
        {
            "tokens/s/user": significant(point.tokens_per_s_per_user),
            "tokens/s/GPU": significant(point.tokens_per_s_per_gpu),
            "$/M out": dollars(point.usd_per_million_output_tokens),
            **layout_cells(point),
            "instances": instances_cell(point),
            "users": point.concurrency,
            "p50 TTFT": milliseconds(point.ttft_ms["p50"]),
            "dtypes": _dtypes(point) if dtypes_differ else None,
        }
        for point in points
    )


def _ends(by_type: dict[str, list[CurvePoint]]) -> str:
    ordered = sorted(
        by_type.values(), key=lambda own: own[0].usd_per_million_output_tokens or math.inf
    )
    return table(
        {
            "GPU": fullest.gpu,
            "most tokens/s/GPU": significant(fullest.tokens_per_s_per_gpu),
            "$/M out": dollars(fullest.usd_per_million_output_tokens),
            "at tokens/s/user": significant(fullest.tokens_per_s_per_user),
            "most tokens/s/user": significant(fastest.tokens_per_s_per_user),
            "at $/M out": dollars(fastest.usd_per_million_output_tokens),
        }
        for fullest, fastest in ((own[0], own[-1]) for own in ordered)
    )
