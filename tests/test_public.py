"""The public surface is pinned in public.txt. To add to it: python tests/test_public.py"""

import dataclasses
import inspect
import textwrap
import typing
from pathlib import Path

import typer.main

import roofcast
from roofcast.cli.app import build_app
from roofcast.fitting.commands import inspection
from roofcast.models.hardware import devices
from roofcast.models.scenarios import fleet_options, jobs, serving, study, training
from roofcast.planners.analysis.studies import Finding
from roofcast.planners.diagnosis.results import DiagnosedTrace
from roofcast.profilers.live.machine import Profile
from roofcast.profilers.live.sampler import Samples
from roofcast.sim.engine import eviction
from roofcast.sim.fleet import views
from roofcast.sim.serving import routers

PINNED = Path(__file__).with_name("public.txt")
# What a function's annotation does not name.
RETURNS = {
    "study": Finding,
    "inspect": tuple(
        kind
        for kind in (*vars(inspection).values(), DiagnosedTrace)
        if isinstance(kind, type) and issubclass(kind, inspection.Inspection)
    ),
    "profile": (Profile, Samples),
}
POLICY_VIEWS = {
    "router's request": routers.Arrival,
    "evicted block": eviction.CachedBlock,
    "controller's fleet": views.FleetView,
    "controller's pool": views.PoolView,
    "controller's rack": views.RackView,
}


def members(kind):
    declared = {name for base in kind.__mro__ for name in getattr(base, "__annotations__", {})}
    inherited = {*dir(tuple), *dir(list)}
    return {name for name in declared | ({*dir(kind)} - inherited) if not name.startswith("_")}


def keys(kind, path):
    """The names of a result's keys and methods, at each depth."""
    if dataclasses.is_dataclass(kind):
        yield path, members(kind)
        for field in dataclasses.fields(kind):
            if not field.name.startswith("_"):
                yield from keys(field.type, f"{path}.{field.name}")
    for inner in kind if isinstance(kind, tuple) else typing.get_args(kind):
        yield from keys(inner, path)


def surface():
    yield "roofcast", roofcast.__all__
    for name in roofcast.__all__:
        if inspect.isfunction(function := getattr(roofcast, name)):
            signature = inspect.signature(function)
            placed = [
                p.name for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD
            ]
            yield (
                f"{name}() takes",
                [*signature.parameters, *(f"{n}:{p}" for n, p in enumerate(placed))],
            )
            yield from keys(
                RETURNS.get(name) or typing.get_type_hints(function)["return"], f"{name}()"
            )
    for name, command in typer.main.get_command(build_app()).commands.items():
        flags = [flag for p in command.params for flag in (*p.opts, *p.secondary_opts)]
        yield f"roofcast {name}", [flag for flag in flags if flag.startswith("-")]
    for name, kind in POLICY_VIEWS.items():
        yield name, members(kind)
    yield "serving scenario", serving.SERVING_OPTIONS
    yield "fleet scenario", [*fleet_options.FLEET_OPTIONS, *jobs.QUEUE_OPTIONS]
    yield "training scenario", training.TRAINING_OPTIONS
    for name, kind in (
        ("device file", devices.Device),
        ("study file", study.Study),
        ("study file", study.Experiment),
        ("study file's claim", study.Claim),
    ):
        yield name, {field.name for field in dataclasses.fields(kind)} - {"experiment", "scenario"}


def current():
    return {(owner, name) for owner, names in surface() for name in names}


def pinned():
    blocks = (block.partition("\n") for block in PINNED.read_text().split("\n\n"))
    return {(owner, name) for owner, _, names in blocks for name in names.split()}


def test_nothing_public_is_lost():
    assert sorted(pinned() - current()) == []


def test_nothing_becomes_public_by_accident():
    assert sorted(current() - pinned()) == []


if __name__ == "__main__":
    owners = {}
    for owner, name in sorted(current() | (pinned() if PINNED.exists() else set())):
        owners.setdefault(owner, []).append(name)
    wrap = textwrap.TextWrapper(100, "  ", "  ", break_on_hyphens=False).fill
    PINNED.write_text("\n\n".join(f"{o}\n{wrap(' '.join(n))}" for o, n in owners.items()) + "\n")
