"""A training job: what is learned, how it is parallelised, and what it does to save memory."""

from functools import cache, cached_property, partial
from typing import NamedTuple

from ..base.dtypes import DTYPES, LAYER_ROLES
from ..base.errors import InputError, check_choice
from ..base.settings import OptionGroup, chosen, freeform, ranged, text, toggle, word
from ..base.shipped import shipped_toml
from ..base.units import MOST_TOKENS, count, counts, number, tokens
from ..llm.blocks import Block, Matrix, ParallelConfig
from .spellings import LORA_TARGETS, end_names, joined_words, module_names, optimizer_name

MAX_MICRO_BATCH = 10**6  # sequences
GENERIC = "generic"  # the framework that stands for plain PyTorch
OBJECTIVES = ("sft", "dpo", "grpo")
# The ZeRO stage from which each part of the model's state is sharded (Rajbhandari et al., 2020).
SHARDED_FROM = {"optimizer": 1, "gradients": 2, "weights": 3}
OFFLOAD_PARTS = ("optimizer", "weights", "gradients", "activations")
OFFLOAD_TIERS = ("host", "cxl", "nvme")
# The moments that an optimizer keeps for each trained parameter.
OPTIMIZER_MOMENTS = {
    "adamw": 2,
    "adam": 2,
    "adamw8bit": 2,
    "paged_adamw": 2,  # its state lies on the host, and is updated on the GPU
    "lion": 1,
    "sgd_momentum": 1,
    "sgd": 0,
    "adafactor": 0,  # its factored moments are just a row and a column of each matrix
    "forward_only": 0,  # two forward passes with perturbed weights estimate the gradient
}
_FLOATS = ("fp32", "bf16", "fp16")
_CHUNKED_LOSSES = ("chunked", "fused_linear", "tiled")
_LOSSES = ("plain", "fused", *_CHUNKED_LOSSES, "contrastive", "contrastive_tiled")
# Declares into how many parts something is cut. By default it stays whole.
_parts = partial(ranged, 1, count, "N", 1, 1024)


class Framework(NamedTuple):
    """How one training framework behaves. `data/frameworks.toml` explains each field."""

    name: str
    relative_defaults: dict[str, dict[str, object]]
    relative_hints: dict[str, str]
    fused_ops: bool
    fused_optimizer: bool
    older_attention: bool
    hugging_face_models: bool
    selective: str
    has_fixed_length: bool
    stops_recomputing: bool
    repeats_kv: bool
    fuses_qkv: bool
    keeps_logits: bool
    logit_bytes: dict[str, float]
    peft_adapters: bool
    holds_layer_inputs: bool
    saves_low_bit_inputs: bool
    applies_routing_early: bool
    master_weights: str
    shards_master: bool
    sharded_master_dtype: str
    gradient_buffer: bool
    keeps_16_bit_gradients: bool
    upcasts_gradients: bool
    accumulates_in_fp32: bool
    overlaps: str
    zero2_regathers: bool
    reduces_in_fp32: bool
    bucket_values: float
    gathers_modules: bool
    overlaps_input_gradient: bool
    scatters_stage_outputs: bool
    balances_output: bool
    overlaps_swaps: bool
    offloads_with: dict[str, list[str]]
    offloads: list[str]
    offloads_beyond_host: bool
    parallelisms: list[str]
    zero_stages: list[int]
    has_rules: bool
    defaults: dict[str, object]


@cache
def frameworks() -> dict[str, Framework]:
    """Return the shipped frameworks by name. A name with no row of its own has its relative's."""
    tables = shipped_toml("frameworks.toml")
    own: dict[str, Framework] = {}
    relatives: dict[str, Framework] = {}
    for name, table in tables.items():
        traits = tables[GENERIC] | table
        del traits["stands_for"]
        own[name] = Framework(name, **traits)
        relatives |= dict.fromkeys(table.get("stands_for", ()), own[name])
    return own | relatives | own


def offload_tiers(offload: str) -> dict[str, str]:
    """Return the tier of each part that an `--offload` value names."""
    pairs = (name.partition(":") for name in joined_words(offload))
    return {part: tier or "host" for part, _, tier in pairs if part != "none"}


def fused_projections(block: Block, matrix: Matrix) -> int:
    """Return how many projections a matrix holds: q, k and v, or a gate and an up, or one."""
    is_gated = matrix.name.endswith("_up") and getattr(block, "gated", False)
    return 3 if matrix.name == "qkv" else 1 + is_gated


def _lower(key: str, given: object) -> str:
    return text(key, given).lower().replace("_", "-")


class Training(OptionGroup):
    """The options of one training job. None leaves a choice to the framework.

    Make a user's job with `training_job`, which adds its framework's defaults.
    """

    title = "Training job"

    train: str = chosen(
        "full", ("full", "lora", "qlora", "dora"), "What is trained: full, lora, qlora or dora."
    )
    context: int = ranged(2048, tokens, "N", 1, MOST_TOKENS, "Tokens in a sequence.")
    batch: int = ranged(1, count, "N", 1, MAX_MICRO_BATCH, "Sequences in a micro-batch.")
    objective: str = chosen(
        "sft", OBJECTIVES, "The loss: sft; dpo, whose batches count pairs; or grpo.", _lower
    )
    reference: str | None = chosen(
        None,
        ("copy", "offloaded", "base", "none"),
        "The reference model of dpo or grpo: a copy, an offloaded copy, the base with its adapters "
        "switched off, or none.",
    )
    completion_tokens: int | None = ranged(
        None, tokens, "N", 1, MOST_TOKENS, "Under grpo, the most tokens generated for a sequence."
    )
    tp: int = _parts("Tensor-parallel ranks.")
    pp: int = _parts("Pipeline-parallel stages.")
    ep: int = _parts("Expert-parallel ranks, among those of a stage.")
    weight_dtype: str | None = chosen(None, DTYPES, "The type in which weights are stored.")
    global_batch: int | None = ranged(
        None, count, "N", 1, 10**8, "Sequences in a step, over all ranks and micro-batches."
    )
    framework: str = chosen(
        GENERIC, frameworks(), "megatron, torchtitan, deepspeed, trl, axolotl and others.", _lower
    )
    patched: bool = toggle(False, "The framework is modified or older, so its limits do not apply.")
    dp: int = ranged(1, count, "N", 1, 10**6, "Data-parallel ranks.")
    cp: int = _parts("Context-parallel ranks.")
    cp_exchange: str = chosen(
        "ring", ("ring", "all_to_all"), "How --cp ranks communicate: ring or all_to_all."
    )
    virtual_stages: int = _parts("Interleaved model chunks on each pipeline stage.")
    schedule: str = chosen("1f1b", ("1f1b", "gpipe"), "The pipeline schedule: 1f1b or gpipe.")
    stage_layers: tuple[int, ...] = freeform(
        (), counts, "LIST", "The layers of each pipeline chunk, like 7,8,8,7."
    )
    zero: int = ranged(0, count, "STAGE", 0, 3, "The ZeRO stage; FSDP's full sharding is 3.")
    shard_group: int | None = ranged(
        None, count, "N", 1, 10**6, "Ranks that ZeRO shards over, if fewer than --dp."
    )
    sequence_parallel: bool = toggle(False, "Split norms over the --tp GPUs too.")
    tp_overlap: bool = toggle(False, "Overlap the --tp collectives with GEMMs.")
    expert_imbalance: float = ranged(
        1, number, "RATIO", 1, 100, "The busiest rank's tokens over the mean, under --ep: 1."
    )
    dtype: str = chosen("bf16", (*_FLOATS, "tf32", "fp8", "nvfp4"), "The compute type: bf16.")
    autocast: bool = toggle(True, "16-bit compute runs under torch.autocast. Default: on.")
    fp8_recipe: str = chosen(
        "tensorwise", ("tensorwise", "rowwise", "mxfp8"), "Scaling: tensorwise, rowwise or mxfp8."
    )
    unquantised_dtype: str | None = chosen(
        None, _FLOATS, "The type of the layers that QLoRA does not quantise."
    )
    master_weights: str | None = chosen(
        None, (*_FLOATS, "none"), "The master copy: fp32, bf16, fp16, or none for pure 16-bit."
    )
    quantised_experts: bool = toggle(
        False, "The trainer quantises experts too, which bitsandbytes does not."
    )
    double_quant: bool = toggle(True, "bitsandbytes quantises the scales of nf4 too. Default: on.")
    grad_dtype: str | None = chosen(None, _FLOATS, "The type in which gradients accumulate.")
    optimizer: str = chosen(
        "adamw",
        OPTIMIZER_MOMENTS,
        "adamw, adamw8bit, lion, sgd, forward_only, or a name such as paged_adamw_8bit.",
        optimizer_name,
    )
    fused_optimizer: bool | None = toggle(
        None, "The update needs no copy of the optimizer's state."
    )
    optimizer_state: str | None = chosen(
        None, (*_FLOATS, "int8", "fp8", "int4"), "The type of the optimizer's moments."
    )
    optimizer_rank: int | None = ranged(
        None, count, "N", 1, 2**16, "Keep each matrix's moments at this rank."
    )
    trained_share: float = ranged(
        1, number, "SHARE", 1e-6, 1, "The share of the weights that has gradients and state."
    )
    optimizer_in_backward: bool = toggle(False, "Update each layer as its gradient arrives.")
    lora_rank: int = ranged(16, count, "N", 1, 10**6, "The adapters' rank: 16.")
    lora_targets: str = freeform(
        "+".join(LORA_TARGETS),
        module_names,
        "LIST",
        "Projections with adapters, like q+v: all-linear.",
    )
    trained_modules: str | None = chosen(
        None,
        ("embed", "head", "embed+head"),
        "Train a full copy of these beside the adapters: embed, head or embed+head.",
        end_names,
    )
    lora_dropout: float = ranged(0, number, "SHARE", 0, 1, "The dropout on adapters' inputs: 0.")
    adapter_sharing: float = ranged(
        1, number, "N", 1, 10**4, "How many layers share the same adapter weights."
    )
    factor_rank: int | None = ranged(
        None, count, "N", 1, 2**16, "Keep each layer's matrices as two factors of this rank."
    )
    recompute: str = chosen(
        "none",
        ("none", "selective", "full", "sqrt"),
        "Activation recomputation: none, selective, full or sqrt.",
    )
    saved_rank_share: float = ranged(
        1, number, "SHARE", 1e-3, 1, "Save the inputs of GEMMs at this share of their width."
    )
    local_losses: int = _parts("Cut the layers into so many blocks, each with its own loss.")
    attention: str = chosen("fused", ("fused", "eager"), "The attention kernel: fused or eager.")
    dropout: bool | None = toggle(None, "Layers use dropout, and save its masks.")
    padded: bool | None = toggle(
        None, "A micro-batch holds padding, for which PyTorch's fused attention takes a dense mask."
    )
    loss: str = chosen("plain", _LOSSES, f"The loss kernel: {', '.join(_LOSSES)}.")
    fused_ops: bool | None = toggle(None, "Norms and activations are fused kernels.")
    fused_adapters: bool = toggle(False, "Adapters run as fused kernels, as in Unsloth.")
    looped_experts: bool = toggle(False, "A Python loop runs the experts, as in Transformers 4.")
    compile: bool = toggle(False, "The model runs under torch.compile.")
    use_cpu: bool = toggle(False, "Count what the CPU's kernels keep, to check a run with no GPU.")
    offload: str = freeform(
        "none", word, "PARTS", "What leaves the GPU, like optimizer:nvme+weights+activations:cxl."
    )
    loads_whole: bool | None = toggle(
        None, "Each GPU loads the whole model before it is sharded, as without ZeRO 3's zero.Init."
    )
    swapped_share: float = ranged(
        1, number, "SHARE", 0, 1, "The share of activations to offload; the rest is recomputed."
    )
    gpu_update_share: float = ranged(
        0, number, "SHARE", 0, 1, "The share of an offloaded optimizer that the GPU updates."
    )

    def check(self) -> None:
        offloaded = self.offloaded
        for part, tier in offloaded.items():
            check_choice("offload", part, OFFLOAD_PARTS)
            check_choice("offload", tier, OFFLOAD_TIERS)
        if self.is_full and DTYPES[self.weight_dtype or "bf16"].bits < 16:
            raise InputError(
                f"Full training cannot update weights stored as {self.weight_dtype}. "
                "Train with qlora, or use --dtype fp8 for low-bit compute."
            )
        adapters = (self.adapter_sharing, self.lora_rank, *self.lora_modules)
        conflicts = {
            "--factor-rank and --optimizer-rank are for full training": not self.is_full
            and (self.factor_rank or self.optimizer_rank),
            "--adapter-sharing, --lora-rank and --lora-targets are for adapters": self.is_full
            and adapters != (1, 16, *LORA_TARGETS),
            "--trained-modules is for adapters": self.is_full and self.trained_modules,
            "--reference is for --objective dpo or grpo": self.objective == "sft"
            and self.reference,
            "--reference base needs adapters to switch off": self.is_full
            and self.reference == "base",
            "--completion-tokens is for --objective grpo": self.objective != "grpo"
            and self.completion_tokens,
            "--swapped-share needs activations in --offload": self.swapped_share < 1
            and "activations" not in offloaded,
            "--gpu-update-share needs optimizer in --offload": self.gpu_update_share
            and "optimizer" not in offloaded,
            "Offloaded gradients need optimizer in --offload too": "gradients" in offloaded
            and "optimizer" not in offloaded,
            "--virtual-stages needs --pp, with the 1f1b schedule": self.virtual_stages > 1
            and (self.pp == 1 or self.schedule == "gpipe"),
            "--local-losses, forward_only and contrastive losses need --pp 1": self.pp > 1
            and (self.local_losses > 1 or not self.has_backward or self.is_contrastive),
        }
        for message, is_conflict in conflicts.items():
            if is_conflict:
                raise InputError(f"{message}. Change one, or drop it.")

    @property
    def traits(self) -> Framework:
        """How the job's framework behaves."""
        return frameworks()[self.framework]

    @property
    def parallel(self) -> ParallelConfig:
        """How the model's weights are split."""
        return ParallelConfig(self.tp, self.pp, self.ep)

    @property
    def gpus(self) -> int:
        """The world size."""
        return self.dp * self.tp * self.pp * self.cp

    @property
    def micro_batches(self) -> int:
        """The micro-batches of a step on each data-parallel rank, by default one a stage."""
        return max(1, self.global_batch // (self.batch * self.dp)) if self.global_batch else self.pp

    @property
    def step_examples(self) -> int:
        """The sequences, pairs or completions of a step, over all ranks."""
        return self.global_batch or self.micro_batches * self.batch * self.dp

    @property
    def example_sequences(self) -> int:
        """The sequences of one example in a batch: under DPO, the chosen and the rejected one."""
        return 2 if self.objective == "dpo" else 1

    @property
    def reference_model(self) -> str:
        """What gives the reference log-probabilities, as a value of `reference`."""
        if self.objective == "sft":
            return "none"
        return self.reference or ("copy" if self.is_full else "base")

    @property
    def micro_batch_tokens(self) -> float:
        """The tokens of a micro-batch on one GPU."""
        return self.batch * self.example_sequences * self.context / self.cp

    @property
    def data_ranks(self) -> int:
        """The ranks that train the same weights: the data-parallel and context-parallel ones."""
        return self.dp * self.cp

    @property
    def zero_group_size(self) -> int:
        """The ranks that ZeRO shards over."""
        return self.shard_group or self.data_ranks

    @property
    def expert_tp(self) -> int:
        """The ranks that split one expert's width."""
        return max(self.tp // self.ep, 1)

    @property
    def sequence_shards(self) -> int:
        """The ranks over which sequence parallelism splits the residual stream."""
        return self.tp if self.sequence_parallel else 1

    @property
    def compute_bytes(self) -> int:
        """The bytes of a value in the passes. Low-bit training casts only the GEMMs' operands."""
        return 4 if self.dtype in ("fp32", "tf32") else 2

    @property
    def is_full(self) -> bool:
        """Whether the model's own weights are trained, and not adapters."""
        return self.train == "full"

    @property
    def has_backward(self) -> bool:
        """Whether gradients come from backpropagation."""
        return self.optimizer != "forward_only"

    @property
    def is_contrastive(self) -> bool:
        """Whether the loss compares each sequence with all the others of the step."""
        return self.loss.startswith("contrastive")

    @property
    def has_chunked_loss(self) -> bool:
        """Whether the loss is computed in chunks, so that the whole logits never exist."""
        return self.loss in _CHUNKED_LOSSES

    @property
    def gathers_in_fp8(self) -> bool:
        """Whether a tensor is cast to fp8 before its all-gather, which needs a single scale."""
        return self.dtype == "fp8" and self.fp8_recipe == "tensorwise"

    @property
    def has_fused_ops(self) -> bool:
        """Whether norms and activation functions run as fused kernels."""
        return self.compile or (self.traits.fused_ops if self.fused_ops is None else self.fused_ops)

    @property
    def has_fused_optimizer(self) -> bool:
        """Whether the update runs in place. Those of bitsandbytes always do."""
        if self.optimizer in ("adamw8bit", "paged_adamw"):
            return True
        return self.traits.fused_optimizer if self.fused_optimizer is None else self.fused_optimizer

    @property
    def lora_modules(self) -> list[str]:
        """The projections that have adapters, named as in `LORA_TARGETS`."""
        return self.lora_targets.split("+")

    @property
    def trained_ends(self) -> list[str]:
        """Those of the embedding and the output layer that are trained beside adapters."""
        return self.trained_modules.split("+") if self.trained_modules else []

    @cached_property
    def offloaded(self) -> dict[str, str]:
        """The tier of each part that lies outside the GPU."""
        paged = {"optimizer": "host"} if self.optimizer == "paged_adamw" else {}
        return paged | offload_tiers(self.offload)

    @property
    def updates_on_cpu(self) -> bool:
        """Whether the optimizer is offloaded with its update. A paged one updates on the GPU."""
        return "optimizer" in self.offloaded and self.optimizer != "paged_adamw"

    def matrices(self, block: Block) -> list[Matrix]:
        """Return one GPU's matrices of a block, where `factor_rank` makes each of them two."""
        rank = self.factor_rank
        matrices = []
        for matrix in block.matrices(self.parallel):
            short_side = min(matrix.inputs, matrix.outputs)
            if rank and rank < short_side / 2 and matrix.role in LAYER_ROLES:
                # Each of the projections that are fused in this matrix has factors of its own.
                projections = fused_projections(block, matrix)
                matrices.append(matrix._replace(outputs=projections * rank, bias=False))
                matrices.append(matrix._replace(inputs=rank))
            else:
                matrices.append(matrix)
        return matrices
