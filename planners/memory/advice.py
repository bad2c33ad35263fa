"""A job on a GPU and its node: the largest sizes that fit both, and changes that would."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from ...models.base.errors import InputError
from ...models.base.settings import build
from ...models.base.units import GIB, MOST_TOKENS
from ...models.hardware.devices import Device, catalogue
from ...models.hardware.prices import PriceList
from ...models.hardware.tiers import load_tier
from ...models.llm.architecture import Architecture
from ...models.records.calibration import Calibration
from ...models.scenarios.options import parse_options
from ...models.serving.placement import Placement
from ...models.training.job import MAX_MICRO_BATCH
from ...models.training.stages import divisors
from ..search import first_passing
from .change_ladders import Options
from .changes import Change, smallest_changes
from .inference import inference_needs
from .model import MemoryModel, PeakMemory
from .node_tiers import TIER_SIZE_OPTIONS, Shortage, shortages
from .training import TrainingNeeds


def cheapest_gpu(fitting: Callable[[Device], PeakMemory | None], above: Device) -> list[Change]:
    """The cheapest larger GPU, of those that `plan` considers, on which the job fits.

    `fitting` gives what the job needs on a GPU, or None unless it fits there safely.
    """
    prices = {
        d: price for d in catalogue().values() if d.plan_default and (price := PriceList().of(d))
    }
    for device in sorted(prices, key=lambda device: prices[device].usd_per_hour):
        if device.memory_bytes > above.memory_bytes and (need := fitting(device)):
            return [Change({"gpu": device.id}, f"--gpu {device.id}", round(need.peak_bytes), False)]
    return []


def _largest(
    high_bytes: Callable[[int], float], capacity_bytes: float, start: int, limit: int
) -> int:
    """The largest size that fits, or 0. Memory is nearly linear, so secants land beside it."""
    (a, at_a), (b, at_b) = (start, high_bytes(start)), (2 * start, high_bytes(2 * start))
    for _ in range(4):
        if at_a == at_b:
            break
        guess = min(max(int(b + (capacity_bytes - at_b) * (b - a) / (at_b - at_a)), 1), limit)
        (a, at_a), (b, at_b) = (b, at_b), (guess, high_bytes(guess))
    too_large = first_passing(lambda size: high_bytes(size) > capacity_bytes, 1, limit, b + 1)
    return limit if too_large is None else too_large - 1


def job_needs(
    model: Architecture, options: Mapping[str, Any], calibration: Calibration, device: Device | None
) -> MemoryModel:
    """Return the memory model of the training or inference job that the options describe."""
    if "train" in options:
        return TrainingNeeds(model, options, calibration, device)
    return inference_needs(model, options, calibration, device)


class Sized(NamedTuple):
    """A job on one kind of GPU, with what its node must hold."""

    needs: MemoryModel
    tier_bytes: dict[str, float]
    shortages: list[Shortage]

    @property
    def need(self) -> PeakMemory:
        """What each GPU needs at the job's own batch and context."""
        return self.needs.at(self.needs.batch, self.needs.context)


def size_job(
    model: Architecture, options: Options, calibration: Calibration, device: Device | None
) -> Sized:
    """Size a job, and what it offloads. A tier of no stated size has the usual one."""
    needs = job_needs(model, options, calibration, device)
    usual_gpus = device.gpus_per_node if device else Device.gpus_per_node
    node_gpus = min(needs.gpus, options.get("gpus_per_node") or usual_gpus)
    placement = build(Placement, options)
    if isinstance(needs, TrainingNeeds):
        needed = needs.tier_bytes(node_gpus)
    else:
        offloaded_bytes = needs.facts()["offloaded_bytes"]
        needed = {placement.offload_tier: offloaded_bytes * node_gpus} if offloaded_bytes else {}
    if device is None:
        return Sized(needs, needed, [])
    capacities = {
        tier: options.get(TIER_SIZE_OPTIONS.get(tier, ""))
        or load_tier(tier, device, placement.tiers).free_bytes
        for tier in needed
    }
    return Sized(needs, needed, shortages(needed, capacities))


class Advisor:
    """Finds the largest batch and context that fit a GPU and its node, and changes that would."""

    def __init__(
        self,
        model: Architecture,
        options: Options,
        calibration: Calibration,
        device: Device,
        sized: Sized,
    ) -> None:
        self._model = model
        self._options = options
        self._calibration = calibration
        self._device = device
        self._sized = sized

    def _changed(self, changed: Options, device: Device) -> Sized:
        options = {**self._options, **parse_options(changed)}
        return size_job(self._model, options, self._calibration, device)

    def _fitting(self, changed: Options, device: Device | None = None) -> PeakMemory | None:
        """What the changed job needs, if it fits safely and can be set up as it was sized."""
        device = device or self._device
        try:
            other = self._changed(changed, device)
        except InputError:  # the model, the framework or the GPU does not take the change
            return None
        options = {**self._options, **changed}
        sequences = other.needs.batch * options.get("dp", 1)
        is_uneven = options.get("global_batch", sequences) % sequences
        if is_uneven and changed.keys() & {"batch", "dp"}:
            return None
        if not set(other.needs.omissions) <= set(self._sized.needs.omissions):
            return None
        need = other.need
        return need if need.high_bytes <= device.memory_bytes and not other.shortages else None

    def _within_tiers(self, key: str, most: int, multiple: int) -> int:
        """Lower a size that the GPU holds until its node holds what it offloads."""

        def is_short(count: int) -> bool:
            return bool(self._changed({key: count * multiple}, self._device).shortages)

        first_short = first_passing(is_short, 1, most // multiple, most // multiple)
        return most if first_short is None else (first_short - 1) * multiple

    def largest(self) -> dict[str, int]:
        """Return the largest batch and context that fit safely, each with the other as given."""
        needs = self._sized.needs
        capacity_bytes = self._device.memory_bytes
        most_batch = self._options.get("global_batch", MAX_MICRO_BATCH) // self._options.get(
            "dp", 1
        )
        most_context = max(self._model.context or MOST_TOKENS, needs.context)
        batch = _largest(
            lambda n: needs.at(n, needs.context).high_bytes, capacity_bytes, needs.batch, most_batch
        )
        context = _largest(
            lambda n: needs.at(needs.batch, n).high_bytes,
            capacity_bytes,
            needs.context,
            most_context,
        )
        context -= context % needs.context_multiple
        if self._sized.tier_bytes:
            batch = batch and self._within_tiers("batch", batch, 1)
            context = context and self._within_tiers("context", context, needs.context_multiple)
        return {"batch": batch, "context": context}

    def changes(self, largest: Mapping[str, int]) -> list[Change]:
        """Return the smallest changes with which the job fits."""
        sized = self._sized
        sizes = dict(largest)
        if sequences := self._options.get("global_batch"):  # a pass must divide a rank's part
            batches = divisors(sequences // self._options.get("dp", 1))
            sizes["batch"] = max((n for n in batches if n <= largest["batch"]), default=0)
        steps: list[Options] = [{key: size} for key, size in sizes.items() if size]
        roomier = {
            TIER_SIZE_OPTIONS[short.tier]: f"{math.ceil(short.needed_bytes / GIB)}GiB"
            for short in sized.shortages
            if short.tier in TIER_SIZE_OPTIONS
        }
        if roomier:
            steps.insert(0, roomier)
        found = smallest_changes(self._options, sized.needs, self._fitting, steps)
        return found + cheapest_gpu(partial(self._fitting, {}), self._device)
