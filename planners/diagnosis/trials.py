"""Prices edits by replaying them, as far as the size of the graph allows."""

from ...sim.replay.graph import TraceGraph
from ...sim.replay.run import replay
from .path import Path

_MOST_NODES = 1_500_000  # summed over the replays for one list, which is about a second's work


def affordable_replays(graph: TraceGraph) -> int:
    """Return how many replays one list of the result may take."""
    return max(_MOST_NODES // max(len(graph), 1), 2)


def gain_us(path: Path, edited: TraceGraph) -> float:
    """Return by how much an edit of the path's graph shortens the span."""
    return max(path.span_us - replay(edited, fast=True).span_us, 0.0)
