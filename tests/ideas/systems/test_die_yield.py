import numpy as np
import pytest

from roofcast.ideas.systems.die_yield import dies_per_wafer, good_share


@pytest.mark.parametrize("side_mm", [10, 14, 28])
def test_dies_match_squares_counted_in_a_circle(side_mm):
    counts = []
    for shift in np.random.default_rng(0).uniform(0, side_mm, (50, 2)):
        x, y = (np.abs(np.arange(-20, 20) * side_mm + each) + side_mm / 2 for each in shift)
        counts.append((np.hypot(x[:, None], y) <= 150).sum())
    assert dies_per_wafer(side_mm**2) == pytest.approx(np.mean(counts), rel=0.07)


def test_yield_matches_drawn_defects():
    random = np.random.default_rng(0)
    defects = random.poisson(8 * random.triangular(0, 0.2, 0.4, 200_000))
    assert good_share(800, 0.2) == pytest.approx(np.mean(defects == 0), rel=0.01)
