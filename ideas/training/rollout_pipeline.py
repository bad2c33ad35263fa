"""ScaleRL (study `scalerl`): reinforcement learning on two pools of GPUs.

Generators write rollouts, with a replica on each GPU, and trainers learn from them. `train` times
both. Generators that are several steps ahead work on all those steps' rollouts as one batch.
"""

from pydantic import NonNegativeInt

from .. import Count, Figures, ServingSetup


class Setup(ServingSetup):
    """Generators may be `steps_ahead` of the trainers. At 0, the two pools take turns."""

    generators: Count
    trainers: Count
    steps: Count
    rollouts: Count  # in a step
    steps_ahead: NonNegativeInt = 0


def run(setup: Setup) -> Figures:
    """Return the two stages of a step, and the GPU-hours of the whole run."""
    steps = max(setup.steps_ahead, 1)
    option = setup.train(
        "Raise trainers, or use a larger GPU.",
        objective="grpo",
        reference="none",
        old_log_probs=False,
        num_generations=1,
        gpus=setup.generators + setup.trainers,
        rollout_gpus=setup.generators,
        rollout_tp=1,
        rollout_async=setup.steps_ahead > 0,
        rollout_batch=steps * setup.rollouts,
        seq_len=setup.input_tokens + setup.output_tokens,
        completion_tokens=setup.output_tokens,
        mean_completion_tokens=setup.output_tokens,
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
    assert option.rollout
    phase_s = {name: time_s / steps for name, time_s in option.rollout.phase_s.items()}
    return {
        "generating_s": phase_s["generation"],
        "training_s": phase_s["update"],
        "syncing_s": phase_s["weight_sync"],
        "gpu_hours": setup.steps * option.step_s * option.gpus / 3600,
        "bound_by": "generators" if phase_s["generation"] > phase_s["update"] else "trainers",
    }
