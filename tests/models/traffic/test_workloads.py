"""Generated requests have the distributions that were asked for."""

import numpy as np
import pytest

from roofcast.models.traffic.workloads import Traffic, build_workload, presets


def test_a_mean_length_that_is_not_whole_mixes_its_two_neighbours():
    traffic = Traffic(input_tokens=100, output_tokens=200.25, requests=400)
    workload = build_workload(traffic)
    assert set(workload.input_tokens) == {100} and set(workload.output_tokens) == {200, 201}
    assert workload.output_tokens.mean() == 200.25


@pytest.mark.parametrize(("burstiness", "cv"), [(None, 1), (0.25, 2)])
def test_generated_gaps_have_the_rate_and_spread_of_their_gamma(burstiness, cv):
    traffic = Traffic(workload="chat", rate=5, burstiness=burstiness, requests=40_000)
    gaps_s = np.diff(build_workload(traffic).arrival_s)
    assert gaps_s.mean() == pytest.approx(0.2)
    assert gaps_s.std() / gaps_s.mean() == pytest.approx(cv, rel=0.03)


@pytest.mark.parametrize("name", ["chat", "code", "rag", "reasoning"])
def test_presets_have_their_stated_means_and_repeat_by_seed(name):
    first, again, other = (build_workload(Traffic(workload=name, rate=1), s) for s in (0, 0, 1))
    assert first.output_tokens.mean() == pytest.approx(
        presets()[name]["output_tokens"][0], rel=0.01
    )
    assert first.input_tokens.max() <= presets()[name]["input_tokens"][2]
    assert first.input_tokens.tolist() == again.input_tokens.tolist() != other.input_tokens.tolist()
