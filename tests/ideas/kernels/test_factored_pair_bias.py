import numpy as np
import pytest

import roofcast
from roofcast.ideas.kernels.factored_pair_bias import Setup, folded_dims, run


def test_a_folded_head_is_just_wide_enough_for_the_scores():
    rng, points = np.random.default_rng(0), 8
    query, key = rng.normal(size=(2, 128))
    here, there = rng.normal(size=(2, points, 3))
    left, right = rng.normal(size=(2, 2))
    score = query @ key - ((here - there) ** 2).sum() / 2 + left @ right
    ones = np.ones(points)
    wide_query = np.r_[query, here.ravel(), (here**2).sum(1), ones, left]
    wide_key = np.r_[key, there.ravel(), -ones / 2, -(there**2).sum(1) / 2, right]
    assert wide_query @ wide_key == pytest.approx(score)
    assert folded_dims(2)[0] == len(wide_query)


def test_stored_pairs_take_what_a_traced_twin_does():
    torch = pytest.importorskip("torch")

    class Twin(torch.nn.Module):
        def forward(self, pairs, queries, points, values):
            bias = pairs[..., :8].clone()
            scores = queries @ queries.mT + bias.permute(2, 0, 1)
            offsets = points[:, None] - points[None]
            distances = sum((offsets**2).unbind(-1)).sum(-1).permute(2, 0, 1)
            scores = (scores - distances).softmax(-1)
            return (scores[:, None, :, :, None] * values[:, :, None]).sum(-2)

    n = 1024
    shapes = ((n, n, 128), (8, n, 128), (n, 8, 8, 3), (8, 3, n, 12))
    inputs = tuple(torch.empty(shape, device="meta") for shape in shapes)
    traced = roofcast.memory(Twin(), inputs, gpu="h100").peak_tensor_bytes
    assert run(Setup(gpu="h100", length=n))["peak_bytes"] == pytest.approx(traced, rel=0.03)


def test_folding_makes_memory_linear_but_leaves_time_quadratic():
    stored, folded = (run(Setup(gpu="h100", length=65536, rank=rank)) for rank in (None, 2))
    assert stored["memory_exponent"] == pytest.approx(2, abs=0.01)
    assert folded["memory_exponent"] == pytest.approx(1)
    # The learned correction moves in steps, so one doubling would show a step and not the trend.
    short = run(Setup(gpu="h100", length=4096, rank=2))
    assert 1.5 < np.log2(folded["time_ms"] / short["time_ms"]) / 4 <= 2  # projections stay linear
