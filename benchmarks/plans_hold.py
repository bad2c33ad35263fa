"""Reruns varied plans on new seeds, for longer, with one replica fewer and with a larger sample.

    python benchmarks/plans_hold.py [FIRST [LAST]]

Each line says how many reruns met the targets, and
sets the plan's likely size beside that of a whole plan for the middle estimate.
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import roofcast

SEEDS = range(1, 7)
PREFIXES = {"input_tokens": 6000, "output_tokens": 150, "shared_prefix_tokens": 5000}
LONG = {"input_tokens": 500, "output_tokens": 2000, "length_cv": 0.6}
SEARCHED = {"ttft": 4, "tpot": 0.06, "disaggregate": True}
DRAFTS = {"draft_tokens": 2, "acceptance_length": 2.3}
PLANS: list[tuple[str, str, int | None, dict[str, Any]]] = [
    ("llama-3.1-8b", "l40s", 1, {"workload": "reasoning", "rate": 1, "ttft": 2, "tpot": 0.1}),
    ("llama-3.1-8b", "h100", 1, {"workload": "code", "rate": 30, "ttft": 1}),
    ("llama-3.1-8b", "h100", 1, {"workload": "chat", "rate": 70, "ttft": 1, "tpot": 0.04}),
    ("llama-3.1-8b", "h100", 1, {**PREFIXES, "prefix_groups": 200, "rate": 25, "ttft": 1}),
    ("llama-3.1-8b", "l40s", 1, {"workload": "chat", "concurrency": 256, "ttft": 2}),
    ("llama-3.1-8b", "h100", 1, {"workload": "chat", "gpus": 4, "ttft": 1, "tpot": 0.05}),
    ("qwen3-32b", "h200", 1, {"workload": "rag", "rate": 4, "ttft": 5, "tpot": 0.08}),
    ("qwen3-32b", "h100", 2, {**LONG, "rate": 4, "ttft": 3}),
    ("qwen3-32b", "h100", 2, {**LONG, "gpus": 8, "ttft": 3, "tpot": 0.06}),
    ("qwen3-8b", "a100", 1, {"workload": "assistant", "rate": 15, "ttft": 1.5, "tpot": 0.06}),
    ("qwen3-8b", "h100", 1, {"workload": "reasoning", "concurrency": 400, "ttft": 5}),
    ("qwen3-8b", "l4", 1, {"workload": "chat", "rate": 3, "ttft": 30}),
    ("llama-3.1-70b", "b200", 2, {"workload": "chat", "rate": 20, "ttft": 2, "tpot": 0.06}),
    ("llama-3.1-70b", "h100", 4, {"workload": "code", "gpus": 16, "ttft": 4}),
    ("gemma-3-27b", "h100", 1, {"workload": "chat", "rate": 8, "burstiness": 0.3, "ttft": 3}),
    ("qwen3-30b-a3b", "h200", 1, {**LONG, "rate": 5, "tpot": 0.05, "percentile": 90}),
    ("qwen3-8b", "h100", 1, {"workload": "rag", "rate": 12, "ttft": 2, "engine": "sglang"}),
    ("qwen3-8b", "h100", 1, {**PREFIXES, "prefix_groups": 50, "concurrency": 300, "ttft": 1}),
    ("llama-3.1-8b", "a100", 1, {"workload": "code", "rate": 150, "ttft": 2, "percentile": 95}),
    (
        "qwen3-32b",
        "h100",
        2,
        {"workload": "rag", "rate": 8, "ttft": 3, "tpot": 0.04, "disaggregate": True},
    ),
    ("deepseek-r1", "h100", None, {**SEARCHED, "workload": "chat", "rate": 20}),
    (
        "deepseek-r1",
        "gb200",
        None,
        {**SEARCHED, "workload": "code", "rate": 60, "engine": "sglang"},
    ),
    ("deepseek-r1", "b200", None, {**SEARCHED, **LONG, "rate": 5, "engine": "trtllm"}),
    ("deepseek-r1", "h200", None, {**SEARCHED, **DRAFTS, "workload": "chat", "rate": 15}),
    ("qwen3-235b-a22b", "h200", 8, {"workload": "rag", "rate": 6, "ttft": 5, "dcp": 2}),
    ("llama-3.1-405b", "h100", 8, {"workload": "chat", "rate": 8, "ttft": 3, "pp": 2}),
]


def check(
    model: str, gpu: str, tp: int | None, question: dict[str, Any], path: Path
) -> tuple[int, str]:
    """The number of reruns on new seeds that met the targets, and a line about the plan."""
    question = {"disaggregate": False, "top": 1, "savings": False, **question}
    start_s = time.process_time()
    best = roofcast.plan(model, gpu=gpu, tp=tp, requests=400, save=path, **question).options[0]
    plan_s = time.process_time() - start_s

    other = roofcast.plan(model, gpu=gpu, tp=tp, requests=16_000, **question).options[0]
    middle = roofcast.plan(model, gpu=gpu, tp=tp, confidence=50, **question).options[0]
    likely_per_s = best.middle_request_rate_per_s or best.request_rate_per_s

    def meets(**changed: Any) -> bool:
        return bool(roofcast.simulate(path, **changed).meets_targets)

    met = sum(meets(seed=seed) for seed in SEEDS)
    lasts = meets(requests=10 * best.requests)
    fewer = {"replicas": best.replicas - 1}
    is_least = best.replicas == 1 or not all(meets(seed=seed, **fewer) for seed in SEEDS)
    return met, (
        f"{best.replicas:3} replicas at {best.request_rate_per_s:6.3g}/s on {best.requests:6} "
        f"requests in {plan_s:3.0f} CPU-s; seeds {met}/{len(SEEDS)}; ten times as long: {lasts}; "
        f"one fewer fails: {is_least}; with 16,000 requests: {other.replicas} replicas; "
        f"likely {best.middle_gpus} GPUs at {likely_per_s:.3g}/s, and planned at 50% "
        f"{middle.gpus} at {middle.request_rate_per_s:.3g}/s"
    )


def main() -> None:
    first = int(sys.argv[1]) if sys.argv[1:] else 0
    last = int(sys.argv[2]) if sys.argv[2:] else len(PLANS) - 1
    chosen = list(enumerate(PLANS))[first : last + 1]
    total = 0
    with tempfile.TemporaryDirectory() as folder:
        for number, plan in chosen:
            met, line = check(*plan, Path(folder) / "plan.toml")
            total += met
            print(f"{number:2} {line}", flush=True)
    print(f"{total} of {len(chosen) * len(SEEDS)} reruns on new seeds met the targets.")


if __name__ == "__main__":
    main()
