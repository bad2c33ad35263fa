"""A program is recorded and replayed with a change, and then the changed program is run."""

import json

import numpy as np
import pytest

import roofcast
from roofcast.models.base.errors import InputError
from roofcast.profilers.traces.kineto import read_kineto
from roofcast.sim.replay.building import build_graph
from roofcast.sim.replay.graph import NodeKind
from roofcast.sim.replay.what_ifs.batch import scaled_batch
from roofcast.sim.replay.what_ifs.chains import find_chains

from .test_dependencies import CALL_US, NCCL, Machine, run

MIB = 2**20


@pytest.fixture
def inspected(tmp_path):
    def inspect(program, **options):
        run(program).read(tmp_path)
        return roofcast.inspect(tmp_path / "0.json", **options)

    return inspect


def as_graph(m, count, time_us):
    m.host(20)
    number = m.call("cudaGraphLaunch", time_us=10)
    for _ in range(count):
        m.run(number, time_us)


def two_parts(between, launch=Machine.kernels):
    def program(m):
        launch(m, 20, 5)
        between(m)
        m.host(300)
        launch(m, 20, 5)
        m.sync()
        m.host(100)

    return program


@pytest.mark.parametrize(
    "between",
    [
        Machine.sync,
        lambda m: m.copy("DtoH (Device -> Pageable)", 30, blocks=True),
        lambda m: m.copy("HtoD (Pinned -> Device)", 30) or m.sync(),
        lambda m: m.host(5000),
    ],
)
def test_cuda_graphs_match_a_run_with_one_graph_on_each_side_of_a_break(inspected, between):
    found = inspected(two_parts(between), cuda_graphs=True)
    assert found.speedup > 1.1
    real_us = run(two_parts(between, as_graph)).span_us
    assert found.replay.span_us == pytest.approx(real_us, rel=0.02)


def test_a_graph_spans_the_backward_thread(inspected):
    def eager(m):
        m.operator()
        m.kernels(20, 5)
        m.thread = 2
        m.kernels(40, 5)
        m.thread = 1
        m.kernels(10, 5)
        m.sync()

    real_us = run(lambda m: (m.host(3), as_graph(m, 70, 5), m.sync())).span_us
    assert inspected(eager, cuda_graphs=True).replay.span_us == pytest.approx(real_us, rel=0.02)


def test_cuda_graphs_gain_nothing_on_graphs_or_where_the_gpu_is_the_limit(inspected):
    assert inspected(two_parts(Machine.sync, as_graph), cuda_graphs=True).speedup == 1
    assert inspected(Machine.kernels, cuda_graphs=True).speedup == pytest.approx(1, abs=0.002)


@pytest.mark.parametrize("speed", [0.25, 2, 8])
def test_a_host_of_another_speed(inspected, speed):
    def program(m, speed=1):
        for _ in range(20):
            m.host(40 / speed)
            m.run(m.call("cudaLaunchKernel", time_us=CALL_US / speed), 20)
        m.sync()

    real_us = run(lambda m: program(m, speed)).span_us
    assert inspected(program, host_speed=speed).replay.span_us == pytest.approx(real_us, rel=0.02)


def layer(m, gemm_us=100, host_us=10):
    m.host(host_us)
    m.launch(gemm_us, name="ampere_sgemm_128x64_nn")
    m.launch(30, stream=9, name="softmax_warp_forward")


@pytest.mark.parametrize("name", ["gemm", "SGEMM_128", "ampere_sgemm_128x64_nn"])
def test_a_faster_kernel_gains_only_until_something_else_limits(inspected, name):
    def program(m, gemm_us=100):
        for _ in range(10):
            layer(m, gemm_us)

    for speed in (2, 10):
        real_us = run(lambda m, speed=speed: program(m, 100 / speed)).span_us
        found = inspected(program, speed_up=f"{name}={speed}")
        assert found.replay.span_us == pytest.approx(real_us, rel=0.01)
    assert found.speedup < 3.5
    assert inspected(program, speed_up={"softmax": 2}).speedup == 1  # It is hidden.


def elementwise(m, name, *sizes):
    """Run an operator on fp32 tensors of these many values, at 1 MiB in each microsecond."""
    m.host(10)
    start = m.now
    m.host(1)
    m.launch(2 + 4 * (sum(sizes) + sizes[0]) / MIB, name=f"elementwise_kernel<{name}>")
    shapes = {"Input Dims": [[size] for size in sizes], "Input type": ["float"] * len(sizes)}
    m.event("cpu_op", f"aten::{name}", start, m.now + 1, **shapes)
    m.host(1)


def gated(size, is_fused=False, gemm_us=50):
    def program(m):
        m.host(10)
        m.launch(gemm_us, name="ampere_sgemm_128x64_nn")
        if is_fused:
            elementwise(m, "mul", size, size)
        else:
            elementwise(m, "sigmoid", size)
            elementwise(m, "mul", size, size)
            elementwise(m, "tanh", size)

    return program


@pytest.mark.parametrize("chain", [1, "all", "sigmoid, mul, tanh", "tanh", ["all", "mul,tanh"]])
@pytest.mark.parametrize(("size", "gemm_us"), [(8 * MIB, 50), (1024, 5)])
def test_a_fused_chain_moves_its_outer_bytes_and_launches_once(inspected, chain, size, gemm_us):
    found = inspected(gated(size, gemm_us=gemm_us), fuse=chain)
    real_us = run(gated(size, True, gemm_us)).span_us
    assert found.replay.span_us == pytest.approx(real_us, rel=0.01)
    assert found.speedup > 1.5


def test_a_chain_ends_at_a_synchronisation(tmp_path):
    def program(m):
        gated(MIB)(m)
        m.sync()
        elementwise(m, "relu", MIB)

    chain = find_chains(build_graph([run(program).read(tmp_path)]))[0]
    assert (len(chain.kernels), chain.repeats, chain.launches_saved) == (3, 8, 16)
    assert chain.saved_bytes == 8 * 4 * 4 * MIB  # two tensors, each written and read


def test_changes_combine(inspected):
    def program(m, is_changed=False):
        m.host(200)
        if is_changed:
            m.copy("HtoD (Pinned -> Device)", 2 + 10**7 / 25e3)
            number = m.call("cudaGraphLaunch", time_us=10)
            for _ in range(60):
                m.run(number, 5)
        else:
            m.copy("HtoD (Pageable -> Device)", 1000, blocks=True)
            m.kernels(30, 10)
            m.sync()
            m.kernels(30, 10)

    changes = {"pinned_copies": True, "without_syncs": True, "cuda_graphs": True}
    found = inspected(program, gpu="a100", speed_up="kernel=2", **changes)
    real_us = run(lambda m: program(m, True)).span_us
    assert found.replay.span_us == pytest.approx(real_us, rel=0.05)


def test_a_level_rank_runs_as_two_fast_ones_do(tmp_path):
    def record(*kernels_us):
        machines = [Machine() for _ in kernels_us]
        for _ in range(6):
            for m, time_us in zip(machines, kernels_us, strict=True):
                m.kernels(10, time_us)
            last_us = max(m.free[7] for m in machines)
            for m in machines:
                m.launch(200 + last_us - m.free[7], name=NCCL)
                m.sync()
        for rank, m in enumerate(machines):
            m.read(tmp_path, rank, 2)
        return machines[0].span_us

    real_us = record(100, 100)
    record(100, 160)
    found = roofcast.inspect(tmp_path, level_ranks=True)
    assert found.replay.span_us == pytest.approx(real_us, rel=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"speed_up": "sgem_128=2"},
            "nearest names are ampere_sgemm_128x64_nn.*kinds gemm, rowwise",
        ),
        ({"speed_up": "gemm"}, "Write it like gemm=2"),
        ({"speed_up": "gemm=0"}, "out of range"),
        ({"fuse": 9}, "from 1 to 2"),
        ({"fuse": "tanh,sigmoid"}, "no such chain"),
        ({"traced_batch": 4}, "does nothing without --scale-batch"),
        ({"level_ranks": True}, "two ranks"),
    ],
)
def test_a_change_that_cannot_be_made_is_refused(inspected, options, message):
    with pytest.raises(InputError, match=message):
        inspected(gated(MIB), **options)


def profiled(path, batch):
    """Record a real step of training. At a batch of 8, many other sizes are 8 too."""
    torch = pytest.importorskip("torch")
    nn = torch.nn
    torch.manual_seed(0)
    stem = nn.Sequential(nn.Conv1d(8, 8, 3, padding=1, groups=8), nn.BatchNorm1d(8), nn.ReLU())
    head = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 8), nn.LayerNorm(8))
    weights = [*stem.parameters(), *head.parameters()]
    optimizer = torch.optim.AdamW(weights)
    with torch.profiler.profile(record_shapes=True) as profiler:
        positions = torch.ones(1, 8, 16).cos()
        head(stem(torch.ones(batch, 8, 16)) + positions).square().mean().backward()
        nn.utils.clip_grad_norm_(weights, 1, foreach=False)
        optimizer.step()
    profiler.export_chrome_trace(str(path))
    return read_kineto(path)


def test_the_operators_that_follow_the_batch_are_those_whose_shapes_really_do(tmp_path):
    small, large = (profiled(tmp_path / f"{batch}.json", batch) for batch in (8, 24))
    graph = build_graph([small])
    found = scaled_batch(graph, 3)
    assert found.traced == 8
    checked = []
    for node in np.flatnonzero(graph.kind == NodeKind.KERNEL):
        before, after = (
            each.operators.signatures[each.operators.signature[graph.operator[node]]]
            for each in (small, large)
        )
        assert before.name == after.name
        if any(len(each.dims) > 1 for each in before.inputs):
            grows = before.inputs != after.inputs
            assert (found.work[node] > 1) == grows, before
            if before.name in ("aten::mm", "aten::addmm"):
                cells, real = dict(found.shapes[found.shape[node]]), dict(after.shape)
                # Where m equals k, shapes cannot tell a weight's gradient from its input's.
                if dict(before.shape)["m"] == dict(before.shape)["k"] == real["m"]:
                    cells["m"], cells["k"] = sorted((cells["m"], cells["k"]))
                assert cells == real
            checked.append(grows)
    assert min(checked.count(True), checked.count(False)) > 15


def cpu_trace(path, rows):
    """Write three layers on a core that takes 12 rows' time to pass over a weight."""
    shapes = {"Input Dims": [[512], [rows, 256], [256, 512]], "Input type": ["float"] * 3}
    time_us = 1.5 + (rows + 12) * 2.5
    common = {"ph": "X", "cat": "cpu_op", "name": "aten::addmm", "pid": 1, "tid": 1, "args": shapes}
    events = [common | {"ts": (time_us + 5) * n, "dur": time_us} for n in range(3)]
    path.write_text(json.dumps({"traceEvents": events}))
    return path


@pytest.mark.parametrize("scale", [0.125, 4])
def test_a_cpus_gemms_pass_over_their_weights_at_any_batch(tmp_path, scale):
    found = roofcast.inspect(cpu_trace(tmp_path / "a.json", 16), scale_batch=scale)
    real = roofcast.inspect(cpu_trace(tmp_path / "b.json", round(16 * scale)), host_speed=1)
    assert found.replay.span_us == pytest.approx(real.replay.span_us, rel=0.01)
    assert found.replay.span_us_low < found.replay.span_us < found.replay.span_us_high


def cpu_calls(path, calls):
    """Write operators in a row. Each has a name, its inputs' sizes, its time and a pause after."""
    events, now = [], 0
    for name, dims, time_us, pause_us in calls:
        shapes = {"Input Dims": dims, "Input type": ["float"] * len(dims)}
        common = {"ph": "X", "cat": "cpu_op", "name": f"aten::{name}", "pid": 1, "tid": 1}
        events.append(common | {"ts": now, "dur": time_us, "args": shapes})
        now += time_us + pause_us
    path.write_text(json.dumps({"traceEvents": events}))
    return path


@pytest.mark.parametrize("faulted", [(1, 4), range(6)])
def test_the_page_faults_of_a_cpus_trace_are_mostly_not_scaled(tmp_path, faulted):
    def spans_us(faults_us):
        calls = [
            (name, [[8, 256, 512]], time_us + faults_us * (n in faulted), 5)
            for n in range(6)
            for name, time_us in (("tanh", 2400), ("relu", 170))
        ]
        path = cpu_calls(tmp_path / "a.json", calls)
        return np.array([roofcast.inspect(path, scale_batch=x).replay.span_us for x in (1, 2)])

    traced_us, doubled_us = spans_us(1600) - spans_us(0)  # A result has 1,024 pages.
    assert traced_us == pytest.approx(2 * 1600 * len(faulted))
    assert 0 < doubled_us < 0.45 * 2 * traced_us


def test_a_call_that_stalled_in_one_step_is_not_scaled(tmp_path):
    def span_us(stall_us):
        calls = [("tanh", [[8, 64]], 400 + stall_us * (n == 2), 5) for n in range(3)]
        path = cpu_calls(tmp_path / "a.json", calls)
        events = json.loads(path.read_text())["traceEvents"]
        for n, call in enumerate(list(events)):
            times = {"ts": call["ts"] - 1, "dur": call["dur"] + 2, "args": {}}
            events.append(
                call | times | {"cat": "user_annotation", "name": f"ProfilerStep#{n + 1}"}
            )
        path.write_text(json.dumps({"traceEvents": events}))
        return roofcast.inspect(path, scale_batch=2).replay.span_us

    assert span_us(4000) == pytest.approx(span_us(0))
    assert span_us(200) > span_us(0) + 300


def test_a_cpu_faults_in_every_tensor_of_32_mib(tmp_path):
    path = cpu_calls(tmp_path / "a.json", [("relu", [[8, 1024, 512]], 700, 5)] * 4)
    smaller, mapped = (roofcast.inspect(path, scale_batch=x).replay.span_us for x in (1.9, 2))
    assert mapped > 3 * smaller


def test_a_cpus_pause_to_unmap_a_tensor_does_not_end_a_chain(tmp_path):
    def chain(pause_us):
        calls = [(name, [[10240, 1024]], 16_000, pause_us) for name in ("mul", "relu", "neg")]
        return roofcast.inspect(cpu_calls(tmp_path / "a.json", calls), fuse="mul,relu,neg")

    assert 2.3 < chain(3000).speedup < 3.5  # One result of the three is left to fault in.
    with pytest.raises(InputError, match="no such chain"):
        chain(50_000)


def test_experts_grow_with_the_batch_however_many_they_are(tmp_path):
    calls = [("_grouped_mm", [[2048, 256], [4, 256, 64]], 3000, 5)] * 2
    path = cpu_calls(tmp_path / "a.json", calls)
    found = roofcast.inspect(path, scale_batch=4, traced_batch=16)
    assert found.speedup == pytest.approx(0.25, rel=0.05)


def test_only_a_what_if_takes_the_profilers_time_out_of_a_cpus_trace(tmp_path):
    path = cpu_trace(tmp_path / "a.json", 16)
    assert roofcast.inspect(path).replay.span_us == pytest.approx(3 * 71.5 + 2 * 5)
    assert 3 * 71.5 < roofcast.inspect(path, speed_up="gemm=2").baseline_us < 3 * 71.5 + 2 * 5 - 2


def test_bf16_on_a_cpu_follows_its_measured_peak(tmp_path):
    path = cpu_trace(tmp_path / "a.json", 4096)
    with pytest.raises(InputError, match="roofcast profile"):
        roofcast.inspect(path, to_dtype="bf16")
    with pytest.raises(InputError, match="in which a GPU ran"):
        roofcast.inspect(path, cuda_graphs=True)
    with pytest.raises(InputError, match="--scale-links needs a trace in which a GPU ran"):
        roofcast.inspect(path, scale_links=2)
    facts = 'format = 1\nid = "cpu"\nvendor = "CPU"\nsms = 1\nmemory_mib = 8000\ntdp_w = 100\n'
    facts += "bandwidth_gb_s = 30\nfp32_tflops = 0.125\nfp16_tflops = 0.125\n"
    for ratio in (0.1, 4):
        (device := tmp_path / f"{ratio}.toml").write_text(f"{facts}bf16_tflops = {0.125 * ratio}")
        found = roofcast.inspect(path, gpu=device, to_dtype="bf16")
        assert found.speedup == pytest.approx(ratio, rel=0.1)  # Page faults do not follow it.
