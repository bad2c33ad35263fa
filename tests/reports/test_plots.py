import json
import pickle

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import roofcast
from roofcast.planners.analysis.studies import Findings
from roofcast.reports.display import plots

LOAD = {"gpu": "h100", "workload": "chat", "rate": 5, "requests": 300, "ttft": "2s"}


def drawn(result, kind=None):
    given = Figure().subplots()
    assert result.plot(kind, given) is given
    given.figure.draw_without_rendering()
    return given


def widths(ax):
    return {
        t.get_text(): bar.get_width()
        for t, bar in zip(ax.get_yticklabels(), ax.patches, strict=True)
    }


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    figures = {"completed": 40, "total_input_tokens": 40_000, "total_output_tokens": 4000}
    (bench := folder / "bench.json").write_text(json.dumps(figures | {"mean_tpot_ms": 30}))
    return {
        "plan": roofcast.plan("llama-3.1-8b", tp=1, disaggregate=False, **LOAD),
        "simulate": roofcast.simulate("llama-3.1-8b", **LOAD),
        "estimate": roofcast.estimate("llama-3.1-8b", gpu="h100", input_tokens=9, output_tokens=9),
        "train": roofcast.train("example:train-pipeline"),
        "fleet": roofcast.fleet("example:fleet-capping", duration="2min"),
        "memory": roofcast.memory("llama-3.1-8b", gpu="l4", context=4096, batch=4),
        "traced": roofcast.memory(
            torch.nn.Linear(999, 999), torch.ones(8, 999), optimizer="adamw", gpu="l4"
        ),
        "compare": roofcast.compare("example:token-budget", bench),
        "sweep": roofcast.sweep("example:fleet-jobs", vary="gpus=1,2", store=folder, workers=1),
    }


def test_every_result_has_a_table_a_frame_and_plots_with_named_axes(results):
    for result in results.values():
        assert "<table>" in result._repr_html_() and len(result.to_frame()) and plots(result)
        for kind, *_ in plots(result)[:4]:
            ax = drawn(result, kind)
            assert ax.get_xlabel() and ax.has_data()


def test_results_can_be_kept_between_kernels(results):
    for name in ("train", "memory", "sweep"):
        assert str(pickle.loads(pickle.dumps(results[name]))) == str(results[name])


def test_printing_a_result_gives_the_commands_text(results, run):
    assert run("train example:train-pipeline").out == f"{results['train']}\n"


def test_frames_hold_the_results_figures(results):
    plan, memory = results["plan"], results["memory"]
    assert list(plan.to_frame()["ttft_ms.p99"]) == [o.ttft_ms["p99"] for o in plan.options]
    assert memory.to_frame().size_bytes.sum() == pytest.approx(memory.peak_bytes)
    assert list(results["fleet"].to_frame().name) == ["search", "batch"]


def test_plots_show_the_results_figures(results):
    run, memory, fleet = results["simulate"], results["memory"], results["fleet"]
    ttft, target, _ = drawn(run, "latency").lines
    assert np.interp(50, *ttft.get_data()[::-1]) == pytest.approx(run.ttft_ms["p50"], rel=0.02)
    assert target.get_xdata()[0] == 2000
    assert widths(drawn(memory))["total"] == pytest.approx(memory.peak_bytes / 2**30)
    power, nameplates, budget = drawn(fleet, "power").lines
    assert power.get_ydata().max() == pytest.approx(fleet.peak_power_w / 1e3)
    assert (nameplates.get_ydata()[0], budget.get_ydata()[0]) == (19.2, 16)


def test_a_pipelines_passes_follow_each_other_through_the_stages():
    plan = roofcast.train("example:train-gpipe", global_batch=8)
    best, ax = plan.options[0], drawn(plan, "pipeline")
    spans = [[path.get_extents().intervalx for path in own.get_paths()] for own in ax.collections]
    forward, backward = np.array(spans[::2]), np.array(spans[1::2])  # [stage, micro-batch, end]
    assert forward.shape[:2] == (best.pp, best.micro_batches[0])
    assert (forward[1:, :, 0] >= forward[:-1, :, 1]).all()
    assert (backward[:-1, :, 0] >= backward[1:, :, 1]).all()
    assert 0.7 * best.step_s < backward.max() < best.step_s  # the update follows


def test_names_are_no_formulas(write):
    text = roofcast.list_examples()
    text = next(each["scenario"] for each in text if each["name"] == "fleet-capping")
    run = roofcast.fleet(write("f.toml", text.replace('"batch"', r"'$\frac$'")), duration="1min")
    assert len(drawn(run, "traffic").get_legend().get_texts()) == 4


def test_an_unknown_plot_lists_the_known(results):
    with pytest.raises(roofcast.InputError, match="latency, time, load"):
        results["simulate"].plot("power")


def test_every_format_of_inspect_shows(shared):
    kinds = set()
    for path in sorted((shared / "formats").iterdir()):
        if path.name != "README.md":
            found = roofcast.inspect(path, gpu="a100")
            assert len(found.to_frame()) and "<table>" in found._repr_html_()
            kinds |= {kind for kind, *_ in plots(found) if drawn(found, kind).has_data()}
    of_replays = {"diagnosis", "steps", "timeline", "changes"}
    assert kinds == {"roofline", "predicted", "kernels", *of_replays}


def test_several_studies_share_a_table_and_a_plot():
    findings = Findings(roofcast.study(name)[0] for name in ("marlin", "galore"))
    assert {"marlin", "galore", "verdict"} <= set(str(findings).split())
    firsts = [line.get_ydata()[0] for line in drawn(findings).lines]
    assert firsts == pytest.approx(sorted(each.predicted / each.published for each in findings))
