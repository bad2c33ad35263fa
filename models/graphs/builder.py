"""Records a network's layers as PyTorch runs them: the kernels of each pass, and what is saved.

A network is written as it would be in PyTorch, such as `x + x.conv(64, 3).batch_norm().relu()`. The
tensors have shapes but no values. Each operation on one adds a layer to its `GraphBuilder`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..base.dtypes import value_bytes
from ..base.ops import Gemm
from .job import GraphJob
from .ops import BidirectionalAttention, GraphOp, GroupedConv, stream

_INDEX_BYTES = 8


@dataclass(frozen=True, eq=False)
class Layer:
    """One node of the graph: its tensors, and the kernels of its two passes."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    forward: Sequence[GraphOp]
    backward: Sequence[GraphOp] = ()
    saved: Sequence[Tensor] = ()  # These stay alive until the backward pass.
    parameters: int = 0
    fuses: bool = False  # A compiler joins it with its neighbours that also fuse.
    in_place: bool = False
    reread_bytes: float = 0  # Statistics over the batch read this much again, however it is fused.


@dataclass(eq=False)
class Block:
    """A run of layers that is recomputed or offloaded as one."""

    layers: list[Layer] = field(default_factory=list)
    repeats: int = 1  # It runs this often in a step, as in each step of a diffusion.

    @property
    def parameters(self) -> int:
        return sum(layer.parameters for layer in self.layers)


class GraphBuilder:
    """Collects the layers of one graph into `blocks`."""

    def __init__(self, job: GraphJob) -> None:
        self.job = job
        self.blocks: list[Block] = []
        self._used: set[Tensor] = set()

    def block(self, repeats: int = 1) -> None:
        """Open a new block, to which the next layers go."""
        self.blocks.append(Block(repeats=repeats))

    def input(self, positions: int, channels: int) -> Tensor:
        """Return a batch of the graph's inputs."""
        return Tensor(
            self, self.job.batch, positions, channels, self.job.weight_bytes, is_input=True
        )

    def add(self, layer: Layer) -> Tensor:
        """Record a layer and return its output. A tensor used twice has its gradients summed."""
        reused = [x for x in layer.inputs if x in self._used and not x.is_input]
        sums = [stream("add", 3 * x.size_bytes) for x in reused if not self.job.compile]
        self._used.update(layer.inputs)
        self.blocks[-1].layers.append(replace(layer, backward=[*layer.backward, *sums]))
        return layer.outputs[0]


@dataclass(frozen=True, eq=False)
class Tensor:
    """An activation. Two of one shape are still two tensors, each with its own lifetime."""

    builder: GraphBuilder
    batch: int
    positions: int  # They are the pixels of a square image, or tokens.
    channels: int
    value_bytes: float
    is_input: bool = False  # An input of the graph needs no gradient.

    @property
    def side(self) -> int:
        """The pixels along a side of the image."""
        return math.isqrt(self.positions)

    @property
    def size_bytes(self) -> float:
        return self.batch * self.positions * self.channels * self.value_bytes

    @property
    def _job(self) -> GraphJob:
        return self.builder.job

    def like(self, **changes: float) -> Tensor:
        """Return a new tensor of this shape and type, but for the changes. No layer is added."""
        return replace(self, is_input=False, **changes)  # type: ignore[arg-type]

    def map(
        self,
        name: str,
        output: Tensor,
        *others: Tensor,
        saved: Sequence[Tensor] = (),
        parameters: int = 0,
        in_place: bool = False,
    ) -> Tensor:
        """Add an element-wise kernel that reads this tensor and any others, and writes `output`."""
        inputs = [self, *others]
        size_bytes = total_bytes([*inputs, output])
        forward = [stream(name, size_bytes)]
        # A sum hands its gradient on with no kernel.
        backward = [] if name == "add" else [stream(name, size_bytes + total_bytes(saved))]
        return self.builder.add(
            Layer(inputs, [output], forward, backward, saved, parameters, True, in_place)
        )

    def __add__(self, other: Tensor) -> Tensor:
        return self.map("add", self._promoted(other), other)

    def __mul__(self, other: Tensor) -> Tensor:
        return self.map("scale", self._promoted(other), other, saved=[self, other])

    def _promoted(self, other: Tensor) -> Tensor:
        return self.like(value_bytes=max(self.value_bytes, other.value_bytes))

    def _cast(self, to_bytes: float) -> Tensor:
        if self.value_bytes == to_bytes:
            return self
        return self.map("cast", replace(self, value_bytes=to_bytes))

    def copy(self, **changes: float) -> Tensor:
        """Write the tensor anew, as a reshape, a concatenation or an upsampling does."""
        return self.map("copy", self.like(**changes))

    def relu(self) -> Tensor:
        """Apply a ReLU in place. Its gradient needs only the output."""
        output = self.like()
        return self.map("activation", output, saved=[output], in_place=True)

    def gelu(self) -> Tensor:
        """Apply GELU, or a SiLU or sigmoid, which cost the same. The gradient needs the input."""
        return self.map("activation", self.like(), saved=[self])

    def learned(self, name: str, parameters: int) -> Tensor:
        """Apply weights element-wise, to "add" or to "scale". The result takes their type."""
        output = self.like(value_bytes=self._job.weight_bytes)
        return self.map(name, output, saved=[self] * (name == "scale"), parameters=parameters)

    def mean(self) -> Tensor:
        """Average over all positions."""
        return self.map("pool", self.like(positions=1))

    def pool(self, is_max: bool = True) -> Tensor:
        """Halve the side of the image. An eager max pool also writes the index of each maximum."""
        output = self.like(positions=max(self.side // 2, 1) ** 2)
        indices = [output.like(value_bytes=_INDEX_BYTES)] * (is_max and not self._job.compile)
        kernels = [stream("pool", total_bytes([self, output, *indices]), reduces=True)]
        return self.builder.add(
            Layer([self], [output, *indices], kernels, kernels, [self, *indices], fuses=True)
        )

    def batch_norm(self, per_image: bool = False) -> Tensor:
        """Normalise each channel over the batch, or over each image as a group norm does.

        Statistics take a pass of their own, and on the way back one over two tensors.
        """
        reread_bytes = self.size_bytes * (self._job.train or per_image)
        forward = [stream("norm", 2 * self.size_bytes + reread_bytes)]
        backward = [stream("norm", 5 * self.size_bytes)]
        layer = Layer([self], [self.like()], forward, backward, [self], 2 * self.channels, True)
        return self.builder.add(replace(layer, reread_bytes=reread_bytes))

    def layer_norm(self, affine: bool = True) -> Tensor:
        """Normalise each position over its channels, in the weights' type."""
        x = self._cast(self._job.weight_bytes)
        forward = [stream("norm", 2 * x.size_bytes, reduces=True)]
        # One kernel gives the input's gradient, and another the weights'.
        backward = [stream("norm", passes * x.size_bytes, reduces=True) for passes in (3, 2)]
        parameters = 2 * x.channels * affine
        return self.builder.add(Layer([x], [x.like()], forward, backward, [x], parameters, True))

    def conv(
        self,
        channels: int,
        kernel_size: int = 1,
        stride: int = 1,
        groups: int = 1,
        bias: bool = False,
    ) -> Tensor:
        """Convolve to so many channels. A bias is added by a kernel of its own."""
        job = self._job
        name = f"conv {kernel_size}x{kernel_size}"
        if groups > 1:
            name = "depthwise conv" if groups == self.channels else "grouped conv"
        padding = kernel_size // 2 * (kernel_size != stride)  # Cutting patches needs none.
        wants_nhwc = job.dtype != "fp32" and kernel_size > 1 and groups < self.channels
        transposes = wants_nhwc and not (job.channels_last or job.compile)
        shape = self.batch, self.side, self.channels, channels, kernel_size, stride, padding
        op = GroupedConv(name, job.dtype, *shape, groups, transposes)
        gemm = op.as_gemm
        y = self._multiplied(op, int(gemm.m) // self.batch, channels, int(gemm.k) * channels)
        return y.map("bias", y.like(), parameters=channels, in_place=True) if bias else y

    def linear(self, channels: int, flatten: bool = False) -> Tensor:
        """Project to so many channels, with a bias that the GEMM's own kernel adds."""
        positions = 1 if flatten else self.positions
        inputs = self.channels * self.positions // positions
        op = Gemm("linear", self._job.dtype, self.batch * positions, inputs, channels)
        return self._multiplied(op, positions, channels, (inputs + 1) * channels)

    def _multiplied(self, op: GraphOp, positions: int, channels: int, parameters: int) -> Tensor:
        """Add a layer that multiplies by weights, which autocast first casts along with the input.

        The gradients of the input and of the weights each take the work of the forward GEMM.
        """
        x = self._cast(value_bytes(self._job.dtype))
        y = x.like(positions=positions, channels=channels)
        is_cast = self._job.weight_bytes != x.value_bytes
        casts = [stream("cast", parameters * (self._job.weight_bytes + x.value_bytes))] * is_cast
        gradients = [op] * (1 if x.is_input else 2)
        return self.builder.add(Layer([x], [y], [*casts, op], gradients + casts, [x], parameters))

    def attention(self, *others: Tensor, head_dim: int) -> Tensor:
        """Attend over packed queries, keys and values, jointly with any others' tokens."""
        packed = [self, *others]
        dtype = self._job.dtype
        output = self.like(channels=self.channels // 3)
        heads = output.channels / head_dim
        shape = self.batch, sum(x.positions for x in packed), 0, heads, heads, head_dim, head_dim
        op = BidirectionalAttention("attention", dtype, dtype, False, *shape)
        # The backward pass has five GEMMs to these two, since it computes the scores again.
        backward = [replace(op, batch=2.5 * self.batch)]
        return self.builder.add(Layer(packed, [output], [op], backward, [*packed, output]))


def total_bytes(tensors: Sequence[Tensor]) -> float:
    """Return the size of these tensors together."""
    return sum(tensor.size_bytes for tensor in tensors)
