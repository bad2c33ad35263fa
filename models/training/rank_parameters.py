"""The parameters, gradients and optimizer state that one rank holds, and ZeRO's share of them."""

from collections.abc import Collection
from typing import NamedTuple

from ..base.dtypes import DTYPES, LAYER_ROLES, Precision, value_bytes
from ..llm.architecture import Architecture, Layer
from ..llm.attention import Attention
from ..llm.blocks import Block, Matrix
from ..llm.sparse import PooledAttention
from .job import OPTIMIZER_MOMENTS, SHARDED_FROM, Training
from .spellings import LORA_TARGETS

# The LoRA targets that are fused in each matrix of a token mixer.
_FUSED_TARGETS = {
    "qkv": ("q", "k", "v"),
    "query_up": ("q",),
    "latent_up": ("k", "v"),
    "attention_output": ("o",),
    "mixer_in": ("q", "k", "v"),
    "mixer_out": ("o",),
}
# These have no target of their own, and so get adapters only when all linear layers do.
_ALL_LINEAR = "all-linear"
_OTHER_LINEARS = ("attention_gate", "compressor", "latent_in", "latent_out", "mixer_gate")
_SINGLE_QUANT_BITS = 4.5  # nf4 with an fp32 scale for every 64 weights
BITSANDBYTES_DTYPES = ("nf4", "int8_weights")
# The formats whose kernels have a backward pass: those of bitsandbytes, GPTQ and AWQ.
TRAINABLE_DTYPES = (*BITSANDBYTES_DTYPES, "int4", "int3", "int2")


def training_precision(model: Architecture, job: Training) -> Precision:
    """Return the types in which a trainer holds the model's own weights.

    A checkpoint in a format with no backward pass, such as MXFP4, is dequantised as it loads.
    bitsandbytes replaces only linear layers, so it leaves experts, which are fused parameters.
    """
    stored = model.precision.quantised
    default = job.dtype if DTYPES[job.dtype].bits >= 16 else "bf16"
    if not job.is_full and stored in TRAINABLE_DTYPES:
        default = stored
    elif job.train == "qlora" and not stored:
        default = "nf4"
    precision = model.precision.overridden(job.weight_dtype or default, None)
    quantised = precision.quantised
    if quantised in BITSANDBYTES_DTYPES and quantised != stored and not job.quantised_experts:
        precision = precision.with_formats({"experts": None})
    if quantised and job.unquantised_dtype and job.zero < 3:
        return Precision(job.unquantised_dtype, quantised, precision.formats)
    return precision


def _projections(block: Block, matrix: Matrix, job: Training) -> list[tuple[str, float]]:
    """Return the LoRA target and the output width of each projection that is fused in a matrix."""
    names = _FUSED_TARGETS.get(matrix.name, ())
    if matrix.name.endswith("_up") and not names:
        names = ("gate", "up") if getattr(block, "gated", False) else ("up",)
    elif matrix.name.endswith("_down") and matrix.role != "attention":
        names = ("down",)
    widths = [matrix.outputs / len(names) for _ in names]
    if matrix.name == "latent_down":  # a low-rank query, and the latent or the one head's key
        query_rank = getattr(block, "query_rank", 0)
        cached = "k" if isinstance(block, PooledAttention) else _ALL_LINEAR
        return [(_ALL_LINEAR, query_rank)] * bool(query_rank) + [
            (cached, matrix.outputs - query_rank)
        ]
    if matrix.name in _OTHER_LINEARS:
        return [(_ALL_LINEAR, matrix.outputs)]
    if isinstance(block, Attention) and matrix.name == "qkv":
        queries = (1 + block.gated) * job.parallel.per_rank(block.heads) * block.head_dim
        kv_heads = job.parallel.per_rank(block.kv_heads)
        widths = [queries, kv_heads * block.head_dim, kv_heads * block.value_dim]
    return list(zip(names, widths, strict=True))


def projection_widths(block: Block, matrix: Matrix, job: Training) -> list[float]:
    """Return the output width of each projection that is fused in a matrix."""
    return [width for _, width in _projections(block, matrix, job)] or [matrix.outputs]


def adapter_widths(
    block: Block, matrix: Matrix, job: Training, fused_matrices: Collection[str] = ()
) -> list[float]:
    """Return the output width of each adapter on a matrix.

    Fused projections have one each. But a latent's keys and values are one layer in Transformers,
    as is each of a model's `fused_matrices`. The experts' gate and up are one tensor, which PEFT
    adapts whole, and at twice the rank if they once were two layers.
    """
    if job.is_full:
        return []
    targets = job.lora_modules
    if len(targets) == len(LORA_TARGETS):
        targets = [*targets, _ALL_LINEAR]
    widths = [width for name, width in _projections(block, matrix, job) if name in targets]
    is_whole = matrix.name == "experts_up" and not (job.quantised_experts or job.looped_experts)
    is_one_layer = matrix.name == "latent_up" or matrix.name in fused_matrices
    if widths and job.traits.peft_adapters and (is_whole or is_one_layer):
        return [matrix.outputs] * (1 if is_one_layer else len(widths))
    return widths


def zero_share(expert_share: float, group_size: int, tp: int, ep: int) -> float:
    """Return one rank's share of a layer's state that ZeRO shards over `group_size` ranks.

    Expert parallelism beyond `tp` takes data-parallel ranks, so experts have fewer to shard over.
    """
    expert_group_size = max(1, group_size * tp / max(ep, tp))
    return expert_share / expert_group_size + (1 - expert_share) / group_size


class LayerState(NamedTuple):
    """One rank's part of a layer, after tensor and expert parallelism and before ZeRO.

    The first four fields count values.
    """

    parameters: float  # of the model itself
    trained: float  # those or the adapters' parameters, as far as they are trained at a time
    gradients: float  # fewer than that if GEMMs save projected inputs
    moments: float
    base_bytes: float  # the size of the model's own weights, without adapters
    expert_share: float  # the share of `parameters` that is in routed experts


class StateDtypes(NamedTuple):
    """The types of what is trained, its accumulated gradients, its master copy and its moments."""

    trained: str
    gradient: str
    master: str  # "none" where there is no such copy
    moment: str


class RankParameters:
    """Counts and sizes the model state on one rank of a job.

    `state_share` is this rank's part of what ZeRO shards, as a multiple of an even part.
    """

    def __init__(self, model: Architecture, job: Training, state_share: float = 1) -> None:
        self.model = model
        self.job = job
        self._state_share = state_share
        self._ends: dict[tuple[bool, bool], LayerState] = {}
        self.precision = training_precision(model, job)
        if job.is_full:
            master = job.master_weights or job.traits.master_weights
            trained = self.precision.base
        else:  # adapters are kept in fp32, unless the job is pure 16-bit
            master = job.master_weights or "fp32"
            half = "fp16" if job.dtype == "fp16" else "bf16"
            trained = "fp32" if master == "fp32" else half
        if DTYPES[trained].bits == 32 or not job.has_backward:
            master = "none"
        moment = job.optimizer_state or ("fp32" if master == "fp32" else trained)
        if job.optimizer == "adamw8bit":
            moment = "int8"
        self.dtypes = StateDtypes(trained, job.grad_dtype or trained, master, moment)

        # The bytes of one value of each kind.
        self.trained_bytes = value_bytes(trained)
        self.master_bytes = 0 if master == "none" else value_bytes(master)
        self.moment_bytes = value_bytes(moment)
        self.gradient_bytes = value_bytes(self.dtypes.gradient) * job.has_backward
        if job.traits.keeps_16_bit_gradients and self.gradient_bytes > self.trained_bytes:
            self.gradient_bytes += self.trained_bytes

    def layer(self, layer: Layer) -> LayerState:
        """Return the state of one layer."""
        job = self.job
        matrices = []
        adapters = 0.0
        for block in layer:
            for matrix in job.matrices(block):
                matrices.append(matrix)
                for width in adapter_widths(block, matrix, job, self.model.fused_matrices):
                    magnitudes = width * (job.train == "dora")
                    adapters += matrix.copies * (
                        job.lora_rank * (matrix.inputs + width) + magnitudes
                    )
        vectors = sum(block.vector_parameters(job.parallel) for block in layer)
        return self._state(matrices, vectors, adapters / job.adapter_sharing)

    def ends(self, has_embedding: bool, has_head: bool) -> LayerState:
        """Return the state outside the layers: the embedding, the output head, or both.

        A tied matrix counts once on a rank that has both, and at each end of a pipeline.
        """
        key = has_embedding, has_head
        if key not in self._ends:
            self._ends[key] = self._count_ends(*key)
        return self._ends[key]

    def _count_ends(self, has_embedding: bool, has_head: bool) -> LayerState:
        model = self.model
        parallel = self.job.parallel
        head, embedding = (model.embedding.matrices(parallel) * 2)[:2]  # a tied one is listed once
        matrices = {*[head] * has_head, *[embedding] * has_embedding}
        vectors = sum(
            block.vector_parameters(parallel) for block in (model.embedding, *model.outer)
        )
        # PEFT trains a copy of each of the ends that it is to save, and so unties them.
        is_held = {"embed": has_embedding, "head": has_head}
        copies = head.weights * sum(is_held[end] for end in self.job.trained_ends)
        return self._state(list(matrices), vectors * has_embedding, copies)

    def _state(self, matrices: list[Matrix], vectors: float, adapters: float) -> LayerState:
        job = self.job
        parameters = vectors + _parameters(matrices)
        trained = gradients = parameters if job.is_full else adapters
        moments_each = OPTIMIZER_MOMENTS[job.optimizer]
        moments = moments_each * trained
        in_layer = [matrix for matrix in matrices if matrix.role in LAYER_ROLES]
        if job.optimizer_rank:
            # As in GaLore, the short side is projected, by a basis that has at least 16 bits.
            for matrix in in_layer:
                short, long = sorted((matrix.inputs, matrix.outputs))
                basis = short * max(2 / self.moment_bytes, 1)
                projected = job.optimizer_rank * (moments_each * long + basis)
                moments -= matrix.copies * max(moments_each * short * long - projected, 0)
        if job.is_full:
            weights = sum(matrix.weights for matrix in in_layer)
            gradients -= (1 - job.saved_rank_share) * weights
        experts = [matrix for matrix in matrices if matrix.role == "experts"]
        base_bytes = sum(map(self.precision.matrix_bytes, matrices))
        if not job.double_quant:
            packed = sum(
                matrix.weights for matrix in matrices if self.precision.of(matrix) == "nf4"
            )
            base_bytes += packed * (_SINGLE_QUANT_BITS - DTYPES["nf4"].bits) / 8
        return LayerState(
            parameters,
            job.trained_share * trained,
            job.trained_share * gradients,
            job.trained_share * moments,
            base_bytes + vectors * value_bytes(self.precision.base),
            _parameters(experts) / max(parameters, 1),
        )

    def share(self, state: LayerState, part: str) -> float:
        """Return this rank's share of a layer's `optimizer` state, `gradients` or `weights`."""
        job = self.job
        if job.zero < SHARDED_FROM[part]:
            return 1
        even_share = zero_share(state.expert_share, job.zero_group_size, job.tp, job.ep)
        return even_share * self._state_share

    def weights_bytes(self, state: LayerState) -> float:
        """Return the bytes of a layer's weights and adapters, before ZeRO."""
        return state.base_bytes + (not self.job.is_full) * state.trained * self.trained_bytes

    def optimizer_bytes(self, state: LayerState) -> float:
        """Return the bytes of a layer's master weights and moments, before ZeRO."""
        return state.trained * self.master_bytes + state.moments * self.moment_bytes

    def update_traffic_bytes(self, state: LayerState) -> float:
        """Return the bytes that a fused optimizer step moves for this rank's shard of a layer.

        It reads and writes the weights and the optimizer state. Gradients make three trips, as
        they are read for their norm too.
        """
        each_bytes = 2 * self.trained_bytes + 3 * min(self.gradient_bytes, 4)
        if not self.job.has_backward:
            each_bytes *= 4  # three perturbations, and the step
        size_bytes = 2 * self.optimizer_bytes(state) + state.trained * each_bytes
        return size_bytes * self.share(state, "optimizer")


def _parameters(matrices: list[Matrix]) -> int:
    return sum(matrix.parameters for matrix in matrices)
