"""A fleet as a TOML file: a serving scenario, with its control and any number of services."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..base import units
from ..base.errors import InputError, error_context, flag
from ..base.settings import build, declared_options
from ..base.validation import check_keys
from ..files import StrPath, check_format, read_toml
from .fleet_options import (
    AdmissionConfig,
    AutoscaleConfig,
    FailureConfig,
    LoadProfile,
    RackConfig,
    TenancyConfig,
)
from .options import FLEET_OPTIONS, parse_options
from .paths import folder_of
from .serving import SCENARIO_FORMAT, Scenario, overridden, scenario_from_values, serving_values

_SHARED = (
    *declared_options(LoadProfile),
    *declared_options(RackConfig),
    *declared_options(FailureConfig),
    "share_by",
    "calibration",
)
_MOST_SERVICES = 1000

TrafficShares = tuple[tuple[int, float], ...]  # of prompts up to so many tokens, this share


@dataclass(frozen=True)
class Service:
    """Those with `takes` split one traffic among them, and are judged together."""

    name: str
    scenario: Scenario
    scaling: AutoscaleConfig = AutoscaleConfig()
    tenancy: TenancyConfig = TenancyConfig()
    takes: TrafficShares = ()


@dataclass(frozen=True)
class Fleet:
    services: tuple[Service, ...]
    day: LoadProfile = LoadProfile()
    racks: RackConfig = RackConfig()
    failures: FailureConfig = FailureConfig()

    def __post_init__(self) -> None:
        if len({service.name for service in self.services}) < len(self.services):
            raise InputError("two services have one name. Change either.")
        for service in self.services:
            with error_context(service.name):
                self._check(service)
        self._check_takes()

    @property
    def share_by(self) -> str:
        return self.services[0].tenancy.share_by

    @property
    def is_scaled(self) -> bool:
        return any(service.scaling.autoscale != "none" for service in self.services)

    def _check(self, service: Service) -> None:
        deployment, racks = service.scenario.deployment, self.racks
        if deployment.mechanisms.phases.prefill_sm_share:
            raise InputError("a fleet cannot use --prefill-sm-share. Drop it, or use `simulate`.")
        if service.scenario.traffic.concurrency and (self.day.duration or service.takes):
            raise InputError("duration and takes need a rate. Give --rate for --concurrency.")
        if service.tenancy.latency_cost is not None and not racks.row_budget_w:
            raise InputError("--latency-cost does nothing without --row-budget-w. Add that.")
        if self.share_by != "none" and (deployment.tp * deployment.pp > 1 or deployment.prefill):
            raise InputError(
                "only whole replicas of one GPU can share it. Drop --tp, --pp and "
                "--prefill-replicas, or --share-by."
            )
        if self.share_by != "none" and (racks.row_budget_w or racks.rack_budget_w):
            raise InputError("a shared GPU cannot be capped for one tenant. Drop the power budget.")

    def _check_takes(self) -> None:
        if not (takers := [service for service in self.services if service.takes]):
            return
        first, *others = takers
        for service in others:
            own, theirs = (
                (s.scenario.traffic, s.scenario.targets, s.scenario.seed, [n for n, _ in s.takes])
                for s in (service, first)
            )
            if own != theirs:
                raise InputError(
                    f"{first.name} and {service.name} split one traffic, so they need the same "
                    "traffic, targets, seed and lengths in takes. Move these to the top."
                )
        for place, (tokens, _) in enumerate(first.takes):
            if abs((whole := sum(s.takes[place][1] for s in (first, *others))) - 1) > 1e-3:
                raise InputError(
                    f"the shares of prompts up to {tokens:,} tokens add up to {whole:g}. Make it 1."
                )

    def fixed(self) -> "Fleet":
        return replace(
            self,
            services=tuple(
                replace(s, scaling=replace(s.scaling, autoscale="none")) for s in self.services
            ),
        )


def _takes(given: object) -> TrafficShares:
    if isinstance(given, list) and all(isinstance(row, list) and len(row) == 2 for row in given):
        takes = tuple((units.tokens("takes", n), units.number("takes", part)) for n, part in given)
        if list(takes) == sorted(takes) and all(share >= 0 for _, share in takes):
            return takes
    raise InputError("takes is not understood. Write it like [[512, 1.0], [8192, 0.25]].")


def read_tables(document: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """Takes a list of tables out of the document."""
    if (singular := key.removesuffix("s")) in document:
        raise InputError(f"{singular!r} is not a known key. Write [[{key}]].")
    tables = document.pop(key, [{}])
    if not (isinstance(tables, list) and tables and all(isinstance(t, dict) for t in tables)):
        raise InputError(f"{key} is not a list of tables. Start each with a line [[{key}]].")
    if len(tables) > _MOST_SERVICES:
        raise InputError(f"has over {_MOST_SERVICES:,} {key}. Merge some.")
    return tables


def read_fleet(path: StrPath, overrides: Mapping[str, Any]) -> Fleet:
    """An override holds for every service, or as `NAME.key` for that one."""
    document, folder = read_toml(path), folder_of(path)
    with error_context(path):
        check_format(document, SCENARIO_FORMAT)
        tables = read_tables(document, "services")
        common = serving_values(document, folder, FLEET_OPTIONS)
        names = [str(t.pop("name", "") or f"service {n}") for n, t in enumerate(tables, 1)]
        edits: dict[str, dict[str, Any]] = {name: {} for name in ("", *names)}
        for target, value in overrides.items():
            name, _, key = target.rpartition(".")
            check_keys([name], edits)
            edits[name][key] = value
        if stray := [key for key in declared_options(AdmissionConfig) if key in common | edits[""]]:
            raise InputError(f"{flag(stray[0])} does nothing without [[jobs]]. Drop it.")
        common, services = overridden(common, given := parse_options(edits[""])), []
        for name, table in zip(names, tables, strict=True):
            with error_context(name):
                takes = _takes(table.pop("takes")) if "takes" in table else ()
                own = overridden(
                    serving_values(table, folder, FLEET_OPTIONS),
                    edit := parse_options(edits[name]),
                )
                if stray := [key for key in own if key in _SHARED]:
                    raise InputError(
                        f"{flag(stray[0])} holds for the whole fleet. Move it to the top."
                    )
                values = overridden(overridden(overridden(common, own), given), edit)
                services.append(_service(name, values, takes))
        return Fleet(
            tuple(services),
            build(LoadProfile, common),
            build(RackConfig, common),
            build(FailureConfig, common),
        )


def _service(name: str, values: dict[str, Any], takes: TrafficShares) -> Service:
    if "model" not in values:
        raise InputError('has no model. Add a line like model = "llama-3.1-8b".')
    scenario, scaling = scenario_from_values(values), build(AutoscaleConfig, values)
    if scaling.min_replicas > (most := scenario.deployment.replicas - scenario.deployment.spare):
        raise InputError(
            f"--min-replicas {scaling.min_replicas} exceeds the {most} that may run, which is "
            "--replicas less any spares. Lower it, or raise --replicas."
        )
    return Service(name, scenario, scaling, build(TenancyConfig, values), takes)


def fleet_toml(fleet: Fleet, record: Mapping[str, Any]) -> str:
    """Of services under no control. What they all have alike stands at the top."""
    import tomli_w

    own = [tomllib.loads(service.scenario.to_toml(record)) for service in fleet.services]
    common = {k: v for k, v in own[0].items() if all(each.get(k) == v for each in own)}
    tables = [
        {"name": service.name, "takes": service.takes}
        | {key: value for key, value in document.items() if key not in common}
        for service, document in zip(fleet.services, own, strict=True)
    ]
    return tomli_w.dumps(common | {"services": tables})
