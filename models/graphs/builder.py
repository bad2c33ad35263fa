"""Records a network's layers as PyTorch runs them: the kernels of each pass, and what is saved."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..base.dtypes import value_bytes
from ..base.ops import Gemm
from .ops import BidirectionalAttention, GraphOp, GroupedConv, stream

_WIDE_BYTES, _INDEX_BYTES = 4, 8


@dataclass(frozen=True, eq=False)
class Tensor:
    """Two of one shape are still two tensors."""

    batch: int
    positions: int  # the pixels of a square, or tokens
    channels: int
    value_bytes: float
    is_input: bool = False  # and so needs no gradient

    @property
    def side(self) -> int:
        return math.isqrt(self.positions)

    @property
    def size_bytes(self) -> float:
        return self.batch * self.positions * self.channels * self.value_bytes

    def like(self, **changes: float) -> "Tensor":
        return replace(self, is_input=False, **changes)  # type: ignore[arg-type]


def total_bytes(tensors: Sequence[Tensor]) -> float:
    return sum(tensor.size_bytes for tensor in tensors)


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    forward: Sequence[GraphOp]
    backward: Sequence[GraphOp] = ()
    saved: Sequence[Tensor] = ()  # for the backward pass
    parameters: int = 0
    fuses: bool = False  # with its neighbours that do, when compiled
    in_place: bool = False
    reread_bytes: float = 0  # for statistics over the batch, however it is fused


@dataclass(eq=False)
class Block:
    """The unit of recomputation and of offload."""

    layers: list[Layer] = field(default_factory=list)
    repeats: int = 1

    @property
    def parameters(self) -> int:
        return sum(layer.parameters for layer in self.layers)


@dataclass(frozen=True)
class Mode:
    dtype: str
    train: bool = False
    autocast: bool = False  # weights and layer norms stay in fp32
    compile: bool = False
    channels_last: bool = False

    @property
    def weight_bytes(self) -> float:
        return _WIDE_BYTES if self.autocast else value_bytes(self.dtype)


class GraphBuilder:
    """Each method adds a layer to the newest block, and returns its output."""

    def __init__(self, mode: Mode, batch: int) -> None:
        self.mode, self.batch = mode, batch
        self.blocks: list[Block] = []
        self._used: set[Tensor] = set()

    def block(self, repeats: int = 1) -> None:
        self.blocks.append(Block(repeats=repeats))

    def input(self, positions: int, channels: int) -> Tensor:
        return Tensor(self.batch, positions, channels, self.mode.weight_bytes, is_input=True)

    def add(self, layer: Layer) -> Tensor:
        """A tensor that is used twice has its gradients summed."""
        again = [x for x in layer.inputs if x in self._used and not x.is_input]
        sums = [stream("add", 3 * x.size_bytes) for x in again if not self.mode.compile]
        self._used.update(layer.inputs)
        self.blocks[-1].layers.append(replace(layer, backward=[*layer.backward, *sums]))
        return layer.outputs[0]

    def map(
        self,
        name: str,
        inputs: Sequence[Tensor],
        output: Tensor,
        saved: Sequence[Tensor] = (),
        parameters: int = 0,
        in_place: bool = False,
    ) -> Tensor:
        """One pass over its tensors. A sum hands its gradient on, with no kernel."""
        size_bytes = total_bytes([*inputs, output])
        forward, backward = stream(name, size_bytes), stream(name, size_bytes + total_bytes(saved))
        back = [] if name == "add" else [backward]
        return self.add(
            Layer(name, inputs, [output], [forward], back, saved, parameters, True, in_place)
        )

    def cast(self, x: Tensor, to_bytes: float) -> Tensor:
        if x.value_bytes == to_bytes:
            return x
        return self.map("cast", [x], replace(x, value_bytes=to_bytes))

    def relu(self, x: Tensor) -> Tensor:
        y = x.like()
        return self.map("activation", [x], y, [y], in_place=True)

    def smooth(self, x: Tensor) -> Tensor:
        """GELU, SiLU or the like, whose gradient needs the input."""
        return self.map("activation", [x], x.like(), [x])

    def sum(self, x: Tensor, other: Tensor) -> Tensor:
        return self.map("add", [x, other], _promoted(x, other))

    def as_gemm(self, x: Tensor, other: Tensor) -> Tensor:
        return self.map("scale", [x, other], _promoted(x, other), [x, other])

    def learned(self, name: str, x: Tensor, parameters: int) -> Tensor:
        """Adds or multiplies by weights, whose type it takes."""
        y = x.like(value_bytes=self.mode.weight_bytes)
        return self.map(name, [x], y, [x] * (name == "scale"), parameters)

    def mean(self, x: Tensor) -> Tensor:
        return self.map("pool", [x], x.like(positions=1))

    def pool(self, x: Tensor, picks: bool = True) -> Tensor:
        """Halves the side. One that picks the largest also writes where it lay."""
        y = x.like(positions=max(x.side // 2, 1) ** 2)
        places = [y.like(value_bytes=_INDEX_BYTES)] * (picks and not self.mode.compile)
        passes = [stream("pool", total_bytes([x, y, *places]), reduces=True)]
        return self.add(Layer("pool", [x], [y, *places], passes, passes, [x, *places], fuses=True))

    def batch_norm(self, x: Tensor, per_image: bool = False) -> Tensor:
        """Statistics take a pass of their own, and a second over two tensors on the way back."""
        reread_bytes = x.size_bytes * (self.mode.train or per_image)
        forward = [stream("norm", 2 * x.size_bytes + reread_bytes)]
        backward = [stream("norm", 5 * x.size_bytes)]
        layer = Layer("norm", [x], [x.like()], forward, backward, [x], 2 * x.channels, fuses=True)
        return self.add(replace(layer, reread_bytes=reread_bytes))

    def layer_norm(self, x: Tensor, learns: bool = True) -> Tensor:
        x = self.cast(x, self.mode.weight_bytes)
        forward = [stream("norm", 2 * x.size_bytes, reduces=True)]
        backward = [stream("norm", passes * x.size_bytes, reduces=True) for passes in (3, 2)]
        parameters = 2 * x.channels * learns
        return self.add(Layer("norm", [x], [x.like()], forward, backward, [x], parameters, True))

    def conv(
        self,
        x: Tensor,
        channels: int,
        kernel_size: int = 1,
        stride: int = 1,
        groups: int = 1,
        bias: bool = False,
    ) -> Tensor:
        mode, x = self.mode, self._narrowed(x)
        padding = kernel_size // 2 * (kernel_size != stride)  # patches need none
        name = "depthwise conv" if groups == x.channels else "grouped conv"
        name = name if groups > 1 else f"conv {kernel_size}x{kernel_size}"
        wants_nhwc = mode.dtype != "fp32" and kernel_size > 1 and groups < x.channels
        transposes = wants_nhwc and not (mode.channels_last or mode.compile)
        shape = x.batch, x.side, x.channels, channels, kernel_size, stride, padding
        op = GroupedConv(name, mode.dtype, *shape, groups, transposes)
        y = x.like(positions=int(op.as_gemm.m) // x.batch, channels=channels)
        y = self._multiplied(op, x, y, int(op.as_gemm.k) * channels)
        return self.map("bias", [y], y.like(), (), channels, in_place=True) if bias else y

    def linear(self, x: Tensor, channels: int, flattens: bool = False) -> Tensor:
        """With a bias, which the product's own kernel adds."""
        x = self._narrowed(x)
        y = x.like(positions=1 if flattens else x.positions, channels=channels)
        inputs = x.channels * x.positions // y.positions
        op = Gemm("linear", self.mode.dtype, y.batch * y.positions, inputs, channels)
        return self._multiplied(op, x, y, (inputs + 1) * channels)

    def attention(self, packed: Sequence[Tensor], head_dim: int) -> Tensor:
        """Over all the tokens of these queries, keys and values. It returns the first's."""
        first, dtype = packed[0], self.mode.dtype
        y, tokens = first.like(channels=first.channels // 3), sum(x.positions for x in packed)
        heads = y.channels / head_dim
        shape = first.batch, tokens, 0, heads, heads, head_dim, head_dim
        op = BidirectionalAttention("attention", dtype, dtype, False, *shape)
        # The backward pass has five products to these two, since it makes the scores again.
        backward = [replace(op, batch=2.5 * first.batch)]
        return self.add(Layer("attention", packed, [y], [op], backward, [*packed, y]))

    def _narrowed(self, x: Tensor) -> Tensor:
        return self.cast(x, value_bytes(self.mode.dtype))

    def _multiplied(self, op: GraphOp, x: Tensor, y: Tensor, parameters: int) -> Tensor:
        """Each of the two gradients takes the work of the forward product."""
        is_cast = self.mode.weight_bytes != x.value_bytes
        casts = [stream("cast", parameters * (_WIDE_BYTES + x.value_bytes))] * is_cast
        backward = [op] * (1 if x.is_input else 2)
        return self.add(
            Layer(op.name, [x], [y], [*casts, op], [*backward, *casts], [x], parameters)
        )


def _promoted(x: Tensor, other: Tensor) -> Tensor:
    return x.like(value_bytes=max(x.value_bytes, other.value_bytes))
