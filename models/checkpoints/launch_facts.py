"""Reads the keys of a config.json that decide how an engine must be started."""

from collections.abc import Mapping
from typing import Any

from ..llm.checkpoint import Checkpoint
from .config import Config

# With these kinds of rotary scaling, engines take max_position_embeddings for the context.
_PLAIN_ROPE_TYPES = ("", "llama3", "yarn", "mrope")
# Engines prefer these keys to max_position_embeddings, and do not agree on their order.
_OTHER_CONTEXT_KEYS = ("model_max_length", "seq_length", "max_sequence_length")
_GROUPED_BY_DEFAULT = {"gptq": 128, "awq": 128}


def read_checkpoint(document: Mapping[str, Any]) -> Checkpoint:
    """Read a config.json that has already been read as an architecture without error."""
    config = Config(document)
    scheme = _table(config.get("quantization_config"))
    rope = _table(config.get("rope_scaling") or config.get("rope_parameters"))
    rope_type = str(rope.get("rope_type") or rope.get("type") or "").removeprefix("default")
    theta = rope.get("rope_theta") or config.get("rope_theta")
    has_other_key = any(config.get(key) for key in _OTHER_CONTEXT_KEYS)
    return Checkpoint(
        quant_method=str(scheme.get("quant_method") or "modelopt") if scheme else "",
        group_size=_group_size(scheme),
        rope_type=rope_type,
        rope_theta=theta if isinstance(theta, int | float) else None,
        has_plain_context=rope_type in _PLAIN_ROPE_TYPES and not has_other_key,
    )


def _table(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _group_size(scheme: Mapping[str, Any]) -> int:
    group = _table(next(iter(_table(scheme.get("config_groups")).values()), None))
    weights = _table(group.get("weights")) or scheme
    block = weights.get("weight_block_size") or weights.get("block_structure")
    usual = _GROUPED_BY_DEFAULT.get(str(scheme.get("quant_method")))
    size = block[-1] if isinstance(block, list) else weights.get("group_size", usual)
    return max(size, 1) if isinstance(size, int) else 1
