from dataclasses import replace

import numpy as np
import pytest

import roofcast
from roofcast.ideas.systems.feeder_voltage import Setup, run, voltages_pu

FEEDER = Setup(
    gpu="h100",
    model="llama-3.1-8b",
    gpus=4000,
    input_tokens=256,
    output_tokens=256,
    batches=[1, 256],
    usual_batch=16,
    tpot_ms=100,
    duration_s=20,
    base_kw=0,
    power_factor=1,
    line_kv=4,
    source_pu=(1, 1, 1),
    resistance_ohm=np.eye(3) / 2,
    reactance_ohm=np.zeros((3, 3)),
    other_kw=(0, 0, 0),
    other_kvar=(0, 0, 0),
)


def test_a_resistive_line_solves_its_quadratic():
    """v (1 - v) = P R / V^2."""
    end = (1 + np.sqrt(1 - 4 * 2e6 * 0.5 / 4000**2)) / 2
    assert voltages_pu(FEEDER, np.array(2e6)) == pytest.approx([end] * 3 + [(1 + end) / 2] * 3)
    with pytest.raises(roofcast.InputError, match="cannot carry"):
        voltages_pu(FEEDER, np.array(9e6))


@pytest.mark.parametrize(("source_pu", "batch"), [(1.0, 1), (1.12, 256)])
def test_a_sag_lowers_the_batch_and_a_swell_raises_it(source_pu, batch):
    setup = replace(FEEDER, source_pu=(source_pu,) * 3)
    controlled, free = run(setup), run(replace(setup, control=False))
    # The first second runs at the usual batch, and all the others at the new one.
    there = run(replace(setup, control=False, usual_batch=batch))["output_tokens_per_s"]
    expected = (free["output_tokens_per_s"] + 19 * there) / 20
    assert controlled["output_tokens_per_s"] == pytest.approx(expected)
    assert controlled["violation_pu_s"] < free["violation_pu_s"]
