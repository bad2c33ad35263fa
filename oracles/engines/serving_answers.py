"""Asks the engines and their tools what a printed command resolves to."""

import argparse
import importlib
import json
import multiprocessing
import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from oracles.engines.checkpoints import among_checkpoints, write_draft_head
from oracles.engines.serving_cases import unusual
from oracles.engines.sglang_stand_ins import sglang_arguments
from oracles.engines.vllm_stand_ins import vllm_config
from roofcast.models.hardware.devices import Device

Question = tuple[str, Device]
Answer = dict[str, Any]

_VLLM_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode"}
# The engines' names for roofcast's all-to-all kernels and drafters.
_ALL_TO_ALL = {
    "none": None,
    "allgather_reducescatter": None,
    "deepep_low_latency": "deepep_low_latency",
    "deepep_high_throughput": "deepep_normal",
    "flashinfer_nvlink_one_sided": "nvlink_one_sided",
    "flashinfer_nvlink_two_sided": "nvlink_two_sided",
}
_SGLANG_DRAFTERS = {
    None: None,
    "EAGLE": "eagle",
    "EAGLE3": "eagle3",
    "STANDALONE": "model",
    "NGRAM": "ngram",
}
# What a user would put in the variables of a command. Nothing connects to them.
_ADDRESSES = {
    "REPLICA_URLS": "http://127.0.0.1:8001 http://127.0.0.1:8002",
    "PREFILL_URLS": "http://127.0.0.1:8001 http://127.0.0.1:8002",
    "DECODE_URLS": "http://127.0.0.1:8003 http://127.0.0.1:8004",
    "HEAD_ADDRESS": "127.0.0.1",
}
_WITH_BOOTSTRAP_PORTS = {"PREFILL_URLS": "http://127.0.0.1:8001,8998 http://127.0.0.1:8002,8999"}


def ask(questions: list[Question], lengths: tuple[int, ...] = ()) -> dict[Question, Answer]:
    """Answer each command on its GPU. SGLang gets a process, and so does vLLM for each vendor.

    With `lengths`, vLLM also says what a request of each takes from its KV pool.
    """
    batches: dict[str, list[Question]] = defaultdict(list)
    for command, device in sorted(set(questions), key=lambda each: (each[1].id, each[0])):
        batches["sglang" if "sglang" in command else device.vendor].append((command, device))
    answers: dict[Question, Answer] = {}
    for batch in batches.values():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            own = process.submit(_answer_all, batch, lengths).result()
            answers |= zip(batch, own, strict=True)
    return answers


def _answer_all(questions: list[Question], lengths: tuple[int, ...]) -> list[Answer]:
    # The engines would otherwise ask the routing table for this machine's address.
    os.environ["VLLM_HOST_IP"] = os.environ["SGLANG_HOST_IP"] = "127.0.0.1"
    with among_checkpoints():
        return [_answer(command, device, lengths) for command, device in questions]


def _answer(command: str, device: Device, lengths: tuple[int, ...]) -> Answer:
    askers: dict[str, Callable[[list[str], Device], Answer]] = {
        "vllm bench serve ": _benchmark,
        "vllm serve ": partial(_vllm, lengths=lengths),
        "sglang serve ": _sglang,
        "vllm-router ": _vllm_router,
        "python -m sglang_router.launch_router ": _sglang_router,
    }
    start = next(start for start in askers if start in command)
    variables = _ADDRESSES | (_WITH_BOOTSTRAP_PORTS if "sglang" in start else {})
    assignments, _, options = command.partition(start)
    if "$DRAFT_HEAD" in options:
        variables["DRAFT_HEAD"] = write_draft_head(options.removeprefix("--model-path ").split()[0])
    try:
        with mock.patch.dict(os.environ, re.findall(r"(\w+)=(\w+) ", assignments)):
            return askers[start](_words(options, variables), device)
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


def _vllm(words: list[str], device: Device, lengths: tuple[int, ...]) -> Answer:
    config = vllm_config(words, device)
    from oracles.engines.vllm_layers import build_layers
    from oracles.engines.vllm_pool import request_bytes

    parallel, speculation = config.parallel_config, config.speculative_config
    backend = build_layers(config, whole=bool(lengths))
    model, cache, scheduler = config.model_config, config.cache_config, config.scheduler_config
    images = model.multimodal_config and model.multimodal_config.get_limit_per_prompt("image")
    transfer = config.kv_transfer_config
    ranks = parallel.data_parallel_size
    tp = parallel.tensor_parallel_size * ranks
    has_exchange = parallel.enable_expert_parallel and ranks > 1
    extra = transfer.kv_connector_extra_config if transfer else {}
    layout = {
        "pp": parallel.pipeline_parallel_size,
        "ep": tp if parallel.enable_expert_parallel else 1,
        "attention_dp": ranks,
        "dcp": parallel.decode_context_parallel_size,
        "nodes": parallel.nnodes,
        "all_to_all": has_exchange and _ALL_TO_ALL[parallel.all2all_backend],
        "drafter": speculation and speculation.method.removeprefix("draft_"),
        "verified": speculation and speculation.num_speculative_tokens + 1,
        # The first of the replica's GPUs that this node has, and how many follow.
        "first_gpu": parallel.data_parallel_rank * parallel.world_size
        + parallel.node_rank_within_dp * parallel.local_world_size,
        "node_gpus": parallel.nnodes > 1
        and parallel.data_parallel_size_local * parallel.local_world_size,
        # NIXL refuses a peer for which this differs.
        "peer_needs": transfer
        and ("any" if extra.get("enforce_handshake_compat") is False else backend),
    }
    answer = unusual(layout) | {
        "tp": tp,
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
        "sequences": scheduler.max_num_seqs // parallel.pipeline_parallel_size,
        "graph": _vllm_graph(config),
        "pool": "extensible" if cache.enable_extensible_kv_cache else "total",
        "fraction": cache.resolved_gpu_memory_utilization,
        "prefixes": cache.enable_prefix_caching,
        "host_gib": cache.kv_offloading_size,
    }
    return answer | {"request_bytes": request_bytes(config, lengths)} if lengths else answer


def _vllm_graph(config: Any) -> int:
    """The tokens of the largest graph of the model itself. A draft's graphs may be larger."""
    graphs = config.compilation_config
    if not graphs.cudagraph_mode:
        return 0
    if not config.speculative_config:
        return int(graphs.max_cudagraph_capture_size)
    decode = graphs.max_decode_cudagraph_capture_requests * config.uniform_decode_query_len
    decode = min(decode, graphs.max_cudagraph_capture_size)
    return int(max(decode, graphs.max_prefill_cudagraph_capture_tokens))


def _sglang(words: list[str], device: Device) -> Answer:
    arguments = sglang_arguments(words, device)
    from sglang.srt.arg_groups.model_override_base import model_config_of, resolved_view

    model, resolved = model_config_of(arguments), resolved_view(arguments)
    role = None if resolved.disaggregation_mode == "null" else resolved.disaggregation_mode
    graphs = resolved.cuda_graph_config
    ranks = resolved.attn_dp_size
    kernel = resolved.moe_a2a_backend
    drafter = _SGLANG_DRAFTERS[resolved.speculative_algorithm]
    has_own_head = resolved.speculative_draft_model_path in (None, resolved.model_path)
    node_gpus = resolved.tp_size * resolved.pp_size // resolved.nnodes
    requests = resolved.max_running_requests
    layout = {
        "pp": resolved.pp_size,
        "ep": resolved.ep_size,
        "attention_dp": ranks,
        "dcp": resolved.dcp_size,
        "nodes": resolved.nnodes,
        "all_to_all": f"deepep_{resolved.deepep_mode}"
        if kernel == "deepep"
        else _ALL_TO_ALL[kernel],
        "drafter": "mtp" if drafter == "eagle" and has_own_head else drafter,
        "verified": drafter and resolved.speculative_num_draft_tokens,
        "first_gpu": resolved.node_rank * node_gpus,
        "node_gpus": resolved.nnodes > 1 and node_gpus,
    }
    return unusual(layout) | {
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
        "sequences": requests and requests // ranks // resolved.pp_size,
        "decode_graph": _largest_graph(graphs.decode) * (layout["verified"] or 1),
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
