"""Resolves a fleet's services into designs, workloads and the GPUs that they need."""

from dataclasses import replace
from typing import NamedTuple

from ...estimators.kernel.constants import power_shares
from ...estimators.memory.host import replica_needs
from ...estimators.serving.sm_partition import sm_share_factors
from ...estimators.serving.step import StepCosts
from ...models.base.errors import DoesNotFitError, error_context
from ...models.checkpoints.catalogue import load_model
from ...models.files import StrPath
from ...models.hardware.bills import rent, usable_part
from ...models.hardware.devices import load_device
from ...models.hardware.edits import scaled_device
from ...models.hardware.mig import largest_slice
from ...models.hardware.price_lists import PriceList
from ...models.records.calibration import Calibration
from ...models.scenarios.fleet import Fleet, Service
from ...models.scenarios.fleet_traffic import fleet_workloads
from ...models.serving.resolve import resolve
from ...models.traffic.workloads import Workload
from ..metrics.scenario_warnings import length_warnings
from ..serving.design import Design, make_design
from ..serving.design_point import Reliability, TrafficShape
from ..serving.steady import settled_workload
from .placement import GpuType, PoolDemand


class Tenant(NamedTuple):
    """A service that is ready to run."""

    service: Service
    design: Design  # whose replicas include the spares
    workload: Workload
    demands: list[PoolDemand]  # one for each of `design.pools`
    warnings: list[str]


def make_tenants(fleet: Fleet, calibration: Calibration, prices: StrPath | None) -> list[Tenant]:
    """Resolves each service. Steady traffic gets the warm-up that it needs on its own design."""
    deployments = [service.scenario.deployment for service in fleet.services]
    names = {name for d in deployments for name in (d.gpu, d.mechanisms.phases.prefill_gpu) if name}
    price_list = PriceList(prices, tuple(load_device(name).id for name in names))
    tenants = []
    for index, workload in enumerate(fleet_workloads(fleet)):
        service = fleet.services[index]
        scenario = service.scenario
        with error_context(service.name):
            try:
                design, demands = _design(service, workload, calibration, price_list)
                if workload.is_steady and not service.takes and not design.rejects(workload).all():
                    workload = settled_workload(design, scenario.traffic, scenario.seed + index)
                warnings = [*design.config.architecture.caveats, *workload.notes]
                warnings += [*length_warnings(design, workload), *price_list.notes]
            except DoesNotFitError as error:
                if (share := service.tenancy.gpu_share) == 1:
                    raise
                # Raising --tp is no cure here, since only replicas of one GPU can share it.
                fault = str(error).partition(" Raise --tp")[0]
                message = f"{fault} That is with --gpu-share {share:g}. Raise it."
                raise DoesNotFitError(message) from None
        tenants.append(Tenant(service, design, workload, demands, warnings))
    return tenants


def _design(
    service: Service, workload: Workload, calibration: Calibration, price_list: PriceList
) -> tuple[Design, list[PoolDemand]]:
    """A replica on part of a GPU runs on a smaller device, but the whole one is rented."""
    scenario = service.scenario
    tenancy = service.tenancy
    deployment = replace(scenario.deployment, spare=0)
    has_adapters = workload.traits.adapters is not None
    config = resolve(load_model(scenario.model), deployment, has_adapters=has_adapters)
    whole_gpu = config.device
    share = tenancy.gpu_share
    if share < 1 and tenancy.share_by == "mig":
        instance, share = largest_slice(whole_gpu, share)
        config = replace(config, device=instance)
    elif share < 1:
        part = scaled_device(whole_gpu, {"memory_mib": share, "reserved_mib": share})
        # The margin that an engine leaves free is the whole GPU's, so its tenants share it too.
        engine = replace(config.engine, margin_gib=config.engine.margin_gib * share)
        config = replace(config, device=part, engine=engine)
    middle = make_design(deployment, config, calibration)
    reliability = Reliability(middle, TrafficShape(scenario), scenario.targets, calibration)
    design = reliability.design_at(scenario.chance)
    if tenancy.sm_share < 1:
        factors = sm_share_factors(tenancy.sm_share)
        costs = StepCosts(config, calibration, design.costs.deviation, design.costs.tables, factors)
        design = replace(design, costs=costs)
    demands = []
    for pool in design.pools:
        device = whole_gpu if pool is design else pool.config.device
        needs = replica_needs(pool.config)
        recorded = scenario.price if device == whole_gpu else None
        rental = rent(price_list, device, [(needs, pool.replicas)], recorded)
        price = usable_part(rental.price, device, needs) if rental else None
        gpu_type = GpuType(device, price, device.tdp_w * power_shares(calibration, device).idle)
        demands.append(PoolDemand(gpu_type, pool.replicas, pool.config.gpus, share))
    return design, demands
