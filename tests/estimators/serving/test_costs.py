from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import roofcast
from roofcast.estimators.kernel import constants
from roofcast.estimators.kernel.parts import by_kind, resource_s
from roofcast.estimators.serving import tables
from roofcast.estimators.serving.pricing import EnginePricer
from roofcast.estimators.serving.step import StepCosts
from roofcast.models.base.ops import Collective, Gemm
from roofcast.models.base.settings import build
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.hardware.devices import catalogue, load_device
from roofcast.models.records.calibration import load_calibration
from roofcast.models.serving.deployment import Deployment
from roofcast.models.serving.engines import load_engine
from roofcast.models.serving.resolve import resolve


def time_s(op, gpu):
    calibration, device, engine = load_calibration(), load_device(gpu), load_engine()
    factors = (
        constants.engine_overheads(calibration, engine, device),
        constants.device_factors(calibration, device),
    )
    return resource_s(EnginePricer(device, calibration, engine).one(op), *factors).sum(axis=-1)


@pytest.mark.parametrize("gpu", catalogue())
def test_a_gemm_never_beats_the_datasheet_nor_shrinks_with_more_rows(gpu):
    device, rows = load_device(gpu), np.arange(1.0, 3000, 7)
    op = Gemm("", "fp16", rows, 4096, 14336)
    times_s = time_s(op, gpu)
    assert (times_s >= 2 * rows * 4096 * 14336 / (device.fp16_tflops * 1e12) - 1e-15).all()
    assert (times_s >= 2 * 4096 * 14336 / (device.bandwidth_gb_s * 1e9)).all()
    assert (np.diff(times_s) > 0).all()


def test_one_tile_past_a_full_wave_costs_far_more_than_its_share():
    full, over = (
        time_s(Gemm("", "bf16", 132 * 128 + extra, 8192, 256), "h100") for extra in (0, 1)
    )
    assert over / full > 1.05


def test_a_large_all_reduce_reaches_the_published_bus_bandwidth():
    # stas00/ml-engineering measured 235 GB/s on A100, and aiconfigurator 469 GB/s on H100.
    for gpu, gb_s in (("a100", 235), ("h100", 469)):
        pricer = EnginePricer(load_device(gpu), load_calibration(), load_engine())
        kernel_s = by_kind(pricer.one(Collective("", "all_reduce", 2**33, 8))).sum()
        bus_bytes_per_s = 2 * 7 / 8 * 2**33 / kernel_s
        assert bus_bytes_per_s == pytest.approx(gb_s * 1e9, rel=0.15)


@pytest.mark.parametrize(
    ("model", "tp", "engine"),
    [
        ("llama-3.1-70b", 4, "vllm"),
        ("gpt-oss-20b", 1, "vllm"),
        ("deepseek-v2-lite", 2, "sglang"),
        ("gemma-3-12b", 1, "transformers"),
    ],
)
def test_the_step_tables_agree_with_pricing_each_operator(model, tp, engine):
    point = {"gpu": "h100", "tp": tp, "engine": engine, "input_tokens": 3000, "output_tokens": 200}
    direct = roofcast.estimate(model, **point)
    simulated = roofcast.simulate(model, requests=1, **point)
    assert simulated.ttft_ms["mean"] == pytest.approx(direct.ttft_ms, rel=0.02)
    assert simulated.tpot_ms["mean"] == pytest.approx(direct.tpot_ms, rel=0.02)
    assert simulated.power_w == pytest.approx(direct.power_w, rel=0.02)
    decode_ms = sum(op.time_ms for op in direct.operators if op.phase == "decode")
    assert decode_ms == pytest.approx(direct.tpot_ms)


def test_decode_is_bound_by_memory_and_a_long_prefill_by_compute():
    decode, prefill = (
        roofcast.estimate("llama-3.1-8b", gpu="h100", input_tokens=i, output_tokens=o)
        for i, o in ((16, 1000), (8000, 1))
    )
    assert (decode.bound_by, prefill.bound_by) == ("memory", "compute")
    assert 100 < decode.power_w < prefill.power_w <= 700


def test_an_unmeasured_version_borrows_from_its_own_generation():
    calibration = load_calibration()
    borrowed = [
        constants.overheads_version(calibration, load_engine("vllm", v))
        for v in ("0.7.2", "0.8.0", "0.10.2", "unknown")
    ]
    assert borrowed == ["V0", "V1", "0.10.2", "V1"]


def test_intervals_widen_as_the_basis_weakens(write):
    own = write(
        "new.toml",
        "sms = 132\nmemory_mib = 81559\nbandwidth_gb_s = 3350\nfp16_tflops = 989\ntdp_w = 700",
    )
    sure = [
        roofcast.estimate("qwen3-32b", gpu=gpu, input_tokens=100, output_tokens=100).certainty
        for gpu in ("h100", "h800", own)
    ]
    assert [s.basis for s in sure] == ["measured", "transferred", "datasheet"]
    # An estimate takes the widest interval that applies, which may be a new model's for both.
    measured, transferred, datasheet = (s.step_time_interval[1] for s in sure)
    assert measured <= transferred < datasheet


def test_a_kernel_that_ignores_grouping_reads_the_cache_for_each_query_head():
    def attention_ms(model, version):
        point = {"gpu": "a100", "batch": 16, "input_tokens": 2000, "output_tokens": 2}
        answer = roofcast.estimate(model, engine_version=version, **point)
        return next(
            o.time_ms for o in answer.operators if (o.phase, o.name) == ("decode", "attention")
        )

    # Both have 32 layers of 32 query heads; Llama 3 has 8 KV heads.
    assert attention_ms("llama-3.1-8b", "0.3.0") == pytest.approx(
        attention_ms("llama-2-7b", "0.3.0")
    )
    assert attention_ms("llama-3.1-8b", "0.7.0") < 0.4 * attention_ms("llama-2-7b", "0.7.0")


def test_an_unmeasured_port_lies_between_cuda_and_the_vendors_others():
    calibration = replace(load_calibration(), ports={"sglang current on AMD": {"compute": 4.0}})

    def ratio(engine):
        amd, cuda = (
            constants.engine_overheads(calibration, load_engine(engine), load_device(gpu))
            for gpu in ("mi300x", "h100")
        )
        return amd.compute / cuda.compute

    assert (ratio("sglang"), ratio("vllm")) == pytest.approx((4, 2))


@pytest.mark.parametrize("gpu", ["h100", "a10g", "rtx-4080"])
@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_no_fitted_factor_takes_a_steps_gemm_past_the_datasheet(gpu, engine):
    answer = roofcast.estimate(
        "llama-3.2-3b", gpu=gpu, engine=engine, input_tokens=8192, output_tokens=1
    )
    down_ms = next(
        o.time_ms for o in answer.operators if (o.phase, o.name) == ("prefill", "mlp_down")
    )
    assert 28 * 2 * 8192 * 8192 * 3072 / down_ms / 1e9 <= load_device(gpu).fp16_tflops * (1 + 1e-9)


def test_an_engine_with_no_pool_holds_what_memory_says_fits():
    question = {"model": "llama-3.1-8b", "gpu": "rtx-4090", "engine": "transformers"}
    longest = roofcast.memory(**question, context=2048).max_context
    run = roofcast.simulate(**question, input_tokens=longest - 9, output_tokens=9, requests=1)
    assert run.completed == 1 and longest > 10_000


def test_geforce_reaches_more_of_its_halved_peak_than_the_same_die_of_its_full_one():
    def share_of_peak(gpu):
        job = {"gpu": gpu, "gpus": 1, "seq_len": 2048, "global_batch": 1, "recompute": "none"}
        products_s = roofcast.train("llama-3.2-1b", **job).options[0].time_s["products"]
        return 6 * 1.235e9 * 2048 / products_s / (load_device(gpu).fp16_tflops * 1e12)

    assert 1.2 * share_of_peak("l40s") < share_of_peak("rtx-4090") <= 1


def test_an_engine_that_expands_its_weights_gains_nothing_from_fp4_units():
    op, device = Gemm("", "mxfp4", 8192.0, 8192, 8192), load_device("rtx-5090")
    expanded_s, native_s = (
        by_kind(EnginePricer(device, load_calibration(), engine).one(op)).sum()
        for engine in (load_engine("llama.cpp", "b2824"), load_engine("vllm"))
    )
    assert native_s < 2 * 8192**3 / (device.fp16_tflops * 1e12) < expanded_s


def config_of(model, **options):
    return resolve(load_model(model), build(Deployment, {"gpu": "h100", **options}))


@pytest.mark.parametrize(
    "options",
    [
        {"model": "gpt-oss-20b", "tp": 4, "ep": 4, "attention_dp": 4, "engine": "sglang"},
        {"model": "llama-3.1-8b", "draft_tokens": 2, "acceptance": 0.7, "nano_batches": 3},
        {"model": "llama-3.1-8b", "engine": "llama.cpp"},
    ],
)
def test_a_lookup_gives_one_time_what_numpy_gives_all(options):
    costs = StepCosts(config_of(**options, max_batched_tokens=700), load_calibration())
    for name, filled in costs.lookups._asdict().items():
        if name.endswith("_ps") and np.ndim(filled) and name != "cross_dp_ps":
            lookups = getattr(costs, f"_{name}")
            pairs = zip(lookups, filled, strict=True) if filled.ndim == 2 else [(lookups, filled)]
            for lookup, times_ps in pairs:
                counts = range(min(len(times_ps), 1000))
                assert [lookup[count] for count in counts] == times_ps[counts].tolist(), name


def test_tables_that_share_prices_on_threads_are_those_of_a_pricer_of_their_own(monkeypatch):
    layouts = [
        {"tp": 8, "ep": ep, "attention_dp": ranks, "pp": pp, "engine": engine, **more}
        for engine in ("vllm", "sglang")
        for ep, ranks, pp in ((1, 1, 1), (8, 1, 2), (8, 8, 1))
        for more in ({}, {"gpu": "a100"}, {"power_limit_w": 400}, {"attention": "eager"})
    ]
    configs = [config_of("gpt-oss-120b", **layout) for layout in layouts]
    calibration = load_calibration()

    def parts(config):
        own = tables.StepTables(config, calibration)
        return np.array([own.by_tokens, own.by_all_tokens, *own.decode.slopes, own.prefill.base])

    monkeypatch.setattr(tables, "_KEPT_OPERATORS", 30)
    with ThreadPoolExecutor(4) as threads:
        shared = list(threads.map(parts, configs))
    for config, found in zip(configs, shared, strict=True):
        alone = EnginePricer(config.device, calibration, config.engine, config.throttle)
        monkeypatch.setattr(tables, "_shared_pricer", lambda *_, pricer=alone: pricer)
        assert np.array_equal(found, parts(config))
