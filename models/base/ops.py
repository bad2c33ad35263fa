"""Operators, which state the FLOPs of one kernel on one GPU, and the bytes that it moves.

Every operator has `flops`, `bytes_moved`, a `kind` that selects its fitted constants, and a `name`
under which reports list it. The bytes are DRAM traffic, or link traffic for a collective. An
operator knows nothing of the device. Any size may be an array, to stand for a sweep of shapes.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .dtypes import DTYPES, value_bytes

Floats: TypeAlias = NDArray[np.float64]  # The FLOPs of a long run overflow int64.
FloatOrArray: TypeAlias = Floats | float
Tile: TypeAlias = tuple[int, int]  # the rows and columns of output that a thread block computes

# The variance of the experts' popularity over its squared mean. Trained routers are uneven.
ROUTING_SKEW = 1.0
ROWWISE = ("add", "mul", "relu", "gelu", "softmax", "layernorm")
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
EXCHANGES = ("expert_dispatch", "expert_combine")
EXCHANGE_KERNELS = ("deepep_low_latency", "deepep_normal", "nvlink_one_sided", "nvlink_two_sided")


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
    fused: bool = False  # It runs beside another kernel, which hides its launch.
    tile: Tile | None = None  # None leaves the choice to the library.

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
    dispatched: bool = False  # An all-to-all has brought it just the tokens of its own experts.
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
        tokens = np.minimum(self.m, self.rows) if self.dispatched else self.m
        return weights * value_bytes(self.dtype) + 2 * tokens * self.k * self._activation_bytes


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
    expanded: bool = False  # Each head's keys and values were just projected from such a vector.
    unfused: bool = False  # The GEMMs and the softmax are separate kernels.
    copied: bool = False  # The step first copies the whole KV cache.
    query_tile: int = 128  # The prefill kernel computes this many queries of a head at once.

    @property
    def kind(self) -> str:
        if self.decode:
            return "latent_attention_decode" if self.latent else "attention_decode"
        has_own_kernel = (self.latent or self.expanded) and not self.unfused
        return "latent_attention_prefill" if has_own_kernel else "attention_prefill"

    @property
    def pairs(self) -> FloatOrArray:
        """The query-key pairs of one head of one sequence."""
        return self._pairs_within(self.window)

    def _pairs_within(self, window: FloatOrArray) -> FloatOrArray:
        # The first queries see every earlier key, and the rest see a full window.
        growing: FloatOrArray = np.clip(window - self.prefix, 0, self.new)
        seen: FloatOrArray = np.minimum(window, self.prefix + self.new)
        return growing * (self.prefix + (growing + 1) / 2) + (self.new - growing) * seen

    @property
    def keys(self) -> FloatOrArray:
        """The cache entries that one sequence reads for each KV head."""
        return np.minimum(self.prefix, self.window - 1) + self.new

    @property
    def flops(self) -> FloatOrArray:
        return 2.0 * self.batch * self.heads * self.pairs * (self.head_dim + self.value_dim)

    @property
    def bytes_moved(self) -> FloatOrArray:
        entry = self.head_dim if self.latent else self.head_dim + self.value_dim
        cache_bytes = self.keys * self.kv_heads * entry * value_bytes(self.kv_dtype)
        query_and_output_bytes = self.new * self.heads * (self.head_dim + self.value_dim) * 2
        return self.batch * (cache_bytes + query_and_output_bytes)


@dataclass(frozen=True, kw_only=True)
class SequenceOp(_LocalOp, ABC):
    """What the operators of `sequence_ops.py` share. The fields mean what `AttentionOp`'s do."""

    decode: bool
    batch: FloatOrArray
    new: FloatOrArray
    prefix: FloatOrArray = 0

    @property
    def tokens(self) -> FloatOrArray:
        return 1.0 * self.batch * self.new

    @property
    @abstractmethod
    def kind(self) -> str: ...

    @property
    @abstractmethod
    def flops(self) -> FloatOrArray: ...

    @property
    @abstractmethod
    def bytes_moved(self) -> FloatOrArray: ...

    @property
    def footprint_bytes(self) -> FloatOrArray:
        """The memory that it touches, which decides whether a repeated kernel runs from L2."""
        return self.bytes_moved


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


@dataclass(frozen=True, kw_only=True)
class ExpertExchange(Collective):
    """Each of `gpus` sends its tokens to their `top_k` experts, or gets the outputs back.

    Its `kind` is one of `EXCHANGES`, and `size_bytes` is one copy of one GPU's tokens.
    """

    dtype: str  # of the values that are sent
    kernel: str  # It is one of `EXCHANGE_KERNELS`.
    experts: FloatOrArray
    top_k: FloatOrArray
    sms: FloatOrArray = 0  # The SMs that copy the tokens, or 0 for all.
    balanced: bool | NDArray[np.bool_] = False  # Tokens are routed round-robin, as in a benchmark.
    most_nodes: float = math.inf  # The router picks a token's experts from at most so many nodes.
    imbalance: FloatOrArray = 1  # The busiest GPU's share of the experts' work, over the mean.

    def groups_reached(self, groups: FloatOrArray) -> FloatOrArray:
        """The expected number of `groups`, which share the experts evenly, that get a token."""
        others = self.experts * (1 - 1 / groups)
        missed: FloatOrArray = 1.0  # the chance that a group has none of the experts drawn so far
        for drawn in range(int(np.max(self.top_k))):
            chance = np.maximum(others - drawn, 0) / np.maximum(self.experts - drawn, 1)
            missed = missed * np.where(drawn < self.top_k, chance, 1)
        return np.where(self.balanced, np.minimum(self.top_k, groups), groups * (1 - missed))

    @property
    def copies(self) -> FloatOrArray:
        """The copies of each token: one for each expert, or one for each GPU that has any.

        All wait for the busiest GPU, so they are counted as if every GPU were as busy.
        """
        if self.kernel == "deepep_low_latency":
            return self.imbalance * self.top_k
        return self.imbalance * self.groups_reached(self.gpus / self.imbalance)

    @property
    def bytes_moved(self) -> FloatOrArray:
        """The bytes that each GPU sends to other GPUs."""
        return self.size_bytes * self.copies * (1 - 1 / self.gpus)

    def network_bytes(self, nodes: int) -> FloatOrArray:
        """The bytes that each GPU sends to other nodes.

        DeepEP's normal kernels send a node one copy, which NVLink then passes on to its GPUs.
        """
        copies = self.copies
        if self.kernel == "deepep_normal":
            copies = np.minimum(self.groups_reached(nodes), self.most_nodes)
        return self.size_bytes * copies * (1 - 1 / nodes)


Op: TypeAlias = Gemm | Moe | AttentionOp | SequenceOp | Elementwise | Rowwise | Conv | Collective
