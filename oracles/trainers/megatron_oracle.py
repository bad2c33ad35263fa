"""Gives the printed flags to Megatron-LM's own parser, validators and process groups.

Set MEGATRON_LM to a checkout of the repository. The answers were made with commit d98e8a64ddf3.
"""

import contextlib
import dataclasses
import io
import logging
import os
import shlex
import sys
import typing
import warnings
from argparse import Namespace
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import typing_extensions
from torch.testing._internal.distributed.fake_pg import FakeStore

from oracles.trainers.cases import Case, Options
from oracles.trainers.checks import DTYPE_NAMES, check
from roofcast.models.llm.attention import Attention, LatentAttention
from roofcast.models.llm.feed_forward import Experts, Mlp
from roofcast.planners.trainers.trainer import Trainer

# What a user adds, and the two fusions whose libraries need a GPU to be built.
_RUN_FLAGS = (
    "--mock-data --tokenizer-type NullTokenizer --train-iters 10 --lr 1e-4 --swiglu "
    "--normalization RMSNorm --position-embedding-type rope --no-rope-fusion "
    "--no-gradient-accumulation-fusion"
)
_ROCM_CAPABILITY = 9  # what PyTorch reports for AMD's Instinct GPUs
_ZERO_STAGES = {"optim_grads": 2, "optim_grads_params": 3}


def _shape_flags(trainer: Trainer) -> list[str]:
    model = trainer.model
    flags: dict[str, object] = {
        "--num-layers": model.layers,
        "--hidden-size": model.embedding.hidden,
        "--vocab-size": model.embedding.vocabulary,
        "--max-position-embeddings": trainer.job.context,
        "--untie-embeddings-and-output-weights": not model.embedding.tied,
        "--disable-bias-linear": not any(block.bias for block in trainer.blocks(Experts)),
    }
    for attention in trainer.blocks(Attention):
        flags["--num-attention-heads"] = attention.heads
        flags["--group-query-attention"] = True
        flags["--num-query-groups"] = attention.kv_heads
        flags["--kv-channels"] = attention.head_dim
    for latent in trainer.blocks(LatentAttention):
        flags["--num-attention-heads"] = latent.heads
        flags["--multi-latent-attention"] = True
        flags["--kv-lora-rank"] = latent.latent_rank
    for mlp in trainer.blocks(Mlp):
        is_shared = mlp.role == "shared_experts"
        flags["--moe-shared-expert-intermediate-size" if is_shared else "--ffn-hidden-size"] = (
            mlp.width
        )
    for experts in trainer.blocks(Experts):
        flags["--num-experts"] = experts.experts
        flags["--moe-ffn-hidden-size"] = experts.width
        flags["--moe-router-topk"] = experts.top_k
    words = ([name] if own is True else [name, str(own)] for name, own in flags.items() if own)
    return [word for pair in words for word in pair]


def _gpu_stand_ins(trainer: Trainer) -> contextlib.ExitStack:
    """Report the job's GPU, and a Transformer Engine that is new enough for every option."""
    major = int(trainer.capability) or _ROCM_CAPABILITY
    stack = contextlib.ExitStack()
    stack.enter_context(mock.patch("torch.cuda.get_device_capability", return_value=(major, 0)))
    properties = SimpleNamespace(major=major, minor=0)
    stack.enter_context(mock.patch("torch.cuda.get_device_properties", return_value=properties))
    for module in ("training.arguments", "core.transformer.transformer_config"):
        stack.enter_context(mock.patch(f"megatron.{module}.is_te_min_version", return_value=True))
    return stack


def _check_optimizer(args: Namespace) -> None:
    """Its config asks only for the signature of Transformer Engine's optimizer."""
    from megatron.core.optimizer import OptimizerConfig

    def fused_adam(
        master_weight_dtype: Any, exp_avg_dtype: Any, exp_avg_sq_dtype: Any, use_decoupled_grad: Any
    ) -> None: ...

    names = {each.name for each in dataclasses.fields(OptimizerConfig)} & vars(args).keys()
    engine = {"transformer_engine.pytorch.optimizers": SimpleNamespace(FusedAdam=fused_adam)}
    with (
        mock.patch.dict(sys.modules, engine),
        mock.patch("megatron.core.optimizer.optimizer_config.is_te_min_version", return_value=True),
    ):
        OptimizerConfig(**{name: getattr(args, name) for name in names})


def _shard_group(args: Namespace) -> int:
    """Build every process group of the first rank, and count the ranks that share its state."""
    from megatron.core import parallel_state

    torch.distributed.init_process_group(
        "fake", store=FakeStore(), rank=0, world_size=args.world_size
    )
    try:
        parallel_state.initialize_model_parallel(
            args.tensor_model_parallel_size,
            args.pipeline_model_parallel_size,
            args.virtual_pipeline_model_parallel_size,
            context_parallel_size=args.context_parallel_size,
            expert_model_parallel_size=args.expert_model_parallel_size,
            expert_tensor_parallel_size=args.expert_tensor_parallel_size,
            num_distributed_optimizer_instances=args.num_distributed_optimizer_instances,
            create_gloo_process_groups=False,
        )
        group = parallel_state.get_data_parallel_group(
            with_context_parallel=True, partial_data_parallel=True
        )
        return int(group.size()) if args.use_distributed_optimizer else 1
    finally:
        parallel_state.destroy_model_parallel()
        torch.distributed.destroy_process_group()


def _stage_layers(config: Any) -> list[int]:
    from megatron.core.transformer.enums import LayerType

    if not (layout := config.pipeline_model_parallel_layout):
        return [config.num_layers]
    chunks = config.virtual_pipeline_model_parallel_size
    return [
        layout.layout[stage][chunk].count(LayerType.decoder)
        for chunk in range(chunks or 1)
        for stage in range(config.pipeline_model_parallel_size)
    ]


def _resolved(args: Namespace, config: Any) -> Options:
    weights = DTYPE_NAMES[str(args.params_dtype)]
    master = (
        args.megatron_fsdp_main_params_dtype if args.use_megatron_fsdp else args.main_params_dtype
    )
    offloads = {"activations": config.cpu_offloading, "optimizer": args.optimizer_cpu_offload}
    zero = int(args.use_distributed_optimizer)
    if args.use_megatron_fsdp:
        zero = _ZERO_STAGES[args.data_parallel_sharding_strategy]
    return {
        "dp": args.data_parallel_size,
        "tp": config.tensor_model_parallel_size,
        "pp": config.pipeline_model_parallel_size,
        "cp": config.context_parallel_size,
        "ep": config.expert_model_parallel_size,
        "expert_tp": config.expert_tensor_parallel_size,
        "stage_layers": _stage_layers(config),
        "seq_len": args.seq_length,
        "micro_batch": args.micro_batch_size,
        "passes": args.global_batch_size // args.micro_batch_size // args.data_parallel_size,
        "zero": zero,
        "shard_group": _shard_group(args),
        "sequence_parallel": config.sequence_parallel,
        "tp_overlap": config.tp_comm_overlap,
        "recompute": config.recompute_granularity or "none",
        "offload": [part for part, is_on in offloads.items() if is_on],
        "gpu_update_share": round(1 - args.optimizer_offload_fraction, 6),
        "dtype": "fp8" if config.fp8 else "nvfp4" if config.fp4 else weights,
        "weights": weights,
        "gradients": "fp32" if args.accumulate_allreduce_grads_in_fp32 else weights,
        "master": DTYPE_NAMES[str(master)],
        "moments": DTYPE_NAMES[str(args.exp_avg_dtype)] if args.optimizer == "adam" else None,
        "dropout": bool(config.hidden_dropout or config.attention_dropout),
        "attention": "eager" if config.attention_backend.name == "unfused" else "fused",
        "loss": "fused" if config.cross_entropy_loss_fusion else "plain",
    }


def resolve(case: Case) -> Options:
    """Return what Megatron makes of a case's flags, in the environment that was printed."""
    from megatron.training import arguments

    words = [*_shape_flags(case.trainer), *_RUN_FLAGS.split(), *shlex.split(case.printed.settings)]
    environment = {
        "WORLD_SIZE": str(case.trainer.job.gpus),
        "RANK": "0",
        **case.printed.settings_env,
    }
    with (
        _gpu_stand_ins(case.trainer),
        mock.patch.dict(os.environ, environment),
        mock.patch("sys.argv", ["pretrain_gpt.py", *words]),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        args = arguments.parse_args()
        arguments.validate_args(args)
        args.padded_vocab_size = args.vocab_size
        _check_optimizer(args)
        return _resolved(args, arguments.core_transformer_config_from_args(args))


def main() -> None:
    """Check every case, if there is a checkout."""
    if not (checkout := os.environ.get("MEGATRON_LM")):
        print("megatron: skipped, since MEGATRON_LM does not name a checkout of Megatron-LM")
        return
    sys.path.insert(0, checkout)
    vars(typing).setdefault("override", typing_extensions.override)  # new in Python 3.12
    warnings.simplefilter("ignore")
    logging.disable()
    check(["megatron"], resolve)


if __name__ == "__main__":
    main()
