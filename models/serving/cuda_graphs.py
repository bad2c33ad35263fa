"""The CUDA graphs that an engine captures as it starts. `docs/engines.md` gives the rules."""

from bisect import bisect_left
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np

from ..base.caches import cached_by_identity
from ..base.ops import Floats
from .engine_config import EngineConfig
from .engines import Grid

Tokens = TypeVar("Tokens", Floats, int)


class Graphs(NamedTuple):
    """The graphs for one kind of step. A step of more than `max_tokens` runs without one."""

    max_tokens: int = 0
    sizes: tuple[int, ...] = ()  # in tokens, rising; empty where steps are not padded
    piecewise: bool = False  # each graph ends at an attention kernel, which the host launches

    def padded(self, tokens: Tokens) -> Tokens:
        """The tokens that each step computes, once it is padded to the next size of graph."""
        if not self.sizes:
            return tokens
        if not isinstance(tokens, np.ndarray):
            is_covered = 0 < tokens < self.max_tokens
            return self.sizes[bisect_left(self.sizes, tokens)] if is_covered else tokens
        sizes = np.array((0, *self.sizes))
        places = np.searchsorted(sizes, np.minimum(tokens, self.max_tokens))
        padded: Floats = np.maximum(tokens, sizes[places])
        return padded


class CapturedGraphs(NamedTuple):
    """The graphs for steps that only decode, and for steps with prompt tokens."""

    decode: Graphs = Graphs()
    prefill: Graphs = Graphs()

    @property
    def max_tokens(self) -> int:
        """The size of the largest graph of either kind."""
        return max(self.decode.max_tokens, self.prefill.max_tokens)


@cached_by_identity
def captured_graphs(config: EngineConfig) -> CapturedGraphs:
    """The graphs that the engine captures under this replica's limits."""
    engine = config.engine
    if not engine.graph_tokens:
        return CapturedGraphs()
    prefill_tokens = min(config.limits.max_batched_tokens, engine.graph_tokens)
    if engine.graph_batches:  # SGLang covers prompts up to its chunk size
        decode = (
            Graphs() if config.role == "prefill" else _decode_graphs(config, _sglang_batch(config))
        )
        prefill = _graphs(engine.prefill_graph_grid, prefill_tokens)
    elif engine.decode_graph_grid and not config.max_graph_tokens:
        # On B200 and B300, vLLM covers each kind of step up to its own limit.
        batch = min(_vllm_batch(config), prefill_tokens // config.decode_query_len)
        decode = _decode_graphs(config, batch)
        prefill = _graphs(engine.prefill_graph_grid, prefill_tokens, ends_exactly=True)
    else:
        decode = prefill = _shared_graphs(config)
    has_prefill = engine.graph_prefill and (engine.graph_prefill_images or not config.takes_images)
    return CapturedGraphs(
        decode._replace(piecewise="decode" in engine.piecewise),
        prefill._replace(piecewise="prefill" in engine.piecewise) if has_prefill else Graphs(),
    )


def _shared_graphs(config: EngineConfig) -> Graphs:
    """One set of sizes serves both kinds of step, as in vLLM on most GPUs."""
    engine = config.engine
    max_tokens = config.max_graph_tokens or engine.graph_tokens
    if not engine.graph_grid:
        return Graphs(max_tokens)
    if engine.graphs_per_sequence and not config.max_graph_tokens:
        decode_tokens = _vllm_batch(config) * config.decode_query_len
        max_tokens = min(max_tokens, engine.graphs_per_sequence * decode_tokens)
    budget = config.limits.max_batched_tokens
    return _graphs(engine.graph_grid, min(budget, max_tokens), ends_exactly=budget <= max_tokens)


def _vllm_batch(config: EngineConfig) -> int:
    """The limit on sequences that vLLM is started with, which a pipeline's batches share."""
    usual_sequences, _ = config.engine.default_limits(config.device, config.offline)
    given = (config.given_num_seqs or 0) * config.virtual_engines
    return given or min(usual_sequences, config.limits.max_batched_tokens)


def _sglang_batch(config: EngineConfig) -> int:
    """The sequences of SGLang's largest decode graph, which by default the GPU's memory decides."""
    if config.max_graph_tokens:
        return max(config.max_graph_tokens // config.decode_query_len, 1)
    if config.given_num_seqs and config.engine.graphs_follow_limit:
        return config.given_num_seqs
    memory_gib = config.device.memory_mib / 1024
    _, narrow, wide = next(row for row in config.engine.graph_batches if memory_gib >= row[0])
    return narrow if config.parallel.tp < 4 else wide


def _decode_graphs(config: EngineConfig, batch: int) -> Graphs:
    """The decode grid counts sequences, each of which brings its draft tokens."""
    grid = config.engine.decode_graph_grid
    return _graphs(grid, batch, ends_exactly=True, tokens_each=config.decode_query_len)


@lru_cache(maxsize=256)
def _graphs(grid: Grid, limit: int, ends_exactly: bool = False, tokens_each: int = 1) -> Graphs:
    """The grid's sizes up to `limit`, and with `ends_exactly` that size too. The grid's last stride
    goes on past its last row. Each size is multiplied by `tokens_each`."""
    sizes = {limit} if ends_exactly else set()
    start = 0
    for end, stride in (*grid, (limit, grid[-1][1])):
        sizes.update(range((start // stride + 1) * stride, min(end, limit) + 1, stride))
        start = end
    tokens = tuple(size * tokens_each for size in sorted(sizes))
    return Graphs(max(tokens, default=0), tokens)
