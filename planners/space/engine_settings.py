"""The settings that a plan gives an engine, so that it starts and keeps most of its defaults."""

import math
from dataclasses import replace

from ...estimators.serving.memory import kv_pool
from ...estimators.serving.startup import max_startable_sequences, startup_error
from ...models.base.units import GIB
from ...models.llm.architecture import Architecture
from ...models.records.calibration import Calibration
from ...models.serving.cuda_graphs import captured_graphs
from ...models.serving.deployment import Deployment, resolve, resolve_prefill
from ...models.serving.engine_config import EngineConfig
from ...models.traffic.sharing import RequestTraits
from ..engines.launch import unsupported
from ..search import first_passing
from .search_space import with_group

CONTEXT_GRAIN = 1024
# An engine refuses to start unless its pool holds one request of the full context, and the pool is
# only estimated. So a layout must start even if its pool is this much smaller.
_LEAST_SPARE_BYTES = 0.5 * GIB
# A context that the traffic does not need is offered only with more to spare.
_AMPLE_SPARE_BYTES = 1.5 * GIB
_AMPLE_SPARE_SHARE = 0.1
_MOST_ADAPTER_SLOTS = 64
_MOST_ADAPTER_SHARE = 0.25  # of the pool, that their slots may take


class EngineSettings:
    """Completes deployments of one model. `fixed` has the user's own settings, which always stay,
    and `context` is the number of tokens that the traffic's longest request needs."""

    def __init__(
        self,
        model: Architecture,
        calibration: Calibration,
        fixed: Deployment,
        context: int,
        traits: RequestTraits,
    ) -> None:
        self._model = model
        self._calibration = calibration
        self._fixed = fixed
        self._context = context
        self._traits = traits
        self._adapters = 0 if traits.adapters is None else max(int(traits.adapters.max()) + 1, 1)

    def resolve(self, deployment: Deployment) -> EngineConfig:
        """The replica that the engine would make of this deployment."""
        return resolve(self._model, deployment, has_adapters=self._adapters > 0)

    def with_limits(
        self, deployment: Deployment, sequences: int | None, tokens: int | None
    ) -> Deployment:
        """The deployment with these limits on a step, where None leaves the engine's default.

        Its context is the least that the traffic needs. It may not start; `fault` tells.
        """
        deployment = replace(
            deployment,
            max_num_seqs=self._fixed.max_num_seqs or sequences,
            max_batched_tokens=self._fixed.max_batched_tokens or tokens,
            max_graph_tokens=None,
            context=self._context,
            text_only=self._model.takes_images,
        )
        return self._with_graphs(self._with_state_blocks(self._with_adapter_slots(deployment)))

    def without_idle_cache(self, deployment: Deployment) -> Deployment:
        """For traffic that shares no prefixes: with the prefix cache off, if that frees slots.

        SGLang's cache keeps several copies of each request's recurrent state.
        """
        cache = deployment.mechanisms.cache
        if cache.prefix_caching is not None or cache.kv_offload_gib:
            return deployment
        bare = with_group(deployment, "cache", prefix_caching=False)
        before, after = (
            kv_pool(self.resolve(each), self._calibration).sequence_slots or 0
            for each in (deployment, bare)
        )
        return bare if after > before else deployment

    def refusal(self, deployment: Deployment) -> str:
        """Why the engine would refuse one of its pools whatever the memory, or "" if neither."""
        refusals = (unsupported(server, self._traits) for server in self._servers(deployment))
        return next(filter(None, refusals), "")

    def starts(self, deployment: Deployment) -> bool:
        """Whether the engine takes its settings, and safely has the memory for them."""
        return not (self.refusal(deployment) or self.fault(deployment))

    def fault(self, deployment: Deployment) -> str:
        """Why one of its pools might lack the memory to start, or "" if they safely have it."""
        faults = (self._fault(server, _LEAST_SPARE_BYTES) for server in self._servers(deployment))
        return next(filter(None, faults), "")

    def with_longest_context(self, deployment: Deployment) -> Deployment:
        """With the model's own context if the pool safely holds it, or else as much as it does."""
        most = self._model.context or 0
        if self._fixed.context or most <= self._context:
            return deployment
        if not self.resolve(deployment).engine.chunked:  # a step would have to be as long
            return deployment

        def is_too_long(grains: int) -> bool:
            longer = replace(deployment, context=min(grains * CONTEXT_GRAIN, most))
            return any(
                self._fault(server, _AMPLE_SPARE_BYTES, _AMPLE_SPARE_SHARE)
                for server in self._servers(longer)
            )

        fewest = self._context // CONTEXT_GRAIN + 1
        full = math.ceil(most / CONTEXT_GRAIN)
        too_long = first_passing(is_too_long, fewest, full, guess=full, stride=full)
        if too_long is None:
            return replace(deployment, context=most)
        return replace(deployment, context=max((too_long - 1) * CONTEXT_GRAIN, self._context))

    def _servers(self, deployment: Deployment) -> list[EngineConfig]:
        server = self.resolve(deployment)
        sender = resolve_prefill(server, deployment)
        return [server, sender] if sender else [server]

    def _fault(self, server: EngineConfig, spare_bytes: float, spare_share: float = 0) -> str:
        if fault := startup_error(server, self._calibration):
            return fault
        pool = kv_pool(server, self._calibration)
        left_bytes = pool.size_bytes - pool.prefill_bytes(server.context)
        if left_bytes < max(spare_bytes, spare_share * pool.size_bytes):
            return f"a request of {server.context:,} tokens leaves its KV pool no room for error"
        return ""

    def _with_adapter_slots(self, deployment: Deployment) -> Deployment:
        """A slot for each adapter, or fewer if they would crowd out the KV cache."""
        slots = min(self._adapters, _MOST_ADAPTER_SLOTS)
        while slots:
            deployment = with_group(deployment, "variants", adapter_slots=slots)
            server = self.resolve(deployment)
            room_bytes = kv_pool(server, self._calibration).size_bytes + server.adapter_slots_bytes
            is_small = server.adapter_slots_bytes <= _MOST_ADAPTER_SHARE * room_bytes
            if is_small and not self._fault(server, _LEAST_SPARE_BYTES):
                break
            slots //= 2
        return deployment

    def _with_state_blocks(self, deployment: Deployment) -> Deployment:
        """With no more sequences than vLLM has blocks of recurrent state for."""
        server = self.resolve(deployment)
        if self._fixed.max_num_seqs or not (
            server.state.fixed_bytes and server.engine.checks_states
        ):
            return deployment
        sequences = max_startable_sequences(server, self._calibration)
        if 0 < sequences < server.limits.max_num_seqs:
            return replace(deployment, max_num_seqs=sequences)
        return deployment

    def _with_graphs(self, deployment: Deployment) -> Deployment:
        """A low limit on sequences also shrinks vLLM's CUDA graphs. This keeps their usual size."""
        server = self.resolve(deployment)
        usual = self.resolve(replace(deployment, max_num_seqs=None))
        tokens = captured_graphs(usual).prefill.max_tokens
        widened = replace(deployment, max_graph_tokens=tokens or None)
        if captured_graphs(server).prefill.max_tokens < tokens and not self.refusal(widened):
            return widened
        return deployment
