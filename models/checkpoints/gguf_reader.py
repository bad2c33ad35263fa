"""Reads a GGUF file into an architecture, by way of the config.json that it was converted from."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..base.dtypes import DTYPES, Precision
from ..base.errors import InputError, error_context
from ..llm.architecture import Architecture
from .config import families, whole_number
from .gguf import TABLES, read_gguf
from .hf_reader import read_config
from .tensors import Tensor, loaded_tensors, with_stored_sizes

_UNREAD = ("mamba", "mamba2", "kda")  # the kinds of recurrent layer whose keys are not translated


def read_gguf_model(path: Path, source: str) -> Architecture:
    """The model in a GGUF file, with the bytes that the file really stores."""
    metadata, tensors = read_gguf(path)
    with error_context(path):
        model = read_config(_as_config(metadata, tensors), path.name, source)
    tensors = loaded_tensors(tensors, model.layers)
    values = sum(tensor.values for tensor in tensors)
    bits = 8 * sum(tensor.size_bytes for tensor in tensors) / max(values, 1)
    # A file type with no name here is timed as the nearest in size.
    file_types = TABLES["file_types"]
    nearest = min(file_types.values(), key=lambda name: abs(DTYPES[name].bits - bits))
    dtype = file_types.get(str(metadata.get("general.file_type")), nearest)
    precision = Precision("fp16").overridden(dtype, "fp16")
    return with_stored_sizes(replace(model, precision=precision, stored_parameters=values), tensors)


def _as_config(metadata: dict[str, Any], tensors: list[Tensor]) -> dict[str, Any]:
    kind = str(metadata.get("general.architecture"))
    own = {key.removeprefix(f"{kind}."): value for key, value in metadata.items()}
    config = {name: own[key] for key, name in TABLES["config_keys"].items() if key in own}
    family = "mixtral" if kind == "llama" and config.get("num_experts") else _family(kind)
    traits = families().get(family, {})
    is_uneven = any(isinstance(value, list) for value in config.values())  # a size for each layer
    has_own_indexer = traits.get("Indexer") and not traits.get("Latent")
    if is_uneven or has_own_indexer or traits.get("Recurrent") in _UNREAD:
        raise InputError(
            f"roofcast does not understand the layers of a {kind!r:.40} GGUF file. Name the model "
            "that it was made from, and give its type with --weight-dtype."
        )

    def size(key: str, fallback: str = "") -> int:
        return whole_number(f"{kind}.{key}", own.get(key, own.get(fallback, 0)))

    if traits.get("Latent"):
        key_dim = size("attention.key_length_mla", "attention.key_length")
        config |= {
            "q_lora_rank": size("attention.q_lora_rank"),
            "v_head_dim": size("attention.value_length_mla", "attention.value_length"),
            "qk_nope_head_dim": key_dim - size("rope.dimension_count"),
        }
    values = {tensor.name: tensor.values for tensor in tensors}
    return {
        **dict.fromkeys(traits.get("Required", ())),
        **config,
        "model_type": family,
        "num_hidden_layers": size("block_count") - size("nextn_predict_layers"),
        "vocab_size": values.get("token_embd.weight", 0) // max(size("embedding_length"), 1),
        "tie_word_embeddings": "output.weight" not in values,
        "multi_query": "num_key_value_heads" not in config,
        "linear_value_head_dim": size("ssm.inner_size") // max(size("ssm.time_step_rank"), 1),
    }


def _family(kind: str) -> str:
    """The `model_type` of a GGUF architecture, which most often differs only in punctuation."""
    squeezed = {name.replace("_", ""): name for name in families()}
    return TABLES["families"].get(kind) or squeezed.get(re.sub("[-_]", "", kind), kind)
