import json

import pytest

import roofcast
from roofcast import InputError
from roofcast.models.records.calibration import load_calibration
from roofcast.models.serving.engines import load_engine

RUN = "model,gpu,engine,engine_version,load,concurrency,input_tokens,output_tokens"
RUNS = [f"llama-3.1-8b,rtx-a5000,vllm,0.35.0,static,{batch},200,50" for batch in (1, 4, 16)]
KERNEL = "gpu,library,op,dtype,m,k,n"
KERNELS = [f"l4,vllm,gemm,bf16,{m},4096,4096" for m in (2048, 4096, 8192)]
JOB = "model,gpu,framework,method,micro_batch,seq_len,recompute"
JOBS = [f"llama-3.2-3b,h100,torchtune,lora,{batch},2048,none" for batch in (1, 2, 3)]


@pytest.fixture
def slower(write):
    """A table from a made-up machine, whose figure is a factor above the shipped estimate."""

    def table(kind, header, rows, figure, factor):
        answers = roofcast.predict(kind, write("cases.csv", "\n".join([header, *rows])))
        lines = [f"{row},{a[figure] * factor}" for row, a in zip(rows, answers, strict=True)]
        return write(f"{kind}.csv", "\n".join([f"{header},measured_{figure}", *lines]))

    return table


@pytest.mark.parametrize(
    "table",
    [
        ("serving", RUN, RUNS, "tpot_ms"),
        ("kernels", KERNEL, KERNELS, "time_us"),
        ("memory", JOB, JOBS, "peak_allocated_gib"),
    ],
    ids=lambda table: table[0],
)
def test_three_rows_halve_the_error_on_rows_left_out(slower, tmp_path, table):
    (error,) = roofcast.calibrate(slower(*table, 1.3), out=tmp_path / "mine.json").errors
    assert (error.figure, error.rows) == (table[3], 3)
    assert error.before == pytest.approx(1 - 1 / 1.3, rel=1e-4)
    assert error.after < error.before / 2


def test_kernel_rows_reach_serving_on_that_gpu_and_leave_measured_ones_alone(slower, tmp_path):
    out = tmp_path / "mine.json"
    roofcast.calibrate(slower("kernels", KERNEL, KERNELS, "time_us", 1.5), out=out)

    def ttft_ms(gpu, calibration):
        job = {"batch": 1, "input_tokens": 4000, "output_tokens": 2, "calibration": calibration}
        return roofcast.estimate("llama-3.2-3b", gpu=gpu, **job).ttft_ms

    assert 1.25 < ttft_ms("l4", out) / ttft_ms("l4", None) < 1.55
    assert ttft_ms("h100", out) == ttft_ms("h100", None)


def test_kernel_rows_narrow_only_the_resource_that_they_waited_for(slower, write, tmp_path):
    """The rows are large GEMMs, on a GPU of whose microarchitecture none was measured."""
    rows = [row.replace("l4,", "rtx-3090,") for row in KERNELS]
    roofcast.calibrate(slower("kernels", KERNEL, rows, "time_us", 1.3), out=tmp_path / "c.json")
    cases = write("cases.csv", f"{KERNEL}\n{rows[1]}\nrtx-3090,vllm,gemm,bf16,16,64,64")
    before, after = (
        [each["time_us_high"] / each["time_us"] for each in answers]
        for answers in (
            roofcast.predict("kernels", cases, calibration=c) for c in (None, tmp_path / "c.json")
        )
    )
    assert after[0] < 0.95 * before[0]
    assert after[1] == pytest.approx(before[1], rel=0.02)


PLAN = """model = "llama-3.1-8b"
[deployment]
gpu = "l40s"
tp = 2
replicas = 6
spare = 1
kv_dtype = "fp8"
max_batched_tokens = 1024
[cache]
prefix_caching = false
"""
REPLICA = {"gpu": "l40s", "tp": 2, "kv_dtype": "fp8", "max_batched_tokens": 1024}
SLOWER = 1.25


@pytest.fixture
def benchmarks(write):
    """What `vllm bench serve` would save of one replica of the plan, on a slower machine."""
    loads = [(2, 400, 100), (16, 1000, 100), (48, 500, 200)]
    header = (
        f"model,engine_version,{','.join(REPLICA)},concurrency,requests,input_tokens,output_tokens"
    )
    same = f"llama-3.1-8b,{load_engine().version},{','.join(map(str, REPLICA.values()))}"
    lines = [f"{same},{c},{4 * c},{i},{o}" for c, i, o in loads]
    answers = roofcast.predict("serving", write("cases.csv", "\n".join([header, *lines])))
    return [
        {
            "backend": "openai",
            "model_id": "/models/served",
            "max_concurrency": clients,
            "num_prompts": 4 * clients,
            "completed": 4 * clients,
            "total_input_tokens": 4 * clients * inputs,
            "total_output_tokens": 4 * clients * outputs,
            "mean_ttft_ms": answer["ttft_ms"] * SLOWER,
            "mean_tpot_ms": answer["tpot_ms"] * SLOWER,
            "output_throughput": answer["output_tokens_per_s"] / SLOWER,
        }
        for (clients, inputs, outputs), answer in zip(loads, answers, strict=True)
    ]


def estimates(out, model="llama-3.1-8b", **changes):
    point = REPLICA | changes | {"batch": 16, "input_tokens": 800, "output_tokens": 100}
    del point["max_batched_tokens"]
    return [roofcast.estimate(model, **point, calibration=each) for each in (None, out)]


def moved(out, *model, **changes):
    before, after = estimates(out, *model, **changes)
    return after.tpot_ms / before.tpot_ms


def test_a_saved_plan_says_what_its_benchmarks_ran_on(benchmarks, write, tmp_path):
    files = [write(f"run-{number}.json", run) for number, run in enumerate(benchmarks)]
    done = roofcast.calibrate(
        [write("plan.toml", PLAN), *files], out=(out := tmp_path / "own.json")
    )
    assert done.warnings == ["The runs are taken to be of one replica; --replicas says otherwise."]
    assert moved(out) == pytest.approx(SLOWER, rel=0.04)
    assert 1 < moved(out, gpu="h100") < moved(out) and 1 < moved(out, "qwen2.5-7b") < moved(out)
    before, after = (each.certainty.step_time_interval for each in estimates(out))
    assert after[1] - after[0] < 0.6 * (before[1] - before[0])

    own, *relatives = (each for each in done.intervals if each.figure == "tpot_ms")
    assert (own.runs, own.factor) == (3, pytest.approx(SLOWER, rel=0.04))
    for each in relatives:
        assert own.interval_after[1] < each.interval_after[1] < 1.02 * each.interval_before[1]
    assert len(relatives) == 2 and "another model on this GPU" in str(done)


@pytest.mark.parametrize(("clients", "figure"), [(2, "ttft_ms"), (32, "output_tokens_per_s")])
def test_runs_through_separate_pools_inform_the_one_that_prefills(write, tmp_path, clients, figure):
    header = (
        "model,gpu,tp,prefill_tp,engine_version,concurrency,requests,input_tokens,output_tokens"
    )
    run = f"llama-3.1-8b,l40s,2,1,0.36.0,{clients},{8 * clients},4000,50"
    (answer,) = roofcast.predict("serving", write("case.csv", f"{header}\n{run}"))
    measured = f"{answer['ttft_ms'] * SLOWER},{answer['output_tokens_per_s'] / SLOWER}"
    table = write(
        "run.csv", f"{header},measured_ttft_ms,measured_output_tokens_per_s\n{run},{measured}"
    )
    done = roofcast.calibrate(table, out=(out := tmp_path / "own.json"))
    assert [each.figure for each in done.errors] == [figure]
    before, after = estimates(out, tp=1, kv_dtype=None)
    assert 1.1 < after.ttft_ms / before.ttft_ms < SLOWER


def test_options_override_the_scenario(benchmarks, write, tmp_path):
    files = [write("plan.toml", PLAN), write("run.json", benchmarks[0])]
    done = roofcast.calibrate(files, tp=1, replicas=2, out=tmp_path / "own.json")
    assert "on 1 x l40s" in done.intervals[0].deployment and "one replica" not in str(done)


@pytest.mark.parametrize("broken", range(3))
@pytest.mark.parametrize(
    "factors",
    [
        {"mean_ttft_ms": 12},  # a cold start
        {"completed": 0.5},
        {"mean_ttft_ms": 1e-3, "mean_tpot_ms": 1e-3},
        {"mean_ttft_ms": 3, "mean_tpot_ms": 3, "output_throughput": 1 / 3},
    ],
    ids=["cold", "failed", "seconds", "slow"],
)
def test_one_broken_run_is_named_and_does_no_harm(benchmarks, write, tmp_path, factors, broken):
    benchmarks[broken] |= {key: benchmarks[broken][key] * by for key, by in factors.items()}
    files = [write("plan.toml", PLAN), write("runs.json", "\n".join(map(json.dumps, benchmarks)))]
    done = roofcast.calibrate(files, out=tmp_path / "own.json")
    (warning,) = (each for each in done.warnings if "runs.json" in each)
    assert f"line {broken + 1}" in warning and "left out" in warning
    del benchmarks[broken]
    good = write("good.json", "\n".join(map(json.dumps, benchmarks)))
    roofcast.calibrate([files[0], good], out=tmp_path / "clean.json")
    own, clean = (moved(tmp_path / name) for name in ("own.json", "clean.json"))
    if "that figure is left out" in warning:
        # Its sound figures may be kept, and can only bring the estimate nearer to the truth.
        assert abs(own - SLOWER) < abs(clean - SLOWER) + 0.02
    else:
        assert own == pytest.approx(clean, rel=0.01)


def test_a_run_counts_once_even_under_a_scenario_that_was_saved_again(benchmarks, write, tmp_path):
    first, second = (write(f"run-{number}.json", benchmarks[number]) for number in (0, 1))
    once, twice, more = (tmp_path / f"{name}.json" for name in ("once", "twice", "more"))
    roofcast.calibrate([write("plan.toml", PLAN), first], out=once)
    replanned = write("again.toml", PLAN.replace("1024", "2048"))
    done = roofcast.calibrate([replanned, first], calibration=once, out=twice)
    assert "run-0.json: skipped 1 row" in done.warnings[-1] and "no change" in str(done)
    assert twice.read_text() == once.read_text()
    done = roofcast.calibrate([replanned, first, second], calibration=once, out=more)
    assert done.intervals[0].runs == 1 and moved(more) != moved(once)


def test_rows_of_a_table_that_measure_alike_are_told_apart(write, tmp_path):
    first, both = (
        write(f"{n}.csv", "\n".join([f"{KERNEL},measured_time_us", *(f"{k},2000" for k in rows)]))
        for n, rows in enumerate((KERNELS[:1], KERNELS[:2]))
    )
    roofcast.calibrate(first, out=(once := tmp_path / "once.json"))
    done = roofcast.calibrate(both, calibration=once, out=tmp_path / "more.json")
    assert done.errors[0].rows == 1 and "skipped 1 row" in done.warnings[0]


def test_what_a_port_loses_is_not_said_to_carry_over_to_another_gpu(benchmarks, write, tmp_path):
    slow = {key: 3 * benchmarks[1][key] for key in ("mean_ttft_ms", "mean_tpot_ms")}
    slow["output_throughput"] = benchmarks[1]["output_throughput"] / 3
    files = [write("plan.toml", PLAN), write("run.json", benchmarks[1] | slow)]
    done = roofcast.calibrate(files, gpu="mi300x", out=(out := tmp_path / "own.json"))
    (other,) = (each for each in done.intervals if each.applies_to.endswith("another GPU"))
    assert other.factor == pytest.approx(moved(out, gpu="h100"), rel=0.15)


def test_a_calibration_without_its_model_of_error_is_refused(write, tmp_path):
    load_calibration().save(path := tmp_path / "whole.json")
    document = json.loads(path.read_text())
    del document["errors"]
    with pytest.raises(InputError, match=r"cut\.json: has no `errors`"):
        load_calibration(write("cut.json", document))


def test_a_file_whose_requests_failed_does_not_stop_the_others(benchmarks, write, tmp_path):
    files = [write("bad.json", benchmarks[0] | {"failed": 2}), write("good.json", benchmarks[1])]
    done = roofcast.calibrate([write("plan.toml", PLAN), *files], out=tmp_path / "own.json")
    assert done.intervals[0].runs == 1 and any("bad.json" in each for each in done.warnings)


def test_runs_of_no_stated_version_reach_plans_and_rows_that_state_none(slower, tmp_path):
    header = "model,gpu,tp,kv_dtype,concurrency,requests,input_tokens,output_tokens"
    rows = [f"llama-3.1-8b,l40s,2,fp8,{clients},{2 * clients},200,50" for clients in (1, 8, 32)]
    table = slower("serving", header, rows, "tpot_ms", 1.4)
    roofcast.calibrate(table, out=(out := tmp_path / "own.json"))
    before, after = (roofcast.predict("serving", table, calibration=c)[1] for c in (None, out))
    assert after["tpot_ms"] == pytest.approx(1.4 * before["tpot_ms"], rel=0.04)
    point = {"gpu": "l40s", "tp": 2, "kv_dtype": "fp8", "input_tokens": 200, "output_tokens": 50}
    loop = {"concurrency": 8, "requests": 16, "warm_up": 0}
    planned = roofcast.simulate("llama-3.1-8b", **point, **loop, calibration=out)
    assert planned.tpot_ms["mean"] == pytest.approx(after["tpot_ms"], rel=0.01)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ([PLAN], "Add the results of its benchmarks"),
        ([PLAN, PLAN], "is a second scenario"),
        (['model = "llama-3.1-8b"\nseq_len = 512', "{}"], "is a scenario for `roofcast train`"),
    ],
)
def test_a_scenario_that_cannot_serve_says_why(write, tmp_path, texts, message):
    files = [write(f"{n}.{'json' if t == '{}' else 'toml'}", t) for n, t in enumerate(texts)]
    with pytest.raises(InputError, match=message):
        roofcast.calibrate(files, out=tmp_path / "own.json")


def test_one_row_has_no_error_after(slower, tmp_path):
    table = slower("serving", RUN, RUNS[:1], "tpot_ms", 1.3)
    assert roofcast.calibrate([table], out=tmp_path / "mine.json").errors[0].after is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{KERNEL}\n{KERNELS[0]}", "has no measured figure"),
        (f"{KERNEL},measured_time_us\n{KERNELS[0]},-1", "line 2: measured_time_us"),
        (f"{KERNEL},measured_time_us\nl4,,fft,bf16,1,1,1,5", "line 2: .*op"),
        (f"{RUN},measured_tpot_ms\n{RUNS[0]},", "No row has a measured figure"),
        (f"{JOB},measured_peak_device_gib\n{JOBS[0]},", "No row has a measured figure"),
        (f"{RUN},measured_tpot_ms\n{RUNS[0].replace('a5000', 'x')},9", "line 2"),
    ],
)
def test_a_bad_table_is_named_and_nothing_is_written(write, tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        roofcast.calibrate(write("mine.csv", text), out=tmp_path / "mine.json")
    assert not (tmp_path / "mine.json").exists()


def test_a_table_is_never_overwritten(write):
    table = write("mine.csv", f"{KERNEL},measured_time_us\n{KERNELS[0]},900")
    with pytest.raises(InputError, match="one of the measurement tables"):
        roofcast.calibrate(table, out=table)


def test_misspelt_columns_are_named_and_the_users_own_are_not(write, run, tmp_path):
    header = "model,gpu,load,concurrency,input_tokens,output_tokens,weight_dtpye,team,measured_ttft"
    row = "llama-3.1-8b,h100,static,1,100,10,fp8,search,20"
    table = write("runs.csv", f"{header},measured_tpot_ms\n{row},5")
    done = run("predict serving", table)
    notes = roofcast.calibrate(table, out=tmp_path / "mine.json").warnings
    assert done.status == 0 and done.out.startswith("id,")
    for text in (done.err, "\n".join(notes)):
        assert text.count("is not read") == 2
        assert "Rename it weight_dtype" in text and "Rename it measured_ttft_ms" in text
