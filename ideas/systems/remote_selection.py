"""The memory processing pipeline (study `memory-pipeline`): sparse attention with an FPGA's help.

For each decoded token, an index with one key for each KV block and head is scored, and attention
reads only the best blocks. The GPU's scoring comes from `bound`. The second device's comes from its
clock and its width, as in the indexer kernel of the paper's code.
"""

from pydantic import NonNegativeFloat, PositiveFloat

import roofcast

from ...models.llm.attention import Attention
from .. import Count, Figures, ModelSetup, gemm_row, rowwise_row

_TOP_K_PASSES = 4  # a radix selection on 32-bit scores, a byte at a time


class Setup(ModelSetup):
    """One sequence of `context` tokens, of which attention reads `budget_tokens`."""

    context: Count
    block_tokens: Count
    budget_tokens: Count
    on_second_device: bool
    # The rest describe that device, which holds the index on its chip.
    clock_mhz: PositiveFloat
    products_per_cycle: PositiveFloat  # scalar multiplications
    scores_per_cycle: PositiveFloat
    round_trip_us: NonNegativeFloat


def _on_gpu_us(setup: Setup, block: Attention, keys: int) -> float:
    """Return the time of one layer's scoring, softmax and top-k on the GPU."""
    heads = block.kv_heads
    kernels = [
        gemm_row(1, block.head_dim, keys, batch=heads) | {"dtype": "fp16"},
        rowwise_row("softmax", heads, keys),
        rowwise_row("relu", heads, keys, calls=_TOP_K_PASSES),
    ]
    return setup.bound(kernels).estimated_us


def _on_second_device_us(setup: Setup, block: Attention, keys: int) -> float:
    """Return one layer's time. Scores stream into the top-k, so the slower of the two bounds it."""
    each_cycles = max(block.head_dim / setup.products_per_cycle, 1 / setup.scores_per_cycle)
    return setup.round_trip_us + block.kv_heads * keys * each_cycles / setup.clock_mhz


def run(setup: Setup) -> Figures:
    """Return the time for each output token, and the selection's part of it."""
    model = setup.architecture
    layers = [(block, n) for block, n in model.blocks if isinstance(block, Attention)]
    if not layers:
        raise roofcast.InputError(
            f"{model.name} has no keys for each head to index. Use another model."
        )
    keys = -(-setup.context // setup.block_tokens)
    select_us = _on_second_device_us if setup.on_second_device else _on_gpu_us
    selection_ms = sum(n * select_us(setup, block, keys) for block, n in layers) / 1e3
    rest = roofcast.estimate(
        input_tokens=min(setup.budget_tokens, setup.context), output_tokens=2, **setup.options
    )
    return {
        "tpot_ms": (rest.tpot_ms or 0) + selection_ms,
        "selection_ms": selection_ms,
        "bound_by": rest.bound_by if (rest.tpot_ms or 0) > selection_ms else "selection",
    }
