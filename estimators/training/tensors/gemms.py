"""What a GEMM and its adapters save and hold. Activations are in bytes for each token."""

from collections.abc import Sequence
from typing import NamedTuple

from ....models.base.dtypes import DTYPES, LAYER_ROLES
from ....models.llm.blocks import Block, Matrix
from ....models.llm.feed_forward import Experts
from ....models.training.rank_parameters import (
    BITSANDBYTES_DTYPES,
    RankParameters,
    adapter_widths,
    projection_widths,
)
from .widths import Widths

_DORA_COPIES = 4  # of a dense matrix: the adapter's BA, that scaled, the cast weight, and the sum
_DORA_GRADIENTS = 4  # the fp32 tensors of an output's width in the backward pass of DoRA's scaling


class GemmMemory(NamedTuple):
    """The tensors of one matrix, with its adapters."""

    inputs: float
    outputs: float
    saved: float
    pinned: float  # the part of `saved` that recomputation does not free
    weights: float  # the number of its values that get a gradient
    weight_copies: float  # the bytes of cast or merged weights that its backward pass reads
    new_gradient: float  # the bytes of its gradient before that is cast, or added to its sum
    # What PEFT holds for a moment, as an adapter takes its input and as it gives its output.
    adapter_input: float = 0
    adapter_output: float = 0
    dense_adapter: float = 0  # the bytes with which DoRA forms an adapter's dense matrix


class GemmCounter:
    """Counts the tensors of a job's matrices on one GPU."""

    def __init__(self, rank: RankParameters, widths: Widths) -> None:
        self._job = job = rank.job
        self._precision = precision = rank.precision
        self._widths = widths
        self._fused_matrices = rank.model.fused_matrices
        self._uses_peft = job.traits.peft_adapters and not (job.compile or job.fused_adapters)
        # Quantised experts are separate layers, which run one after another.
        self.has_looped_experts = job.looped_experts or precision.of("experts") != precision.base
        # While gradients accumulate, each new one exists beside its sum for a moment.
        self._new_gradient_bytes = rank.trained_bytes * (job.micro_batches > 1 and job.zero < 2)

    def of_block(
        self, block: Block, matrices: Sequence[Matrix], value: float, has_last_input: bool
    ) -> list[GemmMemory]:
        """Return the tensors of each of a block's matrices, whose outputs are `value` bytes wide.

        With `has_last_input`, the block itself has saved the last one's input.
        """
        gemms = []
        for index, matrix in enumerate(matrices):
            reads_stream = index <= isinstance(block, Experts)  # a router comes before the experts
            given = self._widths.residual if reads_stream else value
            # Sequence parallelism saves only a shard of a block's input, and gathers it again.
            share = 1 if index else 1 / self._job.sequence_shards
            is_saved = has_last_input and index == len(matrices) - 1
            gemms.append(self._gemm(block, matrix, (given, value), share, is_saved))
        return gemms

    def _gemm(
        self, block: Block, matrix: Matrix, sizes: tuple[float, float], share: float, is_saved: bool
    ) -> GemmMemory:
        """`sizes` are the bytes of an input and an output value, and `share` is of the inputs."""
        job, widths = self._job, self._widths
        given, value = sizes
        operand = widths.adapter_gemm
        dtype = self._precision.of(matrix)
        is_routed = matrix.role == "experts"
        rows = getattr(block, "top_k", 1) if is_routed else 1
        inputs = rows * matrix.inputs * share
        adapters = adapter_widths(block, matrix, job, self._fused_matrices)
        own, copies = self._input_bytes(block, matrix, len(adapters), given)
        is_pinned = dtype == "int8_weights"  # bitsandbytes holds its input outside autograd
        own = given if is_pinned else own
        saved = inputs * (own * (not is_saved) + copies)
        saved += rows * len(adapters) * job.lora_rank * operand

        weights = job.lora_rank * matrix.copies * sum(matrix.inputs + width for width in adapters)
        weight_copies = weights * operand * (widths.adapter > operand)
        weights = matrix.weights if job.is_full else weights
        new_gradient = weights * self._new_gradient_bytes
        if is_routed and not self.has_looped_experts:
            # Autocast leaves these alone. PEFT adds its adapters to a copy of all the experts.
            merged = matrix.weights * widths.residual * (self._uses_peft and bool(adapters))
            weight_copies += merged
            new_gradient += merged
        elif dtype == self._precision.base:
            weight_copies += matrix.weights * widths.weight_cast
            new_gradient += job.is_full * matrix.weights * widths.weight_cast / matrix.copies

        adapter_input = adapter_output = dense_adapter = 0.0
        if adapters and self._uses_peft and not is_routed:
            is_cast = not own and widths.adapter > max(operand, given)
            cast = matrix.inputs * widths.adapter * is_cast * (1 + bool(job.lora_dropout))
            # An adapter's output is scaled and then added. The CPU widens a narrower addend first.
            each = operand * (2 + (job.use_cpu and operand > value))
            if job.train == "dora" and not job.has_fused_ops:  # its scales' gradients need both
                saved += sum(adapters) * (value + operand)
                each = 4 * (_DORA_GRADIENTS + job.use_cpu) - value  # the output is freed by then
                # PEFT forms the dense matrix by running an identity matrix through the adapter.
                dense_values = matrix.inputs * (matrix.inputs + _DORA_COPIES * max(adapters))
                dense_adapter = dense_values * widths.adapter
            adapter_output = cast + max(adapters) * each
            adapter_input = cast + matrix.inputs * given * (not own) + matrix.outputs * value
            if job.recompute != "full":  # recomputation stops short of a layer's last output
                adapter_input += 2 * matrix.outputs * operand
        return GemmMemory(
            rows * matrix.inputs * given,
            rows * matrix.outputs * value,
            saved,
            is_pinned * inputs * given,
            weights,
            weight_copies,
            new_gradient,
            adapter_input,
            adapter_output,
            dense_adapter,
        )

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
        operand = widths.adapter_gemm if adapters else widths.gemm
        if matrix.role == "experts":
            operand = given
        elif adapters and self._uses_peft:
            if job.lora_dropout:  # the CPU's mask is as wide as its input
                return 0, adapters * (operand + (widths.adapter if job.use_cpu else 1))
            # PEFT casts the input to the adapter's type first, but not for bitsandbytes on a GPU.
            is_bnb = self._precision.of(matrix) in BITSANDBYTES_DTYPES
            stays = given == widths.adapter or (is_bnb and job.autocast and not job.use_cpu)
            if not (stays and given == operand):
                return 0, adapters * operand
        elif adapters and job.lora_dropout and not (job.compile or job.fused_adapters):
            return 0, (1 if job.traits.fuses_qkv else adapters) * (operand + 1)
        elif given > widths.gemm and not job.compile:
            is_one_layer = job.traits.hugging_face_models and matrix.name in self._fused_matrices
            layers = 1 if is_one_layer else len(projection_widths(block, matrix, job))
            return 0, (adapters or layers) * widths.gemm
        bits = DTYPES[job.dtype].bits
        if bits < 16 and job.traits.saves_low_bit_inputs and matrix.role in LAYER_ROLES:
            return 0, bits / 8 * job.saved_rank_share
        return min(given, operand) * job.saved_rank_share, 0
