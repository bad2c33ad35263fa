"""What a plan may change besides the GPU, the tensor parallelism and the batch limits."""

import math
from dataclasses import dataclass, replace

from ...estimators.serving.memory import kv_pool
from ...models.base.settings import with_options
from ...models.base.units import GIB
from ...models.hardware.devices import Device
from ...models.hardware.tiers import port_bytes_per_s
from ...models.llm.architecture import Architecture
from ...models.records.calibration import Calibration
from ...models.serving.deployment import Deployment
from ...models.serving.engine_config import EngineConfig

_HOST_CACHE_RATIO = 1.5  # Rented nodes have about this many times their GPU memory to spare.
_KV_CACHE_SHARE = 0.15  # Offloading weights should free this share of a GPU for the KV cache.


@dataclass(frozen=True)
class SearchSpace:
    """The kinds of design that the user lets the search try."""

    disaggregate: bool = True
    try_fp8: bool = False
    choose_router: bool = True


DEFAULT_SPACE = SearchSpace()


def precisions(deployment: Deployment, model: Architecture, space: SearchSpace) -> list[Deployment]:
    """Lists the deployment in each precision to try, from the most accurate to the least."""
    found = [deployment]
    if space.try_fp8 and not (deployment.weight_dtype or model.precision.quantised):
        found.append(replace(deployment, weight_dtype="fp8"))
    if space.try_fp8 and not deployment.kv_dtype and model.precision.kv != "fp8":
        found.append(replace(found[-1], kv_dtype="fp8"))
    return found


def with_host_cache(deployment: Deployment, device: Device) -> Deployment:
    """Adds a prefix cache in the host's memory."""
    size_gib = deployment.tp * round(_HOST_CACHE_RATIO * device.memory_bytes / GIB)
    return with_options(deployment, kv_offload_gib=float(size_gib))


def weights_to_offload_gib(
    config: EngineConfig, calibration: Calibration, longest_step_s: float
) -> int | None:
    """Returns how much of each GPU's weights must stay on the host for the rest to fit.

    It returns None if the host cannot hold them, or no step could fetch them in `longest_step_s`.
    """
    pool = kv_pool(config, calibration)
    model = config.architecture
    weights_bytes = config.stage.weights_bytes
    wanted_bytes = max(
        _KV_CACHE_SHARE * config.device.memory_bytes, pool.sequence_bytes(config.context)
    )
    # The GPU also holds two layers in flight.
    size_bytes = wanted_bytes - pool.size_bytes + 2 * weights_bytes / model.layers
    read_bytes = size_bytes * model.active_parameters / model.parameters
    is_quick = read_bytes / port_bytes_per_s(config.device, "host") < longest_step_s
    size_gib = math.ceil(size_bytes / GIB)
    fits = size_gib * GIB < min(weights_bytes, config.tier().free_bytes / config.gpus)
    return size_gib if is_quick and fits else None
