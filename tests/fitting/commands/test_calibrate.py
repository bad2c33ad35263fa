import pytest

import roofcast
from roofcast import InputError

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
    assert error.before == pytest.approx(1 - 1 / 1.3)
    assert error.after < error.before / 2


def test_kernel_rows_reach_serving_on_that_gpu_and_leave_measured_ones_alone(slower, tmp_path):
    out = tmp_path / "mine.json"
    roofcast.calibrate(slower("kernels", KERNEL, KERNELS, "time_us", 1.5), out=out)

    def ttft_ms(gpu, calibration):
        job = {"batch": 1, "input_tokens": 4000, "output_tokens": 2, "calibration": calibration}
        return roofcast.estimate("llama-3.2-3b", gpu=gpu, **job).ttft_ms

    assert 1.25 < ttft_ms("l4", out) / ttft_ms("l4", None) < 1.55
    assert ttft_ms("h100", out) == ttft_ms("h100", None)


def test_a_few_rows_do_not_narrow_a_new_gpus_interval(slower, tmp_path):
    table, out = slower("kernels", KERNEL, KERNELS, "time_us", 1.3), tmp_path / "mine.json"
    roofcast.calibrate(table, out=out)
    before, after = (roofcast.predict("kernels", table, calibration=c)[0] for c in (None, out))
    assert after["time_us_high"] / after["time_us"] == pytest.approx(
        before["time_us_high"] / before["time_us"], rel=1e-3
    )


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
