"""Runs the driver on stages that only misbehave."""

import os
import signal
import subprocess
import sys
import time
import zipfile

import psutil
import pytest

from gpu_check import __main__ as driver
from gpu_check import environment
from gpu_check.results import Results

FAKE_STAGES = """
import importlib.util, os, subprocess, sys, time

def machine(run):
    run.results.save("machine", name="a card", gpu="l4", versions={"torch": "0"})

def crash(run):
    run.add_case("serving", "before", dict)
    if not (run.results.folder / "mended").exists():
        os.abort()
    run.add_case("serving", "before", os.abort)
    run.add_case("serving", "after", dict)

def hang(run):
    run.results.save("child", pid=subprocess.Popen(["sleep", "600"]).pid)
    time.sleep(600)

def cases(run):
    def run_out():
        raise RuntimeError("CUDA out of memory.")
    for name, measure in {"large": run_out, "wrong": lambda: 1 / 0, "good": dict}.items():
        run.add_case("memory", name, measure)

def late(run):
    run.end_s = time.time() - 1
    run.add_case("memory", "late", dict)

def report(run):
    print("roofcast is", importlib.util.find_spec("roofcast").origin)

def bring(run):
    import brought
"""


@pytest.fixture
def check(tmp_path, monkeypatch, write):
    monkeypatch.setenv("PYTHONPATH", str(write("path/fake_stages.py", FAKE_STAGES).parent))

    def run_check(stages, *words):
        names = ["machine", *stages.split(), "report"]
        own = {n: driver.Stage(f"fake_stages:{n}", 2 if n == "hang" else 100) for n in names}
        monkeypatch.setattr(driver, "STAGES", own)
        return driver.main(["--out", str(tmp_path), "--wheels", str(tmp_path / "wheels"), *words])

    return run_check


def wait_for(is_so):
    end_s = time.monotonic() + 60
    while not is_so():
        assert time.monotonic() < end_s
        time.sleep(0.05)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def outcomes(folder):
    return {name: each["outcome"] for name, each in Results(folder).findings("stages").items()}


def ids(folder, table):
    return [row["id"] for row in Results(folder).rows(table)]


def test_a_crash_loses_only_the_rest_of_its_stage_and_the_next_run_resumes(check, tmp_path, capsys):
    assert check("crash late") == 1
    assert outcomes(tmp_path) == {
        "machine": "done",
        "crash": "failed",
        "late": "partial",
        "report": "done",
    }
    assert ids(tmp_path, "serving") == ["before"] and not ids(tmp_path, "memory")
    printed = capsys.readouterr().out
    assert "in crash" in printed and "signal: Abort" in printed
    (tmp_path / "mended").touch()
    assert check("crash late") == 0
    assert ids(tmp_path, "serving") == ["before", "after"]
    capsys.readouterr()
    assert check("crash late") == 0
    assert {"machine", "crash"} & set(capsys.readouterr().out.split()) == {"machine"}


def test_a_hung_stage_is_stopped_with_its_children_and_leaves_time_for_the_rest(
    check, tmp_path, capsys
):
    assert check("hang", "--budget", "120") == 1
    assert outcomes(tmp_path) == {"machine": "done", "hang": "failed", "report": "done"}
    assert "in hang" in capsys.readouterr().out
    wait_for(lambda: has_ended(Results(tmp_path).findings("child")["pid"]))


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_no_process_outlives_the_driver(check, tmp_path, root, ending, status):
    program = (
        "import signal, sys; from gpu_check import __main__ as driver; "
        "signal.signal(signal.SIGINT, signal.default_int_handler); "
        "driver.STAGES = {'machine': driver.Stage('fake_stages:hang', 600)}; "
        "sys.exit(driver.main())"
    )
    words = [sys.executable, "-c", program, "--out", tmp_path]
    with subprocess.Popen(words, cwd=root, env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
        try:
            wait_for(lambda: Results(tmp_path).findings("child"))
            started = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.send_signal(ending)
    assert (process.returncode, len(started)) == (status, 2)
    wait_for(lambda: all(has_ended(each.pid) for each in started))


def test_a_failed_case_fails_its_stage_but_not_the_next_case(check, tmp_path, capsys):
    assert check("cases") == 1
    assert ids(tmp_path, "memory") == ["good"]
    assert Results(tmp_path).findings("too_large") == {"large": "memory"}
    assert "These cases failed: wrong." in capsys.readouterr().out


def test_missing_packages_are_named_first_and_taken_from_wheels(
    check, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(environment, "_FURTHER_PACKAGES", ("torch", "brought"))
    assert check("bring") == 2
    assert "lacks these packages: brought." in capsys.readouterr().err and not outcomes(tmp_path)
    (tmp_path / "wheels").mkdir()
    with zipfile.ZipFile(tmp_path / "wheels" / "brought-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("brought.py", "")
        wheel.writestr(
            "brought-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: brought\nVersion: 1\n"
        )
        wheel.writestr("brought-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("brought-1.dist-info/RECORD", "")
    assert check("bring") == 0
    # An installed roofcast, which this interpreter has, would lie in api/.
    assert "/roofcast/__init__.py" in capsys.readouterr().out


def test_a_folder_that_cannot_hold_the_results_is_refused(check, write, capsys):
    assert check("", "--out", str(write("file", ""))) == 2
    assert "Name another folder." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("check.json", "a text"),
        ("check.json", '{"stages": {"machine": 3}}'),
        ("traces.zip", "PK"),
        ("serving.csv", "id,gpu\ncut short"),
        ("serving.csv", "model,gpu\nllama-3.1-8b,h100\n"),
        ("memory.csv", b"\xff\xfe"),
    ],
)
def test_a_damaged_file_is_named_and_left_alone(check, write, capsys, name, content):
    write("check.json", {"machine": {"name": "a card"}})
    before = (path := write(name, content)).read_bytes()
    assert check("") == 2
    assert f"{name} is damaged" in capsys.readouterr().err and path.read_bytes() == before
