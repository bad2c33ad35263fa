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


@pytest.mark.parametrize("version", [1, 2])
def test_a_calibration_loses_no_constant_and_its_trees_still_run(tmp_path, version):
    stored = json.loads(text_of(path := STORED / f"calibration-{version}.json.gz"))
    calibration.load_calibration(path).save(tmp_path / "again.json")
    again = dict(flatten(json.loads(text_of(tmp_path / "again.json"))))
    assert dict(flatten(stored | {"format": calibration.FORMAT})).items() <= again.items()
    row = {"op": "softmax", "dtype": "fp32", "m": 32768, "n": 4096}
    found = roofcast.bound([row], gpu="a100-pcie-40gb", calibration=path)
    assert 1 < found.estimated_us / found.unfused_us < 3


def test_a_calibration_of_format_1_keeps_its_host_time_and_can_be_narrowed(tmp_path, write):
    """In format 1, a step of an overlapping engine waited for `step_s` and `broadcast_s`."""
    path = STORED / "calibration-1.json.gz"
    stored = json.loads(text_of(path))["overheads"]["vllm"]["V1"]
    question = {"gpu": "h100", "tp": 2, "input_tokens": 100, "output_tokens": 100}
    before = roofcast.estimate("qwen3-32b", calibration=path, **question)
    (host,) = (op for op in before.operators if (op.phase, op.name) == ("decode", "host"))
    assert host.time_ms == pytest.approx(1e3 * (stored["step_s"] + stored["broadcast_s"]))

    header = "model,gpu,tp,load,concurrency,input_tokens,output_tokens,measured_tpot_ms"
    run = f"qwen3-32b,h100,2,static,1,100,100,{1.3 * before.tpot_ms}"
    own = tmp_path / "own.json"
    roofcast.calibrate(write("own.csv", f"{header}\n{run}"), calibration=path, out=own)
    after = roofcast.estimate("qwen3-32b", calibration=own, **question)
    assert 1.15 < after.tpot_ms / before.tpot_ms < 1.3
    slow_ends = [each.intervals["tpot_ms"][1] / each.tpot_ms for each in (after, before)]
    assert slow_ends == sorted(slow_ends)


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
