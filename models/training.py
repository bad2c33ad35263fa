"""A training job: what is learned, how it is split, and what it does to save memory."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from ..data import FOLDER
from .blocks import Shard
from .dtypes import DTYPES
from .errors import InputError, check_choice, check_range
from .files import read_toml
from .units import MOST_TOKENS

GENERIC = "generic"
LORA_TARGETS = ("q", "k", "v", "o", "gate", "up", "down")
# Values of state for each trained parameter, and their type where the optimizer fixes it.
OPTIMIZERS: dict[str, tuple[float, str | None]] = {
    "adamw": (2, None),
    "adam": (2, None),
    "adamw8bit": (2, "int8"),
    "lion": (1, None),
    "sgd_momentum": (1, None),
    "sgd": (0, None),
    "adafactor": (0, None),  # its factored moments are a row and a column of each matrix
}
_FLOATS = ("fp32", "bf16", "fp16")
_CHOICES = {
    "train": ("full", "lora", "qlora"),
    "dtype": (*_FLOATS, "tf32", "fp8", "nvfp4"),
    "weight_dtype": DTYPES,
    "optimizer": OPTIMIZERS,
    "recompute": ("none", "selective", "full"),
    "attention": ("fused", "eager"),
    "loss": ("plain", "chunked", "fused", "fused_linear"),
    "master_weights": ("fp32", "none"),
    "optimizer_state": (*_FLOATS, "int8", "fp8"),
    "grad_dtype": _FLOATS,
    "unquantised_dtype": _FLOATS,
}


class Framework(NamedTuple):
    """`data/frameworks.toml` explains the fields."""

    name: str
    fused_ops: bool
    fused_optimizer: bool
    gradient_buffer: bool
    narrow_gradients: bool
    selective: str
    keeps_logits: bool
    holds_inputs: bool
    balances_output: bool
    master_weights: str


@cache
def frameworks() -> dict[str, Framework]:
    written = read_toml(FOLDER / "frameworks.toml")
    return {name: Framework(name, **written[GENERIC] | own) for name, own in written.items()}


@dataclass(frozen=True)
class Training:
    """`batch` is the sequences of one pass on one data-parallel rank. None means the default."""

    train: str = "full"
    context: int = 2048
    batch: int = 1
    global_batch: int | None = None
    framework: str = GENERIC
    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    virtual_stages: int = 1
    zero: int = 0
    shard_group: int | None = None
    sequence_parallel: bool = False
    dtype: str = "bf16"
    weight_dtype: str | None = None
    unquantised_dtype: str | None = None
    master_weights: str | None = None
    grad_dtype: str | None = None
    optimizer: str = "adamw"
    optimizer_state: str | None = None
    optimizer_in_backward: bool = False
    lora_rank: int = 16
    lora_targets: str = "+".join(LORA_TARGETS)
    recompute: str = "none"
    attention: str = "fused"
    loss: str = "plain"
    fused_ops: bool | None = None
    compile: bool = False
    offload: str = "none"

    def __post_init__(self) -> None:
        for key, choices in _CHOICES.items():
            check_choice(key, getattr(self, key), choices)
        check_choice("framework", self.framework, frameworks())
        for key in ("batch", "global_batch", "dp", "shard_group", "lora_rank"):
            check_range(key, getattr(self, key), 1, 10**6)
        for key in ("tp", "pp", "cp", "ep", "virtual_stages"):
            check_range(key, getattr(self, key), 1, 1024)
        check_range("context", self.context, 1, MOST_TOKENS)
        check_range("zero", self.zero, 0, 3)
        for target in self.targets:
            check_choice("lora_targets", target, LORA_TARGETS)
        for part in self.offloaded:
            check_choice("offload", part, ("none", "optimizer", "weights", "activations"))
        if self.train == "full" and DTYPES[self.weight_dtype or "bf16"].bits < 16:
            raise InputError(
                f"--train full cannot update weights stored as {self.weight_dtype}. "
                "Use --train qlora, or --dtype fp8 for low-bit compute."
            )

    @property
    def shard(self) -> Shard:
        return Shard(self.tp, self.pp, self.ep)

    @property
    def gpus(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    @property
    def targets(self) -> list[str]:
        return [
            word.removesuffix("_proj") for word in self.lora_targets.replace(",", "+").split("+")
        ]

    @property
    def offloaded(self) -> list[str]:
        return self.offload.replace(",", "+").split("+")
