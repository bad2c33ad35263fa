"""Small training jobs for `trl_oracle.py`, each as a model's config and the options of `memory`.

They are chosen so that logits, activations or model states make most of the peak, and so that the
peak comes at each moment of a step.
"""

from typing import Any

Options = dict[str, Any]

_LLAMA: Options = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 896,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "max_position_embeddings": 4096,
}
_WORDY = _LLAMA | {"vocab_size": 8000, "num_hidden_layers": 2}
_MODELS: dict[str, Options] = {
    "llama": _LLAMA,
    "wordy": _WORDY,
    "tied": _WORDY | {"model_type": "qwen2", "tie_word_embeddings": True},
    "vast": _WORDY | {"vocab_size": 40000, "hidden_size": 64, "intermediate_size": 224},
    "deep": _LLAMA | {"num_hidden_layers": 8},
    "qwen3": _LLAMA | {"model_type": "qwen3", "head_dim": 128},
    "gemma2": _LLAMA | {"model_type": "gemma2", "head_dim": 64},
    "wordy_gemma2": _WORDY | {"model_type": "gemma2", "head_dim": 64},
    "gemma3": _LLAMA | {"model_type": "gemma3_text", "head_dim": 64},
    "experts": _LLAMA
    | {"model_type": "qwen3_moe", "head_dim": 64, "moe_intermediate_size": 96}
    | {"num_experts": 16, "num_experts_per_tok": 4},
    "sinks": _LLAMA
    | {"model_type": "gpt_oss", "head_dim": 64, "intermediate_size": 192, "sliding_window": 128}
    | {"num_local_experts": 8, "num_experts_per_tok": 4},
    "windowed": _LLAMA | {"model_type": "mistral", "sliding_window": 64},
    "delta_rule": _LLAMA
    | {"model_type": "qwen3_5_text", "head_dim": 64, "linear_conv_kernel_dim": 4}
    | {"layer_types": ["linear_attention", "linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
    | {"linear_key_head_dim": 96, "linear_value_head_dim": 64},
    "mamba": _LLAMA
    | {"model_type": "granitemoehybrid", "layer_types": ["mamba", "mamba", "attention"]}
    | {"mamba_n_heads": 4, "mamba_d_head": 128, "mamba_d_state": 64, "mamba_n_groups": 1}
    | {"mamba_expand": 2, "mamba_d_conv": 4, "mamba_chunk_size": 128}
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 896},
    "gpt2": {"model_type": "gpt2", "n_embd": 256, "n_layer": 3, "n_head": 4, "vocab_size": 512}
    | {"n_positions": 256, "activation_function": "gelu_new"}
    | {"attn_pdrop": 0.1, "resid_pdrop": 0.1},
    "fused": _LLAMA | {"model_type": "phi3", "pad_token_id": 0},
    "latent": _LLAMA
    | {"model_type": "deepseek_v3", "num_key_value_heads": 4, "q_lora_rank": 96}
    | {"kv_lora_rank": 32, "qk_nope_head_dim": 48, "qk_rope_head_dim": 16, "v_head_dim": 64}
    | {"first_k_dense_replace": 1, "n_routed_experts": 8, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 128, "n_shared_experts": 1, "n_group": 1, "topk_group": 1},
}
# A job's name is its model's and then these words, whose options it has.
_WORDS: dict[str, Options] = {
    "sft": {"loss": "tiled"},
    "dpo": {"loss": "tiled", "objective": "dpo", "batch": 2},
    "grpo": {"loss": "tiled", "objective": "grpo", "completion_tokens": 8, "reference": "none"},
    "referenced": {"reference": "copy"},
    "trainer": {"loss": "plain"},
    "cpu": {"use_cpu": True},
    "short": {"batch": 1, "context": 16},
    "lora": {"train": "lora"},
    "qlora": {"train": "qlora"},
    "dora": {"train": "dora"},
    "int8": {"train": "qlora", "weight_dtype": "int8_weights"},
    "qv": {"lora_targets": "q+v"},
    "mlp": {"lora_targets": "gate+up+down", "lora_rank": 64},
    "dropout": {"lora_dropout": 0.05},
    "narrow": {"master_weights": "none"},
    "upcast": {"unquantised_dtype": "fp32"},
    "fp32": {"dtype": "fp32"},
    "mixed": {"weight_dtype": "fp32"},
    "pure": {"autocast": False},
    "checkpointed": {"recompute": "full"},
    "accumulated": {"global_batch": 2},
    "unfused": {"fused_optimizer": False},
    "eager": {"attention": "eager"},
    "padded": {"padded": True},
    "long": {"batch": 2, "context": 1024},
    "adafactor": {"optimizer": "adafactor"},
}
_JOBS = """
llama sft cpu
wordy sft cpu checkpointed
tied sft cpu mixed checkpointed
tied sft cpu fp32 short accumulated
vast sft cpu short
deep sft cpu short
deep sft cpu fp32 short unfused
llama sft cpu lora dropout
qwen3 sft cpu lora qv mixed checkpointed
tied sft cpu lora fp32
llama dpo cpu
deep dpo cpu mixed short checkpointed
deep dpo cpu short accumulated
tied dpo cpu lora checkpointed
qwen3 dpo cpu lora mixed
llama grpo cpu referenced
deep grpo cpu lora checkpointed
llama sft
vast sft short
vast sft mixed checkpointed
deep sft lora dropout
deep sft qlora narrow
deep dpo mixed checkpointed
deep dpo lora
wordy trainer
wordy trainer lora checkpointed
wordy trainer mixed checkpointed
wordy trainer cpu fp32
wordy trainer short accumulated
tied trainer short
deep trainer short unfused
deep trainer mixed checkpointed
llama trainer
llama trainer checkpointed
llama trainer mixed
llama trainer cpu fp32 checkpointed
llama trainer eager
llama trainer eager checkpointed
llama trainer lora
llama trainer lora checkpointed
llama trainer lora dropout checkpointed
llama trainer lora mlp
llama trainer lora qv narrow
llama trainer lora mixed
llama trainer cpu lora pure
llama trainer cpu lora pure checkpointed
llama trainer cpu qlora upcast
llama trainer cpu qlora upcast checkpointed
deep trainer int8 checkpointed
qwen3 trainer
qwen3 trainer lora checkpointed
gemma2 trainer eager
wordy_gemma2 trainer eager lora checkpointed
gemma3 trainer
experts trainer
experts trainer checkpointed
experts trainer lora qv
experts trainer lora
sinks trainer eager
sinks trainer eager lora qv checkpointed
windowed trainer
delta_rule trainer
delta_rule trainer lora checkpointed
mamba trainer
llama trainer cpu dora
llama trainer cpu dora checkpointed
latent trainer
latent trainer lora checkpointed
llama sft cpu fp32 padded
llama dpo cpu padded
llama trainer long padded
llama trainer lora long padded checkpointed
gpt2 trainer cpu
gpt2 sft cpu fp32 lora
fused trainer lora dropout
wordy trainer short adafactor
"""


def _case(name: str) -> tuple[Options, Options]:
    model, *words = name.split()
    options: Options = {"train": "full", "batch": 4, "context": 256, "fused_optimizer": True}
    for word in words:
        options |= _WORDS[word]
    return _MODELS[model], options


CASES = {name: _case(name) for name in _JOBS.strip().splitlines()}
