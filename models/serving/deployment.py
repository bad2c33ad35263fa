"""The serving design under test, as the user gives it. `resolve.py` fills in its defaults."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from ..base.dtypes import DTYPES, KV_DTYPES, Precision
from ..base.errors import InputError, check_range
from ..base.settings import (
    OptionGroup,
    chosen,
    freeform,
    path,
    policy,
    ranged,
    text,
    toggle,
    with_options,
)
from ..base.units import MOST_TOKENS, count, megahertz, number, tokens, watts
from ..ggml.backends import BACKENDS
from ..ggml.mixes import as_gguf
from ..hardware.edits import Hardware
from ..llm.architecture import Architecture
from ..llm.blocks import SINGLE_GPU, ParallelConfig
from ..traffic.contents import TASKS, Images
from .engines import DEFAULT_ENGINE, SchedulerConfig, load_engine
from .mechanisms import MAX_DEGREE, CacheConfig, GenerationConfig, LoRAConfig, Parallelism
from .placement import Placement
from .retention import Retention

if TYPE_CHECKING:
    from .engine_config import EngineConfig

MAX_REPLICAS = 10_000
MAX_SEQUENCES = 2**16  # in one batch
MAX_BATCHED_TOKENS = 2**20
ROUTERS = ("least_loaded", "round_robin", "prefix_aware")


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
        None, number, "GB_S", 1e-3, 10**5, "Each GPU's gigabytes a second for KV transfers."
    )
    prefill_sm_share: float = ranged(
        0, number, "SHARE", 0, 0.95, "Run prefill beside decode, on this share of each GPU's SMs."
    )
    prefill_memory_fraction: float | None = ranged(
        None, number, "SHARE", 0.01, 1, "The prefill pool's --memory-fraction, if it differs."
    )

    def check(self) -> None:
        self.exclude("prefill_replicas", "prefill_sm_share")
        self.require(("prefill_replicas", "prefill_sm_share"), *self.given())
        self.require(("prefill_replicas",), *sorted(self.given().keys() - {"prefill_sm_share"}))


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
    vision: Images = Images()

    def check(self) -> None:
        if self.phases.prefill_sm_share and self.generation.batching != "continuous":
            raise InputError(
                "--prefill-sm-share needs continuous batching. Drop it, or --batching."
            )


# `simulate` takes every option below. These are the other commands that take some of them.
_EVERYWHERE = ("plan", "estimate", "memory")
_ONE_LAYOUT = ("estimate", "memory")  # `plan` searches for the layout


class Deployment(OptionGroup):
    """The GPUs, the engine and its options. None means the engine's or the checkpoint's default."""

    title = "Deployment"

    gpu: str | None = freeform(
        None,
        path,
        "NAME",
        "A name from `roofcast gpus`, or your own TOML file.",
        also=(*_ONE_LAYOUT, "fleet"),
    )
    tp: int = ranged(
        1, count, "N", 1, MAX_DEGREE, "Tensor-parallel GPUs, which split each layer.", _ONE_LAYOUT
    )
    pp: int = ranged(1, count, "N", 1, MAX_DEGREE, "Pipeline-parallel stages.", _ONE_LAYOUT)
    ep: int = ranged(
        1, count, "N", 1, MAX_DEGREE, "Expert-parallel groups within the --tp GPUs.", _ONE_LAYOUT
    )
    replicas: int = ranged(
        1,
        count,
        "N",
        1,
        MAX_REPLICAS,
        "Copies of the model behind the router, spares included. A fleet may run fewer.",
        also=("fleet",),
    )
    spare: int = freeform(
        0,
        count,
        "N",
        "Replicas that are paid for, but take no traffic. In a fleet they stand by, loaded.",
        also=("fleet",),
    )
    router: str | Callable[..., int] = chosen(
        ROUTERS[0],
        ROUTERS,
        "Load balancing: least_loaded (the default), round_robin or prefix_aware.",
        policy,
        also=("plan",),
    )
    engine: str = freeform(
        DEFAULT_ENGINE,
        text,
        "NAME",
        "vllm (the default), sglang, trtllm or llama.cpp; outside `plan` also transformers, "
        "deepspeed or flexgen.",
        _EVERYWHERE,
    )
    engine_version: str | None = freeform(
        None, text, "V", "The engine's version. Default: the newest known.", _EVERYWHERE
    )
    weight_dtype: str | None = chosen(
        None, DTYPES, "The weights' dtype, like bf16 or fp8. Default: as stored.", also=_EVERYWHERE
    )
    kv_dtype: str | None = chosen(
        None, KV_DTYPES, "The KV cache's dtype, like fp8.", also=_EVERYWHERE
    )
    context: int | None = ranged(
        None,
        tokens,
        "N",
        1,
        2 * MOST_TOKENS,
        "The most tokens in a sequence, like 128k, as vLLM's --max-model-len.",
        also=_EVERYWHERE,
    )
    max_num_seqs: int | None = ranged(
        None, count, "N", 1, MAX_SEQUENCES, "The most sequences in a batch.", _EVERYWHERE
    )
    max_batched_tokens: int | None = ranged(
        None,
        tokens,
        "N",
        1,
        MAX_BATCHED_TOKENS,
        "A step's token budget, as vLLM's --max-num-batched-tokens.",
        _EVERYWHERE,
    )
    memory_fraction: float | None = ranged(
        None,
        number,
        "SHARE",
        0.01,
        1,
        "The share of GPU memory for the engine, as vLLM's --gpu-memory-utilization.",
        also=_EVERYWHERE,
    )
    kv_cache_tokens: int | None = ranged(
        None, tokens, "N", 1, 2**40, "The size of a replica's KV pool in tokens, if you know it."
    )
    cuda_graphs: bool = toggle(
        True,
        "Run small batches from CUDA graphs. Default: on; off is vLLM's --enforce-eager.",
        also=("estimate",),
    )
    attention: str = chosen(
        "fused",
        ("fused", "eager"),
        "The attention kernel: fused (the default), or eager as in Transformers.",
    )
    power_limit_w: float | None = freeform(
        None, watts, "W", "Each GPU's power cap, like 400W.", also=("estimate",)
    )
    clock_mhz: float | None = freeform(
        None, megahertz, "MHZ", "Lock the SM clock at this frequency.", also=("estimate",)
    )
    mechanisms: Mechanisms = Mechanisms()
    max_graph_tokens: int | None = ranged(
        None,
        tokens,
        "N",
        1,
        MAX_SEQUENCES,
        "The largest CUDA graph; in SGLang, the largest for decode. Default: the engine's rule.",
        also=("memory",),
    )
    text_only: bool = toggle(
        False, "Serve a vision-language model with image input off.", also=("memory", "estimate")
    )
    chunked_prefill: bool | None = toggle(
        None, "Split a long prompt over several steps. Default: the engine's."
    )
    k_dtype: str | None = chosen(
        None,
        KV_DTYPES,
        "In llama.cpp, the cached keys' dtype. Default: --kv-dtype.",
        also=_EVERYWHERE,
    )
    v_dtype: str | None = chosen(
        None,
        KV_DTYPES,
        "In llama.cpp, the cached values' dtype. Default: --kv-dtype.",
        also=_EVERYWHERE,
    )
    backend: str | None = chosen(
        None,
        BACKENDS,
        "llama.cpp's back end: cuda, rocm, metal, sycl or vulkan. Default: the GPU vendor's own.",
        also=("plan", "estimate"),
    )
    task: str | None = chosen(
        None,
        TASKS,
        "generate; or embed, rerank or classify, which give no tokens. Default: the checkpoint's.",
        also=("plan", "estimate", "memory"),
    )

    def check(self) -> None:
        check_range("spare", self.spare, 0, self.replicas - 1)
        if self.text_only and self.mechanisms.vision.images:
            raise InputError("--text-only and --images do not go together. Drop one.")
        if self.max_graph_tokens and not self.cuda_graphs:
            raise InputError(
                "--max-graph-tokens and --no-cuda-graphs do not go together. Drop one."
            )

    @property
    def running_replicas(self) -> int:
        """The replicas that take traffic, which are all but the spares."""
        return self.replicas - self.spare

    @property
    def parallel(self) -> ParallelConfig:
        """The degrees of parallelism of one replica."""
        within = self.mechanisms.parallelism
        return ParallelConfig(self.tp, self.pp, self.ep, within.attention_dp, within.dcp)

    @property
    def prefill(self) -> "Deployment | None":
        """The pool that only prefills, if there is one, as a deployment of its own."""
        phases = self.mechanisms.phases
        if not phases.prefill_replicas:
            return None
        # With a tp of its own, the pool takes none of the decode pool's other degrees.
        like = self.parallel if phases.prefill_tp in (None, self.tp) else SINGLE_GPU
        like = replace(like, dcp=1)  # it would only slow prompts
        is_alike = like == self.parallel and phases.prefill_gpu in (None, self.gpu)
        fraction = phases.prefill_memory_fraction or self.memory_fraction
        is_alike = is_alike and fraction == self.memory_fraction
        return with_options(
            self,
            gpu=phases.prefill_gpu or self.gpu,
            tp=phases.prefill_tp or self.tp,
            pp=phases.prefill_pp or like.pp,
            ep=phases.prefill_ep or like.ep,
            replicas=phases.prefill_replicas,
            spare=0,
            max_num_seqs=phases.prefill_max_num_seqs,
            max_batched_tokens=phases.prefill_max_batched_tokens,
            memory_fraction=fraction,
            kv_cache_tokens=self.kv_cache_tokens if is_alike else None,
            attention_dp=phases.prefill_attention_dp or like.attention_dp,
            dcp=like.dcp,
            mechanisms=replace(self.mechanisms, phases=DisaggConfig()),
        )

    def admitting(self, requests: int) -> "Deployment":
        """Return a deployment that runs so many requests as one batch, unless it has a limit."""
        if self.max_num_seqs:
            return self
        sequences = requests * self.mechanisms.generation.samples
        return replace(self, max_num_seqs=min(sequences, self.max_batched_tokens or MAX_SEQUENCES))

    def with_batch_limits(self, config: "EngineConfig") -> "EngineConfig":
        """Return `server`, which has its engine's default limits on a batch, with those given."""
        engine = config.engine
        generation = self.mechanisms.generation
        budget = self.max_batched_tokens or config.limits.max_batched_tokens
        sequences = self.max_num_seqs or config.limits.max_num_seqs
        if engine.checks_context and not engine.chunked and self.max_batched_tokens is None:
            budget = max(budget, self.context or 0)  # a whole prompt has to fit in one batch
        if engine.chunked and not engine.prefill_first:  # decodes take tokens of the budget too
            if self.max_batched_tokens is None:
                budget = max(budget, sequences * config.decode_query_len)
            elif budget < (self.max_num_seqs or 0):
                raise InputError(
                    f"--max-batched-tokens {budget} is less than --max-num-seqs {sequences}, which "
                    f"{engine.name} refuses. Raise the first, or lower the second."
                )
            sequences = min(sequences, budget // config.decode_query_len)
        if sequences < generation.samples:
            raise InputError(
                f"A step has room for {sequences} sequences, and a request has "
                f"{generation.samples}. Raise --max-num-seqs and --max-batched-tokens, or lower "
                "--samples or --draft-tokens."
            )
        limits = SchedulerConfig(sequences, budget)
        return replace(config, limits=limits, given_num_seqs=self.max_num_seqs)

    def precision(self, architecture: Architecture) -> Precision:
        """Return the dtypes in which the engine loads the model, and keeps its KV cache."""
        engine = load_engine(self.engine, self.engine_version)
        engine = engine.adapted(model_type=[architecture.model_type])
        stored = architecture.precision
        if stored.base == "fp32" and self.weight_dtype != "fp32":
            kv = engine.fp32_as if stored.kv == "fp32" else stored.kv
            stored = replace(stored, base=engine.fp32_as, kv=kv)
        chosen = stored.overridden(self.weight_dtype, self.kv_dtype)
        chosen = as_gguf(architecture, chosen, always=bool(engine.backend))
        if engine.kv_dtypes:
            both = self.kv_dtype or engine.kv_dtypes[0]
            keys, values = self.k_dtype or both, self.v_dtype or both
            chosen = replace(chosen, kv=keys, v=None if values == keys else values)
        return replace(chosen, state=architecture.state_dtype or engine.state_dtype)
