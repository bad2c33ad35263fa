"""Today's printed settings are those that the trainers accepted, and resolved as they were sized.

After a change to the settings, run `make oracles` to store the trainers' new answers.
"""

import pytest

from oracles.answers import read_answers
from oracles.trainers.cases import GRIDS, differences, make_case


@pytest.mark.parametrize("framework", GRIDS)
def test_the_printed_settings_are_those_that_the_tool_accepted(framework):
    answers = read_answers(framework)
    assert len(answers) >= 50
    for answer in answers:
        case = make_case(answer["options"])
        assert case.digest == answer["printed"], (case.options, case.printed)
        assert not differences(case.trainer, answer["resolved"]), case.options
