import itertools

import pytest

import roofcast

PREFILL = {"gpu": "h100", "input_tokens": 8000, "output_tokens": 1}
DECODE = {"gpu": "h100", "input_tokens": 16, "output_tokens": 500}


def estimate(point, **settings):
    return roofcast.estimate("llama-3.1-8b", **point, **settings)


@pytest.mark.parametrize("point", [PREFILL, DECODE])
def test_a_lower_cap_is_never_exceeded_and_never_faster(point):
    caps_w = (700, 550, 400, 300, 200)
    answers = [estimate(point, power_limit_w=cap_w) for cap_w in caps_w]
    for cap_w, answer in zip(caps_w, answers, strict=True):
        assert answer.power_w <= answer.intervals["power_w"][1] <= cap_w + 1e-9
    rates = [answer.output_tokens_per_s for answer in answers]
    assert all(a >= b for a, b in itertools.pairwise(rates)) and rates[-1] < 0.85 * rates[0]
    assert rates[0] == estimate(point).output_tokens_per_s


@pytest.mark.parametrize("setting", [{"power_limit_w": "350W"}, {"clock_mhz": "1.2GHz"}])
def test_throttling_slows_prefill_more_than_decode_and_saves_energy(setting):
    free, held = ([estimate(p, **s) for p in (PREFILL, DECODE)] for s in ({}, setting))
    assert held[0].ttft_ms / free[0].ttft_ms > held[1].tpot_ms / free[1].tpot_ms > 1
    assert held[1].energy_j_per_output_token < free[1].energy_j_per_output_token
    assert bool(held[0].certainty.unchecked) == ("clock_mhz" in setting)


@pytest.mark.parametrize(
    ("gpu", "model", "rated_w", "shares"),
    [
        ("h100-sxm", "qwen3-8b", 700, {555: 0.91, 415: 0.78, 270: 0.47, 200: 0.30}),
        ("h100-pcie", "qwen3-14b", 350, {285: 0.80, 200: 0.52}),
    ],
)
def test_a_prompt_slows_under_a_cap_as_in_a_published_sweep(gpu, model, rated_w, shares):
    """The shares of the uncapped speed are from Nick Crews's tokens-per-watt."""
    point = {"gpu": gpu, "input_tokens": 4096, "output_tokens": 1}
    free_ms = roofcast.estimate(model, **point, power_limit_w=rated_w).ttft_ms
    for cap_w, share in shares.items():
        held_ms = roofcast.estimate(model, **point, power_limit_w=cap_w).ttft_ms
        assert free_ms / held_ms == pytest.approx(share, rel=0.12)


@pytest.mark.parametrize(
    ("gpu", "model", "weight_dtype", "top_w", "drawn_w", "shares"),
    [
        ("rtx-3090", "qwen3.6-35b-a3b", "q4_k_m", 390, 386, {290: 0.96, 250: 0.92, 190: 0.67}),
        ("rtx-3090", "qwen3.6-27b", "q3_k_l", 390, 389, {330: 0.95, 290: 0.89}),
        ("rtx-4090", "qwen3.6-27b", "q3_k_l", 450, 393, {300: 0.97, 260: 0.93, 230: 0.80}),
    ],
)
def test_llama_cpp_decodes_under_a_cap_as_in_a_published_sweep(
    gpu, model, weight_dtype, top_w, drawn_w, shares
):
    """The watts at the highest limit, and the shares of its speed, are from club-3090."""
    point = DECODE | {"gpu": gpu, "engine": "llama.cpp", "weight_dtype": weight_dtype}
    free = roofcast.estimate(model, **point, power_limit_w=top_w)
    assert free.power_w == pytest.approx(drawn_w, rel=0.1)
    for cap_w, share in shares.items():
        held = roofcast.estimate(model, **point, power_limit_w=cap_w)
        assert free.tpot_ms / held.tpot_ms == pytest.approx(share, rel=0.1)


def test_a_card_with_fewer_watts_for_each_sm_draws_more_of_its_rating():
    """In tokens-per-watt, one stream drew 274 of a PCIe card's 350 W, and 433 of a module's 700."""
    card, module = (
        roofcast.estimate(model, **DECODE | {"gpu": gpu}).power_w
        for gpu, model in (("h100-pcie", "qwen3-14b"), ("h100-sxm", "qwen3-8b"))
    )
    assert card / module == pytest.approx(274 / 433, rel=0.06)


def test_a_raised_limit_is_used_and_buys_less_speed_than_its_watts():
    rated, raised = (estimate(PREFILL, power_limit_w=cap_w) for cap_w in (700, 770))
    assert 1 < rated.ttft_ms / raised.ttft_ms < raised.power_w / rated.power_w


@pytest.mark.parametrize("setting", [{"power_limit_w": 350}, {"clock_mhz": 1000}])
def test_the_simulator_and_the_operators_agree_when_throttled(setting):
    point = {"gpu": "h100", "input_tokens": 3000, "output_tokens": 100} | setting
    direct = estimate(point)
    simulated = roofcast.simulate("llama-3.1-8b", requests=1, **point)
    assert simulated.ttft_ms["mean"] == pytest.approx(direct.ttft_ms, rel=0.02)
    assert simulated.tpot_ms["mean"] == pytest.approx(direct.tpot_ms, rel=0.02)
    assert simulated.power_w == pytest.approx(direct.power_w, rel=0.02)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"power_limit_w": 5600}, "--power-limit-w 5600 .* from 175 to 1400"),
        ({"power_limit_w": 0}, "--power-limit-w 0 "),
        ({"clock_mhz": "fast"}, "--clock-mhz 'fast' is not understood"),
    ],
)
def test_an_impossible_setting_is_refused(setting, message):
    with pytest.raises(roofcast.InputError, match=message):
        estimate(DECODE, **setting)


def test_predicted_intervals_keep_within_the_cap_and_the_datasheet(write):
    header = "model,gpu,load,concurrency,input_tokens,output_tokens,power_limit_w\n"
    rows = "llama-3.1-8b,h100,static,1,16,200,300\nllama-3.1-8b,h100,concurrency,128,1024,512,"
    capped, loop = roofcast.predict("serving", write("cases.csv", header + rows))
    assert capped["power_w_high"] == 300
    assert capped["tpot_ms_low"] >= 15e9 / 3350e9 * 1e3  # the weights, less the token table
    assert loop["ttft_ms"] < loop["ttft_p99_ms"]
