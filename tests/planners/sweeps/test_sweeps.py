import csv
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import roofcast

ROOFCAST = str(Path(sys.executable).with_name("roofcast"))
EXAMPLE = "example:token-budget"
GRID = {"tp": [1, 3], "seed": list(range(10))}  # 3 does not divide the heads
VARY = [f"--vary={key}={','.join(map(str, values))}" for key, values in GRID.items()]


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    sweep = roofcast.sweep(EXAMPLE, vary=GRID, store=folder, out=folder / "grid.csv", workers=2)
    return sweep, (folder / "grid.csv").read_text()


def start(folder, *words, **options):
    paths = ["--store", folder / "store", "--out", folder / "grid.csv"]
    command = [ROOFCAST, "sweep", EXAMPLE, *VARY, *paths, *words]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, **options)


def stored(folder):
    return list(folder.glob("store/*.json"))


def wait_for(condition):
    given_up_s = time.monotonic() + 120
    while time.monotonic() < given_up_s:
        if found := condition():
            return found
        time.sleep(0.005)
    raise AssertionError("it never happened")


def test_a_row_is_what_simulate_answers_and_a_failure_ends_nothing(local):
    sweep, text = local
    frame = sweep.to_frame()
    assert (len(frame), sweep.failed, sweep.resumed) == (20, 10, 0)
    assert frame[frame.tp == 3].error.str.contains("does not divide").all()
    assert frame["ttft_ms.p99"][4] == roofcast.simulate(EXAMPLE, seed=4).ttft_ms["p99"]
    rows = list(csv.DictReader(text.splitlines()))
    assert float(rows[4]["ttft_ms.p99"]) == frame["ttft_ms.p99"][4]


@pytest.mark.parametrize(
    ("example", "key", "values", "figure"),
    [
        ("fleet-mix", "short.replicas", [1, 2], "gpu_hours"),
        ("fleet-jobs", "gpus", [4, 1], "duration_s"),
    ],
)
def test_fleets_and_queues_are_swept_too(tmp_path, example, key, values, figure):
    sweep = roofcast.sweep(f"example:{example}", vary={key: values}, store=tmp_path, workers=1)
    assert sweep.rows[0][figure] < sweep.rows[1][figure]


def test_a_stored_point_is_used_until_a_file_that_it_read_changes(write, tmp_path):
    path = write("a.toml", 'format = 1\nmodel = "llama-3.1-8b"\ngpu = "h100"\ntrace = "t.csv"')
    options = {"vary": "tp=1", "store": tmp_path / "store"}
    write("t.csv", "arrived_at,input_tokens,output_tokens\n0,10,10\n")
    first, again = roofcast.sweep(path, **options), roofcast.sweep(path, **options)
    assert (again.resumed, again.rows) == (1, first.rows)
    write("t.csv", "arrived_at,input_tokens,output_tokens\n0,10,10\n1,10,10\n")
    assert roofcast.sweep(path, **options).rows[0]["requests"] == 2
    for each in stored(tmp_path):
        each.write_text('{"format": 1, "mod')
    assert roofcast.sweep(path, **options).resumed == 0


def test_a_killed_sweep_leaves_whole_results_and_finishes_when_run_again(local, tmp_path):
    for finished in (1, 4, 7):
        process = start(tmp_path, "--workers=1")
        wait_for(lambda finished=finished: len(stored(tmp_path)) >= finished)
        workers = psutil.Process(process.pid).children()
        process.kill()
        assert process.wait() == -signal.SIGKILL
        assert all(json.loads(path.read_text())["completed"] for path in stored(tmp_path))
        assert not (tmp_path / "grid.csv").exists()
        wait_for(lambda workers=workers: not any(map(is_alive, workers)))
    sweep = roofcast.sweep(EXAMPLE, vary=GRID, store=tmp_path / "store")
    assert sweep.resumed >= 7 and sweep.rows == local[0].rows


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_a_worker(parent, mark):
    """One whose command line has `mark`, under a process that the test started."""

    def find():
        try:
            family = psutil.Process(parent.pid).children(recursive=True)
            return next((each for each in family if mark in " ".join(each.cmdline())), None)
        except psutil.NoSuchProcess:
            return None

    wait_for(find).kill()


def test_a_local_worker_may_die(local, tmp_path):
    process = start(tmp_path, "--workers=2")
    wait_for(lambda: stored(tmp_path))
    kill_a_worker(process, "popen_loky")
    assert process.wait(120) == 0
    assert (tmp_path / "grid.csv").read_text() == local[1]


CLUSTER = """
import sys, ray
context = ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 * 2**20)
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""


def test_ray_gives_the_same_rows_even_if_a_worker_is_killed(local, tmp_path):
    pytest.importorskip("ray")
    # Without this file, Ray asks the clouds' metadata services where it runs.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    on_loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    env = os.environ | on_loopback | {"HOME": str(tmp_path), "RAY_AUTH_MODE": "disabled"}
    env["RAY_worker_niceness"] = "0"  # or other tests starve its workers
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], env=env, **pipes) as cluster:
        address = cluster.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        for name in ("calm", "killed"):
            (folder := tmp_path / name).mkdir()
            process = start(folder, f"--ray={address}", env=env)
            if name == "killed":
                wait_for(lambda folder=folder: stored(folder))
                kill_a_worker(cluster, "answer")
                assert len(stored(folder)) < 10
            assert process.wait(180) == 0
            assert (folder / "grid.csv").read_text() == local[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--vary tpp=1,2", "tp"),
        ("--vary tp", "needs values"),
        ("--vary tp=1 --vary deployment.tp=2", "twice"),
        ("--vary tp=1 --workers 0", "--workers"),
        ("--vary tp=1 --ray nonsense", "HOST:PORT"),
    ],
)
def test_bad_input(run, tmp_path, words, message):
    outcome = run("sweep", EXAMPLE, words, "--store", tmp_path)
    assert outcome.status == 2 and message in outcome.err
