import itertools

import pytest

from roofcast.ideas.training.nested_checkpoints import Setup, kept_inputs, run
from roofcast.models.base.errors import InputError

SMALL = {"model": "llama-3.2-1b", "gpu": "l40s", "seq_len": 512}


def test_kept_inputs_equal_a_walk_through_the_backward_pass():
    for layers, every in itertools.product(range(1, 14), range(1, 16)):
        alive, most = set(range(0, layers, every)), 0
        for start in sorted(alive, reverse=True):
            block = set(range(start, min(start + every, layers)))
            most = max(most, len(alive | block))
            alive -= block
        assert kept_inputs(layers, every) == most


def test_restoring_blocks_adds_at_most_one_pass_to_four():
    nested, plain = (run(Setup(**SMALL, batch=64, checkpoint_every_layers=n)) for n in (4, 1))
    assert nested["peak_bytes"] < plain["peak_bytes"]
    assert 0.1 < nested["step_s"] / plain["step_s"] - 1 < 0.25


def test_on_a_slow_link_restoring_takes_as_long_as_the_layers_take_to_arrive():
    found = run(Setup(**SMALL, batch=1, scale_host_link=0.01))
    assert found["restoring_s"] == pytest.approx(2 * 973e6 / (0.8 * 0.32e9), rel=0.01)


def test_a_batch_that_cannot_fit_is_refused():
    with pytest.raises(InputError, match="Lower batch"):
        run(Setup(**SMALL, batch=4096))
