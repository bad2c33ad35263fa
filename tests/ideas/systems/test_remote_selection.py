import pytest

import roofcast
from roofcast.ideas.systems.remote_selection import Setup, run

GIVEN = {"model": "llama-3.1-8b", "gpu": "l40s", "context": 2**22, "block_tokens": 16}
GIVEN |= {"budget_tokens": 1024, "clock_mhz": 100, "round_trip_us": 5}
KEYS = 8 * 2**18  # of one layer


@pytest.mark.parametrize(
    ("products", "scores", "cycles"), [(64, 1000, KEYS * 128 / 64), (10**6, 4, KEYS / 4)]
)
def test_the_slower_stage_sets_the_second_devices_pace(products, scores, cycles):
    rates = {"products_per_cycle": products, "scores_per_cycle": scores}
    found = run(Setup(**GIVEN, **rates, on_second_device=True))
    assert found["selection_ms"] == pytest.approx(32 * (cycles / 100e6 + 5e-6) * 1e3)


def test_the_gpu_reads_the_whole_index_and_then_only_the_budget():
    rates = {"products_per_cycle": 1, "scores_per_cycle": 1}
    found = run(Setup(**GIVEN, **rates, on_second_device=False))
    short = roofcast.estimate("llama-3.1-8b", gpu="l40s", input_tokens=1024, output_tokens=2)
    assert 1 < found["selection_ms"] / 1e3 / (32 * KEYS * 128 * 2 / 864e9) < 2.5
    assert found["tpot_ms"] == pytest.approx(found["selection_ms"] + short.tpot_ms)
