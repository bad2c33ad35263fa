"""A whole model: its layers of blocks, and what its checkpoint says beside their shapes."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from ..base.dtypes import Precision
from ..base.errors import InputError
from ..base.ops import Op
from .attention import Attention, LatentAttention
from .blocks import SINGLE_GPU, Block, Embedding, Matrix, ParallelConfig
from .feed_forward import Experts
from .recurrent import Recurrent
from .sparse import Indexer, PooledAttention

Layer = tuple[Block, ...]
Mixer = Attention | LatentAttention | PooledAttention | Recurrent  # they mix tokens, and have heads
CountedBlocks = tuple[tuple[Block, int], ...]  # each distinct block, with how often it occurs
CountedOps = list[tuple[Op, float]]  # each operator, with how often a step runs it


class Vision(NamedTuple):
    """An image tower's `num_hidden_layers` and `hidden_size`, or 0 where its config has none."""

    layers: int
    hidden: int


class Checkpoint(NamedTuple):
    """Facts that change no size or time, but decide an engine's command or whether it starts."""

    quant_method: str = ""  # the tool whose format the quantised weights have
    group_size: int = 1  # the inputs of a quantised matrix that share a scale
    rope_type: str = ""  # empty where the rotary positions are not scaled
    rope_theta: float | None = None
    has_plain_context: bool = False  # left alone, every engine serves the model's own context
    has_length_limit: bool = False  # a file beside the config limits it, whatever its rotary scale


def count_blocks(layers: Iterable[Layer]) -> CountedBlocks:
    """Group equal blocks, so that each is sized and priced once however many layers have it."""
    return tuple(Counter(chain.from_iterable(layers)).items())


@dataclass(frozen=True, eq=False)
class Architecture:
    """A model, before it is split over GPUs. `models/checkpoints` reads one from a name or a file.

    Architectures compare by identity, so that a cache finds one without hashing its layers.
    """

    name: str
    source: str  # what an engine loads: a Hugging Face id, a folder or a GGUF file
    embedding: Embedding
    stack: tuple[Layer, ...]  # every layer, in order
    outer: tuple[Block, ...]  # norms and heads around the stack, and towers beside it
    context: int | None  # the longest sequence in tokens, where the config states one
    precision: Precision  # as the checkpoint stores it
    is_decoder: bool = True  # its attention is causal, and keeps a KV cache
    pooling: str | None = None  # embed, rerank or classify, where it gives no tokens
    rotary_values: int = 0  # the size of the rotary table that engines build for the whole context
    stored_parameters: int | None = None  # a count of a file's own tensors, which is preferred
    remote_code: bool = False  # engines load it only with the repository's own code
    caveats: tuple[str, ...] = ()  # warnings about parts that could not be counted
    fills_masks: bool = False  # it is an encoder whose head scores the vocabulary at every token
    model_type: str = ""  # of the language model, as in its config.json but without "_text"
    vision: Vision | None = None
    state_dtype: str | None = None  # of recurrent state, where the config names one
    checkpoint: Checkpoint = Checkpoint()
    prediction_layer: Layer = ()  # the first of its MTP layers, which only a draft loads
    fp32_norms: bool = False  # its RMSNorms apply their weights before they cast back
    capped_logits: bool = False  # a tanh bounds the logits
    capped_scores: bool = False  # and attention's scores
    clamped_experts: bool = False  # their activation clamps its inputs
    stepwise_gelu: bool = False  # Transformers computes its GELU one operator at a time
    attention_dropout: bool = False  # in training, its config drops out attention's probabilities
    residual_dropout: bool = False  # and each block's output
    fused_matrices: tuple[str, ...] = ()  # those whose projections are one layer in Transformers

    @property
    def layers(self) -> int:
        """The number of layers."""
        return len(self.stack)

    @cached_property
    def blocks(self) -> CountedBlocks:
        """The blocks of the layers."""
        return count_blocks(self.stack)

    @property
    def all_blocks(self) -> CountedBlocks:
        """The embedding, the blocks of the layers, and the outer blocks."""
        return ((self.embedding, 1), *self.blocks, *((block, 1) for block in self.outer))

    @cached_property
    def parameters(self) -> int:
        """All the parameters, those of image towers included."""
        return self.stored_parameters or sum(n * block.parameters for block, n in self.all_blocks)

    @cached_property
    def active_parameters(self) -> int:
        """The parameters less those of the experts that a token is not routed to."""
        unused = sum(n * (block.parameters - block.active_parameters) for block, n in self.blocks)
        return self.parameters - unused

    @property
    def shape(self) -> frozenset[tuple[tuple[Matrix, ...], int]]:
        """A key that is equal for models whose layers have the same matrices."""
        counts: Counter[tuple[Matrix, ...]] = Counter()
        for block, count in self.blocks:
            counts[tuple(block.matrices(SINGLE_GPU))] += count
        return frozenset(counts.items())

    @property
    def is_gguf(self) -> bool:
        """Whether it was read from a GGUF file."""
        return self.source.lower().endswith(".gguf")

    @property
    def task(self) -> str:
        """What it is served for: generate, or else its kind of pooling."""
        return self.pooling or "generate"

    @property
    def takes_images(self) -> bool:
        """Whether the checkpoint has an image tower beside its language model."""
        return self.vision is not None

    @property
    def has_logits(self) -> bool:
        """Whether a forward pass ends by scoring the vocabulary, which a classifier's does not."""
        return self.fills_masks or (self.is_decoder and self.pooling in (None, "embed"))

    @property
    def defaults_to_eager(self) -> bool:
        """Whether Transformers runs eager attention unless it is told a kernel, as PyTorch's own
        has neither sinks nor a cap."""
        return self.capped_scores or any(getattr(block, "sinks", False) for block, _ in self.blocks)

    @cached_property
    def _mixers(self) -> list[Mixer]:
        return [block for block, _ in self.blocks if isinstance(block, Mixer)]

    @property
    def latent_heads(self) -> int:
        """The heads of its latent attention, or 0 if it has none."""
        latent = (b for b in self._mixers if isinstance(b, LatentAttention | PooledAttention))
        return next((block.heads for block in latent), 0)

    @property
    def has_latent_attention(self) -> bool:
        """Whether its keys and values are cached as one low-rank vector."""
        return self.latent_heads > 0

    @cached_property
    def experts(self) -> int:
        """The routed experts of one layer, or 0 in a dense model."""
        return max((b.experts for b, _ in self.blocks if isinstance(b, Experts)), default=0)

    @cached_property
    def has_indexer(self) -> bool:
        """Whether an indexer selects the tokens that some layers read."""
        return any(isinstance(block, Indexer) for block, _ in self.blocks)

    @cached_property
    def window(self) -> int | None:
        """The tokens that its sliding windows keep, if it has any. They all have one length."""
        windows = (b.window for b in self._mixers if isinstance(b, Attention | PooledAttention))
        return next(filter(None, windows), None)

    @cached_property
    def knots(self) -> tuple[int, ...]:
        """The lengths in tokens past which some layers read no more of a sequence."""
        return tuple(sorted({knot for block, _ in self.blocks for knot in block.knots}))

    @cached_property
    def residual_values(self) -> int:
        """The most values of one token that pass from a layer to the next."""
        return max(block.residual_values for block, _ in self.all_blocks)

    def splits_over(self, tp: int) -> bool:
        """Whether tensor parallelism can split every block over `tp` GPUs."""
        return all(block.splits_over(tp) for block, _ in self.blocks)

    def most_dcp(self, attention_tp: int) -> int:
        """The largest degree of decode context parallelism, which every other must divide.

        It is the number of GPUs that would hold the same KV cache: all of them for latent
        attention, and otherwise those that share a KV head. Engines split no sliding window.
        """
        if self.window:
            return 1
        grouped = (block for block in self._mixers if isinstance(block, Attention))
        copies = [max(attention_tp // block.kv_heads, 1) for block in grouped]
        return math.gcd(*copies, attention_tp * self.has_latent_attention) or 1

    def check_parallel(self, parallel: ParallelConfig) -> None:
        """Raise an InputError that names the option to change, unless the model splits this way."""
        tp = parallel.tp
        dp = parallel.attention_dp
        if dp > 1 and not self.experts:
            raise InputError(
                f"--attention-dp is for expert models, and {self.name} has no experts. "
                "Use --replicas."
            )
        if tp % dp:
            raise InputError(
                f"--attention-dp {dp} splits the --tp {tp} GPUs, so it must divide that number. "
                f"Use --tp {dp}."
            )
        if tp > dp and not self.splits_over(parallel.attention_tp):
            usable = (n * dp for n in range(1, 257) if self.splits_over(n))
            nearest = sorted(sorted(usable, key=lambda n: abs(n - tp))[:2])
            uneven = next(b for b in self._mixers if not b.splits_over(parallel.attention_tp))
            groups = "groups" if isinstance(uneven, PooledAttention) else "KV heads"
            raise InputError(
                f"--tp {tp} does not divide the {uneven.heads} heads of "
                f"{self.name}, or their {groups}. Use {' or '.join(map(str, nearest))}."
            )
        if parallel.dcp > 1 and self.most_dcp(parallel.attention_tp) % parallel.dcp:
            raise InputError(f"--dcp {parallel.dcp} {self._dcp_fault(parallel)}")
        if parallel.pp > max(self.layers, 1):
            raise InputError(
                f"--pp {parallel.pp} exceeds the {self.layers} layers. Use fewer stages."
            )
        if parallel.ep > max(self.experts, 1):
            has = f"only {self.experts}" if self.experts else "no"
            raise InputError(
                f"--ep {parallel.ep}: {self.name} has {has} experts. Lower or drop it."
            )

    def _dcp_fault(self, parallel: ParallelConfig) -> str:
        """Say why the KV cache cannot be split over `parallel.dcp` GPUs, and what to change."""
        grouped = [block for block in self._mixers if isinstance(block, Attention)]
        if not grouped and not self.has_latent_attention:
            return f"splits the KV cache, and {self.name} has none. Drop it."
        if self.window:
            return f"cannot split the sliding windows of {self.name}. Drop it."
        kv_heads = max((block.kv_heads for block in grouped), default=1)
        most = self.most_dcp(parallel.attention_tp)
        heads = f"{kv_heads} KV head{'s' * (kv_heads > 1)}" if grouped else "one latent cache"
        return (
            f"must divide the number of GPUs that hold the same KV cache, which is {most}: "
            f"{self.name} has {heads}, and attention is split over {parallel.attention_tp}. "
            f"{f'Use --dcp {most}' if most > 1 else 'Drop it'}, or use "
            f"--tp {parallel.dcp * kv_heads * parallel.attention_dp}."
        )

    def require_servable(self) -> None:
        """Raise an InputError unless a serving engine can run the model."""
        if not (self.is_decoder or self.pooling):
            raise InputError(
                f"{self.name} is neither a decoder nor an encoder of text alone, so roofcast can "
                "size it with `memory`, without --engine, but cannot serve it. `roofcast graph` "
                "times image classifiers."
            )

    def require_decoder(self) -> None:
        """Raise an InputError unless the model generates tokens."""
        if not self.is_decoder:
            raise InputError(
                f"{self.name} is not a decoder-only language model, so roofcast can size it "
                "with `memory`, without --engine, but cannot time it. Name a decoder."
            )
