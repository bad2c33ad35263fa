"""What one layer saves for its backward pass, and the moments at which it holds the most.

The backward pass frees a layer's blocks from the last to the first, so a block's temporaries meet
only what it and the blocks before it saved. For a GPT layer, the saved tensors are those of
Korthikanti et al., "Reducing Activation Recomputation in Large Transformer Models".
"""

from typing import NamedTuple

from ....models.base.dtypes import DTYPES, LAYER_ROLES
from ....models.llm.architecture import Layer
from ....models.llm.attention import Attention
from ....models.llm.blocks import Block, Matrix, Norm
from ....models.llm.feed_forward import Experts, Mlp
from ....models.llm.residual import HyperConnection
from ....models.training.rank_parameters import (
    BITSANDBYTES_DTYPES,
    RankParameters,
    adapter_widths,
    projection_widths,
)
from .widths import widths_of

# The backward pass of an RMSNorm in plain PyTorch holds five more fp32 tensors of its input's size.
NORM_BACKWARD_BYTES = 20
_SOFTMAX_BACKWARD_BYTES = 12  # the probabilities, their gradient and the scores', all in fp32
_BACKWARD_OUTPUTS = 1.5  # the gradients of an activation's output and inputs, over those inputs


class Peak(NamedTuple):
    """A moment in a layer's passes at which it may hold the most."""

    token_bytes: float  # its activations and their gradients, for each token
    gradients: float = 0  # the weights that have their gradient by then, or for a layer their share
    buffer_bytes: float = 0  # copies of weights, and a gradient that is not yet added to its sum


class LayerMemory(NamedTuple):
    """The tensors of one layer. Activations are in bytes for each token."""

    kept: float  # from its forward pass until its backward pass
    offloaded: float  # the part of `kept` that leaves the GPU, if activations are offloaded
    scores: float  # the part of `kept` that is attention scores, for sqrt recomputation
    idle: float  # the part that comes before any adapter, and so is not saved in the first layer
    forward: float  # the most that a forward pass without gradients holds
    weight_copies: float  # the bytes of cast or merged weights that its backward pass reads
    peaks: list[Peak]  # beyond `kept`


class _BlockMemory(NamedTuple):
    saved: float
    peaks: list[Peak]  # each with what the block still has saved
    forward: float
    weights: float = 0
    weight_copies: float = 0
    scores: float = 0
    pinned: float = 0  # the part of `saved` that recomputation does not free
    outputs: float = 0  # of its GEMMs


def _running_order(layer: Layer) -> list[Block]:
    """Put a norm before the mixer and before the MLP. A layer with more ends with one too."""
    norms = [block for block in layer if isinstance(block, Norm)]
    mlps = [block for block in layer if isinstance(block, Mlp | Experts)]
    mixers = [block for block in layer if not isinstance(block, Norm | Mlp | Experts)]
    before_mlps = len(norms) - (len(norms) > 2)
    return [*norms[:1], *mixers, *norms[1:before_mlps], *mlps, *norms[before_mlps:]]


class LayerCounter:
    """Counts the tensors of a job's layers on one GPU."""

    def __init__(self, rank: RankParameters) -> None:
        self._rank = rank
        self._job = job = rank.job
        self._widths = widths_of(rank)
        self._parallel = job.parallel
        self._is_unfused = not job.has_fused_ops
        self._uses_peft = job.traits.peft_adapters and not (job.compile or job.fused_adapters)
        # While gradients accumulate, each new one exists beside its sum for a moment.
        self._new_gradient_bytes = rank.trained_bytes * (job.micro_batches > 1 and job.zero < 2)

    def layer(self, layer: Layer) -> LayerMemory:
        """Return a layer's tensors, under the job's recomputation."""
        job = self._job
        blocks = [
            self._norm(block) if isinstance(block, Norm) else self._block(block)
            for block in _running_order(layer)
        ]
        streams = max((b.streams for b in layer if isinstance(b, HyperConnection)), default=1)
        layer_input = streams * layer[0].hidden * self._widths.residual / job.sequence_shards
        keeps_scores = job.recompute != "selective"

        peaks = []
        saved = scores = weight_copies = pinned = idle = 0.0
        all_weights = later_weights = max(sum(block.weights for block in blocks), 1)
        is_idle = not job.is_full and "embed" not in job.trained_ends
        for block in blocks:
            later_weights -= block.weights
            # The residual stream's gradient is alive throughout.
            earlier = saved + keeps_scores * scores + layer_input
            peaks += [
                (earlier + size, later_weights + gradients, weight_copies + buffer_bytes)
                for size, gradients, buffer_bytes in block.peaks
            ]
            is_idle = is_idle and not block.weights
            idle += is_idle * block.saved
            saved += block.saved
            scores += block.scores
            weight_copies += block.weight_copies
            pinned += block.pinned

        scores *= keeps_scores
        kept = freed = saved + scores  # `freed` is the part of `kept` that the peaks count too
        offloaded = layer_input
        if job.recompute == "full":
            kept = layer_input + pinned
            # An unfused norm saves an fp32 copy of a narrower input, and otherwise that input.
            freed = layer_input * (not self._is_unfused or self._widths.residual == 4)
            idle = scores = 0
        elif job.recompute == "selective" and job.traits.selective == "alternate":
            kept = 2 * layer_input + sum(block.outputs for block in blocks) / 2
            freed = idle = 0
        if job.recompute in ("none", "selective"):
            # What is not offloaded is recomputed from the layer's input and attention's output, so
            # those two always leave whole.
            always = min(layer_input + self._attention_output_bytes(layer), kept)
            offloaded = always + (kept - always) * job.swapped_share
        forward = 2 * layer_input + max(block.forward for block in blocks)
        beyond = [Peak(size - freed, done / all_weights, more) for size, done, more in peaks]
        return LayerMemory(kept, offloaded, scores, idle, forward, weight_copies, beyond)

    def norm_bytes(self, input_bytes: float, is_rms: bool = True) -> float:
        """Return what a norm saves of each value.

        A fused kernel saves its input. In plain PyTorch, an RMSNorm saves that input in fp32, and
        for its own weight's gradient the normalised value too.
        """
        if not (self._is_unfused and is_rms):
            return input_bytes
        return 4 + self._job.is_full * (4 if self._rank.model.fp32_norms else input_bytes)

    def _norm(self, norm: Norm) -> _BlockMemory:
        values = norm.hidden / self._job.sequence_shards
        residual = self._widths.residual
        is_plain = self._is_unfused and norm.vectors == 1
        backward = 4 + NORM_BACKWARD_BYTES if is_plain else 3 * residual
        saved = values * self.norm_bytes(residual, norm.vectors == 1)
        return _BlockMemory(saved, [Peak(values * backward)], values * 10 * is_plain)

    def _attention_output_bytes(self, layer: Layer) -> float:
        matrices = (matrix for block in layer for matrix in block.matrices(self._parallel))
        values = sum(matrix.inputs for matrix in matrices if matrix.name == "attention_output")
        return values * self._widths.gemm * (self._job.attention == "fused")

    def _block(self, block: Block) -> _BlockMemory:
        job, widths = self._job, self._widths
        matrices = job.matrices(block)
        inside = block.saved_activations(self._parallel)
        has_experts = isinstance(block, Experts)
        rows = getattr(block, "top_k", 1)
        # A bitsandbytes layer gives its output the type of its input, even under autocast.
        formats = [self._rank.precision.of(matrix) for matrix in matrices]
        is_bnb = bool(matrices) and formats[-1] in BITSANDBYTES_DTYPES
        value = widths.residual if is_bnb and not inside.score_heads else widths.gemm

        saved = (inside.inner + inside.unfused * self._is_unfused) * value
        saved += inside.normed * self.norm_bytes(value)
        if job.dropout and getattr(block, "role", None) != "shared_experts":
            saved += block.hidden / job.sequence_shards  # a byte of mask for each of its outputs
        if not matrices:
            return _BlockMemory(saved, [], 0)
        first, last = matrices[has_experts], matrices[-1]
        routed = 0.0  # the experts' outputs, of which the backward pass makes two gradients
        if has_experts:
            routed = rows * last.outputs * value
            saved += routed * (self._is_unfused - job.traits.applies_routing_early)

        score_bytes = self._score_bytes(block)
        scores = inside.score_heads * job.context * score_bytes
        # Fused attention saves its output, which is the next GEMM's input unless it is gated.
        is_gated = getattr(block, "gated", False) or getattr(block, "gate_dim", 0)
        shares_output = bool(inside.score_heads) and not (scores or is_gated)
        if scores:
            saved -= last.inputs * value
        if isinstance(block, Attention):
            saved += self._attention_copies(block, first, bool(scores)) * value

        weights = weight_copies = pinned = outputs = 0.0
        for index, (matrix, dtype) in enumerate(zip(matrices, formats, strict=True)):
            # Sequence parallelism saves only a shard of a block's input, and gathers it again.
            own_rows = rows if matrix.role == "experts" else 1
            values = own_rows * matrix.inputs / (1 if index else job.sequence_shards)
            given = value if index and matrix is not first else widths.residual
            adapters = adapter_widths(block, matrix, job)
            whole, copies = self._input_bytes(block, matrix, len(adapters), given)
            if dtype == "int8_weights":  # bitsandbytes holds it outside autograd's saved tensors
                whole = given
                pinned += values * given
            if matrix is last and shares_output and whole == value:
                whole = 0
            last_saved = values * (whole + copies)
            last_saved += own_rows * len(adapters) * job.lora_rank * widths.adapter_gemm
            last_weights = job.lora_rank * matrix.copies * sum(matrix.inputs + n for n in adapters)
            last_copies = (
                last_weights * widths.adapter_gemm * (widths.adapter > widths.adapter_gemm)
            )
            if job.is_full:
                last_weights = matrix.weights
            if matrix.role == "experts":
                # PEFT adds the adapters to a copy of all the experts. Autocast leaves those alone.
                is_merged = (
                    self._uses_peft and bool(adapters) and not (is_bnb or job.looped_experts)
                )
                last_copies += is_merged * matrix.weights * widths.residual
            elif dtype == self._rank.precision.base:
                last_copies += matrix.weights * widths.weight_cast
            saved += last_saved
            weights += last_weights
            weight_copies += last_copies
            outputs += own_rows * matrix.outputs * value

        # Quantised experts are separate layers, so their temporaries come one expert at a time.
        is_looped = has_experts and (job.looped_experts or formats[-1] != self._rank.precision.base)
        running = rows / (last.copies if is_looped else 1)
        inner_saved = saved - last_saved - routed * (1 + self._is_unfused)
        inner_saved = max(inner_saved + routed * job.traits.applies_routing_early, 0)
        last_input = running * last.inputs
        # The gradient of the last GEMM's weights, in the type in which it is computed.
        new_gradient = last_weights * self._new_gradient_bytes
        if has_experts and last_copies > last_weights * widths.adapter_gemm:
            new_gradient += first.weights * widths.residual  # that of the merged experts
        elif job.is_full and not has_experts:
            new_gradient += last_weights * widths.weight_cast
        activation = _BACKWARD_OUTPUTS * running * first.outputs * value
        peaks = [
            Peak(saved + scores + last_input * value, last_weights, weight_copies + new_gradient),
            Peak(inner_saved + activation, last_weights, weight_copies - last_copies),
        ]
        if has_experts:
            peaks.append(Peak(saved + 2 * routed * running / rows, 0, weight_copies))
        if scores:
            backward = scores * 2
            if self._is_unfused:  # the 16-bit probabilities are freed by then
                backward = scores + scores / score_bytes * (_SOFTMAX_BACKWARD_BYTES - 4)
                backward -= scores / score_bytes * widths.gemm * (widths.gemm < 4)
            peaks.append(Peak(inner_saved + backward, last_weights, weight_copies - last_copies))
        if self._uses_peft and not (job.is_full or has_experts):
            peaks += [
                Peak(size, 0, weight_copies)
                for size in self._adapter_forward(block, matrices, saved, inner_saved, value)
            ]
        forward = block.peak_values(self._parallel) * value + scores * 10 / max(score_bytes, 1)
        return _BlockMemory(saved, peaks, forward, weights, weight_copies, scores, pinned, outputs)

    def _attention_copies(self, block: Attention, qkv: Matrix, has_scores: bool) -> float:
        """Return the values that attention saves beside its queries, keys and values."""
        job = self._job
        heads, kv_heads = map(self._parallel.per_rank, (block.heads, block.kv_heads))
        values = 0.0
        if job.traits.repeats_kv or (has_scores and self._is_unfused):
            values += (heads - kv_heads) * (block.head_dim + block.value_dim)
        if job.traits.fuses_qkv and not job.compile:
            # The values are a view that keeps the unrotated queries and keys alive, and an
            # adapter's output is saved as it is scattered among the three.
            values += (heads + kv_heads) * block.head_dim + sum(adapter_widths(block, qkv, job))
        return values

    def _input_bytes(
        self, block: Block, matrix: Matrix, adapters: int, given: float
    ) -> tuple[float, float]:
        """Return what a matrix saves of each input value: the input itself, and copies of it.

        Only a weight's own gradient needs the input. A projection that must cast it, or drop some
        of it out, saves a copy of its own, though the others read the same input.
        """
        job, widths = self._job, self._widths
        if not (job.is_full or adapters):
            return 0, 0
        if adapters and self._uses_peft and matrix.role != "experts":
            operand = widths.adapter_gemm
            if job.lora_dropout:
                return 0, adapters * (operand + (widths.adapter if job.use_cpu else 1))
            # PEFT casts the input to the adapter's type first, but not for bitsandbytes on a GPU.
            is_bnb = self._rank.precision.of(matrix) in BITSANDBYTES_DTYPES
            stays = given == widths.adapter or (is_bnb and job.autocast and not job.use_cpu)
            if not (stays and given == operand):
                return 0, adapters * operand
        elif adapters and job.lora_dropout and not (job.compile or job.fused_adapters):
            return 0, (1 if job.traits.fuses_qkv else adapters) * (widths.adapter_gemm + 1)
        elif given > widths.gemm and matrix.role != "experts" and not job.compile:
            return 0, len(projection_widths(block, matrix, job)) * widths.gemm
        bits = DTYPES[job.dtype].bits
        if bits < 16 and job.traits.saves_low_bit_inputs and matrix.role in LAYER_ROLES:
            return 0, bits / 8 * job.saved_rank_share
        return min(
            given, widths.adapter_gemm if adapters else widths.gemm
        ) * job.saved_rank_share, 0

    def _adapter_forward(
        self, block: Block, matrices: list[Matrix], saved: float, inner_saved: float, value: float
    ) -> list[float]:
        """Return the block's bytes while the adapters of its first and last matrices run forward.

        An adapter's output is scaled and then added, so two tensors of its width exist beside the
        matrix's own output. The CPU widens that output too, if the adapter's is wider.
        """
        job, widths = self._job, self._widths
        operand = widths.adapter_gemm
        # The block's input before and after its norm, and its last adapter's output or gradient.
        streams = block.hidden * (2 * widths.residual + operand)
        sizes = []
        if outputs := adapter_widths(block, matrices[0], job):
            cast = widths.adapter * (widths.adapter > max(operand, widths.residual))
            each = 2 * operand + operand * (job.use_cpu and operand > value)
            sizes.append(inner_saved + streams + max(outputs) * each + block.hidden * cast)
        if adapter_widths(block, last := matrices[-1], job):
            whole, _ = self._input_bytes(block, last, 1, value)
            is_cast = not whole and widths.adapter > max(operand, value)
            each = value * (not whole) + widths.adapter * is_cast * (1 + bool(job.lora_dropout))
            sizes.append(saved + streams + last.inputs * each + last.outputs * value)
            if job.recompute != "full":  # recomputation stops short of the adapter's output
                sizes[-1] += 2 * last.outputs * operand
        return sizes

    def _score_bytes(self, block: Block) -> float:
        """Return the bytes that are saved for each attention score."""
        job = self._job
        gemm = self._widths.gemm
        if job.attention == "fused":
            # CUDA has no fused kernel for grouped queries in fp32, so PyTorch stores the scores.
            is_grouped = isinstance(block, Attention) and block.kv_heads < block.heads
            return 4 * (gemm == 4 and is_grouped and self._is_unfused and not job.use_cpu)
        if job.dropout is not None and not self._is_unfused:
            # A fused softmax keeps just its 16-bit output. Dropout adds a mask, and its own output.
            return 2 + 3 * job.dropout
        # The probabilities are kept in fp32 and as the next GEMM reads them. A cap keeps its tanh.
        return 4 + gemm * (gemm < 4) + gemm * self._rank.model.capped_scores + bool(job.dropout)
