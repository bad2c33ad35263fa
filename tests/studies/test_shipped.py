import json
import runpy
from functools import cache

import pytest

from roofcast._studies import run_command
from roofcast.models.records.results import Record
from roofcast.models.scenarios.study import STUDIES, apply_changes, read_study
from roofcast.planners.analysis.experiments import predict, predictions
from roofcast.planners.analysis.studies import judge_study

each_study = pytest.mark.parametrize("name", STUDIES.paths())
pytestmark = pytest.mark.usefixtures("full_samples")  # as the published page has them


@cache
def _run(command, options):
    return run_command(command, json.loads(options))


def run_once(command, options):
    return _run(command, json.dumps(options))


@cache
def finding(name):
    study = read_study(STUDIES.paths()[name])
    return judge_study(study, predictions(study.experiment, run_once), True, Record("", ""))


@each_study
def test_its_switch_moves_the_prediction_the_stated_way(name):
    study = read_study(STUDIES.paths()[name])
    variant, baseline = study.experiment.runs()[0]
    switched = predict(
        study.experiment, apply_changes(variant, study.switch.changes), baseline, run_once
    )
    before = finding(name).predicted
    rise = (switched.predicted - before) / abs(before)
    assert rise > 0.01 if study.switch.moves == "up" else rise < -0.01


@each_study
def test_it_says_what_its_level_calls_for(name):
    study, found = read_study(STUDIES.paths()[name]), finding(name)
    assert bool(study.cause) == bool(found.misses or found.beats_limit)
    assert len(found.setups) == max(len(study.experiment.setups), 1)
    if study.level == "bounded":
        assert len(found.setups) > 1 and study.assumptions
    if study.level == "cost":
        assert study.leaves_out and len(study.experiment.shows) >= 3


def test_every_listed_system_is_a_study(shared_rows):
    assert {row["id"] for row in shared_rows("papers/systems.csv")} == STUDIES.paths().keys()


def test_the_page_is_current(root):
    page = runpy.run_path(str(root / "benchmarks" / "studies_page.py"))["page"]
    assert page(list(map(finding, STUDIES.paths()))) == (root / "docs" / "studies.md").read_text()
