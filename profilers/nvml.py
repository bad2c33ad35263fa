"""The GPUs of this machine, through NVIDIA's management library."""

import os
from typing import NamedTuple


class LocalGpu(NamedTuple):
    name: str
    uuid: str
    total_bytes: int
    free_bytes: int


def visible_gpus() -> list[LocalGpu]:
    """In the order of CUDA_VISIBLE_DEVICES. Empty without a GPU or a driver.

    Its numbers are taken in NVML's order, which is CUDA's too unless a machine mixes GPU types.
    """
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            gpus = []
            for index in range(pynvml.nvmlDeviceGetCount()):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
                name, uuid = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetUUID(handle)
                gpus.append(LocalGpu(name, uuid, memory.total, memory.free))
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return []
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return gpus
    visible = []
    for word in map(str.strip, listed.split(",")):
        named = [
            g
            for i, g in enumerate(gpus)
            if word == str(i) or (len(word) > 4 and g.uuid.startswith(word))
        ]
        if not named:  # CUDA stops at the first entry that it cannot use
            break
        visible.append(named[0])
    return visible
