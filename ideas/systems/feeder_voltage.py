"""GPU-to-Grid (study `gpu-to-grid`): a data centre whose batch size follows the grid's voltage.

The data centre lies at the end of a three-phase line, whose power flow is solved by the
backward/forward sweep. A replica's power at each batch size comes from `estimate`. Voltages are per
unit (pu), which is a share of the nominal voltage.
"""

import math
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat

import roofcast

from ...models.base.ops import Floats
from .. import Count, Figures, PositiveShare, ServingSetup, Share

_Phases = tuple[float, float, float]
_ANGLES = np.exp(-2j * np.pi / 3 * np.arange(3))  # the phasors, 120 degrees apart
_SWEEPS = 30
_LOWEST_PU = 0.95  # a voltage outside these two limits is a violation
_HIGHEST_PU = 1.05


class Setup(ServingSetup):
    """The service, its controller and the line. A triple has a value for each phase."""

    gpus: Count  # each with a replica of its own
    batches: Annotated[list[Count], Field(min_length=1, max_length=16)]  # to choose from
    usual_batch: Count  # at the start, and throughout without `control`
    tpot_ms: PositiveFloat
    control: bool = True
    duration_s: Annotated[int, Field(gt=0, le=86_400)]
    # The share of replicas that serve goes linearly from 1 to this.
    last_share: Share = 1
    base_kw: NonNegativeFloat  # what the data centre draws beside its GPUs
    training_kw: NonNegativeFloat = 0
    power_factor: PositiveShare
    line_kv: PositiveFloat
    source_pu: _Phases
    resistance_ohm: tuple[_Phases, _Phases, _Phases]
    reactance_ohm: tuple[_Phases, _Phases, _Phases]
    other_kw: _Phases  # the other loads at the line's end
    other_kvar: _Phases


def voltages_pu(setup: Setup, centre_w: Floats) -> Floats:
    """Return the three voltages at the line's end and the three midway, along a last axis.

    `centre_w` is the data centre's power. All loads draw constant power, whatever the voltage.
    """
    phase_v = 1e3 * setup.line_kv / math.sqrt(3)
    source_v = phase_v * np.array(setup.source_pu) * _ANGLES
    line_ohm = np.array(setup.resistance_ohm) + 1j * np.array(setup.reactance_ohm)
    load_va = centre_w[..., None] / 3 * complex(1, math.tan(math.acos(setup.power_factor)))
    load_va = load_va + 1e3 * (np.array(setup.other_kw) + 1j * np.array(setup.other_kvar))
    end_v = source_v + 0 * load_va
    for _ in range(_SWEEPS):
        before_v = end_v
        end_v = source_v - np.conj(load_va / end_v) @ line_ohm.T
    if not np.abs(end_v - before_v).max() < 1e-4 * phase_v:
        raise roofcast.InputError("the line cannot carry this load. Lower gpus, or raise line_kv.")
    return np.asarray(np.abs(np.concatenate([end_v, (source_v + end_v) / 2], axis=-1) / phase_v))


def _operating_points(setup: Setup) -> dict[int, tuple[float, float]]:
    """Return a replica's watts and tokens a second, at each batch size that meets `tpot_ms`."""
    points = {}
    for batch in sorted({*setup.batches, setup.usual_batch}):
        found = roofcast.estimate(batch=batch, **setup.request_options)
        if found.fits and (found.tpot_ms or 0) <= setup.tpot_ms:
            points[batch] = (found.power_w, found.output_tokens_per_s)
    if setup.usual_batch not in points:
        raise roofcast.InputError("usual_batch does not fit, or misses tpot_ms. Lower it.")
    return points


def run(setup: Setup) -> Figures:
    """Run the controller, which moves one batch size a second against any violation it sees."""
    points = _operating_points(setup)
    power_w, tokens_per_s = np.array(list(points.values())).T
    replicas = setup.gpus * np.linspace(1, setup.last_share, setup.duration_s)
    centre_w = np.outer(replicas, power_w) + 1e3 * (setup.base_kw + setup.training_kw)
    by_batch_pu = voltages_pu(setup, centre_w)  # [second, batch size, voltage]
    under = np.maximum(_LOWEST_PU - by_batch_pu, 0).sum(-1)
    over = np.maximum(by_batch_pu - _HIGHEST_PU, 0).sum(-1)
    chosen = [list(points).index(setup.usual_batch)]
    for second in range(setup.duration_s - 1):
        step = setup.control * np.sign(over[second, chosen[-1]] - under[second, chosen[-1]])
        chosen.append(min(max(chosen[-1] + int(step), 0), len(points) - 1))
    taken = np.arange(setup.duration_s), np.array(chosen)
    return {
        "violation_pu_s": float((under + over)[taken].sum()),
        "lowest_pu": float(by_batch_pu[taken].min()),
        "highest_pu": float(by_batch_pu[taken].max()),
        "output_tokens_per_s": float((replicas * tokens_per_s[chosen]).mean()),
    }
