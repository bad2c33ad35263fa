import numpy as np
import pytest

from roofcast.ideas.training.sharded_gaussians import Setup, cells_touched, run

SCENE = {"gpu": "h100", "gaussians": 200_000, "width_pixels": 1000, "height_pixels": 800}
SCENE |= {"visible_share": 1, "radius_pixels": 5}


@pytest.mark.parametrize("radius", [3, 12, 40])
def test_tiles_touched_match_random_placement(radius):
    centres = np.random.default_rng(0).uniform(0, 1600, 100_000)
    touched = (centres + radius) // 16 - (centres - radius) // 16 + 1
    assert cells_touched(radius, 16) == pytest.approx(touched.mean(), rel=0.01)


def test_bytes_sent_match_a_dealt_out_scene():
    rng = np.random.default_rng(0)
    rows, owners = rng.uniform(0, 800, 200_000), rng.integers(8, size=200_000)
    others = range(1, 8)  # the strips to which the first GPU may send
    sent = sum(((owners == 0) & (abs(rows - 100 * s - 50) < 55)).sum() for s in others)
    assert run(Setup(**SCENE, gpus=8))["sent_bytes"] == pytest.approx(44 * sent, rel=0.03)


def test_a_dense_exchange_sends_each_gaussian_to_all_others():
    assert run(Setup(**SCENE, gpus=8, sparse=False))["sent_bytes"] == 44 * 25_000 * 7
