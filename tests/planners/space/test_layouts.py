"""Which layouts a plan lists."""

import pytest

from roofcast import InputError
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.hardware.devices import load_device
from roofcast.planners.space.layouts import Degrees, LayoutRules


def layouts(model, gpu, gigabytes, most_gpus=1000, **named):
    rules = LayoutRules(load_model(model), load_device(gpu), Degrees(**named), gigabytes * 1e9)
    return set(map(str, rules.layouts(most_gpus)))


def test_a_small_dense_model_is_split_only_by_tensors_within_a_node():
    assert layouts("llama-3.1-8b", "h100", 17) == {"TP1", "TP2", "TP4", "TP8"}


def test_the_layouts_that_people_publish_for_deepseek_are_listed():
    on_h100 = {"TP16", "TP8 PP2", "DP16 EP16", "DP32 EP32", "TP8 DP2 EP16", "TP16 DCP16"}
    assert on_h100 <= layouts("deepseek-r1", "h100", 690)
    assert {"TP4", "TP8", "DP8 EP8", "DP64 EP64"} <= layouts("deepseek-r1", "gb200", 690)


def test_only_a_pipeline_crosses_nodes_that_lack_a_fast_network_and_only_to_fit():
    assert {"TP8 PP3", "TP8 PP4"} <= layouts("llama-3.1-405b", "l40s", 815)
    assert "TP16" not in layouts("llama-3.1-405b", "l40s", 815)
    assert "TP8 PP2" not in layouts("llama-3.1-70b", "l40s", 145)


def test_named_degrees_hold_even_where_they_are_unusual():
    assert layouts("llama-3.1-8b", "l40s", 17, tp=[16], pp=[3], dcp=[1]) == {"TP16 PP3"}
    assert layouts("deepseek-r1", "gb200", 690, attention_dp=[48], ep=[48]) == {"DP48 EP48"}
    assert layouts("deepseek-r1", "h200", 690, tp=[8], ep=[1], attention_dp=[1], pp=[1]) == {"TP8"}


def test_no_layout_exceeds_the_gpus():
    assert layouts("llama-3.1-70b", "h100", 145, most_gpus=3) == {"TP1", "TP2", "PP2"}


@pytest.mark.parametrize(
    ("model", "named", "cause"),
    [
        ("llama-3.1-8b", {"tp": [2, 3]}, "--tp 3 does not divide"),
        ("llama-3.1-8b", {"ep": [4]}, "has no experts"),
        ("llama-3.1-8b", {"attention_dp": [2]}, "has no experts"),
        ("llama-3.1-8b", {"pp": [64]}, "exceeds the 32 layers"),
        ("llama-3.1-8b", {"tp": [4], "dcp": [2]}, "--dcp 2"),
        ("deepseek-r1", {"tp": [8], "ep": [16]}, "Use --tp 16"),
        ("deepseek-r1", {"pp": [0]}, "--pp"),
    ],
)
def test_a_degree_that_cannot_split_the_model_is_refused(model, named, cause):
    with pytest.raises(InputError, match=cause):
        Degrees(**named).check(load_model(model))
