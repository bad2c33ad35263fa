"""What vLLM and SGLang do not start with, from their source.

Whether a replica's memory is enough is judged by `estimators/serving/startup.py`.
"""

import math

from ...models.base.dtypes import DTYPES
from ...models.base.errors import InputError
from ...models.llm.architecture import Architecture
from ...models.llm.blocks import Attention, LatentAttention
from ...models.llm.recurrent import Recurrent
from ...models.serving.deployment import Deployment
from ...models.serving.engine_config import EngineConfig
from ...models.serving.engines import engine_name, load_engine
from .flags import is_between
from .settings import LaunchSettings, has_sparse_attention, longest_context, running_dtype

TITLES = {"vllm": "vLLM", "sglang": "SGLang"}
_OLDEST_CUDA = 7.5  # that either is built for today
_OVERFLOW_IN_FP16 = ("gemma2", "gemma3", "glm4")
# The first release after the last one read that lacks these model types.
_VLLM_HAS_FROM = {
    "0.7": ("qwen2_5_vl",),
    "0.8": ("gemma3",),
    "0.8.1": ("llama4",),
    "0.8.4": ("glm4", "nemotron_h", "qwen3", "qwen3_moe"),
    "0.10": ("arcee", "exaone4", "glm4_moe"),
    "0.10.1": ("deepseek_v32", "gpt_oss", "olmo3", "qwen3_next", "qwen3_vl", "qwen3_vl_moe"),
    "0.11.1": ("minimax_m2",),
    "0.15": ("glm_moe_dsa",),
    "0.16.1": ("qwen3_5", "qwen3_5_moe"),
    "0.17.1": ("gemma4",),
}
_VLLM_LACKS_FROM = {"0.29": ("mpt",), "0.35": ("falcon_mamba", "jamba", "mamba")}
_SGLANG_LACKS = ("bloom", "falcon", "jamba", "mpt")
_ROW_PARALLEL = ("attention_output", "mixer_out", "mlp_down", "shared_experts_down", "experts_down")
_FINEST_GROUP = 32  # to which an engine can refine the scales of experts


def check_launchable(model: Architecture, deployment: Deployment) -> None:
    """Raise an InputError for a model or an option that the engine takes on no GPU."""
    name = engine_name(deployment.engine) or ""
    if name not in TITLES:
        raise InputError(
            f"--engine {deployment.engine}: a plan is for {' or '.join(TITLES)}. "
            "Name one; `simulate` takes the others."
        )
    cache = deployment.mechanisms.cache
    if cache.kv_offload_gib and cache.prefix_caching is False:
        raise InputError("--kv-offload-gib and --no-prefix-caching do not go together. Drop one.")
    _check_checkpoint(model, name, load_engine(name, deployment.engine_version).version)
    _check_precision(model, deployment, name)
    _check_context(model, deployment.context or 0)


def _check_checkpoint(model: Architecture, name: str, version: str) -> None:
    release = f"{TITLES[name]} {version}"
    if model.source.lower().endswith(".gguf"):
        raise InputError(
            f"{model.name} is a GGUF file, and a plan for {TITLES[name]} needs the Hugging Face "
            "checkpoint that it was made from. Name that, or size this file with `roofcast "
            "simulate` or `memory` and --engine llama.cpp."
        )
    if fix := _lacks_model_type(model.model_type, name, version):
        raise InputError(f"{release} cannot load models of the type {model.model_type}. {fix}")
    method = model.checkpoint.quant_method
    has_left_vllm = name == "vllm" and is_between(version, since="0.35")
    if (method == "bitsandbytes" and has_left_vllm) or (method, name) == ("fbgemm_fp8", "sglang"):
        raise InputError(
            f"{model.name} is quantised with {method}, which {release} cannot load. Name a "
            "checkpoint in another format, such as FP8, AWQ or GPTQ, or change --engine."
        )


def _lacks_model_type(model_type: str, name: str, version: str) -> str:
    """What the user can do if the release lacks this type of model, or "" if it has it."""
    if name == "sglang":
        return "Use --engine vllm." if model_type in _SGLANG_LACKS else ""
    for first, kinds in _VLLM_HAS_FROM.items():
        if model_type in kinds and is_between(version, until=first):
            return "Give a later --engine-version, or none."
    for first, kinds in _VLLM_LACKS_FROM.items():
        if model_type in kinds and is_between(version, since=first):
            return f"Give an --engine-version before {first}."
    return ""


def _check_precision(model: Architecture, deployment: Deployment, name: str) -> None:
    """Both engines cast weights and quantise them to FP8 as they load; all else needs a file."""
    title = TITLES[name]
    stored = model.precision
    wanted = deployment.precision(model)
    is_converted = wanted.quantised != stored.quantised
    can_convert = not stored.quantised and wanted.weight_dtype == "fp8"
    if (is_converted and not can_convert) or wanted.base == "tf32":
        raise InputError(
            f"--weight-dtype {deployment.weight_dtype}: {title} cannot make that from "
            f"{model.name}, which is stored as {stored.weight_dtype}. Name a checkpoint stored so; "
            "`simulate` and `estimate` take any type."
        )
    is_16_bit = DTYPES[wanted.kv].bits == DTYPES[wanted.base].bits == 16
    if wanted.kv not in ("fp8", wanted.base) and not is_16_bit:
        raise InputError(
            f"--kv-dtype {wanted.kv}: {title} keeps its cache in {wanted.base} or fp8. Use one."
        )
    is_recurrent = any(isinstance(block, Recurrent) for block, _ in model.blocks)
    needs_16_bits = name == "sglang" or is_recurrent or model.has_latent_attention
    if wanted.base == "fp32" and (needs_16_bits or wanted.kv == "fp8"):
        raise InputError(
            f"--weight-dtype fp32: the attention kernels that {title} would use here take only "
            "16-bit values. Drop the option."
        )


def _check_context(model: Architecture, context: int) -> None:
    """An engine can be forced past a model's positions, but its answers are then worthless."""
    longest = longest_context(model)
    if longest and context > longest:
        means = " with YaRN" if longest != model.context else ""
        raise InputError(
            f"--context {context}: {model.name} takes at most {longest:,} tokens{means}. Lower it, "
            "or name a model with a longer context; `simulate` takes any."
        )


def refusal(server: EngineConfig, settings: LaunchSettings) -> str:
    """Why the engine would not start on this GPU with this layout, or "" if it would."""
    reasons = (
        _too_old(server),
        _falls_back(server, settings),
        _lacks_weight_kernels(server),
        _lacks_attention_kernels(server),
        _splits_groups(server),
        _cache_fault(server, settings),
    )
    return next(filter(None, reasons), "")


def _too_old(server: EngineConfig) -> str:
    device, engine = server.device, server.engine
    capability = device.cuda_capability or math.nan
    if device.vendor == "Apple" or capability < _OLDEST_CUDA:
        return f"current {TITLES[engine.name]} does not run on it"
    if engine.generation == "V0" and capability >= 10:
        return f"vLLM {engine.version} is older than this GPU"
    return ""


def _falls_back(server: EngineConfig, settings: LaunchSettings) -> str:
    """While vLLM had both engines, what V1 could not do ran on V0, which was not sized."""
    version = server.engine.version
    if server.engine.name != "vllm" or not is_between(version, "0.8", "0.11"):
        return ""
    capability = server.device.cuda_capability or math.nan
    is_early = is_between(version, until="0.9.2")
    causes = {
        "this GPU": capability < 8,
        "an fp8 cache on this GPU": settings.kv_dtype == "fp8" and capability < 9,
        "priorities": is_early and settings.priorities,
        "adapters": is_early and settings.adapters,
        "weights in host memory": is_early and settings.weights_offload_gib,
    }
    cause = next((cause for cause, applies in causes.items() if applies), "")
    return cause and f"vLLM {version} falls back to its V0 engine for {cause}; use 0.11 or later"


def _lacks_weight_kernels(server: EngineConfig) -> str:
    model, device = server.architecture, server.device
    title = TITLES[server.engine.name]
    if running_dtype(server) == "fp16" and model.model_type in _OVERFLOW_IN_FP16:
        fix = "--weight-dtype bf16" if device.computes_in("bf16") else "a GPU that has bf16"
        return f"{model.model_type} models overflow in fp16, so {title} needs {fix}"
    dtype = server.precision.quantised
    if dtype == "mxfp4" and server.has_adapters and device.vendor == "AMD":
        return f"{title} has no kernels on it for adapters on mxfp4 experts"
    if not dtype or _has_format(server, dtype, model.checkpoint.quant_method):
        return ""
    return f"{title} has no kernels on it for these {dtype} weights"


def _has_format(server: EngineConfig, dtype: str, method: str) -> bool:
    """Most formats run from Ampere on, as weights alone where the GPU cannot compute in them."""
    device = server.device
    is_vllm = server.engine.name == "vllm"
    if device.vendor == "AMD":
        if method == "bitsandbytes":
            return False
        is_cdna4 = device.compute_capability == "gfx950"
        return is_vllm or is_cdna4 or not (dtype == "mxfp4" or method == "modelopt")
    capability = device.cuda_capability or math.inf
    if method in ("awq", "bitsandbytes"):
        return True
    if is_vllm:
        needs_ampere = dtype == "mxfp4" or method == "fbgemm_fp8" or _is_modelopt_fp8(dtype, method)
        is_early = dtype.startswith("fp8") and is_between(server.engine.version, until="0.14.1")
        return capability >= 8 or not (needs_ampere or is_early)
    if dtype == "nvfp4" and method == "compressed-tensors":
        return capability >= 10
    return capability >= (8.9 if _is_modelopt_fp8(dtype, method) else 8)


def _is_modelopt_fp8(dtype: str, method: str) -> bool:
    return dtype == "fp8" and method == "modelopt"


def _lacks_attention_kernels(server: EngineConfig) -> str:
    """Before Ada, only FlashInfer reads an fp8 cache, and it takes only plain attention there."""
    title = TITLES[server.engine.name]
    capability = server.device.cuda_capability or math.inf
    blocks = [block for block, _ in server.architecture.blocks]
    if capability < 9 and has_sparse_attention(server.architecture):
        return f"{title} has kernels for sparse attention only from Hopper on"
    needs_triton = any(
        isinstance(block, LatentAttention)
        or (isinstance(block, Attention) and (block.sinks or block.head_dim > 256))
        for block in blocks
    )
    if server.precision.kv == "fp8" and capability < (8.9 if needs_triton else 8):
        return f"{title} cannot keep this model's KV cache in fp8 on it; use --kv-dtype bf16"
    return ""


def _splits_groups(server: EngineConfig) -> str:
    """Tensor parallelism must not cut through the weights that share a scale."""
    model, precision = server.architecture, server.precision
    group = model.checkpoint.group_size
    if server.parallel.tp == 1:
        return ""
    for block, _ in model.blocks:
        for matrix in block.matrices(server.parallel):
            if matrix.name not in _ROW_PARALLEL or matrix.role not in precision.roles:
                continue
            is_refined = matrix.role == "experts" and _refines_experts(server)
            if matrix.inputs % (min(group, _FINEST_GROUP) if is_refined else group):
                return (
                    f"TP {server.parallel.tp} leaves a matrix {matrix.inputs:,} inputs on each GPU, "
                    f"which splits the checkpoint's quantisation groups of {group}"
                )
    return ""


def _cache_fault(server: EngineConfig, settings: LaunchSettings) -> str:
    """Settings that do not suit the engine's pages, or its connectors to other caches."""
    engine = server.engine
    if engine.name == "vllm":
        is_hybrid = server.architecture.window or server.stage.state.fixed_bytes
        has_connector = settings.role or settings.host_cache
        if is_hybrid and has_connector and is_between(engine.version, until="0.21"):
            return f"vLLM {engine.version} moves the cache of full attention layers only"
        return ""
    chunk = server.limits.max_batched_tokens
    if chunk % engine.block_tokens and server.role != "decode":
        return f"SGLang needs --max-batched-tokens to be a multiple of {engine.block_tokens} on it"
    if settings.host_cache and is_between(engine.version, until="0.5.18"):
        room_bytes = server.device.memory_bytes - server.weights_bytes
        if settings.host_cache * 1e9 < room_bytes:
            return f"SGLang {engine.version} needs a host cache that is larger than the GPU's"
    return ""


def _refines_experts(server: EngineConfig) -> bool:
    """Whether the engine repeats experts' scales over finer groups, which Triton's kernels take."""
    engine = server.engine
    capability = server.device.cuda_capability
    if server.precision.quantised != "fp8_block":
        return engine.name == "vllm"
    if capability and capability < 8.9:
        return False
    if engine.name == "vllm":
        return is_between(engine.version, since="0.35")
    return is_between(engine.version, since="1.0.1") and int(capability or 0) != 10
