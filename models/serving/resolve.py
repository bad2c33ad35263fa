"""From a `Deployment` to the `EngineConfig` of a replica, with every default filled in."""

import math
from dataclasses import replace

from ..base.caches import cached_by_identity
from ..base.dtypes import Precision
from ..base.errors import InputError, error_context, flag
from ..base.settings import with_options
from ..base.units import MIB
from ..checkpoints.catalogue import load_model
from ..ggml.backends import BACKENDS
from ..hardware.devices import Device, load_device
from ..hardware.mig import check_not_sliced
from ..hardware.tiers import check_can_offload
from ..llm.architecture import Architecture
from ..llm.blocks import SINGLE_GPU, Block, DraftInput, Norm, ParallelConfig
from ..llm.feed_forward import Experts, Mlp
from ..traffic.contents import served_for
from .deployment import Deployment, Mechanisms
from .dispatch import with_all_to_all
from .engine_config import EngineConfig, Throttle
from .engines import EngineSpec, load_engine
from .placement import OFFLOADS

_CONTEXT_WHERE_UNSTATED = 2048
_LOWEST_SETTING = 0.25  # of the rated power or the boost clock
_VIRTUAL_PAGE_BYTES = 2 * MIB  # the least that CUDA maps
_NEED_TOKENS: tuple[str, ...] = ("prefill_replicas", "prefill_sm_share", "draft_tokens", "samples")
_NEED_A_CACHE = ("chunked_prefill", "prefix_caching", "kv_offload_gib", "kv_offload_share")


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
    architecture = served_for(architecture, deployment.task)
    _check_contents(architecture, deployment)
    _check_host_memory(architecture, deployment.mechanisms, device)
    check_not_sliced(device, deployment.tp * deployment.pp)
    if deployment.mechanisms.phases.prefill_replicas:
        role = "decode"
    engine = _engine(architecture, deployment, device, role)
    _check_memory_fraction(engine, device)
    _check_llama_cpp_options(architecture, deployment, engine)
    parallel = engine.layout(deployment.parallel)
    parallel.check_ep()
    if deployment.parallel.dcp > 1 and not engine.dcp_exchange:
        raise InputError(
            f"--dcp is not modelled for {engine.name} {engine.version}. Drop it, or use the "
            "newest vllm or sglang."
        )
    architecture.check_parallel(parallel)
    config = EngineConfig(
        architecture,
        device,
        parallel,
        _precision(architecture, deployment, engine, device),
        engine,
        engine.default_limits(device, offline),
        deployment.context or architecture.context or _CONTEXT_WHERE_UNSTATED,
        deployment.kv_cache_tokens,
        offline,
        _throttle(deployment, device),
        _with_engine_defaults(deployment.mechanisms, engine),
        has_adapters=has_adapters,
        role=role,
        max_graph_tokens=deployment.max_graph_tokens,
        is_context_given=deployment.context is not None,
        text_only=deployment.text_only,
    )
    config = deployment.with_batch_limits(with_all_to_all(config))
    engine = config.engine
    if (block_tokens := _block_tokens(config)) != engine.block_tokens:
        engine = replace(engine, block_tokens=block_tokens)
    draft = _draft(config)
    is_complete = engine is config.engine and not draft
    return config if is_complete else replace(config, engine=engine, draft=draft)


def resolve_prefill(decode: EngineConfig, deployment: Deployment) -> EngineConfig | None:
    """Return the config of a prefill replica, if the deployment has a pool of them."""
    if not (own := deployment.prefill):
        return None
    with error_context("In the prefill pool"):
        return resolve(
            decode.architecture, own, decode.offline, None, decode.has_adapters, "prefill"
        )


def _check_host_memory(model: Architecture, mechanisms: Mechanisms, device: Device) -> None:
    """Refuse to offload to a host whose memory is the GPU's own."""
    placement = mechanisms.placement
    if not device.has_unified_memory or placement.offload_tier != "host":
        return
    if placement.host_memory:
        raise InputError(
            f"--host-memory: the host's memory is {device.id}'s own. For another size, give --gpu "
            "a device file with `like` and `memory_mib`."
        )
    keys = [key for key in OFFLOADS if key in placement.given()]
    if (placement.gpu_layers or 0) > model.layers:  # That leaves every layer on the GPU.
        keys.remove("gpu_layers")
    if keys := keys + ["kv_offload_gib"] * bool(mechanisms.cache.kv_offload_gib):
        check_can_offload(device, flag(keys[0]), "quantise with --weight-dtype or lower --context")


def _check_memory_fraction(engine: EngineSpec, device: Device) -> None:
    """Refuse a fraction of a unified memory that includes some of the system's share."""
    free_share = round(device.memory_bytes / device.total_bytes, 3)
    if engine.pool == "total" and engine.memory_fraction > free_share:
        raise InputError(
            f"{engine.name} {engine.version} would not start: it takes {engine.memory_fraction:g} "
            f"of all the memory of {device.id}, which the system shares. Give --memory-fraction "
            f"{free_share:g} or less."
        )


def _check_llama_cpp_options(
    model: Architecture, deployment: Deployment, engine: EngineSpec
) -> None:
    """Refuse llama.cpp's own options in another engine, and in llama.cpp what it would refuse."""
    n_cpu_moe = deployment.mechanisms.placement.n_cpu_moe
    if not engine.backend:
        own = {key: getattr(deployment, key) for key in ("k_dtype", "v_dtype", "backend")}
        if given := [key for key, value in (own | {"n_cpu_moe": n_cpu_moe}).items() if value]:
            raise InputError(
                f"{flag(given[0])} is llama.cpp's, and {engine.name} has no such option. "
                "Drop it, or add --engine llama.cpp."
            )
        return
    if n_cpu_moe and not model.experts:
        raise InputError(f"--n-cpu-moe: {model.name} has no experts. Use --gpu-layers.")
    for key in ("kv_dtype", "k_dtype", "v_dtype"):
        if (dtype := getattr(deployment, key)) and dtype not in engine.kv_dtypes:
            raise InputError(
                f"{flag(key)} {dtype} is no cache type of {engine.name} {engine.version}. "
                f"Use one of: {', '.join(engine.kv_dtypes)}."
            )
    if model.has_latent_attention and deployment.precision(model).v:
        raise InputError(
            f"{model.name} caches its keys and values as one latent vector, so they cannot differ "
            "in type. Give only --kv-dtype."
        )


def _check_contents(model: Architecture, deployment: Deployment) -> None:
    """Refuse images that the model cannot take, and what it cannot do if it gives no tokens."""
    deployment.mechanisms.vision.taken_by(model)
    if not model.pooling:
        return
    given = deployment.mechanisms.option_values() | {"chunked_prefill": deployment.chunked_prefill}
    keys, cause = _NEED_TOKENS, "gives no tokens"
    if not model.is_decoder:
        keys, cause = keys + _NEED_A_CACHE, "gives no tokens and keeps no KV cache"
    for key in keys:
        if (given[key] or 0) > (key == "samples"):
            raise InputError(f"{flag(key)}: {model.name} {cause}. Drop it.")


def _engine(
    model: Architecture, deployment: Deployment, device: Device, role: str | None
) -> EngineSpec:
    """Return the engine's settings for this model and GPU, as the options change them."""
    mechanisms = deployment.mechanisms
    layout = {
        "latent": model.has_latent_attention,
        "tower": model.takes_images,
        "pipeline": deployment.pp > 1,
        "offload": not mechanisms.placement.given().keys().isdisjoint(OFFLOADS),
        "prefix_cache": mechanisms.cache.prefix_caching is not False and role != "decode",
        "host_cache": bool(mechanisms.cache.kv_offload_gib),
        "speculation": mechanisms.generation.draft_tokens > 0,
        "dcp": mechanisms.parallelism.dcp > 1,
        "prefill": role == "prefill",
        "decode": role == "decode",
    }
    engine = load_engine(deployment.engine, deployment.engine_version).adapted(
        gpu=[device.vendor, f"sm{int(device.cuda_capability or 0)}0"],
        model_type=[model.model_type],
        source=model.source,
        latent_heads=[model.latent_heads // deployment.tp],
        layout=[name for name, applies in layout.items() if applies],
    )
    if deployment.backend and engine.backend:
        BACKENDS[deployment.backend].check_runs_on(device)
        engine = replace(engine, backend=deployment.backend)
    if mechanisms.vision.images:  # a command turns them on where the engine does not
        engine = replace(engine, images=True)
    if model.pooling:  # no step is scheduled ahead
        engine = replace(engine, lookahead_steps=0)
    if not model.is_decoder:  # each token attends to the whole prompt
        engine = replace(engine, chunked=False, prefix_caching=False)
    if deployment.max_batched_tokens:  # it then also limits one forward pass
        engine = replace(engine, pass_tokens=0)
    if deployment.memory_fraction:
        engine = replace(engine, memory_fraction=deployment.memory_fraction)
    if deployment.chunked_prefill is not None:
        engine = replace(engine, chunked=deployment.chunked_prefill)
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
    model: Architecture, deployment: Deployment, engine: EngineSpec, device: Device
) -> Precision:
    """Return the deployment's dtypes, widened for a model that has no 16-bit type on this GPU."""
    chosen = deployment.precision(model)
    lacks_bf16 = device.cuda_capability and not device.computes_in("bf16")
    if engine.avoids_fp16 and lacks_bf16 and not (deployment.weight_dtype or chosen.quantised):
        return replace(deployment, weight_dtype="fp32").precision(model)
    if model.has_indexer:
        kv_bits = engine.fp8_cache_bits if chosen.kv == "fp8" else 0
        return replace(chosen, kv_bits=kv_bits, index_bits=engine.index_bits)
    return chosen


def _throttle(deployment: Deployment, device: Device) -> Throttle:
    """Return the power cap and the locked clock as shares of the GPU's ratings."""

    def share(key: str, value: float | None, rated: float) -> float:
        if value is not None and not _LOWEST_SETTING * rated <= value <= 2 * rated:
            raise InputError(
                f"{flag(key)} {value:g} is too far from the {rated:g} of one {device.id}. "
                f"Give from {_LOWEST_SETTING * rated:g} to {2 * rated:g}."
            )
        return (value or rated) / rated

    if deployment.clock_mhz is not None and not device.boost_mhz:
        raise InputError(f"The boost clock of {device.id} is not known. Drop --clock-mhz.")
    return Throttle(
        share("power_limit_w", deployment.power_limit_w, device.tdp_w),
        min(share("clock_mhz", deployment.clock_mhz, device.boost_mhz or 1), 1),
    )


@cached_by_identity
def _with_engine_defaults(mechanisms: Mechanisms, engine: EngineSpec) -> Mechanisms:
    """Fill in the options that an engine has a default for, under the same name."""
    values = mechanisms.option_values()
    keys = ("prefix_caching", "prefetch_depth", "compute_in_tier")
    return with_options(mechanisms, **{k: getattr(engine, k) for k in keys if values[k] is None})


def _block_tokens(config: EngineConfig) -> int:
    """Return the tokens of a KV block."""
    cache = config.mechanisms.cache
    if cache.block_tokens or cache.kv_allocation != "virtual":
        # Under decode context parallelism, one block has a page on each GPU of the group.
        tokens = (cache.block_tokens or config.engine.block_tokens) * config.parallel.dcp
        return config.layer_groups.block_tokens(tokens) if config.engine.groups_layers else tokens
    # Virtual memory maps a page at a time, to each layer's keys and to its values.
    tensor_bytes = config.stage.state.token_bytes / (2 * len(config.stage.layers))
    return math.ceil(_VIRTUAL_PAGE_BYTES / tensor_bytes) if tensor_bytes else 1


def _draft(config: EngineConfig) -> EngineConfig | None:
    """Return the config of what drafts tokens: another model, or a head like the last layers."""
    generation = config.mechanisms.generation
    if not generation.draft_tokens or generation.draft_layers == 0:
        return None
    model = config.architecture
    parallel = replace(config.parallel, pp=1)
    precision = config.precision
    if generation.draft_model:
        with error_context("--draft-model"):
            model = load_model(generation.draft_model)
            model.require_decoder()
        parallel = (
            ParallelConfig(parallel.attention_tp)
            if model.splits_over(parallel.attention_tp)
            else SINGLE_GPU
        )
        precision = Deployment(engine=config.engine.name).precision(model)
    else:
        precision = precision.in_layer(model.layers)  # the checkpoint's prediction layer
        model = _draft_head(model, generation.draft_layers or 1, generation.draft_vocabulary)
        if generation.draft_vocabulary:  # It is a checkpoint of its own, which is not quantised.
            precision = Precision(precision.base, kv=precision.kv)
    return replace(
        config,
        architecture=model,
        parallel=parallel,
        precision=precision,
        mechanisms=Mechanisms(retention=config.mechanisms.retention),
        has_adapters=False,
        all_to_all=None if generation.draft_model else config.all_to_all,
    )


def _draft_head(model: Architecture, layers: int, vocabulary: int | None) -> Architecture:
    """Return a head that projects its inputs, runs a few layers, and scores tokens.

    An MTP head is trained with the model, and shares its output layer. One with a `vocabulary` of
    its own is EAGLE-3's, which has its own output layer and a dense MLP in place of any experts.
    Its layers are the config's prediction layer, or else like the model's last.
    """
    stack = (model.prediction_layer,) * layers if model.prediction_layer else model.stack[-layers:]
    embedding = model.embedding
    if vocabulary:
        stack = tuple(tuple(map(_as_dense, layer)) for layer in stack)
        embedding = replace(embedding, vocabulary=min(vocabulary, embedding.vocabulary), tied=False)
    outer = (DraftInput(embedding.hidden), Norm(embedding.hidden))
    return replace(model, embedding=embedding, stack=stack, outer=outer, stored_parameters=None)


def _as_dense(block: Block) -> Block:
    """Return an MLP as wide as the experts that a token uses, or any other block as it is."""
    if isinstance(block, Experts):
        return Mlp(block.hidden, block.top_k * block.width, block.gated)
    return block
