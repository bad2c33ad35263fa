"""The kernels and collectives of one micro-batch on one GPU, in its forward and backward pass."""

from collections import Counter
from math import inf
from typing import Literal

from ..base.dtypes import DTYPES, Precision
from ..base.ops import AttentionOp, Collective, Elementwise, Gemm
from ..llm.architecture import Architecture, Layer
from ..llm.blocks import AttentionShape, Block, Matrix, Norm
from ..llm.feed_forward import Experts
from .job import Training
from .linear import (
    HostWork,
    Kernels,
    LayerCollective,
    Passes,
    PassOp,
    has_fp32_stream,
    linear_passes,
    scaled,
    traffic,
)
from .rank_parameters import RankParameters

# An operator's memory traffic in plain PyTorch over that of a fused kernel, and its launches.
_UNFUSED = {"norm": (5, 8), "rotary": (4, 10), "qk_norm": (5, 16), "activation": (1.67, 2)}
_FUSED_NORM = (1.25, 2)  # the residual add is still a kernel of its own, unless compiled
_BACKWARD_TRAFFIC = {True: 1.75, False: 2.1}  # over the forward pass's, by whether it is fused
_ATTENTION_BACKWARD = 2.5  # times the forward FLOPs, as a fused kernel computes the scores again
# These two give bytes of traffic, by whether the kernels are fused.
_SCORE_BYTES = {True: 9, False: 20}  # for the mask, softmax and dropout of an eager score
_LOGIT_BYTES = {True: 5, False: 20}  # for a logit, in each of the two passes; unfused is at 32 bits
# The values that are moved for a routed token's hidden values and for its expert's inner ones.
_ROUTING_VALUES = {True: (4, 3), False: (8, 5)}
_WRAPPER_LAUNCHES = 3  # A fused kernel is called through Python, which takes as long as these.
_ATTENTION_KINDS = ("attention", "scores")

ModelUnit = Layer | Literal["embedding", "head"]
"""A layer or an end of the model. Like an FSDP unit, it is gathered and reduced as a whole."""


def unit_passes(model: Architecture, job: Training, unit: ModelUnit) -> Passes:
    """Return all that one GPU runs for a micro-batch in a unit, recomputation included.

    The forward pass includes the reference model's, which has no adapters.
    """
    forward, backward = _PassBuilder(model, job).unit(unit)
    if not isinstance(unit, str):
        backward += _recomputed(_until_last_saved(forward, job, unit), job)
    reference = []
    if job.reference_model != "none":
        reference = forward if job.is_full else _PassBuilder(model, job, False).unit(unit).forward
    if not job.has_backward:
        return Passes(2 * forward + reference, [])
    if job.is_contrastive and job.micro_batches > 1:
        # The loss needs all the step's embeddings, so each micro-batch first runs without it.
        forward *= 2
    return Passes(forward + reference, backward)


def _until_last_saved(forward: list[PassOp], job: Training, layer: Layer) -> list[PassOp]:
    """Return a forward pass without its last GEMM, if recomputation ends before that.

    The GEMM is needed if a norm, dropout or an adapter saves a tensor after it.
    """
    is_adapted = not (job.is_full or job.compile) and "down" in job.lora_modules
    is_needed = is_adapted or job.dropout or sum(isinstance(block, Norm) for block in layer) > 2
    if is_needed or job.recompute != "full" or not job.traits.stops_recomputing:
        return forward
    for place, op in enumerate(forward):
        if isinstance(op, Kernels) and op.op.name == "mlp_down":
            return forward[:place] + forward[place + 1 :]
    return forward


def _recomputed(forward: list[PassOp], job: Training) -> list[PassOp]:
    """Return the part of a layer's forward pass that runs again before its backward pass."""
    is_eager = job.attention == "eager"
    if job.recompute in ("full", "sqrt"):
        return forward
    if job.recompute == "none":
        again = []
    elif job.traits.selective == "alternate":  # every other GEMM's output is saved
        again = [
            op if isinstance(op, Kernels) and not isinstance(op.op, Gemm) else scaled(op, 0.5)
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
    again = [scaled(op, job.swapped_share) for op in again]
    return again + [scaled(op, 1 - job.swapped_share) for op in rest]


class _PassBuilder:
    """Collects a unit's `forward` and `backward` pass. Each method adds its part to both."""

    def __init__(self, model: Architecture, job: Training, has_adapters: bool = True) -> None:
        self._model = model
        self._has_adapters = has_adapters
        self._job = job
        self._rank = RankParameters(model, job)
        # The type of all but the layers' GEMMs.
        self._dtype = "bf16" if DTYPES[job.dtype].bits < 16 else job.dtype
        self._precision = Precision(self._dtype, kv=self._dtype)
        self.forward: list[PassOp] = []
        self.backward: list[PassOp] = []
        self._both_ways = Passes(self.forward, self.backward).both_ways

    def unit(self, unit: ModelUnit) -> Passes:
        """Return a unit's passes, with nothing recomputed."""
        if unit == "embedding":
            self._between_gemms(self._model.embedding)
            # A lookup has no input gradient to reduce. Only sequence parallelism gathers in return.
            self.backward = [op for op in self.backward if not isinstance(op, LayerCollective)]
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
                if matrix.role != "experts":
                    self._linear(block, matrix, self._job.micro_batch_tokens)
            self._between_gemms(block)
            self._attention(block)
            if isinstance(block, Experts):
                self._experts(block)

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
            is_fused = job.has_fused_ops if job.loss == "chunked" else job.loss != "plain"
            self._both_ways(traffic(logits * _LOGIT_BYTES[job.compile or is_fused], 4, "loss"))
            if job.loss == "tiled":  # it computes the logits again
                again = Gemm(output.name, self._dtype, rows, output.inputs, output.outputs)
                self.backward.append(Kernels("product", again))
            if job.has_chunked_loss and job.is_full:  # each chunk adds to the weight's gradient
                chunks = min(output.outputs / output.inputs, 8 if job.loss == "chunked" else 64)
                size_bytes = 3 * chunks * output.inputs * output.outputs * job.compute_bytes
                self.backward.append(traffic(size_bytes, max(chunks, 1), "gradients"))

    def _linear(self, block: Block, matrix: Matrix, rows: float) -> None:
        """Add a linear layer with its adapters."""
        forward, backward = linear_passes(self._rank, block, matrix, rows, self._has_adapters)
        self.forward += forward
        self.backward += backward

    def _routed_rows(self, block: Experts) -> float:
        """Return the tokens that the busiest rank's experts get, counted once for each expert."""
        job = self._job
        imbalance = job.expert_imbalance if job.ep > 1 else 1
        # Ranks that split each expert's width see the same tokens. The others deal them out.
        return job.micro_batch_tokens * block.top_k / min(job.tp, job.ep) * imbalance

    def _experts(self, block: Experts) -> None:
        """Add the experts, the permutes of their tokens, and the dispatch and combine."""
        job = self._job
        rows = self._routed_rows(block)
        starts = len(self.forward), len(self.backward)
        for matrix in job.matrices(block):
            if matrix.role == "experts":
                self._linear(block, matrix, max(rows / matrix.copies, 1))
        down = block.matrices(job.parallel)[2]
        for_each_hidden, for_each_width = _ROUTING_VALUES[job.has_fused_ops]
        values = for_each_hidden * block.expert_hidden + for_each_width * down.inputs
        self._both_ways(traffic(rows * values * job.compute_bytes, 12), 1.5)
        if job.looped_experts:
            # The host waits to learn each expert's tokens, and only then launches its kernels.
            for ops, start in zip((self.forward, self.backward), starts, strict=True):
                own = [op for op in ops[start:] if not isinstance(op, LayerCollective)]
                ops += [
                    HostWork(op.kind if isinstance(op, HostWork) else "launches", times, True)
                    for op in own
                    if (times := op.times * (down.copies - 1))
                ]
            # Each expert's input gradient is scattered into zeros of the whole input, and added.
            whole_bytes = job.micro_batch_tokens * block.expert_hidden * job.compute_bytes
            self.backward.append(traffic(4 * down.copies * whole_bytes))
        if job.ep > 1:
            self._exchange("ep", rows * block.expert_hidden * job.compute_bytes, block.top_k)

    def _exchange(self, axis: str, size_bytes: float, top_k: int = 1) -> None:
        """Add an all-to-all that deals out activations, and one that brings the results back."""
        for _ in range(2):
            self._both_ways(LayerCollective(axis, "all_to_all", size_bytes, top_k=top_k))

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
                is_fused = job.has_fused_ops or is_layer_norm
                if is_fused:
                    ratio, launches = _FUSED_NORM if is_norm and not job.compile else (1, 1)
                size_bytes = ratio * float(op.bytes_moved) / (job.sequence_shards if is_norm else 1)
                # Rotations follow an fp32 stream, and so does all after a quantised layer.
                if has_fp32_stream(self._rank) and not is_norm:
                    size_bytes *= 2 if op.name == "rotary" or self._rank.precision.quantised else 1
                self.forward.append(traffic(size_bytes, launches))
                self.backward.append(
                    traffic(_BACKWARD_TRAFFIC[is_fused] * size_bytes, 2 * launches)
                )
                if job.has_fused_ops and not job.compile:
                    self._both_ways(HostWork("launches", _WRAPPER_LAUNCHES))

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
                self._both_ways(HostWork("launches", _WRAPPER_LAUNCHES))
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
        self._both_ways(traffic(size_bytes, 2 if job.has_fused_ops else 6, "scores"), 1.25)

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
        trained_modules=job.trained_modules,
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
