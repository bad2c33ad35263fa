"""--config gives what the same options would, under those that the user adds."""

import pytest

import roofcast

LLAMA = "meta-llama/Llama-3.1-8B-Instruct"
SCRIPT = f"vllm serve {LLAMA} -tp 2 --max-model-len 4096 --max-num-seqs 8 --api-key s3cret --new 1"
OPTIONS = {"tp": 2, "context": 4096, "max_num_seqs": 8, "engine": "vllm"}
TRAFFIC = {"input_tokens": 200, "output_tokens": 20, "rate": 2, "requests": 20}
QUICK = {"disaggregate": False, "savings": False, "top": 1}


def without_config(result):
    return {key: value for key, value in result.to_dict().items() if key != "config"}


@pytest.mark.parametrize(
    ("command", "own", "same"),
    [
        (roofcast.memory, {}, OPTIONS),
        (roofcast.simulate, TRAFFIC, OPTIONS),
        (roofcast.estimate, {"input_tokens": 200, "output_tokens": 20}, OPTIONS),
    ],
)
def test_a_config_is_its_options_and_others_override_it(write, command, own, same):
    script = write("serve.sh", SCRIPT)
    answer = command(config=script, gpu="h100", **own)
    assert without_config(answer) == command(LLAMA, gpu="h100", **own, **same).to_dict()
    changed = command("qwen3-8b", config=[script], gpu="h100", tp=1, **own)
    typed = command("qwen3-8b", gpu="h100", **own, **same | {"tp": 1})
    assert without_config(changed) == typed.to_dict()
    config = changed.to_dict()["config"]
    assert (config["tool"], config["unmodelled"]) == ("vllm", ["--new"])
    assert config["read"].items() >= {"model": LLAMA, **OPTIONS}.items()
    assert "--tp 2" in str(answer) and "Not modelled: --new." in str(answer)


def test_a_config_overrides_a_scenario(write):
    text = 'model = "qwen3-8b"\n[deployment]\ngpu = "h100"\ntp = 4\n[traffic]\nworkload = "chat"\n'
    run = roofcast.simulate(write("s.toml", text), config=write("s.sh", SCRIPT), **TRAFFIC)
    assert (run.model, run.gpu, run.tp) == ("llama-3.1-8b", "h100-sxm", 2)


def test_a_plan_keeps_the_context_searches_the_layout_and_embeds_no_file(write, tmp_path):
    page = tmp_path / "plan.html"
    quick = QUICK | {"report": page}
    plan = roofcast.plan(config=write("s.sh", SCRIPT), gpu="h100", ttft="1s", **TRAFFIC, **quick)
    assert plan.options[0].command == f"vllm serve {LLAMA} --max-model-len 4096"
    assert "--tp, --max-num-seqs" in plan.config.notes[-1]
    assert "roofcast plan --config" in page.read_text() and "s3cret" not in page.read_text()


def test_a_wider_replica_still_spreads_its_experts_over_all_its_gpus(write):
    script = write("s.sh", "vllm serve Qwen/Qwen3-30B-A3B -tp 2 --enable-expert-parallel")
    answer = roofcast.memory(config=script, gpu="h100", tp=4)
    typed = roofcast.memory("Qwen/Qwen3-30B-A3B", gpu="h100", tp=4, ep=4)
    assert without_config(answer) == typed.to_dict()


def test_a_model_out_of_reach_is_taken_by_its_name_or_asked_for(write, run, monkeypatch):
    def refuse(repository, *_):
        raise roofcast.InputError(f"{repository}: the Hub is out of reach.")

    monkeypatch.setattr("roofcast.models.checkpoints.catalogue.download_config", refuse)
    named = write("named.sh", "vllm serve Someone/Qwen3-8B-FP8-dynamic --dtype bfloat16")
    answer = roofcast.memory(config=named, gpu="h100")
    assert (answer.model, answer.weight_dtype) == ("Someone/Qwen3-8B-FP8-dynamic", "fp8")
    assert "taken to be qwen3-8b in fp8" in answer.warnings[0]
    awq = write("awq.sh", "vllm serve Someone/Qwen3-8B-AWQ -q awq --max-model-len 4096")
    plan = roofcast.plan(config=awq, gpu="l4", ttft="1s", **TRAFFIC, **QUICK)
    assert plan.options[0].command == "vllm serve Someone/Qwen3-8B-AWQ --max-model-len 4096"
    other = write("other.sh", "vllm serve Someone/Else -dp 2 --dtype half")
    assert "give MODEL" in run("memory --gpu h100 --config", other).err
    read = run("memory qwen3-8b --gpu h100 --json --config", other).json["config"]["read"]
    assert (read["model"], read["replicas"]) == ("Someone/Else", 2)


def test_calibrate_takes_the_deployment_from_a_config(write, root, tmp_path):
    runs = root / "tests/samples/bench.json"
    script = write("s.sh", f"vllm serve {LLAMA} -tp 2")
    read = roofcast.calibrate(runs, config=script, gpu="h100", out=tmp_path / "a.json")
    typed = roofcast.calibrate(
        runs, model=LLAMA, engine="vllm", tp=2, gpu="h100", out=tmp_path / "b.json"
    )
    assert read.errors == typed.errors and read.config.read["tp"] == 2


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        ("simulate --config", ["MODEL", "--gpu", "--trace"]),
        ("simulate", ["--config"]),
        ("plan", ["--config"]),
        ("memory --gpu h100 --config", ["Give MODEL"]),
        ("memory qwen3-8b --train full --config", ["a server's command", "not a trainer's"]),
    ],
)
def test_what_is_missing_or_misplaced_is_named(write, run, words, wanted):
    outcome = run(words, write("serve.sh", "vllm serve /weights --api-key s3cret"))
    assert outcome.status == 2 and "s3cret" not in outcome.err
    assert all(each in outcome.err for each in wanted), outcome.err
