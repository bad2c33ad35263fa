"""Number formats: how many bits a value takes, and which arithmetic it can use."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from .shipped import shipped_toml


class Dtype(NamedTuple):
    """A number format, as it is stored and as it is multiplied. data/dtypes.toml lists them."""

    bits: float  # per value, with its share of the scales and zero points
    math: str | None = None  # the type whose peak FLOPs its GEMMs run at; None if weight-only
    whole_model: bool = False  # whether the embeddings and the output layer are stored in it too
    ggml: bool = False  # whether it is one of the types of GGUF files


DTYPES = {name: Dtype(**keys) for name, keys in shipped_toml("dtypes.toml").items()}
KV_DTYPES = (
    *("fp32", "fp16", "bf16", "fp8", "int8", "nvfp4", "int4", "int3", "int2"),
    *("q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"),
)
DTYPE_ALIASES = {
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "half": "fp16",
    "f32": "fp32",
    "f16": "fp16",
    **dict.fromkeys(("awq", "awq_marlin", "gptq", "gptq_marlin", "w4a16"), "int4"),
    **dict.fromkeys(("bitsandbytes", "bnb", "bnb_4bit", "bnb_nf4"), "nf4"),
    **dict.fromkeys(("bnb_8bit", "w8a16"), "int8_weights"),
}

# A matrix's role is the part of the model that it belongs to. Checkpoints quantise by role.
LAYER_ROLES = ("attention", "mlp", "experts", "shared_experts")
OTHER_ROLES = "*"  # stands in a `Precision` for every role that is not listed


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

    @property
    def weights(self) -> int:
        """The weights of all its copies, without their biases."""
        return self.copies * self.inputs * self.outputs

    @property
    def parameters(self) -> int:
        """The weights and biases of all its copies."""
        return self.copies * (self.inputs + self.bias) * self.outputs


class Format(NamedTuple):
    """How a matrix is stored and multiplied.

    The type decides the GEMM's kernel: nvfp4 multiplies 4-bit inputs, and nvfp4_weights 16-bit
    ones. A checkpoint may state its own bits, with those of its scales and zero points.
    """

    dtype: str
    weight_bits: float | None = None  # for each weight; None means the type's usual bits
    output_bits: int = 0  # for each output channel
    input_bits: int = 0  # for each input channel


# Formats by a matrix's name, by its role, or under `OTHER_ROLES`, in that order of preference.
# None stands for the base type.
Formats = tuple[tuple[str, Format | None], ...]


@dataclass(frozen=True)
class Precision:
    """The data types of a model's tensors. Weights that `formats` leaves out have `base`."""

    base: str = "bf16"
    quantised: str | None = None  # the quantised type that most weights have, which names them all
    formats: Formats = ()
    # Sets of layers, and the formats in which they differ from the rest. The layer after the
    # model's last is its prediction (MTP) layer.
    layer_formats: tuple[tuple[frozenset[int], Formats], ...] = ()
    kv: str = "bf16"  # the KV cache's type
    v: str | None = None  # the type of its values, where that differs from its keys'
    # For each role, the bytes in the checkpoint's files divided by the bytes computed here.
    stored: tuple[tuple[str, float], ...] = ()
    # The type in which the engine keeps recurrent layers' state. None means the KV cache's.
    state: str | None = None
    # The bits of a cached value where the engine packs it with scales, and those of a value in an
    # indexer's keys. 0 means the bits of the KV cache's type.
    kv_bits: float = 0
    index_bits: float = 0

    @cached_property
    def _formats(self) -> dict[str, Format | None]:
        return dict(self.formats)

    def format_of(self, matrix: Matrix | str) -> Format | None:
        """Return the format of a matrix or of a role, or None if it has the base type."""
        keys = (matrix,) if isinstance(matrix, str) else (matrix.name, matrix.role)
        for key in keys:
            if key in self._formats:
                return self._formats[key]
        return self._formats.get(OTHER_ROLES)

    def of(self, matrix: Matrix | str) -> str:
        """Return the type of a matrix, or that of most matrices of a role."""
        own = self.format_of(matrix)
        return own.dtype if own else self.base

    def with_formats(self, formats: Mapping[str, Format | None]) -> "Precision":
        """Return these types, with other formats for some matrices or roles."""
        return replace(self, formats=tuple(sorted({**self._formats, **formats}.items())))

    def in_layer(self, index: int) -> "Precision":
        """Return the types that one layer has, as those of every layer."""
        if not self.layer_formats:
            return self
        own = (entry for layers, each in self.layer_formats if index in layers for entry in each)
        return replace(self, layer_formats=()).with_formats(dict(own))

    @property
    def roles(self) -> frozenset[str]:
        """The roles of a layer's matrices that are mostly quantised."""
        return frozenset(filter(self.format_of, LAYER_ROLES))

    @property
    def weight_dtype(self) -> str:
        """The type by which people name these weights, such as fp8 for a mostly fp8 model."""
        return self.quantised or self.base

    @property
    def kv_value_bytes(self) -> float:
        """The mean bytes of one number in the KV cache, over its keys and its values."""
        return self.kv_bits / 8 or (value_bytes(self.kv) + value_bytes(self.v or self.kv)) / 2

    def matrix_bytes(self, matrix: Matrix) -> float:
        """Return the bytes of all copies of a matrix, with their scales and biases."""
        dtype, weight_bits, output_bits, input_bits = self.format_of(matrix) or Format(self.base)
        output_bits += matrix.bias * int(DTYPES[self.base].bits)
        bits = (
            matrix.outputs * (matrix.inputs * (weight_bits or DTYPES[dtype].bits) + output_bits)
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
                formats = tuple((role, Format(weight_dtype)) for role in sorted(roles))
                chosen = Precision(base, weight_dtype, formats)
        kv = kv_dtype or (self.kv if DTYPES[self.kv].bits < 16 else chosen.base)
        return chosen if kv == chosen.kv else replace(chosen, kv=kv)
