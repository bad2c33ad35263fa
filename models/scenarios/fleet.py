"""A fleet as a TOML file: a serving scenario, its fleet options, and any number of services."""

from collections.abc import Mapping
from dataclasses import replace

import tomli
import tomli_w

from ..base import units
from ..base.errors import InputError, error_context, flag
from ..base.settings import OptionGroup, build, declared_options, parse, with_options
from ..base.validation import check_keys
from ..files import StrPath
from .documents import open_scenario, pop_tables, require_model
from .fleet_options import (
    FLEET_OPTIONS,
    AdmissionConfig,
    AutoscaleConfig,
    FailureConfig,
    LoadProfile,
    RackConfig,
    TenancyConfig,
)
from .serving import SERVING_OPTIONS, Scenario, overridden, serving_values

_OPTIONS = SERVING_OPTIONS | FLEET_OPTIONS

TrafficShares = tuple[tuple[int, float], ...]
"""Classes of prompts by length: each one's longest prompt, and a service's share of the class."""


class Service(OptionGroup):
    """One deployment of a fleet. Those with `takes` split one traffic, and are judged together."""

    name: str
    scenario: Scenario
    scaling: AutoscaleConfig = AutoscaleConfig()
    tenancy: TenancyConfig = TenancyConfig()
    takes: TrafficShares = ()

    def check(self) -> None:
        deployment = self.scenario.deployment
        max_replicas = deployment.running_replicas
        if self.scaling.min_replicas > max_replicas:
            raise InputError(
                f"--min-replicas {self.scaling.min_replicas} exceeds the {max_replicas} that may "
                "run, which is --replicas less any spares. Lower it, or raise --replicas."
            )


class Fleet(OptionGroup):
    """Services that run over the same time, in the same racks, and suffer the same failures."""

    services: tuple[Service, ...]
    day: LoadProfile = LoadProfile()
    racks: RackConfig = RackConfig()
    failures: FailureConfig = FailureConfig()

    def check(self) -> None:
        if len({service.name for service in self.services}) < len(self.services):
            raise InputError("two services have one name. Change either.")
        for service in self.services:
            with error_context(service.name):
                self._check_service(service)
        if splitting := [service for service in self.services if service.takes]:
            _check_split(splitting)

    @property
    def share_by(self) -> str:
        """How replicas share a GPU, which is the same for every service."""
        return self.services[0].tenancy.share_by

    @property
    def is_scaled(self) -> bool:
        """Whether any service autoscales."""
        return any(service.scaling.autoscale != "none" for service in self.services)

    def fixed(self) -> "Fleet":
        """Return the same fleet without autoscaling, so that all of its replicas always run."""
        services = (with_options(service, autoscale="none") for service in self.services)
        return replace(self, services=tuple(services))

    def _check_service(self, service: Service) -> None:
        deployment = service.scenario.deployment
        if deployment.mechanisms.phases.prefill_sm_share:
            raise InputError("a fleet cannot use --prefill-sm-share. Drop it, or use `simulate`.")
        if service.scenario.traffic.concurrency and (self.day.duration or service.takes):
            raise InputError("duration and takes need a rate. Give --rate for --concurrency.")
        if service.tenancy.latency_cost is not None and not self.racks.row_budget_w:
            raise InputError("--latency-cost does nothing without --row-budget-w. Add that.")
        if self.share_by == "none":
            return
        if deployment.tp * deployment.pp > 1 or deployment.prefill:
            raise InputError(
                "only whole replicas of one GPU can share it. Drop --tp, --pp and "
                "--prefill-replicas, or --share-by."
            )
        if self.racks.row_budget_w or self.racks.rack_budget_w:
            raise InputError("a shared GPU cannot be capped for one tenant. Drop the power budget.")


_FLEET_WIDE = (*declared_options(Fleet), "share_by", "calibration")


def _check_split(services: list[Service]) -> None:
    """Check that these services describe one traffic, and between them take all of it."""

    def traffic_of(service: Service) -> tuple[object, ...]:
        scenario = service.scenario
        return scenario.traffic, scenario.targets, scenario.seed, [n for n, _ in service.takes]

    first = services[0]
    for service in services:
        if traffic_of(service) != traffic_of(first):
            raise InputError(
                f"{first.name} and {service.name} split one traffic, so they need the same "
                "traffic, targets, seed and lengths in takes. Move these to the top."
            )
    for index, (tokens, _) in enumerate(first.takes):
        total = sum(service.takes[index][1] for service in services)
        if abs(total - 1) > 1e-3:
            raise InputError(
                f"the shares of prompts up to {tokens:,} tokens add up to {total:g}. Make it 1."
            )


def read_fleet(path: StrPath, overrides: Mapping[str, object]) -> Fleet:
    """Read a fleet. An override holds for every service, or as `NAME.key` for that one.

    From weakest to strongest, a service's values are the top of the file, its own table, the
    overrides for all, and its own overrides.
    """
    with open_scenario(path) as document:
        tables = pop_tables(document, "services")
        names = [str(t.pop("name", "") or f"service {n}") for n, t in enumerate(tables, 1)]
        by_service: dict[str, dict[str, object]] = {name: {} for name in ("", *names)}
        for target, value in overrides.items():
            name, _, key = target.rpartition(".")
            check_keys([name], by_service)
            by_service[name][key] = value
        for_all = parse(by_service[""], _OPTIONS)
        common = overridden(serving_values(document, _OPTIONS), for_all)
        if stray := [key for key in declared_options(AdmissionConfig) if key in common]:
            raise InputError(f"{flag(stray[0])} does nothing without [[jobs]]. Drop it.")
        services = []
        for name, table in zip(names, tables, strict=True):
            with error_context(name):
                takes = _parse_takes(table.pop("takes", []))
                for_this = parse(by_service[name], _OPTIONS)
                own = overridden(serving_values(table, _OPTIONS), for_this)
                if stray := [key for key in own if key in _FLEET_WIDE]:
                    raise InputError(
                        f"{flag(stray[0])} holds for the whole fleet. Move it to the top."
                    )
                values = overridden(common, own, for_all, for_this)
                require_model(values)
                services.append(build(Service, values | {"name": name, "takes": takes}))
        return build(Fleet, common | {"services": tuple(services)})


def _parse_takes(given: object) -> TrafficShares:
    if isinstance(given, list) and all(isinstance(row, list) and len(row) == 2 for row in given):
        takes = tuple((units.tokens("takes", n), units.number("takes", part)) for n, part in given)
        if list(takes) == sorted(takes) and all(share >= 0 for _, share in takes):
            return takes
    raise InputError("takes is not understood. Write it like [[512, 1.0], [8192, 0.25]].")


def fleet_toml(fleet: Fleet, record: Mapping[str, object]) -> str:
    """Return a fleet that has no fleet options as TOML. What its services share is at the top."""
    documents = [tomli.loads(service.scenario.to_toml(record)) for service in fleet.services]
    common = {
        key: value
        for key, value in documents[0].items()
        if all(document.get(key) == value for document in documents)
    }
    tables = [
        {"name": service.name, "takes": service.takes}
        | {key: value for key, value in document.items() if key not in common}
        for service, document in zip(fleet.services, documents, strict=True)
    ]
    return tomli_w.dumps(common | {"services": tables})
