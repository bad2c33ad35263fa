"""Options by their flat names: in nested descriptions, in files and in a table's columns."""

import pytest

from roofcast import InputError
from roofcast.models.base.settings import build, declared_options, with_options
from roofcast.models.records.measurements import read_cases
from roofcast.models.scenarios.fleet_options import FLEET_OPTIONS
from roofcast.models.scenarios.options import ALL_OPTIONS, read_columns
from roofcast.models.scenarios.serving import SERVING_OPTIONS, read_scenario, scenario_from_options
from roofcast.models.scenarios.training import TRAINING_OPTIONS
from roofcast.models.serving.deployment import Deployment


def test_a_flat_name_reaches_an_option_at_any_depth():
    changes = {"tp": 2, "prefill_replicas": 3, "kv_offload_gib": 8}
    deployment = with_options(Deployment(), **changes)
    assert deployment.mechanisms.phases.prefill_replicas == 3
    assert deployment == build(Deployment, changes)
    assert deployment.given() == changes
    assert deployment.option_values().keys() == declared_options(Deployment).keys()
    with pytest.raises(InputError, match="--prefill-replicas -1 is out of range"):
        with_options(deployment, prefill_replicas=-1)
    with pytest.raises(TypeError, match="replicsa"):
        with_options(deployment, replicsa=2)


def test_a_name_that_commands_share_is_parsed_alike():
    """A fleet has a parser of its own, and shares only the options of serving."""
    pairs = [(TRAINING_OPTIONS, ALL_OPTIONS), (FLEET_OPTIONS, SERVING_OPTIONS)]
    for own, shared in pairs:
        assert [key for key in own if own[key].parse is not shared.get(key, own[key]).parse] == []


def test_a_scenario_round_trips_through_its_file(write):
    options = {"model": "qwen3-8b", "gpu": "h100", "workload": "chat", "rate": "600/min"}
    options |= {"ttft": "1.5s", "turns": 3, "context": "8k", "tiers": {"nvme": {"link_gb_s": 14}}}
    scenario = scenario_from_options(options)
    assert (scenario.traffic.rate, scenario.deployment.context) == (10, 8192)
    assert read_scenario(write("saved.toml", scenario.to_toml({})), {}) == scenario


def test_a_rows_columns_are_read_as_their_declarations_say(write):
    header = "model;gpu;tp;max_batched_tokens;memory_fraction;cuda_graphs;kv_dtype;draft_tokens;pp"
    table = write("runs.csv", f"{header}\nqwen3-8b;h100;2;8.192;0,85;0;FP8;3;\n")
    assert read_columns(read_cases(table, "serving")[0], Deployment, skip=["tp"]) == {
        "gpu": "h100",
        "max_batched_tokens": 8192,
        "memory_fraction": 0.85,
        "cuda_graphs": False,
        "kv_dtype": "fp8",
        "draft_tokens": 3,
    }
