"""The parts of a serving step at a range of sizes, for one model, device and layout.

A step's cost separates into terms that each depend on one size: the GEMMs on its tokens, sampling
on its outputs, and attention on its decodes or on a chunk's tokens. Attention is also linear in
the cached tokens. So a few tables cover every batch, and a step is a sum of their rows.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...models.base.ops import Elementwise, FloatOrArray, Floats, Op
from ...models.hardware.devices import Device
from ...models.llm.architecture import CountedOps
from ...models.records.calibration import Calibration
from ...models.serving import operators
from ...models.serving.engine_config import EngineConfig, Throttle
from ...models.serving.engines import EngineSpec
from ...models.serving.kernels import absorbed_tokens
from ..kernel.parts import LAUNCHES, PARTS_SIZE, RESOURCES, TIMES, SparseParts, at_peaks_s, by_kind
from .pricing import EnginePricer

# A table has a row for each size. They are dense where tiles and waves show, and sparse where
# time is linear.
SIZES = np.r_[1:65, 72:513:8, 576:4097:64, 2 ** np.arange(12.25, 26.1, 0.25)].round()
_INNER_SIZES, _GAPS = SIZES[1:-1], np.diff(SIZES)
MIN_TOKENS_TO_SPLIT = 32  # A smaller step is not cut into nano-batches.
_USUAL_CONTEXT = 4096  # Attention's slope is taken up to here, where no window sets a knot.
# The prefill slope is measured over the longest context, because extrapolating the slope of a
# short one can make a faster GPU look slower.
_LONGEST_CONTEXT = 2**22
_MIXED_DECODES = 64.0  # `StepTables.mixed_decode` is priced at this batch.
_PROMPTS_SHARING_WAVES = 64.0  # A step's prompts share waves, so each is priced as one of many.
_KEPT_PRICERS = 64
_KEPT_OPERATORS = 256  # for each pricer, at about 15 kB each
_IS_LAUNCH = np.arange(PARTS_SIZE) == LAUNCHES
by_kind(_IS_LAUNCH)[:, RESOURCES.index("launch")] = True


class AttentionCost(NamedTuple):
    """A cost that is piecewise linear in a sequence's cached tokens.

    The slope changes at each of `EngineConfig.knots`, such as the end of a sliding window.
    """

    base: Floats  # The cost with an empty KV cache.
    slopes: list[Floats]  # The cost of a cached token before each knot, and then after the last.


_AttentionTables = tuple[AttentionCost, Floats, AttentionCost, Floats]  # as `StepTables` lists them


def attention_cost(
    config: EngineConfig,
    cost: Callable[[float], Floats],
    sequences: FloatOrArray = 1,
    reach: int = 0,
) -> AttentionCost:
    """Linearise `cost`, which takes the cached tokens of each of `sequences` equal ones.

    The last slope is taken up to a context of at least `reach` tokens.
    """
    knots = config.knots
    lengths = [0, *knots, max(2 * knots[-1] if knots else _USUAL_CONTEXT, reach)]
    points = [(length, cost(float(length))) for length in lengths]
    slopes = []
    for (start, before), (end, after) in pairwise(points):
        slopes.append(after - before)
        slopes[-1] /= (end - start) * sequences
    return AttentionCost(points[0][1], slopes)


class _SharedPricer(EnginePricer):
    """Prices each operator once, since the layouts of a search have most of theirs in common."""

    def __init__(
        self, device: Device, calibration: Calibration, engine: EngineSpec, throttle: Throttle
    ) -> None:
        super().__init__(device, calibration, engine, throttle)
        self._priced: dict[tuple[object, ...], SparseParts] = {}

    def sparse(self, op: Op) -> SparseParts:
        key = type(op), *(_as_key(value) for value in vars(op).values())
        if (priced := self._priced.get(key)) is None:
            if len(self._priced) >= _KEPT_OPERATORS:
                self._priced.clear()
            priced = self._priced[key] = super().sparse(op)
        return priced


def _as_key(value: object) -> Hashable:
    return (value.dtype, value.tobytes()) if isinstance(value, np.ndarray) else value


_shared_pricer = lru_cache(_KEPT_PRICERS)(_SharedPricer)


class StepTables:
    """Tables of parts, as [size, part]. They hold for any limits on the batch.

    Attributes:
        by_tokens: The work that depends only on a rank's tokens, such as GEMMs and norms.
        by_all_tokens: The work that data-parallel ranks share, by the tokens of them all.
        by_outputs: The LM head and sampling, by the tokens sampled.
        by_prompts: The image tower, by the requests whose images it encodes; None with no images.
        decode: Attention, by the decoding sequences.
        mixed_decode: Two rows, for one cached token of a decode: its usual cost, and what is added
            to that in a step with prompts, if the prefill kernel then reads it.
        prefill: Attention for one prompt's chunk, by its tokens, without the launches.
        prefill_launch: Those launches, as one row, since a step pays them once for all prompts.
        adapter: The reading of one more LoRA adapter, as one row.
    """

    def __init__(
        self, config: EngineConfig, calibration: Calibration, like: "StepTables | None" = None
    ) -> None:
        """`like` has the same layout but for its stages, and the same attention kernels."""
        engine = config.engine.kernel_choices
        pricer = _shared_pricer(config.device, calibration, engine, config.throttle)
        mechanisms = config.mechanisms

        def by_tokens(
            list_ops: Callable[[EngineConfig, FloatOrArray], CountedOps], ranks: int = 1
        ) -> Floats:
            """Each nano-batch is priced alone, since it reads the weights again."""
            if mechanisms.parallelism.nano_batches == 1:
                return _at_every_size(pricer.total(list_ops(config, SIZES)))
            is_split = ranks * MIN_TOKENS_TO_SPLIT <= SIZES
            pieces = np.where(is_split, mechanisms.parallelism.nano_batches, 1)
            return pricer.total(list_ops(config, SIZES / pieces)) * pieces[:, None]

        self.by_tokens = by_tokens(operators.token_operators)
        self.by_all_tokens = by_tokens(operators.cross_dp_operators, config.parallel.attention_dp)
        self.by_outputs = pricer.total(operators.sampling_operators(config, SIZES))
        images = operators.image_operators(config, SIZES)
        self.by_prompts = pricer.total(images) if images else None
        if config.parallel.pp > 1:  # A batch of several sequences implies a full pipeline.
            layers, outputs = operators.pipeline_waits(config)
            self.by_tokens[config.decode_query_len :, TIMES] *= layers
            self.by_all_tokens[config.decode_query_len :, TIMES] *= layers
            self.by_outputs[config.decode_query_len :, TIMES] *= outputs
        if mechanisms.placement.computes("weights"):  # Small steps leave those layers to the tier.
            self.by_tokens *= np.c_[config.gpu_layers_share(SIZES)]

        self._attention: _AttentionTables = like._attention if like else _attention(config, pricer)
        self.decode, self.mixed_decode, self.prefill, self.prefill_launch = self._attention
        reading = Elementwise("adapter", "int8", float(config.adapter_bytes))
        self.adapter = pricer.total([(reading, 1)] * config.has_adapters) * ~_IS_LAUNCH


def _attention(config: EngineConfig, pricer: EnginePricer) -> _AttentionTables:
    def cost(batch: FloatOrArray, new: Floats | None, prefix: float) -> Floats:
        return _at_every_size(
            pricer.total(operators.attention_operators(config, batch, new, prefix))
        )

    def chunks_cost(prefix: float) -> Floats:
        """Latent attention may have one kernel for short chunks, and another for long ones."""
        is_short = absorbed_tokens(config) >= SIZES
        ranges = filter(len, (SIZES[is_short], SIZES[~is_short]))
        return np.concatenate([cost(_PROMPTS_SHARING_WAVES, new, prefix) for new in ranges])

    decode = attention_cost(config, partial(cost, SIZES, None), SIZES[:, None])
    last_slope = decode.slopes[-1]
    pricer.raise_to(last_slope, at_peaks_s(last_slope))  # It is carried to any context.
    prompts = attention_cost(config, chunks_cost, _PROMPTS_SHARING_WAVES, _LONGEST_CONTEXT)
    prefill = prompts._replace(base=prompts.base * (~_IS_LAUNCH / _PROMPTS_SHARING_WAVES))
    return decode, _mixed_decode(config, pricer), prefill, prompts.base[0] * _IS_LAUNCH


def _at_every_size(parts: Floats) -> Floats:
    """A sum of no operators, or of ones with a fixed size, has only one row."""
    return parts if parts.ndim > 1 else np.tile(parts, (len(SIZES), 1))


def _mixed_decode(config: EngineConfig, pricer: EnginePricer) -> Floats:
    if not config.engine.mixed_query_tile:
        return np.zeros((2, PARTS_SIZE))

    def cost(prefix: float) -> Floats:
        usual = pricer.total(operators.attention_operators(config, _MIXED_DECODES, None, prefix))
        mixed = pricer.total(operators.mixed_decode_operators(config, _MIXED_DECODES, prefix))
        return np.array([usual, mixed - usual])

    return attention_cost(config, cost, _MIXED_DECODES).slopes[0]


def interpolate(table: Floats, sizes: FloatOrArray) -> Floats:
    """Return a table's parts at any sizes. A size of 0 costs nothing."""
    left = _INNER_SIZES.searchsorted(sizes)  # The first and last segments go on past their ends.
    share = (sizes - SIZES[left]) / _GAPS[left]
    is_run = np.greater(sizes, 0)
    before, after = ((1 - share) * is_run)[..., None], (share * is_run)[..., None]
    rows: Floats = table[left] * before + table[left + 1] * after
    return rows
