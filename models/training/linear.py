"""What a training pass is made of, and what a linear layer adds to it with its adapters.

The launches and the traffic of unfused kernels are those of PyTorch, PEFT and bitsandbytes.
"""

from typing import NamedTuple

from ..base.dtypes import DTYPES, LAYER_ROLES
from ..base.ops import Elementwise, Gemm, Op
from ..llm.architecture import Layer
from ..llm.blocks import Block, Matrix
from .job import Training, fused_projections
from .rank_parameters import RankParameters, adapter_widths

_CAST_BYTES = 6  # of traffic, for one value between 16 and 32 bits
_DROPOUT_BYTES = 9  # for a 32-bit value and its mask
_UNPACKING_LAUNCHES = 6  # It is three kernels, behind an autograd function that is in Python.
_INT8_LAUNCHES = 20  # LLM.int8 finds outliers, quantises, multiplies twice and dequantises.
_INT8_BYTES = 15  # It moves about so many for each input and each output.


class Kernels(NamedTuple):
    """An operator that runs `times` times, which may be a fraction."""

    kind: str  # the field of `TrainerConstants` that scales its time
    op: Op
    times: float = 1


class HostWork(NamedTuple):
    """Work of the host, beyond one launch for each of a pass's `Kernels`."""

    kind: str  # launches, or the hooks that gather a module's weights
    times: float
    is_awaited: bool = False  # the GPU's queue was drained before it, so that nothing hides it


class LayerCollective(NamedTuple):
    """A collective inside a layer, among the ranks of one parallel axis."""

    kind: str  # the axis: tp, cp or ep
    collective: str
    size_bytes: float
    is_overlapped: bool = False  # with the layer's own kernels
    top_k: int = 1  # how many copies of each token an all-to-all deals out


PassOp = Kernels | HostWork | LayerCollective


class Passes(NamedTuple):
    """What runs in the forward pass, and what runs in the backward pass."""

    forward: list[PassOp]
    backward: list[PassOp]

    def both_ways(self, op: PassOp, backward_factor: float = 1) -> None:
        """Add an operator to both passes, with its work multiplied in the backward one."""
        self.forward.append(op)
        self.backward.append(op if backward_factor == 1 else scaled(op, backward_factor))


def traffic(size_bytes: float, launches: float = 1, kind: str = "elementwise") -> Kernels:
    """Return memory-bound kernels that together move so many bytes."""
    return Kernels(kind, Elementwise(kind, "int8", size_bytes / launches), launches)


def scaled(op: PassOp, factor: float) -> PassOp:
    """Return work that runs `factor` times as often, or a collective that much larger."""
    if isinstance(op, LayerCollective):
        return op._replace(size_bytes=op.size_bytes * factor)
    return op._replace(times=op.times * factor)


def linear_modules(block: Block, matrix: Matrix, job: Training) -> int:
    """Return how many modules a matrix is. Hugging Face keeps q, k, v, gate and up apart."""
    return 1 if job.traits.fused_ops else fused_projections(block, matrix)


def trained_tensors(job: Training, layer: Layer) -> int:
    """Return how many of a layer's matrices or adapters' factors the optimizer updates."""
    return sum(
        (
            linear_modules(block, matrix, job)
            if job.is_full
            else 2 * len(adapter_widths(block, matrix, job))
        )
        * (matrix.copies if job.looped_experts else 1)
        for block in layer
        for matrix in job.matrices(block)
    )


def has_fp32_stream(rank: RankParameters) -> bool:
    """Whether activations are 32-bit between the GEMMs, as autocast leaves them with fp32 weights.

    FSDP and DeepSpeed cast the weights instead.
    """
    job = rank.job
    is_cast = job.zero >= 2 or job.traits.shards_master or job.compute_bytes == 4
    return rank.precision.base == "fp32" and job.autocast and not is_cast


def linear_passes(
    rank: RankParameters, block: Block, matrix: Matrix, rows: float, has_adapters: bool
) -> Passes:
    """Return a linear layer's GEMMs, with its casts, its dequantisation and its adapters.

    Each of the matrix's copies gets so many `rows`.
    """
    job = rank.job
    passes = Passes([], [])
    inputs, outputs, copies = matrix.inputs, matrix.outputs, matrix.copies
    modules = linear_modules(block, matrix, job)
    kind = "experts" if matrix.role == "experts" else "product"
    dtype = job.dtype
    if DTYPES[dtype].bits < 16 and matrix.role not in LAYER_ROLES:
        dtype = "bf16"
    elif DTYPES[dtype].bits < 16:
        kind = f"low_{kind}"
        if kind == "low_product" and not job.gathers_in_fp8:
            kind = "scaled_product" if dtype == "fp8" else "fp4_product"
        # Each operand is read at 16 bits, and written narrow for both of the GEMMs that use it.
        column_bytes = (6 if job.fp8_recipe == "rowwise" else 4) * copies * rows
        passes.forward.append(traffic(column_bytes * inputs, kind="casting"))
        passes.backward.append(traffic(column_bytes * outputs, kind="casting"))

    def gemm(m: float, k: float, n: float) -> Kernels:
        return Kernels(kind, Gemm(matrix.name, dtype, m, k, n, copies))

    is_trained = job.is_full or (matrix.role == "output" and "head" in job.trained_ends)
    saved_inputs = max(inputs * job.saved_rank_share, 1)
    passes.forward.append(gemm(rows, inputs, outputs))
    passes.backward.append(gemm(rows, outputs, inputs))
    if is_trained:  # the weight's gradient
        width = saved_inputs if matrix.role in LAYER_ROLES else inputs
        passes.backward.append(gemm(outputs, rows, width))
    if job.saved_rank_share < 1:  # the input is projected before it is saved
        passes.forward.append(gemm(rows, inputs, saved_inputs))
    if modules > 1:
        passes.both_ways(HostWork("launches", modules - 1), 2 + is_trained)
    _add_conversions(passes, rank, matrix, rows, modules)

    widths = adapter_widths(block, matrix, job) * has_adapters
    fuses_all = job.compile or (job.has_fused_ops and not job.traits.hugging_face_models)
    has_fused_adapters = job.fused_adapters or fuses_all
    for width in widths:
        passes.both_ways(gemm(rows, inputs, job.lora_rank), 2)
        passes.both_ways(gemm(rows, job.lora_rank, width), 2)
        if not has_fused_adapters:
            _add_adapter_traffic(passes, rank, copies * rows * inputs, copies * rows * width)
        if job.train == "dora":
            # DoRA needs the norm of each row of W + BA. A fused kernel finds it from the factors,
            # and PEFT forms the dense matrix.
            weight_bytes = width * inputs * job.compute_bytes
            if job.has_fused_ops:
                passes.forward.extend(
                    [gemm(width, inputs, job.lora_rank), traffic(weight_bytes, 4)]
                )
            else:
                dense = [gemm(width, job.lora_rank, inputs), traffic(5 * weight_bytes, 4)]
                passes.forward.extend(dense)
    if job.zero == 3 and job.traits.gathers_modules:
        # FSDP is taken to shard quantised models, and those with no master copy. It gathers a
        # layer's own weights at once, but PEFT wraps each adapter's factors apart.
        is_pure = job.is_full and rank.dtypes.master == "none" and not job.updates_on_cpu
        is_fsdp = is_pure or rank.precision.quantised
        passes.both_ways(HostWork("hooks", modules * (not is_fsdp) + 2 * len(widths)))
    return passes


def _add_conversions(
    passes: Passes, rank: RankParameters, matrix: Matrix, rows: float, modules: int
) -> None:
    """Add the kernels that bring a linear layer's weights and activations to the compute type."""
    job = rank.job
    stored = rank.precision.format_of(matrix)
    weights = matrix.copies * matrix.inputs * matrix.outputs
    inputs = matrix.copies * rows * matrix.inputs * modules
    outputs = matrix.copies * rows * matrix.outputs
    if rank.precision.of(matrix) == "int8_weights":
        # The host waits to learn the outliers' columns. Only the backward pass dequantises.
        passes.forward.append(traffic(_INT8_BYTES * (inputs + outputs), 8, "unpacking"))
        passes.forward.append(HostWork("launches", _INT8_LAUNCHES * modules - 8, is_awaited=True))
        passes.backward.append(traffic(7 * weights, 4 * modules, "unpacking"))
    elif stored:  # 4 bits in, a whole value out
        passes.both_ways(traffic(weights * (0.5 + job.compute_bytes), 3, "unpacking"))
        passes.both_ways(HostWork("launches", _UNPACKING_LAUNCHES * modules - 3))
    if not has_fp32_stream(rank):
        return
    if not stored:  # autocast casts the weights in every pass, and their gradients back
        passes.forward.append(traffic(_CAST_BYTES * weights, modules))
        if job.is_full:
            passes.backward.append(traffic(_CAST_BYTES * weights, modules))
    if not job.compile and (stored or matrix.inputs == rank.model.embedding.hidden):
        # A quantised layer also casts its output back to its input's type.
        values = inputs + outputs * bool(stored)
        passes.both_ways(traffic(_CAST_BYTES * values, modules * (1 + bool(stored))))


def _add_adapter_traffic(
    passes: Passes, rank: RankParameters, inputs: float, outputs: float
) -> None:
    """Add what PEFT runs beside an adapter's GEMMs, whose inputs and outputs have so many values.

    It scales the output and adds it, and in return sums the input's gradients.
    """
    each_bytes = rank.job.compute_bytes
    passes.forward.append(traffic(5 * each_bytes * outputs, 2))
    passes.backward.append(traffic(each_bytes * (2 * outputs + 3 * inputs), 2))
    if rank.trained_bytes > each_bytes:  # PEFT casts the input to fp32, and autocast casts it back
        casts = 1 if has_fp32_stream(rank) else 2
        passes.both_ways(traffic(casts * _CAST_BYTES * inputs, 2 + casts))
    if rank.job.lora_dropout:
        passes.both_ways(traffic(_DROPOUT_BYTES * inputs))
