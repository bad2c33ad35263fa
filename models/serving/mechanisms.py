"""The mechanisms that a serving design may combine. `docs/designs.md` explains how each acts."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from ..base.dtypes import DTYPES
from ..base.errors import InputError
from ..base.settings import OptionGroup, chosen, freeform, policy, ranged, switch, text
from ..base.units import count, number, tokens
from ..hardware.edits import Hardware
from .placement import OFFLOADS, Placement
from .retention import Retention

MAX_REPLICAS = 10_000
MOST_SEQUENCES = 2**16
MOST_BATCHED_TOKENS = 2**20


@dataclass(frozen=True)
class CacheConfig(OptionGroup):
    kv_allocation: str = chosen(
        "paged", ("paged", "reserved", "virtual"), "paged, reserved (a whole context) or virtual."
    )
    block_tokens: int | None = ranged(None, tokens, "N", 1, 2**14, "The tokens of one page.")
    prefix_caching: bool | None = freeform(
        None, switch, None, "Reuse shared prefixes. By default as the engine does."
    )
    eviction: str | Callable[[Any], float] = chosen(
        "lru", ("lru", "lfu"), "Which cached prefix goes first: lru or lfu.", policy
    )
    kv_offload_gib: float | None = ranged(
        None, number, "GIB", 0, 10**7, "A replica's prefix cache in --offload-tier."
    )
    preemption: str = chosen(
        "recompute", ("recompute", "swap"), "recompute, or swap to --offload-tier."
    )


@dataclass(frozen=True)
class DisaggConfig(OptionGroup):
    """Prefill apart from decode: on GPUs of its own, or on its own share of each GPU."""

    prefill_replicas: int = ranged(
        0, count, "N", 0, MAX_REPLICAS, "Replicas that only prefill; the others then decode."
    )
    prefill_gpu: str | None = freeform(None, text, "NAME", "Their GPU; by default --gpu.")
    prefill_tp: int | None = ranged(None, count, "N", 1, 256, "Their GPUs; by default --tp.")
    prefill_pp: int | None = ranged(None, count, "N", 1, 256, "Their pipeline stages.")
    prefill_ep: int | None = ranged(None, count, "N", 1, 256, "Their --ep.")
    prefill_attention_dp: int | None = ranged(None, count, "N", 1, 256, "Their --attention-dp.")
    prefill_max_num_seqs: int | None = ranged(
        None, count, "N", 1, MOST_SEQUENCES, "Their --max-num-seqs."
    )
    prefill_max_batched_tokens: int | None = ranged(
        None, tokens, "N", 1, MOST_BATCHED_TOKENS, "Their --max-batched-tokens."
    )
    transfer_gb_s: float | None = ranged(
        None, number, "GB_S", 1e-3, 10**5, "Each GPU's link between the pools."
    )
    prefill_sm_share: float = ranged(
        0, number, "SHARE", 0, 0.95, "Run prefill beside decode, on this share of the SMs."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.exclude("prefill_replicas", "prefill_sm_share")
        self.require(("prefill_replicas", "prefill_sm_share"), *self.given())
        self.require(("prefill_replicas",), *sorted(self.given().keys() - {"prefill_sm_share"}))


@dataclass(frozen=True)
class Parallelism(OptionGroup):
    attention_dp: int = ranged(
        1, count, "N", 1, 256, "Data-parallel attention ranks among the --tp GPUs."
    )
    expert_skew: float | None = ranged(
        None,
        number,
        "X",
        1e-3,
        100,
        "The variance of experts' popularity over its mean squared: 1.",
    )
    nano_batches: int = ranged(
        1, count, "N", 1, 16, "Split a step in N, to overlap compute, memory and links."
    )


@dataclass(frozen=True)
class GenerationConfig(OptionGroup):
    batching: str = chosen(
        "continuous", ("continuous", "static", "padded"), "continuous, static or padded."
    )
    draft_tokens: int = ranged(0, count, "N", 0, 16, "Speculate this many tokens a step.")
    acceptance: float | None = ranged(
        None, number, "SHARE", 0, 1, "The chance that a draft token is accepted."
    )
    draft_model: str | None = freeform(None, text, "MODEL", "The model that drafts.")
    draft_layers: int | None = ranged(
        None, count, "N", 0, 16, "Or a head of this many of the model's layers: 1. 0 is a lookup."
    )
    samples: int = ranged(1, count, "N", 1, 1024, "Answers to each prompt, which they share.")
    cut_after_tokens: int | None = ranged(
        None, tokens, "N", 1, 2**24, "Keep one sample after this many tokens."
    )
    cut_when_full: bool = freeform(False, switch, None, "Drop a sample instead of preempting.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.exclude("draft_model", "draft_layers")
        self.require(("draft_tokens",), "acceptance", "draft_model", "draft_layers")
        self.require(("acceptance",), "draft_tokens")
        self.require(("samples",), "cut_after_tokens", "cut_when_full")

    @property
    def tokens_per_step(self) -> float:
        """Expected: the model's own token, and each draft token if all before it were accepted."""
        return sum((self.acceptance or 0) ** place for place in range(self.draft_tokens + 1))


@dataclass(frozen=True)
class LoRAConfig(OptionGroup):
    """What each of the traffic's adapters is."""

    adapter_rank: int = ranged(16, count, "N", 1, 1024, "The LoRA rank of each adapter: 16.")
    delta_dtype: str | None = chosen(
        None, DTYPES, "Or each is a whole fine-tune, kept as a difference in this type."
    )
    adapter_slots: int | None = ranged(
        None, count, "N", 1, 4096, "Set room aside for N adapters, instead of paging them in."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.exclude("adapter_rank", "delta_dtype")
        self.exclude("adapter_slots", "delta_dtype")


@dataclass(frozen=True)
class Mechanisms:
    cache: CacheConfig = CacheConfig()
    retention: Retention = Retention()
    placement: Placement = Placement()
    phases: DisaggConfig = DisaggConfig()
    parallelism: Parallelism = Parallelism()
    generation: GenerationConfig = GenerationConfig()
    variants: LoRAConfig = LoRAConfig()
    hardware: Hardware = Hardware()

    def __post_init__(self) -> None:
        if self.phases.prefill_sm_share and self.generation.batching != "continuous":
            raise InputError(
                "--prefill-sm-share needs continuous batching. Drop it, or --batching."
            )


GROUPS = tuple(type(each.default) for each in fields(Mechanisms))
# The settings that change what a GPU holds for a given batch.
SIZING = (
    *("kv_budget_tokens", "kv_budget_share", "kv_pyramid", "kv_window"),
    *(*OFFLOADS, "offload_unit", "prefetch_depth", "attention_dp"),
)
