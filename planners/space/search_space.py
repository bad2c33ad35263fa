"""What a plan may change beside the GPU, the layout and the batch limits."""

import math
from dataclasses import dataclass, replace
from typing import Any

from ...estimators.serving.memory import kv_pool
from ...models.base.units import GIB
from ...models.hardware.devices import Device
from ...models.hardware.tiers import port_bytes_per_s
from ...models.llm.architecture import Architecture
from ...models.records.calibration import Calibration
from ...models.serving.deployment import Deployment
from ...models.serving.engine_config import EngineConfig

_HOST_CACHE_RATIO = 1.5  # to a GPU's own memory; rented nodes have about that to spare
_CACHE_ROOM = 0.15  # of a GPU's memory, that offloading weights should leave for the cache
NOTABLE_HITS = 0.02  # of prompt tokens, below which no design is built around prefixes


@dataclass(frozen=True)
class SearchSpace:
    disaggregate: bool = True
    try_fp8: bool = False
    choose_router: bool = True


DEFAULT_SPACE = SearchSpace()


def with_group(deployment: Deployment, group: str, **values: Any) -> Deployment:
    changed = {group: replace(getattr(deployment.mechanisms, group), **values)}
    return replace(deployment, mechanisms=replace(deployment.mechanisms, **changed))


def precisions(deployment: Deployment, model: Architecture, space: SearchSpace) -> list[Deployment]:
    """From the one that changes the model's output least. What the user has fixed stays."""
    found, stored = [deployment], model.precision
    if space.try_fp8 and not (deployment.weight_dtype or stored.quantised):
        found.append(replace(deployment, weight_dtype="fp8"))
    if space.try_fp8 and not deployment.kv_dtype and stored.kv != "fp8":
        found.append(replace(found[-1], kv_dtype="fp8"))
    return found


def with_host_cache(deployment: Deployment, device: Device) -> Deployment:
    size_gib = deployment.tp * round(_HOST_CACHE_RATIO * device.memory_bytes / GIB)
    return with_group(deployment, "cache", kv_offload_gib=float(size_gib))


def offloaded_gib(
    server: EngineConfig, calibration: Calibration, longest_step_s: float
) -> int | None:
    """Of each GPU's weights, so that the rest fits. None if no step could fetch them in time."""
    pool, model = kv_pool(server, calibration), server.architecture
    weights_bytes = server.stage.weights_bytes
    room_bytes = max(_CACHE_ROOM * server.device.memory_bytes, pool.sequence_bytes(server.context))
    size_bytes = room_bytes - pool.size_bytes + 2 * weights_bytes / model.layers
    read_bytes = size_bytes * model.active_parameters / model.parameters
    is_quick = read_bytes / port_bytes_per_s(server.device, "host") < longest_step_s
    size_gib = math.ceil(size_bytes / GIB)
    fits = size_gib * GIB < min(weights_bytes, server.tier().free_bytes / server.gpus)
    return size_gib if is_quick and fits else None
