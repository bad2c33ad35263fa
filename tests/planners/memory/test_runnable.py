"""`models --gpu`, against what `memory` and `estimate` say of the same deployments."""

from functools import cache

import pytest

import roofcast
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.hardware.devices import load_device
from roofcast.models.records.calibration import load_calibration
from roofcast.planners.memory.runnable import runs_on


@cache
def listed(gpu, gpus=1):
    return {entry["name"]: entry for entry in roofcast.list_models(gpu=gpu, gpus=gpus)}


@pytest.mark.parametrize(("gpu", "gpus"), [("rtx-4090", 1), ("l40s", 2), ("m4-max", 1)])
def test_each_run_fits_and_a_longer_context_does_not(gpu, gpus):
    entries = list(listed(gpu, gpus).values())
    runs = [
        (each, each["offloaded"] or each) for each in entries if each["fits"] or each["offloaded"]
    ]
    assert 10 < len(runs) < len(entries)
    for entry, run in runs[::7]:
        answer = roofcast.memory(entry["name"], gpu=gpu, **run["options"])
        assert answer.verdict == "fits", entry["name"]
        if run["context"] < roofcast.memory(entry["name"]).context:
            longer = run["options"] | {"context": run["context"] + 1024}
            assert roofcast.memory(entry["name"], gpu=gpu, **longer).verdict != "fits"


def test_a_card_of_24_gb_runs_what_people_run_on_it():
    card = listed("rtx-4090")
    assert card["llama-3.1-8b"]["weight_dtype"] == "bf16"
    assert card["qwen3-32b"]["weight_dtype"] == "q4_k_m"
    assert card["gpt-oss-20b"]["weight_dtype"] == "mxfp4"
    assert not card["llama-3.1-70b"]["fits"] and not card["gpt-oss-120b"]["fits"]
    assert 20 <= card["gpt-oss-120b"]["offloaded"]["options"]["n_cpu_moe"] <= 27
    # No token is quicker than reading the weights at the card's 1,008 GB/s.
    entry = card["qwen3-32b"]
    assert 0.6 < entry["tokens_per_s"] * entry["weights_bytes"] / 1008e9 < 1


def test_a_server_runs_vllm_and_unified_memory_offloads_nothing():
    assert {entry["engine"] for entry in listed("l40s", 2).values()} == {"vllm"}
    assert listed("l40s", 2)["llama-3.1-70b"]["weight_dtype"] == "fp8"
    assert not any(entry["offloaded"] for entry in listed("m4-max").values())


def test_an_encoder_leaves_gpus_idle_rather_than_run_in_a_pipeline():
    [run] = runs_on([load_model("bert-base")], load_device("h100"), 8, None, load_calibration())
    assert run["fits"] and (run["options"]["tp"], run["options"]["pp"]) == (
        4,
        1,
    )  # It has 12 heads.


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--gpus", "2"], "Add --gpu"),
        (["--gpu", "h100", "--engine", "flexgen"], "Name one"),
        (["--gpu", "h100", "--gpus", "0"], "--gpus"),
    ],
)
def test_a_mistake_is_named(run, words, message):
    answer = run("models", *words)
    assert answer.status == 2 and message in answer.err


def test_two_machines_need_an_engine_that_joins_them():
    assert listed("gb10", 2)["llama-3.1-70b"]["fits"]
