"""Reads the services to allocate from a fleet file that leaves their deployments open."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...models.base.errors import InputError, error_context
from ...models.base.settings import build, declared_options, options_for, parse
from ...models.files import StrPath
from ...models.scenarios.documents import open_scenario, pop_tables, require_model
from ...models.scenarios.fleet_options import FLEET_OPTIONS
from ...models.scenarios.serving import (
    SAFE_CONFIDENCE,
    SERVING_OPTIONS,
    Scenario,
    Targets,
    overridden,
    serving_values,
)
from ...models.traffic.workloads import Traffic
from ..space.layouts import Degrees

_OPTIONS = SERVING_OPTIONS | FLEET_OPTIONS
_SEARCH_KEYS = ("gpu", "spare", *Degrees._fields)  # These narrow the search for one service.
_PLANNED_KEYS = {*declared_options(Traffic, Targets), *options_for("plan", Scenario), "model"}


class ServiceRequest(NamedTuple):
    """One model with its traffic and targets, and what its table fixes of its deployment."""

    name: str
    scenario: Scenario
    gpu: str | None
    degrees: Degrees
    spare: int
    chooses_router: bool


def read_services(path: StrPath, overrides: Mapping[str, object]) -> list[ServiceRequest]:
    """Reads each `[[services]]` table over the keys at the top, and `overrides` over both."""
    for_all = parse(overrides, _OPTIONS)
    services: dict[str, ServiceRequest] = {}
    with open_scenario(path) as document:
        tables = pop_tables(document, "services")
        common = serving_values(document, _OPTIONS)
        for number, table in enumerate(tables, 1):
            name = str(table.pop("name", "") or table.get("model") or f"service {number}")
            with error_context(name):
                if name in services:
                    raise InputError("two services have this name. Give each a `name` of its own.")
                own = serving_values(table, _OPTIONS)
                if "calibration" in own:
                    raise InputError("calibration holds for every service. Move it to the top.")
                services[name] = _request(name, overridden(common, own, for_all))
    return list(services.values())


def _request(name: str, values: dict[str, Any]) -> ServiceRequest:
    require_model(values)
    fixed = {key: values.pop(key) for key in _SEARCH_KEYS if key in values}
    if stray := sorted(values.keys() - _PLANNED_KEYS):
        raise InputError(
            f"{stray[0]} is not an option of `roofcast plan`, which sizes each service. Remove "
            "it, and add it to the fleet that --save writes if you need it there."
        )
    scenario = build(Scenario, values)
    if not scenario.targets.limits_s():
        raise InputError('has no target. Add a line like ttft = "2s" or tpot = "50ms".')
    traffic = scenario.traffic
    if not (traffic.rate or traffic.concurrency or traffic.trace):
        raise InputError("has no load. Add a line like rate = 20, for its peak.")
    degrees = Degrees(**{key: [fixed[key]] for key in Degrees._fields if key in fixed})
    is_given = scenario.confidence or scenario.cautious is not None
    return ServiceRequest(
        name,
        scenario if is_given else scenario.at_confidence(SAFE_CONFIDENCE),
        fixed.get("gpu"),
        degrees,
        fixed.get("spare", 0),
        "router" not in values,
    )
