"""Samples that will be cut need no room for whole answers."""

import pytest

import roofcast

REQUEST = {"gpu": "h100", "input_tokens": 64, "output_tokens": 1000, "requests": 1, "samples": 8}


def run(**options):
    return roofcast.simulate("llama-3.1-8b", block_tokens=1, **REQUEST | options)


@pytest.mark.parametrize("answers", [1, 3])
def test_as_many_samples_finish_as_the_pool_holds(answers):
    found = run(kv_cache_tokens=100 + 1000 * answers, cut_when_full=True)
    assert (found.completed, found.samples_cut, found.preemptions) == (1, 8 - answers, 0)


@pytest.mark.parametrize(
    "options", [{"kv_cache_tokens": 3100}, {"kv_cache_tokens": 1000, "cut_when_full": True}]
)
def test_what_cannot_finish_is_still_rejected(options):
    with pytest.raises(roofcast.DoesNotFitError):
        run(**options)


@pytest.mark.parametrize(("cut", "tokens"), [(50, 64 + 1000), (500, 64 + 8 * 500)])
def test_a_reserving_engine_holds_the_more_of_the_cut_and_the_end(cut, tokens):
    found = run(engine="transformers", kv_cache_tokens=5000, cut_after_tokens=cut)
    assert found.peak_kv_share * 5000 == pytest.approx(tokens, abs=10)
