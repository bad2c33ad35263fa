import pytest

import roofcast
from roofcast.models.hardware.devices import load_device
from roofcast.models.hardware.edits import Hardware

CHAT = {"gpu": "h100", "input_tokens": 64, "output_tokens": 256, "concurrency": 1, "requests": 4}


def test_the_pieces_of_a_split_gpu_add_up_to_it():
    whole = load_device("h100")
    piece = Hardware(split_gpu=4).edited(whole)
    for key in ("fp16_tflops", "bandwidth_gb_s", "memory_mib", "tdp_w", "sms", "link_gb_s"):
        assert 4 * getattr(piece, key) == pytest.approx(getattr(whole, key), rel=1e-4)
    runs = [roofcast.simulate("llama-3.1-8b", **CHAT, split_gpu=n, tp=n) for n in (1, 4)]
    assert runs[0].usd_per_hour == runs[1].usd_per_hour
    assert [run.certainty.unchecked for run in runs] == [(), ("edited hardware",)]


def test_an_edit_that_changes_nothing_keeps_the_answer():
    plain, edited = (roofcast.simulate("llama-3.1-8b", **CHAT, scale_links=n) for n in (1, 3))
    assert edited.tpot_ms == plain.tpot_ms  # one GPU uses no link


@pytest.mark.parametrize(
    ("options", "roof"),
    [
        ({}, "bandwidth"),
        ({"input_tokens": 8192, "output_tokens": 1}, "compute"),
        ({"weights_offload_gib": 10}, "host_link"),
        ({"gpu": "l4", "concurrency": 64, "requests": 64, "input_tokens": 2048}, None),
    ],
)
def test_sensitivity_names_the_roof_that_physics_does(options, roof):
    roofs = roofcast.simulate("llama-3.1-8b", **CHAT | options, sensitivity=True).sensitivity
    changes = {each.name: each.changes["e2e_s"] for each in roofs}
    assert changes["network"] == 0
    if roof:  # no roof can give more than it was raised by
        assert roofs[0].name == roof and 1 / 1.25 - 1.01 < changes[roof] < -0.1
    else:  # a full cache queues requests
        assert changes["memory"] < -0.1


def test_training_is_sensitive_to_compute(run):
    outcome = run("train example:train-fp8 --sensitivity")
    assert "It is most sensitive to the compute." in outcome.out
