"""Published systems, predicted beside their published figures.

Each run of a study goes through another public function, or through one of the ideas.
"""

import inspect
import os
import pkgutil
import tempfile
from collections.abc import Mapping
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import tomli_w

import roofcast
from roofcast._command import CalibrationFile, command, output_file
from roofcast.models.base.errors import InputError, error_context, nearest
from roofcast.models.base.settings import Option
from roofcast.models.base.validation import check_keys, validate
from roofcast.models.files import StrPath, path_text
from roofcast.models.hardware.devices import load_device
from roofcast.models.records.calibration import load_calibration
from roofcast.models.records.results import make_record
from roofcast.models.scenarios.paths import rebase_paths, write_scenario
from roofcast.models.scenarios.study import STUDIES, read_study, study_path, study_toml
from roofcast.reports.progress import progress_bar

_IDEA = "idea:"
_TAKE_FILES = ("simulate", "train", "fleet")
_TAKE_ARGUMENTS = ("memory", "estimate", "plan", "bound", "graph")
_WRITING = {"save", "report"}  # a study's file may be a stranger's, so it writes nothing


@command()
def study(
    id: Annotated[StrPath | None, Option("ID", "A study's id, or its exported file.")] = None,
    *,
    list: Annotated[bool, Option(None, "Describe the studies, and run none.")] = False,
    all: Annotated[bool, Option(None, "Run every study.")] = False,
    model: Annotated[StrPath | None, Option("MODEL", "Run the study on this model.")] = None,
    gpu: Annotated[StrPath | None, Option("GPU", "Run the study on this GPU.")] = None,
    export: Annotated[
        StrPath | None, output_file("Write the study's file for you to edit, and do not run it.")
    ] = None,
    calibration: CalibrationFile = None,
) -> "roofcast._types.Findings":
    """A published system, predicted beside its published figure, or on your own setup.

    With no ID it lists the studies. On your own model or GPU, the published claim is not judged.
    """
    from roofcast.planners.analysis.experiments import predictions
    from roofcast.planners.analysis.studies import Findings, judge_study

    own_setup = {key: path_text(name) for key, name in (("model", model), ("gpu", gpu)) if name}
    if id is None and (own_setup or export):
        raise InputError("--model, --gpu and --export need one study. Give its id.")
    if all and (list or id is not None):
        raise InputError("--all runs every study. Drop it, or drop the id and --list.")
    if export and Path(export).expanduser().exists():
        raise InputError(f"--export {export} exists, and may hold your edits. Name a new file.")
    if export and not os.fspath(export).lower().endswith(".toml"):
        raise InputError(f"--export {export} is a scenario. End its name in .toml.")
    if gpu:
        load_device(gpu)
    made_by = make_record(load_calibration(calibration))
    calibrated = {"calibration": calibration} if calibration else {}

    def run(name: str, options: Mapping[str, object]) -> Mapping[str, object]:
        return run_command(name, {**options, **calibrated})

    paths = [*STUDIES.paths().values()] if id is None else [study_path(id)]
    is_run = all or not (list or id is None or export)
    findings = Findings()
    with progress_bar() as progress:
        for done, path in enumerate(paths):
            each = read_study(path)
            progress(each.id, done / len(paths))
            with error_context(id or each.id):
                experiment = each.experiment.moved(own_setup)
                setups = predictions(experiment, run) if is_run else []
            if export:
                write_scenario(export, study_toml(path, experiment))
            as_published = path == STUDIES.paths().get(each.id) and not own_setup
            findings.append(judge_study(each, setups, as_published, made_by))
    return findings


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
