"""Operators, which state the FLOPs of one kernel on one GPU, and the bytes that it moves.

Every operator has `flops`, `bytes_moved`, a `kind` that selects its fitted constants, and a `name`
under which reports list it. The bytes are DRAM traffic, or link traffic for a collective. An
operator knows nothing of the device. Any size may be an array, to stand for a sweep of shapes.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .dtypes import DTYPES, value_bytes

Floats: TypeAlias = NDArray[np.float64]  # The FLOPs of a long run overflow int64.
FloatOrArray: TypeAlias = Floats | float

# The variance of the experts' popularity over its squared mean. Trained routers are uneven.
ROUTING_SKEW = 1.0
ROWWISE = ("add", "mul", "relu", "gelu", "softmax", "layernorm")
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")


@dataclass(frozen=True)
class _LocalOp:
    """An operator that runs on one GPU. Where it has weights, `dtype` is their type."""

    name: str
    dtype: str

    @property
    def _activation_bytes(self) -> int:
        """The size of one activation, which keeps 16 bits beside quantised weights."""
        return 4 if DTYPES[self.dtype].bits == 32 else 2


@dataclass(frozen=True)
class Gemm(_LocalOp):
    """An `m` x `k` input times a `k` x `n` weight, `batch` times."""

    kind: ClassVar[str] = "gemm"
    m: FloatOrArray
    k: FloatOrArray
    n: FloatOrArray
    batch: FloatOrArray = 1

    @property
    def flops(self) -> FloatOrArray:
        return 2.0 * self.batch * self.m * self.k * self.n

    @property
    def bytes_moved(self) -> FloatOrArray:
        activations_bytes = self.m * (self.k + self.n) * self._activation_bytes
        return self.batch * (self.k * self.n * value_bytes(self.dtype) + activations_bytes)


@dataclass(frozen=True)
class Moe(_LocalOp):
    """A layer of routed experts of width `n`, for `m` tokens of hidden size `k`.

    Each of `ep` GPUs holds an equal share of the experts. The figures are those of the busiest
    GPU, since all others wait for it.
    """

    kind: ClassVar[str] = "moe"
    m: FloatOrArray
    k: FloatOrArray
    n: FloatOrArray
    experts: FloatOrArray
    top_k: FloatOrArray
    ep: int = 1
    matrices: int = 3  # A gated MLP has three, and a plain one two.
    balanced: bool | NDArray[np.bool_] = False  # Tokens are routed round-robin, as in a benchmark.
    looped: bool = False  # The host loops over the experts, in place of a grouped GEMM.
    skew: float = ROUTING_SKEW
    masked: bool = False  # The GPU gets every token, and masks the pairs of other GPUs' experts.
    tile_rows: int = 64  # Each expert's tokens are padded to a multiple of this.

    @property
    def rows(self) -> FloatOrArray:
        """The token-expert pairs that the GPU computes."""
        pairs = self.m * self.top_k
        # Ranks differ by chance, and by the popularity of the experts that they hold.
        variance = pairs / self.ep + self.skew * pairs**2 / (self.experts * self.ep)
        return np.minimum(pairs / self.ep + self._excess(variance), pairs)

    def _excess(self, variance: FloatOrArray) -> FloatOrArray:
        """Return how far the busiest rank lies above the mean of a count with this variance."""
        return np.sqrt(variance * (1 - 1 / self.ep) * math.log(self.ep))

    @property
    def experts_read(self) -> FloatOrArray:
        """The expected number of the GPU's experts that get a token, and so have to be read.

        With gamma-distributed popularity, an expert's tokens follow a negative binomial.
        """
        share = self.top_k / self.experts
        later_tokens = np.maximum(self.m - 1, 0) * share / np.maximum(1 - share, 1e-9)
        unused = (1 - share) * (1 + self.skew * later_tokens) ** (-1 / self.skew)
        used = np.where(self.balanced, np.minimum(self.m * share, 1), 1 - unused)
        local = self.experts / self.ep
        return np.minimum(used * local + self._excess(local * used * (1 - used)), local)

    @property
    def flops(self) -> FloatOrArray:
        return 2.0 * self.matrices * self.rows * self.k * self.n

    @property
    def bytes_moved(self) -> FloatOrArray:
        weights = self.experts_read * self.matrices * self.k * self.n
        return weights * value_bytes(self.dtype) + 2 * self.m * self.k * self._activation_bytes


@dataclass(frozen=True)
class AttentionOp(_LocalOp):
    """Causal attention of `batch` sequences, each of which adds `new` tokens to `prefix` cached.

    `prefix` counts every token in the KV cache, whether or not it was a prefix cache hit.
    """

    kv_dtype: str
    decode: bool
    batch: FloatOrArray
    new: FloatOrArray
    prefix: FloatOrArray
    heads: FloatOrArray
    kv_heads: FloatOrArray
    head_dim: FloatOrArray
    value_dim: FloatOrArray
    window: FloatOrArray = np.inf  # A query sees at most this many keys.
    latent: bool = False  # As in MLA, one cached vector of `head_dim` is both key and value.
    unfused: bool = False  # The GEMMs and the softmax are separate kernels.
    copied: bool = False  # The step first copies the whole KV cache.
    query_tile: int = 128  # The prefill kernel computes this many queries of a head at once.

    @property
    def kind(self) -> str:
        if not self.decode:
            return "attention_prefill"
        return "latent_attention_decode" if self.latent else "attention_decode"

    @property
    def pairs(self) -> FloatOrArray:
        """The query-key pairs of one head of one sequence."""
        # The first queries see every earlier key, and the rest see a full window.
        growing: FloatOrArray = np.clip(self.window - self.prefix, 0, self.new)
        seen: FloatOrArray = np.minimum(self.window, self.prefix + self.new)
        return growing * (self.prefix + (growing + 1) / 2) + (self.new - growing) * seen

    @property
    def flops(self) -> FloatOrArray:
        return 2.0 * self.batch * self.heads * self.pairs * (self.head_dim + self.value_dim)

    @property
    def bytes_moved(self) -> FloatOrArray:
        keys: FloatOrArray = np.minimum(self.prefix, self.window - 1) + self.new
        entry = self.head_dim if self.latent else self.head_dim + self.value_dim
        cache_bytes = keys * self.kv_heads * entry * value_bytes(self.kv_dtype)
        query_and_output_bytes = self.new * self.heads * (self.head_dim + self.value_dim) * 2
        return self.batch * (cache_bytes + query_and_output_bytes)


@dataclass(frozen=True)
class Elementwise(_LocalOp):
    """A norm, an activation or a copy, which reads and writes so many `values` in all."""

    kind: ClassVar[str] = "elementwise"
    flops: ClassVar[float] = 0.0
    values: FloatOrArray
    fused: bool | NDArray[np.bool_] = False  # It is the end of another kernel, with no launch.

    @property
    def bytes_moved(self) -> FloatOrArray:
        return self.values * value_bytes(self.dtype)


@dataclass(frozen=True)
class Rowwise(_LocalOp):
    """One of PyTorch's own kernels, named in `ROWWISE`, with `m` rows of `n` outputs."""

    kind: ClassVar[str] = "rowwise"
    m: FloatOrArray
    n: FloatOrArray

    @property
    def flops(self) -> FloatOrArray:
        return 1.0 * self.m * self.n

    @property
    def bytes_moved(self) -> FloatOrArray:
        tensors = 3 if self.name in ("add", "mul") else 2
        return tensors * self.m * self.n * value_bytes(self.dtype)


@dataclass(frozen=True)
class Conv(_LocalOp):
    """A convolution of square images with square kernels, from `inputs` channels to `outputs`."""

    kind: ClassVar[str] = "conv"
    batch: FloatOrArray
    image_size: FloatOrArray
    inputs: FloatOrArray
    outputs: FloatOrArray
    kernel_size: FloatOrArray
    stride: FloatOrArray = 1
    padding: FloatOrArray = 0

    @property
    def input_values(self) -> FloatOrArray:
        return self.batch * self.image_size**2 * self.inputs

    @property
    def as_gemm(self) -> Gemm:
        """The implicit GEMM with the same FLOPs, which has a row for each output pixel."""
        side = (self.image_size + 2 * self.padding - self.kernel_size) // self.stride + 1
        patch = self.inputs * self.kernel_size**2
        return Gemm(self.name, self.dtype, self.batch * side**2, patch, self.outputs)

    @property
    def flops(self) -> FloatOrArray:
        return self.as_gemm.flops

    @property
    def bytes_moved(self) -> FloatOrArray:
        gemm = self.as_gemm
        return (self.input_values + (gemm.m + gemm.k) * gemm.n) * value_bytes(self.dtype)


@dataclass(frozen=True)
class Collective:
    """A collective among `gpus`. `size_bytes` is the whole buffer, as nccl-tests counts it."""

    flops: ClassVar[float] = 0.0
    name: str
    kind: str  # It is one of `COLLECTIVES`.
    size_bytes: FloatOrArray
    gpus: int
    nccl: bool = True  # It is False for an engine's custom all-reduce, which has less latency.
    across_nodes: bool = False  # It crosses the network even if its GPUs would fit in a node.

    @property
    def bytes_moved(self) -> FloatOrArray:
        """The bytes that each GPU sends around a ring."""
        passes = 2 if self.kind == "all_reduce" else 1
        return passes * self.size_bytes * (self.gpus - 1) / self.gpus


Op: TypeAlias = Gemm | Moe | AttentionOp | Elementwise | Rowwise | Conv | Collective
