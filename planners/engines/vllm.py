"""The launch values that follow vLLM's own rules. Its flags are in `data/tools/vllm.toml`."""

from dataclasses import replace
from typing import Any

from ...models.serving.cuda_graphs import captured_graphs
from ...models.serving.engine_config import EngineConfig
from ...models.serving.engines import SchedulerConfig
from .settings import limits_to_give, yarn_overrides
from .table import is_between


def vllm_values(config: EngineConfig) -> dict[str, Any]:
    """Return the values that replace, or add to, those of `launch_values`."""
    model = config.architecture
    host_cache_gib = config.mechanisms.cache.kv_offload_gib
    # Until 0.12 the base frequency has a key of its own, outside the rotary scaling.
    has_theta = is_between(config.engine.version, since="0.12")
    rope_key = "rope_parameters" if has_theta else "rope_scaling"
    values = {
        **limits_to_give(config, _default_limits(config)),
        "hf_overrides": yarn_overrides(config, rope_key, has_theta),
        "kv_offload_gib": f"{host_cache_gib:g}" if host_cache_gib else None,
    }
    if captured_graphs(config) == captured_graphs(replace(config, max_graph_tokens=None)):
        values["max_graph_tokens"] = None
    # Unlike SGLang, vLLM knows that Gemma 3's positions already include its rotary scaling.
    if model.model_type == "gemma3" and config.context == model.context:
        values["context"] = None
    return values


def _default_limits(config: EngineConfig) -> SchedulerConfig:
    """Return the default of each limit, when vLLM is given the other one.

    A step must hold a whole prompt unless prompts are chunked. From 0.11.1, vLLM lowers each
    default to what the other limit could fill, where older releases would refuse the pair.
    """
    sequences, tokens = config.engine.default_limits(config.device)
    sized_sequences, sized_tokens = config.limits
    if not config.engine.chunked:
        tokens = max(tokens, config.context)
    if is_between(config.engine.version, since="0.11.1"):
        sequences = min(sequences, sized_tokens)
        tokens = min(tokens, sized_sequences * config.context)
    return SchedulerConfig(sequences, tokens)
