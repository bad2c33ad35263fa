"""APOLLO (study `apollo`): full training of weights that are stored in a few bits.

The weights are rounded back after each update. The peak is that of pure 16-bit training from
`memory`, with the optimizer in the backward pass, and with the weights' own bytes exchanged.
"""

import roofcast

from ...models.base.dtypes import LAYER_ROLES
from ...models.llm.blocks import SINGLE_GPU
from .. import Count, Figures, ModelSetup


class Setup(ModelSetup):
    """`optimizer_rank` is the rank of the projection whose moments are kept."""

    weight_dtype: str
    seq_len: Count
    micro_batch: Count = 1
    optimizer_rank: Count | None = None


def run(setup: Setup) -> Figures:
    """Return the peak memory, and the optimizer's part of it."""
    wide = roofcast.memory(
        train="full",
        framework="transformers",
        seq_len=setup.seq_len,
        micro_batch=setup.micro_batch,
        optimizer_rank=setup.optimizer_rank,
        optimizer_in_backward=True,
        **setup.options,
    )
    stored = roofcast.memory(
        weight_dtype=setup.weight_dtype, context=setup.seq_len, **setup.options
    )
    expanded_bytes = 0
    if stored.weights_bytes < wide.weights_bytes:  # one matrix at a time is dequantised
        blocks = setup.architecture.blocks
        matrices = [m for block, _ in blocks for m in block.matrices(SINGLE_GPU)]
        expanded_bytes = 2 * max(m.inputs * m.outputs for m in matrices if m.role in LAYER_ROLES)
    return {
        "peak_bytes": wide.peak_bytes - wide.weights_bytes + stored.weights_bytes + expanded_bytes,
        "optimizer_bytes": wide.optimizer_bytes or 0,
    }
