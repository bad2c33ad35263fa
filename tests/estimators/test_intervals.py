import pytest

from roofcast.estimators.intervals import ASSUMED_SPREAD, Spread, measured_spreads, widest
from roofcast.models.records.calibration import Calibration


def test_each_figure_comes_from_the_narrowest_group_that_measured_it():
    calibration = Calibration(
        spreads={
            "model": {"ttft": (0.5, 3.0), "tpot": (0.6, 1.6)},
            "model/experts": {"tpot": (0.7, 1.8)},
        }
    )
    found = measured_spreads(calibration, "model", "model/experts", "model/experts/unmeasured")
    assert found == {"ttft": (0.5, 3.0), "tpot": (0.7, 1.8)}


def test_the_widest_spread_covers_every_measured_one_and_the_estimate():
    assert widest(Spread(0.6, 1.2), None, Spread(0.9, 1.7)) == (0.6, 1.7)
    assert widest(Spread(1.1, 6.0)) == (1.0, 6.0)
    assert widest(None) == widest() == ASSUMED_SPREAD


def test_an_interval_stops_at_physical_limits():
    assert Spread(0.5, 2).around(400) == (200, 800)
    assert Spread(0.5, 2).around(400, floor=300, ceiling=700) == (300, 700)
    assert Spread(0.5, 2).widened(2).around(400) == (100, 1600)


def test_only_the_uncertain_part_of_a_sum_has_margins():
    assert Spread(0.7, 1.4).margins(10) == pytest.approx((3, 4))
