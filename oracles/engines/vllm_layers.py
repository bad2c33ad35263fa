"""Builds the layers of vLLM's model without weights, to reach the checks that layers make.

They choose an attention backend and quantised kernels, and split their matrices over the GPUs.
The block size is final only after that. Import this after `vllm_stand_ins.vllm_config` has run.
"""

import contextlib
import sys
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from vllm.config import CompilationMode, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.interfaces import supports_eagle3, supports_lora
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker import workspace

_META = torch.device("meta")
_LAYERS_BUILT = 8  # enough to meet every kind of layer in a stack
# These need a real FlashInfer, or memory that GPUs share.
_BUFFER_MAKERS = (
    "vllm.v1.attention.backends.flashinfer._get_multi_ctas_kv_counter_buffer",
    "vllm.model_executor.layers.attention.mla_attention.allocate_shardq_buffers",
    "vllm.models.deepseek_v41.nvidia.ops.cute_dsl.AllReduceMHC",
    "vllm.model_executor.layers.fused_moe.config.FusedMoEConfig.limit_deferred_moe_finalize",
    "vllm.models.kimi_k3.nvidia.ops.latent_moe_tail.KimiK3LatentMoETailOp.initialize",
)


class _WithoutStorage(TorchFunctionMode):
    """Puts tensors on the meta device even where a layer names the GPU."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if kwargs and "cuda" in str(kwargs.get("device")):
            kwargs = kwargs | {"device": "meta"}
        return func(*args, **(kwargs or {}))


def build_layers(config: Any, whole: bool = False) -> str:
    """Return the attention backends that the layers chose, or raise vLLM's error if one refuses.

    This also settles the block size in `config`. Only the first layers are built, unless `whole`.
    """
    count = sys.maxsize if whole else _LAYERS_BUILT
    config.compilation_config.mode = CompilationMode.NONE
    with contextlib.ExitStack() as stack:
        stack.enter_context(process_groups(config))
        stack.enter_context(
            mock.patch("vllm.distributed.utils.get_pp_indices", partial(_first_layers, count))
        )
        for name in ("Stream", "Event"):
            stack.enter_context(mock.patch.object(torch.cuda, name))
        stack.enter_context(mock.patch.object(torch.accelerator, "device_index"))
        for name in ("current_device_index", "empty_cache"):
            stack.enter_context(mock.patch.object(torch.accelerator, name, return_value=0))
        stack.enter_context(
            mock.patch.object(workspace, "_manager", workspace.WorkspaceManager(_META))
        )
        for name in _BUFFER_MAKERS:
            stack.enter_context(mock.patch(name))
        stack.enter_context(_WithoutStorage())
        stack.enter_context(_on_meta_device())
        stack.enter_context(set_current_vllm_config(config))
        stack.enter_context(set_default_torch_dtype(config.model_config.dtype))
        stack.enter_context(_META)
        config.device_config.device = _META
        model = initialize_model(config)
        current_platform.update_block_size_for_backend(config)
    if config.lora_config and not supports_lora(model):
        raise ValueError(f"{type(model).__name__} does not support LoRA.")
    if config.speculative_config and config.speculative_config.method == "eagle3":
        assert supports_eagle3(model), f"{type(model).__name__} does not support EAGLE-3."
    layers = config.compilation_config.static_forward_context.values()
    backends = (each.get_attn_backend() for each in layers if hasattr(each, "get_attn_backend"))
    return " ".join(sorted({backend.get_name() for backend in backends}))


def process_groups(config: Any) -> Any:
    """Return a context in which vLLM is the first rank of the config's layout."""
    parallel = config.parallel_config
    tp, dp = parallel.tensor_parallel_size, parallel.data_parallel_size
    sizes = {"_TP": tp, "_DP": dp, "_DCP": parallel.decode_context_parallel_size, "_PP": 1}
    sizes |= {"_PCP": 1, "_EP": tp * dp, "_EPLB": tp * dp, "_WORLD": tp * dp}
    return mock.patch.multiple(parallel_state, **{name: _group(n) for name, n in sizes.items()})


def _on_meta_device() -> Any:
    facts: dict[str, Any] = {"device_type": "meta", "current_device": staticmethod(lambda: "meta")}
    return mock.patch.multiple(type(current_platform), create=True, **facts)


def _first_layers(count: int, layers: int, *_: object, **__: object) -> tuple[int, int]:
    return 0, min(layers, count)


def _group(size: int) -> mock.MagicMock:
    """The first rank's view of a process group."""
    group = mock.MagicMock(world_size=size, rank=0, rank_in_group=0)
    group.device_group.size.return_value = size
    group.device_group.rank.return_value = 0
    return group
