"""Answers `roofcast allocate`: how to share a fixed pool of GPUs among several models."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import islice
from typing import NamedTuple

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
    questions = [_questions(each, index, space, offers) for index, each in enumerate(requests)]
    plans = {
        request.name: {own.offers[0].device: plan_serving(own, 1, advises=False) for own in asked}
        for request, asked in with_progress(
            [*zip(requests, questions, strict=True)], "Sizing", progress
        )
    }
    options = {
        name: {device: plan.options[0] for device, plan in own.items() if plan.options}
        for name, own in plans.items()
    }
    able = [name for name in options if options[name]]
    needs = [{device: _sizes(each) for device, each in options[name].items()} for name in able]
    types = dict(zip(able, assigned_types(needs, pool), strict=True))

    services: dict[str, AllocatedService] = {}
    short = {name: _out_of_reach(name, plans[name]) for name in plans if name not in types}
    for device, gpus in pool.items():
        chosen = {name: options[name][device] for name in types if types[name] == device}
        lacking = shortfalls(device, gpus, list(map(_sizes, chosen.values())))
        for (name, option), more in zip(list(chosen.items()), lacking, strict=True):
            if more is not None:
                short[name] = Shortfall(name, option.model, device.id, option.gpus, more, None)
                del chosen[name]
        services |= _placed_services(device, gpus, chosen, options)
    listed = [services[each.name] for each in requests if each.name in services]
    first = requests[0].scenario
    record = make_record(load_calibration(first.calibration), seed=first.seed)
    fleet = None
    if not short:
        fleet = Fleet(
            tuple(_service(each, options[each.name][types[each.name]]) for each in requests)
        )
    return Allocation(
        services=listed,
        shortfalls=[short[each.name] for each in requests if each.name in short],
        pool=[_use(device, gpus, listed) for device, gpus in pool.items()],
        scenario=fleet_toml(fleet, asdict(record)) if fleet else None,
        warnings=[
            f"{name}: {text}" for name in types for text in plans[name][types[name]].warnings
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


def _sizes(option: PlanOption) -> list[int]:
    return [replica.gpus for replica in _replicas(option)]


def _out_of_reach(name: str, plans: Mapping[Device, Plan]) -> Shortfall:
    reason = " ".join(dict.fromkeys(plan.message or "" for plan in plans.values()))
    return Shortfall(name, next(iter(plans.values())).model, None, None, None, reason)


def _placed_services(
    device: Device,
    gpus: int,
    chosen: Mapping[str, PlanOption],
    options: Mapping[str, Mapping[Device, PlanOption]],
) -> dict[str, AllocatedService]:
    """Places the services of one GPU type, which are known to fit."""
    sizes = [size for option in chosen.values() for size in _sizes(option)]
    places = iter(placed(device, gpus, sizes) or [])
    services = {}
    for name, option in chosen.items():
        replicas = _replicas(option)
        placement = []
        for replica, numbers in zip(replicas, islice(places, len(replicas)), strict=True):
            nodes, slots = zip(*(divmod(n, device.gpus_per_node) for n in numbers), strict=True)
            placement.append(PlacedReplica(replica.role, sorted(set(nodes)), sorted(set(slots))))
        others = {each.id: own.gpus for each, own in options[name].items()}
        services[name] = AllocatedService.of(option, name, placement, others)
    return services


def _use(device: Device, gpus: int, services: list[AllocatedService]) -> PoolUse:
    used = sum(service.gpus for service in services if service.gpu == device.id)
    return PoolUse(device.id, gpus, used, device.gpus_per_node)


def _service(request: ServiceRequest, option: PlanOption) -> Service:
    scenario = build(Scenario, serving_values(tomllib.loads(option.scenario)))
    return Service(request.name, replace(scenario, price=None, seed=request.scenario.seed))
