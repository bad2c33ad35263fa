"""TorchTitan: a training job as the Python recipe that it loads, and the jobs that it refuses."""

import math
import re
from functools import cache
from typing import NamedTuple

from ...data import FOLDER
from ...models.checkpoints.catalogue import load_model
from ...models.files import read_toml
from ...models.llm.architecture import Architecture
from ...models.llm.blocks import Attention, LatentAttention, Mlp, Tower
from ...models.llm.recurrent import Recurrent
from ...models.training.stages import chunk_layers
from .model_code import Code, call
from .rows import Rows, Run, Tool, filled

_BLACKWELL = 10  # its compute capability
_ATTENTION = "torchtitan.models.common.attention"
# Where each name that a recipe may use comes from. A recipe imports only those that it does use.
_MODULES = {
    "torchtitan.components.data": "ConcatThenSplitPackingConfig GrainDataLoader",
    "torchtitan.components.data.text_datasets": "DATASETS",
    "torchtitan.components.loss": "ChunkedLossWrapper CrossEntropyLoss",
    "torchtitan.components.optim": "AdamW Optim OptimizersContainer",
    "torchtitan.config": "DebugConfig TrainingConfig",
    "torchtitan.config.parallelism": "ParallelismConfig",
    "torchtitan.config.transform": "AsyncTensorParallelTransform ContextParallelTransform "
    "LoRATransform MXFP8GroupedLinearConverter MXFP8LinearConverter NVFP4GroupedLinearConverter "
    "NVFP4LinearConverter transform_model_config_",
    "torchtitan.distributed.activation_remat": "ActivationRematConfig FullActivationRematConfig",
    "torchtitan.distributed.context_parallel": "HeadTailCPLoadBalancer",
    _ATTENTION: "FlexInnerAttention MLAAttention SlidingWindowFlexInnerAttention "
    "VarlenInnerAttention",
    f"{_ATTENTION}.cp_attention": "AllGatherKVFlexInnerAttention "
    "AllGatherKVSlidingWindowFlexInnerAttention UlyssesVarlenInnerAttention",
    f"{_ATTENTION}.cp_gdn": "ContextParallelInnerGDN",
    f"{_ATTENTION}.cp_mla": "AllGatherKVMLAFlexAttention UlyssesMLAAttention",
    f"{_ATTENTION}.gdn": "InnerGDN",
    "torchtitan.trainer": "Trainer",
}
# Queries, keys and values are one projection there, and so are the gate and the up projection.
_LORA_MODULES = {"q": "wqkv", "k": "wqkv", "v": "wqkv", "o": "wo", "gate": "w13", "up": "w13"}
_LATENT_LORA_MODULES = {"q": ["wq", "wq_b"], "k": ["wkv_b"], "v": ["wkv_b"]}


class Flavor(NamedTuple):
    """A model that TorchTitan defines."""

    package: str
    name: str
    context: float


@cache
def _flavor(model: Architecture) -> Flavor | None:
    for package, entry in read_toml(FOLDER / "torchtitan.toml").items():
        for name, built_in in entry["flavors"].items():
            known = load_model(built_in)
            if (known.shape, known.embedding) == (model.shape, model.embedding):
                return Flavor(package, name, entry["context"])
    return None


def _longest_context(run: Run) -> float:
    flavor = _flavor(run.model)
    return flavor.context if flavor else math.inf


def _shard_degree(run: Run) -> int:
    """Context-parallel ranks always share the weights, and do not count in this degree."""
    return run.job.zero_group_size // run.job.cp if run.job.zero else 1


def _schedule(run: Run) -> str | None:
    if run.job.pp > 1 and run.job.schedule == "gpipe":
        return "GPipe"
    return "Interleaved1F1B" if run.job.virtual_stages > 1 else None


def _is_ring(run: Run) -> bool:
    return run.job.cp > 1 and not run.exchanges_heads


def _is_pure_bf16(run: Run) -> bool:
    return run.precision.base == "bf16"


PARALLELISM: Rows = {
    "data_parallel_replicate_degree": lambda r: (
        r.job.dp > _shard_degree(r) and r.job.dp // _shard_degree(r)
    ),
    "data_parallel_shard_degree": _shard_degree,
    "fsdp_reshard_after_forward": lambda r: r.job.zero == 2 and "never",
    "tensor_parallel_degree": lambda r: r.job.tp > 1 and r.job.tp,
    "enable_sequence_parallel": lambda r: (
        r.job.tp > 1 and not r.job.sequence_parallel and Code("False")
    ),
    "context_parallel_degree": lambda r: r.job.cp > 1 and r.job.cp,
    "context_parallel_load_balancer": lambda r: (
        _is_ring(r) and Code("HeadTailCPLoadBalancer.Config()")
    ),
    "expert_parallel_degree": lambda r: r.job.ep > 1 and r.job.ep,
    "pipeline_parallel_degree": lambda r: r.job.pp > 1 and r.job.pp,
    "pipeline_parallel_schedule": _schedule,
    "pipeline_parallel_module_fqns_per_model_part": lambda r: r.job.pp > 1 and Code("stages"),
    "num_pp_microbatches": lambda r: r.job.pp > 1 and r.job.passes,
}

TRAINING: Rows = {
    "max_context_length": lambda r: r.job.context,
    "num_tokens_per_microbatch_per_dp_rank": lambda r: r.job.batch * r.job.context,
    "num_tokens_per_train_step": lambda r: r.job.passes * r.job.dp * r.job.batch * r.job.context,
    "dtype": lambda r: _is_pure_bf16(r) and "bfloat16",
    "mixed_precision_param": lambda r: r.half_dtype is None and "float32",
    "mixed_precision_reduce": lambda r: r.dtypes.gradient == "bf16" and "bfloat16",
    "enable_cpu_offload": lambda r: r.job.updates_on_cpu,
    # A captured step keeps a memory pool of its own, which was not sized.
    "disable_cuda_graphs": lambda r: True,
}


def _converters(run: Run) -> list[Code] | None:
    """Only the layers' products are low-bit: not the routers, nor the output layer."""
    prefix = {"fp8": "MXFP8", "nvfp4": "NVFP4"}.get(run.job.dtype)
    if prefix is None:
        return None
    modules = ["attention.", "feed_forward.w13", "feed_forward.w2", "shared_experts.w"]
    converters = [call(f"{prefix}LinearConverter.Config", {"fqns": modules})]
    if run.model.experts:
        converters.append(Code(f"{prefix}GroupedLinearConverter.Config()"))
    return converters


MODEL: Rows = {
    "seq_len": lambda r: r.job.context,
    "parallelism": lambda r: Code("parallelism"),
    "attn_backend": lambda r: _is_ring(r) and "flex",
    "converters": _converters,
}


def _context_parallel(run: Run) -> Code:
    kernels = {"VarlenInnerAttention": "UlyssesVarlenInnerAttention"}
    if _is_ring(run):
        kernels = {"FlexInnerAttention": "AllGatherKVFlexInnerAttention"}
    if _is_ring(run) and any(block.window for block in run.blocks(Attention)):
        kernels["SlidingWindowFlexInnerAttention"] = "AllGatherKVSlidingWindowFlexInnerAttention"
    if run.blocks(LatentAttention):
        latent = "AllGatherKVMLAFlexAttention" if _is_ring(run) else "UlyssesMLAAttention"
        kernels = {"MLAAttention": latent}
    if run.blocks(Recurrent):
        kernels["InnerGDN"] = "ContextParallelInnerGDN"
    mapping = {Code(plain): Code(split) for plain, split in kernels.items()}
    return call("ContextParallelTransform", {"inner_attention_map": mapping})


def _lora(run: Run) -> Code:
    is_latent = run.blocks(LatentAttention)
    modules = [
        module
        for target in run.job.lora_modules
        for module in (is_latent and _LATENT_LORA_MODULES.get(target))
        or [_LORA_MODULES.get(target, "w2")]
    ]
    keywords = {"rank": run.job.lora_rank, "target_modules": list(dict.fromkeys(modules))}
    return call("LoRATransform", keywords)


TRANSFORMS: Rows = {
    "context parallelism": lambda r: r.job.cp > 1 and _context_parallel(r),
    "overlap": lambda r: (
        r.job.tp_overlap
        and call(
            "AsyncTensorParallelTransform",
            {"enable_sequence_parallel": True, "disable_inplace_wgrad_accum": True},
        )
    ),
    "adapters": lambda r: r.job.train != "full" and _lora(r),
}


def _recomputation(run: Run) -> Code:
    """The gate and up projections are about half of a layer's products, and most of its bytes."""
    if run.job.recompute == "selective":
        regions = {"save_regions": ["*"], "recompute_regions": ["*w13.*"]}
        return call("ActivationRematConfig", regions)
    return Code("None" if run.job.recompute == "none" else "FullActivationRematConfig()")


def _loss(run: Run) -> Code:
    loss = Code("CrossEntropyLoss.Config(global_vocab_size=model.vocab_size)")
    return (
        call("ChunkedLossWrapper.Config", {"loss_fn": loss}) if run.job.loss == "chunked" else loss
    )


def _optimizer(run: Run) -> Code:
    is_narrow = run.dtypes.moment == "bf16" and not _is_pure_bf16(run)
    keywords = {"pattern": ".*"} | ({"moment_dtype": "bfloat16"} if is_narrow else {})
    container = call("OptimizersContainer.Config", {"optimizers": [call("AdamW.Config", keywords)]})
    return call("Optim.Config", {"optimizer": container})


TRAINER: Rows = {
    "model": lambda r: Code("model"),
    "parallelism": lambda r: Code("parallelism"),
    "training": lambda r: call("TrainingConfig", filled(TRAINING, r)),
    "activation_remat": _recomputation,
    "loss": _loss,
    "optim": _optimizer,
    # Shards that are made on the CPU would otherwise all start from the same random numbers.
    "debug": lambda r: (
        r.job.updates_on_cpu and Code("DebugConfig(distinct_seed_mesh_axes=['pp', 'dp_shard'])")
    ),
    "hf_assets_path": lambda r: f"./assets/hf/{r.model.source.rpartition('/')[2]}",
    "dataloader": lambda r: Code(
        "GrainDataLoader.Config(dataset=ConcatThenSplitPackingConfig(dataset=DATASETS['c4']))"
    ),
}


def _stage_lines(run: Run) -> list[str]:
    chunks = chunk_layers(run.model, run.job)
    ends = [0, *(chunk.stop for chunk in chunks)]
    has_tower = any(isinstance(block, Tower) for block in run.model.outer)
    entrance = ["vision_encoder", "tok_embeddings"] if has_tower else ["tok_embeddings"]
    return [
        f"ends = {ends}",
        "stages = [[f'layers.{n}' for n in range(*span)] for span in zip(ends, ends[1:])]",
        f"stages[0][:0] = {entrance}",
        "stages[-1] += ['norm', 'lm_head']",
    ]


def _recipe(run: Run) -> str:
    flavor = _flavor(run.model)
    lines = _stage_lines(run) if run.job.pp > 1 else []
    lines.append(f"parallelism = {call('ParallelismConfig', filled(PARALLELISM, run))}")
    name = flavor.name if flavor else run.model.name
    lines.append(f"model = {call('build_model_config', filled(MODEL, run), name)}")
    if not run.job.compile:
        lines.append("model.local_compile_regions = []")
    for transform in filled(TRANSFORMS, run).values():
        lines.append(f"model = {call('transform_model_config_', {}, Code('model'), [transform])}")
    lines.append(f"return {call('Trainer.Config', filled(TRAINER, run))}")
    body = "\n".join(lines).replace("\n", "\n    ")

    words = set(re.findall(r"\w+", body))
    used = {module: sorted(words & set(names.split())) for module, names in _MODULES.items()}
    used[f"torchtitan.models.{flavor.package}" if flavor else "my_model"] = ["build_model_config"]
    imports = [
        f"from {module} import {', '.join(own)}" for module, own in sorted(used.items()) if own
    ]
    return "\n".join([*imports, "", "def job():", f"    {body}"])


RULES: Rows = {
    "TorchTitan shards with FSDP, which has no ZeRO stage 1. Use --zero 2 or 3.": lambda r: (
        r.job.zero == 1
    ),
    "TorchTitan always shards the weights over the context-parallel ranks. Use --zero 3, with a "
    "--shard-group that is a multiple of --cp {job.cp}.": lambda r: (
        r.job.cp > 1 and (r.job.zero == 0 or r.job.zero_group_size % r.job.cp)
    ),
    "TorchTitan has no pipeline for a model with tied embeddings, such as {model.name}. Use "
    "--pp 1.": lambda r: r.job.pp > 1 and r.model.embedding.tied,
    "TorchTitan does not copy KV heads, so --tp {job.tp} must divide those of {model.name}. "
    "Lower it.": lambda r: not r.divides_kv_heads(r.job.tp),
    "--tp {job.tp} does not divide the width of the MLPs of {model.name}. Lower it.": lambda r: any(
        block.width % r.job.tp for block in r.blocks(Mlp)
    ),
    "TorchTitan does not split an expert, so --ep must be at least --tp {job.tp}. Raise --ep, or "
    "lower --tp.": lambda r: r.model.experts and r.job.ep < r.job.tp,
    "--ep {job.ep} does not divide the GPUs that share the weights. Lower it, or use --zero 3 "
    "with a larger --shard-group.": lambda r: _shard_degree(r) * r.job.cp * r.job.tp % r.job.ep,
    "With --cp-exchange all_to_all, --tp times --cp must divide the KV heads of {model.name}. "
    "Lower one, or use --cp-exchange ring.": lambda r: (
        r.exchanges_heads and not r.divides_kv_heads(r.job.tp * r.job.cp)
    ),
    "TorchTitan cannot deal out heads that have sinks, as those of {model.name} do. Use "
    "--cp-exchange ring.": lambda r: r.exchanges_heads and r.has_sinks,
    "TorchTitan balances a ring by cutting a sequence into twice --cp {job.cp} parts, which "
    "{job.context:,} tokens do not allow. Change --seq-len or --cp.": lambda r: (
        _is_ring(r) and r.job.context % (2 * r.job.cp)
    ),
    "Sequence parallelism splits each rank's tokens over --tp {job.tp}, which does not divide "
    "them. Change --seq-len, or add --no-sequence-parallel.": lambda r: (
        r.job.sequence_parallel and r.job.batch * r.job.context % (r.job.tp * r.job.cp)
    ),
    "TorchTitan overlaps tensor parallelism only with sequence parallelism. Drop --tp-overlap or "
    "--no-sequence-parallel.": lambda r: r.job.tp_overlap and not r.job.sequence_parallel,
    "TorchTitan offloads only what it shards. Use --zero 3, or drop --offload.": lambda r: (
        r.job.zero < 3 and (r.job.updates_on_cpu or "weights" in r.job.offloaded)
    ),
    "TorchTitan does not train in fp16. Use --dtype bf16, on a GPU that has it.": lambda r: (
        "fp16" in (r.job.dtype, r.precision.base)
    ),
}

START_RULES: Rows = {
    "PyTorch's 1F1B schedule needs a micro-batch for each of the {job.pp} stages, and a rank has "
    "{job.passes}. Lower --micro-batch or --pp, or raise --global-batch.": lambda r: (
        r.job.pp > r.job.passes and _schedule(r) is None
    ),
    "TorchTitan's only low-bit types are MXFP8 and NVFP4, on Blackwell GPUs. Use --fp8-recipe "
    "mxfp8 on one, or --framework megatron.": lambda r: (
        (r.job.dtype == "fp8" and r.job.fp8_recipe != "mxfp8")
        or (r.job.dtype in ("fp8", "nvfp4") and r.capability < _BLACKWELL)
    ),
    "TorchTitan overlaps tensor parallelism only in plain 16-bit layers, over NVLink. Drop "
    "--tp-overlap.": lambda r: r.job.tp_overlap and not _overlaps_tp(r),
    "TorchTitan does not build {model.name} for sequences of {job.context:,} tokens. Lower "
    "--seq-len, or use --framework megatron.": lambda r: r.job.context > _longest_context(r),
}

OMISSIONS: Rows = {
    "build_model_config for {model.name}, which TorchTitan does not define": lambda r: (
        not _flavor(r.model)
    ),
    "{job.train}": lambda r: r.job.train in ("qlora", "dora"),
    "quantised weights": lambda r: r.job.train == "lora" and r.precision.quantised,
    "{job.optimizer}": lambda r: r.job.optimizer not in ("adam", "adamw"),
    "{job.optimizer_state} moments": lambda r: (
        r.job.optimizer_state and r.dtypes.moment not in ("bf16", r.dtypes.trained)
    ),
    "master weights beside 16-bit weights": lambda r: (
        r.dtypes.master != "none" or r.dtypes.trained != r.precision.base
    ),
    "{job.grad_dtype} gradients": lambda r: r.dtypes.gradient != r.dtypes.trained,
    "the {job.loss} loss": lambda r: r.job.loss not in ("plain", "chunked"),
    "sqrt recomputation": lambda r: r.job.recompute == "sqrt",
    "eager attention": lambda r: r.job.attention == "eager",
    "offloaded activations": lambda r: "activations" in r.job.offloaded,
    "offload to a drive": lambda r: "nvme" in r.job.offloaded.values(),
    "--gpu-update-share": lambda r: r.job.gpu_update_share,
}


def _overlaps_tp(run: Run) -> bool:
    """The overlapped projections replace only plain ones, not low-bit or adapted ones."""
    return run.has_nvlink and run.job.dtype == "bf16" and run.job.train == "full"


TORCHTITAN = Tool(
    name="TorchTitan",
    version="0.4.0",
    usage="Save them as recipe.py, with your tokenizer, data and learning rate, and give torchrun "
    "`-m torchtitan.train --module recipe --config job`",
    settings=_recipe,
    rules=RULES,
    start_rules=START_RULES,
    omissions=OMISSIONS,
    overlaps_tp=_overlaps_tp,
)
