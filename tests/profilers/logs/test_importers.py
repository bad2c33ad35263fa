import json

import pytest

import roofcast
from roofcast import InputError
from roofcast.models.files import kinds
from roofcast.profilers import formats
from roofcast.profilers.benchmarked import Benchmarked
from roofcast.profilers.importers import import_measurements
from roofcast.profilers.logs.imported import checked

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


def test_dcgms_line_of_units_is_no_gpu(root):
    (log,) = roofcast.inspect(root / "tests" / "samples" / "dcgm.txt").logs
    assert (log.gpu, log.energy_j) == ("0", 413)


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
    # Only the console repeats the client's arguments.
    assert console == rounded | {"dataset": "random", "shared_prefix_tokens": 0}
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


@pytest.mark.parametrize(
    ("recorded", "spread", "prefix"),
    [
        ({}, 0.3, 200),
        ({"dataset_name": "random", "random_range_ratio": "0.5"}, 0.5, 0),
        ({"length_spread": "0.5", "shared_prefix_tokens": "0"}, 0.5, 0),  # as a plan prints it
        ({"dataset_name": "random", "random_prefix_len": 64}, 0, 64),
        ({"dataset_name": "sharegpt"}, None, 0),
        # SGLang's client draws lengths from 0.6 to 1 times the nominal one, so 0.8 +- 0.2.
        (
            {
                "dataset_name": "random",
                "random_range_ratio": 0.6,
                "total_output_tokens_retokenized": 1,
            },
            0.25,
            0,
        ),
    ],
)
def test_a_scenario_gives_a_run_only_the_traffic_that_it_does_not_record(
    write, recorded, spread, prefix
):
    text = 'gpu = "h100"\nlength_spread = 0.3\nshared_prefix_tokens = 200'
    run = BENCH | recorded | {"total_output_tokens": BENCH["total_output_tokens"] + 1}
    tables, _ = import_measurements(
        [write("b.json", run)], {}, Benchmarked.read(write("s.toml", text))
    )
    (row,) = tables["serving"]
    assert row.number("length_spread") == pytest.approx(spread)
    assert row.number("shared_prefix_tokens") == prefix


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


SET_ASIDE = "INFO Available KV cache memory: 61.2 GiB\n"


WARMED_UP = (
    "INFO Memory after warmup: 60.1 GiB free, 0.5 GiB committed to the KV cache, 1.0 GiB kept for "
    "transient activations (0.9 GiB allocated at peak, 1.0 GiB of torch reservation growth); 30000 "
    "KV cache blocks (58.59 GiB) fit within the requested 79.1 GiB.\n"
)


TOKENS = "INFO GPU KV cache size: 480,000 tokens\n"


@pytest.mark.parametrize(
    ("log", "pool_gib"),
    [(SET_ASIDE + WARMED_UP + TOKENS, 58.59), (WARMED_UP + TOKENS + SET_ASIDE + TOKENS, 61.2)],
)
def test_the_pool_is_the_final_one_of_the_last_start(write, log, pool_gib):
    (row,) = roofcast.inspect(write("vllm.log", log)).rows
    assert row == {"kv_pool_gib": pool_gib, "kv_pool_tokens": 480_000}


@pytest.mark.parametrize(
    ("metric", "bound_by"),
    [("gpu__dram_throughput", "cache"), ("dram__throughput", "cache"), ("other", "memory")],
)
def test_dram_is_blamed_only_if_its_counter_is_high(write, metric, bound_by):
    names = ("sm__throughput", "gpu__compute_memory_throughput", metric)
    header = ",".join(f"{name}.avg.pct_of_peak_sustained_elapsed" for name in names)
    page = f"ID,Process ID,Kernel Name,{header}\n,,,%,%,%\n0,1,k,10,85,5\n"
    assert roofcast.inspect(write("ncu.csv", page)).launches[0].bound_by == bound_by


def trace_from(write, sample_text, gpu_name):
    properties = {"deviceProperties": [{"id": 0, "name": gpu_name}]}
    return write("trace.json", properties | json.loads(sample_text("trace.json")))


@pytest.mark.parametrize("gpu_name", ["NVIDIA A100-SXM4-40GB", "NVIDIA A100-PG509-200"])
def test_another_gpu_than_the_traces_is_refused(write, sample_text, gpu_name):
    path = trace_from(write, sample_text, gpu_name)
    for gpu in ("h200", write("mine.toml", 'like = "h200"')):
        with pytest.raises(InputError, match=f"recorded on {gpu_name}.*a100-sxm-40gb"):
            roofcast.inspect(path, gpu=gpu)
    assert roofcast.inspect(path, gpu="a100-40gb").operators[0].estimated_us


def test_a_slice_or_a_profiles_device_file_may_have_made_the_trace(write, sample_text):
    path = trace_from(write, sample_text, "NVIDIA H100 80GB HBM3 MIG 3g.40gb")
    assert roofcast.inspect(path, gpu="h100:3g.40gb").operators[0].estimated_us
    with pytest.raises(InputError, match="recorded on"):
        roofcast.inspect(path, gpu="h200:3g.71gb")
    path = trace_from(write, sample_text, "NVIDIA H100 NVL MIG 3g.47gb")
    own = write("mine.toml", 'like = "h100"\nid = "nvidia-h100-nvl-mig-3g-47gb"\nsms = 60')
    assert roofcast.inspect(path, gpu=own).operators[0].estimated_us


def test_a_gpu_outside_the_catalogue_keeps_its_name(write, sample_text):
    found = roofcast.inspect(trace_from(write, sample_text, "NVIDIA PG509-210"), gpu="a100")
    assert found.gpu == "NVIDIA PG509-210" and "estimates are for a100" in found.warnings[0]


def test_a_new_format_needs_only_its_row_in_the_table(write, monkeypatch):
    def read_timer(path):
        size, time_us = path.read_text().split()[1:]
        shape = {"op": "gemm", "dtype": "bf16", **dict.fromkeys("mnk", int(size))}
        return checked(
            "kernels", [{"gpu": "h100", **shape, "measured_time_us": float(time_us)}], []
        )

    kind = kinds.Kind("gemm-timer", "benchmark", "a timer's output", "^GEMM-TIMER", "")
    monkeypatch.setattr(kinds, "known_kinds", lambda: (kind,))
    timer = formats.Format("gemm-timer", read_timer)
    monkeypatch.setattr(formats, "FORMATS", (*formats.FORMATS, timer))
    path = write("timer.txt", "GEMM-TIMER 4096 201.5")
    assert roofcast.inspect(path).format == "gemm-timer"
    (row,) = import_measurements([path], {})[0]["kernels"]
    assert (row.count("k"), row.number("measured_time_us")) == (4096, 201.5)
    with pytest.raises(InputError, match="is gemm-timer output, but cut short"):
        roofcast.inspect(write("timer.txt", "GEMM-TIMER 4096"))


def test_the_docs_list_every_format(root):
    page = (root / "docs" / "profiling.md").read_text()
    assert [each.name for each in formats.FORMATS if f"`{each.name}`" not in page] == []


def test_a_log_with_no_dates_may_pass_midnight(write):
    lines = [f"{clock} 0 400" for clock in ("23:59:58", "23:59:59", "00:00:00", "00:00:01")]
    (log,) = roofcast.inspect(write("dmon.txt", "\n".join(["#Time gpu pwr", *lines]))).logs
    assert (log.duration_s, log.energy_j) == (3, 1200)


def test_a_start_up_log_may_be_copied_from_a_web_page(write):
    log = "INFO Model loading took 15.0\N{NO-BREAK SPACE}GiB\n" + TOKENS
    assert roofcast.inspect(write("vllm.log", log)).rows[0]["weights_gib"] == 15
