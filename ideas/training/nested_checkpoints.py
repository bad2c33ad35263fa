"""Layers stream from the host through one GPU, which keeps only every so many layers' input.

Going back, a block runs again to restore its layers' inputs, and each layer a third time to
restore what its gradients need.
"""

import math
from dataclasses import dataclass
from typing import Any

from pydantic import PositiveFloat, PositiveInt

import roofcast

from ...models.base.errors import InputError
from ...models.base.units import gib
from ...models.checkpoints.catalogue import load_model
from ...models.hardware.tiers import port_bytes_per_s
from .. import OnGpu

_STREAMED = "optimizer+gradients+weights"
_ROOMY = 100  # times the GPU's memory, for runs that are only timed
_INPUTS_IN_TRANSIT = 2  # that `memory` counts when activations are offloaded


@dataclass(frozen=True, kw_only=True)
class Setup(OnGpu):
    model: str
    seq_len: PositiveInt
    batch: PositiveInt
    checkpoint_every_layers: PositiveInt = 4
    host_memory: str = "1536GiB"
    scale_host_link: PositiveFloat = 1


def kept_inputs(layers: int, every: int) -> int:
    """The most at once: each block's input, and the other inputs of the block being restored."""
    blocks = math.ceil(layers / every)
    last = layers - (blocks - 1) * every
    return max(blocks + last - 1, (blocks > 1) * (blocks + every - 2))


def run(setup: Setup) -> dict[str, Any]:
    model, tokens = load_model(setup.model), setup.batch * setup.seq_len
    job: dict[str, Any] = setup.gpu_options | {"seq_len": setup.seq_len}
    job |= {"micro_batch": setup.batch, "global_batch": setup.batch}
    job |= {"framework": "transformers", "loss": "chunked", "fused_ops": False, "zero": 0}
    job |= {"master_weights": "none", "optimizer_state": "fp32", "patched": True}

    bare = roofcast.memory(
        setup.model, train="full", recompute="full", offload=f"{_STREAMED}+activations", **job
    ).to_dict()
    inputs = kept_inputs(model.layers, setup.checkpoint_every_layers) - _INPUTS_IN_TRANSIT
    inputs_bytes = inputs * tokens * model.embedding.hidden * 2
    if (least_bytes := bare["peak_bytes_low"] + inputs_bytes) > bare["capacity_bytes"]:
        raise InputError(
            f"It needs at least {gib(least_bytes)} on a GPU of {gib(bare['capacity_bytes'])}. "
            "Lower batch."
        )

    def timed(recompute: str) -> dict[str, Any]:
        plan = roofcast.train(
            setup.model,
            gpus=1,
            recompute=recompute,
            offload=_STREAMED,
            host_memory=setup.host_memory,
            scale_host_link=setup.scale_host_link,
            scale_memory=_ROOMY,
            **job,
        )
        if not plan.options:
            raise InputError(f"{plan.message} Raise host_memory, or lower batch.")
        return dict(plan.to_dict()["options"][0])

    twice, once = timed("full"), timed("none")
    kernels = ("products", "attention", "other_kernels")
    forward_s = sum(twice["time_s"][kind] - once["time_s"][kind] for kind in kernels)
    layers_bytes = 2 * sum(count * block.parameters for block, count in model.blocks)
    port = port_bytes_per_s(setup.device, "host") * setup.scale_host_link
    restoring_s = max(forward_s, layers_bytes / port) * (setup.checkpoint_every_layers > 1)
    step_s = twice["step_s"] + restoring_s
    return {
        "step_s": step_s,
        "tokens_per_s": tokens / step_s,
        "restoring_s": restoring_s,
        "offload_s": twice["time_s"]["offload"],
        "peak_bytes": bare["peak_bytes"] + inputs_bytes,
        "host_bytes": twice["host_bytes"],
        "bound_by": twice["bound_by"],
        "certainty": {
            "basis": twice["certainty"]["basis"],
            "unchecked": ["offloaded state", "nested recomputation"],
        },
    }
