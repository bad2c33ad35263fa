"""Number formats: how many bits a value takes, and which arithmetic it can use."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Dtype(NamedTuple):
    bits: float  # scales and zero points included
    math: str | None  # the device peak that it runs at; None for weight-only formats
    whole_model: bool = False  # embeddings and the output layer are stored in it too


DTYPES = {
    "fp32": Dtype(32, "fp32", True),
    "tf32": Dtype(32, "tf32", True),
    "fp16": Dtype(16, "fp16", True),
    "bf16": Dtype(16, "bf16", True),
    "fp8": Dtype(8, "fp8"),
    "fp8_block": Dtype(8 + 32 / 128**2, "fp8"),
    "int8": Dtype(8, "int8"),
    "nvfp4": Dtype(4 + 8 / 16, "fp4"),
    "mxfp4": Dtype(4 + 8 / 32, "fp4"),
    "int8_weights": Dtype(8, None),
    "int4": Dtype(4 + (16 + 4) / 128, None),
    "nf4": Dtype(4 + 8 / 64 + 32 / (64 * 256), None),
    # GGUF types. Those that end in a letter are mixes, so their bits are typical means.
    "q2_k": Dtype(3.0, None, True),
    "q3_k_m": Dtype(3.9, None, True),
    "q4_0": Dtype(4.5, None, True),
    "q4_1": Dtype(5.0, None, True),
    "q4_k_s": Dtype(4.6, None, True),
    "q4_k_m": Dtype(4.85, None, True),
    "q5_0": Dtype(5.5, None, True),
    "q5_k_m": Dtype(5.7, None, True),
    "q6_k": Dtype(6.5625, None, True),
    "q8_0": Dtype(8.5, None, True),
}
KV_DTYPES = ("fp32", "fp16", "bf16", "fp8", "int8", "q8_0", "q4_0")
SPELLINGS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "half": "fp16"}

LAYER_ROLES = ("attention", "mlp", "experts", "shared_experts")


def value_bytes(dtype: str) -> float:
    return DTYPES[dtype].bits / 8


@dataclass(frozen=True)
class Precision:
    """The type of each class of tensor. Matrices of a role not in `quantised` are `base`."""

    base: str = "bf16"
    quantised: Mapping[str, str] = field(default_factory=dict)
    kv: str = "bf16"

    def of(self, role: str) -> str:
        return self.quantised.get(role, self.base)

    @property
    def weight_dtype(self) -> str:
        """The one name that people give to these weights."""
        return next(iter(self.quantised.values()), self.base)

    def overridden(self, weight_dtype: str | None, kv_dtype: str | None) -> "Precision":
        """With the types chosen at launch. Naming the checkpoint's own type keeps its layout."""
        base, quantised = self.base, self.quantised
        stored = self.weight_dtype
        if weight_dtype and weight_dtype not in (stored, stored.removesuffix("_block")):
            chosen = DTYPES[weight_dtype]
            if chosen.bits >= 16:
                base, quantised = weight_dtype, {}
            else:
                roles = LAYER_ROLES + (("embedding", "output") if chosen.whole_model else ())
                base = base if DTYPES[base].bits == 16 else "bf16"
                quantised = dict.fromkeys(roles, weight_dtype)
        kv = self.kv if DTYPES[self.kv].bits < 16 else base
        return Precision(base, quantised, kv_dtype or kv)
