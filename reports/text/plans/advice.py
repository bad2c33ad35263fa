"""What a change to the question would save, and the load from which renting beats a hosted API."""

from ....models.base.units import plural
from ....models.hardware.bills import Billed
from ....planners.serving.results import BreakEven, Plan, Saving
from ...formatting import dollars, listing, paragraph, significant, titled
from ..bills import instances_cell
from .options import rate_text


def savings_text(plan: Plan) -> str:
    """List each change with the flags that ask for it, or nothing if none saves anything."""
    rows = [(saving.flags, *_gain(saving), saving.caveat or "") for saving in plan.savings or ()]
    gain = "take more" if plan.ranked_by == "rate" else "cost less"
    return titled(f"With one of these lines added, it would {gain}:", listing(rows))


def _gain(saving: Saving) -> tuple[str, str]:
    if saving.request_rate_per_s:
        return f"{saving.share:.0%} more", f"{rate_text(saving.request_rate_per_s)} requests/s"
    cost = f", ${dollars(saving.usd_per_hour)}/h" if saving.usd_per_hour else ""
    return f"{saving.share:.0%} less", f"{plural(saving.gpus, 'GPU')}{_on(saving)}{cost}"


def _on(bill: Billed) -> str:
    return f" in {instances_cell(bill)}" if bill.instance else ""


def break_even_text(plan: Plan) -> str:
    """Compare the hosted API with the first option, and then with renting at any load."""
    if not (found := plan.break_even):
        return ""
    prices = found.api_usd_per_million_input_tokens, found.api_usd_per_million_output_tokens
    price = "${} for a million tokens in and ${} out".format(*map(dollars, prices))
    if prices[0] == prices[1]:
        price = f"${dollars(prices[0])} for a million tokens"
    own_usd, api_usd = plan.options[0].usd_per_hour, found.api_usd_per_hour
    if not own_usd:
        return paragraph(f"The hosted API costs {price}.", _any_load(found))
    verdict = f"which is less than the first option's ${dollars(own_usd)}"
    if own_usd <= api_usd:
        verdict = (
            f"so the first option is cheaper if the mean load, round the clock, is over "
            f"{own_usd / api_usd:.0%} of this"
        )
    bill = f"At {price}, the hosted API costs ${dollars(api_usd)} an hour at this load, {verdict}."
    return paragraph(bill, _any_load(found))


def _any_load(found: BreakEven) -> str:
    if found.request_rate_per_s:
        return (
            f"Renting breaks even at a steady {significant(found.request_rate_per_s)} requests/s, "
            f"on {found.gpus} x {found.gpu}{_on(found)} "
            f"(${dollars(found.usd_per_hour)} an hour)."
        )
    capped = " that the GPUs allowed can take" if found.is_capped else ""
    return f"The API is cheaper at any load{capped}."
