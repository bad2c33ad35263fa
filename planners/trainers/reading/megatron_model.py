"""The model that the flags of a Megatron command describe."""

import ast
import json
import math
from contextlib import suppress
from typing import Any

from ....models.base.errors import InputError, error_context
from ....models.checkpoints.catalogue import load_model, shipped_models
from ...engines.table import load_table
from .layered import Settings

_MOST_LAYERS = 4096
_SHAPE = ("num_hidden_layers", "hidden_size", "num_attention_heads")


def shaped_model(flags: Settings, path: str) -> str:
    """Return the name of a built-in model with the command's sizes, or else its config as JSON."""
    config = _config(flags, path)
    text = json.dumps({"model_type": config["model_type"]} | config)
    with error_context(path):
        own = load_model(text)
    shape = own.shape, own.embedding
    alike = (load_model(name) for name in _with_these_layers(config))
    fits = (each for each in alike if (each.shape, each.embedding) == shape)
    return next((each.name for each in fits if not each.precision.quantised), text)


def _with_these_layers(config: Settings) -> list[str]:
    models = shipped_models().items()
    return [name for name, own in models if all(own.get(key) == config[key] for key in _SHAPE)]


def _config(flags: Settings, path: str) -> dict[str, Any]:
    """Return the Hugging Face config of the nearest family, with the command's sizes."""
    facts = load_table("megatron").facts
    config: dict[str, Any] = {
        key: flags[name] for name, key in facts["shape"].items() if name in flags
    }
    fix = "Give MODEL, as a built-in name or the model's config.json."
    for name, key in facts["shape"].items():
        is_needed = key in _SHAPE or name in flags
        if is_needed and not (type(config.get(key)) is int and config[key] > 0):
            raise InputError(f"{path}: {name} is not given as a number. {fix}")
    is_gated = bool({"--swiglu", "--quick-geglu"} & flags.keys())
    others = [
        name for name in flags if name.startswith(("--hybrid-", "--mamba-", "--linear-attention-"))
    ]
    if others or ("num_experts" in config and not is_gated):
        raise InputError(f"{path}: roofcast cannot build this kind of model from flags. {fix}")

    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    config.setdefault("intermediate_size", hidden * 8 // 3 // 64 * 64 if is_gated else 4 * hidden)
    groups = config.pop("num_key_value_heads", 1)
    has_biases = "--disable-bias-linear" not in flags
    config |= {
        "model_type": _family(flags, is_gated),
        "num_key_value_heads": groups if "--group-query-attention" in flags else heads,
        "tie_word_embeddings": "--untie-embeddings-and-output-weights" not in flags,
        "attention_bias": has_biases or "--add-qkv-bias" in flags,
        "mlp_bias": has_biases,
        "torch_dtype": "bfloat16",
    }
    if "--multi-latent-attention" in flags:
        config = facts["latent_attention"] | {"q_lora_rank": None} | config
    if config["model_type"] in ("deepseek_v3", "glm4_moe"):
        config |= {"use_qk_norm": "--qk-layernorm" in flags} | _experts(config, flags, path)
    if "vocab_size" not in config:
        config["vocab_size"] = _vocabulary(config, flags, path)
    multiple = config.pop("vocabulary_multiple", 128)
    return config | {"vocab_size": math.ceil(config["vocab_size"] / multiple) * multiple}


def _family(flags: Settings, is_gated: bool) -> str:
    if "--multi-latent-attention" in flags:
        return "deepseek_v3"
    if "--num-experts" in flags:
        return "glm4_moe"
    if is_gated:
        has_qkv_bias = "--add-qkv-bias" in flags
        return "qwen3" if "--qk-layernorm" in flags else "qwen2" if has_qkv_bias else "llama"
    positions = flags.get("--position-embedding-type", "learned_absolute")
    others = {"--use-rotary-position-embeddings", "--no-position-embedding"} & flags.keys()
    return "gpt2" if positions == "learned_absolute" and not others else "nemotron"


def _experts(config: Settings, flags: Settings, path: str) -> dict[str, Any]:
    """`--moe-layer-freq` is a period, or a sum of lists with a 1 for each layer of experts."""
    layers = min(config["num_hidden_layers"], _MOST_LAYERS)
    period = flags.get("--moe-layer-freq", 1)
    pattern: object = None
    if type(period) is int and period > 0:
        pattern = [int(layer % period == 0) for layer in range(layers)]
    else:
        with suppress(SyntaxError, ValueError, TypeError, RecursionError):
            pattern = _list_of(ast.parse(str(period).strip("'\""), mode="eval").body)
    if not isinstance(pattern, list) or len(pattern) != layers:
        raise InputError(f"{path}: --moe-layer-freq does not give each layer's kind. Give MODEL.")
    return {
        "moe_layer_freq": 1 if all(pattern) else pattern,
        "num_experts": config.get("num_experts", 0),
        "num_experts_per_tok": config.get("num_experts_per_tok", 2),
        "moe_intermediate_size": config.get("moe_intermediate_size", config["intermediate_size"]),
        "n_shared_experts": 0,
        "first_k_dense_replace": 0,
    }


def _list_of(node: ast.expr) -> Any:
    """Work out sums and multiples of lists, and nothing else."""
    match node:
        case ast.BinOp(left, ast.Add(), right):
            return _list_of(left) + _list_of(right)
        case ast.BinOp(left, ast.Mult(), ast.Constant(int(count))) if count <= _MOST_LAYERS:
            return (_list_of(left) * count)[: _MOST_LAYERS + 1]
    return ast.literal_eval(node)


def _vocabulary(config: Settings, flags: Settings, path: str) -> int:
    """Without a size, it is the tokenizer's, or that of a built-in model with these layers."""
    sizes = load_table("megatron").facts["vocabularies"]
    unnamed = "GPT2BPETokenizer" if "--merge-file" in flags else None
    if size := sizes.get(str(flags.get("--tokenizer-type", unnamed))):
        return int(size)
    found = [load_model(name).embedding.vocabulary for name in _with_these_layers(config)]
    if not found:
        raise InputError(
            f"{path}: only the tokenizer tells the size of the vocabulary. Add --vocab-size to the "
            "command, or give MODEL."
        )
    return max(found)
