import inspect
import shlex

import pytest
import typer.main

import roofcast
from roofcast.cli.app import build_app

PLAN = "plan llama-3.1-8b --ttft 2s --tpot 50ms --gpu h100"
SIMULATE = "simulate llama-3.1-8b --gpu h100 --workload chat --rate 5 --requests 200"
KEYS = {
    f"{PLAN} --workload chat --rate 5 --requests 200": "options record",
    SIMULATE: "requests completed rejected ttft_ms tpot_ms itl_ms e2e_s output_tokens_per_s power_w prefix_hit_rate",
    f"{SIMULATE} --interval --ttft 1s --percentile 95": "intervals meets_targets",
    "memory qwen3-8b --gpu l40s --context 8k --engine vllm": "parameters active_parameters weights_bytes kv_bytes peak_bytes fits kv_pool_tokens",
    "estimate qwen3-8b --gpu l40s --batch 4 --input-tokens 100 --output-tokens 10": "ttft_ms tpot_ms power_w bound_by",
}


@pytest.mark.parametrize("command", KEYS)
def test_each_command_prints_text_or_one_json_document(run, command):
    text, document = run(command), run(command, "--json")
    assert (text.status, text.err, document.status, document.err) == (0, "", 0, "")
    assert set(KEYS[command].split()) <= document.json.keys()
    assert document.json["record"]["calibration"] in text.out


def test_the_catalogues_print(run):
    assert run("gpus --json").json == roofcast.list_gpus()
    assert run("models --json").json == roofcast.list_models()
    assert "h100-sxm" in run("gpus").out and "llama-3.1-70b" in run("models").out


def test_every_command_has_an_api_twin_with_the_same_names():
    for name, command in typer.main.get_command(build_app()).commands.items():
        twin = getattr(roofcast, name if name in roofcast.__all__ else f"list_{name}")
        python_only = {"example_inputs", "args", "peft_config", "tiers", "outages", "controllers"}
        on_the_command_line = {parameter.name for parameter in command.params} - {"as_json"}
        assert on_the_command_line == inspect.signature(twin).parameters.keys() - python_only


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        (f"{PLAN} --trace nowhere.csv", 2, "nowhere.csv: no such file"),
        (f"{PLAN} --gpu h10O --workload chat --rate 1", 2, "nearest names are h100-sxm"),
        (f"{PLAN} --workload chat --rate -3", 2, "--rate -3.0 is out of range"),
        (f"{PLAN} --workload chat", 2, "Add --rate"),
        (f"{PLAN} --rate 1", 2, "No traffic is given"),
        (f"{PLAN} --workload chat --rate 1 --concurrency 4", 2, "do not go together"),
        (f"{PLAN} --workload chat --rate 1 --ttft 2", 2, "with the unit"),
        (f"{PLAN} --workload chat --rate 1 --weight-dtype int4", 2, "Name a checkpoint"),
        (f"{PLAN} --workload chat --rate 1 --save /no/such/plan.toml", 2, "cannot be written"),
        ("plan llama-3.1-8b --gpu h20 --workload chat --rate 1 --ttft 1s --mix", 2, "have none"),
        ("plan llama-2-7b --workload rag --rate 1 --ttft 9s", 2, "exceed the context of 4,096"),
        ("memory llama-3.1-8b --gpu RTX-3050", 2, "nearest names are rtx-"),
        ("memory lama-3.1-8b", 2, "nearest names are llama-3.1-8b"),
        ("memory nobody/nothing", 2, "not in the Hugging Face cache"),
        ("memory llama-3.1-8b --batch 0", 2, "--batch 0"),
        ("memory llama-3.1-8b --context -1", 2, "--context -1"),
        (f"{SIMULATE} --tp 3", 2, "Use 2 or 4"),
        (f"{SIMULATE} --engine vlm", 2, "Use one of: vllm"),
        (
            "simulate llama-3.1-405b --gpu h100 --tp 8 --workload chat --rate 1",
            1,
            "weights take 94.5 GiB",
        ),
        ("estimate llama-3.1-70b --gpu l4 --input-tokens 1 --output-tokens 1", 1, "does not fit"),
    ],
)
def test_a_fault_gets_one_line(run, command, status, message):
    done = run(command)
    assert (done.status, done.out, done.err.count("\n")) == (status, "", 1)
    assert message in done.err


def test_a_no_exits_with_1(run):
    assert run("memory llama-3.1-405b --gpu h100 --tp 8 --json").json["fits"] is False
    assert run("memory llama-3.1-405b --gpu h100 --tp 8").status == 1
    done = run("plan llama-3.1-405b --gpu l4 --workload chat --rate 1 --gpus 8 --ttft 1s")
    assert done.status == 1 and "cannot run on these GPUs" in done.out


def test_requests_past_the_context_are_rejected_and_miss_the_targets(run, write):
    trace = write("t.csv", "arrived_at,input_tokens,output_tokens\n0,100,10\n1,5000,10\n")
    command = ("simulate llama-2-7b --gpu h100 --ttft 9s --json --trace", trace)
    short, raised = run(*command).json, run(*command, "--context 8k").json
    assert (short["completed"], short["rejected"], short["meets_targets"]) == (1, 1, False)
    assert "--context 5010" in short["warnings"][0]
    assert (raised["rejected"], raised["meets_targets"]) == (0, True)


def test_a_scenario_finds_its_trace_from_any_folder_and_names_a_mistyped_key(run, write):
    write("plans/t.csv", "arrived_at,input_tokens,output_tokens\n0,100,10\n1,500,10\n")
    text = 'model = "qwen3-8b"\n[deployment]\ngpu = "h100"\n[traffic]\ntrace = "t.csv"\n'
    assert run("simulate --json", write("plans/a.toml", text)).json["completed"] == 2
    done = run(
        "simulate", write("plans/b.toml", text.replace("[traffic]", "replicsa = 2\n[traffic]"))
    )
    assert (
        done.status == 2 and "b.toml: 'replicsa'" in done.err and "nearest are replicas" in done.err
    )


def test_names_cannot_reach_the_terminal_as_commands(run, write):
    device = write("odd.toml", 'like = "h100"\nid = "[red]x\\u001b[2J"')
    assert "[red]x\\x1b[2J" in run("memory qwen3-8b --gpu", device).out


def test_the_readme_shows_the_plan_that_make_plan_prints(root, run, full_samples):
    command = next(
        line for line in (root / "Makefile").read_text().splitlines() if "/roofcast plan" in line
    )
    words = shlex.split(command)[1:]
    assert f"$ roofcast {' '.join(words)}\n{run(*words).out}```" in (root / "README.md").read_text()
