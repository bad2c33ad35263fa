"""Deployments for the engines' parsers: the commands that roofcast prints, and what it sized."""

import random
import tomllib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from roofcast.estimators.memory.sglang_pool import static_fraction
from roofcast.estimators.memory.startup import startup_error
from roofcast.models.base.dtypes import DTYPES
from roofcast.models.base.errors import InputError
from roofcast.models.base.settings import build
from roofcast.models.checkpoints.catalogue import load_model, shipped_models
from roofcast.models.records.calibration import load_calibration
from roofcast.models.scenarios.serving import (
    Scenario,
    scenario_from_options,
    serving_values,
)
from roofcast.models.serving.cuda_graphs import captured_graphs
from roofcast.models.serving.engine_config import EngineConfig
from roofcast.models.serving.resolve import resolve, resolve_prefill
from roofcast.models.traffic.sharing import RequestTraits
from roofcast.planners.engines.checkpoints import CHECKPOINT, drafter
from roofcast.planners.engines.launch import (
    launch_refusal,
    router_command,
    serve_commands,
)
from roofcast.planners.engines.pairing import pairing_refusal
from roofcast.planners.engines.refusals import check_launchable
from roofcast.planners.engines.settings import page_tokens, running_dtype, step_tokens

# A case is either roofcast's options, or {"scenario": the text that a plan saved}.
Case = dict[str, Any]

GPUS = ("t4", "a10", "a100", "l4", "l40s", "rtx-4090", "h100", "h200", "b200", "b300", "mi300x")
# Kinds of checkpoint that the catalogue lacks. They are tried where published configs are given.
PUBLISHED_MODELS = tuple(
    f"published/{name}"
    for name in (
        "CohereLabs--c4ai-command-r7b-12-2024",
        "Qwen--Qwen3-4B-AWQ",
        "Qwen--Qwen1.5-MoE-A2.7B-Chat-GPTQ-Int4",
        "Qwen--Qwen3-32B-FP8",
        "Qwen--Qwen3-30B-A3B-FP8",
        "Qwen--Qwen3-235B-A22B-FP8",
        "Qwen--Qwen2.5-VL-7B-Instruct",
        "Qwen--Qwen3-VL-8B-Instruct",
        "deepseek-ai--DeepSeek-V3.2",
        "google--gemma-3-1b-it",
        "google--gemma-4-31B-it",
        "ibm-granite--granite-3.3-8b-instruct-FP8",
        "meta-llama--Llama-3.1-405B-Instruct-FP8",
        "microsoft--Phi-4-mini-instruct",
        "mistralai--Mistral-7B-v0.1",
        "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
        "nvidia--Qwen3-235B-A22B-NVFP4",
    )
)
# Layouts that roofcast leaves out of a plan. The engine should refuse them too.
REFUSED: tuple[Case, ...] = (
    {"model": "gemma-3-12b", "gpu": "t4", "tp": 4, "weight_dtype": "fp16", "text_only": True},
    {"model": "llama-3.2-1b", "gpu": "t4", "kv_dtype": "fp8"},
    {"model": "gpt-oss-20b", "gpu": "t4", "tp": 2},
    {"model": "gpt-oss-20b", "gpu": "a100", "kv_dtype": "fp8"},
    {"model": "deepseek-v2-lite", "gpu": "a100", "kv_dtype": "fp8"},
    {"model": "llama-3.1-70b-fp8", "gpu": "t4", "tp": 8, "kv_dtype": "fp16"},
    {"model": "llama-3.1-70b-fp8", "gpu": "mi300x", "engine": "sglang"},
    {"model": "gpt-oss-20b", "gpu": "mi300x", "engine": "sglang"},
    {"model": "llama-3.1-8b", "gpu": "b200", "engine": "sglang", "max_batched_tokens": 1000},
    {"model": "gpt-oss-20b", "gpu": "mi300x", "adapters": 1, "adapter_slots": 1},
    {"model": "published/Qwen--Qwen3-4B-AWQ", "gpu": "h100", "tp": 8},
    {"model": "published/Qwen--Qwen3-30B-A3B-FP8", "gpu": "a100", "tp": 4},
    {"model": "published/deepseek-ai--DeepSeek-V3.2", "gpu": "a100", "tp": 8},
    {"model": "published/unsloth--llama-3-8b-Instruct-bnb-4bit", "gpu": "l4"},
    {"model": "published/ai21labs--AI21-Jamba-1.5-Mini", "gpu": "h200"},
)
# Each option, with the chance that a case has it and the values that it may take.
_CHOICES: dict[str, tuple[float, tuple[Any, ...]]] = {
    "tp": (1, (1, 1, 2, 4, 8)),
    "context": (0.6, (1024, 8192, 16384, 32768, 65536)),
    "max_num_seqs": (0.4, (4, 48, 96, 256, 1024)),
    "max_batched_tokens": (0.4, (384, 1000, 1024, 2048, 3072, 8192)),
    "max_graph_tokens": (0.2, (128, 384, 1024)),
    "memory_fraction": (0.1, (0.8, 0.9)),
    "weight_dtype": (0.25, ("fp8", "fp8", "fp8", "fp16", "fp32")),
    "kv_dtype": (0.25, ("fp8", "fp8", "fp8", "bf16")),
    "prefix_caching": (0.1, (False,)),
    "kv_offload_gib": (0.1, (64, 200)),
    "weights_offload_gib": (0.05, (2,)),
    "adapters": (0.12, (1, 8, 64)),
    "urgent_share": (0.1, (0.2,)),
    "prefill_replicas": (0.12, (1, 2)),
    "router": (0.15, ("prefix_aware", "round_robin")),
}


class Replica(NamedTuple):
    """The printed command of each node, and the replica that they should start."""

    commands: list[str]
    config: EngineConfig
    traits: RequestTraits

    @property
    def command(self) -> str:
        """That of the node which takes the requests."""
        return self.commands[0]


def generated_cases(count: int, models: tuple[str, ...] = (), seed: int = 0) -> list[Case]:
    """Cases that a plan could print, which go through the models and the engines in turn."""
    random_source = random.Random(seed)
    models = models or tuple(name for name in shipped_models() if load_model(name).is_decoder)
    cases = []
    for index in range(count):
        turn, place = divmod(index, len(models))
        draws = _draws(models[place], "sglang" if turn % 3 == 1 else "vllm", random_source)
        if case := next(filter(_names_its_checkpoint, filter(could_be_printed, draws)), None):
            cases.append(case)
    return cases


def _names_its_checkpoint(case: Case) -> bool:
    """The oracle has no copy in another type to put in the variable."""
    return CHECKPOINT not in replicas(case)[0].command


def _draws(model: str, engine: str, random_source: random.Random) -> Iterator[Case]:
    for _ in range(60):
        case: Case = {"model": model, "engine": engine, "gpu": random_source.choice(GPUS)}
        for option, (chance, values) in _CHOICES.items():
            if random_source.random() < chance:
                case[option] = random_source.choice(values)
        if "adapters" in case:
            case["adapter_slots"] = case["adapters"]
        if "router" in case:
            case["replicas"] = 2
        if "prefill_replicas" in case:  # a plan never has both, as they share one connector
            case.pop("kv_offload_gib", None)
        yield case | {"text_only": True} if load_model(model).takes_images else case


def could_be_printed(case: Case) -> bool:
    """Whether the case passes the checks that the planner makes on a layout."""
    try:
        return is_launchable(case) and not any(
            startup_error(replica.config, load_calibration(None)) for replica in replicas(case)
        )
    except InputError:  # such as a degree of TP that does not divide the heads
        return False


def is_launchable(case: Case) -> bool:
    """Whether roofcast holds that the engine would start it, given enough memory."""
    scenario = scenario_of(case)
    try:
        check_launchable(load_model(scenario.model), scenario.deployment)
    except InputError:
        return False
    pools = replicas(case)
    if len(pools) > 1 and pairing_refusal(pools[1].config, pools[0].config):
        return False
    return not any(launch_refusal(own.config, scenario.deployment, own.traits) for own in pools)


def scenario_of(case: Case) -> Scenario:
    """The case as roofcast reads it."""
    if "scenario" in case:
        return build(Scenario, serving_values(tomllib.loads(case["scenario"])))
    return scenario_from_options(case | {"workload": "chat", "rate": 1})


def replicas(case: Case, role: str | None = None) -> list[Replica]:
    """The case's replica, and then its prefill replica if it has one.

    A `role` makes the case stand for one pool of a deployment that has two.
    """
    scenario = scenario_of(case)
    sharing = scenario.traffic.sharing
    traits = RequestTraits(
        adapters=np.arange(sharing.adapters) if sharing.adapters else None,
        priorities=np.arange(2) if sharing.urgent_share else None,
    )
    deployment = scenario.deployment
    model = load_model(scenario.model)
    first = resolve(model, deployment, has_adapters=sharing.adapters > 0, role=role)
    return [
        Replica(serve_commands(config, deployment, traits, config.role), config, traits)
        for config in filter(None, (first, resolve_prefill(first, deployment)))
    ]


def router_of(case: Case) -> str | None:
    """The command of the case's router, if it needs one."""
    return router_command(replicas(case)[0].config, scenario_of(case).deployment)


def _yarn(config: EngineConfig) -> bool:
    return config.context > (config.architecture.context or config.context)


def unusual(layout: dict[str, Any]) -> dict[str, Any]:
    """Leave out what a plain replica on one node has, which keeps the stored answers short."""
    return {key: own for key, own in layout.items() if own and (own != 1 or key == "first_gpu")}


def without_peer(answer: dict[str, Any]) -> dict[str, Any]:
    """Leave out of an engine's answer what `sized` lacks: what only the other pool's answer can be
    compared with, and the sizes of requests."""
    return {key: own for key, own in answer.items() if key not in ("peer_needs", "request_bytes")}


def sized(replica: Replica) -> dict[str, Any]:
    """What roofcast assumed, under the keys of the engine's answer."""
    config = replica.config
    if config.engine.name != "sglang":  # whose buffers do not follow its budget
        limits = config.limits._replace(max_batched_tokens=step_tokens(config))
        config = replace(config, limits=limits)
    precision = config.precision
    graphs = captured_graphs(config)
    cache = config.mechanisms.cache
    generation = config.mechanisms.generation
    layout = {
        **{key: getattr(config.parallel, key) for key in ("pp", "ep", "attention_dp", "dcp")},
        "nodes": config.nodes,
        "all_to_all": config.all_to_all,
        "drafter": drafter(config.architecture, generation, config.engine.name),
        "verified": config.decode_query_len,
        "node_gpus": config.nodes > 1 and config.gpus // config.nodes,
    }
    assumed = unusual(layout) | {
        "tp": config.parallel.tp,
        "context": config.context,
        "budget": config.limits.max_batched_tokens,
        "block": page_tokens(config),
        "bits": int(DTYPES[running_dtype(config)].bits),
        "yarn": _yarn(config),
        "quantised": precision.quantised is not None,
        "fp8_cache": precision.kv == "fp8",
        "images": config.takes_images,
        "slots": config.adapter_slots,
        "priorities": replica.traits.priorities is not None,
        "role": config.role,
        "offload_gib": round(config.mechanisms.placement.weights_offload_gib),
        "keeps_windows": bool(config.stage.state.windows) and config.engine.keeps_windows,
    }
    if config.engine.name == "trtllm":
        return assumed | {
            "all_to_all": None,  # it chooses these kernels by itself
            "sequences": config.limits.max_num_seqs,
            "graph": None if config.role == "prefill" else graphs.max_tokens,
            "fraction": config.engine.memory_fraction,
            "prefixes": cache.prefix_caching,
            "chunked": config.engine.chunked,
            "host_gib": cache.kv_offload_gib or 0,
        }
    if config.engine.name == "vllm":
        return assumed | {
            "sequences": config.limits.max_num_seqs,
            "graph": graphs.max_tokens,
            "pool": config.engine.pool,
            "fraction": config.engine.memory_fraction,
            "prefixes": cache.prefix_caching,
            "host_gib": cache.kv_offload_gib or None,
        }
    # It resolves a default only for these models, and otherwise leaves that to its pool.
    has_default = config.architecture.model_type.startswith("deepseek_v4")
    return assumed | {
        "sequences": config.limits.max_num_seqs if has_default else config.given_num_seqs,
        "decode_graph": graphs.decode.max_tokens,
        "prefill_graph": graphs.prefill.max_tokens,
        "fraction": round(static_fraction(config), 3),
        "prefixes": config.caches_prefixes,
        "host_cache": bool(cache.kv_offload_gib),
    }
