"""A model as block kinds with counts."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from .blocks import WHOLE, Attention, Block, Embedding, Experts, LatentAttention, Matrix, Shard
from .dtypes import Precision, value_bytes
from .errors import InputError
from .ops import Counts, Op

Repeated = list[tuple[Op, int]]  # each operator with the number of layers that run it


class SequenceState(NamedTuple):
    """The bytes that one sequence keeps on one GPU."""

    full_bytes_per_token: float
    window_bytes_per_token: float
    window: int | None

    def size_bytes(self, tokens: int) -> float:
        windowed = min(tokens, self.window or tokens)
        return self.full_bytes_per_token * tokens + self.window_bytes_per_token * windowed


@dataclass(frozen=True)
class Architecture:
    name: str
    source: str  # what an engine loads: a Hugging Face id or a folder
    embedding: Embedding
    blocks: tuple[tuple[Block, int], ...]
    layers: int
    context: int | None
    precision: Precision  # as the checkpoint stores it
    remote_code: bool = False  # engines load it only with the repository's own code
    caveats: tuple[str, ...] = ()

    @property
    def _all_blocks(self) -> tuple[tuple[Block, int], ...]:
        return ((self.embedding, 1), *self.blocks)

    @cached_property
    def parameters(self) -> int:
        return sum(count * block.parameters for block, count in self._all_blocks)

    @cached_property
    def active_parameters(self) -> int:
        """All but the experts that a token is not routed to."""
        return sum(count * block.active_parameters for block, count in self._all_blocks)

    @property
    def shape(self) -> frozenset[tuple[tuple[Matrix, ...], int]]:
        """Equal for models whose layers have the same matrices."""
        counts: Counter[tuple[Matrix, ...]] = Counter()
        for block, count in self.blocks:
            counts[tuple(block.matrices(WHOLE))] += count
        return frozenset(counts.items())

    @property
    def _attentions(self) -> list[Attention | LatentAttention]:
        return [b for b, _ in self.blocks if isinstance(b, Attention | LatentAttention)]

    @property
    def window(self) -> int | None:
        """The context at which some layers stop reading more."""
        return next((block.window for block in self._attentions if block.window), None)

    def usable_tp(self) -> list[int]:
        """Query heads must divide; KV heads either divide or are copied evenly."""
        most = min(block.heads for block in self._attentions)
        return [
            tp
            for tp in range(1, most + 1)
            if all(
                block.heads % tp == 0
                and (
                    isinstance(block, LatentAttention)
                    or max(block.kv_heads, tp) % min(block.kv_heads, tp) == 0
                )
                for block in self._attentions
            )
        ]

    def check(self, shard: Shard) -> None:
        if shard.tp > 1 and shard.tp not in (usable := self.usable_tp()):
            near = sorted(sorted(usable, key=lambda tp: abs(tp - shard.tp))[:2])
            raise InputError(
                f"--tp {shard.tp} does not divide the {self._attentions[0].heads} attention heads "
                f"of {self.name}, or their KV heads. Use {' or '.join(map(str, near))}."
            )
        if shard.pp > self.layers:
            raise InputError(f"--pp {shard.pp} exceeds the {self.layers} layers. Use fewer stages.")
        experts = max((b.experts for b, _ in self.blocks if isinstance(b, Experts)), default=1)
        if shard.ep > experts:
            has = f"only {experts}" if experts > 1 else "no"
            raise InputError(f"--ep {shard.ep}: {self.name} has {has} experts. Lower or drop it.")
        if shard.tp % shard.ep:
            raise InputError(
                f"--ep {shard.ep} spreads experts over the --tp {shard.tp} GPUs, so it must "
                f"divide that number. Use --tp {shard.ep}."
            )

    def _stage_share(self, shard: Shard) -> float:
        """The share of the layers on the fullest pipeline stage."""
        return -(-self.layers // shard.pp) / self.layers

    def weights_bytes(self, shard: Shard, precision: Precision) -> dict[str, float]:
        """The fullest GPU's weights, by role."""
        sizes: dict[str, float] = defaultdict(float)
        base_bytes = value_bytes(precision.base)
        for block, count in self._all_blocks:
            matrices, repeats = block.matrices(shard), count * self._stage_share(shard)
            if block is self.embedding:  # a pipeline has its two matrices at opposite ends
                matrices, repeats = matrices[: 1 if shard.pp > 1 else None], 1
            sizes["norms"] += repeats * block.vector_values(shard) * base_bytes
            for m in matrices:
                column_bytes = m.inputs * value_bytes(precision.of(m.role)) + m.bias * base_bytes
                sizes[m.role] += repeats * m.copies * m.outputs * column_bytes
        return dict(sizes)

    def state(self, shard: Shard, precision: Precision) -> SequenceState:
        values = {False: 0, True: 0}
        for block, count in self.blocks:
            state = block.state(shard)
            values[state.windowed] += count * state.per_token
        each_bytes = value_bytes(precision.kv) * self._stage_share(shard)
        return SequenceState(values[False] * each_bytes, values[True] * each_bytes, self.window)

    def token_operators(self, tokens: Counts, shard: Shard, precision: Precision) -> Repeated:
        return [
            (op, count)
            for block, count in self._all_blocks
            for op in block.operators(tokens, shard, precision)
        ]

    def sampling_operators(self, sequences: Counts, shard: Shard, precision: Precision) -> Repeated:
        return [(op, 1) for op in self.embedding.sampling(sequences, shard, precision)]

    def attention_operators(
        self, batch: Counts, new: Counts | None, prefix: Counts, shard: Shard, precision: Precision
    ) -> Repeated:
        return [
            (op, count)
            for block, count in self.blocks
            for op in block.attention(batch, new, prefix, shard, precision)
        ]
