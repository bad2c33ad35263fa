"""A GGUF file into an architecture, by way of the config that it was converted from."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ..base.dtypes import DTYPES, Precision
from ..base.errors import InputError, error_context
from ..llm.architecture import Architecture
from .config import families, whole_number
from .gguf import read_gguf
from .hf_reader import read_config
from .tensors import Tensor, loaded, with_stored_sizes

# llama.cpp's names for families, where they differ from Transformers' by more than punctuation.
_FAMILIES = {
    "command-r": "cohere",
    "deepseek2": "deepseek_v3",
    "phi2": "phi",
    "starcoder": "gpt_bigcode",
}
_KEYS = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "attention.kv_lora_rank": "kv_lora_rank",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "leading_dense_block_count": "first_k_dense_replace",
    "interleave_moe_layer_step": "interleave_moe_layer_step",
    "rope.dimension_count": "qk_rope_head_dim",
}
# The same, for the families with gated DeltaNet layers.
_DELTA_KEYS = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "full_attention_interval": "full_attention_interval",
}
_UNREAD = ("mamba", "mamba2")  # kinds of recurrent layer whose keys are not mapped
_FILE_TYPES = {
    0: "fp32", 1: "fp16", 2: "q4_0", 3: "q4_1", 7: "q8_0", 8: "q5_0", 9: "q5_1", 10: "q2_k",
    11: "q3_k_s", 12: "q3_k_m", 13: "q3_k_l", 14: "q4_k_s", 15: "q4_k_m", 16: "q5_k_s",
    17: "q5_k_m", 18: "q6_k", 32: "bf16", 38: "mxfp4",
}  # fmt: skip


def read_gguf_model(path: Path) -> Architecture:
    metadata, tensors = read_gguf(path)
    with error_context(path):
        model = read_config(_config(metadata, tensors), path.name, str(path))
        tensors = loaded(tensors, model.layers)
    values = sum(tensor.values for tensor in tensors)
    bits = 8 * sum(tensor.size_bytes for tensor in tensors) / max(values, 1)
    # A type with no name here is timed as the nearest in size. The bytes are the file's own.
    alike = min(_FILE_TYPES.values(), key=lambda name: abs(DTYPES[name].bits - bits))
    file_type = metadata.get("general.file_type")
    dtype = _FILE_TYPES.get(file_type, alike) if isinstance(file_type, int) else alike
    precision = replace(Precision("fp16", kv="fp16").overridden(dtype, None), kv="fp16")
    return with_stored_sizes(replace(model, precision=precision, stored_parameters=values), tensors)


def _config(metadata: dict[str, Any], tensors: list[Tensor]) -> dict[str, Any]:
    kind = str(metadata.get("general.architecture"))
    own = {key.removeprefix(f"{kind}."): value for key, value in metadata.items()}
    config = {name: own[key] for key, name in (_KEYS | _DELTA_KEYS).items() if key in own}
    squeezed = {name.replace("_", ""): name for name in families()}
    family = _FAMILIES.get(kind) or squeezed.get(kind.replace("-", "").replace("_", ""), kind)
    if family == "llama" and config.get("num_experts"):
        family = "mixtral"
    traits = families().get(family, {})
    if traits.get("Recurrent") in _UNREAD or any(isinstance(v, list) for v in config.values()):
        raise InputError(
            f"roofcast does not understand the layers of a {kind!r:.40} GGUF file. Name the model "
            "that it was made from, and give its type with --weight-dtype."
        )

    def size(key: str, fallback: str = "") -> int:
        return whole_number(f"{kind}.{key}", own.get(key, own.get(fallback, 0)))

    if traits.get("Latent"):
        config["q_lora_rank"] = size("attention.q_lora_rank")
        config["v_head_dim"] = size("attention.value_length_mla", "attention.value_length")
        key_dim = size("attention.key_length_mla", "attention.key_length")
        config["qk_nope_head_dim"] = key_dim - size("rope.dimension_count")
    config["linear_value_head_dim"] = size("ssm.inner_size") // max(size("ssm.time_step_rank"), 1)
    config["num_hidden_layers"] = size("block_count") - size("nextn_predict_layers")
    by_name = {tensor.name: tensor for tensor in tensors}
    table = by_name.get("token_embd.weight")
    config["vocab_size"] = table and table.values // max(size("embedding_length"), 1)
    config = dict.fromkeys(traits.get("Required", ())) | config
    config["multi_query"] = "num_key_value_heads" not in config
    return config | {"model_type": family, "tie_word_embeddings": "output.weight" not in by_name}
