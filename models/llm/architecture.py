"""A model as layers of block kinds."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ..base.dtypes import Precision
from ..base.errors import InputError
from ..base.ops import Counts, Op
from .blocks import (
    SINGLE_GPU,
    Attention,
    Block,
    Embedding,
    Experts,
    LatentAttention,
    Matrix,
    ParallelConfig,
    Tower,
)
from .checkpoint import Checkpoint
from .recurrent import Recurrent

Layer = tuple[Block, ...]
CountedOps = list[tuple[Op, float]]  # each operator with the number of layers that run it


class Vision(NamedTuple):
    """An image tower's `num_hidden_layers` and `hidden_size`, or 0 where its config has none."""

    layers: int
    hidden: int


@dataclass(frozen=True, eq=False)
class Architecture:
    """Two are the same only if they are one object, so that caches find one quickly."""

    name: str
    source: str  # what an engine loads: a Hugging Face id, a folder or a GGUF file
    embedding: Embedding
    stack: tuple[Layer, ...]
    outer: tuple[Block, ...]  # norms and heads around the stack, and towers beside it
    context: int | None
    precision: Precision  # as the checkpoint stores it
    is_decoder: bool = True  # it is a decoder, which a serving engine can run
    rotary_values: int = 0  # in the table of rotations that engines build for the whole context
    stored_parameters: int | None = None  # where a file's own tensors were counted
    remote_code: bool = False  # engines load it only with the repository's own code
    caveats: tuple[str, ...] = ()
    fills_masks: bool = False  # an encoder whose head scores the vocabulary at every token
    model_type: str = ""  # of the language model, as in its config.json but without "_text"
    vision: Vision | None = None
    state_dtype: str | None = None  # of recurrent state, where the config names one
    checkpoint: Checkpoint = Checkpoint()

    @property
    def takes_images(self) -> bool:
        """Whether the checkpoint has an image tower beside its language model."""
        return self.vision is not None

    @cached_property
    def without_towers(self) -> "Architecture":
        """The language model alone, as an engine loads it for text only."""
        return replace(self, outer=tuple(b for b in self.outer if not isinstance(b, Tower)))

    @cached_property
    def latent_heads(self) -> int:
        """The heads of its latent attention, or 0 if it has none."""
        return next((b.heads for b in self._mixers if isinstance(b, LatentAttention)), 0)

    @property
    def has_latent_attention(self) -> bool:
        """Whether its keys and values are cached as one low-rank vector."""
        return self.latent_heads > 0

    @property
    def has_logits(self) -> bool:
        return self.is_decoder or self.fills_masks

    @property
    def layers(self) -> int:
        return len(self.stack)

    @cached_property
    def blocks(self) -> tuple[tuple[Block, int], ...]:
        """Each kind of block in the stack, with its count."""
        counts: Counter[Block] = Counter()
        for layer, repeats in Counter(self.stack).items():
            for block in layer:
                counts[block] += repeats
        return tuple(counts.items())

    @property
    def _all_blocks(self) -> list[tuple[Block, int]]:
        return [(self.embedding, 1), *self.blocks, *((block, 1) for block in self.outer)]

    @cached_property
    def parameters(self) -> int:
        return self.stored_parameters or sum(n * block.parameters for block, n in self._all_blocks)

    @cached_property
    def active_parameters(self) -> int:
        """All but the experts that a token is not routed to."""
        unused = sum(n * (block.parameters - block.active_parameters) for block, n in self.blocks)
        return self.parameters - unused

    @property
    def shape(self) -> frozenset[tuple[tuple[Matrix, ...], int]]:
        """Equal for models whose layers have the same matrices."""
        counts: Counter[tuple[Matrix, ...]] = Counter()
        for block, count in self.blocks:
            counts[tuple(block.matrices(SINGLE_GPU))] += count
        return frozenset(counts.items())

    @cached_property
    def _mixers(self) -> list[Attention | LatentAttention | Recurrent]:
        return [b for b, _ in self.blocks if isinstance(b, Attention | LatentAttention | Recurrent)]

    @cached_property
    def experts(self) -> int:
        return max((b.experts for b, _ in self.blocks if isinstance(b, Experts)), default=0)

    @cached_property
    def window(self) -> int | None:
        """The context at which some layers stop reading more."""
        windows = (b.window for b in self._mixers if not isinstance(b, Recurrent))
        return next(filter(None, windows), None)

    def splits_over(self, tp: int) -> bool:
        """Query heads must divide; KV heads either divide or are copied evenly."""
        kv_heads = [block.kv_heads for block in self._mixers if isinstance(block, Attention)]
        return all(block.heads % tp == 0 for block in self._mixers) and all(
            max(heads, tp) % min(heads, tp) == 0 for heads in kv_heads
        )

    def check_parallel(self, parallel: ParallelConfig) -> None:
        if parallel.dp > 1 and not self.experts:
            raise InputError(
                f"--attention-dp is for expert models, and {self.name} has no experts. "
                "Use --replicas."
            )
        if parallel.tp % parallel.dp:
            raise InputError(
                f"--attention-dp {parallel.dp} splits the --tp {parallel.tp} GPUs, so it must divide "
                f"that number. Use --tp {parallel.dp}."
            )
        if parallel.attention_tp > 1 and not self.splits_over(parallel.attention_tp):
            usable = (n * parallel.dp for n in range(1, 257) if self.splits_over(n))
            near = sorted(sorted(usable, key=lambda tp: abs(tp - parallel.tp))[:2])
            raise InputError(
                f"--tp {parallel.tp} does not divide the {self._mixers[0].heads} heads of "
                f"{self.name}, or their KV heads. Use {' or '.join(map(str, near))}."
            )
        if parallel.pp > max(self.layers, 1):
            raise InputError(
                f"--pp {parallel.pp} exceeds the {self.layers} layers. Use fewer stages."
            )
        if parallel.ep > max(self.experts, 1):
            has = f"only {self.experts}" if self.experts else "no"
            raise InputError(
                f"--ep {parallel.ep}: {self.name} has {has} experts. Lower or drop it."
            )

    def require_decoder(self) -> None:
        if not self.is_decoder:
            raise InputError(
                f"{self.name} is not a decoder-only language model, so roofcast can size it "
                "with `memory`, without --engine, but cannot time it. Name a decoder."
            )

    def token_operators(
        self, tokens: Counts, parallel: ParallelConfig, precision: Precision
    ) -> CountedOps:
        return [
            (op, count)
            for block, count in self._all_blocks
            for op in block.operators(tokens, parallel, precision)
        ]

    def cross_dp_operators(
        self, tokens: Counts, parallel: ParallelConfig, precision: Precision
    ) -> CountedOps:
        return [(op, n) for b, n in self.blocks for op in b.pooled(tokens, parallel, precision)]

    def sampling_operators(
        self, sequences: Counts, parallel: ParallelConfig, precision: Precision
    ) -> CountedOps:
        return [(op, 1) for op in self.embedding.sampling(sequences, parallel, precision)]

    def attention_operators(
        self,
        batch: Counts,
        new: Counts | None,
        prefix: Counts,
        parallel: ParallelConfig,
        precision: Precision,
    ) -> CountedOps:
        return [
            (op, count)
            for block, count in self.blocks
            for op in block.attention(batch, new, prefix, parallel, precision)
        ]
