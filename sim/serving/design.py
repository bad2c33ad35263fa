"""All that the simulator needs to know of a deployment."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ...estimators.serving.confidence import ServingConfidence
from ...estimators.serving.memory import KvPool, require_pool
from ...estimators.serving.sm_partition import partitioned_costs
from ...estimators.serving.startup import (
    max_running_sequences,
    max_startable_sequences,
    startup_error,
    with_startable_limit,
)
from ...estimators.serving.step import StepCosts
from ...estimators.serving.tables import StepTables
from ...models.base.errors import DoesNotFitError, error_context
from ...models.records.calibration import Calibration
from ...models.serving.deployment import Deployment, resolve_prefill
from ...models.serving.engine_config import EngineConfig
from ...models.traffic.workloads import Workload
from ..core.sequence import sequence_maker
from ..engine.kv_cache import KVCacheManager
from .routers import Router

PoolOf = Callable[[EngineConfig, Calibration, int], KvPool]  # the last is the number of replicas


@dataclass(frozen=True)
class Design:
    costs: StepCosts
    kv_pool: KvPool
    replicas: int = 1
    router: str | Router = "least_loaded"
    prefill: "Design | None" = None  # a pool of its own; these replicas then decode
    crowded: tuple[StepCosts, StepCosts] | None = None  # prefill and decode, on the same GPUs

    @property
    def pools(self) -> list["Design"]:
        return [self, self.prefill] if self.prefill else [self]

    @property
    def lanes(self) -> int:
        """A pipeline keeps one batch in each stage. Each runs as an engine with its share of the
        cache, whose steps take as long as a pass through all stages."""
        return self.costs.server.parallel.pp

    @property
    def rank_pool(self) -> KvPool:
        """Of one lane and one attention rank, which must hold a request whole."""
        return self.kv_pool._replace(size_bytes=self.kv_pool.size_bytes // self.lanes)

    @property
    def lane_pool(self) -> KvPool:
        """Attention ranks are taken to fill evenly."""
        size_bytes = self.rank_pool.size_bytes * self.costs.server.parallel.dp
        return self.kv_pool._replace(size_bytes=size_bytes)

    def rejects(self, workload: Workload, decodes: bool = True) -> NDArray[np.bool_]:
        """The requests that exceed the context, or would not fit even alone."""
        server, kv, lengths = self.costs.server, self.rank_pool, workload.total_tokens
        generation, kv_pool = server.mechanisms.generation, KVCacheManager(kv, server, decodes)
        room_bytes = kv.size_bytes
        if not server.adapter_slots:
            room_bytes -= server.adapter_bytes // self.lanes
        make, rejected = sequence_maker(workload, generation), lengths > server.context
        # A long prompt is the cheaper case, since samples share it. So try the longest as answers.
        worst = make(int(lengths.argmax()))
        worst.start, worst.last = 0, worst.last + 2
        if kv_pool.held_bytes(worst, worst.last + 1) > room_bytes:
            for request in np.flatnonzero(~rejected).tolist():
                sequence = make(request)
                length = sequence.last + 1 if decodes else sequence.start
                rejected[request] = kv_pool.needed_bytes(sequence, length) > room_bytes
        return rejected | self.prefill.rejects(workload, False) if self.prefill else rejected

    def sized(self, replicas: int, prefill_replicas: int = 0) -> "Design":
        prefill = self.prefill and self.prefill.sized(prefill_replicas or self.prefill.replicas)
        return replace(self, replicas=replicas, prefill=prefill)


def _required_pool(server: EngineConfig, calibration: Calibration, replicas: int) -> KvPool:
    """The pool, if the engine starts. A context that was not given is taken to be cut to fit."""
    kv_pool = require_pool(server, calibration, sharers=replicas)
    is_checked = server.engine.checks_context and server.is_context_given
    tokens = server.context if is_checked and not server.kv_cache_tokens else 1
    if not (fault := startup_error(server, calibration, tokens)):
        return kv_pool
    if server.kv_cache_tokens:
        cure = "Change or drop --kv-cache-tokens."
    elif sequences := max_startable_sequences(server, calibration, tokens):
        cure = f"It starts with --max-num-seqs {sequences} or less."
    else:
        cure = "Lower --context, or give the engine more room."
    raise DoesNotFitError(f"{server} does not fit: {fault}. {cure}")


def step_slowdown(server: EngineConfig, calibration: Calibration, cautious: bool) -> float:
    """The factor on step times: the slow end of their interval, or the middle."""
    return ServingConfidence(server, calibration).spread("step")[1] if cautious else 1.0


def make_design(
    deployment: Deployment,
    server: EngineConfig,
    calibration: Calibration,
    slowdown: float = 1.0,
    tables: Callable[[EngineConfig, Calibration], StepTables] = StepTables,
    pool_of: PoolOf = _required_pool,
) -> Design:
    running = deployment.replicas - deployment.spare
    server = with_startable_limit(server, calibration)
    kv_pool = pool_of(server, calibration, running + deployment.mechanisms.phases.prefill_replicas)
    if (sequences := max_running_sequences(server, kv_pool)) < server.limits.max_num_seqs:
        server = replace(server, limits=server.limits._replace(max_num_seqs=sequences))
    costs, prefill = StepCosts(server, calibration, slowdown, tables(server, calibration)), None
    if (own := deployment.prefill) and (sender := resolve_prefill(server, deployment)):
        with error_context("In the prefill pool"):
            prefill = make_design(own, sender, calibration, slowdown, tables, pool_of)
    crowded = partitioned_costs(costs, calibration)
    return Design(costs, kv_pool, running, deployment.router, prefill, crowded)
