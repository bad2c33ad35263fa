"""The parts of a serving step at a few sizes, for one model, device and layout."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...models.base.ops import Counts, Elementwise, Floats
from ...models.llm.architecture import CountedOps
from ...models.records.calibration import Calibration
from ...models.serving.engine_config import EngineConfig
from ...models.serving.placement import MIN_TOKENS_TO_FETCH
from ..kernel.parts import KERNELS, RESOURCES, WIDTH, Pricer, at_peaks_s, by_kind

# Dense where tiles and waves show, and sparse where time is linear.
SIZES = np.unique(
    np.concatenate(
        [
            np.arange(1, 65),
            np.arange(72, 513, 8),
            np.arange(576, 4097, 64),
            2 ** np.arange(12.25, 26.1, 0.25),
        ]
    ).round()
)
FEWEST_TOKENS_TO_SPLIT = 32  # a smaller step is not cut into nano-batches
_USUAL_CONTEXT = 4096  # at which the slope of attention is taken, where no window gives a knot
# A prompt's slope is taken over any context there is. Carried past where it was taken, it would
# turn a GPU's gain at a short context into a loss at a long one.
_LONGEST_CONTEXT = 2**22
_SHARING_PROMPTS = 64.0  # a step's prompts share waves, so each is priced as one of many


class AttentionCost(NamedTuple):
    """Linear in a sequence's cached tokens between the server's knots."""

    base: Floats
    slopes: list[Floats]  # for each token before the first knot, the second, ... and after all


def attending(
    server: EngineConfig, cost: Callable[[float], Floats], sequences: Counts = 1, reach: int = 0
) -> AttentionCost:
    """`cost` is that of `sequences` of one length. The last slope spans at least `reach`."""
    knots = server.knots
    lengths = [0, *knots, max(2 * knots[-1] if knots else _USUAL_CONTEXT, reach)]
    points = [(length, cost(float(length))) for length in lengths]
    slopes = [
        (after - before) / ((end - start) * sequences)
        for (start, before), (end, after) in itertools.pairwise(points)
    ]
    return AttentionCost(points[0][1], slopes)


class StepTables:
    """Parts at each of `SIZES`. Batch limits play no role."""

    def __init__(self, server: EngineConfig, calibration: Calibration) -> None:
        pricer = Pricer(server.device, calibration, server.engine, server.throttle)

        def table(operators: Callable[[Counts], CountedOps], ranks: int = 1) -> Floats:
            """Each nano-batch reads the weights again."""
            splits = server.mechanisms.parallelism.nano_batches
            pieces = np.where(ranks * FEWEST_TOKENS_TO_SPLIT <= SIZES, splits, 1)
            return pricer.total(operators(SIZES / pieces)) * pieces[:, None]

        self.by_tokens = table(server.token_operators)
        self.by_all_tokens = table(server.cross_dp_operators, server.parallel.dp)
        self.by_outputs = pricer.total(server.sampling_operators(SIZES))
        if server.mechanisms.placement.computes("weights"):
            on_gpu = np.where(SIZES < MIN_TOKENS_TO_FETCH, 1 - server.offloaded.dense_share, 1)
            self.by_tokens *= np.maximum(on_gpu, 1 / server.architecture.layers)[:, None]

        def attention(batch: Counts, new: Counts | None, reach: int = 0) -> AttentionCost:
            def cost(prefix: float) -> Floats:
                parts = pricer.total(server.attention_operators(batch, new, prefix))
                return parts + np.zeros((len(SIZES), 1))

            return attending(server, cost, np.asarray(batch)[..., None], reach)

        self.decode = attention(SIZES, None)
        last = self.decode.slopes[-1]  # which is carried far past where it was taken
        pricer.at_least(last, at_peaks_s(last))
        shared = attention(_SHARING_PROMPTS, SIZES, _LONGEST_CONTEXT)
        is_launch = np.arange(WIDTH) == KERNELS
        by_kind(is_launch)[:, RESOURCES.index("launch")] = True
        self.prefill_launch = shared.base[0] * is_launch
        self.prefill = shared._replace(base=shared.base * ~is_launch / _SHARING_PROMPTS)
        reading = Elementwise("adapter", "int8", float(server.adapter_bytes))
        self.adapter = pricer.total([(reading, 1)] * server.has_adapters) * ~is_launch


def at(table: Floats, sizes: Floats) -> Floats:
    """Rows of parts for any sizes. A size of 0 costs nothing."""
    right = np.clip(np.searchsorted(SIZES, sizes), 1, len(SIZES) - 1)
    share = ((sizes - SIZES[right - 1]) / (SIZES[right] - SIZES[right - 1]))[:, None]
    rows: Floats = table[right - 1] * (1 - share) + table[right] * share
    return rows * (sizes > 0)[:, None]
