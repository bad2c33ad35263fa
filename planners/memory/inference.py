"""An inference job's peak memory, from the model in `estimators/memory/kv_pool.py`."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from ...estimators.intervals import Spread
from ...estimators.memory import startup
from ...estimators.memory.kv_pool import (
    CUDA_CONTEXT_BYTES,
    KvPool,
    batch_memory,
    engine_memory,
    kv_pool,
    logged_tokens,
)
from ...estimators.memory.overhead import MemoryOverhead
from ...models.base.dtypes import DTYPES
from ...models.base.errors import InputError, check_range, flag
from ...models.base.settings import build
from ...models.ggml.mixes import as_gguf
from ...models.hardware.devices import Device
from ...models.serving.deployment import Deployment
from ...models.serving.engine_config import EngineConfig
from ...models.serving.engines import ENGINE_OPTIONS, EngineSpec, SchedulerConfig
from ...models.serving.placement import OFFLOADS
from ...models.serving.resolve import resolve
from ...models.traffic.contents import served_for
from ..engines.launch import start_warnings
from ..engines.table import load_table
from .model import USUAL_CONTEXT, Ladder, MemoryModel, PeakMemory, Query, with_overhead

_CHUNK_TOKENS = 8192  # with no engine, a decoder is taken to run long prompts in such chunks
_FILE_TYPES = ("q8_0", "q6_k", "q5_k_m", "q4_k_m")  # that lose little, from the widest
# The assumed errors of an engine's own memory. vLLM's logs all lie well within the first.
_VLLM_SPREAD = Spread(0.8, 1.2)
_OTHER_ENGINES_SPREAD = Spread(0.4, 1.6)
# Without a pool to fill, nothing depends on the GPU, so this stands in where none is known.
_ANY_GPU = Device("any GPU", sms=1, memory_mib=1, bandwidth_gb_s=1, fp16_tflops=1, tdp_w=1)


def _server(query: Query, deployment: Deployment) -> EngineConfig:
    """On a GPU, a decoder runs in the default engine unless another is named, as in `simulate`.

    Anything else runs in no engine, which is one with no pool that loads the model as it is stored.
    """
    model, options, _, device = query
    if deployment.task:
        model = served_for(model, deployment.task)
    # vLLM loads no GGUF file, spreads experts only over its TP group, and attends only to a cache
    # that is on the GPU.
    default_engine_runs = (
        model.is_decoder
        and not model.is_gguf
        and deployment.tp % deployment.ep == 0
        and not deployment.mechanisms.placement.kv_offload_share
    )
    if device and (default_engine_runs or options.keys() & ENGINE_OPTIONS):
        return resolve(model, deployment, device=device)
    if given := sorted(options.keys() & {"k_dtype", "v_dtype", "n_cpu_moe"}):
        raise InputError(f"{flag(given[0])} is llama.cpp's. Add --engine llama.cpp and --gpu.")
    model.check_parallel(deployment.parallel)
    context = deployment.context or model.context or USUAL_CONTEXT
    return EngineConfig(
        model,
        device or _ANY_GPU,
        deployment.parallel,
        as_gguf(model, model.precision.overridden(deployment.weight_dtype, deployment.kv_dtype)),
        EngineSpec("none", version="", pool="none", pass_tokens=_CHUNK_TOKENS * model.is_decoder),
        SchedulerConfig(1, context),
        context,
        mechanisms=deployment.mechanisms,
    )


class InferenceMemory(MemoryModel):
    """A batch of sequences in an engine, which may or may not keep a KV pool."""

    def __init__(self, query: Query) -> None:
        calibration = query.calibration
        self.query = query
        self._deployment = build(Deployment, query.options)
        self._asked = asked = _server(query, self._deployment)
        self._server = asked  # as it starts, which may be with a lower limit on sequences
        self.batch = query.options.get("batch", 1)
        check_range("batch", self.batch, 1, 10**6)
        self.context = asked.context
        if (image_tokens := asked.mechanisms.vision.tokens(asked.architecture)) > self.context:
            raise InputError(
                f"The images take {image_tokens:,} tokens, and --context, which includes them, is "
                f"{self.context:,}. Raise it."
            )
        self.gpus = max(asked.parallel.tp, asked.parallel.ep) * asked.parallel.pp
        self.weight_dtype = asked.precision.weight_dtype
        self._pool: KvPool | None = None
        if asked.engine.pool != "none":
            if error := startup.token_budget_error(asked, self.context):
                raise InputError(f"{error}. Raise --max-batched-tokens, or lower --context.")
            self.engine = asked.engine
            self.is_measured = asked.engine.name == "vllm"
            self._server = startup.with_startable_limit(asked, calibration)
            pool = kv_pool(self._server, calibration)
            min_bytes = startup.state_blocks_bytes(asked, pool) if asked.given_num_seqs else 0
            self._pool = pool._replace(min_bytes=min_bytes)
        self._overhead = MemoryOverhead(calibration)
        self._memory = engine_memory(self._server, calibration)

    @cached_property
    def _start_warnings(self) -> list[str]:
        return start_warnings(self._asked, self._deployment) if self._pool else []

    def warnings(self) -> list[str]:
        return self._start_warnings + startup.limit_warnings(self._asked, self._server)

    def _rank_batch(self, batch: int) -> int:
        """The sequences of the fullest data-parallel attention group."""
        return -(-batch // self._server.parallel.attention_dp)

    def at(self, batch: int, context: int) -> PeakMemory:
        parts = batch_memory(
            self._server, self._memory, self._pool, self._rank_batch(batch), context
        )
        return self._with_engine_error(parts) if self._pool else self._with_allocator(parts)

    def _with_allocator(self, parts: dict[str, float]) -> PeakMemory:
        """Add the overhead that was learned from training runs. Weights are left out of that: they
        are loaded once and never freed, so unlike training's states they leave no gaps."""
        others, *sizes = with_overhead(parts | {"weights": 0}, self._overhead, self.gpus > 1)
        return PeakMemory(others | parts, *(size + parts["weights"] for size in sizes))

    def _with_engine_error(self, parts: dict[str, float]) -> PeakMemory:
        """Weights and cache are exact, so only the engine's own memory can be off."""
        memory = self._memory
        uncertain_bytes = memory.runtime + memory.activations + memory.graphs
        if self._server.engine.pool == "static":  # the last two come out of a reserve of known size
            uncertain_bytes = memory.runtime + CUDA_CONTEXT_BYTES
        spread = _VLLM_SPREAD if self.is_measured else _OTHER_ENGINES_SPREAD
        below_bytes, above_bytes = spread.margins(uncertain_bytes)
        peak_bytes = sum(parts.values())
        allocated_bytes = memory.weights + memory.tables + memory.activations + parts["kv_cache"]
        return PeakMemory(
            parts,
            peak_bytes - below_bytes,
            peak_bytes,
            peak_bytes + above_bytes,
            allocated_bytes,
            reserved_bytes=allocated_bytes + memory.graphs,
            needed_bytes=peak_bytes,
        )

    @property
    def _cache_bytes(self) -> float:
        """What the job's own batch stores, on one GPU and in its tier, before any padding."""
        state = self._server.mechanisms.retention.kept(self._server.stored_state)
        return self._rank_batch(self.batch) * state.size_bytes(self.context)

    @property
    def _offloaded_bytes(self) -> int:
        """The weights and the cache that one GPU keeps in the offload tier."""
        share = self._server.mechanisms.placement.kv_offload_share
        return round(self._server.offloaded.stored_bytes + self._cache_bytes * share)

    def _offloaded(self, node_gpus: int) -> dict[str, float]:
        size_bytes = self._offloaded_bytes * node_gpus
        return {self._server.mechanisms.placement.offload_tier: size_bytes} if size_bytes else {}

    def result_fields(self) -> dict[str, Any]:
        config = self._server
        fields = {
            "kv_dtype": config.precision.kv,
            "weights_bytes": round(self._memory.weights),
            "weights_by_role": {role: round(n) for role, n in config.stage.weights_by_role.items()},
            "kv_bytes": round(self._cache_bytes * config.kv_gpu_share),
            "offloaded_bytes": self._offloaded_bytes,
        }
        if self._pool:
            # An engine that neither checks its context nor sets it aside cuts it to fit.
            has_slots = load_table(config.engine.name).facts.get("has_slots")
            tokens = None if config.engine.checks_context or has_slots else 1
            error = startup.startup_error(self._asked, self.query.calibration, tokens)
            fields["engine_starts"] = not (error or self._start_warnings)
        if (pool := self._pool) and config.architecture.is_decoder:  # An encoder keeps no cache.
            fields |= {
                "kv_pool_bytes": max(0, pool.size_bytes + pool.state_pool_bytes),
                "kv_pool_tokens": logged_tokens(config, pool),
                "max_concurrency": pool.sequences(self.context) * config.parallel.attention_dp,
            }
        return fields

    def ladders(self) -> Iterator[Ladder]:
        options = self.query.options
        if options.get("memory_fraction", 1) < startup.USUAL_MEMORY_FRACTION:
            yield [{"memory_fraction": startup.USUAL_MEMORY_FRACTION}]
        if self._pool:
            yield list(startup.lower_limits(self._server, self._rank_batch(self.batch)))
        if self._server.engine.backend:
            yield from self._llama_cpp_ladders()
            return
        # Tensor parallelism comes first, and each depth of pipeline tries its widest layout first.
        wider = self._doublings("tp")
        yield wider + [
            {**width, **depth} for depth in self._doublings("pp") for width in [*wider[::-1], {}]
        ]
        yield [{"kv_dtype": "fp8"}]
        # An engine that chose fp32 for want of bf16 on this GPU runs the model in no narrower type.
        is_widened = self._server.precision.base == "fp32" and "weight_dtype" not in options
        if not (is_widened and self._server.engine.avoids_fp16):
            bits = DTYPES[self.weight_dtype].bits
            narrower = (name for name in ("bf16", "fp8", "int4") if DTYPES[name].bits < bits - 1)
            yield [{"weight_dtype": name} for name in narrower]

    def _llama_cpp_ladders(self) -> Iterator[Ladder]:
        """A machine's other GPUs, its own types, and then the host: for any experts, or layers."""
        model = self._server.architecture
        most = self._server.device.gpus_per_node // self.query.options.get("tp", 1)
        yield [step for step in self._doublings("pp") if step["pp"] <= most]
        yield [{"kv_dtype": "q8_0"}]
        bits = DTYPES[self.weight_dtype].bits
        yield [{"weight_dtype": name} for name in _FILE_TYPES if DTYPES[name].bits < bits - 0.5]
        placed = self.query.options.keys() & OFFLOADS
        if self._server.device.has_unified_memory or placed - {"n_cpu_moe", "gpu_layers"}:
            return
        if model.experts:
            yield [{"n_cpu_moe": layers} for layers in range(1, model.layers + 1)]
        else:
            yield [{"gpu_layers": layers} for layers in range(model.layers, 0, -1)]
