import pytest

from roofcast.ideas.training.auxiliary_networks import Setup, run, sampled


def setup(**changes):
    return Setup(**{"gpu": "l4", "model": "resnet32", "batch": 64} | changes)


def test_later_blocks_are_sampled_evenly_and_fewer_towards_the_end():
    assert sampled(0, 17, setup()) == [4, 8, 12, 16]
    assert sampled(14, 17, setup()) == [15, 16]
    assert sampled(16, 17, setup()) == []
    assert sampled(10, 17, setup(taper=1)) == [13, 16]


def test_each_auxiliary_network_adds_its_weights():
    def block(inputs):  # of 64 channels: two convolutions and norms, and perhaps a projection
        return 9 * 64 * (inputs + 64) + 4 * 64 + (inputs < 64) * (inputs * 64 + 2 * 64)

    added = sum(block(inputs) + 64 * 10 + 10 for inputs in [16] * 6 + [32] * 5 + [64] * 4)
    local, plain = (run(setup(auxiliary_blocks=1, local=on)) for on in (True, False))
    assert local["state_bytes"] - plain["state_bytes"] == 12 * added


def test_activations_do_not_grow_with_depth():
    sizes = [run(setup(model=name, auxiliary_blocks=1)) for name in ("resnet50", "resnet152")]
    shallow, deep = (size["peak_bytes"] - size["state_bytes"] for size in sizes)
    assert shallow == pytest.approx(deep)
