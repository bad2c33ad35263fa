"""LuMamba (study `lumamba`): an encoder of many-channel signals, such as an EEG.

A plain encoder makes a token of each patch of each channel. LuMamba first pools the channels of
each moment into one token, with a few learned queries. Both are counted as GEMMs.
"""

from roofcast import InputError

from ...models.llm.attention import Attention
from ...models.llm.blocks import SINGLE_GPU
from ...models.llm.recurrent import Recurrent
from .. import Count, Figures, KernelRow, ModelSetup, gemm_row


class Setup(ModelSetup):
    """Only the model's layers are used, with attention in both directions."""

    channels: Count
    patches: Count  # of each channel
    queries: Count | None = None  # that pool the channels; without them each patch is a token


def _pooling(setup: Setup, queries: int, hidden: int) -> list[KernelRow]:
    """Return the cross-attention of each moment, whose token is the queries' outputs joined."""
    width = -(-hidden // queries)
    return [
        gemm_row(setup.patches * setup.channels, width, 2 * width),
        gemm_row(setup.patches * queries, width, width, calls=2),
        gemm_row(queries, width, setup.channels, setup.patches),
        gemm_row(queries, setup.channels, width, setup.patches),
    ]


def run(setup: Setup) -> Figures:
    """Return the FLOPs and the time of one forward pass."""
    model = setup.architecture
    tokens = setup.patches * (1 if setup.queries else setup.channels)
    rows = _pooling(setup, setup.queries, model.embedding.hidden) if setup.queries else []
    if model.experts or not any(isinstance(b, Attention | Recurrent) for b, _ in model.blocks):
        raise InputError(f"{model.name} has experts or latent attention. Name a plainer model.")
    for block, count in model.blocks:
        rows += [
            gemm_row(tokens, m.inputs, m.outputs, calls=count) for m in block.matrices(SINGLE_GPU)
        ]
        if isinstance(block, Attention):
            rows.append(gemm_row(tokens, block.head_dim, tokens, block.heads, count))
            rows.append(gemm_row(tokens, tokens, block.head_dim, block.heads, count))
    found = setup.bound(rows)
    return {"flops": found.flops, "time_ms": found.estimated_us / 1e3, "bound_by": found.bound_by}
