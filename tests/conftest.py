import csv
import itertools
import json
import os
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pynvml
import pytest
from hypothesis import settings

from roofcast.cli.main import main
from roofcast.models.traffic.workloads import Traffic, build_workload
from roofcast.planners.trials import loads

os.environ["HF_HUB_OFFLINE"] = "1"
if not os.environ.get("ROOFCAST_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).resolve().parents[1]

# Most tests of plans are about something other than the sampling error, and so use short samples.
FULL_SAMPLES = {name: getattr(loads, name) for name in ("SCREENED_REQUESTS", "CONFIRMED_REQUESTS")}
loads.SCREENED_REQUESTS, loads.CONFIRMED_REQUESTS = 400, 1000


@pytest.fixture
def full_samples(monkeypatch):
    """Plans run the samples that users get."""
    for name, requests in FULL_SAMPLES.items():
        monkeypatch.setattr(loads, name, requests)


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared"
    if not (folder / "measured").is_dir():
        pytest.skip("needs the outside data in ../shared")
    return folder


@pytest.fixture(scope="session")
def shared_rows(shared):
    def read(name):
        with open(shared / name, newline="") as file:
            return list(csv.DictReader(file))

    return read


@pytest.fixture(scope="session")
def shared_model(shared):
    return lambda hub_id: shared / "models" / hub_id.replace("/", "--")


@pytest.fixture(scope="session")
def sample_text(root):
    return lambda sample: (root / "tests" / "samples" / sample).read_text()


@pytest.fixture(scope="session")
def trace_of(tmp_path_factory):
    """Generated traffic as a trace. A plan for a trace leaves no room for chance, so it is exact."""

    def write_trace(**traffic):
        requests = build_workload(Traffic(**traffic), steady=False)
        rows = zip(requests.arrival_s, requests.input_tokens, requests.output_tokens, strict=True)
        path = tmp_path_factory.mktemp("trace") / "trace.csv"
        lines = (f"{time_s:.6f},{inputs},{outputs}\n" for time_s, inputs, outputs in rows)
        path.write_text("arrived_at,input_tokens,output_tokens\n" + "".join(lines))
        return path

    return write_trace


@pytest.fixture
def write(tmp_path):
    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = json.dumps(content) if isinstance(content, dict) else content
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.fixture
def fake_gpus(monkeypatch):
    """Two GPUs. The second is in MIG mode, and so gives no utilisation, and it has no instant power."""

    def unless_second(value):
        def read(handle, *_):
            if handle == 1:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return value

        return read

    energy_mj = itertools.count(10**9, 5000)
    instant = SimpleNamespace(nvmlReturn=0, value=SimpleNamespace(uiVal=650_000))
    calls = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "SystemGetDriverVersion": lambda: "580.1",
        "DeviceGetCount": lambda: 2,
        "DeviceGetHandleByIndex": int,
        "DeviceGetHandleByUUID": lambda uuid: int(uuid[-1]),
        "DeviceGetUUID": "GPU-{}".format,
        "DeviceGetName": "card {}".format,
        "DeviceGetMemoryInfo": lambda _, v2=None: SimpleNamespace(
            total=9, free=9, used=2**30 + (0 if v2 else 2**29)
        ),
        "DeviceGetFieldValues": unless_second([instant]),
        "DeviceGetPowerUsage": lambda _: 300_000,
        "DeviceGetTotalEnergyConsumption": lambda _: next(energy_mj),
        "DeviceGetUtilizationRates": unless_second(SimpleNamespace(gpu=97)),
        "DeviceGetClockInfo": lambda *_: 1755,
        "DeviceGetCurrentClocksEventReasons": lambda handle: 0x4 if handle == 0 else 0x1,
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", call)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")


@pytest.fixture
def quick(monkeypatch):
    """The first round's kernels alone, and smaller copies."""
    from roofcast.profilers.live import microbenchmarks, transfers

    monkeypatch.setattr(microbenchmarks, "_ROUNDS", 1)
    monkeypatch.setattr(transfers, "_BLOCK_BYTES", 2**22)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def run(capsys):
    """The command line. Text is split at spaces; paths are passed whole."""

    def run_command(*parts):
        words = [w for p in parts for w in (p.split() if isinstance(p, str) else [str(p)])]
        with pytest.raises(SystemExit) as stop:
            main(words)
        return Outcome(stop.value.code, *capsys.readouterr())

    return run_command
