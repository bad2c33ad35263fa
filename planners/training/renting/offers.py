"""What a training job can rent of one type of GPU: each number of them, on each type of instance.

An instance's GPUs make a node, and its memory is that node's host memory.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ....models.base.errors import InputError, flag
from ....models.base.settings import build
from ....models.base.units import gib
from ....models.hardware.bills import Rental, host_bytes
from ....models.hardware.devices import Device, load_device
from ....models.hardware.edits import Hardware
from ....models.hardware.mig import is_slice
from ....models.hardware.prices import Price
from ....models.training.cluster import MAX_GPUS
from ....models.training.defaults import Options, ranks_within
from ....models.training.stages import divisors
from ..question import Question

# Assumed, for each GPU of an instance that is only a part of a node: Ethernet of 25 Gb/s.
_PART_NODE_GB_S = 3.125
# GPUs are added while each has so many of a step's tokens. Llama 3's 16,384 each had twice that.
_MIN_GPU_TOKENS = 512
_MAX_STEP_TOKENS = 2**22  # of a batch that grows with the GPUs
_MIN_STEPS = 100  # that such a batch leaves to a run
_AMPLE_BYTES = 48  # for each parameter: three times what mixed-precision Adam keeps


class Offer(NamedTuple):
    """So many GPUs of one type, and their rent, which is None if they have no price."""

    gpu: str  # as a scenario names it
    device: Device
    gpus: int
    rental: Rental | None

    @property
    def instance(self) -> Price | None:
        """The type of instance, if whole ones are rented."""
        return self.rental.price if self.rental and self.rental.price.instance else None

    @property
    def host_bytes(self) -> float:
        """The memory of one instance. At a plain price for GPUs, any can be had."""
        return host_bytes(self.instance, self.device) if self.instance else math.inf

    def chosen(self, values: Options) -> Options:
        """Return the job's options on this offer. Those that the user gave stay."""
        chosen = {**values, "gpu": self.gpu, "gpus": self.gpus}
        if steps := chosen.pop("accumulation_steps", None):
            chosen |= _accumulated(chosen, steps)
        if not (price := self.instance):
            return chosen
        nodes: dict[str, float] = {"gpus_per_node": price.gpus, "host_memory": self.host_bytes}
        if price.gpus < self.device.gpus_per_node:
            nodes["network_gb_s"] = min(self.device.network_gb_s, _PART_NODE_GB_S)
        as_sold = replace(price, gpus=price.gpus // values.get("split_gpu", 1))
        return {**nodes, **chosen, "price": as_sold}


def _accumulated(values: Options, steps: int) -> dict[str, int]:
    """Return the ranks and the batch of a job in which each rank runs so many micro-batches."""
    dp = values.get("dp") or ranks_within(values)
    sequences = values["batch"] * steps * dp
    if values.get("global_batch", sequences) != sequences:
        raise InputError(
            f"--accumulation-steps {steps} makes a batch of {sequences:,} on {dp:,} ranks, and "
            f"--global-batch is {values['global_batch']:,}. Drop one."
        )
    return {"dp": dp, "global_batch": sequences}


def offers_of(question: Question, gpu: str) -> list[Offer]:
    """List the ways to rent one type of GPU, from the fewest GPUs."""
    values = question.values
    device = build(Hardware, values).edited(load_device(gpu))
    prices: Sequence[Price | None] = question.price_list.choices(device, values.get("price"))
    instances = [price for price in prices if price and price.instance]
    offers = []
    for price in _useful_instances(instances, device, values) or prices or [None]:
        node_gpus = values.get("gpus_per_node", device.gpus_per_node)
        unit_gpus = price.gpus if price else 1
        if price and price.instance:
            node_gpus = unit_gpus = values.get("gpus_per_node", price.gpus)
        for gpus in _counts(question, device, node_gpus):
            rental = Rental(price, math.ceil(gpus / unit_gpus)) if price else None
            offers.append(Offer(gpu, device, gpus, rental))
    return sorted(offers, key=lambda offer: offer.gpus)


def _useful_instances(prices: list[Price], device: Device, values: Options) -> list[Price]:
    """Keep those that hold the user's node, unless a cheaper one of that size has the memory."""
    sizes: dict[str, tuple[Callable[[Price], float], Callable[[float], str]]] = {
        "gpus_per_node": (lambda price: price.gpus, str),
        "host_memory": (lambda price: host_bytes(price, device), gib),
    }
    for key, (size, text) in sizes.items():
        if prices and values.get(key, 0) > (largest := max(map(size, prices))):
            raise InputError(
                f"{flag(key)} is {text(values[key])}, and the largest instance has "
                f"{text(largest)}. Lower it, or name another --cloud or --gpu."
            )
        prices = [price for price in prices if size(price) >= values.get(key, 0)]
    useful: list[Price] = []
    for price in sorted(prices, key=lambda price: price.usd_per_hour):
        alike = (host_bytes(each, device) for each in useful if each.gpus == price.gpus)
        if host_bytes(price, device) > max(alike, default=0):
            useful.append(price)
    return useful


def is_rented_singly(question: Question, device: Device) -> bool:
    """Whether a GPU is sold one to a machine, and the user has not said that they have several."""
    is_known = question.are_gpus_named or "network_gb_s" in question.values
    return device.gpus_per_node == 1 and not is_known


def _counts(question: Question, device: Device, node_gpus: int) -> list[int]:
    """Return the numbers of GPUs to try: a power of two within a node, and then whole nodes.

    Nodes come in powers of two, times any odd factor that the batch or the user's degrees have.
    """
    values = question.values
    if "gpus" in values:
        if values["gpus"] > 1 and is_rented_singly(question, device):
            raise InputError(
                f"{device.id} is rented singly. If you have several, name it as --gpu."
            )
        return [values["gpus"]]
    if is_slice(device) or is_rented_singly(question, device):
        return [1]
    degrees = math.prod(values.get(key, 1) for key in ("dp", "tp", "pp", "cp"))
    sequences = values.get("global_batch", 1)
    busy = sequences * max(values["context"] / _MIN_GPU_TOKENS, 1)
    if steps := values.get("accumulation_steps"):
        step_tokens = min(_MAX_STEP_TOKENS, (question.campaign.tokens or math.inf) / _MIN_STEPS)
        busy = degrees * step_tokens / (steps * values["batch"] * values["context"])
    most = max(
        busy,
        _AMPLE_BYTES * question.planner.model.parameters / device.memory_bytes,
        math.lcm(degrees, node_gpus, values.get("ep", 1)),
    )
    powers = [2**n for n in range(MAX_GPUS.bit_length())]
    odd = [n for n in divisors(sequences * degrees) if n % 2]
    counts = {node_gpus * factor * power for factor in odd for power in powers}
    counts |= {degrees * power for power in powers if power == 1 or degrees * power < node_gpus}
    return sorted(n for n in counts if n % degrees == 0 and n <= min(most, MAX_GPUS))
