"""Full training of weights that are stored in a few bits, and rounded back after each update."""

from dataclasses import dataclass

from pydantic import PositiveInt

import roofcast

from ...models.base.dtypes import LAYER_ROLES
from ...models.checkpoints.catalogue import load_model
from ...models.training.job import Training
from .. import OnGpu


@dataclass(frozen=True, kw_only=True)
class Setup(OnGpu):
    model: str
    weight_dtype: str
    seq_len: PositiveInt
    micro_batch: PositiveInt = 1
    optimizer_rank: PositiveInt | None = None


def run(setup: Setup) -> dict[str, float]:
    """Pure 16-bit training that updates in the backward pass, but for the weights' own bytes."""
    wide = roofcast.memory(
        setup.model,
        train="full",
        framework="transformers",
        seq_len=setup.seq_len,
        micro_batch=setup.micro_batch,
        optimizer_rank=setup.optimizer_rank,
        optimizer_in_backward=True,
        **setup.gpu_options,
    )
    stored = roofcast.memory(
        setup.model, weight_dtype=setup.weight_dtype, context=setup.seq_len, **setup.gpu_options
    )
    expanded_bytes = 0
    if stored.weights_bytes < wide.weights_bytes:  # one matrix at a time, for its products
        blocks = load_model(setup.model).blocks
        matrices = [m for block, _ in blocks for m in Training().matrices(block)]
        expanded_bytes = 2 * max(m.inputs * m.outputs for m in matrices if m.role in LAYER_ROLES)
    return {
        "peak_bytes": wide.peak_bytes - wide.weights_bytes + stored.weights_bytes + expanded_bytes,
        "weights_bytes": stored.weights_bytes,
        "optimizer_bytes": wide.optimizer_bytes or 0,
    }
