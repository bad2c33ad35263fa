"""The cost of one serving step, in whole picoseconds, from tables that are built before a run."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ...models.base.ops import Counts, Floats
from ...models.records.calibration import Calibration, DeviceFactors
from ...models.serving.cuda_graphs import CapturedGraphs, captured_graphs
from ...models.serving.engine_config import EngineConfig
from ..kernel import constants
from ..kernel.parts import (
    KERNELS,
    KINDS,
    RESOURCES,
    TIMES,
    StepClasses,
    StepTime,
    front_end_s,
    host_s,
    scales,
    step_time,
)
from .streaming import Streaming, is_streaming
from .tables import FEWEST_TOKENS_TO_SPLIT, SIZES, StepTables, at

PS_PER_S = 10**12
UNLIMITED = 2**62  # steps
_L2_SAVING = 0.5  # assumed: a block that was just read comes from L2, at twice the speed

# A step's prompts: their number, tokens and attention on the busiest rank; then over all ranks
# their tokens, and how many of them end.
PromptTotals = tuple[int, int, int, int, int]
NO_PROMPTS = (0, 0, 0, 0, 0)
# A step's decodes and their attention, its prompts, its adapters, and the bytes that it streams.
StepBatch = tuple[int, int, PromptTotals, int, tuple[float, float, float]]
# For each of the server's knots: the decoding sequences' tokens below it, and how many are short.
TokensBelowKnots = Sequence[tuple[int, int]]


class StepBatches(NamedTuple):
    """Steps that have run, a row each."""

    decodes: Floats
    prompts: Floats
    prompt_tokens: Floats
    all_prompt_tokens: Floats
    ends: Floats
    adapters: Floats
    decode_ps: Floats
    prefill_ps: Floats
    transit_bytes: Floats
    tier_weights_bytes: Floats
    tier_cache_bytes: Floats


def padded(tokens: Floats, prompts: Floats, graphs: CapturedGraphs) -> Floats:
    """The tokens that steps compute, once each is padded to a graph for its kind of step."""
    return np.where(prompts > 0, graphs.prefill.padded(tokens), graphs.decode.padded(tokens))


def _host_traits(server: EngineConfig) -> tuple[bool, bool]:
    """Whether the host's work overlaps the GPU's, and whether it has other ranks to tell."""
    return server.engine.lookahead_steps > 0, server.gpus > 1


def step_classes(
    server: EngineConfig, parts: Floats, tokens: Floats, decodes: Floats, prompts: Floats
) -> StepClasses:
    decode, prefill = captured_graphs(server)
    max_tokens = np.where(prompts > 0, prefill.max_tokens, decode.max_tokens)
    is_eager = (tokens > max_tokens).astype(np.float64)
    traits = (*_host_traits(server), *server.throttle, 0, 0, 0, 0)
    return StepClasses(parts, decodes + prompts, is_eager, *np.outer(traits, np.ones_like(tokens)))


class StepCosts:
    """The tables for one engine, so that a run needs only lookups.

    `slowdown` stretches every time, to reach the ends of an interval, and `crowding` the time on
    each resource that a neighbour also uses. Where drafts are checked, a decoding sequence's length
    counts in steps, each of `tokens_per_step`. Data-parallel ranks share the decodes evenly.
    """

    def __init__(
        self,
        server: EngineConfig,
        calibration: Calibration,
        slowdown: float = 1.0,
        tables: StepTables | None = None,
        crowding: DeviceFactors | None = None,
    ) -> None:
        self.server, self.slowdown = server, slowdown
        self.overheads = constants.engine_overheads(calibration, server.engine, server.device)
        self.pace = DeviceFactors(
            *np.multiply(constants.device_factors(calibration, server.device), crowding or 1)
        )
        self.power = constants.power_shares(calibration, server.device)
        self.tables = tables = tables or StepTables(server, calibration)
        self.streaming = Streaming(server, self.overheads) if is_streaming(server) else None
        self._to_ps = scales(self.overheads, self.pace) * slowdown * PS_PER_S
        engine, (most_sequences, max_tokens) = server.engine, server.limits
        generation, self._knots = server.mechanisms.generation, server.knots
        self._ranks, self._width = server.parallel.dp, 1 + generation.draft_tokens
        self._reread_saving = _L2_SAVING / generation.tokens_per_step / self._ranks
        self._splits = server.mechanisms.parallelism.nano_batches
        if not engine.chunked:
            max_tokens = max(max_tokens, server.context)
        tokens = np.arange(max_tokens + (most_sequences + 1.0) * self._width)
        sequences = np.arange(self._ranks * most_sequences + most_sequences + 2.0)

        self._graphs = graphs = captured_graphs(server)
        self._pass_tokens = engine.pass_tokens or UNLIMITED
        self._decode_tokens_ps = self._passes_ps(graphs.decode.padded(tokens))
        self._prefill_tokens_ps = self._passes_ps(graphs.prefill.padded(tokens))
        self._outputs_ps = self._lookup(
            tables.by_outputs, np.arange(1.0 * len(sequences) * self._width)
        )
        self._pooled_ps = self._curve(tables.by_all_tokens)
        own = np.ceil(sequences / self._ranks)
        each = generation.tokens_per_step * own / np.maximum(sequences, 1)
        self._decode_base_ps = self._lookup(tables.decode.base, own)
        grain = self._splits * (self.streaming.pieces if self.streaming else 1)  # that divide them
        self._decode_ps = [self._lookup(t, own, each, grain) for t in tables.decode.slopes]
        self._prefill_base_ps = self._lookup(tables.prefill.base, tokens)
        self._prefill_ps = [self._lookup(table, tokens) for table in tables.prefill.slopes]
        self._prefill_launch_ps = round(self._ps(tables.prefill_launch).item())
        self._adapter_ps = round(self._ps(tables.adapter).item())
        self._between_ps, self._beside_ps = (
            self._whole_ps(np.asarray(time_s) * slowdown * PS_PER_S)
            for time_s in host_s(self.overheads, sequences, *_host_traits(server))
        )
        kernel_ps = self.overheads.eager_kernel_s * slowdown * PS_PER_S
        self._launching_ps, self._decode_launching_ps, self._prefill_launching_ps = (
            round(parts[KERNELS] * kernel_ps)
            for parts in (
                tables.by_tokens[0] + tables.by_all_tokens[0] + tables.by_outputs[0],
                tables.decode.base[0],
                tables.prefill_launch,
            )
        )
        self._pass_launching_ps = round(tables.by_tokens[0][KERNELS] * kernel_ps)
        self._graph_tokens = graphs.decode.max_tokens
        self._prefill_graph_tokens = graphs.prefill.max_tokens
        self._waits_ps = [
            (self._curve(tables.by_tokens, name), self._curve(tables.by_all_tokens, name))
            for name in ("memory", "link")
        ]

    def _ps(self, parts: Floats) -> Floats:
        return parts[..., :TIMES] @ self._to_ps

    def _lookup(
        self, table: Floats, sizes: Floats, factor: Counts = 1, grain: int = 1
    ) -> Sequence[int]:
        times_ps = np.interp(sizes, SIZES, np.maximum(self._ps(table), 0), left=0) * factor
        return self._whole_ps(np.rint(times_ps / grain) * grain)

    def _passes(self, tokens: Floats) -> tuple[Floats, Floats]:
        """The full passes through the model that steps take, and the tokens left for a last."""
        return np.divmod(tokens, float(self._pass_tokens))

    def _passes_ps(self, tokens: Floats) -> Sequence[int]:
        """The time of the work that depends only on a step's tokens, over all its passes."""
        passes, rest = self._passes(tokens)
        times_ps = np.maximum(self._ps(self.tables.by_tokens), 0)
        pass_ps = np.interp(self._pass_tokens, SIZES, times_ps)
        return self._whole_ps(passes * pass_ps + np.interp(rest, SIZES, times_ps, left=0))

    def _curve(self, table: Floats, resource: str | None = None) -> Callable[[int], int]:
        """A lookup that is filled as it is read."""
        wanted = np.tile([resource in (None, name) for name in RESOURCES], len(KINDS))
        times_ps = table[:, :TIMES] @ (self._to_ps * wanted)
        return cache(lambda size: round(float(np.interp(size, SIZES, times_ps, left=0))))

    @staticmethod
    def _whole_ps(times_ps: Floats) -> Sequence[int]:
        return np.rint(times_ps).astype(np.int64).data

    def front_end_s(self, input_tokens: Counts, streams: Counts) -> Counts:
        """Time outside the engine's loop: HTTP, tokenising, streaming back."""
        own_s = front_end_s(self.overheads, 1, input_tokens, streams)
        return own_s * self.slowdown * (not self.server.offline)

    def chunk_ps(self, tokens: int, prefix: int) -> int:
        """Attention for `tokens` of a prompt, of which `prefix` are already cached."""
        slopes = self._prefill_ps
        time_ps = self._prefill_base_ps[tokens] + slopes[-1][tokens] * prefix
        if prefix and self._knots:
            for place, knot in enumerate(self._knots):
                time_ps += (slopes[place][tokens] - slopes[place + 1][tokens]) * min(knot, prefix)
        return time_ps

    def decode_ps(
        self, decodes: int, cached: int, below: TokensBelowKnots = (), reread: int = 0
    ) -> tuple[int, int]:
        """Attention for one step of sequences that hold `cached` tokens, and how much longer
        each later step takes. `reread` of those are shared with another of the sequences."""
        slope_ps = self._decode_ps[-1][decodes]
        if reread:
            cached -= int(reread * self._reread_saving)
        first_ps = self._decode_base_ps[decodes] + slope_ps * cached
        increase_ps = slope_ps * decodes
        if below:
            for place, (tokens, short) in enumerate(below):
                extra_ps = self._decode_ps[place][decodes] - self._decode_ps[place + 1][decodes]
                first_ps += extra_ps * tokens
                increase_ps += extra_ps * short
        return first_ps, increase_ps

    def step_ps(
        self,
        decodes: int,
        decode_ps: int,
        increase_ps: int,
        prompts: PromptTotals,
        adapters: int = 0,
    ) -> tuple[int, int, int]:
        """A step's time, how much longer each next one takes, and for how many that holds."""
        count, tokens, gpu_ps, all_tokens, ends = prompts
        own, horizon = decodes, UNLIMITED
        all_tokens += decodes * self._width
        if (ranks := self._ranks) > 1:
            own, ends = -(-decodes // ranks), -(-ends // ranks)
            gpu_ps += self._pooled_ps(all_tokens)
        checked, sequences = own * self._width, own + count
        tokens += checked
        tokens_ps = self._prefill_tokens_ps if count else self._decode_tokens_ps
        gpu_ps += tokens_ps[tokens] + self._outputs_ps[checked + ends] + decode_ps
        if adapters > 1:
            gpu_ps += (adapters - 1) * self._adapter_ps
        graph_tokens, beside_ps = self._graph_tokens, self._beside_ps[sequences]
        if count:
            gpu_ps += self._prefill_launch_ps
            graph_tokens = self._prefill_graph_tokens
        if self._splits > 1 and tokens >= FEWEST_TOKENS_TO_SPLIT:
            sizes = (tokens, all_tokens)
            gpu_ps, increase_ps, horizon = self._overlapped(gpu_ps, decode_ps, increase_ps, *sizes)
        if tokens > graph_tokens:
            beside_ps += self._launching_ps + (decodes and self._decode_launching_ps)
            beside_ps += count and self._prefill_launching_ps
            beside_ps += (tokens - 1) // self._pass_tokens * self._pass_launching_ps
        if gpu_ps < beside_ps:  # steps take the same time until attention has used up the slack
            horizon = min(horizon, (beside_ps - gpu_ps) // (increase_ps or 1) + 1)
            return beside_ps + self._between_ps[sequences], 0, horizon
        return gpu_ps + self._between_ps[sequences], increase_ps, horizon

    def _overlapped(
        self, gpu_ps: int, decode_ps: int, increase_ps: int, tokens: int, all_tokens: int
    ) -> tuple[int, int, int]:
        """Nano-batches pass through compute, memory and links as through a pipeline."""
        memory_ps, link_ps = (own(tokens) + pooled(all_tokens) for own, pooled in self._waits_ps)
        memory_ps += decode_ps
        longest_ps = max(memory_ps, link_ps, gpu_ps - memory_ps - link_ps)
        time_ps = longest_ps + (gpu_ps - longest_ps) // self._splits
        if longest_ps == memory_ps:
            return time_ps, increase_ps, UNLIMITED
        horizon = (longest_ps - memory_ps - 1) // (increase_ps or 1) + 1
        return time_ps, increase_ps // self._splits, horizon

    def streamed_ps(
        self, busy_ps: int, increase_ps: int, moved: Sequence[float]
    ) -> tuple[int, int, int]:
        """As `step_ps`, once a step's bytes have been streamed with the link to themselves."""
        streaming = self.streaming
        assert streaming
        sent_bytes, *inside = (n * f for n, f in zip(moved, streaming.factors, strict=True))
        to_ps, pieces = self.slowdown * PS_PER_S, streaming.pieces
        tier_ps = round(sum(inside) / streaming.tier_bytes_per_s * to_ps)
        transit_ps = round(sent_bytes / streaming.transit_bytes_per_s * to_ps)
        transit_ps += transit_ps and round(streaming.latency_s * PS_PER_S)
        if busy_ps >= transit_ps:
            return tier_ps + busy_ps + transit_ps // pieces, increase_ps, UNLIMITED
        horizon = (transit_ps - busy_ps - 1) // (increase_ps or 1) + 1
        return tier_ps + transit_ps + busy_ps // pieces, increase_ps // pieces, horizon

    def steps(self, batches: StepBatches) -> StepClasses:
        """The parts of steps that have run, to tell where their time and energy went."""
        tables, prompts = self.tables, batches.prompts
        own, ends = np.ceil(batches.decodes / self._ranks), np.ceil(batches.ends / self._ranks)
        tokens = own * self._width + batches.prompt_tokens
        base, near = at(tables.decode.base, own), at(tables.decode.slopes[0], own)
        read_tokens = (batches.decode_ps - self._ps(base)) / np.maximum(self._ps(near), 1e-9)
        each = np.maximum(batches.prompt_tokens / np.maximum(prompts, 1), 1)
        chunk = at(tables.prefill.base, each)
        chunks = batches.prefill_ps / np.maximum(self._ps(chunk), 1e-9)
        passes, rest = self._passes(padded(tokens, prompts, self._graphs))
        parts = at(tables.by_tokens, rest)
        if passes.any():
            parts += passes[:, None] * at(tables.by_tokens, np.array([1.0 * self._pass_tokens]))
        parts += at(tables.by_outputs, own * self._width + ends) + base
        parts += near * read_tokens[:, None] + chunk * chunks[:, None]
        parts += np.outer(prompts > 0, tables.prefill_launch)
        if self._ranks > 1:
            all_tokens = batches.decodes * self._width + batches.all_prompt_tokens
            parts += at(tables.by_all_tokens, all_tokens)
        if self._adapter_ps:
            parts += np.outer(np.maximum(batches.adapters - 1, 0), tables.adapter)
        steps = step_classes(self.server, parts, tokens, own, prompts)
        if not (streaming := self.streaming):
            return steps
        weights_scale, cache_scale = streaming.in_tier_scales
        return steps._replace(
            transit_s=batches.transit_bytes / streaming.transit_bytes_per_s,
            tier_weights_s=weights_scale * batches.tier_weights_bytes / streaming.tier_bytes_per_s,
            tier_cache_s=cache_scale * batches.tier_cache_bytes / streaming.tier_bytes_per_s,
            exposed=np.full_like(tokens, streaming.exposed),
        )

    def time(self, steps: StepClasses) -> StepTime:
        return StepTime(*(s * self.slowdown for s in step_time(steps, self.overheads, self.pace)))
