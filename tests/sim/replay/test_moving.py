"""Traces moved to other GPUs, against measured kernels and the GPUs' datasheets."""

import csv
import gzip
import json
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas
import pytest

import roofcast
from roofcast.estimators.traces.scaling import Rows, Scaler
from roofcast.estimators.traces.source import traced_engine
from roofcast.models.base.errors import InputError
from roofcast.models.hardware.devices import load_device
from roofcast.models.hardware.edits import Hardware
from roofcast.models.records.calibration import load_calibration
from roofcast.models.records.kernel_rows import SHAPE_COLUMNS
from roofcast.profilers.traces.ranks import read_ranks
from roofcast.sim.replay.building import build_graph
from roofcast.sim.replay.moving import Move, Resized, move, replay_moved
from roofcast.sim.replay.run import replay

BF16_GEMM = "ampere_bf16_s16816gemm_bf16_128x256_ldg8_f2f_tn"
TF32_GEMM = "sm80_xmma_gemm_tf32f32_tf32f32_f32_tn_n"
FP32_GEMM = "ampere_sgemm_128x64_tn"
ADD = "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>>"
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL"


class Work(NamedTuple):
    name: str
    time_us: float
    gemm: tuple = ()  # m, k, n and the tensors' type, as its operator records them
    args: tuple = ()


@pytest.fixture
def traced(tmp_path):
    """Makes the graph of a stream whose work was all launched early."""

    def make(*works, step=None, more=(), **header):
        events, start_us = list(more), 20.0 * len(works)
        host = {"ph": "X", "pid": 9, "tid": 9}
        if step:
            events.append(host | {"cat": "user_annotation", "name": step, "ts": -1, "dur": 1e4})
        for index, (name, time_us, gemm, args) in enumerate(works):
            is_copy = name.startswith("Memcpy")
            call = "cudaMemcpyAsync" if is_copy else "cudaLaunchKernel"
            link = {"correlation": index + 1}
            if gemm:
                m, k, n, dtype = gemm
                shapes = {"Input Dims": [[m, k], [k, n]], "Input type": [dtype] * 2}
                operator = {"cat": "cpu_op", "name": "aten::mm", "args": shapes}
                events.append(host | operator | {"ts": index / 10, "dur": 0.08})
            launch = {"cat": "cuda_runtime", "name": call, "args": link}
            events.append(host | launch | {"ts": index / 10 + 0.01, "dur": 0.05})
            events.append(
                {"ph": "X", "cat": "gpu_memcpy" if is_copy else "kernel", "name": name}
                | {"pid": 0, "tid": 7, "ts": start_us, "dur": time_us}
                | {"args": link | {"device": 0, "stream": 7} | dict(args)}
            )
            start_us += time_us
        path = tmp_path / "trace.json"
        path.write_text(json.dumps(header | {"traceEvents": events}))
        return build_graph(read_ranks([path]))

    return make


def moved(graph, source, target=None, dtype=None, resized=None):
    gpus = (load_device(gpu) if isinstance(gpu, str) else gpu for gpu in (source, target))
    return move(graph, Move(*gpus, dtype), load_calibration(), resized)


def factors(graph, *asked, **more):
    return (moved(graph, *asked, **more).graph.duration_us / (graph.duration_us + 1e-30))[
        graph.is_work
    ]


@pytest.mark.parametrize(
    ("source", "target"), [("h100-sxm", "h200-sxm"), ("h100-sxm", "b200"), ("b200", "h100-sxm")]
)
def test_a_trace_of_measured_gemms_takes_their_measured_time_elsewhere(
    shared, traced, source, target
):
    times_us = {source: {}, target: {}}
    with gzip.open(shared / "measured" / "kernels.csv.gz", "rt") as file:
        lines = (line for line in file if line.startswith("id,") or ",gemm,bf16," in line)
        for row in csv.DictReader(lines):
            if row["gpu"] in times_us and row["library"] == "vllm":
                shape = tuple(int(row[size]) for size in "mkn")
                times_us[row["gpu"]][shape] = float(row["measured_time_us"])
    shapes = sorted(times_us[source].keys() & times_us[target].keys())[::3]
    truth_us = np.array([times_us[target][shape] for shape in shapes])
    assert len(shapes) > 30
    widths = []
    for has_shapes, most_error in ((True, 0.08), (False, 0.16)):
        works = [
            Work(BF16_GEMM, times_us[source][shape], (*shape, "c10::BFloat16") * has_shapes)
            for shape in shapes
        ]
        there = moved(traced(*works), source, target)
        found = replay_moved(there)[0]
        errors = there.graph.duration_us[there.graph.is_work] / truth_us - 1
        assert np.median(np.abs(errors)) < most_error
        assert found.span_us_low < truth_us.sum() < found.span_us_high
        assert (found.gpu, found.modelled_share) == (target, has_shapes)
        widths.append(np.mean(there.factors.above[there.graph.is_work]))
    assert widths[0] < widths[1]


def test_a_small_miss_stays_behind_and_a_large_one_follows(traced):
    """On an H100 each of these products takes about 1.5 ms."""
    shapes = [(8192, 8192, 8192 + 128 * index, "c10::BFloat16") for index in range(5)]

    def moved_us(target, *slowdowns):
        works = (
            Work(BF16_GEMM, 1500 * shape[2] / 8192 * slowdown, shape)
            for shape, slowdown in zip(shapes, slowdowns, strict=True)
        )
        graph = moved(traced(*works), "h100-sxm", target).graph
        return graph.duration_us[graph.is_work]

    usual = moved_us("b200", 1, 1, 1, 1, 1)
    assert moved_us("b200", 2, 2, 2, 2, 2) / usual == pytest.approx(2)
    slight, double = (moved_us("b200", 1.1, 2, 1, 1, 1) / usual)[:2]
    assert 1.01 < slight < 1.06
    assert double == pytest.approx(2, rel=0.05)
    kin = moved_us("h200-sxm", 1.1, 1, 1, 1, 1) / moved_us("h200-sxm", 1, 1, 1, 1, 1)
    assert kin[0] == pytest.approx(1.1)


@pytest.mark.parametrize(
    ("library", "namespaces"), [("vllm", ["vllm", "tensorrt_llm"]), ("trtllm", ["tensorrt_llm"])]
)
def test_attention_is_estimated_in_the_engine_that_the_kernels_name(
    shared, traced, library, namespaces
):
    engine = traced_engine(traced(*(Work(f"void {n}::kernel", 3) for n in namespaces)).traces)
    assert engine == library
    rows = pandas.read_csv(shared / "measured" / "kernels.csv.gz", low_memory=False)
    rows = rows.query("op == 'attention_decode' and library == @library and kv_dtype == 'bf16'")
    rows = rows[(rows.gpu == "h100-sxm") & rows.window.isna()].fillna({"window": np.inf})[::4]
    sizes = rows[list(SHAPE_COLUMNS["attention_decode"])].to_numpy().T
    gpu = load_device("h100-sxm")
    scaler = Scaler(gpu, gpu, load_calibration(), engine=engine)
    source_s = scaler.by_shape(Rows("attention_decode", "bf16", "bf16", sizes).operator).source_s
    assert np.median(1e6 * source_s / rows.measured_time_us) == pytest.approx(1, abs=0.06)


def test_an_unknown_kernel_follows_the_limit_that_its_time_and_step_imply(traced):
    """An H200 is an H100 with 1.43 times the bandwidth."""
    works = Work(BF16_GEMM, 150), Work(ADD, 2), Work(ADD, 400), Work(ADD, 400, args=[("grid", [2])])
    decode, prefill = (
        factors(traced(*works, step=step), "h100-sxm", "h200-sxm")
        for step in (
            "execute_context_0(0)_generation_8(8)",
            "execute_context_1(4096)_generation_0(0)",
        )
    )
    assert decode == pytest.approx([1 / 1.43, 1, 1 / 1.43, 1], abs=0.07)
    assert prefill[0] == pytest.approx(1, abs=0.05)


def test_experts_in_fp8_stream_their_weights_on_hopper_too(traced):
    """A B200 has 1.6 times the bandwidth of an H200."""
    graph = traced(Work("fused_moe_kernel_e4m3", 100), step="execute_context_0(0)_generation_8(8)")
    assert factors(graph, "b200", "h200-sxm") == pytest.approx([1.6], rel=0.15)
    assert not moved(graph, "b200", "h200-sxm").warnings
    assert "no recorded shapes" in moved(graph, "b200", "mi355x").warnings[0]


def test_fp32_and_tf32_follow_their_own_peaks(traced):
    """An A100 has 19.5 TFLOP/s in fp32 and 156 in TF32, and a V100 has 15.7 in fp32 alone."""
    shape = (8192, 8192, 8192, "float")
    graph = traced(Work(FP32_GEMM, 60_000, shape), Work(TF32_GEMM, 8000, shape))
    assert factors(graph, "a100-sxm-80gb", "v100") == pytest.approx([1.24, 9.9], rel=0.3)
    assert "no TF32" in moved(graph, "a100-sxm-80gb", "v100").warnings[0]
    assert not moved(graph, "a100-sxm-80gb", "rtx-4090").warnings  # Its two peaks are equal.
    assert factors(graph, "a100-sxm-80gb", dtype="tf32") == pytest.approx([1 / 8, 1], rel=0.3)


def test_a_narrower_type_speeds_products_and_spares_the_rest(traced):
    graph = traced(Work(BF16_GEMM, 1500, (8192, 8192, 8192, "c10::BFloat16")), Work(ADD, 100))
    assert factors(graph, "h100-sxm", dtype="fp8") == pytest.approx([0.55, 1], abs=0.1)
    assert "no bf16" in moved(graph, "h100-sxm", "t4").warnings[0]
    with pytest.raises(InputError, match=r"a100-sxm-80gb cannot multiply.*fp8_weights"):
        moved(graph, "h100-sxm", "a100-sxm-80gb", "fp8")


def test_a_larger_batch_reads_the_weights_once(traced):
    graph = traced(Work(BF16_GEMM, 50, (4, 8192, 8192, "c10::BFloat16")), Work(ADD, 500))
    resized = Resized(np.full(len(graph), 4.0), np.full(len(graph), -1))
    assert factors(graph, "h100-sxm", resized=resized) == pytest.approx([1, 4], rel=0.07)


def test_copies_follow_the_link_or_the_memory_that_limits_them(traced):
    size = [("bytes", 2.4e8)]
    graph = traced(
        Work("Memcpy HtoD (Pinned -> Device)", 10_000, args=size),
        Work("Memcpy HtoD (Pageable -> Device)", 30_000, args=size),
        Work("Memcpy DtoD (Device -> Device)", 280, args=size),
    )
    gpu = load_device("a100-sxm-80gb")
    for edits, expected in (
        ({"scale_host_link": 2}, [0.5, 1, 1]),
        ({"scale_host_link": 0.1}, [10, 10 / 3, 1]),
        ({"scale_bandwidth": 2}, [1, 1, 0.5]),
    ):
        assert factors(graph, gpu, Hardware(**edits).edited(gpu)) == pytest.approx(expected, 0.05)


def test_only_the_transfer_of_a_collective_follows_the_links(traced):
    """On eight H100s, all-reducing 1 GiB takes about 4 ms. The second one waited for a rank."""
    record = {"Collective name": "allreduce", "dtype": "BFloat16", "Group size": 8}
    record |= {"In msg nelems": 2**29, "Out msg nelems": 2**29}
    works = (Work(ALL_REDUCE, time_us, args=record.items()) for time_us in (4000, 100_000))
    graph = traced(*works, Work(ADD, 100), distributedInfo={"rank": 0, "world_size": 8})
    gpu = load_device("h100-sxm")
    there = moved(graph, gpu, Hardware(scale_links=0.5).edited(gpu))
    added_us = (there.graph.duration_us - graph.duration_us)[graph.is_work]
    assert added_us[0] == pytest.approx(4000, rel=0.15)
    assert 4000 < added_us[1] < 8000
    assert added_us[2] == 0
    assert "waiting for other ranks" in there.warnings[0]


def test_the_interval_has_the_hosts_error_only_on_another_machine(shared):
    graph = build_graph(read_ranks([shared / "formats" / "kineto-old-categories.json.gz"]))
    there = moved(graph, "v100", "h100-sxm")  # The GPU waits for the host nearly all the time.
    unknown, known = (replay_moved(there, host_is_known=each)[0] for each in (False, True))
    assert unknown.span_us_low * 1.3 < unknown.span_us < unknown.span_us_high / 1.3
    assert known.span_us_high < 1.05 * known.span_us_low


@pytest.mark.parametrize("name", ["kineto-b200-vllm-shapes", "kineto-rocm-vllm-decode-graph"])
def test_the_same_gpu_changes_nothing_and_a_better_one_is_never_slower(shared, name):
    graph = build_graph(read_ranks([shared / "samples" / f"{name}.json.gz"]))
    gpu = load_device("b200" if "b200" in name else "mi300x")
    for same in (gpu, Hardware(scale_memory=2).edited(gpu)):
        found = replay_moved(moved(graph, gpu, same))[0]
        assert found.span_us_low == found.span_us == found.span_us_high == replay(graph).span_us
    for worse, better in (("h100-sxm", "h200-sxm"), ("a100-pcie-40gb", "a100-sxm-80gb")):
        slow, fast = (moved(graph, gpu, each).graph.duration_us for each in (worse, better))
        assert (fast <= slow * 1.003).all()  # A calibration keeps four digits.
        assert fast.sum() < slow.sum()


def test_a_gpu_too_small_for_the_traced_peak_gets_a_warning(traced):
    peak = {"Device Type": 1, "Device Id": 0, "Total Allocated": 50 * 2**30, "Bytes": 2**20}
    event = {"ph": "i", "cat": "cpu_instant_event", "name": "[memory]", "ts": 0, "args": peak}
    graph = traced(Work(ADD, 100), more=[event | {"pid": 9, "tid": 9}])
    assert "at least 50.0 GiB" in moved(graph, "h100-sxm", "l40s").warnings[0]
    assert not moved(graph, "h100-sxm", "h200-sxm").warnings


@pytest.mark.parametrize(
    ("name", "label", "made_on", "also"),
    [
        ("a100-alexnet", "NVIDIA A100-PG509-200", "a100-sxm-40gb", "a100-pcie-40gb"),
        ("rocm-mi250", "AMD Radeon Graphics", "mi210", "mi210"),  # An MI250 is two of those.
        ("old-categories", None, "v100-sxm-16gb", "v100-pcie-32gb"),
    ],
)
def test_a_gpu_of_no_known_name_is_told_by_what_the_trace_records(
    shared, name, label, made_on, also
):
    path = shared / "formats" / f"kineto-{name}.json.gz"
    assumed, told = (roofcast.inspect(path, gpu=gpu, to_gpu="t4") for gpu in (None, made_on))
    assert (assumed.gpu, assumed.replay.span_us) == (label, told.replay.span_us)
    said = [[f"as made on {made_on}" in note for note in e.warnings] for e in (assumed, told)]
    assert list(map(sum, said)) == [1, 0]
    same = roofcast.inspect(path, to_gpu=also)
    assert same.replay.span_us_low == same.replay.span_us_high == same.baseline_us


def test_the_interval_spans_the_gpus_that_may_have_made_a_trace(traced):
    """A100s have 108 SMs, and from 1,555 to 2,039 GB/s. A slice of one is none of them."""
    path = traced(Work(ADD, 900, args=[("grid", [432]), ("blocks per SM", 4.0)])).traces[0].path
    assumed, told, fastest = (
        roofcast.inspect(path, gpu=gpu, to_gpu="l4", host_speed=1).replay
        for gpu in (None, "a100-sxm-40gb", "a100-sxm-80gb")
    )
    assert told.span_us_high < assumed.span_us_high > fastest.span_us
    mig = {"name": "NVIDIA A100-SXM4-40GB MIG 3g.20gb", "numSms": 42, "totalGlobalMem": 20 * 2**30}
    mig |= {"computeMajor": 8, "computeMinor": 0}
    with pytest.raises(InputError, match="Add --gpu"):
        roofcast.inspect(traced(Work(ADD, 9), deviceProperties=[mig]).traces[0].path, to_gpu="l4")


def test_the_host_of_a_device_file_goes_with_it(shared, tmp_path):
    graph = build_graph(read_ranks([shared / "formats" / "kineto-old-categories.json.gz"]))
    (tmp_path / "fast.toml").write_text('like = "v100"\nhost_speed = 2')
    (tmp_path / "slow.toml").write_text('like = "v100"\nhost_speed = 0.5')
    fast, slow = str(tmp_path / "fast.toml"), str(tmp_path / "slow.toml")
    span_us = replay(graph).span_us  # The GPU waits for the host nearly all the time.
    new, known = (replay_moved(moved(graph, *gpus))[0] for gpus in (("v100", fast), (fast, slow)))
    assert [new.span_us, known.span_us] == pytest.approx([span_us / 2, span_us * 4], rel=0.05)
    assert known.span_us_high / known.span_us < 1.05 < new.span_us_high / new.span_us


def test_what_cannot_be_moved_is_refused(traced):
    named = traced(Work(ADD, 100), deviceProperties=[{"id": 0, "name": "NVIDIA A100-PG509-200"}])
    with pytest.raises(InputError, match=r"Add --gpu.*a100-sxm-40gb"):
        moved(named, None, "h100-sxm")
    with pytest.raises(InputError, match="is a CPU"):
        moved(named, "h100-sxm", replace(load_device("t4"), vendor="CPU"))
    operator = {"ph": "X", "cat": "cpu_op", "name": "aten::mm", "pid": 9, "tid": 9}
    with pytest.raises(InputError, match="nothing ran on a GPU"):
        moved(traced(more=[operator | {"ts": 0, "dur": 50}]), None, "h100-sxm")
