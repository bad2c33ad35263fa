"""The memory that inference needs on its fullest GPU, with or without an engine."""

from collections.abc import Mapping
from typing import Any

from ...estimators.memory.overhead import MemoryOverhead
from ...estimators.serving.memory import (
    CUDA_CONTEXT_BYTES,
    forward_bytes,
    kv_pool,
    logged_tokens,
    pool_bytes,
    server_memory,
)
from ...estimators.serving.startup import (
    budget_fault,
    limit_warnings,
    startup_error,
    state_blocks_bytes,
    with_startable_limit,
)
from ...models.base.errors import InputError, check_range
from ...models.base.settings import build
from ...models.hardware.devices import Device
from ...models.llm.architecture import Architecture
from ...models.llm.sizes import fullest_stage
from ...models.records.calibration import Calibration
from ...models.serving.deployment import Deployment, resolve
from ...models.serving.engine_config import EngineConfig
from .model import USUAL_CONTEXT, MemoryModel, PeakMemory, with_overhead

_CHUNK_TOKENS = 8192  # long prompts are taken to run in chunks
_LOGIT_BYTES = 6  # the last token's logits, and their 32-bit copy
_ENGINE_DOUBT = 0.2  # of an engine's own memory; vLLM's logs all lie well within it
_LEAST_USEFUL_LIMIT = 16  # on an engine's sequences; a lower one saves next to nothing
ENGINE_OPTIONS = (
    "engine",
    "engine_version",
    "memory_fraction",
    "max_num_seqs",
    "max_batched_tokens",
    "max_graph_tokens",
    "text_only",
)


class InferenceNeeds(MemoryModel):
    """Just this batch, with no engine around it."""

    def __init__(
        self,
        model: Architecture,
        options: Mapping[str, Any],
        calibration: Calibration,
        server: EngineConfig | None = None,
    ) -> None:
        deployment = build(Deployment, options)
        self._chunked = model.is_decoder and (not server or server.engine.chunked)
        self.batch, self.context = (
            options.get("batch", 1),
            deployment.context or model.context or USUAL_CONTEXT,
        )
        check_range("batch", self.batch, 1, 10**6)
        self._model = model
        self._parallel = deployment.parallel
        self._precision = model.precision.overridden(deployment.weight_dtype, deployment.kv_dtype)
        if server:
            self._precision = server.precision
        model.check_parallel(self._parallel)
        self.gpus = max(deployment.tp, deployment.ep) * deployment.pp
        self.weight_dtype = self._precision.weight_dtype
        self._stage = (
            server.stage if server else fullest_stage(model, self._parallel, self._precision)
        )
        self._token_bytes = forward_bytes(model, self._parallel, self._precision)
        self._unseen = MemoryOverhead(calibration)
        placement = server.mechanisms.placement if server else deployment.mechanisms.placement
        state = server.stored_state if server else self._stage.state
        self._state = deployment.mechanisms.retention.kept(state)
        self._gpu_share = placement.kv_gpu_share(model, self._parallel)
        self._offloaded, self._placement = placement.weights(self._stage, model.layers), placement
        self._weights_bytes = self._stage.weights_bytes - self._offloaded.stored_bytes
        self._weights_bytes += self._offloaded.buffer_bytes

    def _sequences(self, batch: int) -> int:
        """On the fullest attention rank."""
        return -(-batch // self._parallel.dp)

    def at(self, batch: int, context: int) -> PeakMemory:
        model, batch = self._model, self._sequences(batch)
        tokens = batch * context
        parts = {
            "weights": self._weights_bytes,
            "kv_cache": batch * self._state.size_bytes(context) * self._gpu_share,
            "activations": self._token_bytes
            * (min(tokens, _CHUNK_TOKENS) if self._chunked else tokens),
            "logits": model.is_decoder * batch * model.embedding.vocabulary * _LOGIT_BYTES,
        }
        # Weights are loaded once and never freed, so unlike training's states they leave no gaps.
        need = with_overhead(parts | {"weights": 0}, self._unseen, self.gpus > 1)
        sizes = [(size or 0) + parts["weights"] for size in need[1:]]
        return PeakMemory(need.parts | {"weights": parts["weights"]}, *sizes)

    def facts(self) -> dict[str, Any]:
        cache_bytes = self._sequences(self.batch) * self._state.size_bytes(self.context)
        away_bytes = self._offloaded.stored_bytes + cache_bytes * self._placement.kv_offload_share
        return {
            "kv_dtype": self._precision.kv,
            "weights_bytes": round(self._weights_bytes),
            "offloaded_bytes": round(away_bytes),
            "weights_by_role": {
                role: round(size) for role, size in self._stage.weights_by_role.items()
            },
            "kv_bytes": round(cache_bytes * self._gpu_share),
        }


class ServingNeeds(InferenceNeeds):
    """An engine takes what it may at start-up. The peak is what it would need for this batch."""

    def __init__(
        self,
        model: Architecture,
        options: Mapping[str, Any],
        calibration: Calibration,
        server: EngineConfig,
    ) -> None:
        super().__init__(model, {**options, **vars(server.parallel)}, calibration, server)
        self.engine = server.engine
        self.is_measured = server.engine.name == "vllm"
        if fault := budget_fault(server, self.context):
            raise InputError(f"{fault}. Raise --max-batched-tokens, or lower --context.")
        self._starts = not startup_error(server, calibration, self.context)
        self._server = started = with_startable_limit(server, calibration)
        self.warnings = limit_warnings(server, started)
        self._pool = pool = kv_pool(started, calibration)
        self._least_pool_bytes = state_blocks_bytes(server, pool) if server.given_num_seqs else 0
        self._memory = memory = server_memory(started, calibration)
        self._parts = {
            "weights": memory.weights,
            "activations": memory.activations,
            "overhead": memory.runtime + memory.graphs + memory.tables + CUDA_CONTEXT_BYTES,
        }
        outside_bytes = server.device.memory_bytes - pool_bytes(started, memory)
        self._parts["margin"] = max(outside_bytes - sum(self._parts.values()), 0)
        own_bytes = memory.runtime + memory.activations + memory.graphs
        if server.engine.pool == "static":  # the other two come out of a reserve of known size
            own_bytes = memory.runtime + CUDA_CONTEXT_BYTES
        self._doubt_bytes = own_bytes * _ENGINE_DOUBT * (1 if self.is_measured else 3)
        is_widened = server.precision.base == "fp32" and "weight_dtype" not in options
        self.needs_fp32 = is_widened and server.engine.avoids_fp16

    def lower_limits(self) -> list[int]:
        limit = self._server.limits.max_num_seqs
        least = max(self._sequences(self.batch), _LEAST_USEFUL_LIMIT)
        halves = (limit >> power for power in range(1, limit.bit_length()))
        return [each for each in halves if each >= least]

    def at(self, batch: int, context: int) -> PeakMemory:
        batch_bytes = self._pool.batch_bytes(self._sequences(batch), context)
        cache_bytes = max(batch_bytes, self._least_pool_bytes) * self._gpu_share
        cache_bytes += self._pool.state_pool_bytes
        parts = self._parts | {"kv_cache": cache_bytes}
        peak_bytes = sum(parts.values())
        memory = self._memory
        allocated_bytes = memory.weights + memory.tables + memory.activations + cache_bytes
        return PeakMemory(
            parts,
            low_bytes=peak_bytes - self._doubt_bytes,
            peak_bytes=peak_bytes,
            high_bytes=peak_bytes + self._doubt_bytes,
            allocated_bytes=allocated_bytes,
            reserved_bytes=allocated_bytes + memory.graphs,
        )

    def facts(self) -> dict[str, Any]:
        pool = self._pool
        return super().facts() | {
            "kv_pool_bytes": max(0, pool.size_bytes + pool.state_pool_bytes),
            "kv_pool_tokens": logged_tokens(self._server, pool),
            "engine_starts": self._starts,
            "max_concurrency": pool.sequences(self.context) * self._parallel.dp,
        }


def _default_engine_runs(model: Architecture, deployment: Deployment) -> bool:
    """vLLM loads no GGUF file, spreads experts only over its TP group, and attends only to a cache
    that is on the GPU."""
    return (
        model.is_decoder
        and not model.source.lower().endswith(".gguf")
        and deployment.tp % deployment.ep == 0
        and not deployment.mechanisms.placement.kv_offload_share
    )


def inference_needs(
    model: Architecture, options: Mapping[str, Any], calibration: Calibration, device: Device | None
) -> MemoryModel:
    """On a GPU, a decoder runs in the default engine unless another is named, as in `simulate`.

    What that engine cannot run is sized with no engine around it.
    """
    deployment = build(Deployment, options)
    is_named = any(key in options for key in ENGINE_OPTIONS)
    if not device or not (is_named or _default_engine_runs(model, deployment)):
        return InferenceNeeds(model, options, calibration)
    server = resolve(model, deployment, device=device)
    if server.engine.pool == "none":
        return InferenceNeeds(model, options, calibration, server)
    return ServingNeeds(model, options, calibration, server)
