import numpy as np
import pytest

from roofcast.ideas._rows import Rows


@pytest.mark.parametrize("is_aligned", [False, True])
@pytest.mark.parametrize("row_bytes", [4, 48, 128, 400, 512, 2052, 2408])
def test_requests_match_warps_reading_value_by_value(row_bytes, is_aligned):
    rows, values = np.random.default_rng(0).choice(10**7, 2000, replace=False), row_bytes // 4
    addresses = (rows[:, None] * row_bytes + 4 * np.arange(values)).ravel()
    readers = np.arange(addresses.size) // (values if is_aligned else 32)
    lines, sectors = (len(np.unique(addresses // n * 10**5 + readers)) for n in (128, 32))
    assert Rows(2000, row_bytes).requests(is_aligned) == pytest.approx((lines, 32 * sectors), 0.02)
