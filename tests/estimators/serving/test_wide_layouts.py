"""Expert dispatch, context parallelism, pipelines and draft heads, against independent figures."""

import numpy as np
import pytest

import roofcast
from roofcast.estimators.kernel.parts import by_kind
from roofcast.estimators.kernel.pricer import Pricer
from roofcast.estimators.memory.kv_pool import kv_pool
from roofcast.estimators.memory.sglang_pool import static_fraction
from roofcast.estimators.serving.pricing import EnginePricer
from roofcast.fitting.fits.kernels import fit_kernels, read_timed_benchmarks
from roofcast.models.base.errors import InputError
from roofcast.models.base.ops import EXCHANGES, AttentionOp, Collective, ExpertExchange
from roofcast.models.base.settings import build
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.hardware.devices import load_device
from roofcast.models.records.calibration import load_calibration
from roofcast.models.records.measurements import read_cases
from roofcast.models.scenarios.options import parse_options
from roofcast.models.serving import operators
from roofcast.models.serving.deployment import Deployment
from roofcast.models.serving.dispatch import exchange_bytes
from roofcast.models.serving.engines import load_engine
from roofcast.models.serving.resolve import resolve, resolve_prefill


def configured(model, role=None, **options):
    return resolve(load_model(model), build(Deployment, parse_options(options)), role=role)


def wide(gpus, role=None, model="deepseek-r1", **options):
    return configured(model, role, **{"tp": gpus, "ep": gpus, "attention_dp": gpus} | options)


def time_us(gpu, ops):
    """Before the factors that are fitted to serving runs."""
    pricer = EnginePricer(load_device(gpu), load_calibration(), load_engine())
    return by_kind(pricer.total([(op, 1) for op in ops])).sum() * 1e6


def named(ops, name):
    return [op for op, _ in ops if op.name == name]


def dispatch(kernel, gpus, size_bytes=1.0, **traits):
    traits = {"dtype": "fp8", "experts": 256, "top_k": 8} | traits
    return ExpertExchange("dispatch", "expert_dispatch", size_bytes, gpus, kernel=kernel, **traits)


@pytest.mark.parametrize(("gpus", "experts", "top_k"), [(8, 8, 2), (16, 256, 8), (64, 128, 10)])
def test_a_dispatch_sends_the_copies_that_drawn_routings_need(gpus, experts, top_k):
    chosen = np.random.default_rng(0).random((4000, experts)).argsort()[:, :top_k]
    targets = chosen * gpus // experts
    sender = np.arange(len(chosen))[:, None] % gpus

    def others_reached(size):
        return np.mean(
            [len(set(a) - set(b)) for a, b in zip(targets // size, sender // size, strict=True)]
        )

    normal, low_latency = (
        dispatch(kernel, gpus, experts=experts, top_k=top_k)
        for kernel in ("deepep_normal", "deepep_low_latency")
    )
    assert normal.bytes_moved == pytest.approx(others_reached(1), rel=0.02)
    assert normal.network_bytes(gpus // 8) == pytest.approx(others_reached(8), rel=0.02)
    remote_pairs = np.sum(targets // 8 != sender // 8, axis=1).mean()
    assert low_latency.network_bytes(gpus // 8) == pytest.approx(remote_pairs, rel=0.02)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_an_exchange_waits_for_the_gpu_that_drawn_routings_load_most(role):
    rng, gpus, tokens = np.random.default_rng(0), 16, 1024
    config = wide(gpus, role, gpu="h100", expert_skew=0.5)
    busiest = []
    for _ in range(60):  # Each draw has popularities of its own, with that variance.
        waits = rng.exponential(size=(tokens, 256)) / rng.gamma(2, size=256)
        pairs = np.eye(gpus)[waits.argpartition(8)[:, :8] // 16].sum(axis=1)
        busiest.append((pairs if role == "decode" else pairs > 0).sum(axis=0).max())
    op = named(operators.cross_dp_operators(config, tokens), "dispatch")[0]
    assert op.copies * tokens / gpus == pytest.approx(np.mean(busiest), rel=0.06)


def test_exchanges_are_predicted_on_rows_that_the_fit_did_not_see(shared):
    table = read_cases(shared / "measured" / "layers-2026.csv.gz", "kernels")
    rows = [row for row in table if row.text("op") in EXCHANGES and row.text("gpu") == "h100-sxm"]
    fitted = fit_kernels(read_timed_benchmarks(rows[::2]))
    errors = [
        Pricer(each.device, fitted, each.library).roofline_s(each.op) / each.measured_s - 1
        for each in read_timed_benchmarks(rows[1::2])
    ]
    assert np.median(np.abs(np.concatenate(errors))) < 0.1


@pytest.mark.parametrize(
    ("gpus", "measured_us"), [(16, 81 + 146), (32, 112 + 204), (64, 129 + 232)]
)
def test_a_decode_step_exchanges_as_fast_as_deepep_was_measured(gpus, measured_us):
    """aiconfigurator's tables time 96 tokens a rank, under routing that is even but for chance."""
    config = wide(gpus, "decode", gpu="h100", expert_skew=1e-3)
    ops = named(operators.cross_dp_operators(config, 96.0 * gpus), "dispatch")
    assert 1 < time_us("h100", ops) / measured_us < 1.15


@pytest.mark.parametrize(
    ("role", "options", "kernel"),
    [
        ("decode", {"gpu": "h200"}, "deepep_low_latency"),
        ("prefill", {"gpu": "h200", "engine": "sglang"}, "deepep_normal"),
        (None, {"gpu": "h200"}, None),  # Neither of those suits both kinds of step.
        (None, {"gpu": "gb200"}, "nvlink_one_sided"),
        ("decode", {"gpu": "b200"}, "deepep_low_latency"),  # Sixteen span two NVLink domains.
        ("decode", {"gpu": "b200", "engine": "trtllm"}, None),
        (
            "decode",
            {"gpu": "gb200", "engine": "trtllm", "engine_version": "1.0"},
            "nvlink_two_sided",
        ),
        ("decode", {"gpu": "h200", "engine_version": "0.10.0"}, None),
        ("decode", {"gpu": "h200", "ep": 8}, None),
        ("decode", {"gpu": "a100"}, None),
        ("decode", {"gpu": "mi300x"}, None),
    ],
)
def test_which_kernel_sends_tokens_to_experts(role, options, kernel):
    assert wide(16, role, **options).all_to_all == kernel


def test_low_latency_buffers_follow_the_limit_and_not_the_ranks():
    hinted_bytes = 4 * 256 * 128 * 7168 * 2  # DeepEP's `get_low_latency_rdma_size_hint`
    narrow, broad = (wide(gpus, "decode", gpu="h200", max_num_seqs=128) for gpus in (16, 64))
    assert hinted_bytes < exchange_bytes(narrow) == exchange_bytes(broad) < 1.5 * hinted_bytes


def test_every_data_parallel_rank_holds_all_but_the_experts_whole():
    whole = configured("deepseek-r1", gpu="h200").stage.weights_by_role
    own = wide(32, gpu="h200").stage.weights_by_role
    assert own == pytest.approx({**whole, "experts": whole["experts"] / 32})


def test_an_all_reduce_across_nodes_waits_for_the_network():
    def all_reduce_us(tp):
        ops = operators.token_operators(configured("llama-3.1-405b", gpu="h100", tp=tp), 1)
        return time_us("h100", named(ops, "all_reduce")[:1])

    assert all_reduce_us(8) < 10 and 25 < all_reduce_us(16) < 60
    # Stas Bekman's ml-engineering gives a bus bandwidth of 382 GB/s for 16 GiB on 32 B200s.
    large = Collective("all_reduce", "all_reduce", 2.0**34, 32)
    assert 0.65 < large.bytes_moved / time_us("b200", [large]) / 382e3 < 1.05


def test_a_static_batch_is_dealt_to_the_ranks_as_in_the_simulator():
    options = {"gpu": "gb200", "tp": 16, "ep": 16, "attention_dp": 16}
    options |= {"input_tokens": 8, "output_tokens": 200}
    simulated = roofcast.simulate("deepseek-r1", concurrency=512, requests=512, **options)
    estimated = roofcast.estimate("deepseek-r1", batch=512, **options)
    assert estimated.tpot_ms == pytest.approx(simulated.tpot_ms["p50"], rel=0.03)


def test_a_full_pipeline_waits_for_the_stage_that_also_samples():
    """Llama 3.1 8B's output layer has 525 million weights, and each of its 32 layers 218."""

    def tpot_ms(clients, pp):
        traffic = {"input_tokens": 16, "output_tokens": 200, "concurrency": clients, "requests": 32}
        return roofcast.simulate("llama-3.1-8b", gpu="l40s", pp=pp, **traffic).tpot_ms["mean"]

    slowest_stage = 4 * (8 * 218 + 525) / (32 * 218 + 525)
    assert tpot_ms(8, pp=4) / tpot_ms(2, pp=1) == pytest.approx(slowest_stage, rel=0.07)
    assert tpot_ms(1, pp=4) / tpot_ms(1, pp=1) == pytest.approx(1, rel=0.03)


@pytest.mark.parametrize(
    ("model", "dcp", "token_bytes"),
    [("deepseek-r1", 8, 61 * 576 * 2 / 8), ("qwen3-235b-a22b", 2, 94 * 4 * 2 * 128 * 2 / 8)],
)
def test_context_parallel_gpus_hold_each_token_once(model, dcp, token_bytes):
    copied, split = (
        roofcast.memory(model, gpu="b200", tp=8, dcp=degree, context=32768) for degree in (1, dcp)
    )
    assert split.kv_bytes == 32768 * token_bytes
    assert split.kv_pool_tokens == pytest.approx(dcp * copied.kv_pool_tokens, rel=0.01)


@pytest.mark.parametrize(("model", "dcp"), [("deepseek-r1", 8), ("qwen3-235b-a22b", 2)])
def test_context_parallel_attention_does_the_same_flops_on_a_share_of_the_cache(model, dcp):
    def attention(degree):
        config = configured(model, gpu="h200", tp=8, dcp=degree)
        ops = operators.attention_operators(config, 16, None, 100_000)
        return next(op for op, _ in ops if isinstance(op, AttentionOp))

    assert attention(dcp).flops == pytest.approx(attention(1).flops, rel=1e-3)
    assert attention(dcp).bytes_moved == pytest.approx(attention(1).bytes_moved / dcp, rel=0.03)


@pytest.mark.parametrize(
    ("engine", "kinds"),
    [
        ("vllm", ["all_gather", "all_gather", "reduce_scatter"]),
        ("sglang", ["all_gather", "all_to_all"]),
    ],
)
def test_context_parallel_ranks_exchange_queries_and_outputs(engine, kinds):
    config = configured("deepseek-r1", gpu="h200", tp=8, dcp=8, engine=engine)
    decode = named(operators.attention_operators(config, 10, None, 5000), "dcp_exchange")
    assert [op.kind for op in decode] == kinds
    assert decode[0].size_bytes == 10 * 128 * 576 * 2
    assert decode[-1].size_bytes == pytest.approx(10 * 128 * 512 * 2, rel=0.01)
    (chunk,) = named(operators.attention_operators(config, 1, 2048, 5000), "dcp_exchange")
    assert chunk.size_bytes == 5000 * 576 * 2  # The cached latents, whatever the chunk's size.


def test_context_parallelism_pays_only_at_long_contexts():
    def gain(input_tokens):
        options = {"gpu": "b200", "tp": 8, "batch": 16, "output_tokens": 10}
        copied, split = (
            roofcast.estimate("deepseek-r1", input_tokens=input_tokens, dcp=dcp, **options)
            for dcp in (1, 8)
        )
        assert split.ttft_ms >= copied.ttft_ms
        return copied.tpot_ms / split.tpot_ms

    assert gain(500) < 0.98 and gain(100_000) > 1.2


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("llama-3.1-70b", {"tp": 8, "dcp": 2}, "8 KV heads.*--tp 16"),
        ("qwen3-235b-a22b", {"tp": 8, "dcp": 4}, "Use --dcp 2"),
        ("deepseek-r1", {"tp": 8, "attention_dp": 2, "dcp": 8}, "Use --dcp 4"),
        ("gpt-oss-120b", {"tp": 16, "dcp": 2}, "sliding windows"),
        ("deepseek-r1", {"tp": 8, "dcp": 8, "engine": "trtllm"}, "not modelled for trtllm"),
        ("deepseek-r1", {"tp": 8, "dcp": 8, "engine_version": "0.10.0"}, "not modelled for vllm"),
    ],
)
def test_context_parallelism_is_refused_where_the_engines_refuse_it(model, options, message):
    with pytest.raises(InputError, match=message):
        configured(model, gpu="h200", **options)


def test_a_prefill_pool_does_not_split_its_cache():
    options = {"gpu": "h200", "tp": 8, "dcp": 8, "prefill_replicas": 1}
    deployment = build(Deployment, parse_options(options))
    decode = resolve(load_model("deepseek-r1"), deployment)
    assert (decode.parallel.dcp, resolve_prefill(decode, deployment).parallel.dcp) == (8, 1)


@pytest.mark.parametrize(
    ("model", "options", "published_bytes"),
    [
        # EAGLE-3 has 425 million weights in 16 bits: a layer whose attention takes two vectors,
        # a projection of three hidden states, and its output layer.
        ("llama-3.1-8b", {"draft_vocabulary": 32000, "weight_dtype": "int4"}, 850e6),
        # DeepSeek-V3's MTP module has 11.5 billion weights of its own, in FP8.
        ("deepseek-v3", {}, 11.5e9),
    ],
)
def test_a_draft_head_weighs_what_its_checkpoint_does(model, options, published_bytes):
    config = configured(model, gpu="h200", draft_tokens=3, acceptance_length=2.5, **options)
    head_bytes = config.weights_bytes - config.stage.weights_bytes
    assert head_bytes == pytest.approx(published_bytes, rel=0.11)


@pytest.mark.parametrize(("engine", "states"), [("vllm", 4), ("sglang", 5)])
def test_each_draft_token_leaves_a_recurrent_state(engine, states):
    """vLLM adds a block for each draft token, and SGLang a buffer for each token verified."""

    def state_bytes(**drafts):
        options = {"gpu": "h200", "engine": engine, "max_num_seqs": 64, "prefix_caching": False}
        pool = kv_pool(configured("qwen3.5-27b", **options, **drafts), load_calibration())
        return pool.state_pool_bytes or pool.state.fixed_bytes

    ratio = state_bytes(draft_tokens=3, acceptance=0.7) / state_bytes()
    assert ratio == pytest.approx(states, rel=0.02)


@pytest.mark.parametrize(("gpus", "sequences"), [(8, 16), (32, 256), (48, 341)])
def test_a_wide_sglang_pool_takes_about_the_share_of_published_recipes(gpus, sequences):
    config = wide(gpus, "decode", gpu="gb200", engine="sglang", max_num_seqs=sequences)
    assert 0.75 < static_fraction(config) <= 0.85
