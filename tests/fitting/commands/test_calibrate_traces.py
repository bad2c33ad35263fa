"""`calibrate` on traces of whole steps: made-up ones with planted faults, and real ones."""

import json
import math
from bisect import bisect

import pytest

import roofcast
from roofcast.fitting.traces import comparisons
from roofcast.models.base.errors import InputError

MODEL = "llama-3.1-8b"
# A layer's kernels in their order: an operator of `estimate`, its share of that, and their name.
LAYER = [
    ("norm", 0.5, "rms_norm_kernel"),
    ("qkv", 1, "nvjet_tst_qkv"),
    ("rotary", 1, "rotary_embedding_kernel"),
    ("attention", 1, "flash_fwd_kernel"),
    ("attention_output", 1, "nvjet_tst_out"),
    ("all_reduce", 0.5, "cross_device_reduce_1stage"),
    ("norm", 0.5, "rms_norm_kernel"),
    ("mlp_up", 1, "nvjet_tst_up"),
    ("activation", 1, "act_and_mul_kernel"),
    ("mlp_down", 1, "nvjet_tst_down"),
    ("all_reduce", 0.5, "cross_device_reduce_1stage"),
]
HEAD = [
    ("embedding", 32, "index_kernel"),
    ("output", 32, "nvjet_tst_head"),
    ("gather_logits", 32, "ncclDevKernel_AllGather"),
    ("sampling", 32, "softmax_kernel"),
]
WEIGHTS = {"qkv": (4096, 6144), "attention_output": (4096, 4096), "mlp_up": (4096, 28672)}
WEIGHTS |= {"mlp_down": (14336, 4096), "output": (4096, 128256)}
KINDS = {
    "gemm": tuple(WEIGHTS),
    "attention": ("attention",),
    "other": ("norm", "rotary", "activation", "embedding", "sampling"),
    "collectives": ("all_reduce", "gather_logits"),
    "host": ("host",),
}
STEPS = {
    "decode": {"batch": 32, "input_tokens": 2000, "output_tokens": 2},
    "prefill": {"batch": 1, "input_tokens": 8000, "output_tokens": 2},
}
MARKS = {
    "decode": "execute_32_context_0(sq0sk0sqsq0sqsk0)_generation_32(sq32sk64000sqsq32sqsk64000)",
    "prefill": "execute_context_1(8000_64000000)_generation_0(0)",
}


def operators_ms(phase, **options):
    found = roofcast.estimate(MODEL, **{"gpu": "h100", **STEPS[phase], **options}).operators
    return {each.name: each.time_ms for each in found if each.phase == phase}


def kinds_ms(phase, **options):
    times_ms = operators_ms(phase, **options)
    return {kind: sum(times_ms.get(name, 0) for name in own) for kind, own in KINDS.items()}


def write_trace(path, phase="decode", slow=None, steps=3, layers=32, **options):
    """Write steps that take what `estimate` says, but `slow` times as long in some kinds."""
    mark, wait_us, rename = (options.pop(key, None) for key in ("mark", "wait_us", "rename"))
    rank = options.pop("rank", 0)
    is_eager = options.pop("eager", phase == "prefill" or options.get("cuda_graphs") is False)
    factors = {name: factor for kind, factor in (slow or {}).items() for name in KINDS[kind]}
    times_us = {n: 1e3 * ms * factors.get(n, 1) for n, ms in operators_ms(phase, **options).items()}
    kernels = [each for each in LAYER * layers + HEAD if each[0] in times_us]
    events = []
    now_us = 0.0

    def add(category, name, start_us, duration_us, **args):
        where = {"pid": 0, "tid": 7} if category == "kernel" else {"pid": 1, "tid": 1}
        event = {"ph": "X", "cat": category, "name": name, "ts": start_us, "dur": duration_us}
        events.append(event | where | {"args": args})

    for _ in range(steps):
        if mark != "":
            add("user_annotation", mark or MARKS[phase], now_us, 5)
        launch = len(events) + 1
        if not is_eager:
            add("cuda_runtime", "cudaGraphLaunch", now_us + 1, 2, correlation=launch)
        now_us += 10
        for place, (operator, share, name) in enumerate(kernels):
            if is_eager and operator in WEIGHTS:
                k, n = WEIGHTS[operator]
                rows = 32 if phase == "decode" else 1 if operator == "output" else 8000
                shapes = {"Input Dims": [[rows, k], [k, n]], "Input type": ["c10::BFloat16"] * 2}
                add("cpu_op", "aten::mm", now_us - 0.4, 0.3, **shapes)
            if is_eager:
                launch = len(events) + 1
                add("cuda_runtime", "cudaLaunchKernel", now_us - 0.3, 0.1, correlation=launch)
            time_us = times_us[operator] * share / 32
            time_us += (wait_us or 0) * (operator == "all_reduce" and place % 5 == 0)
            add(
                "kernel",
                rename or name if operator == "mlp_up" else name,
                now_us,
                time_us,
                correlation=launch,
                device=0,
                stream=7,
            )
            now_us += time_us
        now_us += times_us["host"] - 10
    head = {"schemaVersion": 1, "deviceProperties": [{"id": 0, "name": "NVIDIA H100 80GB HBM3"}]}
    head["distributedInfo"] = {"rank": rank, "world_size": options.get("tp", 1)}
    path.write_text(json.dumps(head | {"traceEvents": events}))
    return path


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "trace.json"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "mine.json"


def moved(phase, out, **options):
    before, after = kinds_ms(phase, **options), kinds_ms(phase, calibration=out, **options)
    return {kind: after[kind] / before[kind] for kind in KINDS if before[kind]}


@pytest.mark.parametrize("phase", ["decode", "prefill"])
@pytest.mark.parametrize("kind", ["gemm", "attention", "other"])
def test_a_slow_kind_is_recovered_and_no_other_moves(trace, out, phase, kind):
    roofcast.calibrate(write_trace(trace, phase, {kind: 1.6}), model=MODEL, out=out)
    factors = moved(phase, out)
    assert factors.pop(kind) == pytest.approx(1.6, rel=0.04)
    assert factors.pop("host") == pytest.approx(1, abs=0.15)
    assert factors == pytest.approx(dict.fromkeys(factors, 1), abs=0.04)


def test_a_slow_kind_holds_at_another_batch_and_layout(trace, out):
    roofcast.calibrate(write_trace(trace, slow={"attention": 2}), model=MODEL, out=out)
    for other in ({"batch": 8, "input_tokens": 16000}, {"tp": 2}):
        factors = moved("decode", out, **other)
        assert factors["attention"] == pytest.approx(2, rel=0.12)
        assert factors["gemm"] == pytest.approx(1, abs=0.05)


def test_slow_gemms_in_decode_leave_the_other_kernels_of_prefill_alone(trace, out):
    roofcast.calibrate(write_trace(trace, slow={"gemm": 1.5}), model=MODEL, out=out)
    factors = moved("prefill", out)
    assert (factors["attention"], factors["other"]) == pytest.approx((1, 1), abs=0.05)
    assert moved("decode", out, gpu="a100")["attention"] == pytest.approx(1, abs=0.03)


def test_many_steps_are_one_run_and_narrow_no_more_than_two(tmp_path, out):
    few, many = (
        roofcast.calibrate(write_trace(tmp_path / f"{n}.json", steps=n), model=MODEL, out=out)
        for n in (2, 12)
    )
    own = many.intervals[0]
    assert (own.runs, own.figure) == (1, "tpot_ms")
    assert own.interval_after == pytest.approx(few.intervals[0].interval_after, rel=1e-3)
    assert own.interval_before[0] < own.interval_after[0] < own.interval_after[1]
    assert own.interval_after[1] < own.interval_before[1]
    estimate = roofcast.estimate(MODEL, gpu="h100", **STEPS["decode"], calibration=out)
    ends = [end / estimate.tpot_ms for end in estimate.intervals["tpot_ms"]]
    assert ends == pytest.approx(own.interval_after, rel=0.01)
    again = roofcast.calibrate(
        tmp_path / "12.json", model=MODEL, calibration=out, out=tmp_path / "again.json"
    )
    assert not again.errors
    assert "already seen" in again.warnings[0]


def test_gaps_between_steps_show_the_host(trace, out):
    old = {"engine_version": "0.8.5"}  # It prepares a step only once the last one has ended.
    write_trace(trace, slow={"host": 2.5}, **old)
    roofcast.calibrate(trace, model=MODEL, out=out, **old)
    factors = moved("decode", out, **old)
    assert factors.pop("host") == pytest.approx(2.5, rel=0.15)
    assert factors == pytest.approx(dict.fromkeys(factors, 1), abs=0.03)


def test_a_host_that_keeps_up_is_not_taken_to_set_the_pace(trace, out):
    eager = {"cuda_graphs": False}
    assert (
        kinds_ms("decode", **eager)["host"] > 3 * kinds_ms("decode", **eager, host_speed=3)["host"]
    )
    roofcast.calibrate(write_trace(trace, host_speed=3, **eager), model=MODEL, out=out, **eager)
    traced_ms = sum(kinds_ms("decode", **eager, host_speed=3).values())
    found_ms = sum(kinds_ms("decode", **eager, calibration=out).values())
    assert found_ms == pytest.approx(traced_ms, rel=0.06)


def test_an_eager_trace_says_nothing_of_the_host_of_a_graphed_deployment(trace, out):
    write_trace(trace, slow={"host": 30}, eager=True)
    found = roofcast.calibrate(trace, model=MODEL, out=out)
    assert "ran without CUDA graphs" in found.warnings[0]
    assert moved("decode", out)["host"] == pytest.approx(1, abs=0.02)


def test_an_eager_trace_shows_the_launches_of_an_eager_deployment(trace, out):
    eager = {"cuda_graphs": False, "batch": 32, "input_tokens": 2000}
    write_trace(trace, host_speed=0.4, cuda_graphs=False)
    roofcast.calibrate(trace, model=MODEL, cuda_graphs=False, out=out)
    slow, found = (
        roofcast.estimate(MODEL, gpu="h100", output_tokens=2, **eager, **each).tpot_ms
        for each in ({"host_speed": 0.4}, {"calibration": out})
    )
    assert found == pytest.approx(slow, rel=0.15)


def test_waits_inside_collectives_do_not_slow_the_links(trace, out):
    found = roofcast.calibrate(write_trace(trace, tp=2, wait_us=200), model=MODEL, out=out)
    assert "--tp 2" in found.warnings[0]
    assert moved("decode", out, tp=2)["collectives"] == pytest.approx(1, abs=0.05)


def test_slow_collectives_are_believed_once_every_rank_has_them(tmp_path, out):
    ranks = [
        write_trace(tmp_path / f"{rank}.json", slow={"collectives": 2 + rank}, tp=2, rank=rank)
        for rank in (0, 1)
    ]
    roofcast.calibrate(ranks[0], model=MODEL, out=out)
    assert 1.1 < moved("decode", out, tp=2)["collectives"] < 1.5
    roofcast.calibrate(ranks, model=MODEL, out=out)
    assert moved("decode", out, tp=2)["collectives"] == pytest.approx(2, rel=0.15)


def test_some_layers_stand_for_all_only_if_shapes_show_the_model(trace, out):
    write_trace(trace, "prefill", {"attention": 1.6}, layers=4, steps=1)
    assert "4 of the model's 32" in roofcast.calibrate(trace, model=MODEL, out=out).warnings[0]
    factors = moved("prefill", out)
    assert (factors["attention"], factors["gemm"]) == pytest.approx((1.6, 1), rel=0.12)
    with pytest.raises(InputError, match="4 layers with attention, and the model has 32"):
        roofcast.calibrate(write_trace(trace, layers=4), model=MODEL, out=out)


def test_options_give_the_batch_of_steps_without_annotations(trace, out):
    write_trace(trace, slow={"attention": 1.6}, mark="")
    with pytest.raises(InputError, match="add --traced-batch"):
        roofcast.calibrate(trace, model=MODEL, out=out)
    found = roofcast.calibrate(trace, model=MODEL, traced_batch=32, out=out)
    assert "attention" not in [part.kind for part in found.traced]
    assert "Add --traced-context" in found.warnings[0]
    roofcast.calibrate(trace, model=MODEL, traced_batch=32, traced_context=2000, out=out)
    assert moved("decode", out)["attention"] == pytest.approx(1.6, rel=0.04)


def test_kernels_of_unknown_kinds_count_only_as_a_sum(trace, out):
    found = roofcast.calibrate(write_trace(trace, rename="my_own"), model=MODEL, out=out)
    assert [part.kind for part in found.traced] == ["all kernels", "host"]
    assert found.traced[0].after_ms == pytest.approx(found.traced[0].before_ms, rel=0.01)


@pytest.mark.parametrize(
    ("phase", "options", "cause"),
    [
        ("decode", {"model": "llama-3.2-1b"}, "32 layers with attention, and the model has 16"),
        ("decode", {"weight_dtype": "int4"}, "its time in gemm is"),
        ("prefill", {"model": "mixtral-8x7b", "weight_dtype": "fp8"}, "times the FLOPs"),
        ("prefill", {"model": "qwen3-8b"}, "and the model has 36"),
        ("decode", {"tp": 2}, "run on 1 GPU"),
        ("decode", {"gpu": "a100"}, "ran on h100"),
        ("decode", {"seq_len": 128}, "--seq-len describes a trace of training"),
    ],
)
def test_another_deployment_is_refused(trace, out, phase, options, cause):
    with pytest.raises(InputError, match=cause):
        roofcast.calibrate(write_trace(trace, phase), **{"model": MODEL, **options}, out=out)
    assert not out.exists()


def test_a_scenario_describes_a_trace_beside_a_table(tmp_path, trace, out):
    (scenario := tmp_path / "service.toml").write_text(f'model = "{MODEL}"\ngpu = "h100"\n')
    (table := tmp_path / "runs.csv").write_text(
        "model,gpu,concurrency,input_tokens,output_tokens,measured_tpot_ms\n"
        f"{MODEL},h100,1,128,16,7\n"
    )
    found = roofcast.calibrate([scenario, write_trace(trace), table], out=out)
    assert [each.figure for each in found.errors] == ["tpot_ms", "decode kernels"]
    assert "traced ms" in str(found)


def kernels_ms(estimate, phase):
    own = (each for each in estimate.operators if each.phase == phase and each.name != "host")
    return sum(each.time_ms for each in own)


def test_real_steps_of_vllm_are_estimated_as_they_ran(shared, out):
    """The right values are the sums of the kernels' times, from the samples' README."""
    cases = [
        ("rocm-vllm-decode-graph", "gpt-oss-20b", {"gpu": "mi300x"}, "decode", 32, 1721, 10.675),
        ("b200-vllm-shapes", "gpt-oss-120b", {"gpu": "b200", "tp": 8, "kv_dtype": "fp8", "cuda_graphs": False}, "prefill", 1, 888, 10.863 + 0.8),
    ]  # fmt: skip
    for (name, model, options, phase, batch, tokens, traced_ms), other in zip(
        cases, cases[::-1], strict=True
    ):
        path = shared / "samples" / f"kineto-{name}.json.gz"
        roofcast.calibrate(path, model=model, **options, out=out)
        step = {"batch": batch, "input_tokens": tokens, "output_tokens": 2}
        before, after = (
            kernels_ms(roofcast.estimate(model, **options, **step, calibration=each), phase)
            for each in (None, out)
        )
        assert before < 0.8 * traced_ms
        assert after == pytest.approx(traced_ms, rel=0.03)
        with pytest.raises(InputError, match="layers with attention"):
            roofcast.calibrate(path, model=other[1], **options, out=out)
        assert (
            "--model gpt-oss-20b or gpt-oss-120b." in roofcast.calibrate(path, out=out).warnings[0]
        )


def test_one_models_slow_kernels_leave_another_nearly_alone(trace, out):
    slow = dict.fromkeys(("gemm", "attention", "other"), 1.5)
    roofcast.calibrate(write_trace(trace, "prefill", slow), model=MODEL, out=out)
    assert moved("prefill", out)["gemm"] == pytest.approx(1.5, rel=0.03)
    before, after = (
        roofcast.estimate("qwen3-32b", gpu="h100", **STEPS["prefill"], calibration=each).ttft_ms
        for each in (None, out)
    )
    assert 1 < after / before < 1.06


@pytest.fixture(scope="module")
def cpu_run(tmp_path_factory):
    """A real trace of two steps of two micro-batches, with its model and a device for it."""
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("cpu")
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=500, use_cache=False)
    model = transformers.LlamaForCausalLM(config)
    config.save_pretrained(folder / "model")
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.zeros(2, 96, dtype=torch.long)
    with torch.profiler.profile(record_shapes=True) as profiler:
        for _ in range(2):
            for _ in range(2):
                model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    profiler.export_chrome_trace(str(folder / "trace.json"))
    (folder / "cpu.toml").write_text(
        'format = 1\nvendor = "CPU"\nsms = 1\nmemory_mib = 16000\nbandwidth_gb_s = 100\n'
        "fp32_tflops = 0.5\nfp16_tflops = 0.5\ntdp_w = 100\n"
    )
    job = {"model": folder / "model", "gpu": folder / "cpu.toml", "dtype": "fp32"}
    return folder / "trace.json", job | {"framework": "transformers", "zero": 0}


@pytest.fixture
def any_speed(monkeypatch):
    """The test's machine may be of any speed, and under any load."""
    monkeypatch.setattr(comparisons, "_BELIEVED", (0, math.inf))


def test_a_training_trace_gives_its_sizes_and_moves_train(cpu_run, out, any_speed):
    path, job = cpu_run
    found = roofcast.calibrate(path, **job, out=out)
    assert "--seq-len 96 --micro-batch 2 --global-batch 4" in found.warnings[0]
    assert [part.kind for part in found.traced] == ["gemm", "attention", "other", "host"]
    assert found.traced[0].after_ms == pytest.approx(found.traced[0].measured_ms, rel=0.1)
    sizes = {"gpus": 1, "seq_len": 96, "micro_batch": 2, "global_batch": 4, "recompute": "none"}
    before, after = (
        roofcast.train(**job, **sizes, calibration=each).options[0].step_s for each in (None, out)
    )
    assert after / before == pytest.approx(found.intervals[0].factor, rel=0.02)


def retimed(path, out, retime):
    """Copy a trace, with each of its times mapped to another."""
    document = json.loads(path.read_text())
    for event in (each for each in document["traceEvents"] if each["ph"] == "X"):
        start_us, end_us = retime(event["ts"]), retime(event["ts"] + event["dur"])
        event |= {"ts": start_us, "dur": end_us - start_us}
    out.write_text(json.dumps(document))
    return out


def test_a_trace_of_no_named_framework_moves_the_one_that_train_picks(
    cpu_run, trace, out, any_speed
):
    path, job = cpu_run
    job = {key: job[key] for key in ("model", "gpu", "dtype")}
    found = roofcast.calibrate(retimed(path, trace, lambda us: 3 * us), **job, out=out)
    sizes = {"gpus": 1, "seq_len": 96, "micro_batch": 2, "global_batch": 4}
    before, after = (roofcast.train(**job, **sizes, calibration=c).options[0] for c in (None, out))
    assert after.framework != "generic"
    assert after.step_s / before.step_s == pytest.approx(found.intervals[0].factor, rel=0.25)


def test_time_that_a_cpu_lost_to_other_work_does_not_count(cpu_run, trace, out, any_speed):
    path, job = cpu_run
    events = json.loads(path.read_text())["traceEvents"]
    products = sorted(e["ts"] + e["dur"] / 2 for e in events if e["name"] == "aten::mm")
    between = sorted(e["ts"] - 0.01 for e in events if e["name"] == "aten::linear")
    stalls_us = sorted(products[1::11] + between[1::11])
    retimed(path, trace, lambda us: us + 8000 * bisect(stalls_us, us))
    quiet, busy = (
        sum(part.measured_ms for part in roofcast.calibrate(each, **job, out=out).traced)
        for each in (path, trace)
    )
    assert busy - quiet < 0.2 * 8 * len(stalls_us) / 2  # The trace has two steps.


def test_a_job_with_fewer_layers_stands_for_a_model_of_its_widths(
    cpu_run, tmp_path, out, any_speed
):
    path, job = cpu_run
    config = json.loads((job["model"] / "config.json").read_text()) | {"num_hidden_layers": 6}
    (deeper := tmp_path / "config.json").write_text(json.dumps(config))
    found = roofcast.calibrate(path, **job | {"model": deeper}, out=out)
    assert "only 2 of the model's 6 layers" in found.warnings[0]
    whole = roofcast.calibrate(path, **job, out=out)
    assert found.traced[0].before_ms == pytest.approx(whole.traced[0].before_ms)
    deeper.write_text(json.dumps(config | {"intermediate_size": 448}))
    with pytest.raises(InputError, match="would do so 24 times"):
        roofcast.calibrate(path, **job | {"model": deeper}, out=out)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"recompute": "full"}, "fused attention 8 times, and the job would do so 12"),
        ({"seq_len": 192}, "0.5 times the FLOPs"),
        ({"method": "lora", "lora_rank": 2}, "times the FLOPs"),
        ({"gpu": "h100"}, "has no work on a GPU"),
        ({"traced_batch": 2}, "describes a trace of an engine"),
    ],
)
def test_another_job_is_refused(cpu_run, out, any_speed, options, cause):
    path, job = cpu_run
    with pytest.raises(InputError, match=cause):
        roofcast.calibrate(path, **job | options, out=out)
