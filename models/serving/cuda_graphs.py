"""The CUDA graphs that an engine captures as it starts, which its limits decide."""

from typing import NamedTuple

import numpy as np

from ..base.ops import Floats
from .engine_config import EngineConfig
from .engines import Grid


class Graphs(NamedTuple):
    """The graphs for one kind of step. A step of more than `most_tokens` runs without one."""

    max_tokens: int = 0
    sizes: tuple[int, ...] = ()  # in tokens, rising; empty where steps are not padded

    def padded(self, tokens: Floats) -> Floats:
        """The tokens that each step computes, once it is padded to the next size of graph."""
        if not self.sizes:
            return tokens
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


def captured_graphs(server: EngineConfig) -> CapturedGraphs:
    """What the server's engine captures under its limits. `docs/engines.md` gives the rules."""
    engine = server.engine
    if not engine.graph_tokens:
        return CapturedGraphs()
    if engine.graph_batches:
        captured = _by_gpu_memory(server)
    elif engine.decode_graph_grid and not server.max_graph_tokens:
        captured = _up_to_limits(server)
    else:
        shared = _shared(server)
        captured = CapturedGraphs(shared, shared)
    if engine.graph_prefill and (engine.graph_prefill_images or not server.takes_images):
        return captured
    return CapturedGraphs(captured.decode)


def _shared(server: EngineConfig) -> Graphs:
    """One set of sizes serves both kinds of step, as in vLLM on most GPUs."""
    engine = server.engine
    max_tokens = server.max_graph_tokens or engine.graph_tokens
    if not engine.graph_grid:
        return Graphs(max_tokens)
    if engine.graphs_per_sequence and not server.max_graph_tokens:
        decode_tokens = _sequences(server) * server.decode_width
        max_tokens = min(max_tokens, engine.graphs_per_sequence * decode_tokens)
    budget = server.limits.max_batched_tokens
    if budget <= max_tokens:
        return _graphs([*_sizes(engine.graph_grid, budget), budget])
    return _graphs(_sizes(engine.graph_grid, max_tokens))


def _up_to_limits(server: EngineConfig) -> CapturedGraphs:
    """Each kind of step is covered up to its own limit, as in vLLM on B200 and B300."""
    engine = server.engine
    sequences = min(_sequences(server), engine.graph_tokens // server.decode_width)
    tokens = min(server.limits.max_batched_tokens, engine.graph_tokens)
    prefill = _graphs([*_sizes(engine.prefill_graph_grid, tokens), tokens])
    return CapturedGraphs(_decode_graphs(server, sequences), prefill)


def _by_gpu_memory(server: EngineConfig) -> CapturedGraphs:
    """SGLang covers prompts up to its chunk, and by default decodes up to a batch for the GPU."""
    engine = server.engine
    tokens = min(server.limits.max_batched_tokens, engine.graph_tokens)
    prefill = _graphs(_sizes(engine.prefill_graph_grid, tokens))
    if server.role == "prefill":
        return CapturedGraphs(prefill=prefill)
    if server.max_graph_tokens:
        sequences = max(server.max_graph_tokens // server.decode_width, 1)
    elif server.given_num_seqs and engine.graphs_follow_limit:
        sequences = server.given_num_seqs
    else:
        memory_gib = server.device.memory_mib / 1024
        _, narrow, wide = next(row for row in engine.graph_batches if memory_gib >= row[0])
        sequences = narrow if server.parallel.tp < 4 else wide
    return CapturedGraphs(_decode_graphs(server, sequences), prefill)


def _sequences(server: EngineConfig) -> int:
    """The limit on sequences that the engine is started with."""
    usual = server.engine.default_limits(server.device, server.offline).max_num_seqs
    return server.given_num_seqs or min(usual, server.limits.max_batched_tokens)


def _decode_graphs(server: EngineConfig, sequences: int) -> Graphs:
    batches = [*_sizes(server.engine.decode_graph_grid, sequences), sequences]
    return _graphs([batch * server.decode_width for batch in batches])


def _sizes(grid: Grid, most: int) -> list[int]:
    """The grid's sizes up to `most`. Its last stride goes on past its last row."""
    sizes: list[int] = []
    start = 0
    for end, stride in (*grid, (most, grid[-1][1])):
        sizes += range((start // stride + 1) * stride, min(end, most) + 1, stride)
        start = end
    return sizes


def _graphs(sizes: list[int]) -> Graphs:
    return Graphs(max(sizes, default=0), tuple(sorted(set(sizes))))
