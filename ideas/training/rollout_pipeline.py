"""Reinforcement learning on two pools: one writes rollouts, and the other trains on them."""

import math
from dataclasses import dataclass

from pydantic import NonNegativeInt, PositiveInt

import roofcast

from ...models.base.errors import InputError
from .. import OnGpu


@dataclass(frozen=True, kw_only=True)
class Setup(OnGpu):
    """Generators hold a replica each, and may be `steps_ahead` of the trainers; at 0 they wait."""

    model: str
    generators: PositiveInt
    trainers: PositiveInt
    steps: PositiveInt
    rollouts: PositiveInt  # in a step
    input_tokens: PositiveInt
    output_tokens: PositiveInt
    steps_ahead: NonNegativeInt = 0


def _generating(setup: Setup) -> tuple[float, float]:
    """A step's seconds and joules. Rollouts run in equal waves, as large as the cache allows."""
    room = roofcast.memory(
        setup.model,
        engine="vllm",
        context=setup.input_tokens + setup.output_tokens,
        **setup.gpu_options,
    ).max_concurrency
    if not room:
        raise InputError("No rollout fits on one generator. Use a larger GPU or a smaller model.")
    steps = max(setup.steps_ahead, 1)
    each = math.ceil(steps * setup.rollouts / setup.generators)
    waves = math.ceil(each / room)
    wave = roofcast.estimate(
        setup.model,
        batch=math.ceil(each / waves),
        input_tokens=setup.input_tokens,
        output_tokens=setup.output_tokens,
        **setup.gpu_options,
    )
    time_s = waves / steps * (wave.ttft_ms + (setup.output_tokens - 1) * wave.tpot_ms) / 1e3
    return time_s, time_s * wave.power_w * setup.generators


def _training(setup: Setup) -> tuple[float, float]:
    plan = roofcast.train(
        setup.model,
        gpus=setup.trainers,
        seq_len=setup.input_tokens + setup.output_tokens,
        global_batch=setup.rollouts,
        micro_batch=1,
        framework="generic",
        loss="fused_linear",
        fused_ops=True,
        zero=3,
        shard_group=setup.trainers,
        recompute="full",
        offload="none",
        **setup.gpu_options,
    )
    if not plan.options:
        raise InputError(plan.message or "No layout fits the trainers.")
    best = plan.options[0]
    return best.step_s, best.step_s * best.power_w


def run(setup: Setup) -> dict[str, float | str]:
    (generating_s, generating_j), (training_s, training_j) = _generating(setup), _training(setup)
    step_s = max(generating_s, training_s) if setup.steps_ahead else generating_s + training_s
    return {
        "generating_s": generating_s,
        "training_s": training_s,
        "step_s": step_s,
        "gpu_hours": setup.steps * step_s * (setup.generators + setup.trainers) / 3600,
        "working_energy_kwh": setup.steps * (generating_j + training_j) / 3.6e6,
        "bound_by": "generators" if generating_s > training_s else "trainers",
    }
