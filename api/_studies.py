"""Published systems, predicted beside their published figures."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from roofcast._command import CalibrationFile, command, output_file
from roofcast._experiments import run_command
from roofcast.models.base.errors import InputError, error_context
from roofcast.models.base.settings import Option
from roofcast.models.files import StrPath, path_text
from roofcast.models.hardware.devices import load_device
from roofcast.models.records.calibration import load_calibration
from roofcast.models.records.results import make_record
from roofcast.models.scenarios.paths import write_scenario
from roofcast.models.scenarios.study import read_study, shipped_studies, study_path, study_toml
from roofcast.reports.progress import progress_bar

if TYPE_CHECKING:
    from roofcast.planners.analysis.studies import Findings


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
) -> "Findings":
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

    paths = [*shipped_studies().values()] if id is None else [study_path(id)]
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
            as_published = path == shipped_studies().get(each.id) and not own_setup
            findings.append(judge_study(each, setups, as_published, made_by))
    return findings
