import pytest

from roofcast.ideas.systems.field_engines import Setup, run


def times(**changes):
    return run(Setup(gpu="l4", mlp_layers=4, other_share=0.25, other_speedup=2, **changes))


def test_many_engines_reach_amdahls_bound():
    found = times(engines=10**6)
    assert found["plain_ns"] / found["query_ns"] == pytest.approx(8)
    assert found["bound_by"] == "other kernels"


def test_one_engine_takes_a_cycle_for_each_corner_or_layer():
    assert times(engines=1)["query_ns"] == pytest.approx(8)
    assert times(engines=1, dimensions=1)["query_ns"] == pytest.approx(4)


def test_tables_beyond_the_cache_cost_a_sector_of_dram_for_each_corner():
    least_ns = 16 * 8 * 32 / 300
    assert least_ns < 0.75 * times(engines=1, table_entries=2**40)["plain_ns"] < 1.5 * least_ns
