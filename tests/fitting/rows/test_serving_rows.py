import pytest

import roofcast

HEADER = "model,gpu,engine,load,concurrency,input_tokens,output_tokens"
RUN = "llama-3.1-8b,h100,vllm,static,1,100,201"
GGUF_RUN = "qwen2.5-7b,rtx-4090,llama.cpp,static,1,100,10,q8_0"


@pytest.fixture
def answers(write):
    def predict(columns, *rows):
        table = write("cases.csv", "\n".join([f"{HEADER},{columns}", *rows]))
        return roofcast.predict("serving", table)

    return predict


def test_an_acceptance_length_gives_the_chance_whose_series_sums_to_it(answers):
    columns = "draft_tokens,acceptance,acceptance_length,speculation_method,draft_model"
    by_chance, by_length = answers(columns, f"{RUN},2,0.5,,,", f"{RUN},2,,1.75,eagle3,some/head")
    assert by_length["tpot_ms"] == pytest.approx(by_chance["tpot_ms"], rel=1e-4)


@pytest.mark.parametrize(
    ("columns", "row", "cause"),
    [
        ("repeated_prompt_share", f"{RUN},0.5", "cached before the run are not modelled"),
        ("speculation_method,draft_tokens", f"{RUN},medusa,3", "'medusa' is not modelled"),
        ("acceptance_length,draft_tokens", f"{RUN},4.5,3", "from 1 to draft_tokens + 1"),
        ("acceptance_length", f"{RUN},1", "from 1 to draft_tokens + 1"),
        ("weight_dtype,backend", f"{GGUF_RUN},vulkan", "'vulkan' is not modelled"),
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
    assert plain["tpot_ms"] and [each["tpot_ms"] for each in others] == [plain["tpot_ms"]] * 2


def test_refit_fits_the_field_table_and_names_the_rows_that_it_refuses(write, tmp_path):
    lines = [f"{HEADER},repeated_prompt_share,measured_tpot_ms", f"{RUN},0,12"]
    table = write("measured/field.csv", "\n".join(lines))
    roofcast.refit(table.parent, out=tmp_path / "a.json")
    (answer,) = roofcast.predict("serving", table, calibration=tmp_path / "a.json")
    assert answer["tpot_ms"] == pytest.approx(12, rel=0.1)  # unfitted, it is about half that

    table.write_text("\n".join([*lines, f"{RUN},1,3", f"{RUN.replace('h100', 'h1000')},0,3"]))
    done = roofcast.refit(table.parent, out=tmp_path / "b.json")
    assert done.rows["field"] == 3
    assert "line 3: repeated_prompt_share" in done.skipped[0] and "h1000" in done.skipped[1]
    assert (tmp_path / "a.json").read_text() == (tmp_path / "b.json").read_text()
