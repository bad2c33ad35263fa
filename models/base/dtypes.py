"""Number formats: how many bits a value takes, and which arithmetic it can use."""

from dataclasses import dataclass, replace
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
    "int3": Dtype(3 + (16 + 3) / 128, None),
    "int2": Dtype(2 + (16 + 2) / 128, None),
    "nf4": Dtype(4 + 8 / 64 + 32 / (64 * 256), None),
    # GGUF types. Those that end in a letter are mixes, so their bits are typical means.
    "q2_k": Dtype(3.0, None, True),
    "q3_k_s": Dtype(3.5, None, True),
    "q3_k_l": Dtype(4.25, None, True),
    "q3_k_m": Dtype(3.9, None, True),
    "q4_0": Dtype(4.5, None, True),
    "q4_1": Dtype(5.0, None, True),
    "q4_k_s": Dtype(4.6, None, True),
    "q4_k_m": Dtype(4.85, None, True),
    "q5_0": Dtype(5.5, None, True),
    "q5_1": Dtype(6.0, None, True),
    "q5_k_s": Dtype(5.55, None, True),
    "q5_k_m": Dtype(5.7, None, True),
    "q6_k": Dtype(6.5625, None, True),
    "q8_0": Dtype(8.5, None, True),
}
KV_DTYPES = ("fp32", "fp16", "bf16", "fp8", "int8", "nvfp4", "int4", "int3", "int2", "q8_0", "q4_0")
DTYPE_ALIASES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "half": "fp16"}

LAYER_ROLES = ("attention", "mlp", "experts", "shared_experts")
OTHER_ROLES = "*"


def value_bytes(dtype: str) -> float:
    return DTYPES[dtype].bits / 8


class Matrix(NamedTuple):
    name: str
    role: str  # what a checkpoint's quantisation selects by
    inputs: int
    outputs: int
    bias: bool = False
    copies: int = 1


@dataclass(frozen=True)
class Precision:
    """The type of each class of tensor. Matrices of the `roles` are `quantised`, others `base`."""

    base: str = "bf16"
    quantised: str | None = None
    roles: frozenset[str] = frozenset()
    kv: str = "bf16"
    # What only a checkpoint knows:
    bits: tuple[float, int, int] | None = None  # for each weight, each output and each input
    spared: frozenset[tuple[int, str]] = frozenset()  # the layer and name of matrices left `base`
    stored: tuple[tuple[str, float], ...] = ()  # its files' bytes over those computed, by role
    # What only an engine knows:
    state: str | None = None  # of recurrent layers' state matrices; by default as the cache

    def of(self, role: str) -> str:
        return (role in self.roles and self.quantised) or self.base

    @property
    def weight_dtype(self) -> str:
        """The one name that people give to these weights."""
        return self.quantised or self.base

    def matrix_bytes(self, matrix: Matrix) -> float:
        usual = (DTYPES[self.of(matrix.role)].bits, 0, 0)
        weight_bits, output_bits, input_bits = (matrix.role in self.roles and self.bits) or usual
        output_bits += matrix.bias * int(DTYPES[self.base].bits)
        bits = (
            matrix.outputs * (matrix.inputs * weight_bits + output_bits)
            + matrix.inputs * input_bits
        )
        return matrix.copies * bits / 8

    def stored_factor(self, role: str) -> float:
        factors = dict(self.stored)
        return factors.get(role, factors.get(OTHER_ROLES, 1))

    def overridden(self, weight_dtype: str | None, kv_dtype: str | None) -> "Precision":
        """With the types chosen at launch. Naming the checkpoint's own type keeps its layout."""
        chosen, own = self, self.weight_dtype
        if weight_dtype and weight_dtype not in (own, own.removesuffix("_block")):
            dtype = DTYPES[weight_dtype]
            if dtype.bits >= 16:
                chosen = Precision(weight_dtype)
            else:
                roles = LAYER_ROLES + (("embedding", "output") if dtype.whole_model else ())
                base = self.base if DTYPES[self.base].bits == 16 else "bf16"
                chosen = Precision(base, weight_dtype, frozenset(roles))
        kv = kv_dtype or (self.kv if DTYPES[self.kv].bits < 16 else chosen.base)
        return chosen if kv == chosen.kv else replace(chosen, kv=kv)
