"""ScaleRL (study `scalerl`): reinforcement learning on two pools of GPUs.

Generators write rollouts, with a replica on each GPU, and trainers learn from them. The first are
timed by `estimate`, and the second by `train`.
"""

import math

from pydantic import NonNegativeInt, PositiveInt

import roofcast

from ...models.base.errors import InputError
from .. import Figures, ServingSetup


class Setup(ServingSetup):
    """Generators may be `steps_ahead` of the trainers. At 0, the two pools take turns."""

    generators: PositiveInt
    trainers: PositiveInt
    steps: PositiveInt
    rollouts: PositiveInt  # in a step
    steps_ahead: NonNegativeInt = 0


def _generating(setup: Setup) -> tuple[float, float]:
    """Return a step's seconds and joules. Rollouts run in equal waves that fill the KV cache."""
    most_sequences = roofcast.memory(
        engine="vllm", context=setup.input_tokens + setup.output_tokens, **setup.options
    ).max_concurrency
    if not most_sequences:
        raise InputError("No rollout fits on one generator. Use a larger GPU or a smaller model.")
    steps = max(setup.steps_ahead, 1)
    each = math.ceil(steps * setup.rollouts / setup.generators)
    waves = math.ceil(each / most_sequences)
    wave = roofcast.estimate(batch=math.ceil(each / waves), **setup.request_options)
    time_s = waves / steps * (wave.ttft_ms + (setup.output_tokens - 1) * wave.tpot_ms) / 1e3
    return time_s, time_s * wave.power_w * setup.generators


def run(setup: Setup) -> Figures:
    """Return the time of a step, and the GPU-hours and energy of the whole run."""
    generating_s, generating_j = _generating(setup)
    trainer = setup.train(
        "Raise trainers.",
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
    )
    training_s = trainer.step_s
    step_s = max(generating_s, training_s) if setup.steps_ahead else generating_s + training_s
    return {
        "generating_s": generating_s,
        "training_s": training_s,
        "step_s": step_s,
        "gpu_hours": setup.steps * step_s * (setup.generators + setup.trainers) / 3600,
        "working_energy_kwh": setup.steps * (generating_j + training_s * trainer.power_w) / 3.6e6,
        "bound_by": "generators" if generating_s > training_s else "trainers",
    }
