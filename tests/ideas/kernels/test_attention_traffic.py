import pytest

from roofcast.ideas.kernels.attention_traffic import Setup, blocked_values, run, streamed_values
from roofcast.models.base.errors import InputError


def test_streaming_matches_a_walk_through_the_blocks():
    length, width, held = 50, 4, 100
    rows = max(r for r in range(1, held) if r * (2 * width + 3) + width <= held)
    moved = 0
    for first in range(0, length, rows):
        queries = min(rows, length - first)
        moved += queries * width + sum(2 * width for _ in range(length)) + queries * width
    assert streamed_values(length, width, held) == moved


def test_stored_scores_win_only_under_about_the_square_of_the_width():
    length, width = 2**16, 128
    small, large = width**2 // 4, 4 * width**2
    assert blocked_values(length, width, small) < streamed_values(length, width, small)
    assert blocked_values(length, width, large) > streamed_values(length, width, large)


def test_a_small_memory_helps_by_its_root():
    ratio = blocked_values(2**16, 512, 80) / blocked_values(2**16, 512, 288)  # sides of 8 and 16
    assert ratio == pytest.approx(2, rel=0.02)


def test_with_room_for_all_each_tensor_moves_once():
    found = run(Setup(gpu="t4", seq_len=100, head_dim=8))
    assert found["moved_bytes"] == 4 * 100 * 8 * 2


def test_no_room_is_refused():
    with pytest.raises(InputError, match="on_chip_share"):
        run(Setup(gpu="t4", seq_len=100, head_dim=8, on_chip_share=1e-5))
