"""Slips that would otherwise lose a file, or give a wrong answer in silence."""

import csv
import io
import shutil
import subprocess
import sys

import pytest

import roofcast

SIMULATE = "simulate qwen3-8b --gpu h100"
HEADER = "arrived_at,input_tokens,output_tokens\n"


@pytest.fixture(autouse=True)
def samples(root, tmp_path, monkeypatch):
    shutil.copytree(root / "tests" / "samples", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    "command",
    [
        f"{SIMULATE} --trace day.csv --over-time day.csv",
        f"{SIMULATE} --trace day.csv --per-request stored/../day.csv",
        "simulate service.toml --trace day.csv --timeline service.toml",
        "plan qwen3-8b --workload chat --rate 1 --ttft 1s --prices prices.csv --save prices.csv",
        "sweep service.toml --vary tp=1,2 --out service.toml",
        "sweep service.toml --vary trace=day.csv --store stored --out day.csv",
        "inspect trace.json --plot trace.json",
    ],
)
def test_an_output_never_replaces_an_input(run, tmp_path, command):
    (tmp_path / "stored").mkdir(exist_ok=True)
    before = (path := tmp_path / command.split()[-1]).read_bytes()
    done = run(command)
    assert done.status == 2 and "both read and" in done.err and path.read_bytes() == before


def test_a_time_in_a_file_or_a_sweep_needs_its_unit(run, tmp_path):
    swept = run("sweep service.toml --vary ttft=20 --store . --workers 1")
    assert "with the unit" in " ".join(swept.out.split())
    edit(tmp_path / "service.toml", '"2s"', "200")
    assert "service.toml: ttft = 200 has no unit" in run("simulate service.toml").err


def test_a_given_pool_does_not_make_the_weights_fit(run):
    done = run("simulate llama-3.1-70b --gpu t4 --trace day.csv --kv-cache-tokens 65000")
    assert done.status == 1 and "does not fit" in done.err
    assert "does not fit" in run("study headinfer --model llama-3.1-70b --gpu t4").out


def test_an_overloaded_fleet_says_so_without_targets(run, tmp_path):
    (tmp_path / "f.toml").write_text('model = "qwen3-8b"\ngpu = "l4"\nworkload = "chat"\nrate = 20')
    assert "is overloaded" in run("fleet f.toml --duration 30s").out
    assert "is overloaded" not in run("fleet f.toml --duration 5min --rate 0.2").out


def test_measurements_in_the_wrong_unit_or_column_are_noticed(run, tmp_path):
    edit(tmp_path / "my-runs.csv", "measured_tpot_ms", "measured_tpot")
    assert (
        "measured_tpot_ms" in run("calibrate my-runs.csv --out c.json --json").json["warnings"][0]
    )
    edit(tmp_path / "my-runs.csv", ".5,", "000,")
    done = run("calibrate my-runs.csv --out d.json")
    assert done.status == 2 and "measured_ttft_ms is about" in done.err


def test_thousands_points_are_read_beside_decimal_commas(tmp_path):
    clean = roofcast.predict("serving", path := tmp_path / "my-runs.csv")
    for old, new in ((",", ";"), (".5", ",5"), (".25", ",25"), (".75", ",75"), ("1000", "1.000")):
        edit(path, old, new)
    assert roofcast.predict("serving", path) == clean


def test_a_price_lists_count_under_another_name_is_refused(run, tmp_path):
    edit(tmp_path / "prices.csv", "gpus", "num_gpus")
    assert "rename it gpus" in run("gpus --prices prices.csv").err


@pytest.mark.parametrize(
    ("time", "said"),
    [
        (lambda n: 46_000 + n / 86_400, None),
        (lambda n: 200 * n, "read as seconds, so its 30 requests span 5,800 s"),
        (lambda n: 60 * (n // 10), "rounded"),
        (lambda n: n / 5, None),
    ],
    ids=["days", "milliseconds", "whole minutes", "seconds"],
)
def test_the_answer_says_how_an_odd_clock_was_read(run, write, time, said):
    trace = write("t.csv", HEADER + "".join(f"{time(n)},9,9\n" for n in range(30)))
    warnings = run(SIMULATE, "--json --trace", trace).json["warnings"]
    assert said in warnings[0] if said else not warnings


def test_failed_requests_of_an_own_log_are_left_out(run, write):
    log = write("log.jsonl", '{"t": 0, "u": {"i": 9, "o": 9}}\n{"t": 1, "u": null}')
    names = "--trace-columns arrived_at=t,input_tokens=u.i,output_tokens=u.o"
    done = run(SIMULATE, names, "--json --trace", log).json
    assert done["completed"] == 1 and "lack a token count" in done["warnings"][0]


def test_a_services_name_stays_text_in_a_tables_header(run, tmp_path):
    services = '[[services]]\nname = "=1+1\\u001b"\n[[services]]\nname = "b"'
    top = 'model = "qwen3-8b"\ngpu = "h100"\nworkload = "chat"\nrate = 1\nduration = "10s"\n'
    (tmp_path / "f.toml").write_text(top + services)
    assert run("fleet f.toml --over-time f.csv").status == 0
    header = next(csv.reader(io.StringIO((tmp_path / "f.csv").read_text())))
    assert {name[:9] for name in header if "1+1" in name} == {"'=1+1\\x1b"}


def test_a_terminal_that_knows_only_ascii_gets_escapes(write, monkeypatch):
    device = write("gpu.toml", 'like = "h100"\nid = "carte \u00e9"')
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    program = "from roofcast.cli.main import main; main()"
    words = [sys.executable, "-c", program, "memory", "qwen3-8b", "--gpu", device]
    assert "carte \\xe9" in subprocess.run(words, capture_output=True, text=True).stdout


def test_a_scenario_given_for_a_model_is_sent_to_its_command(run):
    assert "roofcast simulate" in run("plan service.toml").err


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ("--trace before.prom --trace after.prom", "--trace before.prom after.prom"),
        ("service.toml --trace after.prom", "--trace after.prom service.toml"),
    ],
)
def test_further_files_of_a_trace_need_no_option(run, usual, other):
    command = "simulate --gpu h100 --window 1h --requests 50" + " qwen3-8b" * ("toml" not in usual)
    done = run(command, other)
    assert done.status == 0 and done.out == run(command, usual).out


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ("compare service.toml bench.json", "compare bench.json service.toml"),
        (
            "calibrate bench.json --model qwen3-8b --gpu h100 --out own.json",
            "calibrate qwen3-8b bench.json --gpu h100 --out own.json",
        ),
    ],
)
def test_the_deployment_may_stand_among_the_results(run, usual, other):
    done = run(other)
    assert done.status == 0 and done.out == run(usual).out


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"trace": "before.prom,after.prom"}, "without commas"),
        ({"trace": "localhost:9090"}, "http://"),
        ({"config": "vllm serve Qwen/Qwen3-8B"}, "Save the command in a file"),
    ],
)
def test_what_is_no_file_gets_the_likely_fix(options, advice):
    with pytest.raises(roofcast.InputError, match=advice):
        roofcast.simulate("qwen3-8b", gpu="h100", **options)
