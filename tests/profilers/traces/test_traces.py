import codecs
import csv
import gzip
import json

import pytest

import roofcast

KINETO = ("a100-alexnet", "a100-nccl", "shapes", "rocm-mi250", "old-categories")


def event(cat, name, ts, dur, tid=1, **args):
    return {
        "ph": "X",
        "cat": cat,
        "name": name,
        "pid": 1,
        "tid": tid,
        "ts": ts,
        "dur": dur,
        "args": args,
    }


def launched(number, name, at, start, dur, stream=7):
    return [
        event("cuda_runtime", "cudaLaunchKernel", at, 5, correlation=number),
        event("kernel", name, start, dur, device=0, stream=stream, correlation=number),
    ]


TWO_KERNELS = {"traceEvents": launched(1, "k1", 100, 110, 10) + launched(2, "k2", 140, 150, 20)}


def union_us(spans):
    total, reached = 0, min(spans)[0]
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def test_a_trace_with_no_memset_rank_or_device_is_read(write, run):
    found = run("inspect --json", write("t.json", TWO_KERNELS)).json
    assert (found["format"], found["kernels"], found["gpu_busy_us"]) == ("pytorch-profiler", 2, 30)
    assert (found["tklqt_us"], found["host_wait_us"], found["bound_by"]) == (20, 30, "host")


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text)["traceEvents"][::-1]).encode(),
    ],
)
def test_a_trace_reads_alike_however_it_is_saved(write, saved):
    plain = roofcast.inspect(write("t.json", TWO_KERNELS))
    assert roofcast.inspect(write("other.txt", saved(json.dumps(TWO_KERNELS)))) == plain


@pytest.mark.parametrize("name", KINETO)
def test_totals_equal_plain_sums(shared, name):
    path = shared / "formats" / f"kineto-{name}.json.gz"
    events = [
        e for e in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"] if "dur" in e
    ]
    origin = events[0]["ts"]
    kernels = [e for e in events if e["cat"].lower() == "kernel"]
    copies = [e for e in events if e["cat"] in ("gpu_memcpy", "gpu_memset")]
    calls = {e["args"]["correlation"]: e["ts"] for e in events if "runtime" in e["cat"].lower()}
    found = roofcast.inspect(path)
    assert (found.kernels, found.copies) == (len(kernels), len(copies))
    assert found.kernel_us == pytest.approx(sum(e["dur"] for e in kernels))
    spans = [(e["ts"] - origin, e["ts"] - origin + e["dur"]) for e in kernels + copies]
    assert found.gpu_busy_us == pytest.approx(union_us(spans))
    assert found.tklqt_us == pytest.approx(
        sum(e["ts"] - calls[e["args"]["correlation"]] for e in kernels)
    )


def test_hidden_time_gains_nothing_and_a_full_queue_is_bound_by_the_gpu(write):
    events = launched(1, "gemm", 0, 10, 60) + launched(
        2, "ncclDevKernel_AllReduce", 1, 50, 60, stream=9
    )
    found = roofcast.inspect(
        write("t.json", {"traceEvents": events + launched(3, "hidden", 2, 20, 9, stream=8)})
    )
    assert (found.communication_us, found.overlapped_us, found.bound_by) == (60, 20, "gpu")
    assert [k.share for k in found.top_kernels] == pytest.approx([0.4, 0.31, 0])
    assert found.top_kernels[0].speedup_if_halved == pytest.approx(100 / 80)


@pytest.fixture
def layers(write):
    """Three times a product and an activation, with their shapes."""
    events = []
    for at in (0, 1000, 2000):
        for offset, op, dims, kernel in (
            (0, "mm", [[512, 4096], [4096, 1024]], "sm90_gemm"),
            (200, "gelu", [[512, 1024]], "gelu_kernel"),
        ):
            shapes = {"Input Dims": dims, "Input type": ["c10::BFloat16"] * len(dims)}
            events.append(event("cpu_op", f"aten::{op}", at + offset, 30, **shapes))
            events += launched(
                at + offset, kernel, at + offset + 10, at + offset + 20, 12 + at / 1000
            )
    return write(
        "layers.json",
        {"deviceProperties": [{"name": "NVIDIA H100 80GB HBM3"}], "traceEvents": events},
    )


def test_chains_and_operators_come_from_recorded_shapes(layers, tmp_path):
    found = roofcast.inspect(layers, plot=tmp_path / "roofline.png")
    (chain,) = found.chains
    assert (chain.kernels, chain.launches_saved) == (["sm90_gemm", "gelu_kernel"], 3)
    assert chain.saved_bytes == 3 * 2 * 512 * 1024 * 2
    product = next(o for o in found.operators if o.shape["op"] == "gemm")
    assert (product.calls, product.measured_us, product.flops) == (3, 13, 2 * 512 * 4096 * 1024)
    assert product.bound_us == pytest.approx(product.flops / 989e6, rel=0.01)
    assert (
        product.bound_us
        <= product.estimated_us_low
        < product.estimated_us
        < product.estimated_us_high
    )
    assert (tmp_path / "roofline.png").read_bytes().startswith(b"\x89PNG")


def test_nsight_systems_totals_equal_plain_sums(shared):
    with gzip.open(path := shared / "formats" / "nsys-cuda-gpu-trace.csv.gz", "rt") as file:
        rows = [
            (int(r["Start (ns)"]), int(r["Duration (ns)"]), r["GrdX"]) for r in csv.DictReader(file)
        ]
    found = roofcast.inspect(path)
    assert (found.kernels, found.tklqt_us) == (sum(bool(grid) for *_, grid in rows), None)
    assert found.gpu_busy_us == pytest.approx(union_us([(s, s + d) for s, d, _ in rows]) / 1e3)
    with (path := shared / "formats" / "nsys-cuda-gpu-kern-sum.csv").open() as file:
        totals = list(csv.DictReader(file))
    found = roofcast.inspect(path)
    assert found.kernels == sum(int(row["Instances"]) for row in totals)
    assert found.top_kernels[0].share == pytest.approx(float(totals[0]["Time (%)"]) / 100, abs=1e-3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(TWO_KERNELS)[:-40], "cut short or damaged"),
        (gzip.compress(json.dumps(TWO_KERNELS).encode(), mtime=0)[:-30], "cut short or damaged"),
        ({"traceEvents": [event("kernel", "k", "soon", 1)]}, "event 1 lacks a sound"),
        ("hello", "in no format that roofcast knows"),
    ],
)
def test_a_broken_trace_gets_a_message(write, run, content, message):
    done = run("inspect", write("t.json", content))
    assert done.status == 2 and "t.json" in done.err and message in done.err
