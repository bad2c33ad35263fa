"""Prices a plan's first option at the clouds that it does not rent from."""

from ...estimators.memory.host import replica_needs
from ...models.hardware.bills import billed, cheapest_rental
from ...models.hardware.edits import base_device
from ...models.hardware.price_lists import PriceList
from ..serving.question import Question
from ..serving.results import CloudBill, PlanOption

_LARGE_CLOUDS = ("aws", "azure", "gcp")


def other_clouds(question: Question, best: PlanOption) -> list[CloudBill] | None:
    """Returns the bills of the other clouds that were named, or else of the large ones.

    A cloud that cannot hold the same deployment has none. Its best plan may be another.
    """
    price_list = question.space.price_list
    if not price_list.instances:
        if question.space.prices or not best.usd_per_hour:
            return None
        price_list = PriceList(clouds=_LARGE_CLOUDS)
    design = best._outlook.candidate.design
    device = design.config.device
    if best.prefill_gpu or base_device(device).id not in price_list.gpus:
        return []
    counts = best.replicas, best.prefill_replicas
    pools = [(replica_needs(p.config), n) for p, n in zip(design.pools, counts, strict=False)]
    prices = price_list.choices(device)
    found = (
        cheapest_rental([price for price in prices if price.cloud == cloud], device, pools)
        for cloud in dict.fromkeys(price.cloud for price in prices if price.cloud != best.cloud)
    )
    bills = (CloudBill(rental.usd_per_hour, **billed(rental)) for rental in found if rental)
    return sorted(bills, key=lambda bill: bill.usd_per_hour)
