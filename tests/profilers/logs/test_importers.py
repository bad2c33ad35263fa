import json

import pytest

import roofcast
from roofcast.profilers.logs.importers import import_measurements

BENCH = {
    "model_id": "llama-3.1-8b",
    "request_rate": "inf",
    "max_concurrency": 8,
    "completed": 16,
    "total_input_tokens": 8190,
    "total_output_tokens": 2048,
    "mean_tpot_ms": 14.0,
    "output_throughput": 520.0,
}
POWER_LOG = "index, power.draw [W]\n" + "".join(
    f"0, {w} W\n1, 70.0 W\n" for w in (70, 400, 300, 500, 90)
)


@pytest.fixture
def sample(shared):
    return lambda name, **options: roofcast.inspect(shared / "formats" / name, **options)


def test_every_sample_is_recognised_and_printed(shared, run):
    tools = {"kineto": "pytorch", "nvidia": "nvidia-smi", "llama": "llama-bench"}
    paths = [path for path in (shared / "formats").iterdir() if path.name != "README.md"]
    assert len(paths) >= 21
    for path in paths:
        tool = path.name.partition("-")[0]
        assert run("inspect", path).out.startswith(f"Format: {tools.get(tool, tool)}")


def test_counters_give_a_bottleneck_on_both_pages(sample, write):
    found = [
        sample(n).launches[0]
        for n in ("ncu-long.csv", "ncu-long-with-preamble.txt", "ncu-raw-wide.csv")
    ]
    assert [k.time_us for k in found] == pytest.approx([6.75, 406.24, 68.864])
    assert [k.memory_percent for k in found] == pytest.approx([19.66, 21.68, 32.60148])
    assert [k.bound_by for k in found] == ["latency", "latency", "too few blocks"]
    lines = ["ID,Process ID,Kernel Name,Metric Name,Metric Unit,Metric Value"]
    for number, percents in enumerate(((85, 40, 30), (20, 90, 90), (20, 90, 10))):
        metrics = zip(("Compute (SM)", "Memory", "DRAM"), percents, strict=True)
        lines += [f"{number},1,k,{name} Throughput,%,{value}" for name, value in metrics]
    found = roofcast.inspect(write("n.csv", "\n".join(lines))).launches
    assert [k.bound_by for k in found] == ["compute", "dram", "cache"]


def test_interleaved_gpus_are_told_apart_with_no_header(sample):
    logs = sample(
        "nvidia-smi-query-nounits-noheader.csv", columns="timestamp,utilization.gpu,memory.used"
    ).logs
    assert [log.readings["memory_used_mib"].mean for log in logs] == [11409, 10851, 10911, 13325]


def test_energy_is_the_counters_or_the_integral_of_power(sample, write):
    (log,) = sample("dcgm-dmon.txt.gz").logs  # polled every 50 ms
    assert log.energy_j == pytest.approx(
        log.readings["power_w"].mean * log.readings["power_w"].samples * 0.05, rel=0.03
    )
    lines = [
        f"2026/01/01 00:00:0{s}.000, {w}"
        for s, w in ((0, "100 W"), (1, "[N/A]"), (2, "300 W"), (3, "300 W"))
    ]
    (log,) = roofcast.inspect(write("p.csv", "\n".join(["timestamp, power.draw [W]", *lines]))).logs
    assert (log.energy_j, log.duration_s, log.readings["power_w"].samples) == (700, 3, 3)


def test_benchmarks_become_rows(sample):
    old = sample("nccl-tests-old-all-reduce.txt").rows[-1]
    assert (old["op"], old["gpus"], old["bytes"], old["measured_time_us"]) == (
        "all_reduce",
        8,
        2**33,
        63896,
    )
    (document,), (console,) = (
        sample(f"vllm-bench-serve.{ending}").rows for ending in ("json", "txt")
    )
    rounded = {
        k: pytest.approx(v, rel=1e-3) if isinstance(v, float) else v for k, v in document.items()
    }
    assert console == rounded
    prompt, generation = sample("llama-bench.json").rows
    assert prompt["measured_ttft_ms"] == pytest.approx(2708.634)  # its avg_ns
    assert (generation["weight_dtype"], generation["attention"]) == ("q3_k_l", "eager")
    deep = sample("llama-bench-depth.md")
    assert [(row["input_tokens"], row["output_tokens"]) for row in deep.rows] == [
        (32768, 32)
    ] and deep.warnings


@pytest.mark.parametrize(
    ("name", "conditions"),
    [("nccl-tests-old-all-reduce.txt", {}), ("kineto-shapes.json.gz", {"gpu": "a100-sxm-40gb"})],
)
def test_calibrating_on_a_tools_file_lowers_the_error(shared, tmp_path, name, conditions):
    (error,) = roofcast.calibrate(
        shared / "formats" / name, out=tmp_path / "c.json", **conditions
    ).errors
    assert error.after < error.before


def test_a_power_log_gives_its_run_the_power_under_load(write, tmp_path):
    files = [write("b.json", BENCH), write("p.csv", POWER_LOG)]
    (row,) = import_measurements(files, {"gpu": "h100"})[0]["serving"]
    assert (row.number("measured_power_w"), row.number("length_spread")) == (400, 0)
    roofcast.calibrate(files, gpu="h100", engine_version="0.35.0", out=tmp_path / "c.json")
    point = {"gpu": "h100", "batch": 8, "input_tokens": 512, "output_tokens": 128}
    before, after = (
        roofcast.estimate("llama-3.1-8b", **point, calibration=c)
        for c in (None, tmp_path / "c.json")
    )
    assert abs(after.tpot_ms - 14) < abs(before.tpot_ms - 14)
    assert after.certainty.step_time_interval == before.certainty.step_time_interval


def test_runs_on_a_port_leave_cuda_alone(write, tmp_path):
    roofcast.calibrate(
        write("b.json", BENCH), gpu="mi300x", engine_version="0.35.0", out=tmp_path / "c.json"
    )
    point = {"input_tokens": 512, "output_tokens": 128}
    (cuda, amd), (cuda_after, amd_after) = (
        [
            roofcast.estimate("llama-3.1-8b", gpu=g, **point, calibration=c)
            for g in ("h100", "mi300x")
        ]
        for c in (None, tmp_path / "c.json")
    )
    assert cuda_after.tpot_ms == cuda.tpot_ms and amd_after.tpot_ms > amd.tpot_ms
    unmeasured = roofcast.estimate("llama-3.1-8b", gpu="mi300x", engine="trtllm", **point)
    assert unmeasured.certainty.unchecked and not amd_after.certainty.unchecked


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (BENCH, "", "Add --gpu."),
        (BENCH | {"failed": 3}, "--gpu h100", "requests failed"),
        (json.dumps(BENCH)[:-5], "--gpu h100", "cut short"),
        (POWER_LOG, "", "does not say what ran"),
        (
            "model,gpu,output_tokens,measured_tpot_ms\nllama-3.1-8b,h100,9,9",
            "--tp 2",
            "--tp is for tools' files",
        ),
    ],
)
def test_what_cannot_be_fitted_says_why(write, run, tmp_path, content, options, message):
    done = run("calibrate", write("f", content), options, "--out", tmp_path / "c.json")
    assert done.status == 2 and message in done.err and not (tmp_path / "c.json").exists()
