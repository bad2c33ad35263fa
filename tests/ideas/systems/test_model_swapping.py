import pytest

import roofcast
from roofcast.ideas.systems.model_swapping import Setup, run

LENGTHS = {"model": "llama-2-7b", "gpu": "l40s", "input_tokens": 32, "output_tokens": 32}
LAYER_WEIGHTS = 32 * (4 * 4096**2 + 3 * 4096 * 11008)


def test_a_whole_model_is_loaded_and_then_run():
    alone = roofcast.estimate(**LENGTHS, engine="transformers")
    expected_s = 13.48e9 / 10e9 + 32 / alone.output_tokens_per_s
    found = run(Setup(**LENGTHS, load_gb_s=10))
    assert 1 / found["requests_per_s"] == pytest.approx(expected_s, rel=0.02)


@pytest.mark.parametrize("batch", [1, 3])
def test_from_slow_storage_each_request_takes_as_long_as_its_delta(batch):
    found = run(Setup(**LENGTHS, load_gb_s=0.01, delta_dtype="int8_weights", batch=batch))
    assert 1 / found["requests_per_s"] == pytest.approx(LAYER_WEIGHTS / 0.01e9, rel=0.02)
