"""Answers `roofcast allocate`: how to share a fixed pool of GPUs among several models."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import islice
from typing import NamedTuple, Self

import tomli

from ...models.base.errors import InputError, error_context
from ...models.base.progress import Progress, with_progress
from ...models.base.settings import build
from ...models.hardware.devices import Device, load_device
from ...models.hardware.prices import Price
from ...models.records.calibration import load_calibration
from ...models.records.results import make_record
from ...models.scenarios.fleet import Fleet, Service, fleet_toml
from ...models.scenarios.serving import Scenario, serving_values
from ..serving.plan import plan_serving
from ..serving.question import Question
from ..serving.results import Plan, PlanOption
from ..space.layouts import Degrees
from ..space.search_space import GpuOffer, SearchSpace
from .assignment import assigned_types, shortfalls
from .packing import placed
from .results import AllocatedService, Allocation, PlacedReplica, PoolUse, Shortfall
from .services import ServiceRequest

_ONE_GPU = Price(1)  # At this price, the cheapest deployment is the one with the fewest GPUs.


class _Replica(NamedTuple):
    role: str
    gpus: int


class _Sized(NamedTuple):
    """A service with its plan on each GPU type, and the best option of those that have one."""

    request: ServiceRequest
    plans: dict[Device, Plan]
    options: dict[Device, PlanOption]

    @classmethod
    def of(cls, request: ServiceRequest, questions: list[Question]) -> Self:
        plans = {each.offers[0].device: plan_serving(each, 1, advises=False) for each in questions}
        return cls(
            request, plans, {gpu: own.options[0] for gpu, own in plans.items() if own.options}
        )

    def out_of_reach(self) -> Shortfall:
        first, *_ = plans = self.plans.values()
        reason = " ".join(dict.fromkeys(plan.message or "" for plan in plans))
        return Shortfall(self.request.name, first.model, None, None, None, reason)

    def service(self, device: Device) -> Service:
        """Returns it as a part of a fleet, without the price that only counted its GPUs."""
        scenario = build(Scenario, serving_values(tomli.loads(self.options[device].scenario)))
        seed = self.request.scenario.seed
        return Service(self.request.name, replace(scenario, price=None, seed=seed))


def allocate_pool(
    requests: Sequence[ServiceRequest],
    available: Mapping[str, int],
    disaggregate: bool,
    progress: Progress,
) -> Allocation:
    """Plans each service on each GPU type, and places the choice that takes the fewest GPUs."""
    space = SearchSpace(
        gpu_names=list(available),
        degrees=Degrees(),
        gpus=None,
        spare=0,
        available=available,
        prices=None,
        disaggregate=disaggregate,
        try_fp8=False,
        choose_router=True,
    )
    offers = space.offers()
    if len(offers) < len(available):
        raise InputError("--available names one GPU type twice. Add up its numbers.")
    pool = {offer.device: offer.available_gpus or 0 for offer in offers}
    # Every question is checked before any is searched.
    asked = [(each, _questions(each, index, space, offers)) for index, each in enumerate(requests)]
    sized = [_Sized.of(*each) for each in with_progress(asked, "Sizing", progress)]

    able = [each for each in sized if each.options]
    needs = [{device: _sizes(own, device) for device, own in each.options.items()} for each in able]
    chosen = list(zip(able, assigned_types(needs, pool), strict=True))
    found: list[AllocatedService | Shortfall] = [e.out_of_reach() for e in sized if not e.options]
    for device, gpus in pool.items():
        found += _share_out(device, gpus, [each for each, own in chosen if own == device])
    names = [request.name for request in requests]
    found.sort(key=lambda each: names.index(each.name))
    services = [each for each in found if isinstance(each, AllocatedService)]
    short = [each for each in found if isinstance(each, Shortfall)]

    first = requests[0].scenario
    record = make_record(load_calibration(first.calibration), seed=first.seed)
    fleet = None if short else Fleet(tuple(each.service(device) for each, device in chosen))
    return Allocation(
        services=services,
        shortfalls=short,
        pool=[_use(device, gpus, services) for device, gpus in pool.items()],
        scenario=fleet_toml(fleet, asdict(record)) if fleet else None,
        warnings=[
            f"{e.request.name}: {text}" for e, own in chosen for text in e.plans[own].warnings
        ],
        record=record,
    )


def _questions(
    request: ServiceRequest, index: int, space: SearchSpace, offers: list[GpuOffer]
) -> list[Question]:
    """Asks about each GPU type, with no limit on its number, so that a shortfall can be counted."""
    # A fleet adds each service's index to its seed, and will so run the requests that are planned.
    scenario = replace(request.scenario, seed=(request.scenario.seed + index) % 2**63)
    space = replace(
        space,
        degrees=request.degrees,
        spare=request.spare,
        available={},
        choose_router=request.chooses_router,
    )
    with error_context(request.name):
        if request.gpu:
            device = load_device(request.gpu)
            if not (offers := [offer for offer in offers if offer.device == device]):
                raise InputError(
                    f"its gpu is {device.id}, which the pool lacks. Add --available {device.id}=N."
                )
        unlimited = (offer._replace(price=_ONE_GPU, available_gpus=None) for offer in offers)
        return [Question.of(scenario, replace(space, gpu_names=[e.name]), [e]) for e in unlimited]


def _replicas(option: PlanOption) -> list[_Replica]:
    """Lists each replica, with those that prefill first. The main pool has the spares."""
    main, *prefill = option.pools
    counts = [*((pool, pool.replicas) for pool in prefill), (main, option.replicas)]
    return [_Replica(pool.role, pool.tp * pool.pp) for pool, count in counts for _ in range(count)]


def _groups(option: PlanOption, device: Device) -> list[list[_Replica]]:
    """Groups the replicas that must share a node, or an NVLink rack.

    Separate pools that fit in one were sized for KV transfers over its links.
    """
    replicas = _replicas(option)
    if option.prefill_replicas and option.gpus <= device.domain_gpus:
        return [sorted(replicas, key=lambda replica: -replica.gpus)]
    return [[replica] for replica in replicas]


def _sizes(option: PlanOption, device: Device) -> list[int]:
    return [sum(replica.gpus for replica in group) for group in _groups(option, device)]


def _share_out(
    device: Device, gpus: int, chosen: list[_Sized]
) -> Iterator[AllocatedService | Shortfall]:
    """Places those services of one GPU type that fit, and says what the others lack."""
    lacking = shortfalls(device, gpus, [_sizes(each.options[device], device) for each in chosen])
    fitting = [each for each, more in zip(chosen, lacking, strict=True) if more is None]
    places = iter(
        placed(device, gpus, [n for e in fitting for n in _sizes(e.options[device], device)]) or []
    )
    for each, more in zip(chosen, lacking, strict=True):
        name, option = each.request.name, each.options[device]
        if more is not None:
            yield Shortfall(name, option.model, device.id, option.gpus, more, None)
            continue
        placement = []
        for group in _groups(option, device):
            numbers = iter(next(places))
            for replica in group:
                own = (divmod(n, device.gpus_per_node) for n in islice(numbers, replica.gpus))
                nodes, slots = (sorted(set(each)) for each in zip(*own, strict=True))
                placement.append(PlacedReplica(replica.role, nodes, slots))
        by_type = {own.id: found.gpus for own, found in each.options.items()}
        yield AllocatedService.of(option, name, placement, by_type)


def _use(device: Device, gpus: int, services: list[AllocatedService]) -> PoolUse:
    used = sum(service.gpus for service in services if service.gpu == device.id)
    return PoolUse(device.id, gpus, used, device.gpus_per_node)
