"""MIG slices as devices."""

import pytest

import roofcast
from roofcast.models.hardware.devices import catalogue, load_device
from roofcast.models.hardware.mig import largest_slice, mig_profiles

SHORT = {"input_tokens": 64, "output_tokens": 32, "concurrency": 1, "requests": 4}


def test_a_gpu_holds_all_the_slices_of_a_profile():
    slices = [
        (gpu, load_device(f"{gpu.id}:{name}"))
        for gpu in catalogue().values()
        for name in mig_profiles(gpu)
    ]
    assert len({gpu for gpu, _ in slices}) == 15
    for gpu, part in slices:
        for key in ("sms", "memory_bytes", "bandwidth_gb_s", "fp16_tflops", "host_link_gb_s"):
            assert part.slices * getattr(part, key) <= getattr(gpu, key) * (1 + 1e-9), part.id
        compute, size = part.mig_profile.removesuffix("gb").split("g.")
        assert part.slices <= gpu.mig_slices // int(compute)
        assert 0.88 < part.memory_mib / 1024 / int(size) <= 1


@pytest.mark.parametrize(
    "name", ["a100-40gb:3g.20gb", "NVIDIA A100-SXM4-40GB MIG 3g.20gb", "A100-40GB-mig-3G.20GB"]
)
def test_a_slice_is_named_as_the_driver_names_it(name):
    part = load_device(name)
    assert part.id == "a100-sxm-40gb:3g.20gb"
    assert (part.sms, part.memory_mib, part.l2_mib, part.bandwidth_gb_s) == (42, 19968, 20, 777.5)


def test_a_shared_gpu_gets_the_largest_slice_within_its_share():
    part, taken = largest_slice(load_device("a100-sxm4-40gb"), 0.6)
    assert (part.sms, part.memory_mib, taken) == (42, 19968, 0.5)
    with pytest.raises(roofcast.InputError, match="has no MIG"):
        largest_slice(load_device("l4"), 0.5)


def test_slices_have_their_parents_calibration_and_are_rented_as_whole_gpus():
    whole = roofcast.simulate("llama-3.1-8b", gpu="h100", **SHORT)
    half = roofcast.simulate("llama-3.1-8b", gpu="h100:3g.40gb", replicas=3, **SHORT)
    assert half.usd_per_hour == 2 * whole.usd_per_hour
    assert half.certainty.basis == whole.certainty.basis
    assert half.certainty.unchecked == ("a MIG slice",)
    assert 1.6 < half.tpot_ms["mean"] / whole.tpot_ms["mean"] <= 2  # Decoding reads the weights.


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("memory llama-3.1-8b --gpu h100:3g.20gb", "1g.10gb, 1g.20gb, 2g.20gb, 3g.40gb"),
        ("memory llama-3.1-8b --gpu l4:1g.6gb", "no MIG profiles"),
        ("memory llama-3.1-8b --gpu h100:3g.40gb --tp 2", "no peer-to-peer"),
        ("memory llama-3.2-1b --gpu h100:3g.40gb --train lora --dp 2", "no peer-to-peer"),
        ("train llama-3.1-8b --gpu h100:3g.40gb --gpus 2 --seq-len 1k --global-batch 8", "no peer"),
    ],
)
def test_what_mig_cannot_do_is_refused(run, words, message):
    done = run(words)
    assert done.status == 2 and message in done.err
