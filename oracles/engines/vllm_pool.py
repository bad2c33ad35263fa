"""Has vLLM lay out its KV cache for a whole model, as its engine core does at start-up.

Import this after `vllm_stand_ins.vllm_config` has run.
"""

from typing import Any

from vllm.config import set_current_vllm_config
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder
from vllm.v1.worker import worker_base
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

from oracles.engines.vllm_layers import process_groups


def request_bytes(config: Any, lengths: tuple[int, ...]) -> list[int]:
    """Return the pool that one request of each length needs, below which vLLM does not start."""
    groups = _cache_groups(config)
    builder = get_kv_cache_config_builder(config)
    sizes = []
    for tokens in lengths:
        config.model_config.max_model_len = tokens
        sizes.append(int(planning._max_memory_usage_bytes_from_groups(builder, config, groups)))
    return sizes


def _cache_groups(config: Any) -> list[Any]:
    """Return the groups of layers that share a block table. All layers must have been built."""
    with set_current_vllm_config(config), process_groups(config):
        layers = get_kv_cache_layer_configs(config)
        if state_tokens := planning.resolve_mamba_block_size(config, [layers]):
            config.cache_config.mamba_block_size = state_tokens
            layers = get_kv_cache_layer_configs(config)
        backends = worker_base.get_current_attn_backends(config)
        layouts = [each.name for each in worker_base.get_supported_kv_cache_layouts(backends)]
        resolve_kv_cache_layout(config, [layouts], layers.values())
        return list(planning.get_global_kv_cache_groups(config, [layers]))
