"""The words for what a result rents: its instances, their price, and what of them lies idle."""

from collections.abc import Iterable, Iterator

from ...models.base.units import plural
from ...models.hardware.bills import Billed
from ..formatting import dollars


def instances_cell(bill: Billed) -> str | None:
    """Name the instances in a few words, or return None at a plain price for GPUs."""
    if not bill.instance:
        return None
    return f"{bill.instances} x {bill.cloud} {bill.instance}{' spot' * bool(bill.spot)}"


def instances_text(bill: Billed) -> str:
    """Name the instances, with their region, their price and its date."""
    where = f"{bill.cloud}, {bill.region}" if bill.region else bill.cloud
    each = " each" * (bill.instances != 1)
    kind = "spot" if bill.spot else "on-demand"
    dated = "undated" if bill.price_date == "undated" else f"as of {bill.price_date}"
    return (
        f"{bill.instances} x {bill.instance} ({where}), at ${dollars(bill.instance_usd_per_hour)} "
        f"an hour{each} ({kind}, {dated})"
    )


def rent_sentences(bill: Billed, used_gpus: int, unit: str = "GPU") -> Iterator[str]:
    """Say what is rented, and how much of it is paid for without being used."""
    if not (bill.instances and bill.instance_gpus):
        return
    yield f"It rents {instances_text(bill)}."
    rented = bill.instances * bill.instance_gpus
    if idle := rented - used_gpus:
        verb = "is" if idle == 1 else "are"
        yield f"Of the {plural(rented, unit)} rented, {idle:,} {verb} idle and paid for."


def price_lines(bills: Iterable[Billed]) -> list[str]:
    """Give the region and the price of each instance type among some bills."""
    by_type = {(bill.cloud, bill.instance, bill.spot): bill for bill in bills if bill.instance}
    return [
        instances_text(bill).partition(" x ")[2].replace(" each (", " (") + "."
        for bill in by_type.values()
    ]
