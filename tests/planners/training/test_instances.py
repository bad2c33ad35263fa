"""Training on a cloud's whole instances."""

import pytest

import roofcast
from roofcast.planners.training import remedies

JOB = {"seq_len": 1024, "global_batch": 16, "top": 1, "micro_batch": 1, "framework": "deepspeed"}


def test_a_job_pays_for_its_whole_instance_and_its_scenario_does_too(tmp_path):
    saved = tmp_path / "job.toml"
    plan = roofcast.train("llama-3.2-1b", gpu="h200", gpus=4, cloud="aws", save=saved, **JOB)
    best = plan.options[0]
    assert (best.instance, best.instances, best.usd_per_hour) == ("p5en.48xlarge", 1, 63.296)
    assert "4 are idle and paid for" in " ".join(str(plan).split())
    again = roofcast.train(saved).options[0]
    assert (again.instance, again.usd_per_hour, again.step_s) == (
        best.instance,
        63.296,
        best.step_s,
    )


def test_single_gpus_are_no_nvlink_node():
    def plan(**asked):
        return roofcast.train("llama-3.2-1b", gpu="h100", gpus=8, zero=3, **JOB, **asked)

    node, apart = plan(cloud="aws"), plan(cloud="runpod")
    assert node.options[0].instance == "p5.48xlarge"
    assert node.options[0].step_s == plan().options[0].step_s < apart.options[0].step_s / 3
    assert apart.options[0].instances == 8 and "--network-gb-s" in apart.warnings[-1]


def test_an_offloaded_optimizer_gets_the_cheapest_instance_that_holds_it():
    best = roofcast.train("llama-3.1-8b", gpu="l40s", gpus=1, cloud="aws", **JOB).options[0]
    assert 128 < best.host_bytes / 2**30 < 256 and best.instance == "g6e.8xlarge"
    with pytest.raises(roofcast.InputError, match="largest instance has 1,536"):
        roofcast.train("llama-3.1-8b", gpu="l40s", gpus=1, cloud="aws", host_memory="2TiB", **JOB)


def test_no_remedy_asks_for_more_memory_than_an_instance_has(monkeypatch):
    monkeypatch.setattr(remedies, "lossy_plans", lambda search: iter(()))  # They take seconds.
    asked = {
        "gpu": "l4",
        "gpus": 1,
        "zero": 3,
        "recompute": "full",
        "offload": "optimizer+gradients+weights",
    }
    plain = roofcast.train("llama-3.1-70b", **JOB, **asked)
    rented = roofcast.train("llama-3.1-70b", cloud="gcp", **JOB, **asked)
    assert any("host_memory" in change.options for change in plain.changes)
    assert not any("host_memory" in change.options for change in rented.changes)
    assert "384.0 GiB" in rented.message and "g2-standard-96" in rented.message


def test_with_no_gpu_the_clouds_cheapest_step_is_found():
    def usd_per_step(**asked):
        asked |= {"gpus": 1, "cloud": "datacrunch", "zero": 1, "recompute": "none"}
        best = roofcast.train("llama-3.2-1b", **JOB, **asked).options[0]
        return best.usd_per_hour * best.step_s

    gpus = {each["gpu"] for each in roofcast.list_gpus(cloud="datacrunch")}
    assert usd_per_step() == min(usd_per_step(gpu=gpu) for gpu in gpus)
