"""The counted tensors, against the peaks of real runs that `oracles/trainers/trl_oracle.py` stored."""

import json

import pytest

import roofcast
from oracles.answers import read_answers
from oracles.trainers.trl_cases import CASES

PEAK_BYTES = {answer["case"]: answer["peak_bytes"] for answer in read_answers("trl")}


@pytest.mark.parametrize("name", CASES)
def test_counted_tensors_are_within_3_percent_of_a_real_run(name, tmp_path):
    config, options = CASES[name]
    (tmp_path / "config.json").write_text(json.dumps(config))
    answer = roofcast.memory(tmp_path, framework="transformers", **options)
    assert answer.peak_tensor_bytes == pytest.approx(PEAK_BYTES[name], rel=0.03)
