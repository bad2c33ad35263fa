"""The serving design under test, as the user gives it, and how its defaults are filled in."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from ..base.dtypes import DTYPES, KV_DTYPES, Precision
from ..base.errors import InputError, check_range, error_context, flag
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
from ..base.units import MIB, MOST_TOKENS, count, megahertz, number, tokens, watts
from ..checkpoints.catalogue import load_model
from ..hardware.devices import Device, load_device
from ..llm.architecture import Architecture
from ..llm.blocks import SINGLE_GPU, ParallelConfig
from .engine_config import EngineConfig, Throttle
from .engines import DEFAULT_ENGINE, Engine, SchedulerConfig, load_engine
from .mechanisms import (
    MAX_BATCHED_TOKENS,
    MAX_DEGREE,
    MAX_REPLICAS,
    MAX_SEQUENCES,
    DisaggConfig,
    Mechanisms,
)
from .placement import OFFLOADS

ROUTERS = ("least_loaded", "round_robin", "prefix_aware")
_CONTEXT_WHERE_UNSTATED = 2048
_LOWEST_SETTING = 0.25  # of the rated power or the boost clock
_VIRTUAL_PAGE_BYTES = 2 * MIB  # the least that CUDA maps


# `simulate` takes every option below. These are the other commands that take some of them.
_EVERYWHERE = ("plan", "estimate", "memory", "calibrate")
_ONE_LAYOUT = ("estimate", "memory", "calibrate")  # `plan` searches for the layout
_SCHEDULING = ("plan", "memory", "calibrate")  # `estimate` has no scheduler


@dataclass(frozen=True)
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
        1, count, "N", 1, MAX_DEGREE, "Expert-parallel GPUs, among those of --tp.", _ONE_LAYOUT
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
        "vllm (the default) or sglang; outside `plan` also trtllm, llama.cpp, transformers, "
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
        "Context length: the most tokens in a sequence, like 128k.",
        also=("plan", "memory"),
    )
    max_num_seqs: int | None = ranged(
        None, count, "N", 1, MAX_SEQUENCES, "The most sequences in a batch.", _SCHEDULING
    )
    max_batched_tokens: int | None = ranged(
        None, tokens, "N", 1, MAX_BATCHED_TOKENS, "The token budget of a batch.", _SCHEDULING
    )
    memory_fraction: float | None = ranged(
        None,
        number,
        "SHARE",
        0.01,
        1,
        "The share of GPU memory for the engine, as vLLM's --gpu-memory-utilization.",
        also=("plan", "memory"),
    )
    kv_cache_tokens: int | None = ranged(
        None, tokens, "N", 1, 2**40, "The size of a replica's KV pool in tokens, if you know it."
    )
    cuda_graphs: bool = toggle(True, "Run small batches from CUDA graphs.", also=("estimate",))
    attention: str = chosen(
        "fused", ("fused", "eager"), "The attention kernel: fused (the default) or eager."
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
        False, "Serve a vision-language model with image input off.", also=("memory",)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("spare", self.spare, 0, self.replicas - 1)
        if self.max_graph_tokens and not self.cuda_graphs:
            raise InputError(
                "--max-graph-tokens and --no-cuda-graphs do not go together. Drop one."
            )

    @property
    def parallel(self) -> ParallelConfig:
        """The degrees of parallelism of one replica."""
        return ParallelConfig(self.tp, self.pp, self.ep, self.mechanisms.parallelism.attention_dp)

    @property
    def prefill(self) -> "Deployment | None":
        """The pool that only prefills, if there is one, as a deployment of its own."""
        phases = self.mechanisms.phases
        if not phases.prefill_replicas:
            return None
        # With a tp of its own, the pool takes none of the decode pool's other degrees.
        like = self.parallel if phases.prefill_tp in (None, self.tp) else SINGLE_GPU
        is_alike = like == self.parallel and phases.prefill_gpu in (None, self.gpu)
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
            kv_cache_tokens=self.kv_cache_tokens if is_alike else None,
            attention_dp=phases.prefill_attention_dp or like.dp,
            mechanisms=replace(self.mechanisms, phases=DisaggConfig()),
        )

    def admitting(self, requests: int) -> "Deployment":
        """Return a deployment that runs so many requests as one batch, unless it has a limit."""
        if self.max_num_seqs:
            return self
        sequences = requests * self.mechanisms.generation.samples
        return replace(self, max_num_seqs=min(sequences, self.max_batched_tokens or MAX_SEQUENCES))

    def throttle(self, device: Device) -> Throttle:
        if self.clock_mhz is not None and not device.boost_mhz:
            raise InputError(f"The boost clock of {device.id} is not known. Drop --clock-mhz.")
        shares = []
        for key, rated in (("power_limit_w", device.tdp_w), ("clock_mhz", device.boost_mhz or 1)):
            value = getattr(self, key)
            if value is not None and not _LOWEST_SETTING * rated <= value <= 2 * rated:
                raise InputError(
                    f"{flag(key)} {value:g} is too far from the {rated:g} of one {device.id}. "
                    f"Give from {_LOWEST_SETTING * rated:g} to {2 * rated:g}."
                )
            shares.append(min((value or rated) / rated, 1))
        return Throttle(*shares)

    def precision(self, architecture: Architecture) -> Precision:
        """Return the dtypes in which the engine loads the model, and keeps its KV cache."""
        engine = load_engine(self.engine, self.engine_version)
        engine = engine.adapted(model_type=[architecture.model_type])
        stored = architecture.precision
        if stored.base == "fp32" and self.weight_dtype != "fp32":
            kv = engine.fp32_as if stored.kv == "fp32" else stored.kv
            stored = replace(stored, base=engine.fp32_as, kv=kv)
        chosen = stored.overridden(self.weight_dtype, self.kv_dtype)
        return replace(chosen, state=architecture.state_dtype or engine.state_dtype)


def resolve(
    architecture: Architecture,
    deployment: Deployment,
    offline: bool = False,
    device: Device | None = None,
    has_adapters: bool = False,
    role: str | None = None,
) -> EngineConfig:
    """Return the config of one replica: the deployment's options, over its engine's defaults.

    `device` stands in for the deployment's GPU, and `EngineConfig` explains the other arguments.
    A deployment with a prefill pool gives its decode replica, and `resolve_prefill` the other.
    """
    if device is None and deployment.gpu is None:
        raise InputError("No GPU is given. Add --gpu; `roofcast gpus` lists the names.")
    device = deployment.mechanisms.hardware.edited(device or load_device(deployment.gpu or ""))
    architecture.require_decoder()
    if deployment.mechanisms.phases.prefill_replicas:
        role = "decode"
    parallel = deployment.parallel
    engine = _engine(architecture, deployment, device, role)
    if parallel.tp % parallel.ep:
        raise InputError(
            f"--ep {parallel.ep} spreads experts over the --tp {parallel.tp} GPUs, so it must "
            f"divide that number. Use --tp {parallel.ep}."
        )
    if engine.splits_by_layer:
        parallel = ParallelConfig(pp=parallel.tp * parallel.pp)
    architecture.check_parallel(parallel)
    server = EngineConfig(
        architecture,
        device,
        parallel,
        _precision(architecture, deployment, engine, device),
        engine,
        _limits(deployment, engine, engine.default_limits(device, offline)),
        deployment.context or architecture.context or _CONTEXT_WHERE_UNSTATED,
        deployment.kv_cache_tokens,
        offline,
        deployment.throttle(device),
        _with_engine_defaults(deployment.mechanisms, engine),
        has_adapters=has_adapters,
        role=role,
        given_num_seqs=deployment.max_num_seqs,
        max_graph_tokens=deployment.max_graph_tokens,
        is_context_given=deployment.context is not None,
        text_only=deployment.text_only,
    )
    engine = replace(engine, block_tokens=_block_tokens(server))
    return replace(server, engine=engine, draft=_draft(server))


def resolve_prefill(decode: EngineConfig, deployment: Deployment) -> EngineConfig | None:
    """Return the config of a prefill replica, if the deployment has a pool of them."""
    if not (own := deployment.prefill):
        return None
    with error_context("In the prefill pool"):
        return resolve(
            decode.architecture, own, decode.offline, None, decode.has_adapters, "prefill"
        )


def _engine(
    model: Architecture, deployment: Deployment, device: Device, role: str | None
) -> Engine:
    """Return the engine's settings for this model and GPU, as the deployment's options change them."""
    mechanisms = deployment.mechanisms
    layout = {
        "latent": model.has_latent_attention,
        "pipeline": deployment.pp > 1,
        "offload": not mechanisms.placement.given().keys().isdisjoint(OFFLOADS),
        "prefix_cache": mechanisms.cache.prefix_caching is not False and role != "decode",
        "host_cache": bool(mechanisms.cache.kv_offload_gib),
        "prefill": role == "prefill",
        "decode": role == "decode",
    }
    engine = load_engine(deployment.engine, deployment.engine_version, device.architecture).adapted(
        gpu=[device.vendor, f"sm{int(device.cuda_capability or 0)}0"],
        model_type=[model.model_type],
        source=model.source,
        latent_heads=[model.latent_heads // deployment.tp],
        layout=[name for name, applies in layout.items() if applies],
    )
    if deployment.max_batched_tokens:  # it then also limits one forward pass
        engine = replace(engine, pass_tokens=0)
    if deployment.memory_fraction:
        engine = replace(engine, memory_fraction=deployment.memory_fraction)
    if not deployment.cuda_graphs:
        engine = replace(engine, graph_tokens=0)
    if deployment.attention == "eager":
        engine = replace(engine, eager_attention=True)
    if mechanisms.generation.batching != "continuous":
        engine = replace(engine, prefill_first=True, reserve_output=True)
    if mechanisms.cache.kv_allocation == "reserved" or mechanisms.phases.prefill_sm_share:
        engine = replace(engine, reserve_output=True)
    if mechanisms.cache.kv_allocation == "virtual":  # any kernel can read a contiguous cache
        engine = replace(engine, ungrouped_on=(), copies_cache=False)
    return engine


def _precision(
    model: Architecture, deployment: Deployment, engine: Engine, device: Device
) -> Precision:
    """Return the deployment's dtypes, widened for a model that has no 16-bit type on this GPU."""
    chosen = deployment.precision(model)
    lacks_bf16 = device.cuda_capability and not device.computes_in("bf16")
    if engine.avoids_fp16 and lacks_bf16 and not (deployment.weight_dtype or chosen.quantised):
        return replace(deployment, weight_dtype="fp32").precision(model)
    return chosen


def _limits(deployment: Deployment, engine: Engine, usual: SchedulerConfig) -> SchedulerConfig:
    tokens = deployment.max_batched_tokens or usual.max_batched_tokens
    sequences = deployment.max_num_seqs or usual.max_num_seqs
    generation = deployment.mechanisms.generation
    if engine.checks_context and not engine.chunked and deployment.max_batched_tokens is None:
        tokens = max(tokens, deployment.context or 0)
    if engine.chunked and not engine.prefill_first:  # each decode takes tokens of the budget
        each = 1 + generation.draft_tokens
        if deployment.max_batched_tokens is None:
            tokens = max(tokens, sequences * each)
        elif tokens < (deployment.max_num_seqs or 0):
            raise InputError(
                f"--max-batched-tokens {tokens} is less than --max-num-seqs {sequences}, which "
                f"{engine.name} refuses. Raise the first, or lower the second."
            )
        sequences = min(sequences, tokens // each)
    if sequences < generation.samples:
        raise InputError(
            f"A step has room for {sequences} sequences, and a request has {generation.samples}. "
            "Raise --max-num-seqs and --max-batched-tokens, or lower --samples or --draft-tokens."
        )
    return SchedulerConfig(sequences, tokens)


def _with_engine_defaults(mechanisms: Mechanisms, engine: Engine) -> Mechanisms:
    """Fill in the options that an engine has a default for, under the same name."""
    values = mechanisms.option_values()
    keys = ("prefix_caching", "prefetch_depth", "compute_in_tier")
    return with_options(mechanisms, **{k: getattr(engine, k) for k in keys if values[k] is None})


def _block_tokens(server: EngineConfig) -> int:
    """Return the tokens of a KV block."""
    cache = server.mechanisms.cache
    if cache.block_tokens or cache.kv_allocation != "virtual":
        tokens = cache.block_tokens or server.engine.block_tokens
        return server.layer_groups.block_tokens(tokens) if server.engine.groups_layers else tokens
    # Virtual memory maps a page at a time, to each layer's keys and to its values.
    tensor_bytes = server.stage.state.token_bytes / (2 * len(server.stage.layers))
    return math.ceil(_VIRTUAL_PAGE_BYTES / tensor_bytes) if tensor_bytes else 1


def _draft(server: EngineConfig) -> EngineConfig | None:
    """Return the config of what drafts tokens: another model, or a head like the last layers."""
    generation = server.mechanisms.generation
    if not generation.draft_tokens or generation.draft_layers == 0:
        return None
    model = server.architecture
    parallel = replace(server.parallel, pp=1)
    precision = server.precision
    if generation.draft_model:
        with error_context("--draft-model"):
            model = load_model(generation.draft_model)
            model.require_decoder()
        parallel = (
            ParallelConfig(parallel.attention_tp)
            if model.splits_over(parallel.attention_tp)
            else SINGLE_GPU
        )
        precision = Deployment(engine=server.engine.name).precision(model)
    else:
        stack = model.stack[-(generation.draft_layers or 1) :]
        model = replace(model, stack=stack, outer=(), stored_parameters=None)
    return replace(
        server,
        architecture=model,
        parallel=parallel,
        precision=precision,
        mechanisms=Mechanisms(retention=server.mechanisms.retention),
        has_adapters=False,
    )
