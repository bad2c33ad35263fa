"""4-bit weights that are expanded to 16 bits in memory before every GEMM.

The study `quantisation-t4` uses it.
"""

from typing import Literal

import roofcast

from ...models.base.dtypes import LAYER_ROLES
from ...models.llm.blocks import SINGLE_GPU
from .. import Figures, ServingSetup

# The bytes that each kernel reads and writes, for one weight.
_UNPACK = (0.5 + 4, 4 + 1, 1 + 1)  # These shift to 32 bits, narrow to 8, and mask.
PASSES = {
    "none": (),
    "one_kernel": (0.5 + 2,),
    "broadcast": (*_UNPACK, 1 + 1, 1 + 2),  # Then it subtracts the zero point, and scales.
    "gathered": (*_UNPACK, 1, 2, 2 + 1, 3 + 2),  # Both are first gathered for each weight.
}
_BYTES_PER_RELU_VALUE = 4


class Setup(ServingSetup):
    """One request to a dense model. With `expansion` "none", its weights are kept in 16 bits."""

    expansion: Literal["none", "one_kernel", "broadcast", "gathered"]


def _passes(setup: Setup) -> list[dict[str, object]]:
    """List the expansion's kernels, each as a ReLU that moves as many bytes."""
    model = setup.architecture
    if model.experts:
        raise roofcast.InputError(
            f"{model.name} has experts, which are not priced here. Use a dense model."
        )
    return [
        {"op": "relu", "dtype": "fp16", "calls": layers, "m": matrix.inputs}
        | {"n": max(round(matrix.outputs * moved_bytes / _BYTES_PER_RELU_VALUE), 1)}
        for block, layers in model.blocks
        for matrix in block.matrices(SINGLE_GPU)
        if matrix.role in LAYER_ROLES
        for moved_bytes in PASSES[setup.expansion]
    ]


def run(setup: Setup) -> Figures:
    """Return the time of a decode step. The expansion first fills the GPU's wait for the host."""
    plain = roofcast.estimate(**setup.request_options, engine="transformers", weight_dtype="fp16")
    passes = _passes(setup)
    expansion_ms = setup.bound(passes).estimated_us / 1e3 if passes else 0.0
    idle_ms = sum(o.time_ms for o in plain.operators if (o.phase, o.name) == ("decode", "host"))
    held = roofcast.memory(
        **setup.options,
        context=setup.input_tokens + setup.output_tokens,
        weight_dtype="int4" if passes else "fp16",
    )
    return {
        "tpot_ms": (plain.tpot_ms or 0) + max(expansion_ms - idle_ms, 0),
        "expansion_ms": expansion_ms,
        "peak_bytes": held.peak_bytes,
        "bound_by": "memory" if expansion_ms > idle_ms else plain.bound_by,
    }
