import pytest

from roofcast.data import FOLDER
from roofcast.ideas.systems.pooled_channels import Setup, run


def flops(name, **options):
    return run(Setup(model=str(FOLDER / "studies/models" / name), gpu="h100", **options))["flops"]


def test_attention_has_the_textbook_flops():
    tokens, hidden = 22 * 100, 200
    expected = 12 * (24 * tokens * hidden**2 + 4 * tokens**2 * hidden)
    assert flops("labram-base-trunk.json", channels=22, patches=100) == pytest.approx(expected)


def test_pooled_state_space_layers_cost_the_same_for_each_patch():
    layer = 384 * 2 * 768 + 768 * (24 + 32) + 24 * 768 + 768 * 384
    pooling = 22 * 2 * 64**2 + 2 * 6 * 64**2 + 2 * 6 * 22 * 64
    found = flops("lumamba-trunk.json", channels=22, patches=500, queries=6)
    assert found == pytest.approx(500 * 2 * (4 * layer + pooling))
