"""What one block saves for its backward pass, and the moments at which it holds the most.

Activations are in bytes for each token. For a GPT layer, the saved ones are those of Korthikanti
et al., "Reducing Activation Recomputation in Large Transformer Models".
"""

from typing import NamedTuple

from ....models.llm.attention import Attention
from ....models.llm.blocks import Block, Norm, SavedActivations
from ....models.llm.feed_forward import Experts, Mlp
from ....models.llm.sparse import PooledAttention
from ....models.training.rank_parameters import BITSANDBYTES_DTYPES, RankParameters, adapter_widths
from .gemms import GemmCounter, GemmMemory
from .widths import widths_of

# For each value, an RMSNorm in plain PyTorch holds its input in fp32 and five more such tensors in
# its backward pass. A softmax holds the probabilities, their gradient and that of the scores.
NORM_BACKWARD_BYTES = 24
_SOFTMAX_BACKWARD_BYTES = 12
_FP32_FORWARD_BYTES = 10  # of either: a 16-bit input, that in fp32, and an fp32 result
_BACKWARD_OUTPUTS = 1.5  # the gradients of an activation's output and inputs, over those inputs
_CLAMPED_SAVES = 4  # a clamped gate saves both clamped inputs, its sigmoid and their product
_GELU_STEP_SAVES = 3  # a stepwise GELU saves its tanh, and both factors of its last product


class Peak(NamedTuple):
    """A moment in a block's or a layer's passes at which it may hold the most."""

    token_bytes: float  # its activations and their gradients
    gradients: float = 0  # the weights that have their gradient by then, or for a layer their share
    buffer_bytes: float = 0  # copies of weights, and a gradient that is not yet added to its sum


class BlockMemory(NamedTuple):
    """The tensors of one block."""

    saved: float  # without attention's scores
    peaks: list[Peak]  # each with what the block still has saved by then
    forward: float  # the most that a forward pass without gradients holds
    gemms: tuple[GemmMemory, ...] = ()
    scores: float = 0


class BlockCounter:
    """Counts the tensors of a job's blocks on one GPU."""

    def __init__(self, rank: RankParameters) -> None:
        self._rank = rank
        self._job = job = rank.job
        self.widths = widths_of(rank)
        self._gemms = GemmCounter(rank, self.widths)
        self._parallel = job.parallel
        self._is_unfused = not job.has_fused_ops
        # Transformers drops out what a model's config says, but TRL turns that off for DPO.
        is_own = job.dropout is None and job.traits.hugging_face_models and job.objective != "dpo"
        self._drops_scores = bool(job.dropout) or (is_own and rank.model.attention_dropout)
        self._drops_outputs = bool(job.dropout) or (is_own and rank.model.residual_dropout)
        is_as_written = job.traits.hugging_face_models and not job.compile
        self._has_stepwise_gelu = is_as_written and rank.model.stepwise_gelu
        self.is_padded = bool(job.padded) and job.batch * job.example_sequences > 1

    def block(self, block: Block) -> BlockMemory:
        """Return a block's tensors."""
        if isinstance(block, Norm):
            return self._norm(block)
        job, widths = self._job, self.widths
        matrices = job.matrices(block)
        inside = block.saved_activations(self._parallel)
        # A bitsandbytes layer gives its output the type of its input, even under autocast.
        is_bnb = bool(matrices) and self._rank.precision.of(matrices[-1]) in BITSANDBYTES_DTYPES
        value = widths.residual if is_bnb and not inside.score_heads else widths.gemm
        score_bytes = self._score_bytes(block) if inside.score_heads else 0
        inner = self._inner_bytes(block, inside, value, score_bytes)
        if not matrices:
            return BlockMemory(inner, [], 0)

        # Fused attention saves its output, which is the next GEMM's input unless it is gated.
        is_gated = getattr(block, "gated", False) or getattr(block, "gate_dim", 0)
        has_output = bool(inside.score_heads) and not (score_bytes or is_gated)
        if score_bytes:
            inner -= matrices[-1].inputs * value
        gemms = self._gemms.of_block(block, matrices, value, has_output)
        first, last = gemms[isinstance(block, Experts)], gemms[-1]
        copies = sum(gemm.weight_copies for gemm in gemms)
        before_last = inner + sum(gemm.saved for gemm in gemms[:-1])
        saved = before_last + last.saved

        peaks = []
        running = 1.0  # the share of the block's rows whose temporaries exist at once
        if isinstance(block, Experts):
            # The router weighs the experts' outputs. Plain PyTorch also saves them unsorted.
            running = 1 / matrices[-1].copies if self._gemms.has_looped_experts else 1
            before_last -= last.outputs
            routed = last.outputs * (self._is_unfused - job.traits.applies_routing_early)
            peaks.append(Peak(saved + routed + 2 * running * last.outputs, 0, copies))
            in_last, saved = before_last + last.saved + last.outputs, saved + routed
        else:
            in_last = saved
        scores: float = inside.score_heads * job.context
        if isinstance(block, PooledAttention) and block.tokens_per_entry:
            scores *= 1 + 1 / block.tokens_per_entry  # the pooled entries are scored too
        in_last += scores * score_bytes + running * last.inputs
        peaks.append(Peak(in_last, last.weights, copies + last.new_gradient))
        working = _BACKWARD_OUTPUTS * running * first.outputs
        if score_bytes:
            working = max(working, scores * self._score_backward_bytes(score_bytes))
        peaks.append(Peak(before_last + working, last.weights, copies - last.weight_copies))

        # The block's input before and after its norm, and its last adapter's output or gradient.
        streams = block.hidden * (2 * widths.residual + widths.adapter_gemm)
        if isinstance(block, Experts) and block.bias and self._is_unfused:
            # Each row gets a copy of its expert's biases, for both GEMMs, beside their inputs.
            gathered = first.outputs + last.outputs + last.inputs + first.inputs * (not first.saved)
            peaks.append(Peak(before_last + streams + running * gathered, 0, copies))
        if first.adapter_output:
            peaks.append(Peak(before_last + streams + first.adapter_output, 0, copies))
        if last.adapter_input:
            peaks.append(Peak(saved + streams + last.adapter_input, 0, copies))
        if dense_bytes := max(gemm.dense_adapter for gemm in gemms):
            peaks.append(Peak(saved + streams, 0, copies + dense_bytes))
        forward = block.peak_values(self._parallel) * value
        forward += scores * _FP32_FORWARD_BYTES * bool(score_bytes)
        return BlockMemory(saved, peaks, forward, tuple(gemms), scores * score_bytes)

    def norm_bytes(self, input_bytes: float, is_rms: bool = True) -> float:
        """Return what a norm saves of each value.

        A fused kernel saves its input. In plain PyTorch, an RMSNorm saves that input in fp32, and
        for its own weight's gradient the normalised value too.
        """
        if not (self._is_unfused and is_rms):
            return input_bytes
        return 4 + self._job.is_full * (4 if self._rank.model.fp32_norms else input_bytes)

    def _norm(self, norm: Norm) -> BlockMemory:
        values = norm.hidden / self._job.sequence_shards
        residual = self.widths.residual
        saved = values * self.norm_bytes(residual, norm.vectors == 1)
        if not (self._is_unfused and norm.vectors == 1):
            return BlockMemory(saved, [Peak(values * 3 * residual)], 0)
        peak = Peak(values * NORM_BACKWARD_BYTES)
        return BlockMemory(saved, [peak], values * _FP32_FORWARD_BYTES)

    def _inner_bytes(
        self, block: Block, inside: SavedActivations, value: float, score_bytes: float
    ) -> float:
        """Return what a block saves beside its GEMMs' inputs and its scores."""
        job = self._job
        size_bytes = inside.inner * value + inside.normed * self.norm_bytes(value)
        if self._drops_outputs and getattr(block, "role", None) != "shared_experts":
            size_bytes += block.hidden / job.sequence_shards * self._mask_bytes(value)
        if isinstance(block, Attention):
            size_bytes += self._attention_copies(block, bool(score_bytes)) * value
            if score_bytes and job.attention == "fused":  # its fallback computes in fp32
                widths = 2 * block.head_dim + block.value_dim
                size_bytes += self._parallel.per_rank(block.heads) * widths * (4 - value)
        if isinstance(block, Mlp) and self._has_stepwise_gelu:
            # CUDA's autocast widens the cube, and so all that follows from it but one factor.
            widened = (4 - value) * (job.autocast and not job.use_cpu)
            size_bytes += (
                self._parallel.per_rank(block.width) * _GELU_STEP_SAVES * (value + widened)
            )
        if self._is_unfused:
            is_clamped = isinstance(block, Experts) and self._rank.model.clamped_experts
            size_bytes += inside.unfused * value * (_CLAMPED_SAVES if is_clamped else 1)
            size_bytes += 4 * inside.unfused_fp32
        return size_bytes

    def _mask_bytes(self, value: float) -> float:
        """Return the bytes of dropout's mask for each value. The CPU's is as wide as the value."""
        return value if self._job.use_cpu else 1

    def _attention_copies(self, block: Attention, has_scores: bool) -> float:
        """Return the values that attention saves beside its queries, keys and values."""
        job = self._job
        heads, kv_heads = map(self._parallel.per_rank, (block.heads, block.kv_heads))
        model, is_own = self._rank.model, job.traits.hugging_face_models
        # Transformers gives PyTorch's fused attention a window, or padding, as a dense mask.
        is_windowed = is_own and self._is_unfused and (block.window or job.context) < job.context
        is_masked = (is_windowed or self.is_padded) and not has_scores
        values: float = is_masked * job.context
        if job.traits.repeats_kv or is_masked or (has_scores and self._is_unfused):
            values += (heads - kv_heads) * (block.head_dim + block.value_dim)
        if job.traits.fuses_qkv and not job.compile:
            # The values are a view that keeps the unrotated queries and keys alive, and an
            # adapter's output is saved as it is scattered among the three.
            adapters = adapter_widths(block, job.matrices(block)[0], job)
            values += (heads + kv_heads) * block.head_dim + sum(adapters)
        elif is_own and "qkv" in model.fused_matrices and not model.embedding.positions:
            is_view = not (has_scores or job.compile or (is_masked and kv_heads < heads))
            values += is_view * (heads + kv_heads) * block.head_dim
        return values

    def _score_bytes(self, block: Block) -> float:
        """Return the bytes that are saved for each attention score."""
        job = self._job
        gemm = self.widths.gemm
        # Transformers has no fused kernel for pooled attention.
        is_always_eager = isinstance(block, PooledAttention) and job.traits.hugging_face_models
        if job.attention == "fused" and not is_always_eager:
            if job.use_cpu:  # with dropout, it keeps the probabilities, a mask and their product
                return 3 * 4 * self._drops_scores
            # CUDA has no fused kernel for grouped queries in fp32, so PyTorch stores the scores.
            is_grouped = isinstance(block, Attention) and block.kv_heads < block.heads
            return 4 * (gemm == 4 and is_grouped and self._is_unfused)
        if job.dropout is not None and not self._is_unfused:
            # A fused softmax keeps just its 16-bit output. Dropout adds a mask, and its own output.
            return 2 + 3 * job.dropout
        if getattr(block, "sinks", False):  # its softmax is not widened
            return gemm
        # The probabilities are kept in fp32 and as the next GEMM reads them. A cap keeps its tanh.
        copies = (gemm < 4 or self._drops_scores) + self._rank.model.capped_scores
        return 4 + gemm * copies + self._drops_scores * self._mask_bytes(gemm)

    def _score_backward_bytes(self, score_bytes: float) -> float:
        """Return the bytes for each score in the softmax's backward pass."""
        if not self._is_unfused:
            return 2 * score_bytes
        # With sinks, the scores' maximum has a gradient too.
        if score_bytes == self.widths.gemm < 4:
            return 4 * score_bytes
        softmax = _SOFTMAX_BACKWARD_BYTES + self.widths.gemm * self._rank.model.capped_scores
        return max(softmax, self._drops_scores * (score_bytes + 4))
