"""Loads each printed recipe with TorchTitan's own loader, which runs its validators.

Then the first rank builds the model on the meta device and splits it over fake process groups.
To save time it keeps only the first layers, which include every kind.
"""

import copy
import logging
import sys
import warnings
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed.pipelining
from torch.testing._internal.distributed.fake_pg import FakeStore

from oracles.mocks import mock_packages
from oracles.trainers.cases import Case, Options
from oracles.trainers.checks import DTYPE_NAMES, check

_KEPT_LAYERS = 4
_DTYPES = {"float32": "fp32", "bfloat16": "bf16"}
_RECOMPUTES = {
    "NoneType": "none",
    "ActivationRematConfig": "selective",
    "FullActivationRematConfig": "full",
}


def _load(case: Case) -> Any:
    from torchtitan.config.loader import ConfigLoader

    def has_capability(major: int, minor: int) -> bool:
        return case.trainer.capability >= major + minor / 10

    recipe = sys.modules["recipe"] = ModuleType("recipe")
    with (
        mock.patch("torchtitan.config.transform.quantization.has_cuda_capability", has_capability),
        mock.patch(
            "torchtitan.distributed.cuda_graph.cuda_graphs_supported",
            return_value=case.trainer.capability > 0,
        ),
    ):
        exec(case.printed.settings, vars(recipe))
        return ConfigLoader().load(["--module", "recipe", "--config", "job"])


def _sharded_model(config: Any, context: Any) -> torch.nn.Module:
    from torchtitan.config import TORCH_DTYPE_MAP
    from torchtitan.tools.utils import set_default_dtype

    short = copy.copy(config.model)
    short.layers = short.layers[:_KEPT_LAYERS]
    with (
        context.activate_spmd(),
        torch.device("meta"),
        set_default_dtype(TORCH_DTYPE_MAP[config.training.dtype]),
    ):
        model = short.build()
    model._apply_fsdp = mock.Mock()  # it needs a newer PyTorch
    sharded: torch.nn.Module = model.parallelize(
        parallelism_context=context,
        training=config.training,
        parallelism=config.parallelism,
        activation_remat=config.activation_remat,
        local_compile_regions=[],
        dump_folder=config.dump_folder,
    )
    return sharded


def _stage_layers(config: Any, model: torch.nn.Module) -> list[int]:
    """Also check that the stages hold every module once, and that PyTorch takes the schedule."""
    from torch.distributed.pipelining import schedules

    layers = [f"layers.{n}" for n in range(len(config.model.layers))]
    stages = config.parallelism.pipeline_parallel_module_fqns_per_model_part
    if stages is None:
        return [len(layers)]
    others = [
        name
        for name, module in model.named_children()
        if name != "layers" and any(True for _ in module.parameters())
    ]
    assert sorted(name for stage in stages for name in stage) == sorted(layers + others), others
    schedule = schedules.get_schedule_class(config.parallelism.pipeline_parallel_schedule)
    ranks = config.parallelism.pipeline_parallel_degree
    assert issubclass(schedule, schedules.PipelineScheduleMulti) == (len(stages) > ranks)
    own = [
        mock.MagicMock(stage_index=index, num_stages=len(stages), group_size=ranks, group_rank=0)
        for index in range(0, len(stages), ranks)
    ]
    schedule(own if own[1:] else own[0], config.parallelism.num_pp_microbatches)
    return [len(set(stage) & set(layers)) for stage in stages]


def _resolved(config: Any, context: Any, model: torch.nn.Module) -> Options:
    training = config.training
    sequences = training.num_tokens_per_microbatch_per_dp_rank / training.max_context_length
    dp = context.dp_replicate * context.dp_shard
    kinds = " ".join(kind.__name__ for own in model.modules() for kind in type(own).__mro__)
    low_bit = "fp8" if "MXFP8" in kinds else "nvfp4" if "NVFP4" in kinds else None
    (trained,) = {DTYPE_NAMES[str(own.dtype)] for own in model.parameters() if own.requires_grad}
    (optimizer,) = config.optim.optimizer.optimizers
    passes = (
        training.num_tokens_per_train_step / training.num_tokens_per_microbatch_per_dp_rank / dp
    )
    assert not context.pp_enabled or config.parallelism.num_pp_microbatches == passes
    return {
        "dp": dp,
        "tp": context.tp,
        "pp": context.pp,
        "cp": context.cp,
        "ep": context.ep,
        "stage_layers": _stage_layers(config, model),
        "seq_len": config.model.max_context_length,
        "micro_batch": sequences,
        "passes": passes,
        "shard_group": context.dp_shard * context.cp,
        "sequence_parallel": context.tp > 1 and context.enable_sequence_parallel,
        "tp_overlap": "AsyncColumnParallelLinear" in kinds or "AsyncRowParallelLinear" in kinds,
        "recompute": _RECOMPUTES[type(config.activation_remat).__name__],
        "offload": ["gradients", "optimizer", "weights"] if training.enable_cpu_offload else [],
        "dtype": low_bit or _DTYPES[training.mixed_precision_param],
        "weights": _DTYPES[training.dtype],
        "updated": trained,
        "moments": _DTYPES.get(optimizer.moment_dtype, trained),
        "loss": "chunked" if "Chunked" in type(config.loss).__qualname__ else "plain",
        "fused_ops": bool(config.model.local_compile_regions),
        "method": "full" if all(own.requires_grad for own in model.parameters()) else "lora",
    }


def resolve(case: Case) -> Options:
    """Return what TorchTitan makes of a case's recipe."""
    from torchtitan.distributed.parallelism_context import ParallelismContext

    config = _load(case)
    assert len(config.model.layers) == case.trainer.model.layers
    assert config.model.dim == case.trainer.model.embedding.hidden
    gpus = case.trainer.job.gpus
    topology = SimpleNamespace(world_size=gpus, real_pp_group_for_fake_spmd=None)
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=gpus)
    try:
        context = ParallelismContext.from_config(config.parallelism, topology, dump_folder="")
        context.build_mesh()
        return _resolved(config, context, _sharded_model(config, context))
    finally:
        torch.distributed.destroy_process_group()


def prepare() -> None:
    """Stand in for the data and logging libraries, and for kernels that need a newer PyTorch."""
    warnings.simplefilter("ignore")
    logging.disable()
    mock_packages("grain", "datasets", "wandb", "renderers", "torchvision", "attn_gym.linear")
    mock_packages("torch.utils.tensorboard", "torchao")
    with mock.patch("torch._utils._get_available_device_type", return_value="cpu"):
        import torchtitan.tools.utils  # noqa: F401
    pipelining = vars(torch.distributed.pipelining)
    for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
        pipelining.setdefault(name, mock.Mock)


if __name__ == "__main__":
    prepare()
    check(["torchtitan"], resolve)
