from dataclasses import replace

import numpy as np
import pytest

import roofcast
from roofcast.fitting.rows.replay import Replay
from roofcast.fitting.rows.serving import read_case
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.records.calibration import load_calibration
from roofcast.models.records.measurements import read_cases

HEADER = "model,gpu,engine,load,concurrency,input_tokens,output_tokens"
RUN = "llama-3.1-8b,h100,vllm,static,1,100,201"
GGUF_RUN = "qwen2.5-7b,rtx-4090,llama.cpp,static,1,100,10,q8_0"


@pytest.fixture
def answers(write):
    def predict(columns, *rows):
        table = write("cases.csv", "\n".join([f"{HEADER},{columns}", *rows]))
        return roofcast.predict("serving", table)

    return predict


@pytest.fixture
def case(write):
    def read(**cells):
        cells = {"model": "llama-3.1-8b", "gpu": "h100", "engine_version": "0.19.0"} | cells
        text = f"{','.join(cells)}\n{','.join(map(str, cells.values()))}"
        return read_case(read_cases(write("case.csv", text), "serving")[0], load_model)

    return read


@pytest.mark.parametrize(
    ("cells", "hit_tokens"),
    [
        ({"input_tokens": 1000}, 992),  # vLLM reuses whole pages of 16 tokens
        ({"input_tokens": 1024}, 1008),  # and computes the last token, so its page too
        ({"input_tokens": 1024, "engine": "sglang"}, 1023),  # whose pages are single tokens
        ({"input_tokens": 1000, "shared_prefix_tokens": 16}, 992),
        ({"input_tokens": 1000, "prefix_caching": 0}, 0),
    ],
)
def test_a_repeated_prompt_computes_only_its_last_page(case, cells, hit_tokens):
    run = case(concurrency=2, requests=8, output_tokens=4, repeated_prompt_share=0.5, **cells)
    cached = Replay(run, load_calibration()).run.metrics.cached_tokens.tolist()
    assert cached == [hit_tokens] * 4 + [cells.get("shared_prefix_tokens", 0)] * 4


def test_several_replicas_spread_the_hits_over_the_prompts_that_were_sent_before(case):
    lengths = {"input_tokens": 100, "output_tokens": 4, "repeated_prompt_share": 0.125}
    repeats = case(concurrency=4, requests=80, replicas=4, **lengths).workload.traits.repeats
    assert repeats.reshape(4, 20).sum(axis=1).tolist() == [5, 5, 0, 0]


def test_sharegpt_has_the_stated_means_within_the_limits_of_the_sampler(case):
    lengths = {"input_tokens": 217.393, "output_tokens": 201.4, "dataset": "sharegpt"}
    workload = case(load="offline", requests=1000, **lengths).workload
    for tokens, total in ((workload.input_tokens, 217_393), (workload.output_tokens, 201_400)):
        assert tokens.sum() == total
        assert 4 <= tokens.min() < 10 and 900 < tokens.max() <= 1024
        assert np.median(tokens) < 0.7 * tokens.mean()


def test_a_queue_that_is_full_at_the_start_meets_a_server(case):
    lengths = {"gpu": "a100-sxm-80gb", "requests": 8, "input_tokens": 100, "output_tokens": 4}
    budgets = [case(load=load, **lengths).config.limits[1] for load in ("offline", "static")]
    assert budgets == [2048, 8192]  # of `vllm serve`, and of vLLM's class `LLM`


@pytest.mark.parametrize(
    "unequal", [{"output_tokens": 200.5}, {"draft_tokens": 3, "acceptance": 0.7}]
)
def test_clients_whose_answers_take_unequal_steps_stop_moving_in_waves(case, unequal):
    loop = {"concurrency": 16, "requests": 160, "input_tokens": 400, "output_tokens": 200}
    run = Replay(case(**loop | unequal), load_calibration()).run
    first_wave_s, last_waves_s = run.ttft_s[:16].mean(), run.ttft_s[80:].mean()
    assert last_waves_s < 0.5 * first_wave_s


def test_a_pipeline_gains_nothing_where_one_batch_crosses_its_stages_in_turn(case):
    prompts = {"load": "offline", "requests": 32, "input_tokens": 8192, "output_tokens": 1}

    def speed_up(version):
        cases = [case(pp=pp, engine_version=version, **prompts) for pp in (1, 2)]
        one, two = (Replay(each, load_calibration()).figures()["throughput"] for each in cases)
        return two / one

    assert speed_up("0.19.0") == pytest.approx(1, abs=0.1)
    assert speed_up("0.36.0") == pytest.approx(2, abs=0.2)


@pytest.mark.parametrize(
    ("cells", "size_gib"),
    [({}, 11.27), ({"weights_file_gib": 12}, 12)],  # the first is what llama-bench prints
)
def test_llama_cpp_holds_eight_bit_matrices_beside_mxfp4_experts(case, cells, size_gib):
    run = {"model": "gpt-oss-20b", "engine": "llama.cpp", "output_tokens": 8, "load": "static"}
    config = case(**run, **cells, gpu="m2-ultra").config  # whose memory holds the whole file
    assert config.weights_bytes / 2**30 == pytest.approx(size_gib, rel=0.005)


def test_no_prefill_counts_in_the_tpot_of_a_batch_that_reads_its_prompts_first(case):
    batch = {"engine": "llama.cpp", "load": "static", "concurrency": 8, "input_tokens": 4096}
    short, long = (
        Replay(case(**batch, output_tokens=tokens), load_calibration()).figures()
        for tokens in (9, 65)
    )
    assert short["tpot"] == pytest.approx((long["e2e"] - short["e2e"]) / (65 - 9), rel=0.02)


def test_an_acceptance_length_gives_the_chance_whose_series_sums_to_it(answers):
    columns = "draft_tokens,acceptance,acceptance_length,speculation_method,draft_model"
    by_chance, by_length = answers(columns, f"{RUN},2,0.5,,,", f"{RUN},2,,1.75,eagle,some/head")
    assert by_length["tpot_ms"] == pytest.approx(by_chance["tpot_ms"], rel=1e-4)


@pytest.mark.parametrize(
    ("columns", "row", "cause"),
    [
        ("repeated_prompt_share", f"{RUN},50", "Give a share from 0 to 1"),
        ("speculation_method,draft_tokens", f"{RUN},medusa,3", "'medusa' is not modelled"),
        ("acceptance_length,draft_tokens", f"{RUN},4.5,3", "more than a step can give"),
        ("acceptance_length", f"{RUN},1", "does nothing without --draft-tokens"),
        ("weight_dtype,backend", f"{GGUF_RUN},metal", "does not run on rtx-4090"),
        ("weight_dtype,weights_file_gib", f"{GGUF_RUN},6.5", "mix of types is not modelled"),
    ],
)
def test_a_column_whose_effect_is_not_modelled_refuses_its_row(answers, columns, row, cause):
    (answer,) = answers(columns, row)
    assert cause in answer["error"]
    assert answer["tpot_ms"] is None


def test_the_same_columns_pass_where_they_have_no_effect(answers):
    columns = "weight_dtype,backend,weights_file_gib,repeated_prompt_share,prefix_caching"
    # llama.cpp reports 7.54 GiB for this model in Q8_0.
    plain, *others = answers(
        columns, f"{GGUF_RUN},,,,", f"{GGUF_RUN},CUDA,7.54,0,", f"{GGUF_RUN},,,1,0"
    )
    assert [each["tpot_ms"] for each in others] == pytest.approx([plain["tpot_ms"]] * 2, rel=1e-3)


def test_refit_fits_the_field_table_and_names_the_rows_that_it_refuses(write, tmp_path):
    lines = [f"{HEADER},repeated_prompt_share,measured_tpot_ms", f"{RUN},0,12"]
    table = write("measured/field.csv", "\n".join(lines))
    roofcast.refit(table.parent, out=tmp_path / "a.json")
    assert load_calibration(tmp_path / "a.json").overheads["vllm"]

    table.write_text("\n".join([*lines, f"{RUN},2,3", f"{RUN.replace('h100', 'h1000')},0,3"]))
    done = roofcast.refit(table.parent, out=tmp_path / "b.json")
    assert done.rows["field"] == 3
    assert "line 3: repeated_prompt_share" in done.skipped[0] and "h1000" in done.skipped[1]
    assert (tmp_path / "a.json").read_text() == (tmp_path / "b.json").read_text()


def test_equal_answers_stay_in_waves_whether_or_not_the_row_counts_its_requests(write):
    header = "model,gpu,engine,load,concurrency,requests,input_tokens,output_tokens"
    rows = [f"qwen3-8b,h100,sglang,concurrency,16,{count},4000,64" for count in (160, "")]
    counted, uncounted = roofcast.predict("serving", write("a.csv", "\n".join([header, *rows])))
    assert uncounted["ttft_ms"] == counted["ttft_ms"]


def test_a_burst_waits_in_the_api_server(write):
    """Each of 50 requests waits for those before it, which are 24.5 on average."""
    trace = write("burst.csv", "arrived_at,input_tokens,output_tokens\n" + "0,10,2\n" * 50)
    shipped = load_calibration()

    def ttft_ms(burst_s):
        overheads = shipped.overheads["vllm"]["V1"] | {"burst_s": burst_s}
        path = trace.with_name("calibration.json")
        replace(shipped, corrections={}, overheads={"vllm": {"V1": overheads}}).save(path)
        run = roofcast.simulate("qwen3-8b", gpu="h100", trace=trace, calibration=path)
        return run.ttft_ms["mean"]

    assert ttft_ms(0.003) - ttft_ms(0.001) == pytest.approx(2 * 49 / 2, rel=1e-3)
