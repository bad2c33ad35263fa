"""The kernels and collectives of one micro-batch on one GPU, in its forward and backward pass."""

from collections import Counter
from math import inf
from typing import Literal, NamedTuple

from ..base.dtypes import DTYPES, LAYER_ROLES, Precision
from ..base.ops import AttentionOp, Collective, Elementwise, Gemm, Op
from ..llm.architecture import Architecture, Layer
from ..llm.blocks import AttentionShape, Block, Matrix, Norm
from ..llm.feed_forward import Experts
from .job import Training
from .rank_parameters import adapter_widths, training_precision

# An operator's memory traffic in plain PyTorch over that of a fused kernel, and its launches.
_UNFUSED = {"norm": (5, 8), "rotary": (4, 10), "qk_norm": (5, 16), "activation": (1.67, 2)}
_FUSED_NORM = (1.25, 2)  # the residual add is still a kernel of its own, unless compiled
_ATTENTION_BACKWARD = 2.5  # times the forward FLOPs, as a fused kernel computes the scores again
# These two give bytes of traffic, by whether the kernels are fused.
_SCORE_BYTES = {True: 9, False: 20}  # for the mask, softmax and dropout of an eager score
_LOGIT_BYTES = {True: 5, False: 20}  # for a logit, in each of the two passes; unfused is at 32 bits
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

    kind: str  # the axis: tp, cp or ep
    collective: str
    size_bytes: float
    is_overlapped: bool = False  # with the layer's own kernels


PassOp = Kernels | LayerCollective


class Passes(NamedTuple):
    """What runs in the forward pass, and what runs in the backward pass."""

    forward: list[PassOp]
    backward: list[PassOp]


def _traffic(size_bytes: float, launches: float = 1, kind: str = "elementwise") -> Kernels:
    """Return memory-bound kernels that together move so many bytes."""
    return Kernels(kind, Elementwise(kind, "int8", size_bytes / launches), launches)


def _scaled(op: PassOp, factor: float) -> PassOp:
    """Return kernels that run `factor` times as often, or a collective that much larger."""
    if isinstance(op, Kernels):
        return op._replace(times=op.times * factor)
    return op._replace(size_bytes=op.size_bytes * factor)


def unit_passes(model: Architecture, job: Training, unit: ModelUnit) -> Passes:
    """Return all that one GPU runs for a micro-batch in a unit, recomputation included.

    The forward pass includes the reference model's, which has no adapters.
    """
    forward, backward = _PassBuilder(model, job).unit(unit)
    if not isinstance(unit, str):
        backward += _recomputed(forward, job)
    reference = []
    if job.reference_model != "none":
        reference = forward if job.is_full else _PassBuilder(model, job, False).unit(unit).forward
    if not job.has_backward:
        return Passes(2 * forward + reference, [])
    if job.is_contrastive and job.micro_batches > 1:
        # The loss needs all the step's embeddings, so each micro-batch first runs without it.
        forward *= 2
    return Passes(forward + reference, backward)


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
            if op.kind not in _ATTENTION_KINDS
        ]
    else:
        kinds = _ATTENTION_KINDS if is_eager else ("elementwise",)
        again = [op for op in forward if op.kind in kinds]
    if job.swapped_share == 1:
        return again
    # What is not offloaded is recomputed. The output of fused attention is always offloaded, as it
    # is small and slow to compute.
    rest = [op for op in forward if is_eager or op.kind not in (*_ATTENTION_KINDS, "cp")]
    again = [_scaled(op, job.swapped_share) for op in again]
    return again + [_scaled(op, 1 - job.swapped_share) for op in rest]


class _PassBuilder:
    """Collects a unit's `forward` and `backward` pass. Each method adds its part to both."""

    def __init__(self, model: Architecture, job: Training, has_adapters: bool = True) -> None:
        self._model = model
        self._has_adapters = has_adapters
        self._job = job
        self._stored = training_precision(model, job)
        self._is_low_bit = DTYPES[job.dtype].bits < 16
        self._dtype = "bf16" if self._is_low_bit else job.dtype  # of all but the layers' GEMMs
        self._precision = Precision(self._dtype, kv=self._dtype)
        self.forward: list[PassOp] = []
        self.backward: list[PassOp] = []

    def _both_ways(self, op: PassOp, backward_factor: float = 1) -> None:
        """Add an operator to both passes, with its work multiplied in the backward one."""
        self.forward.append(op)
        self.backward.append(_scaled(op, backward_factor))

    def unit(self, unit: ModelUnit) -> Passes:
        """Return a unit's passes, with nothing recomputed."""
        if unit == "embedding":
            self._between_gemms(self._model.embedding)
            # A lookup has no input gradient to reduce. Only sequence parallelism gathers in return.
            self.backward = [op for op in self.backward if isinstance(op, Kernels)]
            self.backward += [op for op in self.forward if isinstance(op, LayerCollective)][1:]
        elif unit == "head":
            self._head()
        else:
            self._layer(unit)
        return Passes(self.forward, self.backward)

    def _layer(self, layer: Layer) -> None:
        """Add all the blocks of a layer."""
        for block in layer:
            for matrix in self._job.matrices(block):
                self._linear(block, matrix, self._job.micro_batch_tokens)
            self._between_gemms(block)
            self._attention(block)
            if isinstance(block, Experts):
                self._routing(block)

    def _head(self) -> None:
        """Add the final norm, the output layer and the loss."""
        job = self._job
        embedding = self._model.embedding
        for block in self._model.outer:
            self._between_gemms(block)
        if job.is_contrastive:  # a micro-batch is scored against every sequence of the step
            columns = job.batch * job.micro_batches * job.dp
            scoring = Gemm("loss", self._dtype, job.batch, embedding.hidden, columns)
            backward_gemms = 3 if job.loss == "contrastive_tiled" else 2  # tiles are scored again
            self._both_ways(Kernels("product", scoring), backward_gemms)
        elif self._model.has_logits:
            output = embedding.matrices(job.parallel)[0]
            # GRPO needs the logits of the completion only.
            rows = job.micro_batch_tokens * min((job.completion_tokens or inf) / job.context, 1)
            self._linear(embedding, output, rows)
            logits = rows * output.outputs
            each_bytes = _LOGIT_BYTES[job.compile or job.loss in ("fused", "fused_linear")]
            self._both_ways(_traffic(logits * each_bytes, 4, "loss"))
            if job.has_chunked_loss and job.is_full:  # each chunk adds to the weight's gradient
                chunks = min(output.outputs / output.inputs, 8 if job.loss == "chunked" else 64)
                size_bytes = 3 * chunks * output.inputs * output.outputs * job.compute_bytes
                self.backward.append(_traffic(size_bytes, max(chunks, 1), "gradients"))

    def _linear(self, block: Block, matrix: Matrix, rows: float) -> None:
        """Add a linear layer's GEMMs, with its casts, its dequantisation and its adapters."""
        job = self._job
        inputs, outputs = matrix.inputs, matrix.outputs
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
            self.forward.append(_traffic(column_bytes * inputs, kind="casting"))
            self.backward.append(_traffic(column_bytes * outputs, kind="casting"))

        def gemm(m: float, k: float, n: float) -> Kernels:
            return Kernels(kind, Gemm(matrix.name, dtype, m, k, n, copies))

        saved_inputs = max(inputs * job.saved_rank_share, 1)
        self.forward.append(gemm(rows, inputs, outputs))
        self.backward.append(gemm(rows, outputs, inputs))
        if job.is_full:  # the weight's gradient
            width = saved_inputs if matrix.role in LAYER_ROLES else inputs
            self.backward.append(gemm(outputs, rows, width))
        if self._stored.format_of(matrix):  # 4 bits in, a whole value out
            size_bytes = copies * inputs * outputs * (0.5 + job.compute_bytes)
            self._both_ways(_traffic(size_bytes, 3, "unpacking"))
        if job.saved_rank_share < 1:  # the input is projected before it is saved
            self.forward.append(gemm(rows, inputs, saved_inputs))
        rank = job.lora_rank
        for width in adapter_widths(block, matrix, job) * self._has_adapters:
            self._both_ways(gemm(rows, inputs, rank), 2)
            self._both_ways(gemm(rows, rank, width), 2)
            if not job.has_fused_ops:
                size_bytes = copies * rows * (3 * inputs + 5 * width) * job.compute_bytes
                self._both_ways(_traffic(size_bytes, _ADAPTER_LAUNCHES), 2)
            if job.train == "dora":
                # DoRA needs the norm of each row of W + BA. A fused kernel finds it from the
                # factors, and PEFT forms the dense matrix.
                weight_bytes = width * inputs * job.compute_bytes
                if job.has_fused_ops:
                    self.forward += [gemm(width, inputs, rank), _traffic(weight_bytes, 4)]
                else:
                    self.forward += [gemm(width, rank, inputs), _traffic(5 * weight_bytes, 4)]

    def _routed_rows(self, block: Experts) -> float:
        """Return the tokens that the busiest rank's experts get, counted once for each expert."""
        job = self._job
        imbalance = job.expert_imbalance if job.ep > 1 else 1
        # Ranks that split each expert's width see the same tokens. The others deal them out.
        return job.micro_batch_tokens * block.top_k / min(job.tp, job.ep) * imbalance

    def _routing(self, block: Experts) -> None:
        """Add the permutes and activation of routed tokens, and their dispatch and combine."""
        job = self._job
        column_bytes = self._routed_rows(block) * job.compute_bytes
        width = block.matrices(job.parallel)[2].inputs  # of the down projection
        self._both_ways(_traffic(column_bytes * (4 * block.expert_hidden + 3 * width), 12), 1.5)
        if job.ep > 1:
            self._exchange("ep", column_bytes * block.expert_hidden)

    def _exchange(self, axis: str, size_bytes: float) -> None:
        """Add an all-to-all that deals out activations, and one that brings the results back."""
        for _ in range(2):
            self._both_ways(LayerCollective(axis, "all_to_all", size_bytes))

    def _between_gemms(self, block: Block) -> None:
        """Add a block's element-wise kernels and its tensor-parallel collectives."""
        job = self._job
        is_norm = isinstance(block, Norm)
        is_layer_norm = isinstance(block, Norm) and block.vectors > 1  # one kernel even in PyTorch
        for op in block.operators(job.micro_batch_tokens, job.parallel, self._precision):
            if isinstance(op, Collective):  # a block sizes it for 16-bit values
                self._tensor_parallel(float(op.size_bytes) * job.compute_bytes / 2)
            elif isinstance(op, Elementwise) and (op.name != "rotary" or self._model.rotary_values):
                ratio, launches = _UNFUSED.get(op.name, (1, 1))
                if job.has_fused_ops or is_layer_norm:
                    ratio, launches = _FUSED_NORM if is_norm and not job.compile else (1, 1)
                size_bytes = ratio * float(op.bytes_moved) / (job.sequence_shards if is_norm else 1)
                self.forward.append(_traffic(size_bytes, launches))
                self.backward.append(_traffic(1.75 * size_bytes, 2 * launches))

    def _tensor_parallel(self, size_bytes: float) -> None:
        """Add an all-reduce. Sequence parallelism makes it an all-gather and a reduce-scatter."""
        job = self._job
        reduction = "all_reduce"
        if job.sequence_parallel:
            gathered_bytes = size_bytes / 2 if job.gathers_in_fp8 else size_bytes
            self._both_ways(LayerCollective("tp", "all_gather", gathered_bytes, job.tp_overlap))
            reduction = "reduce_scatter"
        self.forward.append(LayerCollective("tp", reduction, size_bytes, job.tp_overlap))
        is_overlapped = job.tp_overlap or job.traits.overlaps_input_gradient
        self.backward.append(LayerCollective("tp", reduction, size_bytes, is_overlapped))

    def _attention(self, block: Block) -> None:
        """Add the kernels that mix tokens, and their context-parallel collectives."""
        job = self._job
        sequences = AttentionShape(job.batch * job.example_sequences, prefix=0, new=job.context)
        for op in block.sequence_operators(sequences, job.parallel, self._precision):
            if isinstance(op, AttentionOp) and job.attention == "eager":
                self._eager_attention(op)
            else:  # the operator is causal, and an encoder's attention does twice its work
                is_bidirectional = isinstance(op, AttentionOp) and not self._model.is_decoder
                kernels = Kernels("attention", op, (1 + is_bidirectional) / job.cp)
                self._both_ways(kernels, _ATTENTION_BACKWARD)
            if isinstance(op, AttentionOp) and job.cp > 1:
                self._context_parallel(op)

    def _eager_attention(self, op: AttentionOp) -> None:
        """Add attention as two GEMMs and a softmax, which compute even the masked scores."""
        job = self._job
        keys = job.context
        queries = keys / job.cp
        heads = job.batch * job.example_sequences * float(op.heads)
        for gemm in (
            Gemm("scores", self._dtype, queries, op.head_dim, keys, heads),
            Gemm("values", self._dtype, queries, keys, op.value_dim, heads),
        ):
            self._both_ways(Kernels("scores", gemm), 2)
        size_bytes = _SCORE_BYTES[job.has_fused_ops] * heads * queries * keys
        self._both_ways(_traffic(size_bytes, 2 if job.has_fused_ops else 6, "scores"), 1.25)

    def _context_parallel(self, op: AttentionOp) -> None:
        """Add the ring of keys and values, or the all-to-alls that deal out the heads."""
        job = self._job
        tokens = job.micro_batch_tokens * job.cp
        head_bytes = tokens * (op.head_dim + op.value_dim) * job.compute_bytes
        if job.cp_exchange == "ring":
            ring = LayerCollective("cp", "all_gather", float(op.kv_heads * head_bytes), True)
            self._both_ways(ring)
            self.backward.append(ring)  # their gradients go round too
        else:
            self._exchange("cp", float((op.kv_heads + op.heads) * head_bytes) / job.cp / 2)


def sequence_flops(model: Architecture, job: Training) -> tuple[float, float]:
    """Return one example's forward and backward FLOPs over all GPUs, as MFU counts them.

    An example is a sequence, or under DPO a pair, and the reference model's pass counts. Nothing
    counts twice: neither recomputation, nor the scores that fused attention repeats.
    """
    plain = Training(
        train=job.train,
        objective=job.objective,
        reference=job.reference,
        completion_tokens=job.completion_tokens,
        context=job.context,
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
    """Return the FLOPs of a pass, counting only this share of fused attention's."""
    return sum(
        float(op.op.flops) * op.times * (attention_share if isinstance(op.op, AttentionOp) else 1)
        for op in ops
        if isinstance(op, Kernels)
    )
