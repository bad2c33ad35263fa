"""Runs one scenario of a study: through a public function, or one of the ideas."""

import inspect
import pkgutil
import tempfile
from collections.abc import Mapping
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import Any

import tomli_w

import roofcast
from roofcast.models.base.errors import InputError, nearest
from roofcast.models.base.validation import check_keys, validate
from roofcast.models.scenarios.paths import rebase_paths

_IDEA = "idea:"
_TAKE_FILES = ("simulate", "train", "fleet")
_TAKE_ARGUMENTS = ("memory", "estimate", "plan", "bound", "graph")
_WRITING = {"save", "report"}  # a study's file may be a stranger's, so it writes nothing


def run_command(command: str, options: Mapping[str, object]) -> Mapping[str, object]:
    """Run a study's `command` on these options, and return its result as a JSON document."""
    if command in _TAKE_FILES:
        return dict(_run_file(command, options).to_dict())
    if command in _TAKE_ARGUMENTS:
        return dict(_run_function(command, options).to_dict())
    return _run_idea(command, options)


def _run_function(command: str, options: Mapping[str, object]) -> Any:
    function = getattr(roofcast, command)
    parameters = inspect.signature(function).parameters
    check_keys(options, parameters.keys() - _WRITING)
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in options:
            raise InputError(f"{key} is missing. Add it above [study].")
    return function(**options)


def _run_file(command: str, options: Mapping[str, object]) -> Any:
    """These commands get a scenario file, since only a file can hold sections and [[tables]]."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "scenario.toml")
        path.write_text(tomli_w.dumps(rebase_paths(options, Path.cwd())), "utf-8")
        try:
            return getattr(roofcast, command)(path)
        except InputError as error:
            raise type(error)(str(error).removeprefix(f"{path}: ")) from None


def _run_idea(command: str, options: Mapping[str, object]) -> Mapping[str, object]:
    """Run a module of `ideas/`. Only a shipped one is ever loaded, whatever the file names."""
    modules = pkgutil.walk_packages(import_module("roofcast.ideas").__path__, "roofcast.ideas.")
    homes = {module.name.rpartition(".")[2]: module.name for module in modules if not module.ispkg}
    ideas = {_IDEA + name: home for name, home in homes.items() if name[0] != "_"}
    if command not in ideas:
        known = nearest(command, [*_TAKE_FILES, *_TAKE_ARGUMENTS, *ideas])
        raise InputError(f"command {command[:60]!r} is not known. The nearest are {known}.")
    idea = import_module(ideas[command])
    check_keys(options, [field.name for field in fields(idea.Setup)])
    return dict(idea.run(validate(idea.Setup, options)))
