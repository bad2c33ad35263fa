"""The operators that a row of a kernels table describes by its sizes alone."""

import numpy as np

from ..base.ops import ROWWISE, AttentionOp, Conv, Floats, Gemm, Moe, Rowwise

ATTENTIONS = ("attention_prefill", "attention_decode", "latent_attention_decode")
# The columns of each operator's shape. The first one grows with the batch.
SHAPE_COLUMNS: dict[str, tuple[str, ...]] = {
    "gemm": ("m", "k", "n", "batch"),
    "moe": ("m", "k", "n", "experts", "top_k"),
    "conv2d": ("batch", "image_size", "k", "n", "kernel_size", "stride", "padding"),
    **dict.fromkeys(ATTENTIONS, ("batch", "seq_len", "heads", "kv_heads", "head_dim", "window")),
    **dict.fromkeys(ROWWISE, ("m", "n")),
}
# A column that is not here must be filled in. No `kv_heads` means as many as `heads`.
DEFAULT_SIZES = {"batch": 1, "stride": 1, "padding": 0, "kv_heads": 0, "window": np.inf}
_ROTARY_DIM = 64  # of a latent entry, as the table defines it; the rest also serves as the value

RowOp = Gemm | Moe | Conv | AttentionOp | Rowwise


def row_operator(kind: str, dtype: str, kv_dtype: str, *sizes: Floats) -> RowOp:
    """Build the operator of alike rows from an array for each of their `SHAPE_COLUMNS`."""
    if kind == "gemm":
        m, k, n, batch = sizes
        return Gemm(kind, dtype, m, k, n, batch)
    if kind == "conv2d":
        return Conv(kind, dtype, *sizes)
    if kind in ROWWISE:
        return Rowwise(kind, dtype, *sizes)
    if kind == "moe":
        m, k, n, experts, top_k = sizes
        return Moe(kind, dtype, m, k, n, experts, top_k)
    batch, length, heads, kv_heads, head_dim, window = sizes
    decode = kind != "attention_prefill"
    latent = kind.startswith("latent")
    return AttentionOp(
        kind,
        dtype,
        kv_dtype,
        decode,
        batch,
        new=1 if decode else length,
        prefix=length - 1 if decode else 0,
        heads=heads,
        kv_heads=1 if latent else np.where(kv_heads, kv_heads, heads),
        head_dim=head_dim,
        value_dim=np.maximum(head_dim - _ROTARY_DIM * latent, 1),
        window=window,
        latent=latent,
    )
