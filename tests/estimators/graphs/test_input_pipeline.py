import numpy as np
import pytest

from roofcast.estimators.graphs.input_pipeline import fetch_time, pack_s, uncached_time
from roofcast.models.graphs.input_pipeline import FeedConfig, Rows
from roofcast.models.hardware.devices import load_device
from roofcast.models.records.calibration import load_calibration

A100 = load_device("a100")


def move_s(count, row_bytes, method, device):
    return uncached_time(Rows(count, row_bytes), FeedConfig(method=method), device).total_s


@pytest.mark.parametrize("is_aligned", [False, True])
@pytest.mark.parametrize("row_bytes", [4, 48, 128, 400, 512, 2052, 2408])
def test_requests_match_warps_reading_value_by_value(row_bytes, is_aligned):
    rows, values = np.random.default_rng(0).choice(10**7, 2000, replace=False), row_bytes // 4
    addresses = (rows[:, None] * row_bytes + 4 * np.arange(values)).ravel()
    readers = np.arange(addresses.size) // (values if is_aligned else 32)
    lines, sectors = (len(np.unique(addresses // n * 10**5 + readers)) for n in (128, 32))
    assert Rows(2000, row_bytes).requests(is_aligned) == pytest.approx((lines, 32 * sectors), 0.02)


def test_whole_lines_go_as_fast_as_a_bulk_copy_and_nothing_goes_faster():
    bulk_s = 10**6 * 512 / (0.8 * 32e9)
    assert move_s(10**6, 512, "zero_copy", A100) == pytest.approx(bulk_s, rel=0.001)
    times_s = [move_s(10**6, 516, each, A100) for each in ("aligned", "zero_copy")]
    assert bulk_s < times_s[0] < times_s[1]
    times_s = [move_s(10**6, 512, each, A100) for each in ("staged", "pageable", "row_by_row")]
    assert bulk_s < times_s[0] < times_s[1] < times_s[2]


def test_the_hit_share_is_that_of_zipfs_most_popular_rows():
    popularity = np.arange(1, 2**20 + 1) ** -0.5
    feed = FeedConfig(cache_gib=1, skew=0.5, gpus=4, pooled=True)
    assert feed.hit_share(2**36) == pytest.approx(
        popularity[: 2**16].sum() / popularity.sum(), 0.01
    )


def test_a_pool_that_holds_the_table_reads_only_from_peers():
    moved = fetch_time(Rows(10**6, 1000), 2**32, FeedConfig(cache_gib=1, gpus=4, pooled=True), A100)
    assert moved.total_s == pytest.approx(0.75e9 / (0.8 * 300e9), rel=0.01)


@pytest.mark.parametrize(("row_bytes", "one_s"), [(8192, 8192 / 5.6e9), (512, 1 / 1.2e6)])
def test_drives_are_bound_by_their_links_or_their_reads(row_bytes, one_s):
    moved = uncached_time(
        Rows(10**6, row_bytes), FeedConfig(method="aligned", gpus=4, drives=2), A100
    )
    assert moved.total_s == pytest.approx(2 * 10**6 * one_s, rel=0.001)


def test_packing_into_the_host_is_bound_by_the_link():
    rows, calibration = Rows(10**6, 256, 1024), load_calibration(None)
    on_gpu, direct, staged = (
        pack_s(rows, each, A100, calibration) for each in ("on_gpu", "zero_copy", "staged")
    )
    assert 512e6 / A100.bytes_per_s < on_gpu < direct < staged
    assert direct == pytest.approx(256e6 / (0.8 * 32e9), rel=0.01)
