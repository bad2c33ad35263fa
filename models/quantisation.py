"""The types in which a checkpoint stores its weights, from its `quantization_config`."""

import fnmatch
from collections.abc import Mapping
from typing import Any

from .config import Config
from .dtypes import LAYER_ROLES, SPELLINGS, Precision
from .errors import InputError

_SKIP_KEYS = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules")
# A module of each role, under the names that checkpoints use.
_MODULES = {
    "attention": ("self_attn.o_proj",),
    "mlp": ("mlp.down_proj", "feed_forward.down_proj"),
    "experts": ("mlp.experts.0.down_proj", "feed_forward.experts.0.down_proj"),
    "shared_experts": (
        "mlp.shared_experts.down_proj",
        "mlp.shared_expert.down_proj",
        "feed_forward.shared_expert.down_proj",
    ),
}


def stored_precision(config: Config, layers: int) -> Precision:
    base = SPELLINGS.get(str(config.get("dtype")), "bf16")
    scheme = config.get("quantization_config")
    if not scheme:
        return Precision(base, {}, base)
    try:
        dtype = _dtype(scheme)
        skipped = [str(name) for key in _SKIP_KEYS for name in scheme.get(key) or []]
    except (AttributeError, KeyError, TypeError, StopIteration):
        raise InputError(
            f"roofcast does not understand the quantization_config {scheme!r:.80}. "
            "Name the unquantised model, and give the type with --weight-dtype."
        ) from None
    roles = [role for role in LAYER_ROLES if not _is_skipped(role, layers // 2, skipped)]
    kv = "fp8" if scheme.get("kv_cache_quant_algo") or scheme.get("kv_cache_scheme") else base
    return Precision(base, dict.fromkeys(roles, dtype), kv)


def _dtype(scheme: Mapping[str, Any]) -> str:
    if algorithm := scheme.get("quant_algo"):
        return {"FP8": "fp8", "NVFP4": "nvfp4", "W4A16_AWQ": "int4"}[algorithm]
    match scheme["quant_method"]:
        case "fp8" | "fbgemm_fp8":
            return "fp8_block" if scheme.get("weight_block_size") else "fp8"
        case "mxfp4":
            return "mxfp4"
        case "gptq" | "awq":
            return {4: "int4", 8: "int8_weights"}[scheme["bits"]]
        case "bitsandbytes":
            return "nf4" if scheme.get("load_in_4bit") else "int8_weights"
        case "compressed-tensors":
            group = next(iter(scheme["config_groups"].values()))
            weights = group["weights"]
            return {
                ("float", 8): "fp8_block" if weights.get("block_structure") else "fp8",
                ("float", 4): "mxfp4" if weights.get("group_size") == 32 else "nvfp4",
                ("int", 8): "int8" if group.get("input_activations") else "int8_weights",
                ("int", 4): "int4",
            }[weights["type"], weights["num_bits"]]
    raise KeyError(scheme["quant_method"])


def _is_skipped(role: str, layer: int, patterns: list[str]) -> bool:
    """Whether the checkpoint leaves a middle layer's matrices of this role unquantised."""
    names = [f".model.layers.{layer}.{module}." for module in _MODULES[role]]
    globs = [glob for pattern in patterns for glob in _globs(pattern)]
    return any(fnmatch.fnmatchcase(name, glob) for glob in globs for name in names)


def _globs(pattern: str) -> list[str]:
    """Regular expressions are read as globs with choices, so that none from a file is ever run."""
    if not pattern.startswith("re:"):
        return [f"*.{pattern.removeprefix('language_model.')}.*"]
    text = pattern[3:].replace(".*", "*").replace("\\d+", "*").replace("\\", "").strip("^$")
    head, _, rest = text.partition("(")
    choices, _, tail = rest.partition(")")
    return [f"*{head}{choice}{tail}*" for choice in choices.split("|")]
