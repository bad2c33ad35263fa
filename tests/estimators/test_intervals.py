import pytest

from roofcast.estimators.intervals import Spread


def test_an_interval_stops_at_physical_limits():
    assert Spread(0.5, 2).around(400) == (200, 800)
    assert Spread(0.5, 2).around(400, floor=300, ceiling=700) == (300, 700)
    assert Spread(0.5, 2).widened(2).around(400) == (100, 1600)


def test_only_the_uncertain_part_of_a_sum_has_margins():
    assert Spread(0.7, 1.4).margins(10) == pytest.approx((3, 4))
