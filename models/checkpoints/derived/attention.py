"""Finds the blocks of a branch that attends: grouped, latent or pooled attention, and indexers."""

from dataclasses import replace
from itertools import product

from ...llm.attention import Attention, LatentAttention
from ...llm.blocks import SINGLE_GPU, Block
from ...llm.sparse import Compressor, Indexer, PooledAttention
from .branches import Branch, Linear
from .remainder import with_remainder
from .steps import MANY_TOKENS, Kind


def attention_softmaxes(branch: Branch) -> list[int]:
    """Attention is a softmax of a product, which a second product then applies to values."""
    steps = branch.trace.steps
    products = branch.find(Kind.PRODUCT)
    return [
        index
        for index in branch.find(Kind.SOFTMAX)
        if not steps[index].sources.isdisjoint(products)
        and any(index in steps[each].sources for each in products)
    ]


def attention_blocks(branch: Branch) -> list[Block]:
    """The attention of a branch, and then what pools and selects its tokens."""
    branch.check_kinds(Kind.PRODUCT, Kind.SOFTMAX, Kind.TOP_K, Kind.KEYS, Kind.VALUES, Kind.ENTRIES)
    return with_remainder(branch, _Attending(branch).blocks(), "attention")


class _Attending:
    """The sizes of a branch's attention, as its two products and its cache show them."""

    def __init__(self, branch: Branch) -> None:
        self.branch = branch
        self.steps = steps = branch.trace.steps
        self.softmax, *others = attention_softmaxes(branch)
        if others:
            raise branch.unexplained("attends in an unknown way")
        self.scores = branch.find(Kind.PRODUCT, steps[self.softmax].sources)[-1]
        mixing = next(i for i in branch.find(Kind.PRODUCT) if self.softmax in steps[i].sources)
        self.heads, self.head_dim = self._heads_of(self.scores)
        self.value_dim = steps[mixing].shape[-1]
        # An indexer's choice reaches the softmax as a mask, from this layer or an earlier one.
        self.choice = max(branch.find(Kind.TOP_K, steps[self.softmax].sources), default=None)
        attended = branch.before(self.scores)
        for source in steps[mixing].sources - {self.softmax}:
            attended |= {source, *branch.before(source)}
        self.attended = attended  # the steps that make queries, keys and values
        self.projections = [each for each in branch.linears if each.step in attended]
        self.output = branch.linears[-1]
        earlier = branch.before(mixing)
        self.gate_outputs = sum(
            each.outputs for each in branch.linears if each.reads and each.step not in earlier
        )

    def blocks(self) -> list[Block]:
        keys = self.branch.shapes(Kind.KEYS)
        if len(keys) != self.branch.trace.is_decoder:
            raise self.branch.unexplained("attends without a cache of its own")
        compressors = {index: self._compressor(index) for index in self.branch.find(Kind.ENTRIES)}
        indexing = self._indexing(compressors)
        pooled = [each for each in compressors.values() if not each.index]
        if self.branch.linears[-2].groups > 1:
            return [self._pooled(pooled), *pooled, *indexing]
        if pooled:
            raise self.branch.unexplained("keeps a second cache of an unknown kind")
        expansions = [each for each in self.projections if self._expands_the_cache(each)]
        return [self._latent() if expansions else self._grouped(), *indexing]

    def _heads_of(self, scoring: int) -> tuple[int, int]:
        """The number and the size of the heads whose queries a product takes."""
        batch, rows, inner, _ = self.steps[scoring].shape
        return batch * rows // self.branch.trace.tokens, inner

    def _expands_the_cache(self, linear: Linear) -> bool:
        cached = (self.steps[index].sources for index in self.branch.find(Kind.KEYS))
        return self.steps[linear.step].sources in cached

    def _vector_values(self, steps: set[int] | frozenset[int]) -> int:
        """The parameters that are applied elementwise to the outputs of these steps alone."""
        return sum(
            self.branch.trace.values(name)
            for name, index in self.branch.vectors.items()
            if self.steps[index].sources <= steps
        )

    @property
    def _selected_tokens(self) -> int | None:
        if self.choice is None:
            return None
        kept, scored, _ = self.steps[self.choice].shape
        return kept * round(MANY_TOKENS / scored)

    @property
    def _query_rank(self) -> int:
        """The inputs of the GEMM that gives the queries, or 0 if it reads the stream."""
        inner = (each for each in self.projections if not each.reads)
        return next((each.inputs for each in inner if not self._expands_the_cache(each)), 0)

    def _grouped(self) -> Attention:
        branch = self.branch
        projected = sum(each.outputs for each in self.projections if each.reads)
        cached = [*branch.shapes(Kind.KEYS), *branch.shapes(Kind.VALUES)]
        # An encoder has no cache to show its KV heads.
        uncached_heads = (projected - self.heads * self.head_dim) // (2 * self.head_dim)
        kv_heads, _, window = cached[0] if cached else (uncached_heads, 0, 0)
        expected = [(kv_heads, width, window) for width in (self.head_dim, self.value_dim)]
        if (cached and cached != expected) or kv_heads < 1 or self.heads % kv_heads:
            raise branch.unexplained("caches other keys or values than it attends to")
        plain = Attention(
            branch.hidden,
            self.heads,
            kv_heads,
            self.head_dim,
            window=window or None,
            qkv_bias=all(each.bias for each in self.projections),
            output_bias=self.output.bias,
            qk_norm_values=self._vector_values(self.attended),
            sinks=self._vector_values(self.steps[self.softmax].sources) == self.heads,
            cached=bool(cached),
            v_head_dim=None if self.value_dim == self.head_dim else self.value_dim,
            gate_dim=self.gate_outputs // self.heads,
            selected=self._selected_tokens,
        )
        variants = (
            replace(plain, gated=gated, keys_are_values=is_shared)
            for gated, is_shared in product((False, True), repeat=2)
        )
        return next((v for v in variants if v.matrices(SINGLE_GPU)[0].outputs == projected), plain)

    def _latent(self) -> LatentAttention:
        """Transformers caches the latent as the keys, and the shared rotary key as the values."""
        [(kv_heads, latent_rank, window)] = self.branch.shapes(Kind.KEYS)
        rotary_dim = sum(heads * width for heads, width, _ in self.branch.shapes(Kind.VALUES))
        if kv_heads > 1 or window:
            raise self.branch.unexplained("keeps a latent cache of an unknown kind")
        return LatentAttention(
            self.branch.hidden,
            self.heads,
            self._query_rank,
            latent_rank,
            key_dim=self.head_dim - rotary_dim,
            rotary_dim=rotary_dim,
            value_dim=self.value_dim,
            selected=self._selected_tokens,
            bias=self.output.bias,
            gated=self.gate_outputs == self.heads * self.value_dim,
        )

    def _pooled(self, pooled: list[Compressor]) -> PooledAttention:
        """One vector is both key and value, though Transformers' cache has it twice."""
        branch = self.branch
        cached = [self.steps[i] for kind in (Kind.KEYS, Kind.VALUES) for i in branch.find(kind)]
        kv_heads, _, window = cached[0].shape
        if kv_heads > 1 or not window or len({step.sources for step in cached}) > 1:
            raise branch.unexplained("keeps a pooled cache of an unknown kind")
        grouped = branch.linears[-2]
        return PooledAttention(
            branch.hidden,
            self.heads,
            self.head_dim,
            branch.trace.rotary_dim,
            self._query_rank,
            output_groups=grouped.groups,
            output_rank=grouped.outputs,
            window=window,
            tokens_per_entry=pooled[0].tokens_per_entry if pooled else 0,
            selected=None if self.choice is None else self.steps[self.choice].shape[0],
        )

    def _compressor(self, index: int) -> Compressor:
        """What makes a further sequence of cached vectors, which attention or an indexer reads."""
        tokens, width = self.steps[index].shape
        makers = self.branch.before(index)
        projected = sum(each.outputs for each in self.branch.linears if each.step in makers)
        overlaps = projected == 4 * width
        vectors = self._vector_values(makers) // width
        biases = tokens * (1 + overlaps) if 1 < tokens <= vectors else 0
        return Compressor(
            self.branch.hidden,
            width,
            tokens,
            overlaps,
            position_bias=biases > 0,
            norm_vectors=vectors - biases,
            index=makers.isdisjoint(self.attended),
        )

    def _indexing(self, compressors: dict[int, Compressor]) -> list[Block]:
        """The branch's own indexer, after the compressor of its keys if they are pooled."""
        branch = self.branch
        cached = {index: each for index, each in compressors.items() if each.index}
        if self.choice not in branch.indices and not cached:
            return []
        before = branch.before(self.choice) if self.choice is not None else set()
        scorings = branch.find(Kind.PRODUCT, before)
        if len(cached) != 1 or not scorings or self.choice is None:
            raise branch.unexplained("selects tokens in an unknown way")
        [(entries, keys)] = cached.items()
        heads, head_dim = self._heads_of(scorings[0])
        own = [each for each in branch.linears if each.step in before - self.attended]
        queries = [each for each in own if each.step in self.steps[scorings[0]].sources]
        if head_dim != keys.width or not queries:
            raise branch.unexplained("selects tokens in an unknown way")
        kept, scored, selections = self.steps[self.choice].shape
        # A projection that takes no part in the heads' scores weighs them.
        is_weighted = any(each.step not in branch.before(scorings[0]) for each in own)
        indexer = Indexer(
            branch.hidden,
            heads,
            head_dim,
            top_k=kept,
            query_inputs=max(queries, key=lambda each: each.outputs).inputs,
            tokens_per_key=keys.tokens_per_entry,
            keys_per_block=round(MANY_TOKENS / keys.tokens_per_entry / scored),
            per_head=selections > 1,
            fp8=is_weighted,  # as engines run DeepSeek's lightning indexer
            weighted=is_weighted or selections > 1,
        )
        if branch.find(Kind.SOFTMAX, branch.before(entries)):  # a gate weighs the pooled tokens
            return [keys, indexer]
        vectors = self._vector_values(before - self.attended) // head_dim
        return [replace(indexer, key_inputs=branch.hidden, norm_vectors=vectors)]
