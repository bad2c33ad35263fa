"""What a step moves to and from the tier that holds its offloaded weights and cache."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...models.base.ops import Floats, Moe
from ...models.hardware.tiers import BANDWIDTH_EFFICIENCY, TIERS, port_bytes_per_s
from ...models.records.calibration import OFFLOAD_FACTORS, EngineOverheads
from ...models.serving.engine_config import EngineConfig
from ...models.serving.placement import MIN_TOKENS_TO_FETCH
from .tables import SIZES, attending

_READ_BY_THE_CPU = ("host", "cxl")  # other tiers compute with a processor of their own


def is_streaming(server: EngineConfig) -> bool:
    return bool(server.offloaded.stored_bytes or server.mechanisms.placement.kv_offload_share)


def _is_even(server: EngineConfig) -> bool:
    """Whether only weights are streamed, over a link that nothing else uses."""
    used = server.mechanisms
    others = (
        used.placement.kv_offload_share,
        used.cache.preemption == "swap",
        used.phases.prefill_sm_share,
        server.has_adapters,
        server.parallel.pp > 1,
        *(server.tier(name).cache_gib for name in TIERS),
    )
    return server.tier().port == "host" and not server.tier().pooled and not any(others)


class Streaming:
    """Bytes are those of a whole pass, over all its GPUs."""

    def __init__(self, server: EngineConfig, overheads: EngineOverheads) -> None:
        placement, parallel, tier = server.mechanisms.placement, server.parallel, server.tier()
        self._server, self._placement = server, placement
        port = parallel.tp * port_bytes_per_s(server.device, tier.port)
        self.transit_bytes_per_s = min(port, tier.link_bytes_per_s)
        self.tier_bytes_per_s = tier.internal_bytes_per_s
        # An engine that is slower than the link holds it for longer.
        self.factors = [
            max(getattr(overheads, name), BANDWIDTH_EFFICIENCY) for name in OFFLOAD_FACTORS
        ]
        self.in_tier_scales = [1.0, 1.0]  # on the engine's factors for weights and for the cache
        if tier.name not in _READ_BY_THE_CPU:  # those are of its CPU kernels
            self.in_tier_scales = [1 / getattr(overheads, name) for name in OFFLOAD_FACTORS[1:]]
            self.factors[1:] = [1.0, 1.0]
        units = placement.kv_units(server.architecture, parallel) * parallel.pp
        if not placement.kv_offload_share:
            units = server.architecture.layers
        depth = placement.prefetch_depth
        self.pieces = units if depth else 1
        self.exposed = 1 / self.pieces  # of the shorter of compute and transit
        self.is_even = _is_even(server)
        self.latency_s = units * tier.latency_us * 1e-6 / (depth or 1)
        self._weights_bytes = server.gpus * server.offloaded.dense_bytes
        self._experts_bytes = server.gpus * server.offloaded.expert_bytes * self._experts_read()
        self._decode, self._prefill = self._slopes(decode=True), self._slopes(decode=False)

    def _experts_read(self) -> Floats:
        """The share of them, by the tokens of a step."""
        server = self._server
        ops = server.token_operators(SIZES) + server.cross_dp_operators(SIZES)
        layers = [replace(op, ep=1) for op, _ in ops if isinstance(op, Moe)]
        return np.asarray(layers[0].experts_read / layers[0].experts if layers else 0 * SIZES)

    def _slopes(self, decode: bool) -> list[float]:
        server = self._server

        def size_bytes(prefix: float) -> Floats:
            reads = server.offloaded_reads(prefix, decode)
            return np.asarray(
                sum(op.bytes_moved * n for op, n in reads) * server.parallel.attention_tp
            )

        return [max(float(slope), 0) for slope in attending(server, size_bytes).slopes]

    def step_bytes(
        self, decodes: int, prompt_tokens: int, decoded: Sequence[int], prompts: Sequence[int]
    ) -> tuple[float, float, float]:
        """Over the link; and the weights and the cache that are read inside the tier.

        `decoded` has the decoding sequences' tokens below each knot, and then all of them.
        `prompts` has each prompt's length at the end of its chunk.
        """
        placement, knots = self._placement, self._server.knots
        generation = self._server.mechanisms.generation
        tokens = decodes * (1 + generation.draft_tokens) + prompt_tokens
        weights_bytes = self._weights_bytes + float(np.interp(tokens, SIZES, self._experts_bytes))
        cache_bytes = _by_segment(self._decode, decoded) * generation.tokens_per_step
        prompt_bytes = sum(
            _by_segment(self._prefill, [*(min(length, knot) for knot in knots), length])
            for length in prompts
        )
        leaves_weights = placement.computes("weights") and tokens < MIN_TOKENS_TO_FETCH
        inside = (weights_bytes * leaves_weights, cache_bytes * placement.computes("attention"))
        moved_bytes = max(weights_bytes + cache_bytes - sum(inside), 0) + prompt_bytes
        return moved_bytes / placement.transit_compression, *inside


def _by_segment(slopes: list[float], reached: Sequence[int]) -> float:
    segments = zip(slopes, (0, *reached), reached, strict=False)
    return sum(slope * (end - start) for slope, start, end in segments)
