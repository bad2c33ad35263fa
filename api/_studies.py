"""Published systems, predicted beside their published figures."""

import os
from pathlib import Path

from roofcast._experiments import run_command
from roofcast._reporting import writing
from roofcast.models.base.errors import InputError, error_context
from roofcast.models.files import StrPath, path_text
from roofcast.models.hardware.devices import load_device
from roofcast.models.records.calibration import load_calibration
from roofcast.models.records.results import make_record
from roofcast.models.scenarios.paths import write_scenario
from roofcast.models.scenarios.study import read_study, shipped_studies, study_path, study_toml
from roofcast.planners.analysis.experiments import predictions
from roofcast.planners.analysis.studies import Findings, judge_study
from roofcast.reports.progress import progress_bar


@writing
def study(
    id: StrPath | None = None,
    *,
    list: bool = False,
    all: bool = False,
    model: StrPath | None = None,
    gpu: StrPath | None = None,
    export: StrPath | None = None,
    calibration: StrPath | None = None,
) -> Findings:
    """A list of findings: of the study or study file `id`, or of `all` that ship.

    `list`, which is also the default, describes them without running any. `model` and `gpu` move a
    study to your own setup, where its claim is not judged. `export` writes its file for you to
    edit, and does not run it.
    """
    own = {key: path_text(name) for key, name in (("model", model), ("gpu", gpu)) if name}
    if id is None and (own or export):
        raise InputError("--model, --gpu and --export need one study. Give its id.")
    if all and (list or id is not None):
        raise InputError("--all runs every study. Drop it, or drop the id and --list.")
    if export is not None:
        if Path(export).expanduser().exists():
            raise InputError(f"--export {export} exists, and may hold your edits. Name a new file.")
        if not os.fspath(export).lower().endswith(".toml"):
            raise InputError(f"--export {export} is a scenario. End its name in .toml.")
    if gpu:
        load_device(gpu)
    made_by, findings = make_record(load_calibration(calibration)), Findings()
    extra = {} if calibration is None else {"calibration": path_text(calibration)}
    paths = [*shipped_studies().values()] if id is None else [study_path(id)]
    is_run = all or not (list or id is None or export)
    with progress_bar() as progress:
        for done, path in enumerate(paths):
            each = read_study(path)
            progress(each.id, done / len(paths))
            with error_context(id or each.id):
                experiment = each.experiment.moved(own)
                setups = []
                if is_run:
                    setups = predictions(experiment, lambda c, given: run_command(c, given | extra))
            if export is not None:
                write_scenario(export, study_toml(path, experiment))
            shipped = shipped_studies().get(each.id)
            findings.append(judge_study(each, setups, path == shipped and not own, made_by))
    return findings
