"""A program is recorded on a model of CUDA's runtime, replayed at another speed, and run at it."""

import itertools
import json
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from roofcast.profilers.traces.kineto import read_kineto
from roofcast.sim.replay.building import build_graph
from roofcast.sim.replay.graph import NodeKind
from roofcast.sim.replay.run import replay

CALL_US, LATENCY_US, GAP_US = 6, 3, 1
NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"


class Machine:
    """A host and a GPU that follow the rules of CUDA's documentation, and write a Kineto trace."""

    def __init__(self, gpu=1.0, link=1.0, depth=1024, records=False):
        self.gpu, self.link, self.depth, self.records = gpu, link, depth, records
        self.now, self.thread = 0.0, 1
        self.free, self.pending = defaultdict(float), defaultdict(list)
        self.events, self.work = [], []
        self.ids = itertools.count(1)

    def event(self, cat, name, start, end, tid=None, **args):
        event = {"ph": "X", "cat": cat, "name": name, "pid": 1, "tid": tid or self.thread}
        self.events.append(event | {"ts": start, "dur": end - start, "args": args})

    def host(self, time_us):
        self.now += time_us

    def operator(self, name="aten::view"):
        self.event("cpu_op", name, self.now, self.now + 2)
        self.now += 3

    def call(self, name, until=0.0, time_us=CALL_US):
        start, self.now = self.now, max(self.now, until) + time_us
        self.event("cuda_runtime", name, start, self.now, correlation=(number := next(self.ids)))
        return number

    def run(self, number, time_us, stream=7, name="kernel", cat="kernel", early=0, **args):
        """Run queued work. If it starts `early`, it then waits for the work ahead."""
        start = max(self.now + LATENCY_US, self.free[stream] + GAP_US * (not early))
        self.free[stream] = end = start + time_us * (self.link if name == NCCL else self.gpu)
        begun = max(start - early, self.now + LATENCY_US)
        self.event(
            cat, name, begun, end, stream, stream=stream, device=0, correlation=number, **args
        )
        self.work.append((start, end))
        self.pending[stream].append(end)
        return end

    def launch(self, time_us, stream=7, **options):
        until = self.pending[stream][-self.depth] if len(self.pending[stream]) >= self.depth else 0
        call = "cudaLaunchKernelExC" if "early" in options else "cudaLaunchKernel"
        return self.run(self.call(call, until), time_us, stream, **options)

    def copy(self, name, time_us, size=10**7, blocks=False):
        start, number = self.now, next(self.ids)
        self.now += CALL_US
        end = self.run(number, time_us, name=f"Memcpy {name}", cat="gpu_memcpy", bytes=size)
        self.now = end + 2 if blocks else self.now
        self.event("cuda_runtime", "cudaMemcpyAsync", start, self.now, correlation=number)

    def record(self, stream=7):
        return self.free[stream], stream, self.call("cudaEventRecord", time_us=2)

    def note(self, name, number, stream, event=None):
        if self.records:
            links = event and {"wait_on_stream": event[1], "wait_on_cuda_event_record_corr_id": event[2]}  # fmt: skip
            args = {"stream": stream, "device": 0, "correlation": number, **(links or {})}
            self.event("cuda_sync", name, self.now, self.now, stream, **args)

    def wait(self, stream, event):
        self.note("Stream Wait Event", self.call("cudaStreamWaitEvent", time_us=2), stream, event)
        self.free[stream] = max(self.free[stream], event[0])

    def sync(self, stream=7):
        self.note("Stream Sync", self.call("cudaStreamSynchronize", self.free[stream]), stream)

    def kernels(self, count=10, time_us=100):
        for _ in range(count):
            self.host(20)
            self.launch(time_us)

    @property
    def span_us(self):
        return max(end for _, end in self.work) - min(start for start, _ in self.work)

    def read(self, folder, rank=0, ranks=1, gpu_clock=lambda us: us, host_lead_us=0, drop=()):
        events = []
        for event in self.events:
            is_on_gpu = event["cat"] in ("kernel", "gpu_memcpy")
            time_us = (gpu_clock(event["ts"]) if is_on_gpu else event["ts"]) + host_lead_us
            if not any(word in event["name"] for word in drop):
                events.append(event | {"ts": time_us})
        job = {"rank": rank, "world_size": ranks}
        (path := folder / f"{rank}.json").write_text(
            json.dumps({"distributedInfo": job, "traceEvents": events})
        )
        return read_kineto(path)


def synchronises(m):
    m.kernels()
    m.sync()
    m.host(500)


def frees(m):
    m.kernels()
    m.launch(1500, stream=9)
    m.call("cudaFree", max(m.free.values()), time_us=300)


def downloads(m):
    m.kernels()
    m.copy("DtoH (Device -> Pageable)", 30, blocks=True)
    m.host(500)


def uploads(m):
    m.kernels()
    m.copy("HtoD (Pageable -> Device)", 400, blocks=True)
    m.host(500)


def uploads_a_little(m):
    m.copy("HtoD (Pageable -> Device)", 2, size=64)
    m.kernels()
    m.host(900)
    m.call("cudaStreamWaitEvent")


def reads_an_item(m):
    m.kernels()
    start = m.now
    m.copy("DtoH (Device -> Pinned)", 2, size=4)
    m.sync()
    m.event("cpu_op", "aten::_local_scalar_dense", start - 1, m.now + 1)
    m.host(500)


def waits_for_the_step_before(m):
    m.kernels()
    before, m.last = getattr(m, "last", None), m.record()
    if before:
        m.note("Event Sync", m.call("cudaEventSynchronize", before[0]), -1, before)
    m.host(1200 if len(m.work) % 30 == 0 else 50)


def polls(m):
    m.kernels(time_us=200)
    done, *_ = m.record()
    while m.now < done:
        m.call("cudaEventQuery", time_us=2)
        m.host(5)
    m.operator()
    m.host(500)


def overlaps_collectives(m):
    for _ in range(3):
        m.kernels(4)
        m.wait(20, m.record())
        m.launch(200, stream=20, name=NCCL)
        done = m.record(20)
    m.wait(7, done)
    m.kernels(2)


def hands_over_to_autograd(m):
    m.operator()
    m.kernels()
    m.host(30)
    m.thread = 2
    m.kernels(20)
    m.sync()
    m.kernels(5)
    m.thread = 1
    m.host(60)
    m.kernels(3)
    m.sync()
    m.host(300)


def replays_a_graph(m):
    m.kernels(1, 10)
    number = m.call("cudaGraphLaunch", time_us=40)
    m.free[30] = m.free[7]
    for _ in range(4):
        m.free[31] = m.run(number, 100, 30)
        m.run(number, 150, 31, name=NCCL)
        m.run(number, 100, 30)
        m.free[30] = max(m.free[30], m.free[31])
    m.free[7] = m.run(number, 20, 30)
    m.kernels(1, 10)
    m.sync()
    m.host(300)


def launches_dependently(m):
    for _ in range(20):
        m.launch(30, early=20)
    m.sync()
    m.host(200)


def feeds_a_graph(m):
    """The launch hands over a kernel every 30 us, and the GPU runs each as it comes."""
    start, number = m.now, next(m.ids)
    for _ in range(50):
        m.host(30)
        m.run(number, 12)
    m.event("cuda_runtime", "cudaGraphLaunch", start, m.now, correlation=number)
    m.sync()
    m.host(100)


def run(program, steps=8, **options):
    machine = Machine(**options)
    for _ in range(steps):
        program(machine)
    return machine


def replayed_us(traces, gpu=1.0, link=1.0):
    graph = build_graph(traces)
    factors = np.select([graph.kind == NodeKind.COLLECTIVE, graph.is_work], [link, gpu], 1)
    assert not any("contradict" in sentence for sentence in graph.assumptions)
    return replay(graph.scaled(factors)).span_us


@pytest.mark.parametrize("records", [False, True])
@pytest.mark.parametrize(
    "program",
    [
        synchronises,
        frees,
        downloads,
        uploads,
        uploads_a_little,
        reads_an_item,
        waits_for_the_step_before,
        polls,
        overlaps_collectives,
        hands_over_to_autograd,
        replays_a_graph,
        launches_dependently,
        feeds_a_graph,
    ],
)
def test_a_replay_at_another_speed_matches_a_run_at_that_speed(tmp_path, program, records):
    traces = [run(program, records=records).read(tmp_path)]
    for gpu, link in [(1, 1), (0.1, 0.1), (0.5, 1), (5, 1), (1, 5)]:
        real_us = run(program, gpu=gpu, link=link).span_us
        assert replayed_us(traces, gpu, link) == pytest.approx(real_us, rel=0.02), (gpu, link)


@pytest.mark.parametrize(
    "program",
    [synchronises, downloads, reads_an_item, waits_for_the_step_before, overlaps_collectives],
)
def test_waits_that_cost_nothing_when_recorded_hold_on_a_slower_gpu(tmp_path, program):
    records = program is waits_for_the_step_before  # else nothing tells which event it waits for
    traces = [run(program, gpu=0.02, link=0.02, records=records).read(tmp_path)]
    assert replayed_us(traces, 50, 50) == pytest.approx(run(program).span_us, rel=0.02)


@pytest.mark.parametrize(("recorded", "gpu"), [(1, 0.1), (1, 5), (0.05, 1)])
def test_a_wait_is_found_where_the_trace_has_dropped_its_call(tmp_path, recorded, gpu):
    traces = [run(reads_an_item, gpu=recorded).read(tmp_path, drop=["Synchronize"])]
    real_us = run(reads_an_item, gpu=gpu).span_us
    assert replayed_us(traces, gpu / recorded) == pytest.approx(real_us, rel=0.02)


def test_a_collective_waits_for_room_on_a_gpu_that_a_later_kernel_has_filled(tmp_path):
    def program(m):
        m.launch(100)
        m.wait(20, m.record())
        number = m.call("cudaLaunchKernel")
        m.free[20] = m.launch(500)
        m.run(number, 200, 20, name=NCCL)
        m.call("cudaDeviceSynchronize", m.free[20])

    traces = [run(program).read(tmp_path)]
    assert replayed_us(traces, 3) == pytest.approx(run(program, gpu=3).span_us, rel=0.02)


def test_a_stream_passes_on_a_wait_without_any_work_of_its_own(tmp_path):
    def program(m):
        m.launch(10, stream=20)
        m.wait(9, m.record(20))
        m.wait(7, m.record(9))
        m.kernels(3)
        m.launch(10, stream=20, name=NCCL)
        m.wait(7, m.record(20))
        m.sync()
        m.host(300)

    traces = [run(program, records=True).read(tmp_path)]
    assert replayed_us(traces, 1, 200) == pytest.approx(run(program, link=200).span_us, rel=0.02)


@pytest.mark.parametrize(
    ("depth", "recorded", "gpu"), [(1024, 0.1, 1), (1024, 1, 0.1), (600, 1, 2)]
)
def test_a_full_queue_holds_the_host_back(tmp_path, depth, recorded, gpu):
    def program(m):
        m.kernels(2000)
        m.host(150_000)  # which an unlimited queue would hide
        m.kernels(1)

    traces = [run(program, 1, gpu=recorded, depth=depth).read(tmp_path)]
    real_us = run(program, 1, gpu=gpu, depth=depth).span_us
    assert replayed_us(traces, gpu / recorded) == pytest.approx(real_us, rel=0.02)


def test_a_graph_whose_launch_blocks_is_not_host_time(tmp_path):
    def program(m):
        number = m.call("cudaGraphLaunch", (m.pending[7][-11:-10] or [0])[0], time_us=40)
        for _ in range(10):
            m.run(number, 100)
        m.host(100)

    traces = [run(program).read(tmp_path)]
    assert replayed_us(traces, 0.2) == pytest.approx(run(program, gpu=0.2).span_us, rel=0.02)


@pytest.mark.parametrize(
    "gpu_clock", [lambda us: us - 700, lambda us: us + 700, lambda us: us * (1 - 2e-4) - 50]
)
@pytest.mark.parametrize("steps", [2, 100])
def test_clocks_that_disagree_change_nothing(tmp_path, gpu_clock, steps):
    traces = [run(synchronises, steps).read(tmp_path, gpu_clock=gpu_clock)]
    for gpu in (0.1, 1, 5):
        real_us = run(synchronises, steps, gpu=gpu).span_us
        assert replayed_us(traces, gpu) == pytest.approx(real_us, rel=0.02)


def test_work_from_before_the_trace_holds_up_the_work_in_it(tmp_path):
    def recorded(gpu):
        machine = Machine(gpu)
        for _ in range(30):
            machine.run(-1, 100)
        for _ in range(2):
            synchronises(machine)
        return machine

    traces = [recorded(1).read(tmp_path)]
    for gpu in (0.1, 1, 5):
        assert replayed_us(traces, gpu) == pytest.approx(recorded(gpu).span_us, rel=0.02)


@pytest.mark.parametrize("program", [synchronises, uploads_a_little])
def test_the_recorded_starts_of_kernels_are_not_what_is_replayed(tmp_path, program):
    trace = (machine := run(program)).read(tmp_path)
    packed_us = trace.start_us[0] + (trace.duration_us + GAP_US).cumsum() - trace.duration_us
    late_us = trace.start_us + 5000 * (np.arange(len(packed_us)) >= len(packed_us) - 10)
    for start_us in (packed_us, late_us):
        moved = replace(trace, start_us=start_us)
        assert np.ptp(start_us) != pytest.approx(machine.span_us, rel=0.05)
        assert replayed_us([moved]) == pytest.approx(machine.span_us, rel=0.03)


@pytest.mark.parametrize("program", [synchronises, reads_an_item])
def test_longer_durations_in_the_file_hold_up_the_calls_that_wait(tmp_path, program):
    trace = run(program).read(tmp_path)
    longer = replace(trace, duration_us=3 * trace.duration_us)
    assert replayed_us([longer]) == pytest.approx(run(program, gpu=3).span_us, rel=0.02)


@pytest.mark.parametrize(("gap_us", "replayed_gap_us"), [(0, 0), (8, 8), (40, GAP_US)])
def test_only_a_gap_that_a_gpu_could_need_is_kept(tmp_path, gap_us, replayed_gap_us):
    machine = Machine()
    for _ in range(20):
        machine.free[7] = machine.launch(100) + gap_us - GAP_US
    assert replayed_us([machine.read(tmp_path)]) == pytest.approx(2000 + 19 * replayed_gap_us)


def prefetches_shards(m, pause):
    """Each layer's weights are gathered during the layer before, as in FSDP."""
    ready = None
    for _ in range(12):
        m.wait(20, m.record())
        pause(20, 15)
        m.launch(350, stream=20, name=NCCL)
        ready, before = m.record(20), ready
        if before:
            m.wait(7, before)
            pause(7, 15)
        for time_us in (200, 5, 30, 5, 80):
            pause(7, 2)
            m.launch(time_us)


def replays_pieces(m, pause):
    """Small graphs alternate with single kernels, as in vLLM's piecewise graphs."""
    for _ in range(12):
        number = m.call("cudaGraphLaunch")
        pause(7, 25)
        for time_us in (40, 4, 60, 4, 20):
            m.run(number, time_us)
        pause(7, 10)
        m.launch(30)


@pytest.mark.parametrize("records", [False, True])
@pytest.mark.parametrize("program", [prefetches_shards, replays_pieces])
def test_a_busy_gpu_with_uneven_gaps_repeats_its_span(tmp_path, program, records):
    machine, rng = Machine(records=records), np.random.default_rng(0)

    def pause(stream, usual_us):
        machine.free[stream] += usual_us * rng.lognormal(0, 0.4)

    for _ in range(8):
        program(machine, pause)
        machine.sync()
    assert replayed_us([machine.read(tmp_path)]) == pytest.approx(machine.span_us, rel=0.02)


def job(speeds, link=1.0):
    """Ranks that compute and then reduce, the first with a third of the others' work."""
    machines = [Machine(gpu, link) for gpu in speeds]
    for _ in range(8):
        for rank, m in enumerate(machines):
            m.kernels(time_us=300 if rank else 100)
        numbers = [m.call("cudaLaunchKernel") for m in machines]
        arrivals = [max(m.now + LATENCY_US, m.free[7] + GAP_US) for m in machines]
        for m, number, arrival in zip(machines, numbers, arrivals, strict=True):
            m.run(number, (max(arrivals) - arrival) / link + 200, name=NCCL)
            m.sync()
    return machines


@pytest.mark.parametrize("missing", [0, 1])
def test_waiting_for_a_late_rank_is_not_part_of_a_collective(tmp_path, missing):
    machines = job([1, 1, 1])
    if missing:  # one rank's trace begins a step later
        del machines[2].events[:23]
    leads_us = (0, 900, -400)  # between the hosts' clocks
    traces = [m.read(tmp_path, r, 3, host_lead_us=leads_us[r]) for r, m in enumerate(machines)]
    graph = build_graph(traces)
    is_collective = graph.kind == NodeKind.COLLECTIVE
    assert graph.duration_us[is_collective] == pytest.approx(200)
    for speeds, link in [((1, 1, 1), 1), ((0.2, 1, 1), 1), ((5, 1, 1), 1), ((1, 1, 1), 9)]:
        kernels = np.where(graph.kind == NodeKind.KERNEL, np.array(speeds)[graph.rank], 1)
        schedule = replay(graph.scaled(np.where(is_collective, link, kernels)))
        assert schedule.span_us == pytest.approx(job(speeds, link)[0].span_us, rel=0.02)
        ends_us = [schedule.end_us[is_collective & (graph.rank == r)][-7:] for r in range(3)]
        assert ends_us[0].tolist() == ends_us[1].tolist() == ends_us[2].tolist()


@pytest.mark.parametrize("seed", range(25))
def test_no_trace_deadlocks_and_simpy_agrees_with_the_single_pass(tmp_path, seed):
    """The events of sound programs are dropped, stretched and moved at random."""
    rng = np.random.default_rng(seed)
    programs = [
        frees,
        polls,
        overlaps_collectives,
        hands_over_to_autograd,
        replays_a_graph,
        uploads,
    ]
    traces = []
    for rank in range(3):
        machine = Machine(records=seed % 2)
        for program in rng.choice(programs, 4):
            program(machine)
            machine.launch(50, name=rng.choice([NCCL, "ncclDevKernel_AllGather_RING_LL"]))
            machine.operator("c10d::allreduce_")
            machine.event("user_annotation", "gloo:all_reduce", machine.now, machine.now + 300, 5)
        noise_us, kept = rng.choice([0, 5, 500]), rng.choice([1, 0.7, 0.02])
        machine.events = [
            event | {"ts": round(event["ts"] + noise_us * rng.normal()), "dur": round(event["dur"] * rng.choice([0, 1, 1, 9]))}
            for event in machine.events
            if rng.random() < kept
        ]  # fmt: skip
        traces.append(machine.read(tmp_path, rank, 3))
    graph = build_graph(traces)
    assert (graph.entry >= 0).sum() == sum(len(trace.start_us) for trace in traces)
    assert graph.duration_us.min() >= 0 <= graph.edges.lag_us.min()
    graph = graph.scaled(rng.uniform(0, 3, len(graph)))
    simulated, swept = replay(graph), replay(graph, fast=True)
    assert simulated.start_us.tolist() == swept.start_us.tolist()
    for lane in range(len(graph.lanes)):
        own = graph.lane == lane
        assert (simulated.start_us[own][1:] >= simulated.end_us[own][:-1]).all()
    path = simulated.critical_path
    lags_us = graph.edges.lag_us[simulated.released_over[path[1:]]]
    assert graph.duration_us[path].sum() + lags_us.sum() == pytest.approx(
        simulated.end_us[path[-1]]
    )
