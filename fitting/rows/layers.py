"""The operators of a kernels table's rows for recurrent layers, latent and sparse attention."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from ...models.base.dtypes import Precision
from ...models.base.errors import InputError, check_choice
from ...models.base.ops import AttentionOp, Floats, Op
from ...models.base.sequence_ops import (
    CausalConv,
    DeltaRule,
    IndexerScores,
    IndexerTopK,
    MambaScan,
    SparseAttention,
    SparseLayer,
)
from ...models.files.csv_tables import Row
from ...models.llm.attention import LatentAttention
from ...models.llm.blocks import SINGLE_GPU, AttentionShape
from ...models.llm.sparse import Indexer
from .typed import ModelLoader

WHOLE_LAYER = SparseLayer.kind
# The columns of each operator's shape, in the order that the functions below take them.
SHAPES = {
    "delta_rule_prefill": ("batch", "seq_len", "heads", "kv_heads", "head_dim"),
    "delta_rule_decode": ("batch", "heads", "kv_heads", "head_dim"),
    "mamba2_prefill": (
        *("batch", "seq_len", "heads", "kv_heads", "head_dim"),
        *("state_size", "chunk_size"),
    ),
    "conv1d_prefill": ("batch", "seq_len", "n", "kernel_size"),
    "conv1d_decode": ("batch", "n", "kernel_size"),
    "latent_attention_prefill": ("batch", "seq_len", "heads", "head_dim", "v_head_dim"),
    "indexer_scores": ("batch", "seq_len", "past_tokens", "heads", "head_dim"),
    "indexer_top_k": ("batch", "seq_len", "past_tokens", "top_k"),
    "sparse_attention": ("batch", "seq_len", "heads", "head_dim", "v_head_dim", "top_k"),
    WHOLE_LAYER: ("batch", "seq_len", "heads"),
}
_WIDEST_OWN_VALUES = 256  # A head with wider values attends to the shared latent entry.
AnyOp = TypeVar("AnyOp", bound=Op)


def form(kind: str, shape: Sequence[float]) -> bool:
    """Tells apart the rows of one kind whose shapes mean different kernels."""
    return kind == "latent_attention_prefill" and shape[-1] > _WIDEST_OWN_VALUES


def operator(kind: str, kernel: str, dtype: str, kv_dtype: str, *sizes: Floats) -> Op:
    """Builds the operator of alike rows from an array for each column of their shape."""
    size = dict(zip(SHAPES[kind], sizes, strict=True))
    batch, new = size["batch"], size.get("seq_len", 1.0)
    decode = kind.endswith("decode")
    if kind.startswith("conv1d"):
        return CausalConv(
            kind,
            dtype,
            decode=decode,
            batch=batch,
            new=new,
            channels=size["n"],
            kernel_size=size["kernel_size"],
        )
    if kind.startswith(("delta_rule", "mamba2")):
        is_delta = kind.startswith("delta_rule")
        check_choice("kernel", kernel or "triton", ("triton", "flashinfer"))
        return (DeltaRule if is_delta else MambaScan)(
            kind,
            dtype,
            decode=decode,
            batch=batch,
            new=new,
            state_dtype=kv_dtype,
            heads=size["heads"],
            groups=np.where(size["kv_heads"], size["kv_heads"], size["heads"]),
            head_dim=size["head_dim"],
            state_size=size.get("state_size", size["head_dim"]),
            chunk_size=size.get("chunk_size", DeltaRule.chunk_size),
            fused=kernel == "flashinfer" if kernel else not is_delta,
        )
    if kind == "indexer_scores":
        _, _, prefix, heads, head_dim = sizes
        return IndexerScores(
            kind,
            dtype,
            decode=False,
            batch=batch,
            new=new,
            prefix=prefix,
            heads=heads,
            head_dim=head_dim,
        )
    if kind == "indexer_top_k":
        _, _, prefix, top_k = sizes
        return IndexerTopK(
            kind, dtype, decode=False, batch=batch, new=new, prefix=prefix, top_k=top_k
        )
    heads, widths = size["heads"], (size["head_dim"], size["v_head_dim"])
    if kind == "sparse_attention":
        # In this benchmark all of a sequence's tokens read the same full list, whatever its past.
        top_k = size["top_k"]
        return SparseAttention(
            kind, dtype, kv_dtype, False, batch, new, top_k, heads, 1, *widths, top_k, latent=True
        )
    is_shared = form(kind, [each[0] for each in sizes])
    shape = (batch, new, 0, heads, 1 if is_shared else heads, *widths)
    return AttentionOp(
        kind, dtype, kv_dtype, False, *shape, latent=is_shared, expanded=not is_shared
    )


def whole_layer(
    row: Row, models: ModelLoader, dtype: str, kv_dtype: str, *sizes: Floats
) -> SparseLayer:
    """Builds a decode step of the first layer with an indexer of the row's model, on one GPU."""
    if not (name := row.text("model")):
        raise InputError(f"{WHOLE_LAYER} needs model. Fill it in.")
    layers = (
        [block for block in layer if isinstance(block, LatentAttention | Indexer)]
        for layer in models(name).stack
    )
    if not (blocks := next((own for own in layers if len(own) == 2), None)):
        raise InputError(f"{name} has no latent attention with an indexer. Name a model that has.")
    types = Precision().overridden(dtype, kv_dtype)

    def operators(batch: float, length: float, heads: float) -> Iterator[Op]:
        sequences = AttentionShape(batch, length - 1, decode=True)
        for block in blocks:
            cut = replace(block, heads=int(heads)) if isinstance(block, LatentAttention) else block
            yield from cut.operators(batch, SINGLE_GPU, types)
            yield from cut.sequence_operators(sequences, SINGLE_GPU, types)

    ops = [_stacked(alike) for alike in zip(*map(operators, *sizes), strict=True)]
    attention = next(op for op in ops if isinstance(op, SparseAttention))
    return SparseLayer(
        WHOLE_LAYER,
        types.base,
        decode=True,
        batch=sizes[0],
        new=1,
        attention=replace(attention, batch=sizes[0]),
        others=tuple(op for op in ops if op is not attention),
    )


def _stacked(ops: Sequence[AnyOp]) -> AnyOp:
    """Joins operators that differ only in their sizes into one whose sizes are arrays."""
    columns = {name: [vars(op)[name] for op in ops] for name in vars(ops[0])}
    sizes: dict[str, Any] = {
        name: np.array(own, float) for name, own in columns.items() if len(set(own)) > 1
    }
    return replace(ops[0], **sizes)
