"""Sparse attention whose blocks are scored and chosen on the GPU, or on a second device."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, PositiveFloat

import roofcast

from ...models.base.errors import InputError
from ...models.checkpoints.catalogue import load_model
from ...models.llm.blocks import Attention
from .. import OnGpu

Tokens = Annotated[int, Field(ge=1, le=2**24)]

_TOP_K_PASSES = 4  # a radix selection on 32-bit scores, a byte at a time


@dataclass(frozen=True, kw_only=True)
class Setup(OnGpu):
    """One sequence. The index has a key for each block and KV head."""

    model: str
    context: Tokens
    block_tokens: Tokens
    budget_tokens: Tokens
    on_second_device: bool
    clock_mhz: PositiveFloat  # from here on, of that device, which has the index on its chip
    products_per_cycle: PositiveFloat
    scores_per_cycle: PositiveFloat
    round_trip_us: NonNegativeFloat


def _on_gpu_us(setup: Setup, block: Attention, keys: int) -> float:
    heads = block.kv_heads
    scores = {"dtype": "fp32", "m": heads, "n": keys}
    kernels = [
        {"op": "gemm", "dtype": "fp16", "batch": heads, "m": 1, "k": block.head_dim, "n": keys},
        {"op": "softmax", **scores},
        {"op": "relu", "calls": _TOP_K_PASSES, **scores},
    ]
    return setup.bound(kernels).estimated_us


def _on_second_device_us(setup: Setup, block: Attention, keys: int) -> float:
    """Scores stream into the selection, so the slower of the two sets the pace."""
    each_cycles = max(block.head_dim / setup.products_per_cycle, 1 / setup.scores_per_cycle)
    return setup.round_trip_us + block.kv_heads * keys * each_cycles / setup.clock_mhz


def run(setup: Setup) -> dict[str, Any]:
    model = load_model(setup.model)
    layers = [(block, n) for block, n in model.blocks if isinstance(block, Attention)]
    if not layers:
        raise InputError(f"{model.name} has no keys for each head to index. Use another model.")
    keys = -(-setup.context // setup.block_tokens)
    select_us = _on_second_device_us if setup.on_second_device else _on_gpu_us
    selection_ms = sum(n * select_us(setup, block, keys) for block, n in layers) / 1e3
    rest = roofcast.estimate(
        setup.model,
        input_tokens=min(setup.budget_tokens, setup.context),
        output_tokens=2,
        **setup.gpu_options,
    )
    return {
        "tpot_ms": rest.tpot_ms + selection_ms,
        "selection_ms": selection_ms,
        "bound_by": rest.bound_by if rest.tpot_ms > selection_ms else "selection",
    }
