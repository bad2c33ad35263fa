import pytest

import roofcast
from roofcast.ideas.training.low_bit_training import Setup, run

JOB = {"model": "llama-2-13b", "gpu": "l40s", "seq_len": 128, "optimizer_rank": 4}


def test_at_16_bits_it_is_plain_training():
    plain = roofcast.memory(
        **JOB, train="full", framework="transformers", optimizer_in_backward=True
    )
    assert run(Setup(**JOB, weight_dtype="bf16"))["peak_bytes"] == plain.peak_bytes


def test_8_bits_save_a_byte_for_each_weight_of_the_layers_but_one_expanded_matrix():
    wide, narrow = (run(Setup(**JOB, weight_dtype=d)) for d in ("bf16", "int8_weights"))
    saved = 40 * (4 * 5120**2 + 3 * 5120 * 13824) - 2 * (2 * 5120 * 13824)
    assert wide["peak_bytes"] - narrow["peak_bytes"] == pytest.approx(saved)
