"""Operators: the FLOPs and bytes of one kernel on one GPU. Shapes may be arrays."""

import math
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .dtypes import DTYPES, value_bytes

Floats: TypeAlias = NDArray[np.float64]  # the FLOPs of a long run overflow int64
Counts: TypeAlias = Floats | float

# The variance of experts' popularity over its squared mean. Trained routers are uneven.
ROUTING_SKEW = 1.0
ROWWISE = ("add", "mul", "relu", "gelu", "softmax", "layernorm")
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")


def _activation_bytes(dtype: str) -> int:
    return 4 if DTYPES[dtype].bits == 32 else 2


@dataclass(frozen=True)
class Gemm:
    """An `m` x `k` input times a `k` x `n` weight, `batch` times."""

    kind: ClassVar[str] = "gemm"
    name: str
    dtype: str
    m: Counts
    k: Counts
    n: Counts
    batch: Counts = 1

    @property
    def flops(self) -> Counts:
        return 2.0 * self.batch * self.m * self.k * self.n

    @property
    def bytes_moved(self) -> Counts:
        activations = self.m * (self.k + self.n) * _activation_bytes(self.dtype)
        return self.batch * (self.k * self.n * value_bytes(self.dtype) + activations)


@dataclass(frozen=True)
class Moe:
    """Routed experts of width `n` on hidden size `k`. This GPU holds `experts / ep` of them."""

    kind: ClassVar[str] = "moe"
    name: str
    dtype: str
    m: Counts
    k: Counts
    n: Counts
    experts: Counts
    top_k: Counts
    ep: int = 1
    matrices: int = 3
    balanced: bool | NDArray[np.bool_] = False  # tokens dealt out in turn, as in a benchmark
    looped: bool = False  # the host visits every expert in turn
    skew: float = ROUTING_SKEW

    @property
    def rows(self) -> Counts:
        """Token-expert pairs on the busiest GPU."""
        pairs = self.m * self.top_k
        # Ranks differ by chance, and by the popularity of the experts that they hold.
        variance = pairs / self.ep + self.skew * pairs**2 / (self.experts * self.ep)
        return np.minimum(pairs / self.ep + self._excess(variance), pairs)

    def _excess(self, variance: Counts) -> Counts:
        """How far the busiest rank, which all others wait for, lies above the mean."""
        return np.sqrt(variance * (1 - 1 / self.ep) * math.log(self.ep))

    @property
    def experts_read(self) -> Counts:
        """The expected number that get a token, with gamma-distributed popularity."""
        share = self.top_k / self.experts
        later_tokens = np.maximum(self.m - 1, 0) * share / np.maximum(1 - share, 1e-9)
        unused = (1 - share) * (1 + self.skew * later_tokens) ** (-1 / self.skew)
        used = np.where(self.balanced, np.minimum(self.m * share, 1), 1 - unused)
        local = self.experts / self.ep
        return np.minimum(used * local + self._excess(local * used * (1 - used)), local)

    @property
    def flops(self) -> Counts:
        return 2.0 * self.matrices * self.rows * self.k * self.n

    @property
    def bytes_moved(self) -> Counts:
        weights = self.experts_read * self.matrices * self.k * self.n * value_bytes(self.dtype)
        return weights + 2 * self.m * self.k * _activation_bytes(self.dtype)


@dataclass(frozen=True)
class AttentionOp:
    """Causal attention of `batch` sequences, each adding `new` tokens to `prefix` cached ones.

    With `latent`, keys and values are one cached vector of `head_dim`.
    """

    name: str
    dtype: str
    kv_dtype: str
    decode: bool
    batch: Counts
    new: Counts
    prefix: Counts
    heads: Counts
    kv_heads: Counts
    head_dim: Counts
    value_dim: Counts
    window: Counts = np.inf
    latent: bool = False
    eager: bool = False  # separate products and softmax, not one fused kernel
    copied: bool = False  # the cache is first written anew

    @property
    def kind(self) -> str:
        if not self.decode:
            return "attention_prefill"
        return "latent_attention_decode" if self.latent else "attention_decode"

    @property
    def pairs(self) -> Counts:
        """Query-key pairs of one head of one sequence."""
        growing: Counts = np.clip(
            self.window - self.prefix, 0, self.new
        )  # queries that see every key
        seen: Counts = np.minimum(self.window, self.prefix + self.new)
        return growing * (self.prefix + (growing + 1) / 2) + (self.new - growing) * seen

    @property
    def flops(self) -> Counts:
        return 2.0 * self.batch * self.heads * self.pairs * (self.head_dim + self.value_dim)

    @property
    def bytes_moved(self) -> Counts:
        keys: Counts = np.minimum(self.prefix, self.window - 1) + self.new
        entry = self.head_dim if self.latent else self.head_dim + self.value_dim
        cache = keys * self.kv_heads * entry * value_bytes(self.kv_dtype)
        queries = self.new * self.heads * (self.head_dim + self.value_dim) * 2
        return self.batch * (cache + queries)


@dataclass(frozen=True)
class Elementwise:
    """A norm, an activation or a copy: `values` read and written in all."""

    kind: ClassVar[str] = "elementwise"
    name: str
    dtype: str
    values: Counts

    @property
    def flops(self) -> Counts:
        return 0.0 * self.values

    @property
    def bytes_moved(self) -> Counts:
        return self.values * value_bytes(self.dtype)


@dataclass(frozen=True)
class Rowwise:
    """One of PyTorch's own kernels, such as `add` or `softmax`, with `m` rows of `n` outputs."""

    kind: ClassVar[str] = "rowwise"
    name: str
    dtype: str
    m: Counts
    n: Counts

    @property
    def flops(self) -> Counts:
        return 1.0 * self.m * self.n

    @property
    def bytes_moved(self) -> Counts:
        tensors = 3 if self.name in ("add", "mul") else 2
        return tensors * self.m * self.n * value_bytes(self.dtype)


@dataclass(frozen=True)
class Conv:
    """Square images and kernels, from `inputs` channels to `outputs`."""

    kind: ClassVar[str] = "conv"
    name: str
    dtype: str
    batch: Counts
    image_size: Counts
    inputs: Counts
    outputs: Counts
    kernel_size: Counts
    stride: Counts = 1
    padding: Counts = 0

    @property
    def as_gemm(self) -> Gemm:
        """The same FLOPs, with a row for each output pixel."""
        side = (self.image_size + 2 * self.padding - self.kernel_size) // self.stride + 1
        return Gemm(
            self.name,
            self.dtype,
            self.batch * side**2,
            self.inputs * self.kernel_size**2,
            self.outputs,
        )

    @property
    def flops(self) -> Counts:
        return self.as_gemm.flops

    @property
    def bytes_moved(self) -> Counts:
        as_gemm, images = self.as_gemm, self.batch * self.image_size**2 * self.inputs
        return (images + (as_gemm.m + as_gemm.k) * as_gemm.n) * value_bytes(self.dtype)


@dataclass(frozen=True)
class Collective:
    """`size_bytes` is the whole buffer, as nccl-tests counts it."""

    name: str
    kind: str  # one of COLLECTIVES
    size_bytes: Counts
    gpus: int
    nccl: bool = True  # engines bring an all-reduce of their own, with less latency
    across_nodes: bool = False  # however few the GPUs

    @property
    def flops(self) -> Counts:
        return 0.0 * self.size_bytes

    @property
    def bytes_moved(self) -> Counts:
        """What each GPU sends."""
        passes = 2 if self.kind == "all_reduce" else 1
        return passes * self.size_bytes * (self.gpus - 1) / self.gpus


Op: TypeAlias = Gemm | Moe | AttentionOp | Elementwise | Rowwise | Conv | Collective
