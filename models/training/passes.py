"""The operators of one micro-batch through a layer on one GPU, forward and backward."""

from dataclasses import replace
from typing import NamedTuple

from ..base.dtypes import DTYPES, LAYER_ROLES, Precision, value_bytes
from ..base.ops import AttentionOp, Collective, Elementwise, Gemm, Op
from ..llm.architecture import Architecture, Layer
from ..llm.blocks import Block, Experts, Matrix, Norm
from .job import Training, frameworks
from .rank_parameters import adapted_outputs, training_precision

# Plain PyTorch's traffic over that of one fused kernel, and its kernels.
_UNFUSED = {"norm": (5, 8), "rotary": (4, 10), "qk_norm": (5, 16), "activation": (1.67, 2)}
_SEPARATE_SUM = (1.25, 2)  # a fused norm, and the residual sum in a kernel of its own
_ATTENTION_BACKWARD = 2.5  # a fused kernel computes the scores again
# Bytes moved for each score outside the two products: mask, softmax and dropout.
_SCORE_BYTES = {True: 9, False: 20}
_LOGIT_BYTES = {True: 10, False: 40}  # forward and backward; the second with passes at 32 bits
_ADAPTER_KERNELS = 4  # beside its products: cast, dropout, scale, sum


class Kernels(NamedTuple):
    kind: str  # which of a framework's factors applies
    op: Op
    times: float = 1
    launches: float = 1


class LayerCollective(NamedTuple):
    """A collective inside a layer, among the ranks of `axis`: tp, cp or ep."""

    axis: str
    collective: str
    size_bytes: float
    is_overlapped: bool = False


PassOp = Kernels | LayerCollective


class Passes(NamedTuple):
    forward: list[PassOp]
    backward: list[PassOp]


def _traffic(kind: str, size_bytes: float, launches: float = 1) -> Kernels:
    return Kernels(kind, Elementwise(kind, "int8", size_bytes / launches), launches)


def _scaled(items: list[PassOp], share: float) -> list[PassOp]:
    return [
        item._replace(times=item.times * share)
        if isinstance(item, Kernels)
        else item._replace(size_bytes=item.size_bytes * share)
        for item in items
    ]


class PassMaker:
    def __init__(self, model: Architecture, job: Training) -> None:
        self._model, self._job, self._parallel = model, job, job.parallel
        self._stored, self._tokens = (
            training_precision(model, job),
            job.batch * job.context / job.cp,
        )
        self._is_low = DTYPES[job.dtype].bits < 16
        self._dtype = "bf16" if self._is_low else job.dtype
        self._precision, self._bytes = (
            Precision(self._dtype, kv=self._dtype),
            value_bytes(self._dtype),
        )

    def layer(self, layer: Layer) -> Passes:
        job, own, attention = self._job, Passes([], []), list[PassOp]()
        for block in layer:
            for matrix in job.matrices(block):
                self._product(block, matrix, own)
            self._between_products(block, own)
            attention += self._attention(block, own)
            if isinstance(block, Experts):
                self._routing(block, own)
        redone: list[PassOp] = []
        if job.recompute in ("full", "sqrt"):
            redone = own.forward
        elif job.recompute == "selective" and frameworks()[job.framework].selective == "alternate":
            for item in own.forward:
                is_halved = isinstance(item, LayerCollective) or isinstance(item.op, Gemm)
                redone += [] if item in attention else _scaled([item], 0.5 if is_halved else 1)
        elif job.recompute == "selective" and job.attention == "eager":
            redone = attention
        elif job.recompute == "selective":
            redone = [i for i in own.forward if isinstance(i, Kernels) and i.kind == "elementwise"]
        if job.swapped_share < 1 and job.recompute in ("none", "selective"):
            # Fused attention's output is swapped whole, as it is small and slow to compute again.
            rest = [
                item
                for item in own.forward
                if job.attention == "eager"
                or not (
                    item in attention or (isinstance(item, LayerCollective) and item.axis == "cp")
                )
            ]
            redone = _scaled(redone, job.swapped_share) + _scaled(rest, 1 - job.swapped_share)
        return self._as_run(Passes(own.forward, own.backward + redone))

    def _as_run(self, own: Passes) -> Passes:
        job = self._job
        if not job.has_backward:
            return Passes(own.forward * 2, [])
        # A contrastive loss needs all the step's embeddings, so sub-batches first run without it.
        return Passes(own.forward * (1 + (job.is_contrastive and job.passes > 1)), own.backward)

    def _product(self, block: Block, matrix: Matrix, own: Passes) -> None:
        job, rows, copies, kind = self._job, self._tokens, 1, "product"
        if matrix.role == "experts" and isinstance(block, Experts):
            copies, kind = matrix.copies, "experts"
            rows = max(self._routed_rows(block) / copies, 1)
        inputs, outputs, dtype = matrix.inputs, matrix.outputs, self._dtype
        if self._is_low and matrix.role in LAYER_ROLES:
            kind, dtype = f"low_{kind}", job.dtype
            if kind == "low_product" and not job.has_narrow_gathers:
                kind = "scaled_product" if dtype == "fp8" else "fp4_product"
            # Each operand is read at 16 bits, and written narrow for both of its products.
            passes = 6 if job.fp8_recipe == "rowwise" else 4
            own.forward.append(_traffic("casting", passes * copies * rows * inputs))
            own.backward.append(_traffic("casting", passes * copies * rows * outputs))

        def product(m: float, k: float, n: float, times: float = 1) -> Kernels:
            return Kernels(kind, Gemm(matrix.name, dtype, m, k, n, copies), times)

        own.forward.append(product(rows, inputs, outputs))
        own.backward.append(product(rows, outputs, inputs))
        if job.train == "full":
            share = job.saved_rank_share if matrix.role in LAYER_ROLES else 1
            own.backward.append(product(outputs, rows, max(inputs * share, 1)))
        if self._stored.of(matrix.role) == self._stored.quantised:
            expanding = _traffic("unpacking", copies * inputs * outputs * (0.5 + self._bytes), 3)
            own.forward.append(expanding)
            own.backward.append(expanding)
        if job.saved_rank_share < 1:
            own.forward.append(product(rows, inputs, max(inputs * job.saved_rank_share, 1)))
        for width in adapted_outputs(block, matrix, job):
            rank = job.lora_rank
            items: list[PassOp] = [product(rows, inputs, rank), product(rows, rank, width)]
            if not job.has_fused_ops:
                size_bytes = copies * rows * (3 * inputs + 5 * width) * self._bytes
                items.append(_traffic("elementwise", size_bytes, _ADAPTER_KERNELS))
            own.forward.extend(items)
            own.backward.extend(items * 2)
            if job.train == "dora":  # the norm of each merged row, from the factors if fused
                merging = (
                    product(width, inputs, rank)
                    if job.has_fused_ops
                    else product(width, rank, inputs)
                )
                passes = 1 if job.has_fused_ops else 5
                own.forward.append(merging)
                own.forward.append(
                    _traffic("elementwise", passes * width * inputs * self._bytes, 4)
                )

    def _routed_rows(self, block: Experts) -> float:
        """Ranks that split each expert's width see the same tokens; the others deal them out."""
        job = self._job
        imbalance = job.expert_imbalance if job.ep > 1 else 1
        return self._tokens * block.top_k / min(job.tp, job.ep) * imbalance

    def _routing(self, block: Experts, own: Passes) -> None:
        rows, width = self._routed_rows(block), block.matrices(self._parallel)[2].inputs
        size_bytes = rows * block.hidden * self._bytes
        moving = _traffic("elementwise", 4 * size_bytes + 3 * rows * width * self._bytes, 12)
        dispatch = [LayerCollective("ep", "all_to_all", size_bytes)] * 2 * (self._job.ep > 1)
        own.forward.extend([moving, *dispatch])
        own.backward.extend([moving._replace(times=1.5 * moving.times), *dispatch])

    def _between_products(self, block: Block, own: Passes) -> None:
        job = self._job
        for op in block.operators(self._tokens, self._parallel, self._precision):
            if isinstance(op, Collective):
                self._tensor_exchange(float(op.size_bytes) * self._bytes / 2, own)
            elif isinstance(op, Elementwise) and (op.name != "rotary" or self._model.rotary_values):
                is_norm = isinstance(block, Norm)
                ratio, launches = _UNFUSED.get(op.name, (1, 1))
                if job.has_fused_ops or (isinstance(block, Norm) and block.vectors > 1):
                    ratio, launches = _SEPARATE_SUM if is_norm and not job.compile else (1, 1)
                size_bytes = ratio * float(op.bytes_moved)
                size_bytes /= job.tp if is_norm and job.sequence_parallel else 1
                own.forward.append(_traffic("elementwise", size_bytes, launches))
                own.backward.append(_traffic("elementwise", 1.75 * size_bytes, 2 * launches))

    def _tensor_exchange(self, size_bytes: float, own: Passes) -> None:
        job = self._job
        is_hidden = job.tp_overlap or frameworks()[job.framework].hides_input_gradient
        if job.sequence_parallel:
            gathered_bytes = size_bytes / (1 + job.has_narrow_gathers)
            for items in own:
                items.append(LayerCollective("tp", "all_gather", gathered_bytes, job.tp_overlap))
        summing = "reduce_scatter" if job.sequence_parallel else "all_reduce"
        own.forward.append(LayerCollective("tp", summing, size_bytes, job.tp_overlap))
        own.backward.append(LayerCollective("tp", summing, size_bytes, is_hidden))

    def _attention(self, block: Block, own: Passes) -> list[PassOp]:
        """Returns its forward kernels."""
        job, found = self._job, list[PassOp]()
        for op in block.attention(job.batch, job.context, 0, self._parallel, self._precision):
            if not isinstance(op, AttentionOp):
                forward: list[PassOp] = [Kernels("attention", op, 1 / job.cp)]
                backward = _scaled(forward, _ATTENTION_BACKWARD)
            elif job.attention == "eager":
                forward, backward = self._eager_attention(op)
            else:  # an encoder's tokens see both ways
                forward = [Kernels("attention", op, (2 - self._model.is_decoder) / job.cp)]
                backward = _scaled(forward, _ATTENTION_BACKWARD)
            found += forward
            own.forward.extend(forward)
            own.backward.extend(backward)
            if job.cp > 1 and isinstance(op, AttentionOp):
                self._context_exchange(op, own)
        return found

    def _eager_attention(self, op: AttentionOp) -> Passes:
        """Every score is computed and stored, the masked ones too."""
        job, queries = self._job, self._job.context / self._job.cp
        heads = job.batch * float(op.heads)
        products: list[PassOp] = [
            Kernels(
                "scores", Gemm("scores", self._dtype, queries, op.head_dim, job.context, heads)
            ),
            Kernels(
                "scores", Gemm("values", self._dtype, queries, job.context, op.value_dim, heads)
            ),
        ]
        size_bytes = _SCORE_BYTES[job.has_fused_ops] * heads * queries * job.context
        softmax = _traffic("scores", size_bytes, 2 if job.has_fused_ops else 6)
        return Passes([*products, softmax], [*products, *products, *_scaled([softmax], 1.25)])

    def _context_exchange(self, op: AttentionOp, own: Passes) -> None:
        job, each_bytes = self._job, (op.head_dim + op.value_dim) * self._bytes
        cache_bytes = float(job.batch * job.context * op.kv_heads * each_bytes)
        if job.cp_exchange == "ring":  # going back, their gradients go round too
            own.forward.append(LayerCollective("cp", "all_gather", cache_bytes, True))
            own.backward.extend([LayerCollective("cp", "all_gather", cache_bytes, True)] * 2)
            return
        size_bytes = (cache_bytes + float(job.batch * job.context * op.heads * each_bytes)) / job.cp
        for items in own:
            items.extend([LayerCollective("cp", "all_to_all", size_bytes / 2)] * 2)

    def entrance(self) -> Passes:
        own = Passes([], [])
        self._between_products(self._model.embedding, own)
        exchanges = [item for item in own.forward if isinstance(item, LayerCollective)]
        kernels = [item for item in own.backward if isinstance(item, Kernels)]
        return self._as_run(Passes(own.forward, [*kernels, *exchanges[1:]]))

    def exit(self) -> Passes:
        """The last norm, the output layer and the loss."""
        job, model, own = self._job, self._model, Passes([], [])
        for block in model.outer:
            self._between_products(block, own)
        if job.is_contrastive:  # a pass's share of the step's similarities
            columns = job.batch * job.passes * job.dp
            scoring = Gemm("loss", self._dtype, job.batch, model.embedding.hidden, columns)
            again = job.loss == "contrastive_tiled"
            own.forward.append(Kernels("product", scoring))
            own.backward.append(Kernels("product", scoring, 2 + again))
        elif model.has_logits:
            output = model.embedding.matrices(self._parallel)[0]
            self._product(model.embedding, output, own)
            has_fused_ops = job.compile or job.loss in ("fused", "fused_linear")
            half = _traffic(
                "loss", _LOGIT_BYTES[has_fused_ops] / 2 * self._tokens * output.outputs, 4
            )
            own.forward.append(half)
            own.backward.append(half)
            if job.has_chunked_loss and job.train == "full":
                pieces = min(output.outputs / output.inputs, 8 if job.loss == "chunked" else 64)
                size_bytes = 3 * pieces * output.inputs * output.outputs * self._bytes
                own.backward.append(_traffic("gradients", size_bytes, max(pieces, 1)))
        return self._as_run(own)


def sequence_flops(model: Architecture, job: Training) -> tuple[float, float]:
    """Of one sequence, forward and backward, over all GPUs and with nothing computed twice."""
    plain = Training(job.train, job.context, attention=job.attention)
    plain = replace(plain, lora_rank=job.lora_rank, lora_targets=job.lora_targets)
    plain = replace(plain, factor_rank=job.factor_rank)
    maker = PassMaker(model, plain)
    units = [
        (maker.exit(), 1),
        *((maker.layer(la), model.stack.count(la)) for la in set(model.stack)),
    ]

    def flops(item: PassOp, is_backward: bool) -> float:
        if isinstance(item, LayerCollective):
            return 0
        is_repeating = is_backward and isinstance(item.op, AttentionOp)
        return float(item.op.flops) * item.times * (2 / _ATTENTION_BACKWARD if is_repeating else 1)

    forward, backward = (
        sum(n * flops(item, bool(way)) for own, n in units for item in own[way]) for way in range(2)
    )
    return forward, backward
