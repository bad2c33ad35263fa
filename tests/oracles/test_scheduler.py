"""roofcast's scheduler takes the steps that vLLM's own took for the same traffic."""

import pytest

from oracles.answers import read_answers
from oracles.engines.scheduler_cases import STORED_CASES, make_case, roofcast_schedule


@pytest.fixture(scope="module")
def vllm_schedules():
    return read_answers("scheduler")


@pytest.mark.parametrize("leap", [True, False])
@pytest.mark.parametrize("seed", range(STORED_CASES))
def test_every_step_equals_vllms(vllm_schedules, seed, leap):
    assert roofcast_schedule(make_case(seed), leap) == vllm_schedules[seed]


@pytest.mark.parametrize("kind", range(12))
def test_vllm_had_to_preempt_in_each_mode_with_each_kind_of_traffic(vllm_schedules, kind):
    assert any(schedule["preemptions"] for schedule in vllm_schedules[kind::12])
