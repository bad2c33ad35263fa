"""A fleet's services, resolved into designs and the GPUs that they need."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ...estimators.kernel import constants
from ...estimators.serving.sm_partition import sm_share_factors
from ...estimators.serving.step import StepCosts
from ...models.base.errors import DoesNotFitError, error_context
from ...models.checkpoints.catalogue import load_model
from ...models.files import StrPath
from ...models.hardware.devices import Device, load_device
from ...models.hardware.edits import mig_instance, scaled_device
from ...models.hardware.prices import PriceList
from ...models.records.calibration import Calibration
from ...models.scenarios.fleet import Fleet, Service
from ...models.scenarios.fleet_traffic import fleet_workloads
from ...models.serving.deployment import resolve
from ...models.traffic.workloads import Workload
from ..serving.design import make_design, step_slowdown
from ..serving.steady import settled_workload
from .floor import Kind, Need
from .simulation import Tenant


@contextmanager
def blame_service(service: Service) -> Iterator[None]:
    """On a shared GPU, the usual advice is no help, since only replicas of one GPU can share."""
    with error_context(service.name):
        try:
            yield
        except DoesNotFitError as error:
            if (share := service.tenancy.gpu_share) == 1:
                raise
            fault = str(error).partition(" Raise --tp")[0]
            raise DoesNotFitError(
                f"{fault} That is with --gpu-share {share:g}. Raise it."
            ) from None


def make_tenants(fleet: Fleet, calibration: Calibration, prices: StrPath | None) -> list[Tenant]:
    deployments = [service.scenario.deployment for service in fleet.services]
    names = {name for d in deployments for name in (d.gpu, d.mechanisms.phases.prefill_gpu) if name}
    listed, tenants = PriceList(prices, tuple(load_device(name).id for name in names)), []
    workloads = fleet_workloads(fleet)
    for index, service in enumerate(fleet.services):
        with blame_service(service):
            tenant = _tenant(service, workloads[index], calibration, listed)
        is_served = not tenant.design.rejects(tenant.workload).all()
        if tenant.workload.is_steady and is_served and not service.takes:
            traffic, seed = service.scenario.traffic, service.scenario.seed + index
            tenant = tenant._replace(workload=settled_workload(tenant.design, traffic, seed))
        tenants.append(tenant)
    return tenants


def _tenant(
    service: Service, workload: Workload, calibration: Calibration, listed: PriceList
) -> Tenant:
    scenario, tenancy = service.scenario, service.tenancy
    model, has_adapters = load_model(scenario.model), workload.traits.adapters is not None
    deployment, share = replace(scenario.deployment, spare=0), tenancy.gpu_share
    whole = server = resolve(model, deployment, has_adapters=has_adapters)
    if share < 1:
        piece: Device = scaled_device(whole.device, {"memory_mib": share, "reserved_mib": share})
        # The margin that an engine leaves free is the whole GPU's, so its tenants share it too.
        engine = replace(whole.engine, margin_gib=whole.engine.margin_gib * share)
        if tenancy.share_by == "mig":
            piece, share = mig_instance(whole.device, share)
            engine = whole.engine
        server = replace(whole, device=piece, engine=engine)
    slowdown = step_slowdown(server, calibration, scenario.cautious)
    design = make_design(deployment, server, calibration, slowdown)
    if tenancy.sm_share < 1:
        crowding = sm_share_factors(tenancy.sm_share)
        costs = StepCosts(server, calibration, slowdown, design.costs.tables, crowding)
        design = replace(design, costs=costs)
    needs = []
    for pool in design.pools:
        device = whole.device if pool is design else pool.costs.server.device
        price = listed.of(device, scenario.price if device == whole.device else None)
        kind = Kind(device, price, device.tdp_w * constants.power_shares(calibration, device).idle)
        needs.append(Need(kind, pool.replicas, pool.costs.server.gpus, share))
    return Tenant(service, design, workload, needs)
