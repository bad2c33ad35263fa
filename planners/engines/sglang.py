"""The launch values that follow SGLang's own rules. Its flags are in `data/tools/sglang.toml`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...estimators.memory.sglang_pool import static_fraction
from ...models.base.units import GIB
from ...models.serving.engine_config import EngineConfig
from ...models.serving.engines import SchedulerConfig
from .settings import limits_to_give, yarn_overrides
from .table import is_between

GB_PER_GIB = GIB / 1e9


def sglang_values(config: EngineConfig, common: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that replace, or add to, the `common` ones."""
    engine = config.engine
    # A limit on sequences that is given changes SGLang's graphs and its reserve of memory, whatever
    # its value. So no value counts as the default.
    sequences, tokens = config.limits
    default = SchedulerConfig(
        0 if config.given_num_seqs else sequences,
        engine.default_limits(config.device).max_batched_tokens,
    )
    host_cache_gib = config.mechanisms.cache.kv_offload_gib or 0
    rank_cache_gb = math.ceil(host_cache_gib * GB_PER_GIB / config.gpus)
    free_bytes = config.device.memory_bytes - config.weights_bytes
    values: dict[str, Any] = {
        **limits_to_give(config, default),
        "hf_overrides": yarn_overrides(config, "rope_scaling", has_theta=True),
        "rank_host_cache_gb": rank_cache_gb or None,
        "host_cache_is_smaller": rank_cache_gb * 1e9 < free_bytes,
        "page_tokens": engine.block_tokens,
        "chunk_splits_page": tokens % engine.block_tokens,
    }
    # Older releases keep room for images even when they reject them, unless given a fraction.
    keeps_room = common["text_only"] and is_between(engine.version, until="1.0.1")
    if keeps_room and not common["memory_fraction"]:
        unscaled = replace(engine, long_context_factor=1)  # SGLang scales a given fraction itself
        values["memory_fraction"] = round(static_fraction(replace(config, engine=unscaled)), 3)
    return values
