"""Horizon-LM and MegaTrain (studies `horizon-lm` and `megatrain`): recomputation at two levels.

Layers stream from the host through one GPU, which keeps only the input of each block of layers.
Going back, a block runs again to restore its layers' inputs, and each layer a third time to restore
what its gradients need. This is `train` with full recomputation, and one more forward pass.
"""

import math
from typing import Any

from pydantic import PositiveFloat

import roofcast

from ...estimators.training.activations import RESIDENT_LAYERS
from ...models.base.units import gib
from ...models.hardware.tiers import port_bytes_per_s
from .. import Count, Figures, ModelSetup

_STREAMED = "optimizer+gradients+weights"
_ROOMY = 100  # times the GPU's memory, for runs that are only timed


class Setup(ModelSetup):
    """A job on one GPU and a host of 1.5 TiB. Its blocks have `checkpoint_every_layers` layers."""

    seq_len: Count
    batch: Count
    checkpoint_every_layers: Count = 4
    scale_host_link: PositiveFloat = 1


def kept_inputs(layers: int, every: int) -> int:
    """Return the most layer inputs alive at once: each block's, and those inside one block."""
    blocks = math.ceil(layers / every)
    last = layers - (blocks - 1) * every
    return max(blocks + last - 1, (blocks > 1) * (blocks + every - 2))


def run(setup: Setup) -> Figures:
    """Return the time of a step, and the memory that it takes on the GPU and on the host."""
    model = setup.architecture
    tokens = setup.batch * setup.seq_len
    job: dict[str, Any] = {
        "seq_len": setup.seq_len,
        "micro_batch": setup.batch,
        "global_batch": setup.batch,
        "framework": "transformers",
        "patched": True,
        "loss": "chunked",
        "fused_ops": False,
        "zero": 0,
        "master_weights": "none",
        "optimizer_state": "fp32",
    }
    # The peak is that of a job that offloads its layer inputs, plus those that this one keeps.
    bare = roofcast.memory(
        train="full", recompute="full", offload=f"{_STREAMED}+activations", **job, **setup.options
    ).to_dict()
    inputs = kept_inputs(model.layers, setup.checkpoint_every_layers) - RESIDENT_LAYERS
    inputs_bytes = inputs * tokens * model.embedding.hidden * 2
    if (least_bytes := bare["peak_bytes_low"] + inputs_bytes) > bare["capacity_bytes"]:
        raise roofcast.InputError(
            f"It needs at least {gib(least_bytes)} on a GPU of {gib(bare['capacity_bytes'])}. "
            "Lower batch."
        )

    twice, once = (
        setup.train(
            "Use a smaller model, or lower batch.",
            gpus=1,
            recompute=recompute,
            offload=_STREAMED,
            host_memory="1536GiB",
            scale_host_link=setup.scale_host_link,
            scale_memory=_ROOMY,
            **job,
        )
        for recompute in ("full", "none")
    )
    kernels = ("products", "attention", "other_kernels")
    forward_s = sum(twice.time_s[kind] - once.time_s[kind] for kind in kernels)
    layers_bytes = 2 * sum(count * block.parameters for block, count in model.blocks)
    port = port_bytes_per_s(setup.device, "host") * setup.scale_host_link
    # The extra pass needs the layers' weights once more.
    restoring_s = max(forward_s, layers_bytes / port) * (setup.checkpoint_every_layers > 1)
    step_s = twice.step_s + restoring_s
    return {
        "step_s": step_s,
        "tokens_per_s": tokens / step_s,
        "restoring_s": restoring_s,
        "offload_s": twice.time_s["offload"],
        "peak_bytes": bare["peak_bytes"] + inputs_bytes,
        "host_bytes": twice.host_bytes,
        "bound_by": twice.bound_by,
        "certainty": {
            "basis": twice.certainty.basis,
            "unchecked": ["offloaded state", "nested recomputation"],
        },
    }
