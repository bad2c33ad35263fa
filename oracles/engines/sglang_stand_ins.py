"""Makes SGLang resolve a command as it would on a GPU, on a machine that has none."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any
from unittest import mock

from oracles.mocks import mock_packages
from roofcast.models.hardware.devices import Device

_AMD_CAPABILITIES = {"gfx942": (9, 4), "gfx950": (9, 5)}


def sglang_arguments(words: Sequence[str], device: Device) -> Any:
    """Return SGLang's resolved and checked ServerArgs for these options, or raise its own error.

    Run inside `checkpoints.among_checkpoints`, which provides the model.
    """
    _import_sglang()
    from sglang.srt.layers import quantization as methods
    from sglang.srt.runtime_context import override_platform
    from sglang.srt.server_args import prepare_server_args

    facts = _facts(device)
    answers = {
        "get_device_memory_capacity": device.memory_mib,
        "get_device_name": device.names[0] if device.names else device.id,
        "get_device_sm": facts["device_sm"],
        "get_device_capability": facts["device_capability"],
        "is_cuda": facts["is_cuda"],
        "is_hip": facts["is_hip"],
    }
    with contextlib.ExitStack() as stack:
        for name, answer in answers.items():
            for module in _modules_with(name):
                stack.enter_context(mock.patch.object(module, name, _always(answer)))
        capability = _always(facts["device_capability"])
        stack.enter_context(mock.patch("torch.cuda.get_device_capability", capability))
        stack.enter_context(mock.patch("torch.version.cuda", "13.0"))
        stack.enter_context(mock.patch("torch.cuda.current_device", _always(0)))
        stack.enter_context(mock.patch.dict(methods.QUANTIZATION_METHODS, _formats(facts)))
        stack.enter_context(mock.patch.object(methods.marlin_utils, "_is_cuda", facts["is_cuda"]))
        stack.enter_context(override_platform(**facts))
        arguments = prepare_server_args([*words, "--device", "cuda"])
        arguments.resolve_once()
        arguments.check_server_args()
    return arguments


def _formats(facts: dict[str, Any]) -> dict[str, Any]:
    """The formats that SGLang would have added to its list, had it seen this GPU at import."""
    from sglang.srt.layers import quantization

    formats = {}
    if facts["is_cuda"] or facts["is_gfx95"]:
        formats["mxfp4"] = quantization.Mxfp4Config
    if facts["is_hip"]:
        formats["gptq"] = quantization.GPTQConfig
    return formats


def _always(answer: object) -> Callable[..., object]:
    return lambda *_, **__: answer


def _modules_with(name: str) -> list[Any]:
    """SGLang's modules that have defined or imported this function."""
    modules = list(sys.modules.items())
    return [each for key, each in modules if key.startswith("sglang.") and name in vars(each)]


def _facts(device: Device) -> dict[str, Any]:
    is_cuda = device.vendor == "NVIDIA"
    target = device.compute_capability
    major, minor = map(int, target.split(".")) if is_cuda else _AMD_CAPABILITIES[target]
    return {
        "is_cuda": is_cuda,
        "is_hip": not is_cuda,
        "has_flashinfer": is_cuda,
        "is_sm90": is_cuda and major == 9,
        "is_hopper_with_cuda_12_3": is_cuda and major == 9,
        "is_sm100": major == 10,
        "is_sm100_or_sm110": major == 10,
        "is_sm120": major == 12,
        "is_blackwell": major >= 10,
        "is_integrated_gpu": False,
        "is_gfx942": target == "gfx942",
        "is_gfx95": target == "gfx950",
        "device_sm": 10 * major + minor,
        "device_capability": (major, minor),
    }


@cache
def _import_sglang() -> None:
    """Modules that load kernels for a GPU must be imported while SGLang still sees none."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    logging.disable(logging.WARNING)
    mock_packages("torchvision", "IPython", "sgl_kernel")
    import sglang.srt.layers.quantization
    import sglang.srt.server_args  # noqa: F401
