"""Graphs that learn nothing: exact nearest-neighbour search, and radix sorting."""

import math
from dataclasses import dataclass, replace

from ..base.ops import Gemm
from .builder import GraphBuilder, Layer, Tensor
from .ops import stream

# A tile of this many queries and vectors has 512 MiB of distances.
_TILE_QUERIES = 1024
_TILE_VECTORS = 2**17
_NEIGHBOUR_BYTES = 12  # A neighbour has a distance and an index.


@dataclass(frozen=True)
class Search:
    """A brute-force search for each query's nearest `neighbours` among stored `vectors`.

    A tile's distances are one GEMM plus the vectors' norms, and then the nearest are selected. When
    it is compiled, the selection adds the norms as it reads.
    """

    vectors: int
    dimensions: int
    neighbours: int

    def build(self, builder: GraphBuilder) -> None:
        """Record one tile, as a block that repeats for all of them."""
        rows = math.ceil(builder.job.batch / _TILE_QUERIES)
        columns = math.ceil(self.vectors / _TILE_VECTORS)
        builder.block(rows * columns)
        queries = replace(
            builder.input(1, self.dimensions), batch=math.ceil(builder.job.batch / rows)
        )
        tile = queries.like(channels=math.ceil(self.vectors / columns))
        gemm = Gemm("distances", builder.job.dtype, tile.batch, self.dimensions, tile.channels)
        builder.add(Layer([queries], [tile], [gemm], parameters=self.vectors * self.dimensions))
        if not builder.job.compile:
            tile = tile.map("add", tile.like(), in_place=True)
        nearest = tile.like(channels=self.neighbours, value_bytes=_NEIGHBOUR_BYTES)
        select = stream("select", tile.size_bytes + nearest.size_bytes, reduces=True)
        builder.add(Layer([tile], [nearest], [select]))


@dataclass(frozen=True)
class Sort:
    """A radix sort. For each digit, one pass counts the keys and another moves them to their bins.

    When it is compiled, one pass at the start counts all digits.
    """

    key_bits: int
    digit_bits: int

    def build(self, builder: GraphBuilder) -> None:
        """Record a block for each digit."""
        keys = Tensor(builder, builder.job.batch, 1, 1, self.key_bits / 8)
        for digit in range(math.ceil(self.key_bits / self.digit_bits)):
            builder.block()
            if not (digit and builder.job.compile):
                counts = Tensor(builder, 1, 1, 2**self.digit_bits, 4)
                builder.add(Layer([keys], [counts], [stream("count", keys.size_bytes)]))
            scatter = stream("scatter", 2 * keys.size_bytes, reduces=True)
            keys = builder.add(Layer([keys], [keys.like()], [scatter]))
