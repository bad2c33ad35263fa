"""A training job: what is learned, how it is split, and what it does to save memory."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from ...data import FOLDER
from ..base.dtypes import DTYPES, LAYER_ROLES
from ..base.errors import InputError, check_choice, check_range
from ..base.settings import OptionGroup, chosen, freeform, ranged, switch, text, word
from ..base.units import MOST_TOKENS, count, counts, number
from ..files import read_toml
from ..llm.blocks import Block, Matrix, ParallelConfig

MAX_MICRO_BATCH = 10**6  # sequences in one pass
GENERIC = "generic"
LORA_TARGETS = ("q", "k", "v", "o", "gate", "up", "down")
OFFLOAD_PARTS = ("optimizer", "weights", "gradients", "activations")
OFFLOAD_TIERS = ("host", "cxl", "nvme")
# Values of state for each trained parameter, and their type where the optimizer fixes it.
OPTIMIZERS: dict[str, tuple[float, str | None]] = {
    "adamw": (2, None),
    "adam": (2, None),
    "adamw8bit": (2, "int8"),
    "paged_adamw": (2, None),  # its state lies on the host, and is updated on the GPU
    "lion": (1, None),
    "sgd_momentum": (1, None),
    "sgd": (0, None),
    "adafactor": (0, None),  # its factored moments are a row and a column of each matrix
    "forward_only": (0, None),  # two passes with perturbed weights estimate the gradient
}
_FLOATS = ("fp32", "bf16", "fp16")
_LOSSES = ("plain", "fused", "chunked", "fused_linear", "contrastive", "contrastive_tiled")


class Framework(NamedTuple):
    """`data/frameworks.toml` explains the fields."""

    name: str
    fused_ops: bool
    fused_optimizer: bool
    gradient_buffer: bool
    narrow_gradients: bool
    narrow_inputs: bool
    weighs_early: bool
    bucket_values: float
    selective: str
    keeps_logits: bool
    holds_inputs: bool
    balances_output: bool
    master_weights: str
    regathers: bool
    older_attention: bool
    overlaps: str
    reduces_wide: bool
    hides_input_gradient: bool
    scatters_handover: bool
    splits: list[str]
    zeros: list[int]
    widens_gradients: bool
    overlaps_swaps: bool
    shards_master: bool
    least_master: str
    offloads_with: dict[str, list[str]]
    offloads: list[str]
    offloads_beyond_host: bool
    has_rules: bool
    defaults: dict[str, object]


@cache
def frameworks() -> dict[str, Framework]:
    written = read_toml(FOLDER / "frameworks.toml")
    return {name: Framework(name, **written[GENERIC] | own) for name, own in written.items()}


def offload_tiers(offload: str) -> dict[str, str]:
    """Return the tier of each part that an `--offload` value names."""
    words = [name.partition(":") for name in offload.replace(",", "+").split("+")]
    return {part: tier or "host" for part, _, tier in words if part != "none"}


def _lower(key: str, given: object) -> str:
    return text(key, given).lower()


@dataclass(frozen=True)
class Training(OptionGroup):
    """`batch` is the sequences of one pass on one data-parallel rank. None means the default.

    Make a user's job with `training_job`, which adds its framework's defaults.
    """

    train: str = "full"
    context: int = 2048
    batch: int = 1
    tp: int = 1
    pp: int = 1
    ep: int = 1
    weight_dtype: str | None = None
    global_batch: int | None = ranged(
        None, count, "N", 1, 10**8, "Sequences in a step, over all ranks and passes."
    )
    framework: str = chosen(
        GENERIC, frameworks(), "megatron, torchtitan, deepspeed, transformers and others.", _lower
    )
    patched: bool = freeform(
        False, switch, None, "The framework is modified or older, so its limits do not apply."
    )
    dp: int = ranged(1, count, "N", 1, 10**6, "Data-parallel ranks.")
    cp: int = ranged(1, count, "N", 1, 1024, "Context-parallel ranks.")
    cp_exchange: str = chosen("ring", ("ring", "all_to_all"), "ring or all_to_all.")
    virtual_stages: int = ranged(1, count, "N", 1, 1024, "Interleaved chunks on each stage.")
    schedule: str = chosen("1f1b", ("1f1b", "gpipe"), "1f1b or gpipe.")
    stage_layers: tuple[int, ...] = freeform(
        (), counts, "LIST", "Each chunk's layers, like 7,8,8,7."
    )
    zero: int = ranged(0, count, "STAGE", 0, 3, "0 to 3; FSDP's full sharding is 3.")
    shard_group: int | None = ranged(
        None, count, "N", 1, 10**6, "GPUs that share the states, if fewer than --dp."
    )
    sequence_parallel: bool = freeform(False, switch, None, "Split norms over the --tp GPUs too.")
    tp_overlap: bool = freeform(False, switch, None, "Overlap their collectives with products.")
    expert_imbalance: float = ranged(
        1, number, "RATIO", 1, 100, "The busiest rank's tokens over the mean, under --ep: 1."
    )
    dtype: str = chosen("bf16", (*_FLOATS, "tf32", "fp8", "nvfp4"), "The compute type: bf16.")
    fp8_recipe: str = chosen(
        "tensorwise", ("tensorwise", "rowwise", "mxfp8"), "tensorwise, rowwise or mxfp8."
    )
    unquantised_dtype: str | None = chosen(
        None, _FLOATS, "Of the layers that QLoRA leaves as they are."
    )
    master_weights: str | None = chosen(
        None, (*_FLOATS, "none"), "fp32, bf16, fp16, or none for pure 16-bit training."
    )
    quantised_experts: bool = freeform(
        False, switch, None, "The trainer quantises experts too, which bitsandbytes does not."
    )
    grad_dtype: str | None = chosen(None, _FLOATS, "Of the summed gradients.")
    optimizer: str = chosen(
        "adamw", OPTIMIZERS, "adamw, adamw8bit, paged_adamw, lion, sgd, forward_only and others."
    )
    optimizer_state: str | None = chosen(
        None, (*_FLOATS, "int8", "fp8"), "The type of its moments."
    )
    optimizer_rank: int | None = ranged(
        None, count, "N", 1, 2**16, "Keep each matrix's moments at this rank."
    )
    trained_share: float = ranged(
        1, number, "SHARE", 1e-6, 1, "Only this share has gradients and state at a time."
    )
    optimizer_in_backward: bool = freeform(
        False, switch, None, "Update each layer as its gradient arrives."
    )
    lora_rank: int = ranged(16, count, "N", 1, 10**6, "By default 16.")
    lora_targets: str = freeform(
        "+".join(LORA_TARGETS), word, "LIST", "Like q+v; by default all products."
    )
    adapter_sharing: float = ranged(
        1, number, "N", 1, 10**4, "So many layers draw on the same adapter weights."
    )
    factor_rank: int | None = ranged(
        None, count, "N", 1, 2**16, "Keep each layer's matrices as two factors of this rank."
    )
    recompute: str = chosen(
        "none", ("none", "selective", "full", "sqrt"), "none, selective, full or sqrt."
    )
    saved_rank_share: float = ranged(
        1, number, "SHARE", 1e-3, 1, "Products' inputs are saved at this share of their width."
    )
    local_losses: int = ranged(
        1, count, "N", 1, 1024, "Cut the layers into so many blocks, each with its own loss."
    )
    attention: str = chosen("fused", ("fused", "eager"), "fused or eager.")
    dropout: bool | None = freeform(None, switch, None, "Layers use dropout, and save its masks.")
    loss: str = chosen("plain", _LOSSES, f"{', '.join(_LOSSES)}.")
    fused_ops: bool | None = freeform(
        None, switch, None, "Norms and activations are fused kernels."
    )
    compile: bool = freeform(False, switch, None, "The model is compiled.")
    offload: str = freeform(
        "none", word, "PARTS", "Like optimizer:nvme+weights+gradients+activations:cxl."
    )
    swapped_share: float = ranged(
        1, number, "SHARE", 0, 1, "Of offloaded activations; the rest is recomputed."
    )
    gpu_update_share: float = ranged(
        0, number, "SHARE", 0, 1, "Of an offloaded optimizer, the share that the GPU updates."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("train", self.train, ("full", "lora", "qlora", "dora"))
        check_choice("weight_dtype", self.weight_dtype, DTYPES)
        check_range("batch", self.batch, 1, MAX_MICRO_BATCH)
        check_range("context", self.context, 1, MOST_TOKENS)
        for key in ("tp", "pp", "ep"):
            check_range(key, getattr(self, key), 1, 1024)
        for target in self.lora_modules:
            check_choice("lora_targets", target, LORA_TARGETS)
        for part, tier in self.offloaded.items():
            check_choice("offload", part, OFFLOAD_PARTS)
            check_choice("offload", tier, OFFLOAD_TIERS)
        if self.train == "full" and DTYPES[self.weight_dtype or "bf16"].bits < 16:
            raise InputError(
                f"Full training cannot update weights stored as {self.weight_dtype}. "
                "Train with qlora, or use --dtype fp8 for low-bit compute."
            )
        self._check_pairs()

    def _check_pairs(self) -> None:
        offloaded, is_whole = self.offloaded, self.train == "full"
        faults = {
            "--factor-rank and --optimizer-rank are for full training": not is_whole
            and (self.factor_rank or self.optimizer_rank),
            "--adapter-sharing, --lora-rank and --lora-targets are for adapters": is_whole
            and (self.adapter_sharing, self.lora_rank, self.lora_modules)
            != (1, 16, [*LORA_TARGETS]),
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
        if fault := next((words for words, is_wrong in faults.items() if is_wrong), None):
            raise InputError(f"{fault}. Change one, or drop it.")

    @property
    def parallel(self) -> ParallelConfig:
        return ParallelConfig(self.tp, self.pp, self.ep)

    @property
    def gpus(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    @property
    def passes(self) -> int:
        """Micro-batches in a step, on each pipeline."""
        return max(1, self.global_batch // (self.batch * self.dp)) if self.global_batch else self.pp

    @property
    def zero_group_size(self) -> int:
        """The GPUs that ZeRO shards over."""
        return self.shard_group or self.dp * self.cp

    @property
    def has_backward(self) -> bool:
        return self.optimizer != "forward_only"

    @property
    def is_contrastive(self) -> bool:
        return self.loss.startswith("contrastive")

    @property
    def has_chunked_loss(self) -> bool:
        return self.loss in ("chunked", "fused_linear")

    @property
    def has_narrow_gathers(self) -> bool:
        """With one scale for a whole tensor, it can be cast before it is gathered."""
        return self.dtype == "fp8" and self.fp8_recipe == "tensorwise"

    @property
    def has_fused_ops(self) -> bool:
        usual = frameworks()[self.framework].fused_ops
        return self.compile or (usual if self.fused_ops is None else self.fused_ops)

    @property
    def lora_modules(self) -> list[str]:
        words = self.lora_targets.replace(",", "+").split("+")
        return [name.removesuffix("_proj") for name in words]

    @cached_property
    def offloaded(self) -> dict[str, str]:
        """The tier of each part that lies outside the GPU."""
        paged = {"optimizer": "host"} if self.optimizer == "paged_adamw" else {}
        return paged | offload_tiers(self.offload)

    @property
    def updates_on_cpu(self) -> bool:
        """Whether the optimizer is offloaded with its update. A paged one updates on the GPU."""
        return "optimizer" in self.offloaded and self.optimizer != "paged_adamw"

    @property
    def overlaps_swaps(self) -> bool:
        """Whether offloaded activations move while the GPU computes."""
        return self.patched or frameworks()[self.framework].overlaps_swaps

    def matrices(self, block: Block) -> list[Matrix]:
        """One GPU's, as they are trained."""
        found, rank = [], self.factor_rank
        for own in block.matrices(self.parallel):
            if rank and own.role in LAYER_ROLES and rank < min(own.inputs, own.outputs) / 2:
                is_gated = own.name.endswith("_up") and getattr(block, "gated", False)
                fused = 3 if own.name == "qkv" else 1 + is_gated  # each has factors of its own
                found += [own._replace(outputs=fused * rank, bias=False), own._replace(inputs=rank)]
            else:
                found.append(own)
        return found
