from roofcast.ideas.training.pinned_buffers import Setup, run

JOB = {"model": "llama-3.2-1b", "gpu": "l40s", "seq_len": 512, "batch": 3}
PARAMETERS, TABLE = 1_235_814_400, 128_256 * 2048
LAYER = 2 * 2048 * 2048 + 2 * 2048 * 512 + 3 * 2048 * 8192 + 2 * 2048


def test_exact_buffers_equal_a_count_by_hand():
    parts = run(Setup(**JOB))["part_bytes"]
    assert parts["gradients"] == 4 * PARAMETERS
    assert parts["weight_pool"] == 2 * (2 * TABLE + LAYER)
    assert parts["layer_inputs"] == 16 * 3 * 512 * 2048 * 2
    assert parts["overflow_check"] == 0


def test_each_waste_equals_a_count_by_hand():
    rounded = run(Setup(**JOB, exact_pinning=False))["part_bytes"]
    assert (rounded["gradients"], rounded["layer_inputs"]) == (2**33, 16 * 2**23)
    assert run(Setup(**JOB, fitted_pool=False))["part_bytes"]["weight_pool"] == 9 * 2 * TABLE
    assert run(Setup(**JOB, fused_check=False))["part_bytes"]["overflow_check"] == 5 * PARAMETERS
