"""The launch values that follow vLLM's own rules. Its flags are in `data/tools/vllm.toml`."""

from dataclasses import replace
from typing import Any

from ...models.serving.cuda_graphs import captured_graphs
from ...models.serving.engine_config import EngineConfig
from ...models.serving.engines import SchedulerConfig
from .settings import limits_to_give, yarn_overrides
from .table import is_between


def vllm_values(server: EngineConfig) -> dict[str, Any]:
    """Return the values that replace, or add to, those of `launch_values`."""
    model = server.architecture
    host_cache_gib = server.mechanisms.cache.kv_offload_gib
    # Until 0.12 the base frequency has a key of its own, outside the rotary scaling.
    has_theta = is_between(server.engine.version, since="0.12")
    rope_key = "rope_parameters" if has_theta else "rope_scaling"
    values = {
        **limits_to_give(server, _default_limits(server)),
        "hf_overrides": yarn_overrides(server, rope_key, has_theta),
        "kv_offload_gib": f"{host_cache_gib:g}" if host_cache_gib else None,
    }
    if captured_graphs(server) == captured_graphs(replace(server, max_graph_tokens=None)):
        values["max_graph_tokens"] = None
    # Unlike SGLang, vLLM knows that Gemma 3's positions already include its rotary scaling.
    if model.model_type == "gemma3" and server.context == model.context:
        values["context"] = None
    return values


def _default_limits(server: EngineConfig) -> SchedulerConfig:
    """Return the default of each limit, when vLLM is given the other one.

    A step must hold a whole prompt unless prompts are chunked. From 0.11.1, vLLM lowers each
    default to what the other limit could fill, where older releases would refuse the pair.
    """
    sequences, tokens = server.engine.default_limits(server.device)
    sized_sequences, sized_tokens = server.limits
    if not server.engine.chunked:
        tokens = max(tokens, server.context)
    if is_between(server.engine.version, since="0.11.1"):
        sequences = min(sequences, sized_tokens)
        tokens = min(tokens, sized_sequences * server.context)
    return SchedulerConfig(sequences, tokens)
