import pytest

import roofcast
from roofcast.ideas.kernels.unfused_dequantisation import Setup, run

LENGTHS = {"model": "llama-2-7b", "gpu": "a10g", "input_tokens": 32, "output_tokens": 32}
LAYER_WEIGHTS = 32 * (4 * 4096**2 + 3 * 4096 * 11008)


def test_without_expansion_it_is_the_plain_estimate():
    plain = roofcast.estimate(**LENGTHS, engine="transformers")
    assert run(Setup(**LENGTHS, expansion="none"))["tpot_ms"] == plain.tpot_ms


@pytest.mark.parametrize(
    ("expansion", "each_bytes"), [("one_kernel", 2.5), ("broadcast", 16.5), ("gathered", 22.5)]
)
def test_expansion_takes_a_little_longer_than_its_bytes_at_the_peak(expansion, each_bytes):
    found = run(Setup(**LENGTHS, expansion=expansion))
    assert 1 < found["expansion_ms"] / 1e3 / (LAYER_WEIGHTS * each_bytes / 600e9) < 1.6


def test_experts_are_refused():
    with pytest.raises(roofcast.InputError, match="dense model"):
        run(Setup(**LENGTHS | {"model": "qwen3-30b-a3b", "gpu": "h200"}, expansion="broadcast"))
