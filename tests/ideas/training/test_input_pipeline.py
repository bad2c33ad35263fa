from dataclasses import replace

import numpy as np
import pytest

from roofcast.ideas.training.input_pipeline import Setup, run, sampled_nodes

GRAPH = Setup(
    gpu="a100", nodes=20_000, features=256, batch=200, fanouts=[10, 9], hidden=64, host_ms=1
)


def test_distinct_nodes_match_a_draw():
    random, seen = np.random.default_rng(0), np.arange(200)
    for fanout in GRAPH.fanouts:
        seen = np.union1d(seen, random.integers(GRAPH.nodes, size=len(seen) * fanout))
    assert sampled_nodes(GRAPH)[-1] == pytest.approx(len(seen), rel=0.02)


def test_overlap_hides_the_shorter_part():
    in_turn, at_once = run(GRAPH), run(replace(GRAPH, overlap=True))
    hidden_s = min(in_turn["fetch_s"], in_turn["train_s"])
    assert in_turn["step_s"] - at_once["step_s"] == pytest.approx(hidden_s)
