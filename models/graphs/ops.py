"""The operators that only graphs have, as variants of the common ones."""

from dataclasses import dataclass, replace
from typing import TypeAlias

from ..base.dtypes import value_bytes
from ..base.ops import AttentionOp, Conv, Elementwise, FloatOrArray, Gemm


@dataclass(frozen=True)
class GroupedConv(Conv):
    """A convolution whose `groups` each see only their own channels. With one, it is depthwise."""

    groups: int = 1
    transposes: bool = False  # It transposes its input and output, as tensor cores want NHWC.

    @property
    def as_gemm(self) -> Gemm:
        """A batch of implicit GEMMs, one for each group."""
        whole = super().as_gemm
        return replace(whole, k=whole.k / self.groups, n=whole.n / self.groups, batch=self.groups)

    @property
    def image_bytes(self) -> FloatOrArray:
        """The input that is read, and the output. A stride above the kernel's size skips rows."""
        read_values = self.input_values * min(float(self.kernel_size / self.stride), 1)
        return (read_values + self.as_gemm.m * self.outputs) * value_bytes(self.dtype)

    @property
    def bytes_moved(self) -> FloatOrArray:
        return self.image_bytes + self.as_gemm.k * self.outputs * value_bytes(self.dtype)


class BidirectionalAttention(AttentionOp):
    """Attention with no mask, in which every token sees every other."""

    @property
    def pairs(self) -> FloatOrArray:
        return self.new**2


class Reduction(Elementwise):
    """A kernel whose threads must pool what they read, as in a layer norm. It streams slowly."""


GraphOp: TypeAlias = Gemm | GroupedConv | BidirectionalAttention | Elementwise


def stream(name: str, size_bytes: float, reduces: bool = False) -> Elementwise:
    """Return a memory-bound kernel that reads and writes so many bytes in all, of any types."""
    return (Reduction if reduces else Elementwise)(name, "fp32", size_bytes / 4)
