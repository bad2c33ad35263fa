"""Graphs that learn nothing: exact nearest-neighbour search, and radix sorting."""

import math
from dataclasses import dataclass, replace

from ..base.ops import Gemm
from .builder import GraphBuilder, Layer, Tensor
from .ops import stream

_TILE_QUERIES, _TILE_VECTORS = 1024, 2**17  # whose distances take 512 MiB
_RESULT_BYTES = 12  # a distance and an index


@dataclass(frozen=True, kw_only=True)
class Search:
    """A tile's distances are one product plus the vectors' norms. Then the nearest are selected.

    Compiled, the selection adds the norms as it reads.
    """

    vectors: int
    dimensions: int
    neighbours: int

    def build(self, tape: GraphBuilder) -> None:
        rows = math.ceil(tape.batch / _TILE_QUERIES)
        columns = math.ceil(self.vectors / _TILE_VECTORS)
        tape.block(rows * columns)
        queries = replace(tape.input(1, self.dimensions), batch=math.ceil(tape.batch / rows))
        tile = queries.like(channels=math.ceil(self.vectors / columns))
        product = Gemm("distances", tape.mode.dtype, tile.batch, self.dimensions, tile.channels)
        stored = self.vectors * self.dimensions
        tape.add(Layer(product.name, [queries], [tile], [product], parameters=stored))
        if not tape.mode.compile:
            tile = tape.map("add", [tile], tile.like(), in_place=True)
        nearest = tile.like(channels=self.neighbours, value_bytes=_RESULT_BYTES)
        select = stream("select", tile.size_bytes + nearest.size_bytes, reduces=True)
        tape.add(Layer(select.name, [tile], [nearest], [select]))


@dataclass(frozen=True, kw_only=True)
class Sort:
    """For each digit, one pass counts the keys and another moves them to their bins.

    Compiled, one pass at the start counts all digits.
    """

    key_bits: int
    digit_bits: int

    def build(self, tape: GraphBuilder) -> None:
        keys = Tensor(tape.batch, 1, 1, self.key_bits / 8)
        for digit in range(math.ceil(self.key_bits / self.digit_bits)):
            tape.block()
            if not (digit and tape.mode.compile):
                counts = Tensor(1, 1, 2**self.digit_bits, 4)
                tape.add(Layer("count", [keys], [counts], [stream("count", keys.size_bytes)]))
            scatter = stream("scatter", 2 * keys.size_bytes, reduces=True)
            keys = tape.add(Layer(scatter.name, [keys], [keys.like()], [scatter]))
