import pytest

from roofcast.ideas.kernels.attention_roofs import Setup, run


def answer(gpu="b200", head_dim=128, **options):
    return run(Setup(gpu=gpu, seq_len=16384, heads=8, head_dim=head_dim, **options))


def test_a_tile_takes_the_clocks_that_the_paper_counts():
    clocks = answer()["clocks"]
    units = ("tensor cores", "shared memory", "exponentials")
    assert [clocks[unit] for unit in units] == [1024, 768, 1024]
    assert answer("h100")["clocks"]["tensor cores"] == 2048


def test_narrow_heads_wait_for_exponentials_until_some_are_emulated():
    plain, emulated = answer(head_dim=64), answer(head_dim=64, emulated_share=0.25)
    assert plain["bound_by"] == "exponentials"
    assert plain["flops"] / plain["bound_us"] / 1e6 == pytest.approx(2250 / 2)
    assert emulated["bound_us"] == pytest.approx(0.75 * plain["bound_us"])
    assert answer(head_dim=64, emulated_share=1)["bound_by"] == "lanes"


def test_without_overlap_the_softmax_adds_to_the_products():
    assert answer(overlap=False)["bound_us"] == pytest.approx(2 * answer()["bound_us"])
