"""How SGLang is told each launch setting, and which of them it would choose by itself."""

import math
import operator
from dataclasses import asdict, replace

from ...estimators.serving.memory_sglang import static_fraction
from ...models.base.units import GIB
from ...models.serving.engine_config import EngineConfig
from .flags import Flag, compact_json, is_between
from .settings import TORCH_NAMES, LaunchSettings, Yarn, unless

_USUAL_ADAPTER_SLOTS = 8
_USUAL_PREFILL_TOKENS = 16384
_NO_IMAGES = compact_json({"image": 0, "video": 0})
_CACHE_TYPES = {"fp8": "fp8_e4m3", "bf16": "bfloat16"}


def _overrides(yarn: Yarn) -> str:
    return compact_json({"max_position_embeddings": yarn.context, "rope_scaling": asdict(yarn)})


def _above_usual_prefill(tokens: int) -> int | None:
    """A second limit on a step's prompt tokens, which newer releases raise to the chunk."""
    return tokens if tokens > _USUAL_PREFILL_TOKENS else None


FLAGS = (
    Flag("revision", "--revision"),
    Flag("host", "--host"),
    Flag("port", "--port"),
    Flag("tp", "--tp-size"),
    Flag("context", "--context-length"),
    Flag("yarn", "--json-model-override-args", _overrides),
    Flag("max_num_seqs", "--max-running-requests"),
    Flag("max_batched_tokens", "--chunked-prefill-size"),
    Flag("max_batched_tokens", "--max-prefill-tokens", _above_usual_prefill, until="1.0.1"),
    Flag("max_graph_tokens", "--cuda-graph-max-bs", until="0.5.18"),
    Flag("max_graph_tokens", "--cuda-graph-max-bs-decode", since="0.5.18"),
    Flag("memory_fraction", "--mem-fraction-static"),
    Flag("dtype", "--dtype", TORCH_NAMES.get),
    Flag("quantisation", "--quantization"),
    Flag("kv_dtype", "--kv-cache-dtype", _CACHE_TYPES.get),
    Flag("weights_offload_gib", "--cpu-offload-gb"),
    Flag("remote_code", "--trust-remote-code"),
    Flag("text_only", "--limit-mm-data-per-request", lambda _: _NO_IMAGES, "0.5.7", "1.0.1"),
    Flag("text_only", "--disable-multimodal", since="1.0.1"),
    Flag("adapters", "--enable-lora", since="0.5.2"),
    Flag("adapters", "--lora-target-modules", lambda _: "all", since="0.5.2"),
    Flag("adapter_rank", "--max-lora-rank"),
    Flag("adapter_slots", "--max-loras-per-batch", until="1.0.1"),
    Flag("adapter_slots", "--max-device-loras", since="1.0.1"),
    Flag("prefix_caching", "--disable-radix-cache", operator.not_),
    Flag("host_cache", "--enable-hierarchical-cache", bool, since="0.4.6"),
    Flag("host_cache", "--hicache-size", since="0.4.6"),
    Flag("priorities", "--enable-priority-scheduling", since="0.5.3"),
    Flag("priorities", "--schedule-low-priority-values-first", since="0.5.3"),
    Flag("role", "--disaggregation-mode", since="0.4.6"),
)


def start(version: str) -> list[str]:
    """The words before the model."""
    if is_between(version, until="0.5.9"):
        return ["python", "-m", "sglang.launch_server", "--model-path"]
    return ["sglang", "serve", "--model-path"]


def environment(server: EngineConfig, settings: LaunchSettings) -> list[str]:
    """The shell's assignments that go before the command. SGLang needs none."""
    return []


def own_settings(server: EngineConfig, common: LaunchSettings) -> LaunchSettings:
    """The common settings, less those that SGLang would choose anyway, and with its own.

    By default it listens on loopback alone, where no router or client on another node reaches it,
    and on a port that the benchmark does not try.
    """
    rank_cache_gb = (server.mechanisms.cache.kv_offload_gib or 0) * GIB / 1e9 / server.gpus
    return replace(
        common,
        host="0.0.0.0",
        port=8000,
        memory_fraction=common.memory_fraction or _fraction_for_text(server, common),
        adapter_slots=unless(common.adapter_slots, _USUAL_ADAPTER_SLOTS),
        host_cache=math.ceil(rank_cache_gb) or None,
    )


def _fraction_for_text(server: EngineConfig, common: LaunchSettings) -> float | None:
    """Older releases keep room for images even when they reject them, unless given a fraction."""
    if not (common.text_only and is_between(server.engine.version, until="1.0.1")):
        return None
    unscaled = replace(server.engine, long_context_factor=1)  # SGLang scales a given one itself
    return round(static_fraction(replace(server, engine=unscaled)), 3)
