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


def test_a_cut_after_a_whole_number_of_speculative_steps_takes_no_further_step():
    """A step gives 1.9 tokens. So 18 tokens and 19 both take ten steps, and 20 take eleven."""
    drafts = {"draft_tokens": 1, "acceptance": 0.9}
    e2e_s = [run(**drafts, cut_after_tokens=tokens).e2e_s["mean"] for tokens in (18, 19, 20)]
    assert e2e_s[0] == e2e_s[1] < e2e_s[2]
