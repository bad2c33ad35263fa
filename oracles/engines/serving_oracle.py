"""Runs printed serving commands through vLLM, SGLang, their routers and vLLM's benchmark."""

from typing import Any

import roofcast
from oracles.answers import write_answers
from oracles.engines.checkpoints import PUBLISHED, among_checkpoints
from oracles.engines.serving_answers import Question, ask
from oracles.engines.serving_cases import (
    PUBLISHED_MODELS,
    REFUSED,
    Case,
    generated_cases,
    replicas,
    router_of,
)
from roofcast.models.hardware.devices import load_device

_CHAT = {"workload": "chat", "ttft": "5s", "disaggregate": False}
_LONG = {"input_tokens": 40_000, "output_tokens": 200, "rate": 0.02, "ttft": "60s"}
_APART = {"workload": "rag", "rate": 8, "ttft": "3s", "tpot": "25ms", "cautious": False}
_WIDE = {"model": "deepseek-r1", "tp": None, "kv_dtype": "fp8", "cautious": False}
_WIDE |= {"input_tokens": 922, "output_tokens": 922, "rate": 145, "ttft": "25s", "tpot": "40ms"}
_IMAGES = {"rate": 1, "images": 2, "image_size": "4000x3000"}
_POOLED = {"gpu": "l4", "input_tokens": 256, "rate": 50, "ttft": "200ms"}
_PLANS: tuple[dict[str, Any], ...] = (
    {"model": "llama-3.1-8b", "gpu": "h100", **_CHAT, "rate": 10, "tpot": "15ms"},
    {"model": "llama-3.1-8b", "gpu": "rtx-4090", "engine": "sglang", **_CHAT, "rate": 0.5},
    {"model": "llama-3.1-8b", "gpu": "h100", **_CHAT, "rate": 2, "adapters": 200},
    {"model": "llama-3.1-8b", "gpu": "l40s", **_CHAT, "rate": 8, "shared_prefix_tokens": 600},
    {"model": "llama-3.2-3b", "gpu": "t4", **_CHAT, "rate": 0.1, "ttft": "30s"},
    {"model": "llama-3.1-8b", "gpu": "mi300x", **_CHAT, "rate": 0.3, "urgent_share": 0.2},
    {"model": "qwen3.5-27b", "gpu": "h100", **_CHAT, "rate": 1, "tpot": "200ms"},
    {"model": "qwen3.5-27b", "gpu": "h200", "engine": "sglang", **_CHAT, "rate": 1},
    {"model": "gemma-3-27b", "gpu": "h100", **_CHAT, "rate": 2, "tpot": "80ms"},
    {"model": "gpt-oss-120b", "gpu": "b200", **_CHAT, "rate": 5, "tpot": "15ms"},
    {"model": "qwen2.5-72b", "gpu": "h200", "tp": 2, **_LONG, "context": 65536},
    {"model": "qwen3-32b", "gpu": "h100", "tp": 2, **_APART},
    {"model": "qwen3-32b", "gpu": "h100", "tp": 2, "engine": "sglang", **_APART},
    {**_WIDE, "gpu": "gb200", "engine": "sglang"},
    {**_WIDE, "gpu": "h100"},
    {"model": "gemma-3-12b", "gpu": "h100", **_CHAT, **_IMAGES},
    {"model": "gemma-3-12b", "gpu": "h100", "engine": "sglang", **_CHAT, **_IMAGES},
    {"model": "qwen3-0.6b", "task": "embed", **_POOLED},
    {"model": "qwen3-0.6b", "task": "rerank", **_POOLED},
    {"model": "qwen3-0.6b", "task": "embed", "engine": "sglang", **_POOLED},
)


def main() -> None:
    """Write what the tools answer for generated deployments, whole plans and refused layouts."""
    with among_checkpoints():
        cases = generated_cases(258)
        if PUBLISHED.is_dir():
            cases += generated_cases(51, PUBLISHED_MODELS)
        refused = [case for case in REFUSED if PUBLISHED.is_dir() or "/" not in case["model"]]
        groups = {
            "serving": [(case, _questions(case)) for case in cases],
            "serving_plans": [_planned(options) for options in _PLANS],
            "serving_refusals": [(case, _questions(case)) for case in refused],
        }
    answers = ask([each for group in groups.values() for _, own in group for each in own])
    for name, group in groups.items():
        rows = [
            {"case": case, "answers": [[each[0], answers[each]] for each in questions]}
            for case, questions in group
        ]
        write_answers(name, rows)


def _questions(case: Case) -> list[Question]:
    questions = [(replica.command, replica.config.device) for replica in replicas(case)]
    router = router_of(case)
    return [*questions, (router, questions[0][1])] if router else questions


def _planned(options: dict[str, Any]) -> tuple[Case, list[Question]]:
    """A real plan's scenario, and every command that it printed."""
    best = roofcast.plan(**{"tp": 1, "requests": 200, "top": 1, **options}).options[0]
    commands = (best.command, best.prefill_command, best.router_command, best.bench_command)
    device = load_device(options["gpu"])
    return {"scenario": best.scenario}, [(command, device) for command in commands if command]


if __name__ == "__main__":
    main()
