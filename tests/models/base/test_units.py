"""Quantities as people type them."""

import pytest

from roofcast import InputError
from roofcast.models.base import units


def test_quantities():
    assert [units.seconds("t", v) for v in ("50ms", "2 s", "1min", 0.5)] == [0.05, 2, 60, 0.5]
    assert [units.tokens("n", v) for v in ("128k", "1.5K", 77)] == [131072, 1536, 77]
    assert units.per_second("r", "600/min") == 10
    for bad in ("60", "nan s", "1e999s", "fast", ""):
        with pytest.raises(InputError, match="--tpot"):
            units.seconds("tpot", bad)
