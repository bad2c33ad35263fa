"""The step times of many replicas at once, as arrays with a row for each replica."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ...estimators.kernel.parts import LAUNCHES, TIMES, time_factors
from ...estimators.serving.constants import serving_constants
from ...estimators.serving.step import (
    graph_pieces,
    host_traits,
    images_host_s,
    streamed_per_decode,
    tokenised_per_token,
)
from ...estimators.serving.step_time import FrontEndWork, front_end_s, host_factor, host_s
from ...estimators.serving.streaming import OffloadTraffic
from ...estimators.serving.tables import SIZES
from ...models.base.ops import FloatOrArray, Floats
from ...models.records.calibration import EngineOverheads
from ...models.serving.cuda_graphs import captured_graphs
from ...models.traffic.sharing import Ints
from ..space.replicas import PricedReplica

_SIZES = np.r_[0, SIZES]  # A size of 0 costs nothing.
_PLACES = np.arange(len(_SIZES), dtype=float)
_TOKENS, _ALL_TOKENS, _OUTPUTS, _ATTENTION = range(4)  # The tables, of which attention has several.


class StepArrays:
    """The array twin of `StepCosts`, for replicas of one model, engine and role.

    It leaves out the padding of steps to their CUDA graphs, and so errs on the quick side. A method
    takes `rows`, a column of indices of replicas, and sizes that broadcast against it.
    """

    def __init__(
        self, replicas: Sequence[PricedReplica], deviations: Sequence[Floats | None]
    ) -> None:
        self.config = replicas[0].config  # What the layouts share is read from this one.
        self._pieces = len(self.config.knots) + 2  # Attention has a base, and then its slopes.
        tables_s = []
        overheads = []
        scalars = []
        for replica, deviation in zip(replicas, deviations, strict=True):
            config = replica.config
            tables = replica.tables
            own, device, _ = serving_constants(replica.settings.calibration, config, deviation)
            factors = time_factors(own, device)
            attention = (tables.decode.base, *tables.decode.slopes)
            attention += (tables.prefill.base, *tables.prefill.slopes)
            parts = (tables.by_tokens, tables.by_all_tokens, tables.by_outputs, *attention)
            images = () if tables.by_prompts is None else (tables.by_prompts,)
            tables_s.append([table[:, TIMES] @ factors for table in (*parts, *images)])
            overheads.append(own)
            usual_s, added_s = tables.mixed_decode[:, TIMES] @ factors
            transit_s = 0.0
            if replica.is_offloaded:
                traffic = OffloadTraffic(config, own)
                moved_bytes = traffic.step_bytes(1, 0, [0] * (self._pieces - 1), [])[0]
                transit_s = moved_bytes * traffic.factors[0] / traffic.transit_bytes_per_s
            scalars.append(
                (
                    config.parallel.attention_dp,
                    config.virtual_engines,
                    sum(table[0, LAUNCHES] for table in parts[:_ATTENTION]),
                    tables.decode.base[0, LAUNCHES],
                    tables.prefill_launch[LAUNCHES],
                    sum(table[0, LAUNCHES] for table in images),
                    tables.prefill_launch[TIMES] @ factors,
                    max(added_s / usual_s, 0) if usual_s else 0,
                    transit_s * own.overall,
                    streamed_per_decode(config),
                    tokenised_per_token(config),
                    *(graphs.max_tokens for graphs in captured_graphs(config)),
                    *graph_pieces(config),
                    *host_traits(config),
                )
            )
        self._tables_s = np.pad(np.maximum(tables_s, 0), ((0, 0), (0, 0), (1, 0)))
        self._overheads = np.array(overheads).T
        (
            self.ranks,  # of data-parallel attention
            self.engines,  # the batches that a pipeline keeps in flight
            self._launches,
            self._decode_launches,
            self._prefill_launches,
            self._image_launches,
            self._prefill_launch_s,
            self._mixed_share,
            self._transit_s,
            self._streamed,
            self._tokenised,
            self.decode_graph_tokens,
            self._prefill_graph_tokens,
            self._decode_pieces,
            self._prefill_pieces,
            *self._host_traits,
        ) = np.array(scalars, dtype=float).T

    def front_end_s(self, rows: Ints, prompt_tokens: FloatOrArray) -> Floats:
        """Returns a request's seconds in an idle HTTP server."""
        overheads = EngineOverheads(*self._overheads[:, rows])
        text_s = front_end_s(overheads, FrontEndWork(1, prompt_tokens))
        return np.asarray(text_s + images_host_s(self.config))

    def step_s(
        self,
        rows: Ints,
        decodes: FloatOrArray = 0,
        context: FloatOrArray = 0,
        *,
        prompt_tokens: FloatOrArray = 0,
        chunk_tokens: FloatOrArray = 1,
        prefix: FloatOrArray = 0,
        prompts: FloatOrArray = 0,
        busy_ranks: FloatOrArray = 1,
        graph_tokens: FloatOrArray = 0,
        is_tokenised: bool = False,
    ) -> Floats:
        """Returns the time of a step in which all ranks share `decodes` sequences of `context`.

        Each of `busy_ranks` also computes `prompt_tokens`, in chunks of at most `chunk_tokens` that
        follow `prefix` cached tokens. Those tokens amount to so many whole `prompts`, whose images
        it encodes. The decode graphs reach at least `graph_tokens`. A pooling model's step waits
        for the tokeniser, unless its prompt `is_tokenised` already.
        """
        ranks = self.ranks[rows]
        query_len = self.config.decode_query_len
        rank_decodes = np.maximum(decodes / ranks, np.minimum(decodes, 1))
        has_prompts = np.greater(prompt_tokens, 0)
        tokens = rank_decodes * query_len + prompt_tokens
        chunk = np.maximum(np.minimum(prompt_tokens, chunk_tokens), 1)
        chunks = prompt_tokens / chunk

        base_s, reading_s = self._attention_s(rows, _ATTENTION, rank_decodes, context)
        gpu_s = base_s + reading_s * rank_decodes * (1 + has_prompts * self._mixed_share[rows])
        if has_prompts.any():
            prefill_s = sum(self._attention_s(rows, _ATTENTION + self._pieces, chunk, prefix))
            gpu_s = gpu_s + chunks * prefill_s + has_prompts * self._prefill_launch_s[rows]
        gpu_s = gpu_s + self._read(rows, _TOKENS, tokens)
        gpu_s += self._read(rows, _OUTPUTS, rank_decodes * query_len + chunks)
        has_images = self.config.mechanisms.vision.images
        if has_images:
            gpu_s = gpu_s + self._read(rows, _ATTENTION + 2 * self._pieces, prompts)
        if self.ranks.max() > 1:
            all_tokens = decodes * query_len + prompt_tokens * busy_ranks
            gpu_s += self._read(rows, _ALL_TOKENS, all_tokens)

        overheads = EngineOverheads(*self._overheads[:, rows])
        traits = (trait[rows] for trait in self._host_traits)
        between_s, beside_s = host_s(overheads, rank_decodes + chunks, *traits)
        decode_graph_tokens = np.maximum(self.decode_graph_tokens[rows], graph_tokens)
        in_graph = np.where(has_prompts, self._prefill_graph_tokens[rows], decode_graph_tokens)
        pieces = np.where(has_prompts, self._prefill_pieces[rows], self._decode_pieces[rows])
        launches = self._launches[rows] + has_prompts * self._prefill_launches[rows]
        launches = launches + np.minimum(decodes, 1) * self._decode_launches[rows]
        launching_s = np.where(
            tokens > in_graph,
            launches * overheads.eager_kernel_s,
            pieces * overheads.piece_s,
        )
        streaming_s = rank_decodes * self._streamed[rows] * overheads.token_s
        if has_images:
            image_launches = np.minimum(prompts, 1) * self._image_launches[rows]
            launching_s = launching_s + image_launches * overheads.eager_kernel_s
        if self.config.architecture.pooling and not is_tokenised:
            streaming_s = prompt_tokens * self._tokenised[rows] * overheads.prompt_token_s
        factor = host_factor(overheads)
        busy_s = np.maximum(
            gpu_s, np.maximum(beside_s + launching_s * factor, streaming_s * factor)
        )
        return np.asarray(np.maximum(busy_s + between_s, self._transit_s[rows]))

    def _attention_s(
        self, rows: Ints, table: int, sizes: FloatOrArray, cached: FloatOrArray
    ) -> tuple[Floats, Floats]:
        """Returns attention's time with an empty cache, and what a sequence's cache adds to it."""
        spans = pairwise((0, *self.config.knots, np.inf))
        added_s = sum(
            self._read(rows, slope, sizes) * (np.clip(cached, start, end) - start)
            for slope, (start, end) in enumerate(spans, table + 1)
        )
        return self._read(rows, table, sizes), np.asarray(added_s)

    def _read(self, rows: Ints, table: int, sizes: FloatOrArray) -> Floats:
        """Interpolates each replica's own table."""
        place = np.minimum(np.interp(sizes, _SIZES, _PLACES), len(_SIZES) - 1.001)
        left = place.astype(np.int64)
        index = (rows * self._tables_s.shape[1] + table) * len(_SIZES) + left
        before_s = self._tables_s.take(index)
        return np.asarray(before_s + (place - left) * (self._tables_s.take(index + 1) - before_s))
