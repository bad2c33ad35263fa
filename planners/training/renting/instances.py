"""Chooses the instances on which a training job costs least for each step.

An instance's GPUs make a node, and its memory is that node's host memory. So each size of instance
is a search of its own, and a dearer one of the same size is tried only for its memory.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ....models.base.errors import InputError, flag
from ....models.base.settings import build
from ....models.base.units import gib
from ....models.hardware.bills import Rental, host_bytes
from ....models.hardware.devices import Device, load_device
from ....models.hardware.edits import Hardware
from ....models.hardware.price_lists import PriceList
from ....models.hardware.prices import Price
from ....models.training.defaults import Options
from ....models.training.passes import sequence_flops
from ..question import Question
from ..refusals import startable_search
from .choice import Choice

# Assumed, for each GPU of an instance that is only a part of a node: Ethernet of 25 Gb/s.
_PART_NODE_GB_S = 3.125
_CLEARLY_LESS = 0.999  # Lists round their prices, so a smaller difference decides nothing.


class Offer(NamedTuple):
    """One instance type, and as many of it as the job takes."""

    gpu: str
    device: Device
    rental: Rental

    @property
    def host_bytes(self) -> float:
        """The memory of one instance."""
        return host_bytes(self.rental.price, self.device)

    def nodes(self, values: Options) -> Options:
        """Return the job's options on these instances. Those that the user gave stay."""
        price = self.rental.price
        own: dict[str, float] = {"gpus_per_node": price.gpus, "host_memory": self.host_bytes}
        if price.gpus < self.device.gpus_per_node:
            own["network_gb_s"] = min(self.device.network_gb_s, _PART_NODE_GB_S)
        return {**own, **values, "gpu": self.gpu}


def instance_offers(values: Options, price_list: PriceList) -> list[Offer]:
    """List the instance types of --gpu, or of all the clouds' GPUs. A plain price has none."""
    offers = []
    for gpu in [values["gpu"]] if "gpu" in values else price_list.gpus:
        device = build(Hardware, values).edited(load_device(gpu))
        prices = price_list.choices(device, values.get("price"))
        offers += [Offer(gpu, device, _rental(each, values)) for each in prices if each.instance]
    if offers and values.get("other_gpus"):
        raise InputError(
            "--other-gpus needs a second kind of node, and one type of instance is rented. "
            "Drop it, or --cloud."
        )
    sizes: dict[str, tuple[list[float], Callable[[float], str]]] = {
        "gpus_per_node": ([each.rental.price.gpus for each in offers], str),
        "host_memory": ([each.host_bytes for each in offers], gib),
    }
    for key, (has, text) in sizes.items():
        if offers and values.get(key, 0) > max(has):
            raise InputError(
                f"{flag(key)} is {text(values[key])}, and the largest instance has "
                f"{text(max(has))}. Lower it, or name another --cloud or --gpu."
            )
    return [
        each
        for each in offers
        if each.rental.price.gpus >= values.get("gpus_per_node", 0)
        and each.host_bytes >= values.get("host_memory", 0)
    ]


def _rental(price: Price, values: Options) -> Rental:
    return Rental(price, math.ceil(values["gpus"] / values.get("gpus_per_node", price.gpus)))


def cheapest_choice(question: Question, offers: list[Offer]) -> Choice:
    """Return the choice with the cheapest step or, if nothing fits, that with the most memory."""
    values = question.values

    def usd_per_flop(offer: Offer) -> float:
        peak = offer.device.flops_per_s(values.get("dtype", "bf16"))
        return offer.rental.usd_per_hour / 3600 / (int(values["gpus"]) * peak)

    tried: list[tuple[Offer, Choice]] = []
    errors = []
    best = None
    for offer in sorted(
        offers, key=lambda each: (float(f"{usd_per_flop(each):.3g}"), each.rental.units)
    ):
        if best and usd_per_flop(offer) * _least_flops(best) >= best.usd_per_step:
            break
        if any(_is_as_good(*each, offer) for each in tried):
            continue
        try:
            search = startable_search(question, offer.nodes(values))
        except InputError as error:  # This GPU lacks the dtype, or these nodes take no layout.
            errors.append(error)
            continue
        price = offer.rental.price
        as_sold = replace(price, gpus=price.gpus // values.get("split_gpu", 1))
        chosen = {**values, "gpu": offer.gpu, "price": as_sold}
        choice = Choice(chosen, search, [offer.rental], search.fastest())
        tried.append((offer, choice))
        if choice.usd_per_step < _CLEARLY_LESS * (best.usd_per_step if best else math.inf):
            best = choice
    if not tried:
        raise errors[0]
    return best or max(tried, key=lambda each: (each[0].device.memory_mib, each[0].host_bytes))[1]


def _least_flops(choice: Choice) -> float:
    """Return the FLOPs that a step takes in any layout, which bound its time at a GPU's peak."""
    job = choice.found[0].job
    forward, backward = sequence_flops(choice.search.model, job)
    return float((job.global_batch or 0) * (forward + backward * job.has_backward))


def _is_as_good(own: Offer, tried: Choice, offer: Offer) -> bool:
    """Whether a choice has an offer's nodes at no more cost, and would not gain from its memory."""
    gpus = tried.search.gpus
    is_alike = own.gpu == offer.gpu and min(own.rental.price.gpus, gpus) == min(
        offer.rental.price.gpus, gpus
    )
    nearest = None if tried.found else tried.search.nearest
    lacks_memory = tried.search.short_of_host or (nearest and "host" in nearest.shortages)
    has_memory = own.host_bytes >= offer.host_bytes or not lacks_memory
    return (
        is_alike
        and has_memory
        and own.rental.usd_per_hour * _CLEARLY_LESS <= offer.rental.usd_per_hour
    )
