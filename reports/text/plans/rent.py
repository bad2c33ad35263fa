"""What a plan's first option costs at other clouds, and how much of it to reserve."""

from itertools import groupby

from ....models.base.units import plural
from ....planners.serving.results import Plan, Reservation
from ...formatting import dollars, lines, listing, paragraph, significant, table
from ..bills import instances_text, price_lines

_MOST_SPANS = 24  # A trace with more is shown as the hours at each size.
_LOADS = {
    "day": "an assumed working day whose peak is the planned load (give your own with --load)",
    "levels": "the day that --load gives",
    "trace": "the trace's own hours, each sized to meet the targets by itself",
}


def clouds_text(plan: Plan) -> str:
    """Give the other instances' prices and clouds' bills, or say that the prices are medians."""
    best, *others = plan.options
    bills = plan.other_clouds
    if best.instance:
        elsewhere = (
            f"At {bill.cloud} the same deployment costs ${dollars(bill.usd_per_hour)} an hour, on "
            f"{bill.instances} x {bill.instance}{' (spot)' * bool(bill.spot)}."
            for bill in bills or ()
        )
        rents = (
            f"Option {place} rents {instances_text(option)}."
            for place, option in enumerate(others, 2)
            if option.instance != best.instance
        )
        return paragraph(*elsewhere, *rents)
    if bills is None:
        return ""
    costs = ", ".join(f"${dollars(bill.usd_per_hour)} at {bill.cloud}" for bill in bills)
    return paragraph(
        "These prices are medians over GPU clouds.",
        f"At the large clouds' list prices, an hour of the first option costs {costs}."
        if bills
        else "The large clouds' list prices differ, and are mostly higher.",
        "Add --cloud aws, azure or gcp to plan for their instances.",
    )


def reservation_text(plan: Plan) -> str:
    """Say what to reserve, compare its cost with both extremes, and show the need by the hour."""
    if not (found := plan.reservation):
        return ""
    other = f"option {found.option + 1} has the cheapest day: " * bool(found.option)
    reserve = f"reserve {found.reserved_gpus:,} x {found.gpu}"
    if not found.reserved_gpus:
        reserve = "reserve nothing"
    elif found.instance:
        reserve += f" ({found.reserved_instances} x {found.cloud} {found.instance})"
    more = f"up to {found.on_demand_gpus:,} {'more' if found.reserved_gpus else f'x {found.gpu}'}"
    is_other = found.instance != plan.options[found.option].instance
    costs = {
        "this split": found.usd_per_day,
        "all reserved": found.all_reserved_usd_per_day,
        "all on demand, as needed": found.all_on_demand_usd_per_day,
    }
    return lines(
        paragraph(
            f"With {found.discount:g}% off for reserving, {other}{reserve} and rent "
            f"{more if found.on_demand_gpus else 'none'} on demand.",
            f"That is for {_LOADS[found.load]}. On-demand GPUs must be had, and started, before "
            "their hour begins.",
            *(
                f"Another instance follows the load better: {p}"
                for p in price_lines([found] * is_other)
            ),
        ),
        listing((name, f"${dollars(usd)} a day") for name, usd in costs.items()),
        _periods_table(found),
    )


def _periods_table(found: Reservation) -> str:
    """Join neighbouring hours of one size, or if that leaves too many rows, all of one size."""
    spans = [list(own) for _, own in groupby(found.periods, lambda period: period.gpus)]
    labels = [f"{own[0].hour} to {own[-1].hour + 1}" for own in spans]
    if len(spans) > _MOST_SPANS:
        ordered = sorted(found.periods, key=lambda period: period.gpus)
        spans = [list(own) for _, own in groupby(ordered, lambda period: period.gpus)]
        labels = [f"{plural(len(own), 'hour')} in all" for own in spans]
    has_idle = any(period.rented_gpus > period.gpus for period in found.periods)
    return table(
        {
            "hours": label,
            "most requests/s": significant(max(period.request_rate_per_s for period in own)),
            "GPUs": own[0].gpus,
            "paid for": max(own[0].rented_gpus, found.reserved_gpus) if has_idle else None,
            "on demand": max(own[0].rented_gpus - found.reserved_gpus, 0),
        }
        for label, own in zip(labels, spans, strict=True)
    )
