"""ScaleRL (study `scalerl`): reinforcement learning on two pools of GPUs.

Generators write rollouts, with a replica on each GPU, and trainers learn from them. The first are
timed by `estimate`, and the second by `train`.
"""

import math

from pydantic import NonNegativeInt

import roofcast

from .. import Count, Figures, ServingSetup


class Setup(ServingSetup):
    """Generators may be `steps_ahead` of the trainers. At 0, the two pools take turns."""

    generators: Count
    trainers: Count
    steps: Count
    rollouts: Count  # in a step
    steps_ahead: NonNegativeInt = 0


def _generating_s(setup: Setup) -> float:
    """Return a step's seconds. Rollouts run in equal waves that fill the KV cache."""
    most_sequences = roofcast.memory(
        engine="vllm", context=setup.input_tokens + setup.output_tokens, **setup.options
    ).max_concurrency
    if not most_sequences:
        raise roofcast.InputError(
            "No rollout fits on one generator. Use a larger GPU or a smaller model."
        )
    steps = max(setup.steps_ahead, 1)
    each = math.ceil(steps * setup.rollouts / setup.generators)
    waves = math.ceil(each / most_sequences)
    wave = roofcast.estimate(batch=math.ceil(each / waves), **setup.request_options)
    return waves / steps * (wave.ttft_ms + (setup.output_tokens - 1) * (wave.tpot_ms or 0)) / 1e3


def run(setup: Setup) -> Figures:
    """Return the two stages of a step, and the GPU-hours of the whole run."""
    generating_s = _generating_s(setup)
    training_s = setup.train(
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
    ).step_s
    step_s = max(generating_s, training_s) if setup.steps_ahead else generating_s + training_s
    return {
        "generating_s": generating_s,
        "training_s": training_s,
        "gpu_hours": setup.steps * step_s * (setup.generators + setup.trainers) / 3600,
        "bound_by": "generators" if generating_s > training_s else "trainers",
    }
