"""A data centre at the end of a three-phase line, whose batch size follows its voltage."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

import roofcast

from .. import OnGpu

_Phases = tuple[float, float, float]
_Complex = NDArray[np.complex128]
_ANGLES = np.exp(-2j * np.pi / 3 * np.arange(3))
_SWEEPS = 30


@dataclass(frozen=True, kw_only=True)
class Setup(OnGpu):
    """Over `duration_s`, the share of replicas that serve goes evenly from 1 to `last_share`."""

    model: str
    tp: PositiveInt = 1
    gpus: PositiveInt
    input_tokens: PositiveInt
    output_tokens: PositiveInt
    batches: Annotated[list[PositiveInt], Field(min_length=1, max_length=16)]
    usual_batch: PositiveInt
    tpot_ms: PositiveFloat
    control: bool = True
    duration_s: Annotated[int, Field(gt=0, le=86_400)]
    last_share: Annotated[float, Field(ge=0, le=1)] = 1
    base_kw: NonNegativeFloat
    training_kw: NonNegativeFloat = 0
    power_factor: Annotated[float, Field(gt=0, le=1)]
    line_kv: PositiveFloat
    source_pu: _Phases
    resistance_ohm: tuple[_Phases, _Phases, _Phases]
    reactance_ohm: tuple[_Phases, _Phases, _Phases]
    other_kw: _Phases
    other_kvar: _Phases
    limits_pu: tuple[float, float] = (0.95, 1.05)


def voltages_pu(setup: Setup, centre_w: NDArray[np.float64]) -> NDArray[np.float64]:
    """[..., phase]: at the line's end, and then midway. Loads draw their power at any voltage."""
    phase_v = 1e3 * setup.line_kv / math.sqrt(3)
    source_v = phase_v * np.array(setup.source_pu) * _ANGLES
    line_ohm = np.array(setup.resistance_ohm) + 1j * np.array(setup.reactance_ohm)
    load_va = centre_w[..., None] / 3 * complex(1, math.tan(math.acos(setup.power_factor)))
    load_va = load_va + 1e3 * (np.array(setup.other_kw) + 1j * np.array(setup.other_kvar))
    end_v: _Complex = source_v + 0 * load_va
    for _ in range(_SWEEPS):
        before_v, end_v = end_v, source_v - np.conj(load_va / end_v) @ line_ohm.T
    if not np.abs(end_v - before_v).max() < 1e-4 * phase_v:
        raise roofcast.InputError("the line cannot carry this load. Lower gpus, or raise line_kv.")
    return np.abs(np.concatenate([end_v, (source_v + end_v) / 2], axis=-1) / phase_v).astype(float)


def _operating_points(setup: Setup) -> dict[int, tuple[float, float]]:
    """A replica's watts and tokens a second, at each batch that fits and is fast enough."""
    points = {}
    for batch in sorted({*setup.batches, setup.usual_batch}):
        found = roofcast.estimate(
            setup.model,
            tp=setup.tp,
            batch=batch,
            input_tokens=setup.input_tokens,
            output_tokens=setup.output_tokens,
            **setup.gpu_options,
        )
        if found.fits and found.tpot_ms <= setup.tpot_ms:
            points[batch] = (found.power_w, found.output_tokens_per_s)
    if setup.usual_batch not in points:
        raise roofcast.InputError("usual_batch does not fit, or misses tpot_ms. Lower it.")
    return points


def run(setup: Setup) -> dict[str, Any]:
    points = _operating_points(setup)
    power_w, tokens_per_s = np.array(list(points.values())).T
    replicas = setup.gpus // setup.tp * np.linspace(1, setup.last_share, setup.duration_s)
    centre_w = np.outer(replicas, power_w) + 1e3 * (setup.base_kw + setup.training_kw)
    by_batch_pu, (low, high) = voltages_pu(setup, centre_w), setup.limits_pu
    under, over = (np.maximum(gap, 0).sum(-1) for gap in (low - by_batch_pu, by_batch_pu - high))
    chosen = [list(points).index(setup.usual_batch)]
    for second in range(setup.duration_s - 1):  # it sees only the voltage of its present batch
        step = setup.control * np.sign(over[second, chosen[-1]] - under[second, chosen[-1]])
        chosen.append(min(max(chosen[-1] + int(step), 0), len(points) - 1))
    taken = np.arange(setup.duration_s), np.array(chosen)
    return {
        "violation_pu_s": float((under + over)[taken].sum()),
        "lowest_pu": float(by_batch_pu[taken].min()),
        "highest_pu": float(by_batch_pu[taken].max()),
        "mean_power_w": float(centre_w[taken].mean()),
        "output_tokens_per_s": float((replicas * tokens_per_s[chosen]).mean()),
        "last_batch": list(points)[chosen[-1]],
    }
