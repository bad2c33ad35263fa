"""The host's side of a trace, against the files' own ids, and against what torch really ran."""

import gzip
import json
import math
from collections import Counter

import numpy as np
import pytest

from roofcast.models.base.errors import InputError
from roofcast.profilers.traces.aten import signature_of
from roofcast.profilers.traces.gpu_trace import Phase
from roofcast.profilers.traces.kinds import (
    DTYPES,
    CallKind,
    Direction,
    KernelKind,
    call_kind,
    describe_entry,
)
from roofcast.profilers.traces.kineto import read_kineto
from roofcast.profilers.traces.ranks import read_ranks


def event(cat, name, ts, dur=5, tid=1, **args):
    return {"ph": "X", "cat": cat, "name": name, "tid": tid, "ts": ts, "dur": dur, "args": args}


def raw_events(path):
    return json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]


def operator_names(trace, indices):
    operators = trace.operators
    return [operators.signatures[operators.signature[index]].name for index in indices]


@pytest.mark.parametrize("name", ["formats/kineto-a100-nccl", "formats/kineto-rocm-mi250"])
def test_a_kernels_operator_is_the_one_that_the_profiler_names(shared, name):
    events = raw_events(path := shared / f"{name}.json.gz")
    named = {
        e["args"]["External id"]: e["name"]
        for e in events
        if e.get("cat") in ("cpu_op", "user_annotation")
    }
    kernels = [named[e["args"]["External id"]] for e in events if e.get("cat") == "kernel"]
    trace = read_kineto(path)
    found = operator_names(trace, trace.operator[trace.is_kernel])
    # The profiler passes over a collective's annotation.
    assert ["record_param_comms" if n.startswith("nccl:") else n for n in found] == kernels


def test_a_training_trace_has_steps_phases_and_sized_collectives(shared):
    trace = read_kineto(shared / "formats" / "kineto-a100-nccl.json.gz")
    assert [step.label for step in trace.steps] == [f"ProfilerStep#{n}" for n in (4, 5, 6)]
    phase = trace.phase_at(trace.issued_us)
    for part, expected in (("bn_fw", Phase.FORWARD), ("bn_bw", Phase.BACKWARD)):
        chosen = np.array([part in name for name in trace.names])[trace.name]
        assert Counter(phase[chosen]) == {expected: 3 * 53}  # ResNet-50 has 53 norms
    collectives = trace.collectives
    reduced = collectives.bytes[collectives.op == collectives.ops.index("all_reduce")]
    assert reduced.sum() == 3 * 4 * 25_557_032  # and so many parameters
    assert len(collectives.op) == 21
    linked = np.flatnonzero(trace.operators.forward >= 0)
    forward = trace.operators.forward[linked]
    pairs = Counter(zip(operator_names(trace, forward), operator_names(trace, linked), strict=True))
    assert pairs["aten::convolution", "ConvolutionBackward0"] == 3 * 53


def test_waits_and_copies_keep_their_records(shared):
    trace = read_kineto(shared / "formats" / "kineto-a100-alexnet.json.gz")
    calls = trace.calls
    waits = calls.awaited_call >= 0
    assert Counter(calls.kind[waits]) == {CallKind.STREAM_WAIT: 20}
    assert set(calls.kind[calls.awaited_call[waits]]) == {CallKind.EVENT_RECORD}
    is_upload = trace.is_pageable & (trace.direction == Direction.HOST_TO_DEVICE)
    assert trace.bytes[is_upload].sum() == 4 * 61_100_840  # AlexNet's parameters


def test_vllm_traces_give_their_batch_collectives_and_gpu(shared):
    eager = read_kineto(shared / "samples" / "kineto-b200-vllm-shapes.json.gz")
    assert eager.steps[0].prefill_tokens == 888 and eager.phases[0].phase == Phase.PREFILL
    assert len(eager.collectives.op) == 74 and 888 * 2880 * 2 in eager.collectives.bytes
    assert eager.duration_us[eager.collectives.entry].sum() == pytest.approx(2141.5, abs=0.1)
    shapes = [dict(eager.shapes[call]) for call in eager.call[eager.kind == KernelKind.ATTENTION]]
    assert Counter((s["op"], s["seq_len"], s["heads"]) for s in shapes) == {
        ("attention_prefill", 888, 8): 36
    }
    graph = read_kineto(shared / "samples" / "kineto-rocm-vllm-decode-graph.json.gz")
    assert (graph.gpu_name, graph.steps[0].decode_context_tokens) == ("mi300x", 55_086)
    launch = graph.calls.kind.tolist().index(CallKind.GRAPH_LAUNCH)
    assert "cuda_graph.py" in graph.calls.caller_names[graph.calls.caller[launch]]
    assert (graph.kind == KernelKind.MOE).sum() == 2 * 24  # two products in each layer


@pytest.mark.parametrize(
    ("mark", "phase", "counts"),
    [
        ("execute_new_0_cached_8", Phase.DECODE, (None, None, 0, 8)),
        ("execute_context_2(300)_generation_5(5)", Phase.MIXED, (300, 5, 2, 5)),
        ("step[EXTEND bs=3 toks=900]", Phase.PREFILL, (900, None, 3, None)),
        ("step[DECODE bs=64]", Phase.DECODE, (None, 64, None, 64)),
        ("step[VERIFY bs=4 g_sq=16 g_sqsq=64 g_sqsk=8 g_sk=9]", Phase.DECODE, (None, 16, None, 4)),
    ],
)
def test_engines_annotations_give_steps(write, mark, phase, counts):
    events = [event("user_annotation", mark, at, 50) for at in (0, 100)]
    events += [event("cpu_op", "aten::mm", at) for at in (10, 60, 110)]
    events.append(event("user_annotation", "step[DRAFT bs=4]", 55, 20))
    trace = read_kineto(write("t.json", {"traceEvents": events}))
    assert [step[3:7] for step in trace.steps] == [counts] * 2
    assert trace.step_at(np.array([10, 60, 110])).tolist() == [0, 0, 1]
    assert [span.phase for span in trace.phases] == [phase] * 2


@pytest.mark.parametrize(
    ("name", "kind", "dtype"),
    [
        ("sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64_cublas", "gemm", "bf16"),
        ("ampere_fp16_s16816gemm_fp16_128x128_ldg8_f2f_stages_32x5_tn", "gemm", "fp16"),
        ("nvjet_qqtst_128x128_128x6_2x1_v_bz_TNT", "gemm", "fp8"),
        ("void deep_gemm::sm90_fp8_gemm_1d2d_impl<0u, 7168u>(float*)", "gemm", "fp8_block"),
        ("void marlin::Marlin<__half, 256, 1>(int4 const*)", "gemm", "int4"),
        ("void marlin_moe_wna16::Marlin<__half, 256>(int4 const*)", "moe", "int4"),
        ("Cijk_Alik_Bljk_HHS_BH_MT128x128x32", "gemm", "fp16"),
        ("triton_tem_fused_addmm_3", "gemm", None),
        ("triton_poi_fused__scaled_dot_product_flash_attention_mm_2", "rowwise", None),
        (
            "void cutlass::device_kernel<flash::FlashAttnFwdSm90<cutlass::half_t>>",
            "attention",
            "fp16",
        ),
        ("void flashinfer::BatchPrefillWithPagedKVCacheKernel<__nv_bfloat16>", "attention", "bf16"),
        ("void flashinfer::norm::FusedAddRMSNormKernel<8u, __half>(__half*)", "rowwise", "fp16"),
        ("fused_moe_kernel", "moe", None),
        ("void vllm::moe::topkGatingSoftmax<4, 8>(int*)", "indexing", None),
        ("miopenSp3AsmConv_v30_3_1_gfx9_fp32_f2x3_stride1", "convolution", None),
        ("void vllm::cross_device_reduce_1stage<__half, 4>(int)", "collective", "fp16"),
        ("void fbgemm_gpu::permute_2D_data_kernel<false, int>(int)", "indexing", None),
    ],
)
def test_a_kernels_name_gives_its_kind_and_type(name, kind, dtype):
    found, index, *_ = describe_entry(name, is_kernel=True)
    assert (found.name.lower(), DTYPES[index] if index >= 0 else None) == (kind, dtype)


def test_cuda_and_hip_calls_have_the_same_kinds():
    names = ("cuLaunchKernelEx", "hipGraphLaunch", "cudaMemcpyAsync", "hipMemcpyWithStream")
    assert [call_kind(name).name for name in (*names, "cuMemFree_v2", "cudaFreeAsync")] == [
        *("LAUNCH", "GRAPH_LAUNCH", "COPY", "BLOCKING_COPY", "FREE", "OTHER")
    ]


@pytest.mark.parametrize(
    ("name", "tensors", "dtype"),
    [
        ("aten::_scaled_mm", [(8, 64, "Float8_e4m3fn"), (64, 32, "Float8_e4m3fn")], "fp8"),
        ("_C::cutlass_scaled_mm", [(8, 32, "Half"), (8, 64, "Char"), (64, 32, "Char")], "int8"),
        ("_C::marlin_gemm", [(8, 64, "Half"), (4, 64, "Int"), (1, 32, "Half")], "int4"),
        ("vllm::rocm_unquantized_gemm", [(8, 64, "Half"), (32, 64, "Half")], "fp16"),
        ("sglang::fp4_gemm", [(8, 32, "Byte"), (32, 32, "Byte")], "nvfp4"),
    ],
)
def test_an_engines_product_has_a_shape_but_does_not_calibrate(name, tensors, dtype):
    args = {"Input Dims": [list(t[:2]) for t in tensors], "Input type": [t[2] for t in tensors]}
    found = signature_of(name, args)
    assert dict(found.shape) == {"op": "gemm", "batch": 1, "m": 8, "n": 32, "k": 64, "dtype": dtype}
    assert not found.is_row


def row_flops(signature):
    row = dict(signature.shape)
    if row["op"] == "gemm":
        products = row["batch"] * row["m"] * row["n"] * row["k"]
    elif row["op"] == "conv2d":
        side = (row["image_size"] + 2 * row["padding"] - row["kernel_size"]) // row["stride"] + 1
        products = row["batch"] * row["k"] * row["n"] * (side * row["kernel_size"]) ** 2
    elif row["op"] == "attention_prefill":
        pairs = math.comb(row["seq_len"] + 1, 2)
        products = 2 * row["batch"] * row["heads"] * row["head_dim"] * pairs
    else:
        products = 0
    return 2 * products * signature.scale


@pytest.fixture
def traced(tmp_path):
    torch = pytest.importorskip("torch")

    def trace(work):
        with torch.profiler.profile(record_shapes=True) as profiler:
            result = work()
        profiler.export_chrome_trace(str(tmp_path / "t.json"))
        return read_kineto(tmp_path / "t.json"), result

    return trace


def test_shapes_hold_the_flops_that_torch_counts(traced):
    from torch import nn, ones
    from torch.utils.flop_counter import FlopCounterMode

    for layer, dims in (
        (nn.Linear(6, 10), (2, 3, 6)),
        (nn.Conv2d(4, 6, 3, stride=2, padding=1), (2, 4, 9, 9)),
        (nn.Conv2d(4, 6, (1, 3), dilation=2), (2, 4, 9, 12)),
        (nn.Conv1d(4, 6, 5), (2, 4, 20)),
        (nn.ConvTranspose2d(4, 6, 3, stride=2), (2, 4, 5, 5)),
        (lambda x: x @ x.mT, (2, 3, 4, 5)),
    ):

        def work(layer=layer, dims=dims):
            layer(ones(dims, requires_grad=True)).sum().backward()

        with FlopCounterMode(display=False) as counter:
            work()
        operators = traced(work)[0].operators
        calls = [operators.signatures[operators.signature[c]] for c in set(operators.call) - {-1}]
        assert sum(map(row_flops, calls)) == counter.get_total_flops(), layer


@pytest.mark.parametrize(("is_causal", "pairs"), [(True, 36), (False, 64)])
def test_attention_counts_its_pairs_in_both_passes(traced, is_causal, pairs):
    import torch

    query = torch.ones(2, 3, 8, 16, requires_grad=True)
    attend = torch.nn.functional.scaled_dot_product_attention
    trace, _ = traced(lambda: attend(query, query, query, is_causal=is_causal).sum().backward())
    flops = [row_flops(s) for s in trace.operators.signatures if s.shape and "dot" in s.name]
    assert sorted(flops) == pytest.approx([n * 2 * 3 * 16 * pairs for n in (4, 10)])


def test_results_have_the_bytes_that_torch_gives_them(traced):
    import torch

    x, ids = torch.ones(6, 8, dtype=torch.bfloat16), torch.tensor([1, 2, 2])
    row = torch.ones(8)
    works = {
        "mul": lambda: x * row,
        "gt": lambda: x > 0,
        "sum": lambda: x.sum(-1),
        "silu": lambda: torch.nn.functional.silu(x),
        "cat": lambda: torch.cat([row, row]),
        "embedding": lambda: torch.embedding(x, ids),
        "index_select": lambda: x.index_select(1, ids),
    }
    trace, results = traced(lambda: [work() for work in works.values()])
    tops = trace.operators.signature[trace.operators.parent < 0]
    found = {s.name: s.output_bytes for s in (trace.operators.signatures[top] for top in tops)}
    assert found == {f"aten::{op}": out.nbytes for op, out in zip(works, results, strict=True)}


def test_steps_without_marks_end_with_the_optimizer(traced):
    import torch

    layer = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(layer.parameters())

    def train():
        for _ in range(3):
            for _ in range(2):
                layer(torch.ones(2, 4)).sum().backward()
            optimizer.step()

    phases = [(span.step, span.phase.name[0]) for span in traced(train)[0].phases]
    assert phases == [(step, phase) for step in range(3) for phase in "FBFBO"]


def test_a_cpus_collectives_find_their_issuers_in_any_order(write):
    def sized(cat, name, at, values, tid=1):
        return event(cat, name, at, tid=tid, **{"Input Dims": [[values]], "Input type": ["float"]})

    events = [
        sized("cpu_op", "c10d::allreduce_", 0, 100),
        sized("cpu_op", "c10d::_reduce_scatter_base_", 10, 6),
        sized("user_annotation", "gloo:all_reduce", 20, 6, tid=2),
        sized("user_annotation", "gloo:all_reduce", 21, 100, tid=3),
    ]
    found = read_kineto(write("t.json", {"traceEvents": events})).collectives
    assert (found.bytes.tolist(), found.issuer.tolist()) == ([400, 24], [0, 1])


def test_what_the_profiler_writes_beyond_json_is_read_and_so_is_a_late_header(tmp_path):
    events = [event("kernel", f"k\t{n}", 10 * n, rate=math.inf) for n in range(2)]
    document = {"traceEvents": events, "distributedInfo": {"rank": 3}, "baseTimeNanoseconds": 12345}
    path = tmp_path / "t.json"
    path.write_text(json.dumps(document).replace("Infinity", "inf").replace("\\t", "\t"))
    trace = read_kineto(path)
    assert (trace.names, trace.rank, trace.origin_ns) == (["k 0", "k 1"], 3, 12345)


def test_an_operator_that_never_ended_and_ids_saved_as_floats_are_read(write):
    events = [
        event("user_annotation", "open", 0, -1),
        event("cuda_runtime", "cudaLaunchKernel", 3, correlation=7.0),
        event("kernel", "k", 9, correlation=7.0),
    ]
    assert read_kineto(write("t.json", {"traceEvents": events})).launched_us.tolist() == [3]


def rank_trace(rank, world_size=4, at=0):
    job = {"distributedInfo": {"rank": rank, "world_size": world_size}} if rank is not None else {}
    return job | {"traceEvents": [event("kernel", "k", at)]}


def test_a_folder_gives_its_ranks_in_order(write, tmp_path):
    write("a.json", rank_trace(3))
    write("b.json", rank_trace(1))
    write("front_end.json", {"traceEvents": [event("cpu_op", "aten::empty", 0)]})
    write("config.json", {"hidden_size": 1})
    assert [trace.rank for trace in read_ranks([tmp_path])] == [1, 3]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (rank_trace(0), "both of rank 0"),
        (rank_trace(1, world_size=8), "runs with 4 and 8 ranks"),
        (rank_trace(1, at=3600e6), "3,600 s apart"),
        (rank_trace(None), "b.json: names no rank"),
        ({"hidden_size": 1}, "b.json: is not a trace"),
    ],
)
def test_files_of_different_runs_are_refused(write, other, message):
    with pytest.raises(InputError, match=message):
        read_ranks([write("a.json", rank_trace(0)), write("b.json", other)])
