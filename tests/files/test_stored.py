"""What an earlier release stored still opens, whole."""

import gzip
import json
import os
import re
import tomllib
from pathlib import Path

import pytest

import roofcast
from roofcast.models.hardware import devices
from roofcast.models.records import calibration, results
from roofcast.models.records.results import flatten
from roofcast.models.scenarios import serving, study, training

STORED = Path(__file__).resolve().parents[1] / "samples" / "stored"
# Each format's newest version, and the command that opens it.
FORMATS = {
    "serving": (serving.SCENARIO_FORMAT, "simulate"),
    "fleet": (serving.SCENARIO_FORMAT, "fleet"),
    "training": (training.FORMAT, "train"),
    "study": (study.FORMAT, "study"),
    "device": (devices.FORMAT, "memory qwen3-0.6b --context 99 --gpu"),
    "calibration": (calibration.FORMAT, "predict kernels ../my-kernels.csv --calibration"),
}


@pytest.fixture(autouse=True)
def beside_them(monkeypatch):
    monkeypatch.chdir(STORED)


def text_of(path):
    return gzip.decompress(path.read_bytes()).decode() if path.suffix == ".gz" else path.read_text()


@pytest.mark.parametrize("kind", FORMATS)
def test_each_version_opens_and_a_newer_one_is_refused(run, write, kind):
    newest, command = FORMATS[kind]
    for version in range(1, newest + 1):
        (path,) = STORED.glob(f"{kind}-{version}.*")
        assert run(command, path)[::2] == (0, "")
    text = re.sub(rf'(\bformat"? ?[=:] ){newest}', rf"\g<1>{newest + 1}", text_of(path))
    done = run(command, write(path.name.removesuffix(".gz"), text))
    assert done.status == 2 and "Upgrade roofcast" in done.err


def test_a_serving_scenario_loses_no_setting():
    stored = tomllib.loads(text_of(STORED / "serving-1.toml"))
    again = tomllib.loads(serving.read_scenario("serving-1.toml", {}).to_toml(stored["record"]))
    assert dict(flatten(stored)).items() <= dict(flatten(again)).items()


def test_a_training_scenario_keeps_its_layout():
    stored = tomllib.loads(text_of(STORED / "training-1.toml"))["training"]
    best = roofcast.train("training-1.toml").to_dict()["options"][0]
    assert {key: best[key] for key in stored if key in best}.items() <= stored.items()
    assert (best["pp"], best["run"]["checkpoint_every_s"]) == (2, 1800)


def test_a_calibration_loses_no_constant_and_its_trees_still_run(tmp_path):
    stored = json.loads(text_of(path := STORED / "calibration-1.json.gz"))
    calibration.load_calibration(path).save(tmp_path / "again.json")
    again = json.loads(text_of(tmp_path / "again.json"))
    assert all(again[key] == stored[key] for key in stored.keys() - {"format"})
    row = {"op": "softmax", "dtype": "fp32", "m": 32768, "n": 4096}
    found = roofcast.bound([row], gpu="a100-pcie-40gb", calibration=path)
    assert 1 < found.estimated_us / found.unfused_us < 3


def test_a_profiles_table_still_calibrates(tmp_path):
    (error,) = roofcast.calibrate("kernels-1.csv", out=tmp_path / "c.json").errors
    assert error.rows == len(text_of(STORED / "kernels-1.csv").splitlines()) - 1


def test_a_result_keeps_its_keys():
    stored = json.loads(text_of(STORED / f"result-{results.RESULT_FORMAT}.json"))
    today = roofcast.simulate("../service.toml").to_dict()
    assert dict(flatten(stored)).keys() <= dict(flatten(today)).keys()


def test_a_failed_write_leaves_the_old_file(run, write, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    path = write("requests.csv", "old")
    monkeypatch.setattr(os, "replace", full)
    done = run("simulate ../service.toml --per-request", path)
    assert done.status == 2 and "No space" in done.err
    assert (path.read_text(), list(path.parent.iterdir())) == ("old", [path])
