"""A plan's text for replicas on several nodes, and for pools of two GPU types."""

import subprocess
from dataclasses import replace

import pytest

import roofcast

QUICK = {"workload": "chat", "ttft": "20s", "top": 1, "savings": False}


@pytest.fixture(scope="module")
def wide():
    layout = {"tp": 32, "ep": 32, "attention_dp": 32, "disaggregate": False}
    return roofcast.plan("deepseek-v3", gpu="h200", rate=2, **layout, **QUICK)


def test_the_printed_commands_start_every_node(wide):
    best = wide.options[0]
    lines = [line.strip() for line in str(wide).splitlines()]
    assert any("32 x h200-sxm  DP32 EP32" in line for line in lines)
    assert best.nodes == len(best.node_commands) == 4 and best.command in lines
    worker = lines[lines.index("On each of the others, with NODE_RANK from 1 to 3:") + 1]

    def words(command, rank=""):
        script = f'vllm() {{ echo "$@"; }}; NODE_RANK={rank}; {command}'
        return subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout

    assert [words(worker, n) for n in (1, 2, 3)] == list(map(words, best.node_commands[1:]))


def test_many_losing_layouts_are_cut_to_the_best_few(wide):
    loss = roofcast.plan("llama-3.1-8b", gpu="h100", rate=1, tp=[1, 2], **QUICK).rejected[0]
    many = replace(wide, rejected=[replace(loss, reason=f"reason {n}.") for n in range(50)])
    assert "reason 0." in str(many) and "reason 9." not in str(many)


def test_two_gpu_types_are_named_with_prefill_first():
    heading = str(roofcast.simulate("example:mixed-pools", requests=50)).splitlines()[0]
    assert "2 x l40s + 1 x h200-sxm: TP1" in heading
