"""Deployments with every kind of parallelism, several nodes, unlike pools and speculation."""

import random
from collections.abc import Iterator
from typing import Any

from oracles.engines.serving_cases import Case, could_be_printed, replicas, scenario_of
from roofcast.models.base.errors import InputError
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.planners.engines.launch import planned_options

MODELS = (
    *("deepseek-r1", "qwen3-235b-a22b", "kimi-k2", "gpt-oss-120b", "llama-3.1-70b"),
    *("deepseek-r1", "qwen3-30b-a3b", "minimax-m2", "glm-4.5-air", "qwen3-next-80b"),
    *("qwen3.5-35b-a3b", "llama-4-scout", "mixtral-8x22b", "qwen3-32b", "gemma-3-27b"),
    *("deepseek-v2-lite", "qwen2.5-72b"),
)
PUBLISHED_MODELS = tuple(
    f"published/{name}"
    for name in (
        "nvidia--DeepSeek-V3.1-NVFP4",
        "Qwen--Qwen3-235B-A22B-FP8",
        "nvidia--Qwen3-235B-A22B-NVFP4",
        "deepseek-ai--DeepSeek-V3.2",
    )
)
_DRAFT_MODELS = {"llama-3.1-70b": "llama-3.2-1b", "qwen3-32b": "qwen3-0.6b"}
_GPUS = ("h100", "h200", "h200", "b200", "gb200", "gb200", "gb300", "a100", "mi300x", "gh200")
_SPECULATION = {"draft_tokens": 3, "acceptance": 0.7}
_R1 = {"model": "deepseek-r1", "kv_dtype": "fp8"}
_POOLS = {"prefill_replicas": 2, "prefill_tp": 8, "prefill_ep": 8, "prefill_attention_dp": 8}
_LLAMA = {"model": "llama-3.1-70b", "gpu": "h100", "tp": 4}
_NGRAM = {**_SPECULATION, "draft_layers": 0}
_MIXED = {"gpu": "h200", "prefill_replicas": 1, "prefill_gpu": "b200"}
# Layouts that real deployments have, and those that need flags of their own.
KNOWN: tuple[Case, ...] = (
    {**_R1, "gpu": "gb200", "tp": 32, "ep": 32, "attention_dp": 32, **_POOLS, "max_num_seqs": 256},
    {**_R1, "gpu": "gb200", "tp": 24, "ep": 24, "attention_dp": 24, **_POOLS, **_SPECULATION},
    {**_R1, "gpu": "h200", "tp": 16, "ep": 16, "attention_dp": 16, **_POOLS, **_SPECULATION},
    {**_R1, "gpu": "h100", "tp": 32, "ep": 32, "attention_dp": 32, "max_batched_tokens": 1024},
    {**_R1, "gpu": "h100", "tp": 8, "pp": 2},
    {**_R1, "gpu": "h200", "tp": 8, "dcp": 8, "prefill_replicas": 1},
    {**_R1, "tp": 8, **_MIXED},
    {"model": "qwen3-32b", "tp": 2, **_MIXED, "prefill_tp": 1},
    {"model": "qwen3-235b-a22b", "gpu": "h200", "tp": 8, "dcp": 2},
    {**_LLAMA, "prefill_replicas": 1, "prefill_pp": 2},
    {**_LLAMA, **_SPECULATION, "draft_model": "llama-3.2-1b"},
)
# Layouts that roofcast leaves out of a plan. The engine should refuse them too.
REFUSED: tuple[Case, ...] = (
    {**_R1, "gpu": "h200", "tp": 8, "dcp": 4, "prefill_replicas": 1},
    {"model": "qwen3-235b-a22b", "gpu": "h200", "tp": 8, "dcp": 2, "prefill_replicas": 1},
    {"model": "qwen3-235b-a22b", "gpu": "h100", "tp": 1, "pp": 13},
    {**_LLAMA, "tp": 2, "pp": 4, "max_num_seqs": 256, "max_batched_tokens": 512},
    {"model": "qwen3-235b-a22b", "gpu": "h100", "tp": 1, "pp": 13, "engine": "sglang"},
    {**_R1, "gpu": "h100", "tp": 8, "pp": 2, "engine": "sglang", **_SPECULATION},
    {**_R1, "gpu": "h200", "tp": 8, "attention_dp": 8, "engine": "sglang", **_NGRAM},
)


def layout_cases(engine: str, count: int, models: tuple[str, ...] = MODELS) -> list[Case]:
    """Cases that a plan could print, which go through the models in turn."""
    random_source = random.Random(engine)
    draws = (_draws(models[index % len(models)], engine, random_source) for index in range(count))
    return [case for each in draws if (case := next(printable(each), None))]


def printable(cases: Iterator[Case]) -> Iterator[Case]:
    """Yield those of the cases that a plan could print, with the options that it would add."""
    for case in cases:
        try:
            planned = _as_planned(case)
        except InputError:  # such as a degree that does not divide the heads
            continue
        if could_be_printed(planned):
            yield planned


def _as_planned(case: Case) -> Case:
    case = {"context": 8192} | case
    if load_model(case["model"]).takes_images:
        case["text_only"] = True
    deployment = scenario_of(case).deployment
    for replica in replicas(case):
        options = planned_options(replica.config, deployment)
        if replica.config.role == "prefill":
            limits = replica.config.limits._fields
            options = {f"prefill_{key}": options[key] for key in limits if key in options}
        case = case | options
    return case


def _draws(model: str, engine: str, source: random.Random) -> Iterator[Case]:
    has_experts = load_model(model).experts > 0
    for _ in range(100):
        case: Case = {"model": model, "engine": engine, "gpu": source.choice(_GPUS)}
        case |= _layout(has_experts, source)
        if source.random() < 0.2:
            case["dcp"] = source.choice((2, case["tp"] // case["attention_dp"]))
        if source.random() < 0.4:
            case["prefill_replicas"] = 1
            case |= {f"prefill_{key}": own for key, own in _layout(has_experts, source).items()}
            if source.random() < 0.3:
                case["prefill_gpu"] = source.choice(_GPUS)
        if source.random() < 0.35:
            drafts: list[Case] = [{}, {}, {"draft_layers": 0}]
            drafts += [{"draft_model": _DRAFT_MODELS[model]}] if model in _DRAFT_MODELS else []
            case |= _SPECULATION | source.choice(drafts)
        for option, value in (
            ("kv_dtype", "fp8"),
            ("max_num_seqs", 64),
            ("max_batched_tokens", 2048),
        ):
            if source.random() < 0.4:
                case[option] = value
        if _is_new(case):
            yield case


def _layout(has_experts: bool, source: random.Random) -> dict[str, int]:
    tp = source.choice((2, 4, 4, 8, 8, 16))
    layout = {"tp": tp, "pp": source.choice((1, 1, 1, 2)), "ep": 1, "attention_dp": 1}
    if has_experts:
        layout["ep"] = source.choice((1, tp // 2, tp, tp, tp))
        layout["attention_dp"] = source.choice((1, tp // 2, tp, tp))
    return layout


def _is_new(case: dict[str, Any]) -> bool:
    """Whether it has more than the tensor parallelism of `serving_cases.py`."""
    degrees = (case.get(key, 1) for key in ("pp", "ep", "attention_dp", "dcp"))
    return max(degrees) > 1 or case["tp"] > 8 or "draft_tokens" in case or "prefill_gpu" in case
