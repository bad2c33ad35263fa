"""Will it fit, and what takes the room."""

import math
from dataclasses import dataclass

from ..models.architecture import Architecture
from ..models.calibration import Calibration, Footprint
from ..models.deployment import Deployment, resolve
from ..models.engines import Limits
from ..models.results import Record, Result, record
from .memory import CUDA_CONTEXT_BYTES, engine_memory, kv_pool, server_memory

_CHUNK_TOKENS = 8192  # long prompts are taken to run in chunks, as engines run them


@dataclass(frozen=True)
class Memory(Result):
    """Bytes are for the fullest GPU. `docs/commands.md` explains the fields."""

    model: str
    gpu: str | None
    context: int
    batch: int
    weight_dtype: str
    kv_dtype: str
    parameters: int
    active_parameters: int
    weights_bytes: int
    kv_bytes: int
    activations_bytes: int
    overhead_bytes: int
    peak_bytes: int
    capacity_bytes: int | None
    fits: bool | None
    bound_by: str
    kv_pool_tokens: int | None
    warnings: list[str]
    record: Record


def preflight(
    model: Architecture, deployment: Deployment, batch: int, calibration: Calibration, served: bool
) -> Memory:
    """`served` sizes the engine's own buffers and pool; otherwise just this batch runs."""
    shard, precision = deployment.shard, deployment.precision(model)
    model.check(shard)
    context = deployment.context or model.context or _CHUNK_TOKENS
    server = resolve(model, deployment) if served or deployment.gpu else None
    kv_bytes = math.ceil(batch * model.state(shard, precision).size_bytes(context))
    limits = Limits(batch, min(batch * context, _CHUNK_TOKENS))
    memory = engine_memory(model, shard, precision, limits, Footprint(**calibration.footprint))
    memory, pool = memory._replace(graphs=0), None
    if server and served:
        memory, pool = server_memory(server, calibration), kv_pool(server, calibration)
    sizes = {
        "weights": round(memory.weights),
        "kv_cache": kv_bytes,
        "activations": round(memory.activations),
        "overhead": round(memory.runtime + memory.graphs + CUDA_CONTEXT_BYTES),
    }
    fits = sum(sizes.values()) <= server.device.memory_bytes if server else None
    if pool:
        fits = batch * pool.sequence_bytes(context) <= pool.size_bytes
    warnings = list(model.caveats)
    if context > (model.context or context):
        warnings.append(f"{context:,} tokens exceed the model's context of {model.context:,}.")
    return Memory(
        model.name,
        server.device.id if server else None,
        context,
        batch,
        precision.weight_dtype,
        precision.kv,
        model.parameters,
        model.active_parameters,
        sizes["weights"],
        kv_bytes,
        sizes["activations"],
        sizes["overhead"],
        peak_bytes=sum(sizes.values()),
        capacity_bytes=round(server.device.memory_bytes) if server else None,
        fits=fits,
        bound_by=max(sizes, key=sizes.__getitem__),
        kv_pool_tokens=pool.tokens if pool else None,
        warnings=warnings,
        record=record(calibration, server.engine if server and served else None),
    )
