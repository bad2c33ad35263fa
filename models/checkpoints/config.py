"""A config.json seen through its family: one name for each key, with defaults and traits."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from ...data import FOLDER
from ..base.errors import InputError
from ..files import read_toml

_LARGEST_DIMENSION = 2**27
_NAMING_TRAITS = ("Encoder", "Recurrent")  # their text is a name, not a config key
_ALIASES = {
    "head_dim": ("d_kv", "attention_head_dim"),
    "layer_types": ("layers_block_type", "hybrid_override_pattern"),
    "attn_layer_period": ("full_attention_interval",),
    "num_experts_per_tok": ("top_k_experts",),
    "shared_expert_intermediate_size": ("moe_shared_expert_intermediate_size",),
    "state_size": ("mamba_d_state", "ssm_state_size"),
    "conv_kernel": ("mamba_d_conv",),
    "time_step_rank": ("mamba_dt_rank",),
    "use_conv_bias": ("mamba_conv_bias",),
    "use_bias": ("mamba_proj_bias",),
    "hidden_size": ("n_embd", "d_model", "n_embed"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("num_kv_heads", "kv_n_heads"),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size", "d_ff"),
    "max_position_embeddings": ("n_positions", "max_seq_len"),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "sliding_window": ("attention_chunk_size",),
    "sliding_window_pattern": ("nope_layer_interval", "no_rope_layer_interval"),
    "decoder_sparse_step": ("interleave_moe_layer_step", "expert_layer_period"),
    "dtype": ("torch_dtype",),
}


@cache
def families() -> dict[str, dict[str, Any]]:
    written = read_toml(FOLDER / "families.toml")
    merged = {"base": written.pop("base")}
    for name, family in written.items():
        merged[name] = merged[family.pop("like", "base")] | family
    del merged["base"]
    return merged


def whole_number(key: str, value: Any, largest: int = _LARGEST_DIMENSION) -> int:
    if type(value) not in (int, float) or not 0 <= value <= largest or value % 1:
        raise InputError(f"{key} is {value!r:.40}. Give a whole number from 1 to {largest:,}.")
    return int(value)


class Config:
    """The decoder's keys. A multimodal config nests them under `text_config`."""

    def __init__(self, document: Mapping[str, Any]) -> None:
        self.values = dict(document)
        if isinstance(decoder := self.values.get("text_config"), dict):
            self.values |= decoder
        if isinstance(attention := self.values.get("attn_config"), dict):
            self.values = attention | self.values
        kind = self.values.get("model_type")
        if not isinstance(kind, str):
            raise InputError("has no model_type. Give the config.json of a Hugging Face model.")
        family = families().get(kind.removesuffix("_text"))
        if family is None:
            raise InputError(
                f"roofcast does not understand the architecture {kind[:40]!r}, and will not guess "
                f"at it. It reads these model types: {', '.join(sorted(families()))}."
            )
        self.family = family
        if "tie_word_embeddings" in document and not self.has("InnerHead"):
            self.values["tie_word_embeddings"] = document["tie_word_embeddings"]
        for key in family["Required"]:
            if self.values.keys().isdisjoint(names := (key, *_ALIASES.get(key, ()))):
                raise InputError(
                    f"{' or '.join(names)} is missing. Add it, or copy the model's config.json "
                    "again."
                )

    def get(self, key: str) -> Any:
        """An explicit null is kept, since it switches a default off."""
        names = (key, *_ALIASES.get(key, ()))
        for source in (self.values, self.family):
            if found := [source[name] for name in names if name in source]:
                return next((value for value in found if value is not None), None)
        return None

    def trait(self, name: str) -> Any:
        value = self.family.get(name, False)
        if not isinstance(value, str):
            return value
        return not self.get(value[4:]) if value.startswith("not ") else self.get(value)

    def has(self, name: str) -> bool:
        return name in self.family if name in _NAMING_TRAITS else bool(self.trait(name))

    def optional(self, key: str, largest: int = _LARGEST_DIMENSION) -> int:
        """A size, or 0 where there is none."""
        value = self.get(key)
        return 0 if value is None else whole_number(key, value, largest)

    def size(self, key: str, largest: int = _LARGEST_DIMENSION) -> int:
        if value := self.optional(key, largest):
            return value
        raise InputError(f"{key} is missing or 0. Add it, or copy the model's config.json again.")

    def items(self, key: str) -> list[Any] | None:
        value = self.get(key)
        if value is not None and not isinstance(value, list):
            raise InputError(f"{key} is {value!r:.40}. Give a list.")
        return value
