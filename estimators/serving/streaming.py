"""What a step moves to and from the memory tier that holds its offloaded weights and KV cache."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...models.base.ops import FloatOrArray, Floats, Moe
from ...models.ggml.ops import MIN_TOKENS_TO_FETCH
from ...models.hardware.tiers import BANDWIDTH_EFFICIENCY, TIERS, port_bytes_per_s
from ...models.records.calibration import OFFLOAD_FACTORS, EngineOverheads
from ...models.serving import operators
from ...models.serving.engine_config import EngineConfig
from .step_time import StepClasses
from .tables import SIZES, attention_cost

_READ_BY_THE_CPU = ("host", "cxl")  # Other tiers compute with a processor of their own.
# What llama.cpp fetches is for a micro-batch of one prompt, whose tokens share more experts than a
# batch's do. Its published runs fetch 40 to 60% of them for 512 tokens.
_ONE_PROMPT_SKEW = 5.0


def is_streaming(config: EngineConfig) -> bool:
    """Tell whether each step reads weights or KV cache that lie outside the GPU."""
    return bool(config.offloaded.stored_bytes or config.mechanisms.placement.kv_offload_share)


def _is_even(config: EngineConfig) -> bool:
    """Tell whether only weights are streamed, over a link that nothing else uses."""
    used = config.mechanisms
    other_users = (
        used.placement.kv_offload_share,
        used.cache.preemption == "swap",
        used.phases.prefill_sm_share,
        config.has_adapters,
        config.virtual_engines > 1,
        *(config.tier(name).cache_gib for name in TIERS),
    )
    return config.tier().port == "host" and not config.tier().pooled and not any(other_users)


class OffloadTraffic:
    """The offload traffic of one engine. Bytes are those of a forward pass, over all its GPUs.

    Attributes:
        factors: The engine's factors on the three sizes that `step_bytes` returns.
        in_tier_scales: They cancel the factors on the last two, where those do not apply.
        pieces: The number of transfers that a step's compute overlaps one by one.
        exposed: The share of the shorter of compute and transit that the longer does not hide.
        is_even: Like steps take the same time on the link, so the simulator may leap over them.
        latency_s: The latency of a step's transfers that prefetching leaves.
    """

    def __init__(self, config: EngineConfig, overheads: EngineOverheads) -> None:
        self._server = config
        placement = config.mechanisms.placement
        tier = config.tier()
        ports_bytes_per_s = config.parallel.tp * port_bytes_per_s(config.device, tier.port)
        self.transit_bytes_per_s = min(ports_bytes_per_s, tier.link_bytes_per_s)
        self.tier_bytes_per_s = tier.internal_bytes_per_s
        # An engine that is slower than the link holds it for longer, and none beats the wire.
        fitted = [getattr(overheads, name) for name in OFFLOAD_FACTORS]
        self.factors = [max(factor, BANDWIDTH_EFFICIENCY) for factor in fitted]
        self.in_tier_scales = [1.0, 1.0]
        if tier.name not in _READ_BY_THE_CPU:  # Those factors were fitted to CPU kernels.
            self.in_tier_scales = [1 / factor for factor in fitted[1:]]
            self.factors[1:] = [1.0, 1.0]

        transfers = config.architecture.layers
        if placement.kv_offload_share:
            transfers = placement.kv_units(config.architecture, config.parallel)
            transfers *= config.parallel.pp
        self.pieces = transfers if placement.prefetch_depth else 1
        self.exposed = 1 / self.pieces
        self.is_even = _is_even(config)
        self.latency_s = transfers * tier.latency_us * 1e-6 / (placement.prefetch_depth or 1)

        self._dense_bytes = config.gpus * config.offloaded.dense_bytes
        self._experts_bytes = config.gpus * config.offloaded.expert_bytes * _experts_read(config)
        self._decode_slopes = _cache_slopes(config, decode=True)
        self._prefill_slopes = _cache_slopes(config, decode=False)

    def step_bytes(
        self, decodes: int, prompt_tokens: int, decoded: Sequence[int], prompts: Sequence[int]
    ) -> tuple[float, float, float]:
        """Return the bytes that cross the link, and the weights and cache read inside the tier.

        `decoded` has the decoding sequences' cached tokens below each knot, and then all of them.
        `prompts` has each prompt's length at the end of its chunk.
        """
        placement = self._server.mechanisms.placement
        generation = self._server.mechanisms.generation
        knots = self._server.knots
        tokens = decodes * (1 + generation.draft_tokens) + prompt_tokens
        weights_bytes = self._dense_bytes + float(np.interp(tokens, SIZES, self._experts_bytes))
        cache_bytes = _piecewise(self._decode_slopes, decoded) * generation.tokens_per_step
        prompt_bytes = sum(
            _piecewise(self._prefill_slopes, [*(min(length, knot) for knot in knots), length])
            for length in prompts
        )
        weights_stay = placement.computes("weights") and tokens < MIN_TOKENS_TO_FETCH
        in_tier = weights_bytes * weights_stay, cache_bytes * placement.computes("attention")
        moved_bytes = max(weights_bytes + cache_bytes - sum(in_tier), 0) + prompt_bytes
        return moved_bytes / placement.transit_compression, *in_tier

    def added_to(self, steps: StepClasses, moved: Sequence[FloatOrArray]) -> StepClasses:
        """Return steps that also wait for the three sizes that `step_bytes` gave for them."""
        ones = np.ones_like(steps.sequences)
        weights_scale, cache_scale = self.in_tier_scales
        return steps._replace(
            transit_s=ones * moved[0] / self.transit_bytes_per_s,
            tier_weights_s=ones * weights_scale * moved[1] / self.tier_bytes_per_s,
            tier_cache_s=ones * cache_scale * moved[2] / self.tier_bytes_per_s,
            exposed=ones * self.exposed,
        )


def _experts_read(config: EngineConfig) -> FloatOrArray:
    """Return the share of the experts that a step reads, for each of `SIZES` tokens."""
    ops = operators.token_operators(config, SIZES) + operators.cross_dp_operators(config, SIZES)
    for op, _ in ops:
        if isinstance(op, Moe):
            read = replace(op, ep=1).experts_read
            if config.engine.backend and not config.mechanisms.parallelism.expert_skew:
                in_prompt = replace(op, ep=1, skew=_ONE_PROMPT_SKEW).experts_read
                read = np.where(SIZES < MIN_TOKENS_TO_FETCH, read, in_prompt)
            return read / op.experts
    return np.zeros(len(SIZES))


def _cache_slopes(config: EngineConfig, decode: bool) -> list[float]:
    """Return the offloaded bytes that a step reads for each cached token, between the knots."""

    def size_bytes(prefix: float) -> Floats:
        reads = operators.offloaded_reads(config, prefix, decode)
        rank_bytes = sum(op.bytes_moved * count for op, count in reads)
        return np.asarray(rank_bytes * config.parallel.attention_tp)

    return [max(float(slope), 0) for slope in attention_cost(config, size_bytes).slopes]


def _piecewise(slopes: list[float], ends: Sequence[int]) -> float:
    """Sum each slope over its segment, which runs from the last end to its own."""
    segments = zip(slopes, (0, *ends), ends, strict=False)
    return sum(slope * (end - start) for slope, start, end in segments)
