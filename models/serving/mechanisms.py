"""The mechanisms that a serving design may combine. `docs/designs.md` explains how each acts.

With its defaults, each group describes an ordinary engine.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ..base.dtypes import DTYPES
from ..base.errors import InputError
from ..base.settings import OptionGroup, chosen, freeform, path, policy, ranged, toggle
from ..base.units import MOST_TOKENS, count, number, tokens
from ..hardware.edits import Hardware
from .placement import Placement
from .retention import Retention

MAX_REPLICAS = 10_000
MAX_DEGREE = 256  # of each kind of parallelism
MAX_SEQUENCES = 2**16  # in one batch
MAX_BATCHED_TOKENS = 2**20


@dataclass(frozen=True)
class CacheConfig(OptionGroup):
    """How the engine allocates, reuses and gives up its KV cache."""

    title = "KV cache"

    kv_allocation: str = chosen(
        "paged",
        ("paged", "reserved", "virtual"),
        "paged (the default), reserved (a whole context for each request) or virtual memory.",
    )
    block_tokens: int | None = ranged(
        None, tokens, "N", 1, 2**14, "Tokens in a KV block. Default: the engine's."
    )
    prefix_caching: bool | None = toggle(
        None, "Reuse the KV cache of shared prefixes. Default: the engine's.", also=("plan",)
    )
    eviction: str | Callable[..., float] = chosen(
        "lru", ("lru", "lfu"), "Eviction order of cached prefixes: lru (default) or lfu.", policy
    )
    kv_offload_gib: float | None = ranged(
        None,
        number,
        "GIB",
        0,
        10**7,
        "Each replica's prefix cache in host memory, or in --offload-tier; 0 for none.",
        also=("plan",),
    )
    preemption: str = chosen(
        "recompute",
        ("recompute", "swap"),
        "A preempted request's KV cache: recompute (the default), or swap to --offload-tier.",
    )


@dataclass(frozen=True)
class DisaggConfig(OptionGroup):
    """Prefill apart from decode: on GPUs of its own, or on its own share of each GPU's SMs."""

    title = "Disaggregated prefill"

    prefill_replicas: int = ranged(
        0, count, "N", 0, MAX_REPLICAS, "Replicas that only prefill. --replicas then only decode."
    )
    prefill_gpu: str | None = freeform(None, path, "NAME", "The prefill GPU. Default: --gpu.")
    prefill_tp: int | None = ranged(
        None, count, "N", 1, MAX_DEGREE, "The prefill pool's --tp. Default: the decode pool's."
    )
    prefill_pp: int | None = ranged(None, count, "N", 1, MAX_DEGREE, "The prefill pool's --pp.")
    prefill_ep: int | None = ranged(None, count, "N", 1, MAX_DEGREE, "The prefill pool's --ep.")
    prefill_attention_dp: int | None = ranged(
        None, count, "N", 1, MAX_DEGREE, "The prefill pool's --attention-dp."
    )
    prefill_max_num_seqs: int | None = ranged(
        None, count, "N", 1, MAX_SEQUENCES, "The prefill pool's --max-num-seqs."
    )
    prefill_max_batched_tokens: int | None = ranged(
        None, tokens, "N", 1, MAX_BATCHED_TOKENS, "The prefill pool's --max-batched-tokens."
    )
    transfer_gb_s: float | None = ranged(
        None, number, "GB_S", 1e-3, 10**5, "Each GPU's bandwidth for KV transfers between pools."
    )
    prefill_sm_share: float = ranged(
        0, number, "SHARE", 0, 0.95, "Run prefill beside decode, on this share of each GPU's SMs."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.exclude("prefill_replicas", "prefill_sm_share")
        self.require(("prefill_replicas", "prefill_sm_share"), *self.given())
        self.require(("prefill_replicas",), *sorted(self.given().keys() - {"prefill_sm_share"}))


@dataclass(frozen=True)
class Parallelism(OptionGroup):
    """How a replica's GPUs share a step, beyond the degrees of tp, pp and ep."""

    title = "Parallelism within a replica"

    attention_dp: int = ranged(
        1,
        count,
        "N",
        1,
        MAX_DEGREE,
        "Data-parallel attention ranks among the --tp GPUs.",
        also=("memory",),
    )
    expert_skew: float | None = ranged(
        None, number, "X", 1e-3, 100, "Variance of expert load over its mean squared. Default: 1."
    )
    nano_batches: int = ranged(
        1, count, "N", 1, 16, "Split each batch in N, to overlap compute, memory and communication."
    )


@dataclass(frozen=True)
class GenerationConfig(OptionGroup):
    """How requests are batched and their tokens drawn: speculation and parallel sampling."""

    title = "Batching, speculation and sampling"

    batching: str = chosen(
        "continuous", ("continuous", "static", "padded"), "continuous (default), static or padded."
    )
    draft_tokens: int = ranged(0, count, "N", 0, 16, "Speculative tokens drafted in each step.")
    acceptance: float | None = ranged(
        None, number, "SHARE", 0, 1, "The probability that a draft token is accepted."
    )
    draft_model: str | None = freeform(None, path, "MODEL", "A separate draft model.")
    draft_layers: int | None = ranged(
        None, count, "N", 0, 16, "Layers of the model's own draft head; 0 is a lookup. Default: 1."
    )
    samples: int = ranged(1, count, "N", 1, 1024, "Outputs sampled from each prompt, as vLLM's n.")
    cut_after_tokens: int | None = ranged(
        None, tokens, "N", 1, MOST_TOKENS, "Keep only one sample after this many output tokens."
    )
    cut_when_full: bool = toggle(False, "Drop a sample, instead of preempting its request.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.exclude("draft_model", "draft_layers")
        self.require(("draft_tokens",), "acceptance", "draft_model", "draft_layers")
        self.require(("acceptance",), "draft_tokens")
        self.require(("samples",), "cut_after_tokens", "cut_when_full")

    @property
    def tokens_per_step(self) -> float:
        """The expected tokens that a sequence gains in a step.

        The model's own token always counts, and a draft token if it and all before it are accepted.
        """
        return sum((self.acceptance or 0) ** place for place in range(self.draft_tokens + 1))


@dataclass(frozen=True)
class LoRAConfig(OptionGroup):
    """The size of the adapters that the traffic uses, and where the engine keeps them."""

    title = "LoRA adapters"

    adapter_rank: int = ranged(16, count, "N", 1, 1024, "Each adapter's LoRA rank. Default: 16.")
    delta_dtype: str | None = chosen(
        None, DTYPES, "Serve full fine-tunes instead, as weight deltas in this dtype."
    )
    adapter_slots: int | None = ranged(
        None, count, "N", 1, 4096, "Reserve room for N adapters, instead of using the KV pool."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.exclude("adapter_rank", "delta_dtype")
        self.exclude("adapter_slots", "delta_dtype")


@dataclass(frozen=True)
class Mechanisms(OptionGroup):
    """Every mechanism of a design. The fields' names are the sections of a scenario file."""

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
