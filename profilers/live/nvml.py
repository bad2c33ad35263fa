"""Finds the GPUs of this machine through NVML, NVIDIA's management library."""

import os
from contextlib import suppress
from typing import Any, NamedTuple


class LocalGpu(NamedTuple):
    """A GPU or a MIG instance. Its memory is None where the driver does not report it."""

    name: str
    uuid: str
    total_bytes: int | None
    free_bytes: int | None


def visible_gpus() -> list[LocalGpu]:
    """List the GPUs in the order of CUDA_VISIBLE_DEVICES, or none without a GPU or a driver.

    That variable's numbers are taken in NVML's order, which is CUDA's too unless a machine mixes
    GPU types. For a GPU in MIG mode, a number means its first instance.
    """
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            cards = [_card(index) for index in range(pynvml.nvmlDeviceGetCount())]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return []
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return [next(iter(card.values())) for card in cards if card]
    visible = []
    for word in map(str.strip, listed.split(",")):
        named = [
            gpu
            for index, card in enumerate(cards)
            for name, gpu in card.items()
            if word == str(index) or (len(word) > len("GPU-") and name.startswith(word))
        ]
        if not named:  # CUDA stops at the first entry that it cannot use
            break
        visible.append(named[0])
    return visible


def _card(index: int) -> dict[str, LocalGpu]:
    """Return what CUDA can use of one GPU, under each name that selects it.

    The result is empty for a GPU that cannot be reached.
    """
    import pynvml

    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        whole = _described(handle)
    except pynvml.NVMLError:  # one GPU that is lost, or closed to a container, hides no other
        return {}
    names = {}
    # Neither a GPU without MIG nor an older binding answers these calls.
    with suppress(pynvml.NVMLError, AttributeError):
        for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with suppress(pynvml.NVMLError):  # most indices hold no instance
                own = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
                instance = _described(own)
                names[instance.uuid] = instance
                # Drivers before release 470 name an instance by its GPU and its two numbers.
                gpu_instance = pynvml.nvmlDeviceGetGpuInstanceId(own)
                compute_instance = pynvml.nvmlDeviceGetComputeInstanceId(own)
                names[f"MIG-{whole.uuid}/{gpu_instance}/{compute_instance}"] = instance
    return {whole.uuid: next(iter(names.values()), whole)} | names


def _described(handle: Any) -> LocalGpu:
    import pynvml

    name = pynvml.nvmlDeviceGetName(handle)
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError:  # as on DGX Spark, and for a MIG parent inside a container
        return LocalGpu(name, uuid, None, None)
    return LocalGpu(name, uuid, memory.total, memory.free)
