from dataclasses import replace

import numpy as np
import pytest

from roofcast.ideas._rows import Rows
from roofcast.ideas.training.input_pipeline import Setup, fetch_stages_s, run, sampled_nodes

GRAPH = Setup(
    gpu="a100", nodes=20_000, features=256, batch=200, fanouts=[10, 9], hidden=64, host_ms=1
)


def test_distinct_nodes_match_a_draw():
    random, seen = np.random.default_rng(0), np.arange(200)
    for fanout in GRAPH.fanouts:
        seen = np.union1d(seen, random.integers(GRAPH.nodes, size=len(seen) * fanout))
    assert sampled_nodes(GRAPH)[-1] == pytest.approx(len(seen), rel=0.02)


def test_overlap_hides_the_shorter_part():
    in_turn, at_once = run(GRAPH), run(replace(GRAPH, overlap=True))
    hidden_s = min(in_turn["fetch_s"], in_turn["train_s"])
    assert in_turn["step_s"] - at_once["step_s"] == pytest.approx(hidden_s)


def move_s(row_bytes, **changes):
    return sum(fetch_stages_s(replace(GRAPH, **changes), Rows(10**6, row_bytes)).values())


def test_whole_lines_go_as_fast_as_a_bulk_copy_and_nothing_goes_faster():
    bulk_s = 10**6 * 512 / (0.8 * 32e9)
    assert move_s(512, method="zero_copy") == pytest.approx(bulk_s, rel=0.001)
    times_s = [move_s(516, method=each) for each in ("aligned", "zero_copy")]
    assert bulk_s < times_s[0] < times_s[1]
    times_s = [move_s(512, method=each) for each in ("staged", "pageable", "row_by_row")]
    assert bulk_s < times_s[0] < times_s[1] < times_s[2]


def test_the_hit_share_is_that_of_zipfs_most_popular_rows():
    popularity = np.arange(1, 2**20 + 1) ** -0.5
    setup = replace(GRAPH, nodes=2**26, cache_gib=1, skew=0.5, gpus=4, pooled=True)  # 64 GiB
    assert setup.hit_share == pytest.approx(popularity[: 2**16].sum() / popularity.sum(), 0.01)


def test_a_pool_that_holds_the_table_reads_only_from_peers():
    moved_s = move_s(1000, nodes=2**22, cache_gib=1, gpus=4, pooled=True)
    assert moved_s == pytest.approx(0.75e9 / (0.8 * 300e9), rel=0.01)


@pytest.mark.parametrize(("row_bytes", "one_s"), [(8192, 8192 / 5.6e9), (512, 1 / 1.2e6)])
def test_drives_are_bound_by_their_links_or_their_reads(row_bytes, one_s):
    moved_s = move_s(row_bytes, method="aligned", gpus=4, drives=2)
    assert moved_s == pytest.approx(2 * 10**6 * one_s, rel=0.001)
