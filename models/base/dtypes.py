"""Number formats: how many bits a value takes, and which arithmetic it can use."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from .shipped import shipped_toml


class Dtype(NamedTuple):
    """A number format, as it is stored and as it is multiplied. data/dtypes.toml lists them."""

    bits: float  # per value, with its share of the scales and zero points
    math: str | None = None  # the type whose peak FLOPs its GEMMs run at; None if weight-only
    whole_model: bool = False  # whether the embeddings and the output layer are stored in it too


DTYPES = {name: Dtype(**keys) for name, keys in shipped_toml("dtypes.toml").items()}
KV_DTYPES = ("fp32", "fp16", "bf16", "fp8", "int8", "nvfp4", "int4", "int3", "int2", "q8_0", "q4_0")
DTYPE_ALIASES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "half": "fp16"}

# A matrix's role is the part of the model that it belongs to. Checkpoints quantise by role.
LAYER_ROLES = ("attention", "mlp", "experts", "shared_experts")
OTHER_ROLES = "*"  # stands in `Precision.stored` for every role that is not listed


def value_bytes(dtype: str) -> float:
    """Return the bytes that one value of this type takes, with its share of any scales."""
    return DTYPES[dtype].bits / 8


class Matrix(NamedTuple):
    """The shape of a linear layer's weight matrix."""

    name: str
    role: str  # one of `LAYER_ROLES`, or another part such as "embedding"
    inputs: int  # input features
    outputs: int  # output features
    bias: bool = False
    copies: int = 1  # matrices of this shape, such as one for each expert


@dataclass(frozen=True)
class Precision:
    """The data types of a model's tensors.

    Matrices whose role is in `roles` have the type `quantised`, and all other weights have `base`.
    """

    base: str = "bf16"
    quantised: str | None = None
    roles: frozenset[str] = frozenset()
    kv: str = "bf16"  # the KV cache's type
    # A checkpoint may state its quantised bits per weight, per output and per input feature.
    bits: tuple[float, int, int] | None = None
    # The layer and the name of each matrix that a checkpoint leaves unquantised despite its role.
    spared: frozenset[tuple[int, str]] = frozenset()
    # For each role, the bytes in the checkpoint's files divided by the bytes computed here.
    stored: tuple[tuple[str, float], ...] = ()
    # The type in which the engine keeps recurrent layers' state. None means the KV cache's.
    state: str | None = None
    # The type of the matrices outside `roles`, where a format quantises those too.
    others: str | None = None

    def of(self, role: str) -> str:
        """Return the type of the matrices that have this role."""
        return (role in self.roles and self.quantised) or self.others or self.base

    @property
    def weight_dtype(self) -> str:
        """The type by which people name these weights, such as fp8 for a mostly fp8 model."""
        return self.quantised or self.base

    def matrix_bytes(self, matrix: Matrix) -> float:
        """Return the bytes of all copies of a matrix, with their scales and biases."""
        usual = (DTYPES[self.of(matrix.role)].bits, 0, 0)
        weight_bits, output_bits, input_bits = (matrix.role in self.roles and self.bits) or usual
        output_bits += matrix.bias * int(DTYPES[self.base].bits)
        bits = (
            matrix.outputs * (matrix.inputs * weight_bits + output_bits)
            + matrix.inputs * input_bits
        )
        return matrix.copies * bits / 8

    def stored_factor(self, role: str) -> float:
        """Return the factor that corrects a role's computed bytes to those in the checkpoint."""
        factors = dict(self.stored)
        return factors.get(role, factors.get(OTHER_ROLES, 1))

    def overridden(self, weight_dtype: str | None, kv_dtype: str | None) -> "Precision":
        """Apply the types chosen at launch. Naming the checkpoint's own type keeps its layout."""
        chosen = self
        own = self.weight_dtype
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
