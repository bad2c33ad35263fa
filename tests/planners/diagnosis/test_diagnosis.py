"""Small programs, whose bottlenecks and gains have closed forms, and then the real traces."""

import gzip
import itertools
import json
import shlex
from collections import defaultdict
from contextlib import contextmanager

import pytest
from pytest import approx

import roofcast

CALL_US, LATENCY_US = 5, 2
GAP_US = 1  # between queued kernels, as the replay assumes where a trace shows none
H100 = "NVIDIA H100 80GB HBM3"
GEMM, GEMM_FP32, ADD, NCCL = "sm90_gemm", "ampere_sgemm_128x64_nn", "vectorized_elementwise_kernel<4, CUDAFunctor_add>", "ncclDevKernel_AllReduce_Sum_f32_RING_LL"  # fmt: skip
REAL = ("formats/kineto-a100-alexnet", "formats/kineto-a100-nccl", "formats/kineto-shapes", "formats/kineto-rocm-mi250", "formats/kineto-old-categories", "samples/kineto-b200-vllm-shapes", "samples/kineto-rocm-vllm-decode-graph")  # fmt: skip


class Program:
    """Records a host that launches work on a GPU whose streams run it back to back."""

    def __init__(self):
        self.now, self.free, self.events, self.ids = 0, defaultdict(int), [], itertools.count(1)

    def event(self, cat, name, start, end, tid=1, **args):
        event = {"ph": "X", "cat": cat, "name": name, "pid": 1, "tid": tid, "ts": start}
        self.events.append(event | {"dur": end - start, "args": args})

    @contextmanager
    def within(self, name, cat="cpu_op", **args):
        start = self.now
        yield
        self.event(cat, name, start, self.now, **args)

    def step(self, name):
        return self.within(name, "user_annotation")

    def launch(
        self, name, time_us, after_us=0, stream=7, cat="kernel", until=0, blocks=False, **args
    ):
        self.now += after_us
        start, number = max(self.now + CALL_US + LATENCY_US, self.free[stream]), next(self.ids)
        self.free[stream] = end = max(start, until) + time_us
        self.event(
            cat, name, start, end, stream, stream=stream, device=0, correlation=number, **args
        )
        call = "cudaLaunchKernel" if cat == "kernel" else "cudaMemcpyAsync"
        with self.within(call, "cuda_runtime", correlation=number):
            self.now = end if blocks else self.now + CALL_US

    def product(self, m, time_us, name=GEMM, dtype="c10::BFloat16"):
        shapes = {"Input Dims": [[m, 4096], [4096, 4096]], "Input type": [dtype] * 2}
        with self.within("aten::mm", **shapes):
            self.launch(name, time_us)

    def sync(self):
        with self.within("cudaStreamSynchronize", "cuda_runtime", correlation=next(self.ids)):
            self.now = max(self.now, self.free[7])

    def document(self, gpu=H100, **job):
        return {
            "deviceProperties": [{"name": gpu}],
            "distributedInfo": job,
            "traceEvents": self.events,
        }


@pytest.fixture
def inspected(write):
    return lambda program, gpu=H100, **options: roofcast.inspect(
        write("t.json", program.document(gpu)), **options
    )


def test_the_parts_are_those_of_the_critical_path(inspected):
    p = Program()
    p.product(8192, 400)  # 1,600 FLOPs a byte
    p.product(8, 30)  # 8 FLOPs a byte
    p.launch(ADD, 70)
    p.launch(NCCL, 200)
    p.launch("Memcpy DtoD (Device -> Device)", 50, cat="gpu_memcpy")
    p.launch("hidden_gemm", 300, stream=9)
    p.sync()
    p.launch(ADD, 10, after_us=93)
    found = inspected(p)
    parts = {"compute": 400, "memory": 110, "communication": 200, "copies": 50, "host": 100}
    assert found.diagnosis.parts_us == approx(parts)
    assert (found.replay.span_us, found.diagnosis.bound_by) == (approx(860), "compute")
    gains = {kernel.name: kernel.speedup_if_halved for kernel in found.top_kernels}
    assert (gains[GEMM], gains["hidden_gemm"]) == (approx(860 / 645), 1)


def test_a_product_changes_its_limit_with_the_gpu_and_the_batch(inspected):
    p = Program()
    p.product(192, 20)  # 175 FLOPs a byte: an H100 turns at 295, and an H20 at 37
    assert inspected(p).diagnosis.bound_by == "memory"
    assert inspected(p, to_gpu="h20").diagnosis.bound_by == "compute"
    assert inspected(p, scale_batch=4, traced_batch=192).diagnosis.bound_by == "compute"


def test_a_gain_stops_where_another_limit_takes_over(inspected):
    p = Program()
    p.launch(GEMM, 1000)
    p.launch(ADD, 795, stream=9)  # it starts 5 us later
    (gemm, _) = inspected(p).top_kernels
    assert (gemm.speedup_if_halved, gemm.speedup_limit) == approx((1.25, 1.25))


def test_engine_steps_have_their_phases_and_many_are_summarised(inspected):
    p = Program()
    with p.step("execute_context_1(4096)_generation_0(0)"):
        p.launch(GEMM, 5000)
    for _ in range(30):
        with p.step("execute_context_0(0)_generation_8(8)"):
            p.launch(GEMM, 100)
    found = inspected(p)
    assert [step.time_us for step in found.diagnosis.steps] == approx([5000] + [100] * 30)
    phases = [(each.name, each.bound_by, each.time_us) for each in found.diagnosis.phases]
    assert phases == [("prefill", "compute", approx(5000)), ("decode", "memory", approx(3000))]
    assert "Of 31 steps, the slowest is number 1" in str(found) and str(found).count("\n") < 30


def test_training_steps_are_divided_by_where_their_work_was_launched(inspected):
    p = Program()
    for number in (1, 2):
        with p.step(f"ProfilerStep#{number}"):
            p.product(8192, 400)
            with p.within("autograd::engine::evaluate_function: MmBackward0"):
                p.now += 1
                p.product(8192, 800)
            with p.step("Optimizer.step#SGD.step"):
                p.launch(ADD, 100)
    for step in inspected(p).diagnosis.steps:
        times_us = {phase.name: phase.time_us for phase in step.phases}
        assert times_us == approx({"forward": 400, "backward": 800, "optimizer": 100})


def test_a_synchronisation_costs_the_idle_time_after_it_and_not_its_wait(inspected):
    p = Program()
    for _ in range(4):
        p.launch(GEMM, 1000, after_us=293)
        with p.within("train.py(12): log", "python_function"), p.within("aten::item"):
            p.now += 1
            with p.within("aten::_local_scalar_dense"):
                p.sync()
    found = inspected(p)
    (stall,) = found.diagnosis.stalls
    assert (stall.operator, stall.source, stall.calls) == ("aten::item", "train.py(12): log", 4)
    assert (stall.cost_us, stall.blocked_us) == approx((3 * (300 - GAP_US), 4 * 1001))
    best = found.diagnosis.changes[0]
    assert (best.options, best.gain_us) == ("--without-syncs", approx(stall.cost_us))
    after = inspected(p, without_syncs=True).diagnosis
    assert (after.stalls, after.host_us, after.changes) == ([], 0, [])


def test_a_pageable_upload_is_one_stall_with_the_wait_that_follows_it(inspected):
    p = Program()
    upload = {"cat": "gpu_memcpy", "bytes": 10**8}
    p.launch("Memcpy HtoD (Pinned -> Device)", 2000, **upload)
    p.sync()
    with p.within("aten::to"):
        p.launch("Memcpy HtoD (Pageable -> Device)", 10_000, blocks=True, **upload)
        p.sync()
    p.launch(GEMM, 1000)
    diagnosis = inspected(p, gpu="").diagnosis
    stall = diagnosis.stalls[0]
    assert (stall.kind, stall.operator, stall.calls) == ("pageable copy", "aten::to", 1)
    assert stall.cost_us == approx(8000, rel=0.005)
    assert [change.options for change in diagnosis.changes] == ["--pinned-copies"]


def test_a_what_if_shows_the_new_bottleneck_and_is_labelled(inspected):
    p = Program()
    for _ in range(100):
        p.launch(GEMM, 20, after_us=45)
    before, after = inspected(p), inspected(p, cuda_graphs=True)
    assert (before.diagnosis.bound_by, after.diagnosis.bound_by) == ("host", "compute")
    best = before.diagnosis.changes[0]
    assert (best.options, best.gain_us) == ("--cuda-graphs", approx(99 * (30 - GAP_US)))
    assert (after.span_us, after.baseline_us, after.speedup) == approx((4970, 4970, best.speedup))
    assert after.diagnosis.changes == []
    assert "projection" in str(after) and "projection" not in str(before)
    moved = inspected(p, to_gpu="b200")
    assert (moved.gpu, moved.replay.gpu, moved.kernel_us) == ("h100-sxm", "b200", 2000)


def test_only_what_the_gpu_can_do_is_offered(inspected):
    def offered(time_us, gpu=H100, **product):
        p = Program()
        p.product(8192, time_us, **product)
        return [change.options for change in inspected(p, gpu).diagnosis.changes]

    # 275 GFLOPs take 278 us at an H100's peak, and 881 us at an A100's.
    assert offered(350) == ["--to-dtype fp8"]
    assert offered(1100, "NVIDIA A100-SXM4-80GB") == []
    assert offered(1800, "NVIDIA A100-SXM4-80GB") == [f"--speed-up {GEMM}=1.5"]
    assert offered(5000, name=GEMM_FP32, dtype="float") == ["--to-dtype tf32"]


def test_a_slow_first_step_does_not_decide_the_changes(inspected):
    p = Program()
    p.launch(ADD, 1)
    for number, pause_us in enumerate((50_000, 10, 10)):
        with p.step(f"ProfilerStep#{number}"):
            p.launch("flash_fwd_kernel", 1000, after_us=pause_us)
    diagnosis = inspected(p).diagnosis
    assert (diagnosis.bound_by, diagnosis.warm.bound_by) == ("host", "compute")
    assert diagnosis.one_off_us == approx(49_990)
    assert [(each.options, each.gain_us) for each in diagnosis.changes] == [
        ("--warmed-up --speed-up attention=2", approx(1500))
    ]


@pytest.mark.parametrize("uploads", [1, 2])
def test_weights_that_are_uploaded_once_are_no_gain(inspected, uploads):
    p = Program()
    for number in range(2):
        with p.within("cudaMalloc", "cuda_runtime"):
            p.now += 5
        for _ in range(10 * (number < uploads)):
            name = "Memcpy HtoD (Pageable -> Device)"
            p.launch(name, 1000, cat="gpu_memcpy", bytes=10**7, blocks=True)
        p.launch(GEMM, 1000)
    diagnosis = inspected(p).diagnosis
    assert diagnosis.stalls[0].blocked_us > 10_000
    assert diagnosis.one_off_us == approx(10_000 if uploads == 1 else 0, rel=0.01)
    assert any("--pinned" in each.options for each in diagnosis.changes) == (uploads == 2)


@pytest.mark.parametrize(
    ("inside_us", "said"),
    [(75, "80% of it is inside operators (my::op 80%)"), (15, "80% of it is between operators")],
)
def test_a_faster_host_says_where_its_time_goes(inspected, inside_us, said):
    p = Program()
    for _ in range(200):
        p.now += 95 - inside_us
        with p.within("my::op"):
            p.launch(GEMM, 10, after_us=inside_us)
    hows = {each.options: each.how for each in inspected(p).diagnosis.changes}
    assert hows["--host-speed 2"].startswith(said)


def test_the_measured_chains_begin_with_the_kernel_before_them(inspected):
    p = Program()
    for name in (GEMM, ADD, ADD) * 4:
        p.launch(name, 100)
    found = inspected(p)
    assert [(c.kernels, c.launches_saved) for c in found.chains] == [([GEMM, ADD, ADD], 8)]
    assert found.diagnosis.chains[0].kernels == [ADD, ADD]


def test_a_rank_with_more_kernels_can_be_levelled(write, tmp_path):
    for rank in range(2):
        p = Program()
        for number in range(5):
            for _ in range(1 + 2 * rank):
                p.launch(GEMM, 300)
            p.launch(NCCL, 100, until=7 + 1000 * number + 900)
        write(f"rank{rank}.json", p.document(rank=rank, world_size=2))
    best = roofcast.inspect(tmp_path).diagnosis.changes[0]
    assert (best.options, best.gain_us) == ("--level-ranks", approx(3000, rel=0.01))


def test_a_receive_that_waits_for_a_slow_stage_is_not_communication(write, tmp_path):
    for rank, call in enumerate(("send", "recv_")):
        p = Program()
        for number in range(4):
            with p.within("aten::mm"):
                p.now += 1000 if rank else 30_000
            # The receiver wakes first, and takes the sender's core for 5 ms.
            start, sent = p.now, 35_100 * number + 30_100
            p.now = sent if rank else sent + 5000
            begun = start + 10 if rank else p.now - 20
            p.event("cpu_op", f"c10d::{call}", start, begun + 10)
            p.event("user_annotation", f"gloo:{call[:4]}", begun, p.now)
        write(f"{rank}.json", {"distributedInfo": {"rank": rank}, "traceEvents": p.events})
    found = roofcast.inspect(tmp_path)
    assert (found.replay.span_us, found.diagnosis.communication_us) == approx((135_400, 400))
    assert (found.diagnosis.bound_by, found.diagnosis.slowest_rank) == ("compute", 0)


def test_the_ranks_of_a_folder_wait_for_the_slowest(write, tmp_path):
    for rank in range(3):
        p = Program()
        for number in range(5):
            p.launch(GEMM, 1000 if rank == 1 else 600)
            p.launch(NCCL, 100, until=7 + 1100 * number + 1000)
        write(f"rank{rank}.json", p.document(rank=rank, world_size=3))
    found = roofcast.inspect(tmp_path)
    assert (found.gpus, found.kernels, found.span_us, found.replay.span_us) == (3, 30, 16_500, 5500)
    assert found.top_kernels[0].time_us == 5 * 2200
    diagnosis = found.diagnosis
    assert (diagnosis.slowest_rank, diagnosis.communication_us) == (1, approx(500))
    # The first collective is left out.
    assert [each.waiting_us for each in diagnosis.ranks] == approx([1600, 0, 1600])
    assert [each.delaying_us for each in diagnosis.ranks] == approx([0, 1600, 0])
    best = diagnosis.changes[0]
    assert (best.options, best.gain_us) == ("--level-ranks", approx(2000))
    assert "Rank 1 is the slowest" in str(found)


def test_a_cpus_trace_is_diagnosed_by_its_operators(write, run):
    p = Program()
    for _ in range(3):
        for name, dims, time_us in (("mm", [[512, 512]] * 2, 3000), ("gelu", [[512, 512]], 400), ("relu", [[512, 512]], 400)):  # fmt: skip
            shapes = {"Input Dims": dims, "Input type": ["float"] * len(dims)}
            with p.within(f"aten::{name}", **shapes):
                p.now += time_us
            p.now += 50
    path = write("cpu.json", {"traceEvents": p.events})
    found = roofcast.inspect(path)
    diagnosis = found.diagnosis
    assert (diagnosis.compute_us, diagnosis.memory_us, diagnosis.host_us) == approx(
        (9000, 2400, 400)
    )
    assert (found.top_kernels[0].name, diagnosis.chains[0].kernels) == ("aten::mm", ["aten::gelu", "aten::relu"])  # fmt: skip
    assert diagnosis.changes and "on the CPU" in " ".join(str(found).split())
    for change in diagnosis.changes:
        assert run("inspect --json", change.options, path).json["speedup"] == approx(change.speedup)


def test_a_traces_names_stay_text(inspected):
    p = Program()
    with p.step("ProfilerStep#1"):
        p.launch("<script>{0}\n$(x) '", 1000)
    found = inspected(p)
    assert "<script>" not in found._repr_html_() and "<script>{0} $(x)" in str(found)
    assert shlex.split(found.diagnosis.changes[0].options)[0] == "--speed-up"


def test_a_replay_that_misses_the_trace_says_so(inspected):
    p = Program()
    for free_us in (0, 0, 1007):  # the last waits for something that is not recorded
        p.free[7] = free_us
        p.launch(GEMM, 100, after_us=195)
    found = inspected(p)
    assert found.span_us == 905 and found.replay.span_us == 500
    assert "the replay is 45% shorter" in found.warnings[0]


def test_an_empty_trace_still_has_a_replay(write):
    found = roofcast.inspect(write("t.json", {"traceEvents": []}))
    assert (found.replay.span_us, found.diagnosis.steps) == (0, [])
    assert "Nothing ran on a GPU" in str(found)


@pytest.mark.parametrize("name", ["nsys-cuda-gpu-trace.csv.gz", "vllm-bench-serve.json"])
def test_a_what_if_on_another_file_is_refused(shared, run, name):
    done = run("inspect --to-gpu h100", shared / "formats" / name)
    assert done.status == 2 and "--to-gpu replays a trace of PyTorch's profiler" in done.err


@pytest.mark.parametrize("name", REAL)
def test_real_parts_add_up_and_each_change_repeats_with_its_options(shared, run, name):
    found = roofcast.inspect(path := shared / f"{name}.json.gz")
    diagnosis = found.diagnosis
    for parts in (diagnosis.steps, diagnosis.phases):
        assert sum(sum(each.parts_us.values()) for each in parts) == approx(found.replay.span_us)
    assert diagnosis.changes and str(found).count("\n") < 50
    change = diagnosis.changes[0]
    again = run("inspect --json", change.options, path).json["replay"]["span_us"]
    assert again == approx((diagnosis.warm or diagnosis).time_us - change.gain_us)


def test_real_steps_take_as_long_as_the_profiler_marked_them(shared):
    path = shared / "formats" / "kineto-a100-nccl.json.gz"
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    marked_us = {e["name"]: e["dur"] for e in events if e.get("cat") == "user_annotation"}
    _, *steps = roofcast.inspect(path).diagnosis.steps  # the span starts within the first
    assert [s.time_us for s in steps] == approx([marked_us[s.name] for s in steps], rel=0.005)
    assert len(steps) == 2
