"""What the output layer and the loss hold on one GPU, in bytes."""

from typing import NamedTuple

from ....models.training.rank_parameters import RankParameters
from .widths import Widths

# The plain loss holds the log-softmax, its gradient and the logits' gradient, each at 32 bits.
PLAIN_LOGIT_BYTES = 12
_LOGIT_BYTES = {"plain": PLAIN_LOGIT_BYTES, "fused": 8, "chunked": 2.25, "fused_linear": 0.25}
_TILE_TOKENS, _TILE_COLUMNS = 4096, 32768  # of TRL's tiles of logits
# Without Triton, a tile's backward pass holds seven fp32 tensors of its size and a mask, and its
# forward pass four and two masks.
_CPU_TILE_BYTES = {"forward": 18, "backward": 29}
_CONTRASTIVE_TILE = 4096  # the columns of a tiled contrastive loss
# That loss holds the features of both sides, and their gradients. A ring adds a block in use and
# one arriving, the same two of its gradient, and each side's gradient from one block.
_FEATURE_COPIES = 4
_RING_COPIES = 6


class LossMemory(NamedTuple):
    """The bytes of the output layer and the loss."""

    forward: float = 0  # the logits while they are computed
    kept: float = 0  # those that then wait for the backward pass
    weight_cast: float = 0  # autocast's copy of the weights, while they are computed
    # Each moment of the backward pass has its logits, and copies of the weights or their gradient.
    backward: tuple[tuple[float, float], ...] = ((0, 0),)


def loss_memory(rank: RankParameters, widths: Widths) -> LossMemory:
    """Return the loss's tensors on the last pipeline stage."""
    job, model = rank.job, rank.model
    if job.is_contrastive:
        return LossMemory(backward=((_contrastive_bytes(rank), 0),))
    if not model.has_logits:
        return LossMemory()
    output = model.embedding.matrices(job.parallel)[0]
    tokens = job.micro_batch_tokens
    if job.completion_tokens and not (job.use_cpu and job.loss == "tiled"):  # the CPU scores all
        tokens *= min(job.completion_tokens / job.context, 1)
    is_trained = job.has_backward and (job.is_full or "head" in job.trained_ends)
    trained = is_trained * output.weights
    gradient = trained * widths.gemm
    if job.loss == "tiled":
        return _tiled(rank, widths, tokens, trained)

    logits = tokens * output.outputs
    each = (_LOGIT_BYTES | job.traits.logit_bytes)[job.loss]
    cast = output.weights * widths.weight_cast
    if job.has_chunked_loss:  # a chunk's gradient of the output layer is added to the sum
        return LossMemory(logits * each, 0, cast, ((logits * each, cast + 2 * gradient),))
    if job.loss == "plain":
        # A cap saves its tanh. A training loop may hold the model's own output to the end.
        is_held = job.traits.keeps_logits and job.objective == "sft"
        each += widths.gemm * (model.capped_logits + is_held)
        # DPO gathers its log-probabilities from the logits, and so saves those too. Where no
        # autocast widens them, the log-softmax of DPO and GRPO stays at 16 bits.
        each += 4 * (job.objective == "dpo")
        each -= 4 * (job.objective != "sft" and not job.autocast and widths.gemm < 4)
    in_gemm = logits * widths.gemm, cast + gradient
    return LossMemory(logits * (each - 2), logits * 4, cast, ((logits * each, cast), in_gemm))


def _tiled(rank: RankParameters, widths: Widths, tokens: float, trained: float) -> LossMemory:
    """Return the tensors of TRL's fused output layer, which scores one tile at a time, twice.

    It sums the gradients of its input and its weights in fp32, and casts them at the end.
    """
    job = rank.job
    output = rank.model.embedding.matrices(job.parallel)[0]
    tokens *= 1 - 1 / job.context  # a sequence's last token predicts nothing
    rows = min(tokens, _TILE_TOKENS)
    columns = min(output.outputs, _TILE_COLUMNS)
    tile = rows * _TILE_COLUMNS * widths.gemm  # its buffer is this wide whatever the vocabulary
    weights = columns * output.inputs
    cast = weights * widths.weight_cast
    held = tile + 4 * tokens * output.inputs + rows * output.inputs * widths.weight_cast
    sums = 4 * trained + cast
    narrow = widths.residual * (widths.residual < 4)
    backward = [(held + narrow * tokens * output.inputs, sums + narrow * trained)]
    # One tile's weights are cast before those of the tile before it are freed.
    backward.append((held, sums + min(cast, output.weights * widths.weight_cast - cast)))
    if not job.use_cpu:
        return LossMemory(tile, 0, cast, tuple(backward))
    backward.append((held + rows * columns * _CPU_TILE_BYTES["backward"], sums))
    if widths.gemm < 4:  # the CPU multiplies fp32 copies
        backward.append((held + 4 * rows * columns, sums + 4 * weights))
    return LossMemory(tile + rows * columns * _CPU_TILE_BYTES["forward"], 0, 0, tuple(backward))


def _contrastive_bytes(rank: RankParameters) -> float:
    """Return a contrastive loss's scores and features, which are those of the whole step."""
    job = rank.job
    hidden = rank.model.embedding.hidden
    rows = job.batch * job.micro_batches
    if job.loss == "contrastive":
        return rows * job.dp * (rows * PLAIN_LOGIT_BYTES + 8 * hidden)
    copies = _FEATURE_COPIES + _RING_COPIES * (job.dp > 1)
    return 4 * copies * rows * hidden + min(rows, _CONTRASTIVE_TILE) ** 2 * PLAIN_LOGIT_BYTES
