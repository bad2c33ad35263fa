"""The neural graphics processing cluster (study `ngpc`): fixed-function engines beside a GPU.

A query of a neural field looks up a multi-resolution hash grid, and then runs a small MLP. The
default sizes are those of tiny-cuda-nn's hash configuration. By Amdahl's law, the kernels that stay
on the GPU bound the gain.
"""

from typing import Annotated

from pydantic import Field, PositiveFloat

from ...estimators.graphs.kernels import COMPUTE, graph_pricer
from ...estimators.kernel import constants
from ...models.base.ops import Gemm
from .. import Count, Figures, GpuSetup, bottleneck

_QUERIES = 2**20  # in one kernel, enough to fill any GPU
_SECTOR_BYTES = 32  # the least that a GPU reads at a random place
_ENTRY_BYTES = 4  # two 16-bit features
_NEURONS = 64
_LEVELS = 16  # of the hash grid, each with a table of its own
_ENGINE_HZ = 1e9


class Setup(GpuSetup):
    """The engines, the neural field, and the other kernels of a frame."""

    engines: Count
    dimensions: Annotated[int, Field(ge=1, le=4)] = 3
    table_entries: Count = 2**19
    mlp_layers: Count
    other_share: Annotated[float, Field(gt=0, lt=1)]  # of a frame's time on the plain GPU
    other_speedup: PositiveFloat = 1


def run(setup: Setup) -> Figures:
    """Return the times of one query. The GPU runs the other kernels while the engines work.

    An engine reads one corner on every level in a cycle, and beside that computes one layer.
    """
    device = setup.device
    corners = 2**setup.dimensions  # of a grid cell, which a query interpolates
    copy = constants.kernel_constants(setup.constants, "map/fp32", device)
    hits = min(device.l2_bytes / (setup.table_entries * _ENTRY_BYTES), 1)  # in L2, level by level
    sector_s = _SECTOR_BYTES / (device.bytes_per_s * copy.memory) * (1 - hits + hits / copy.cache)
    encoding_s = _LEVELS * corners * sector_s
    # A fused MLP keeps its layers' outputs on the chip, so it is like one GEMM with a longer k.
    layers = Gemm("mlp", "fp16", _QUERIES, _NEURONS * setup.mlp_layers, _NEURONS)
    priced = graph_pricer(device, setup.constants)(layers)
    mlp_s = max(float(priced[COMPUTE]), layers.flops / device.flops_per_s("fp16")) / _QUERIES
    plain_s = float(encoding_s + mlp_s) / (1 - setup.other_share)
    times_s = {
        "engines": max(corners, setup.mlp_layers) / (setup.engines * _ENGINE_HZ),
        "other kernels": plain_s * setup.other_share / setup.other_speedup,
    }
    return {
        "plain_ns": 1e9 * plain_s,
        "query_ns": 1e9 * max(times_s.values()),
        "other_ns": 1e9 * times_s["other kernels"],
        "bound_by": bottleneck(times_s),
    }
