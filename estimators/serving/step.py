"""The cost of one serving step, in whole picoseconds, from lookups into its tables.

While a batch keeps its members, each step reads one more cached token for each of them, and so
takes a fixed amount longer than the last. The simulator sums such a run of steps in closed form.
Times are integers so that this sum is exactly that of the single steps.

The public methods whose names end in `_ps` are the simulator's inner loop. For speed they
take and return plain tuples, and use no numpy.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...models.base.ops import FloatOrArray, Floats
from ...models.records.calibration import Calibration, DeviceFactors, EngineOverheads
from ...models.serving.cuda_graphs import CapturedGraphs, Graphs, captured_graphs
from ...models.serving.engine_config import EngineConfig
from ..kernel.parts import FACTOR_KINDS, LAUNCHES, RESOURCES, TIMES, time_factors
from ..kernel.power import board_power
from .constants import serving_constants
from .lookups import Counts, Lookup, Polyline, StepLookups, Times
from .step_time import (
    FrontEndWork,
    StepClasses,
    StepTime,
    TimeBreakdown,
    front_end_s,
    host_factor,
    host_s,
    step_time,
)
from .streaming import OffloadTraffic, is_streaming
from .tables import MIN_TOKENS_TO_SPLIT, SIZES, StepTables, interpolate

PS_PER_S = 10**12
UNLIMITED = 2**62  # A count of steps or tokens that is never reached.
_L2_SAVING = 0.5  # A KV block that was just read is assumed to come from L2, at twice the speed.
_LONE_PROMPT_SIZES = 64  # A lone prompt's wait for the tokeniser is interpolated between so many.

# The prompt chunks of a step. On the busiest data-parallel rank: their number, their tokens and
# their attention in picoseconds. Then over all ranks: their tokens, and how many end a prompt.
PromptTotals = tuple[int, int, int, int, int]
NO_PROMPTS = (0, 0, 0, 0, 0)
# A step's decoding sequences, their attention in picoseconds, its prompts, its adapters, and what
# `OffloadTraffic.step_bytes` returns for it.
StepBatch = tuple[int, int, PromptTotals, int, tuple[float, float, float]]
# For each of `EngineConfig.knots`: the decoding sequences' cached tokens that lie below it, and
# how many of the sequences have not reached it.
TokensBelowKnots = Sequence[tuple[int, int]]
# The picoseconds of a step, how many more each next step takes, and for how many steps that holds.
StepRun = tuple[int, int, int]


class StepBatches(NamedTuple):
    """Steps that have run, a row each. The fields are those of `StepBatch`, spread out."""

    decodes: Floats
    decode_attention_ps: Floats
    prompts: Floats
    prompt_tokens: Floats
    prefill_attention_ps: Floats
    all_prompt_tokens: Floats
    ends: Floats
    adapters: Floats
    transit_bytes: Floats
    tier_weights_bytes: Floats
    tier_cache_bytes: Floats


def padded_tokens(tokens: Floats, prompts: Floats, graphs: CapturedGraphs) -> Floats:
    """Return the tokens that steps compute, once each is padded to a CUDA graph of its kind."""
    return np.where(prompts > 0, graphs.prefill.padded(tokens), graphs.decode.padded(tokens))


def host_traits(config: EngineConfig) -> tuple[bool, bool, int]:
    """Return the fields `overlapped`, `broadcasts` and `drafts` of `StepClasses`."""
    drafts = config.mechanisms.generation.draft_tokens if config.draft else 0
    return config.engine.lookahead_steps > 0, config.gpus > 1, drafts


def graph_pieces(config: EngineConfig) -> tuple[int, int]:
    """Return the pieces of the CUDA graph of a step that only decodes, and of one with prompts.

    A piecewise graph leaves attention out, so the host launches that and one piece in each layer.
    """
    layers = config.architecture.layers
    graphs = captured_graphs(config)
    return layers * graphs.decode.piecewise, layers * graphs.prefill.piecewise


def streamed_per_decode(config: EngineConfig) -> float:
    """Return the tokens that one front end streams in a step, for each decode of one rank.

    Each data-parallel rank has a front end of its own, as vLLM starts by default.
    """
    return 0 if config.offline else config.virtual_engines


def tokenised_per_token(config: EngineConfig) -> float:
    """Return the tokens that one front end must tokenise in a step, for each of its prompt tokens.

    That limits only a pooling model, which may be quicker than its tokeniser. vLLM gives such a
    model one thread to tokenise on: see `renderer_num_workers` in its `ModelConfig`.
    """
    return streamed_per_decode(config) if config.architecture.pooling else 0


def images_host_s(config: EngineConfig) -> float:
    """Return the seconds in which the front end decodes and resizes a request's images."""
    images = config.mechanisms.vision.taken_by(config.architecture)
    return images.host_s / (config.device.host_speed or 1) if images else 0


def encoded_prompts(ends: Counts, ranks: int) -> Counts:
    """Return the requests whose images the busiest rank encodes, in a step that ends so many
    prompts. Images come last in a prompt. The fluid model has fractions of one."""
    return np.minimum(ends, np.ceil(ends / ranks))


def step_classes(
    config: EngineConfig,
    parts: Floats,
    tokens: Floats,
    decodes: Floats,
    prompts: Floats,
    images: Floats | None = None,
) -> StepClasses:
    """Describe steps with these parts and sizes, which stream nothing.

    `images` has the parts of the image tower, which are not in `parts`. No CUDA graph holds it.
    """
    graphs = captured_graphs(config)
    is_eager = tokens > np.where(prompts > 0, graphs.prefill.max_tokens, graphs.decode.max_tokens)
    no_streaming = (0, 0, 0, 0)
    traits = (*host_traits(config), *config.throttle, *board_power(config.device), *no_streaming)
    shared = np.outer(np.array(traits), np.ones_like(tokens))
    pieces = np.where(is_eager, 0.0, np.take(graph_pieces(config), prompts > 0))
    streamed = decodes * streamed_per_decode(config)
    tokenised = tokens * (prompts > 0) * tokenised_per_token(config)
    eager = is_eager.astype(float)
    if images is not None:
        parts = parts + images
        eager = np.maximum(eager, images[:, LAUNCHES] / np.maximum(parts[:, LAUNCHES], 1))
    return StepClasses(parts, decodes + prompts, eager, pieces, streamed, tokenised, *shared)


def _forward_lookup(by_tokens: Polyline, graphs: Graphs, pass_tokens: int) -> Lookup:
    """A step is padded to its graph, and an engine may cut it into passes of `pass_tokens`."""
    pass_ps = by_tokens(pass_tokens)

    def time_ps(tokens: Counts) -> Times:
        full_passes, rest = divmod(graphs.padded(tokens), pass_tokens)
        return full_passes * pass_ps + by_tokens(rest)

    return Lookup(time_ps)


def _slope_lookup(slope: Polyline, ranks: int, tokens_per_step: float, grain_ps: int) -> Lookup:
    """A decode's slope is for a token cached on any rank, of which one rank reads its share."""

    def time_ps(decodes: Counts) -> Times:
        rank_decodes = -(-decodes // ranks)
        return slope(rank_decodes) * (tokens_per_step * rank_decodes / (decodes + (decodes == 0)))

    return Lookup(time_ps, grain_ps)


def _images_lookup(by_prompts: Polyline | None, ranks: int) -> Lookup:
    """Return the image tower's time, by the prompts that a step ends on all ranks."""
    if by_prompts is None:
        return Lookup(lambda ends: 0 * ends)

    def time_ps(ends: Counts) -> Times:
        prompts = encoded_prompts(ends, ranks)
        return by_prompts(np.maximum(prompts, 1)) * np.minimum(prompts, 1)

    return Lookup(time_ps)


def _host_lookups(config: EngineConfig, overheads: EngineOverheads) -> tuple[Lookup, Lookup]:
    """Return the host's time between two steps and beside one, each by the step's sequences."""
    traits = host_traits(config)

    def linear(empty_s: FloatOrArray, with_one_s: FloatOrArray) -> Lookup:
        return Lookup(lambda sequences: (empty_s + (with_one_s - empty_s) * sequences) * PS_PER_S)

    between, beside = map(linear, host_s(overheads, 0, *traits), host_s(overheads, 1, *traits))
    return between, beside


class StepCosts:
    """The time of any step of one engine, as a sum of lookups.

    `deviation` is added to the logarithm of each constant, to reach the ends of an interval or a
    plan's design point. `crowding` stretches the time on each resource that a neighbour on the GPU
    also uses. Data-parallel ranks share the decodes evenly. Under speculative decoding, a decoding
    sequence's length is counted in steps, each of which adds `tokens_per_step` tokens.
    """

    def __init__(
        self,
        config: EngineConfig,
        calibration: Calibration,
        deviation: Floats | None = None,
        tables: StepTables | None = None,
        crowding: DeviceFactors | None = None,
    ) -> None:
        self.config = config
        self.deviation = deviation
        self.overheads, uncrowded, self.power = serving_constants(calibration, config, deviation)
        self.device_factors = DeviceFactors(*np.multiply(uncrowded, crowding or 1))
        self.tables = tables = tables or StepTables(config, calibration)
        self.streaming = OffloadTraffic(config, self.overheads) if is_streaming(config) else None
        self._parts_to_ps = time_factors(self.overheads, self.device_factors) * PS_PER_S

        generation = config.mechanisms.generation
        self._knots = config.knots
        self._ranks = ranks = config.parallel.attention_dp
        self._decode_query_len = 1 + generation.draft_tokens
        self._reread_saving = _L2_SAVING / generation.tokens_per_step / self._ranks
        self._nano_batches = config.mechanisms.parallelism.nano_batches
        self._pass_tokens = config.engine.pass_tokens or UNLIMITED
        self._graphs = graphs = captured_graphs(config)
        self._decode_graph_tokens = graphs.decode.max_tokens
        self._prefill_graph_tokens = graphs.prefill.max_tokens

        # The kernels other than attention.
        by_tokens = self._line(tables.by_tokens)
        self._decode_tokens_ps = _forward_lookup(by_tokens, graphs.decode, self._pass_tokens)
        self._prefill_tokens_ps = _forward_lookup(by_tokens, graphs.prefill, self._pass_tokens)
        self._outputs_ps = Lookup(self._line(tables.by_outputs))
        self._cross_dp = self._line(tables.by_all_tokens)
        self._cross_dp_ps = Lookup(self._cross_dp)
        self._adapter_ps = round(self._ps(tables.adapter).item())
        images = tables.by_prompts
        self._images_ps = _images_lookup(None if images is None else self._line(images), ranks)

        # Attention. Slopes are multiples of `grain_ps`, so that overlapping divides them exactly.
        grain_ps = self._nano_batches * (self.streaming.pieces if self.streaming else 1)
        decode_base = self._line(tables.decode.base)
        self._decode_base_ps = Lookup(lambda decodes: decode_base(-(-decodes // ranks)))
        self._decode_slopes_ps = [
            _slope_lookup(self._line(slope), ranks, generation.tokens_per_step, grain_ps)
            for slope in tables.decode.slopes
        ]
        usual_ps, added_ps = self._ps(tables.mixed_decode).tolist()
        self._mixed_share = max(added_ps / usual_ps, 0) if usual_ps else 0
        self._prefill_base_ps = Lookup(self._line(tables.prefill.base))
        self._prefill_slopes_ps = [Lookup(self._line(slope)) for slope in tables.prefill.slopes]
        self._prefill_launch_ps = round(self._ps(tables.prefill_launch).item())

        # The host's own work, and its time to launch the kernels of a step without a CUDA graph.
        self._host_serial_ps, self._host_overlapped_ps = _host_lookups(config, self.overheads)
        host_ps = host_factor(self.overheads) * PS_PER_S
        self._token_ps = round(self.overheads.token_s * host_ps * streamed_per_decode(config))
        tokenising_s = self.overheads.prompt_token_s * tokenised_per_token(config)
        self._prompt_token_ps = round(tokenising_s * host_ps)
        self._decode_pieces_ps, self._prefill_pieces_ps = (
            round(pieces * self.overheads.piece_s * host_ps) for pieces in graph_pieces(config)
        )
        launch_ps = self.overheads.eager_kernel_s * host_ps
        every_step = tables.by_tokens[0] + tables.by_all_tokens[0] + tables.by_outputs[0]
        self._eager_ps = round(every_step[LAUNCHES] * launch_ps)
        self._eager_decode_ps = round(tables.decode.base[0, LAUNCHES] * launch_ps)
        self._eager_prefill_ps = round(tables.prefill_launch[LAUNCHES] * launch_ps)
        self._eager_pass_ps = round(tables.by_tokens[0, LAUNCHES] * launch_ps)
        self._eager_images_ps = 0 if images is None else round(images[0, LAUNCHES] * launch_ps)

    def _ps(self, parts: Floats) -> Floats:
        return parts[..., TIMES] @ self._parts_to_ps

    def _line(self, table: Floats) -> Polyline:
        return Polyline(np.maximum(self._ps(table), 0))

    @cached_property
    def _waits_ps(self) -> list[list[Lookup]]:
        """For memory and then for links: the time by a rank's tokens, and by those of all ranks."""
        tables = self.tables.by_tokens, self.tables.by_all_tokens
        waits_ps = []
        for resource in ("memory", "link"):
            to_ps = self._parts_to_ps * np.tile(np.equal(RESOURCES, resource), len(FACTOR_KINDS))
            waits_ps.append([Lookup(Polyline(table[:, TIMES] @ to_ps)) for table in tables])
        return waits_ps

    @cached_property
    def lookups(self) -> StepLookups:
        """Every lookup, filled for each count that a step can have under the limits."""
        max_sequences, max_tokens = self.config.limits
        if not self.config.engine.chunked:
            max_tokens = max(max_tokens, self.config.context)
        tokens = max_tokens + (max_sequences + 1) * self._decode_query_len
        sequences = (self._ranks + 1) * max_sequences + 2
        scalars = StepLookups._fields[StepLookups._fields.index("ranks") :]
        return StepLookups(
            decode_tokens_ps=self._decode_tokens_ps.below(tokens),
            prefill_tokens_ps=self._prefill_tokens_ps.below(tokens),
            outputs_ps=self._outputs_ps.below(sequences * self._decode_query_len),
            decode_base_ps=self._decode_base_ps.below(sequences),
            prefill_base_ps=self._prefill_base_ps.below(tokens),
            images_ps=self._images_ps.below(sequences),
            host_serial_ps=self._host_serial_ps.below(sequences),
            host_overlapped_ps=self._host_overlapped_ps.below(sequences),
            knots=np.array(self._knots, dtype=np.int64),
            decode_slopes_ps=np.array([each.below(sequences) for each in self._decode_slopes_ps]),
            prefill_slopes_ps=np.array([each.below(tokens) for each in self._prefill_slopes_ps]),
            cross_dp_sizes=SIZES,
            cross_dp_ps=self._cross_dp.times_ps,
            **{name: getattr(self, f"_{name}") for name in scalars},
        )

    def front_end_s(self, work: FrontEndWork) -> FloatOrArray:
        """Return a request's seconds outside the engine's loop: HTTP, tokenising and streaming."""
        images_s = images_host_s(self.config) * work.requests
        own_s = front_end_s(self.overheads, self.outside_steps(work))
        return (own_s + images_s) * (not self.config.offline)

    def outside_steps(self, work: FrontEndWork) -> FrontEndWork:
        """Return the part of the front end's work whose time no step includes.

        A pooling model streams nothing, and its steps wait for the tokeniser. So they hold the wait
        for other requests, and some of a request's own tokenising, which must count only once. A
        step waits less after a hit in a prefix cache, so with such a cache all of that stays here.
        """
        if not self._prompt_token_ps:
            return work
        tokens = work.prompt_tokens
        if not self.config.mechanisms.cache.prefix_caching:
            tokens = np.maximum(tokens - np.interp(tokens, *self._awaited_tokens), 0)
        return FrontEndWork(work.requests, tokens)

    @cached_property
    def _awaited_tokens(self) -> tuple[Floats, Floats]:
        """Some lengths of a lone prompt, and for how many tokens' tokenising its step waits."""
        sizes = np.unique(np.geomspace(1, self.config.context, _LONE_PROMPT_SIZES).round())
        attention_ps = self._ps(interpolate(self.tables.prefill.base, sizes))
        none, one = np.zeros_like(sizes), np.ones_like(sizes)
        steps = self.steps(
            StepBatches(none, none, one, sizes, attention_ps, sizes, one, none, none, none, none)
        )
        waiting_s = self.time(steps).total_s - self.time(steps._replace(tokenised=none)).total_s
        return sizes, waiting_s / (self.overheads.prompt_token_s * host_factor(self.overheads))

    def prefill_attention_ps(self, tokens: int, prefix: int) -> int:
        """Return the time of attention for `tokens` of a prompt, after `prefix` cached ones."""
        slopes = self._prefill_slopes_ps
        time_ps = self._prefill_base_ps[tokens] + slopes[-1][tokens] * prefix
        if prefix and self._knots:
            for place, knot in enumerate(self._knots):
                time_ps += (slopes[place][tokens] - slopes[place + 1][tokens]) * min(knot, prefix)
        return time_ps

    def decode_attention_ps(
        self, decodes: int, cached: int, below: TokensBelowKnots = (), reread: int = 0
    ) -> tuple[int, int]:
        """Return the time of attention for a step's decodes, and its increase in each next step.

        The sequences hold `cached` tokens in all, of which `reread` are a prefix that another of
        them also reads.
        """
        slopes = self._decode_slopes_ps
        slope_ps = slopes[-1][decodes]
        if reread:
            cached -= int(reread * self._reread_saving)
        first_ps = self._decode_base_ps[decodes] + slope_ps * cached
        increase_ps = slope_ps * decodes
        if below:
            for place, (tokens, short_sequences) in enumerate(below):
                extra_ps = slopes[place][decodes] - slopes[place + 1][decodes]
                first_ps += extra_ps * tokens
                increase_ps += extra_ps * short_sequences
        return first_ps, increase_ps

    def step_ps(
        self,
        decodes: int,
        decode_attention_ps: int,
        increase_ps: int,
        prompts: PromptTotals,
        adapters: int = 0,
    ) -> StepRun:
        """Return the time of a whole step, given the attention times of its decodes and prompts."""
        chunks, tokens, prefill_attention_ps, all_tokens, ends = prompts
        gpu_ps = prefill_attention_ps
        if chunks and self._mixed_share:  # The decodes' cache is read by the prefill kernel.
            gpu_ps += int((decode_attention_ps - self._decode_base_ps[decodes]) * self._mixed_share)
        all_tokens += decodes * self._decode_query_len
        tokenising_ps = tokens * self._prompt_token_ps
        if ends:
            gpu_ps += self._images_ps[ends]
        if (ranks := self._ranks) > 1:  # All ranks wait for the one with the largest share.
            decodes = -(-decodes // ranks)
            ends = -(-ends // ranks)
            gpu_ps += self._cross_dp_ps[all_tokens]
        decode_tokens = decodes * self._decode_query_len
        tokens += decode_tokens
        sequences = decodes + chunks

        gpu_ps += decode_attention_ps + self._outputs_ps[decode_tokens + ends]
        if chunks:
            gpu_ps += self._prefill_tokens_ps[tokens] + self._prefill_launch_ps
            graph_tokens = self._prefill_graph_tokens
        else:
            gpu_ps += self._decode_tokens_ps[tokens]
            graph_tokens = self._decode_graph_tokens
        if adapters > 1:  # The first adapter is among the model's own operators.
            gpu_ps += (adapters - 1) * self._adapter_ps
        horizon = UNLIMITED
        if self._nano_batches > 1 and tokens >= MIN_TOKENS_TO_SPLIT:
            gpu_ps, increase_ps, horizon = self._overlapped(
                gpu_ps, decode_attention_ps, increase_ps, tokens, all_tokens
            )

        host_ps = self._host_overlapped_ps[sequences]
        if tokens > graph_tokens:  # No CUDA graph fits, so the host launches each kernel.
            host_ps += self._eager_ps + (decodes and self._eager_decode_ps)
            host_ps += chunks and self._eager_prefill_ps
            host_ps += (tokens - 1) // self._pass_tokens * self._eager_pass_ps
        else:
            host_ps += self._prefill_pieces_ps if chunks else self._decode_pieces_ps
        if ends:
            host_ps += self._eager_images_ps
        if (front_end_ps := decodes * self._token_ps + tokenising_ps) > host_ps:
            host_ps = front_end_ps
        if gpu_ps < host_ps:  # The host sets the time, until attention has used up the slack.
            horizon = min(horizon, (host_ps - gpu_ps) // (increase_ps or 1) + 1)
            return host_ps + self._host_serial_ps[sequences], 0, horizon
        return gpu_ps + self._host_serial_ps[sequences], increase_ps, horizon

    def _overlapped(
        self, gpu_ps: int, decode_attention_ps: int, increase_ps: int, tokens: int, all_tokens: int
    ) -> StepRun:
        """Pipeline a step's nano-batches through compute, memory and links.

        The busiest resource counts in full, and the others for one nano-batch. Growing attention
        counts as memory time, so in the end memory is the busiest.
        """
        memory_ps, link_ps = (own[tokens] + shared[all_tokens] for own, shared in self._waits_ps)
        memory_ps += decode_attention_ps
        longest_ps = max(memory_ps, link_ps, gpu_ps - memory_ps - link_ps)
        time_ps = longest_ps + (gpu_ps - longest_ps) // self._nano_batches
        if longest_ps == memory_ps:
            return time_ps, increase_ps, UNLIMITED
        horizon = (longest_ps - memory_ps - 1) // (increase_ps or 1) + 1
        return time_ps, increase_ps // self._nano_batches, horizon

    def streamed_ps(self, busy_ps: int, increase_ps: int, moved: Sequence[float]) -> StepRun:
        """Add to a step the time to stream its bytes, over a link that nothing else uses.

        `moved` comes from `OffloadTraffic.step_bytes`. Transfers and compute form a pipeline, in
        which the longer counts in full and the shorter for one piece.
        """
        streaming = self.streaming
        assert streaming
        sent_bytes, *tier_bytes = (
            size * factor for size, factor in zip(moved, streaming.factors, strict=True)
        )
        to_ps = self.overheads.overall * PS_PER_S
        tier_ps = round(sum(tier_bytes) / streaming.tier_bytes_per_s * to_ps)
        transit_ps = round(sent_bytes / streaming.transit_bytes_per_s * to_ps)
        if transit_ps:
            transit_ps += round(streaming.latency_s * PS_PER_S)
        pieces = streaming.pieces
        if busy_ps >= transit_ps:
            return tier_ps + busy_ps + transit_ps // pieces, increase_ps, UNLIMITED
        horizon = (transit_ps - busy_ps - 1) // (increase_ps or 1) + 1
        return tier_ps + transit_ps + busy_ps // pieces, increase_ps // pieces, horizon

    def steps(self, batches: StepBatches) -> StepClasses:
        """Rebuild the parts of steps that have run, to tell where their time and energy went."""
        tables = self.tables
        prompts = batches.prompts
        decodes = np.ceil(batches.decodes / self._ranks)
        decode_tokens = decodes * self._decode_query_len
        tokens = decode_tokens + batches.prompt_tokens
        outputs = decode_tokens + np.ceil(batches.ends / self._ranks)

        # Of attention only the time was kept. It is turned back into the cached tokens, and the
        # chunks of the mean size, that would take as long.
        decode_base = interpolate(tables.decode.base, decodes)
        cached_token = interpolate(tables.decode.slopes[0], decodes)
        reading_ps = batches.decode_attention_ps - self._ps(decode_base)
        cached_tokens = reading_ps / np.maximum(self._ps(cached_token), 1e-9)
        chunk_tokens = np.maximum(batches.prompt_tokens / np.maximum(prompts, 1), 1)
        chunk = interpolate(tables.prefill.base, chunk_tokens)
        chunks = batches.prefill_attention_ps / np.maximum(self._ps(chunk), 1e-9)

        computed_tokens = padded_tokens(tokens, prompts, self._graphs)
        full_passes, rest = np.divmod(computed_tokens, self._pass_tokens)
        parts = interpolate(tables.by_tokens, rest)
        if full_passes.any():
            parts += np.outer(full_passes, interpolate(tables.by_tokens, self._pass_tokens))
        parts += interpolate(tables.by_outputs, outputs) + decode_base
        parts += cached_token * cached_tokens[:, None] + chunk * chunks[:, None]
        parts += np.outer(prompts > 0, tables.prefill_launch)
        if self._mixed_share:
            usual, added = tables.mixed_decode
            parts += np.outer((prompts > 0) * reading_ps / self._ps(usual), added)
        if self._ranks > 1:
            all_tokens = batches.decodes * self._decode_query_len + batches.all_prompt_tokens
            parts += interpolate(tables.by_all_tokens, all_tokens)
        if self._adapter_ps:
            parts += np.outer(np.maximum(batches.adapters - 1, 0), tables.adapter)

        images = None
        if tables.by_prompts is not None:
            encoded = encoded_prompts(batches.ends, self._ranks)
            images = interpolate(tables.by_prompts, np.maximum(encoded, 1))
            images *= np.minimum(encoded, 1)[:, None]

        steps = step_classes(self.config, parts, tokens, decodes, prompts, images)
        if not (streaming := self.streaming):
            return steps
        moved = batches.transit_bytes, batches.tier_weights_bytes, batches.tier_cache_bytes
        return streaming.added_to(steps, moved)

    def time(self, steps: StepClasses) -> StepTime:
        """Return the seconds of what `steps` returned, by what the GPU runs or waits for."""
        return step_time(steps, self.overheads, self.device_factors)

    def breakdown(self, decodes: int, context: int, prompt_tokens: int = 0) -> TimeBreakdown:
        """Describe one step, in which sequences of `context` tokens decode beside one prompt."""
        below = [(decodes * min(context, knot), 0) for knot in self._knots]
        attention_ps = self.decode_attention_ps(decodes, decodes * context, below)[0]
        has_prompt = prompt_tokens > 0
        prefill_ps = has_prompt and self.prefill_attention_ps(prompt_tokens, 0)
        moved = (0.0, 0.0, 0.0)
        if self.streaming:
            cached = [*(tokens for tokens, _ in below), decodes * context]
            moved = self.streaming.step_bytes(decodes, prompt_tokens, cached, [prompt_tokens])
        prompts = (has_prompt, prompt_tokens, prefill_ps, prompt_tokens, has_prompt)
        row = np.array((decodes, attention_ps, *prompts, 0, *moved), dtype=float)
        return TimeBreakdown(self.steps(StepBatches(*row[:, None])), np.ones(1))
