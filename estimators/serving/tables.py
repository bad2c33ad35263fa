"""The parts of a serving step at a range of sizes, for one model, device and layout.

A step's cost separates into terms that each depend on one size: the GEMMs on its tokens, sampling
on its outputs, and attention on its decodes or on a chunk's tokens. Attention is also linear in
the cached tokens. So a few tables cover every batch, and a step is a sum of their rows.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...models.base.ops import Counts, Elementwise, Floats
from ...models.llm.architecture import CountedOps
from ...models.records.calibration import Calibration
from ...models.serving import operators
from ...models.serving.engine_config import EngineConfig
from ...models.serving.placement import MIN_TOKENS_TO_FETCH
from ..kernel.parts import LAUNCHES, RESOURCES, WIDTH, at_peaks_s, by_kind
from .pricing import EnginePricer

# A table has a row for each size. They are dense where tiles and waves show, and sparse where
# time is linear.
SIZES = np.unique(np.r_[1:65, 72:513:8, 576:4097:64, 2 ** np.arange(12.25, 26.1, 0.25)].round())
MIN_TOKENS_TO_SPLIT = 32  # A smaller step is not cut into nano-batches.
_USUAL_CONTEXT = 4096  # Attention's slope is taken up to here, where no window sets a knot.
# A prompt's slope is taken over any context there is. Carried past where it was taken, it would
# turn a GPU's gain at a short context into a loss at a long one.
_LONGEST_CONTEXT = 2**22
_PROMPTS_SHARING_WAVES = 64.0  # A step's prompts share waves, so each is priced as one of many.


class AttentionCost(NamedTuple):
    """A cost that is piecewise linear in a sequence's cached tokens.

    The slope changes at each of `EngineConfig.knots`, such as the end of a sliding window.
    """

    base: Floats  # The cost with an empty KV cache.
    slopes: list[Floats]  # The cost of a cached token before each knot, and then after the last.


def attention_cost(
    server: EngineConfig, cost: Callable[[float], Floats], sequences: Counts = 1, reach: int = 0
) -> AttentionCost:
    """Linearise `cost`, which takes the cached tokens of each of `sequences` equal ones.

    The last slope is taken up to a context of at least `reach` tokens.
    """
    knots = server.knots
    lengths = [0, *knots, max(2 * knots[-1] if knots else _USUAL_CONTEXT, reach)]
    points = [(length, cost(float(length))) for length in lengths]
    slopes = [
        (after - before) / ((end - start) * sequences)
        for (start, before), (end, after) in pairwise(points)
    ]
    return AttentionCost(points[0][1], slopes)


class StepTables:
    """Tables of parts, as [size, part]. They hold for any limits on the batch.

    Attributes:
        by_tokens: The work that depends only on a rank's tokens, such as GEMMs and norms.
        by_all_tokens: The work that data-parallel ranks share, by the tokens of them all.
        by_outputs: The LM head and sampling, by the tokens sampled.
        decode: Attention, by the decoding sequences.
        prefill: Attention for one prompt's chunk, by its tokens, without the launches.
        prefill_launch: Those launches, as one row, since a step pays them once for all prompts.
        adapter: The reading of one more LoRA adapter, as one row.
    """

    def __init__(self, server: EngineConfig, calibration: Calibration) -> None:
        pricer = EnginePricer(server.device, calibration, server.engine, server.throttle)
        mechanisms = server.mechanisms

        def by_tokens(
            list_ops: Callable[[EngineConfig, Counts], CountedOps], ranks: int = 1
        ) -> Floats:
            """Each nano-batch is priced alone, since it reads the weights again."""
            is_split = ranks * MIN_TOKENS_TO_SPLIT <= SIZES
            pieces = np.where(is_split, mechanisms.parallelism.nano_batches, 1)
            return pricer.total(list_ops(server, SIZES / pieces)) * pieces[:, None]

        def attention(batch: Counts, new: Counts | None, reach: int = 0) -> AttentionCost:
            def cost(prefix: float) -> Floats:
                parts = pricer.total(operators.attention_operators(server, batch, new, prefix))
                return np.broadcast_to(parts, (len(SIZES), WIDTH))

            return attention_cost(server, cost, np.asarray(batch)[..., None], reach)

        self.by_tokens = by_tokens(operators.token_operators)
        self.by_all_tokens = by_tokens(operators.cross_dp_operators, server.parallel.dp)
        self.by_outputs = pricer.total(operators.sampling_operators(server, SIZES))
        if mechanisms.placement.computes("weights"):  # Small steps leave those layers to the tier.
            on_gpu = np.where(SIZES < MIN_TOKENS_TO_FETCH, 1 - server.offloaded.dense_share, 1)
            self.by_tokens *= np.maximum(on_gpu, 1 / server.architecture.layers)[:, None]

        self.decode = attention(SIZES, None)
        last_slope = self.decode.slopes[-1]
        pricer.raise_to(last_slope, at_peaks_s(last_slope))  # It is carried to any context.

        is_launch = np.arange(WIDTH) == LAUNCHES
        by_kind(is_launch)[:, RESOURCES.index("launch")] = True
        prompts = attention(_PROMPTS_SHARING_WAVES, SIZES, _LONGEST_CONTEXT)
        self.prefill_launch = prompts.base[0] * is_launch
        self.prefill = prompts._replace(base=prompts.base * ~is_launch / _PROMPTS_SHARING_WAVES)
        reading = Elementwise("adapter", "int8", float(server.adapter_bytes))
        self.adapter = pricer.total([(reading, 1)] * server.has_adapters) * ~is_launch


def interpolate(table: Floats, sizes: Counts) -> Floats:
    """Return a table's parts at any sizes. A size of 0 costs nothing."""
    right = np.clip(np.searchsorted(SIZES, sizes), 1, len(SIZES) - 1)
    share = ((sizes - SIZES[right - 1]) / (SIZES[right] - SIZES[right - 1]))[..., None]
    rows: Floats = table[right - 1] * (1 - share) + table[right] * share
    return rows * np.greater(sizes, 0)[..., None]
