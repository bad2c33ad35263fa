"""The kernels and collectives of one micro-batch on one GPU, in its forward and backward pass."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from ..base.dtypes import DTYPES, LAYER_ROLES, Precision, value_bytes
from ..base.ops import AttentionOp, Collective, Elementwise, Gemm, Op
from ..llm.architecture import Architecture, Layer
from ..llm.blocks import Block, Experts, Matrix, Norm, Sequences
from .job import Training
from .rank_parameters import adapter_widths, training_precision

# An operator's memory traffic in plain PyTorch over that of a fused kernel, and its launches.
_UNFUSED = {"norm": (5, 8), "rotary": (4, 10), "qk_norm": (5, 16), "activation": (1.67, 2)}
_FUSED_NORM = (1.25, 2)  # the residual add is still a kernel of its own, unless compiled
_ATTENTION_BACKWARD = 2.5  # times the forward FLOPs, as a fused kernel computes the scores again
# These two give bytes of traffic, by whether the kernels are fused.
_SCORE_BYTES = {True: 9, False: 20}  # for the mask, softmax and dropout of an eager score
_LOGIT_BYTES = {True: 10, False: 40}  # for a logit, forward and backward; unfused is at 32 bits
_ADAPTER_LAUNCHES = 4  # beside an adapter's GEMMs: cast, dropout, scale and add
_ATTENTION_KINDS = ("attention", "scores")

ModelUnit = Layer | Literal["embedding", "head"]
"""A layer or an end of the model. Like an FSDP unit, it is gathered and reduced as a whole."""


class Kernels(NamedTuple):
    """An operator that runs `times` times, which may be a fraction."""

    kind: str  # the field of `TrainerConstants` that scales its time
    op: Op
    times: float = 1


class LayerCollective(NamedTuple):
    """A collective inside a layer, among the ranks of one parallel axis."""

    axis: str  # tp, cp or ep
    collective: str
    size_bytes: float
    is_overlapped: bool = False  # with the layer's own kernels


PassOp = Kernels | LayerCollective


class Passes(NamedTuple):
    """What runs in the forward pass, and what runs in the backward pass."""

    forward: list[PassOp]
    backward: list[PassOp]


def _joined(pieces: Iterable[Passes]) -> Passes:
    joined = Passes([], [])
    for forward, backward in pieces:
        joined.forward.extend(forward)
        joined.backward.extend(backward)
    return joined


def _both_ways(*ops: PassOp) -> Passes:
    return Passes([*ops], [*ops])


def _traffic(size_bytes: float, launches: float = 1, kind: str = "elementwise") -> Kernels:
    """Return memory-bound kernels that together move so many bytes."""
    return Kernels(kind, Elementwise(kind, "int8", size_bytes / launches), launches)


def _scaled(op: PassOp, factor: float) -> PassOp:
    if isinstance(op, Kernels):
        return op._replace(times=op.times * factor)
    return op._replace(size_bytes=op.size_bytes * factor)


def _kind(op: PassOp) -> str:
    return op.kind if isinstance(op, Kernels) else op.axis


def unit_passes(model: Architecture, job: Training, unit: ModelUnit) -> Passes:
    """Return all that one GPU runs for a micro-batch in a unit, recomputation included."""
    builder = _PassBuilder(model, job)
    if unit == "embedding":
        forward, backward = _joined(builder.between_gemms(model.embedding))
        # A lookup has no input gradient to reduce. Only sequence parallelism gathers going back.
        backward = [op for op in backward if isinstance(op, Kernels)]
        backward += [op for op in forward if isinstance(op, LayerCollective)][1:]
    elif unit == "head":
        forward, backward = _joined(builder.head())
    else:
        forward, backward = _joined(builder.layer(unit))
        backward += _recomputed(forward, job)
    if not job.has_backward:
        return Passes(2 * forward, [])
    if job.is_contrastive and job.micro_batches > 1:
        # The loss needs all the step's embeddings, so each micro-batch first runs without it.
        forward *= 2
    return Passes(forward, backward)


def _recomputed(forward: list[PassOp], job: Training) -> list[PassOp]:
    """Return the part of a layer's forward pass that runs again before its backward pass."""
    is_eager = job.attention == "eager"
    if job.recompute in ("full", "sqrt"):
        return forward
    if job.recompute == "none":
        again = []
    elif job.traits.selective == "alternate":  # every other GEMM's output is saved
        again = [
            _scaled(op, 0.5) if isinstance(op, LayerCollective) or isinstance(op.op, Gemm) else op
            for op in forward
            if _kind(op) not in _ATTENTION_KINDS
        ]
    else:
        kinds = _ATTENTION_KINDS if is_eager else ("elementwise",)
        again = [op for op in forward if _kind(op) in kinds]
    if job.swapped_share == 1:
        return again
    # What is not offloaded is recomputed. The output of fused attention is always offloaded, as it
    # is small and slow to compute.
    rest = [op for op in forward if is_eager or _kind(op) not in (*_ATTENTION_KINDS, "cp")]
    again = [_scaled(op, job.swapped_share) for op in again]
    return again + [_scaled(op, 1 - job.swapped_share) for op in rest]


class _PassBuilder:
    """Yields the pieces of a unit's passes, each with its forward and its backward work."""

    def __init__(self, model: Architecture, job: Training) -> None:
        self._model = model
        self._job = job
        self._stored = training_precision(model, job)
        self._tokens = job.micro_batch_tokens
        self._is_low_bit = DTYPES[job.dtype].bits < 16
        self._dtype = "bf16" if self._is_low_bit else job.dtype  # of all but the layers' GEMMs
        self._precision = Precision(self._dtype, kv=self._dtype)
        self._bytes = value_bytes(self._dtype)

    def layer(self, layer: Layer) -> Iterator[Passes]:
        for block in layer:
            for matrix in self._job.matrices(block):
                yield from self._linear(block, matrix)
            yield from self.between_gemms(block)
            yield from self._attention(block)
            if isinstance(block, Experts):
                yield from self._routing(block)

    def head(self) -> Iterator[Passes]:
        """Yield the final norm, the output layer and the loss."""
        job = self._job
        model = self._model
        for block in model.outer:
            yield from self.between_gemms(block)
        if job.is_contrastive:  # a micro-batch is scored against every sequence of the step
            columns = job.batch * job.micro_batches * job.dp
            scoring = Gemm("loss", self._dtype, job.batch, model.embedding.hidden, columns)
            backward_gemms = 3 if job.loss == "contrastive_tiled" else 2  # tiles are scored again
            yield Passes(
                [Kernels("product", scoring)], [Kernels("product", scoring, backward_gemms)]
            )
        elif model.has_logits:
            output = model.embedding.matrices(job.parallel)[0]
            yield from self._linear(model.embedding, output)
            each_bytes = _LOGIT_BYTES[job.compile or job.loss in ("fused", "fused_linear")]
            yield _both_ways(_traffic(each_bytes / 2 * self._tokens * output.outputs, 4, "loss"))
            if job.has_chunked_loss and job.is_full:  # each chunk adds to the weight's gradient
                chunks = min(output.outputs / output.inputs, 8 if job.loss == "chunked" else 64)
                size_bytes = 3 * chunks * output.inputs * output.outputs * self._bytes
                yield Passes([], [_traffic(size_bytes, max(chunks, 1), "gradients")])

    def _linear(self, block: Block, matrix: Matrix) -> Iterator[Passes]:
        """Yield a linear layer's GEMMs, with its casts, its dequantisation and its adapters."""
        job = self._job
        inputs, outputs = matrix.inputs, matrix.outputs
        rows = self._tokens
        copies = 1
        kind = "product"
        dtype = self._dtype
        if matrix.role == "experts" and isinstance(block, Experts):
            copies = matrix.copies
            kind = "experts"
            rows = max(self._routed_rows(block) / copies, 1)
        if self._is_low_bit and matrix.role in LAYER_ROLES:
            kind = f"low_{kind}"
            dtype = job.dtype
            if kind == "low_product" and not job.gathers_in_fp8:
                kind = "scaled_product" if dtype == "fp8" else "fp4_product"
            # Each operand is read at 16 bits, and written narrow for both of the GEMMs that use it.
            column_bytes = (6 if job.fp8_recipe == "rowwise" else 4) * copies * rows
            yield Passes(
                [_traffic(column_bytes * inputs, kind="casting")],
                [_traffic(column_bytes * outputs, kind="casting")],
            )

        def gemm(m: float, k: float, n: float) -> Kernels:
            return Kernels(kind, Gemm(matrix.name, dtype, m, k, n, copies))

        saved_inputs = max(inputs * job.saved_rank_share, 1)
        yield Passes([gemm(rows, inputs, outputs)], [gemm(rows, outputs, inputs)])
        if job.is_full:  # the weight's gradient
            width = saved_inputs if matrix.role in LAYER_ROLES else inputs
            yield Passes([], [gemm(outputs, rows, width)])
        if self._stored.of(matrix.role) == self._stored.quantised:  # 4 bits in, a whole value out
            size_bytes = copies * inputs * outputs * (0.5 + self._bytes)
            yield _both_ways(_traffic(size_bytes, 3, "unpacking"))
        if job.saved_rank_share < 1:  # the input is projected before it is saved
            yield Passes([gemm(rows, inputs, saved_inputs)], [])
        rank = job.lora_rank
        for width in adapter_widths(block, matrix, job):
            adapter: list[PassOp] = [gemm(rows, inputs, rank), gemm(rows, rank, width)]
            if not job.has_fused_ops:
                size_bytes = copies * rows * (3 * inputs + 5 * width) * self._bytes
                adapter.append(_traffic(size_bytes, _ADAPTER_LAUNCHES))
            yield Passes(adapter, 2 * adapter)
            if job.train == "dora":
                # DoRA needs the norm of each row of W + BA. A fused kernel finds it from the
                # factors, and PEFT forms the dense matrix.
                weight_bytes = width * inputs * self._bytes
                if job.has_fused_ops:
                    yield Passes([gemm(width, inputs, rank), _traffic(weight_bytes, 4)], [])
                else:
                    yield Passes([gemm(width, rank, inputs), _traffic(5 * weight_bytes, 4)], [])

    def _routed_rows(self, block: Experts) -> float:
        """Return the tokens that the busiest rank's experts get, counted once for each expert."""
        job = self._job
        imbalance = job.expert_imbalance if job.ep > 1 else 1
        # Ranks that split each expert's width see the same tokens. The others deal them out.
        return self._tokens * block.top_k / min(job.tp, job.ep) * imbalance

    def _routing(self, block: Experts) -> Iterator[Passes]:
        """Yield the permutes and activation of routed tokens, and their dispatch and combine."""
        rows = self._routed_rows(block)
        width = block.matrices(self._job.parallel)[2].inputs  # of the down projection
        size_bytes = rows * block.hidden * self._bytes
        permutes = _traffic(4 * size_bytes + 3 * rows * width * self._bytes, 12)
        yield Passes([permutes], [_scaled(permutes, 1.5)])
        if self._job.ep > 1:
            all_to_all = LayerCollective("ep", "all_to_all", size_bytes)
            yield _both_ways(all_to_all, all_to_all)

    def between_gemms(self, block: Block) -> Iterator[Passes]:
        """Yield a block's element-wise kernels and its tensor-parallel collectives."""
        job = self._job
        is_norm = isinstance(block, Norm)
        is_layer_norm = isinstance(block, Norm) and block.vectors > 1  # one kernel even in PyTorch
        for op in block.operators(self._tokens, job.parallel, self._precision):
            if isinstance(op, Collective):  # a block sizes it for 16-bit values
                yield from self._tensor_parallel(float(op.size_bytes) * self._bytes / 2)
            elif isinstance(op, Elementwise) and (op.name != "rotary" or self._model.rotary_values):
                ratio, launches = _UNFUSED.get(op.name, (1, 1))
                if job.has_fused_ops or is_layer_norm:
                    ratio, launches = _FUSED_NORM if is_norm and not job.compile else (1, 1)
                size_bytes = ratio * float(op.bytes_moved) / (job.sequence_shards if is_norm else 1)
                yield Passes(
                    [_traffic(size_bytes, launches)], [_traffic(1.75 * size_bytes, 2 * launches)]
                )

    def _tensor_parallel(self, size_bytes: float) -> Iterator[Passes]:
        """Yield an all-reduce. Sequence parallelism makes it an all-gather and a reduce-scatter."""
        job = self._job
        reduction = LayerCollective("tp", "all_reduce", size_bytes, job.tp_overlap)
        if job.sequence_parallel:
            gathered_bytes = size_bytes / 2 if job.gathers_in_fp8 else size_bytes
            yield _both_ways(LayerCollective("tp", "all_gather", gathered_bytes, job.tp_overlap))
            reduction = reduction._replace(collective="reduce_scatter")
        is_overlapped = job.tp_overlap or job.traits.overlaps_input_gradient
        yield Passes([reduction], [reduction._replace(is_overlapped=is_overlapped)])

    def _attention(self, block: Block) -> Iterator[Passes]:
        """Yield the kernels that mix tokens, and their context-parallel collectives."""
        job = self._job
        sequences = Sequences(job.batch, prefix=0, new=job.context)
        for op in block.sequence_operators(sequences, job.parallel, self._precision):
            if isinstance(op, AttentionOp) and job.attention == "eager":
                yield self._eager_attention(op)
            else:  # the operator is causal, and an encoder's attention does twice its work
                is_bidirectional = isinstance(op, AttentionOp) and not self._model.is_decoder
                kernels = Kernels("attention", op, (1 + is_bidirectional) / job.cp)
                yield Passes([kernels], [_scaled(kernels, _ATTENTION_BACKWARD)])
            if isinstance(op, AttentionOp) and job.cp > 1:
                yield self._context_parallel(op)

    def _eager_attention(self, op: AttentionOp) -> Passes:
        """Return attention as two GEMMs and a softmax, which compute even the masked scores."""
        job = self._job
        keys = job.context
        queries = keys / job.cp
        heads = job.batch * float(op.heads)
        gemms = [
            Kernels("scores", Gemm("scores", self._dtype, queries, op.head_dim, keys, heads)),
            Kernels("scores", Gemm("values", self._dtype, queries, keys, op.value_dim, heads)),
        ]
        size_bytes = _SCORE_BYTES[job.has_fused_ops] * heads * queries * keys
        softmax = _traffic(size_bytes, 2 if job.has_fused_ops else 6, "scores")
        return Passes([*gemms, softmax], [*gemms, *gemms, _scaled(softmax, 1.25)])

    def _context_parallel(self, op: AttentionOp) -> Passes:
        """Return the ring of keys and values, or the all-to-alls that deal out the heads."""
        job = self._job
        head_bytes = job.batch * job.context * (op.head_dim + op.value_dim) * self._bytes
        if job.cp_exchange == "ring":  # going back, their gradients go round too
            ring = LayerCollective("cp", "all_gather", float(op.kv_heads * head_bytes), True)
            return Passes([ring], [ring, ring])
        size_bytes = float((op.kv_heads + op.heads) * head_bytes) / job.cp
        all_to_all = LayerCollective("cp", "all_to_all", size_bytes / 2)
        return _both_ways(all_to_all, all_to_all)


def sequence_flops(model: Architecture, job: Training) -> tuple[float, float]:
    """Return one sequence's forward and backward FLOPs over all GPUs, as MFU counts them.

    Nothing counts twice: neither recomputation, nor the scores that fused attention repeats.
    """
    plain = Training(
        job.train,
        job.context,
        attention=job.attention,
        lora_rank=job.lora_rank,
        lora_targets=job.lora_targets,
        factor_rank=job.factor_rank,
    )
    forward_flops = backward_flops = 0.0
    for unit, count in Counter[ModelUnit](["head", *model.stack]).items():
        forward, backward = unit_passes(model, plain, unit)
        forward_flops += count * _flops(forward, 1)
        backward_flops += count * _flops(backward, 2 / _ATTENTION_BACKWARD)
    return forward_flops, backward_flops


def _flops(ops: list[PassOp], attention_share: float) -> float:
    return sum(
        float(op.op.flops) * op.times * (attention_share if isinstance(op.op, AttentionOp) else 1)
        for op in ops
        if isinstance(op, Kernels)
    )
