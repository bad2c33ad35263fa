"""The operators that only graphs have, as variants of the others."""

from dataclasses import dataclass
from typing import TypeAlias

from ..base.dtypes import value_bytes
from ..base.ops import AttentionOp, Conv, Counts, Elementwise, Gemm


@dataclass(frozen=True)
class GroupedConv(Conv):
    """Each of `groups` sees only its own channels. With one channel in each, it is depthwise."""

    groups: int = 1
    transposes: bool = False  # its input and output, since tensor cores want channels last

    @property
    def as_gemm(self) -> Gemm:
        whole = super().as_gemm
        k, n = whole.k / self.groups, whole.n / self.groups
        return Gemm(self.name, self.dtype, whole.m, k, n, self.groups)

    @property
    def image_bytes(self) -> Counts:
        """A stride above the kernel's size skips rows of the input."""
        rows_read = min(float(self.kernel_size / self.stride), 1)
        inputs = self.batch * self.image_size**2 * self.inputs * rows_read
        return (inputs + self.as_gemm.m * self.outputs) * value_bytes(self.dtype)

    @property
    def bytes_moved(self) -> Counts:
        return self.image_bytes + self.as_gemm.k * self.outputs * value_bytes(self.dtype)


@dataclass(frozen=True)
class BidirectionalAttention(AttentionOp):
    """Every token sees every other."""

    @property
    def pairs(self) -> Counts:
        return self.new**2


@dataclass(frozen=True)
class Reduction(Elementwise):
    """Its threads must pool what they read, as in a layer norm, and so it streams more slowly."""


GraphOp: TypeAlias = Gemm | GroupedConv | BidirectionalAttention | Elementwise


def stream(name: str, size_bytes: float, reduces: bool = False) -> Elementwise:
    """A kernel that reads and writes so many bytes in all, of whatever types."""
    return (Reduction if reduces else Elementwise)(name, "fp32", size_bytes / 4)
