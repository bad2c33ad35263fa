"""Asks the engines and their tools what a printed command resolves to."""

import argparse
import importlib
import json
import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from oracles.engines.checkpoints import among_checkpoints
from oracles.engines.sglang_stand_ins import sglang_arguments
from oracles.engines.vllm_stand_ins import vllm_config
from roofcast.models.hardware.devices import Device

Answer = dict[str, Any]

_VLLM_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode"}
# What a user would put in the variables of a router's command. Nothing connects to them.
_ADDRESSES = {
    "REPLICA_URLS": "http://127.0.0.1:8001 http://127.0.0.1:8002",
    "PREFILL_URLS": "http://127.0.0.1:8001 http://127.0.0.1:8002",
    "DECODE_URLS": "http://127.0.0.1:8003 http://127.0.0.1:8004",
}
_WITH_BOOTSTRAP_PORTS = {"PREFILL_URLS": "http://127.0.0.1:8001,8998 http://127.0.0.1:8002,8999"}


def answer_all(questions: list[tuple[str, Device]]) -> list[Answer]:
    """Answer each command on its GPU. They must be for one engine, and for vLLM one vendor."""
    with among_checkpoints():
        return [_answer(command, device) for command, device in questions]


def _answer(command: str, device: Device) -> Answer:
    askers: dict[str, Callable[[list[str], Device], Answer]] = {
        "vllm bench serve ": _benchmark,
        "vllm serve ": _vllm,
        "sglang serve ": _sglang,
        "vllm-router ": _vllm_router,
        "python -m sglang_router.launch_router ": _sglang_router,
    }
    start = next(start for start in askers if start in command)
    variables = _ADDRESSES | (_WITH_BOOTSTRAP_PORTS if "sglang" in start else {})
    try:
        return askers[start](_words(command.partition(start)[2], variables), device)
    except (Exception, SystemExit) as error:  # whatever the tool raises is its refusal
        return {"refused": " ".join(f"{type(error).__name__}: {error}".split())[:300]}


def _words(text: str, variables: dict[str, str]) -> list[str]:
    """The words that a real shell makes of the text."""
    script = f"printf '%s\\0' {text}"
    output = subprocess.check_output(["sh", "-c", script], env=os.environ | variables, text=True)
    return output.split("\0")[:-1]


def _is_stretched(config: Any, words: list[str]) -> bool:
    """Whether the command gave the model YaRN, and left it the checkpoint's own base frequency."""
    folder = words[1] if words[0] == "--model-path" else words[0]
    stored = json.loads(Path(folder, "config.json").read_text())
    rope = getattr(config, "rope_parameters", None) or {}
    is_added = rope.get("rope_type") == "yarn" and "yarn" not in json.dumps(stored)
    return is_added and rope["rope_theta"] == stored.get("rope_theta")


def _vllm(words: list[str], device: Device) -> Answer:
    config = vllm_config(words, device)
    from oracles.engines.vllm_layers import build_layers

    build_layers(config)
    model, cache, scheduler = config.model_config, config.cache_config, config.scheduler_config
    images = model.multimodal_config and model.multimodal_config.get_limit_per_prompt("image")
    transfer = config.kv_transfer_config
    return {
        "tp": config.parallel_config.tensor_parallel_size,
        "context": model.max_model_len,
        "budget": scheduler.max_num_batched_tokens,
        "block": cache.block_size,
        "bits": 8 * model.dtype.itemsize,
        "yarn": _is_stretched(model.hf_text_config, words),
        "quantised": model.quantization is not None,
        "fp8_cache": cache.cache_dtype.startswith("fp8"),
        "images": bool(images),
        "slots": config.lora_config.max_loras if config.lora_config else 0,
        "priorities": scheduler.policy == "priority",
        "role": transfer and _VLLM_ROLES.get(transfer.kv_role),
        "offload_gib": round(config.offload_config.uva.cpu_offload_gb),
        "keeps_windows": bool(scheduler.disable_hybrid_kv_cache_manager),
        "sequences": scheduler.max_num_seqs,
        "graph": config.compilation_config.max_cudagraph_capture_size,
        "pool": "extensible" if cache.enable_extensible_kv_cache else "total",
        "fraction": cache.resolved_gpu_memory_utilization,
        "prefixes": cache.enable_prefix_caching,
        "host_gib": cache.kv_offloading_size,
    }


def _sglang(words: list[str], device: Device) -> Answer:
    arguments = sglang_arguments(words, device)
    from sglang.srt.arg_groups.model_override_base import model_config_of, resolved_view

    model, resolved = model_config_of(arguments), resolved_view(arguments)
    role = None if resolved.disaggregation_mode == "null" else resolved.disaggregation_mode
    graphs = resolved.cuda_graph_config
    return {
        "tp": resolved.tp_size,
        "context": model.context_len,
        "budget": resolved.chunked_prefill_size,
        "block": resolved.page_size,
        "bits": 8 * model.dtype.itemsize,
        "yarn": _is_stretched(model.hf_text_config, words),
        "quantised": model.quantization is not None,
        "fp8_cache": resolved.kv_cache_dtype.startswith("fp8"),
        "images": bool(model.is_multimodal),
        "slots": resolved.max_device_loras if resolved.enable_lora else 0,
        "priorities": resolved.enable_priority_scheduling,
        "role": role,
        "offload_gib": resolved.cpu_offload_gb,
        "keeps_windows": resolved.disable_hybrid_swa_memory,
        "sequences": resolved.max_running_requests,
        "decode_graph": _largest_graph(graphs.decode),
        "prefill_graph": _largest_graph(graphs.prefill),
        "fraction": round(resolved.mem_fraction_static, 3),
        "prefixes": not resolved.disable_radix_cache,
        "host_cache": resolved.enable_hierarchical_cache,
    }


def _largest_graph(phase: Any) -> int:
    return 0 if phase.backend == "disabled" else max(phase.bs or [0])


def _vllm_router(words: list[str], _: Device) -> Answer:
    return _router("vllm_router", words)


def _sglang_router(words: list[str], _: Device) -> Answer:
    return _router("sglang_router", words)


def _router(package: str, words: list[str]) -> Answer:
    kind = importlib.import_module(f"{package}.router_args").RouterArgs
    parser = argparse.ArgumentParser()
    kind.add_cli_args(parser)
    arguments = kind.from_cli_args(parser.parse_args(words))
    arguments._validate_router_args()
    return {
        "host": arguments.host,
        "policy": arguments.policy,
        "workers": len(arguments.worker_urls),
        "bootstrap_ports": [port for _, port in arguments.prefill_urls],
        "decoders": len(arguments.decode_urls),
    }


def _benchmark(words: list[str], device: Device) -> Answer:
    vllm_config([words[words.index("--model") + 1]], device)  # it installs the stand-ins
    from vllm.benchmarks.serve import add_cli_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    add_cli_args(parser)
    arguments = parser.parse_args(words)
    return {"port": arguments.port, "requests": arguments.num_prompts}
