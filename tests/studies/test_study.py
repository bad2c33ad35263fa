import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

import roofcast
from roofcast.models.base.formula import Formula
from roofcast.models.records.results import Record
from roofcast.models.scenarios.study import Claim, Experiment, Study
from roofcast.planners.analysis.experiments import Prediction
from roofcast.planners.analysis.studies import judge_study

MINE = """
model = "llama-3.1-8b"
gpu = "h100"
input_tokens = 4000
output_tokens = 50
concurrency = 16
requests = 64
kv_dtype = "fp8"

[study]
name = "Mine"
idea = "A narrower cache."
level = "bounded"
command = "simulate"
metric = "speed-up"
figure = "baseline.tpot_ms.mean / tpot_ms.mean"
setups = [{}, {input_tokens = 8000, baseline = {max_num_seqs = 8}}]
baseline = {without = ["kv_dtype"]}
claim = {text = "It is faster.", source = "me", value = 1.25, above = 1}
"""


def test_a_study_is_the_two_runs_that_it_describes_whatever_it_claims(write):
    shared = {"model": "llama-3.1-8b", "gpu": "h100", "output_tokens": 50, "concurrency": 16}
    narrow, wide = (
        roofcast.simulate(**shared, requests=64, input_tokens=8000, **own).tpot_ms["mean"]
        for own in ({"kv_dtype": "fp8"}, {"max_num_seqs": 8})
    )
    for text in (MINE, MINE.replace("1.25", "40")):
        (found,) = roofcast.study(write("mine.toml", text))
        assert found.setups[1].predicted == wide / narrow and found.holds is None
    assert {"claim", "value", "published"}.isdisjoint(
        f.name for f in dataclasses.fields(Experiment)
    )


def test_an_export_repeats_the_moved_study_and_is_a_scenario(write, tmp_path, run):
    mine, exported = write("mine.toml", MINE), tmp_path / "exported.toml"
    (moved,) = run("study --json --model qwen3-8b --gpu l40s", mine).json
    assert run("study --model qwen3-8b --gpu l40s", mine, "--export", exported).status == 0
    again = run("study --json", exported).json[0]["setups"]
    assert [each["figures"] for each in again] == [each["figures"] for each in moved["setups"]]
    assert "may hold your edits" in run("study", mine, "--export", exported).err
    assert moved["predicted"] != roofcast.study(mine)[0].predicted
    simulated = run("simulate --json", exported).json
    assert simulated["tpot_ms"]["mean"] == moved["setups"][0]["figures"]["tpot_ms.mean"]


def test_only_the_published_setup_is_judged():
    own, moved = roofcast.study("headinfer"), roofcast.study("HeadInfer", model="qwen3-32b")
    assert (own[0].holds, moved[0].holds) == (True, None) and "not judged" in str(moved)
    assert list(own.to_frame().predicted) == [own[0].predicted] and "<table>" in own._repr_html_()
    assert own.plot(ax=Figure().subplots()).patches[0].get_width() == own[0].predicted


def test_each_setups_published_figure_is_drawn_beside_it_alone():
    found = roofcast.study("h2o")[0]
    ax = found.plot(ax=Figure().subplots())
    dots = [(x, round(y)) for x, y in ax.collections[0].get_offsets()]
    assert dots == list(zip(found.published_each, range(3), strict=True)) and not ax.lines


@pytest.mark.parametrize(
    ("level", "claim", "predicted", "holds"),
    [
        ("reproduced", {"value": 10}, [11.9], True),
        ("reproduced", {"value": 10}, [7.9], False),
        ("reproduced", {"value": [10, 20]}, [10, 25], False),
        ("bounded", {"value": 4, "above": 1}, [1.1, 3.1], True),
        ("bounded", {"value": 4, "above": 1}, [1.1, 2.9], False),
        ("bounded", {"value": 4, "above": 1}, [1.1, 3.4], False),
        ("bounded", {"value": 2, "above": 1}, [0.9, 2], False),
        ("bounded", {"value": 2, "above": 1}, [2.6, 3], False),
        ("bounded", {"value": 2, "high": 2.2, "above": 1}, [2.6, 3], True),
        ("bounded", {"below": 1}, [0.5, 0.9], True),
        ("bounded", {"below": 1}, [0.5, 1], False),
        ("limit", {"value": 10}, [8], None),
        ("cost", {}, [8], None),
    ],
)
def test_each_level_has_its_rule(level, claim, predicted, holds):
    experiment = Experiment("memory", "x", {}, setups=[{"n": n} for n in predicted])
    study = Study("a", "A", "", level, "", experiment, Claim("", "", **claim))
    setups = [Prediction({}, value, {}, None, None, [], []) for value in predicted]
    found = judge_study(study, setups, True, Record("", ""))
    assert found.holds is holds
    assert (found.share_of_limit, found.beats_limit) == (
        (1.25, True) if level == "limit" else (None, None)
    )


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("metric =", "metrik =", "nearest are metric"),
        ("kv_dtype = ", "kv_type = ", "nearest are kv_dtype"),
        ("above = 1", "abov = 1", "nearest are above"),
        (", value = 1.25, above = 1", "", "or a direction"),
        ("/ tpot_ms.mean", "/ tpot_ms.meen", "nearest are tpot_ms.mean"),
        ("/ tpot_ms.mean", "/ rejected", "divides by"),
        ("baseline.tpot_ms.mean", "__import__('os').getpid()", "not a formula"),
        ("baseline = {without", "switch = {changes = {}, moves = 'up'}\n#", "no [study.baseline]"),
        ('"simulate"', '"idea:os.path"', "is not known"),
        ('"simulate"', '"sweep"', "is not known"),
        ("[study]", "format = 2\n[study]", "Upgrade roofcast"),
        ("[study]", "services = 3\n[study]", "valid list"),
    ],
)
def test_a_faulty_file_is_named_with_the_fix(write, run, old, new, said):
    done = run("study", write("mine.toml", MINE.replace(old, new)))
    assert done.status == 2 and "mine.toml" in done.err and said in done.err


def test_a_study_cannot_write_files(write, run, tmp_path):
    text = f"save = {str(tmp_path / 'x.toml')!r}\n{MINE}".replace('kv_dtype = "fp8"', "")
    for command in ("plan", "simulate"):
        done = run("study", write("mine.toml", text.replace("simulate", command)))
        assert done.status == 2 and "'save' is not a known key" in done.err


def test_a_formula_is_plain_arithmetic():
    formula = Formula('100 * (1 - a.b / max(c["d-e"][0], 1)) + 2 * GiB / MiB')
    assert formula.names == ["a.b", "c.d-e.0"]
    assert formula.value({"a.b": 1, "c.d-e.0": 4}.get) == 75 + 2048


@given(st.lists(st.sampled_from([*"a0.,()[]+-*/' ", "1e999", "max", "log", "\0"]), max_size=12))
def test_any_formula_gives_a_number_or_a_message(words):
    try:
        assert abs(Formula("".join(words)).value(lambda _: 2.0)) < float("inf")
    except roofcast.InputError as error:
        assert "formula" in str(error) or "no value" in str(error)
