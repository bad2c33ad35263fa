"""Chooses an engine's settings so that it starts, and keeps as many of its defaults as it can."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from ...estimators.serving.memory import kv_pool
from ...estimators.serving.startup import max_startable_sequences, startup_error
from ...models.base.settings import with_options
from ...models.base.units import GIB
from ...models.llm.architecture import Architecture
from ...models.records.calibration import Calibration
from ...models.serving.cuda_graphs import captured_graphs
from ...models.serving.deployment import Deployment
from ...models.serving.engine_config import EngineConfig
from ...models.serving.resolve import resolve, resolve_prefill
from ...models.traffic.sharing import RequestTraits
from ..engines.launch import launch_refusal
from ..search import first_passing
from .context import CONTEXT_STEP

# An engine refuses to start unless its KV cache holds one request of the full context, and the
# cache's size is only estimated. So a design must start even if its cache is this much smaller.
_MIN_SPARE_BYTES = 0.5 * GIB
# A context that the traffic does not need is offered only with more to spare.
_AMPLE_SPARE_BYTES = 1.5 * GIB
_AMPLE_SPARE_SHARE = 0.1
_MAX_ADAPTER_SLOTS = 64
_MAX_ADAPTER_SHARE = 0.25  # LoRA adapters' slots may take this share of the KV cache's room.


@dataclass(frozen=True)
class EngineSettings:
    """Completes the deployments of one model for one workload."""

    model: Architecture
    calibration: Calibration
    fixed: Deployment  # These are the user's own settings, which always stay.
    context: int  # The traffic's longest request needs this many tokens.
    traits: RequestTraits

    @cached_property
    def _adapters(self) -> int:
        return 0 if self.traits.adapters is None else max(int(self.traits.adapters.max()) + 1, 1)

    def resolve(self, deployment: Deployment) -> EngineConfig:
        """Fills in the engine's defaults."""
        return resolve(self.model, deployment, has_adapters=self._adapters > 0)

    def with_limits(
        self, deployment: Deployment, sequences: int | None, tokens: int | None
    ) -> Deployment:
        """Sets a step's limits on sequences and tokens, where None leaves the engine's default.

        The context becomes the shortest that the traffic allows. The result may not start.
        """
        deployment = replace(
            deployment,
            max_num_seqs=self.fixed.max_num_seqs or sequences,
            max_batched_tokens=self.fixed.max_batched_tokens or tokens,
            max_graph_tokens=None,
            context=self.context,
            text_only=self.model.takes_images,
        )
        return self._with_graphs(self._with_state_blocks(self._with_adapter_slots(deployment)))

    def without_idle_cache(self, deployment: Deployment) -> Deployment:
        """Turns the prefix cache off if that frees sequence slots. It is for unshared prompts.

        SGLang's prefix cache keeps several copies of each request's recurrent state.
        """
        cache = deployment.mechanisms.cache
        if cache.prefix_caching is not None or cache.kv_offload_gib:
            return deployment
        return max(
            (deployment, with_options(deployment, prefix_caching=False)),
            key=lambda each: kv_pool(self.resolve(each), self.calibration).sequence_slots or 0,
        )

    def refusal(self, deployment: Deployment) -> str:
        """Says why the engine would refuse these settings whatever its memory, or returns ""."""
        refusals = (launch_refusal(config, self.traits) for config in self._pools(deployment))
        return next(filter(None, refusals), "")

    def memory_error(
        self, deployment: Deployment, spare_bytes: float = _MIN_SPARE_BYTES, spare_share: float = 0
    ) -> str:
        """Says why a pool might lack the memory to start with so much to spare, or returns ""."""
        for config in self._pools(deployment):
            if error := startup_error(config, self.calibration):
                return error
            pool = kv_pool(config, self.calibration)
            left_bytes = pool.size_bytes - pool.prefill_bytes(config.context)
            if left_bytes < max(spare_bytes, spare_share * pool.size_bytes):
                return (
                    f"a request of {config.context:,} tokens leaves its KV pool no room for error"
                )
        return ""

    def starts(self, deployment: Deployment) -> bool:
        """Whether the engine accepts these settings, and safely has the memory for them."""
        return not (self.refusal(deployment) or self.memory_error(deployment))

    def with_longest_context(self, deployment: Deployment) -> Deployment:
        """Raises the context to the model's own, or to as much as the KV cache safely holds."""
        longest = self.model.context or 0
        # Without chunked prefill, the token budget would have to grow with the context.
        is_chunked = self.resolve(deployment).engine.chunked
        if self.fixed.context or longest <= self.context or not is_chunked:
            return deployment

        def is_too_long(steps: int) -> bool:
            longer = replace(deployment, context=min(steps * CONTEXT_STEP, longest))
            return bool(self.memory_error(longer, _AMPLE_SPARE_BYTES, _AMPLE_SPARE_SHARE))

        full = math.ceil(longest / CONTEXT_STEP)
        too_long = first_passing(is_too_long, self.context // CONTEXT_STEP + 1, full, full, full)
        if too_long:
            longest = max((too_long - 1) * CONTEXT_STEP, self.context)
        return replace(deployment, context=longest)

    def _pools(self, deployment: Deployment) -> list[EngineConfig]:
        """Resolves the main pool's engine, and the prefill pool's if there is one."""
        config = self.resolve(deployment)
        return list(filter(None, (config, resolve_prefill(config, deployment))))

    def _with_adapter_slots(self, deployment: Deployment) -> Deployment:
        """Gives each LoRA adapter a slot, or fewer slots if they would crowd out the KV cache."""
        slots = min(self._adapters, _MAX_ADAPTER_SLOTS)
        while slots:
            deployment = with_options(deployment, adapter_slots=slots)
            config = self.resolve(deployment)
            room_bytes = kv_pool(config, self.calibration).size_bytes + config.adapter_slots_bytes
            is_small = config.adapter_slots_bytes <= _MAX_ADAPTER_SHARE * room_bytes
            if is_small and not self.memory_error(deployment):
                break
            slots //= 2
        return deployment

    def _with_state_blocks(self, deployment: Deployment) -> Deployment:
        """Allows no more sequences than vLLM has blocks of recurrent state for."""
        config = self.resolve(deployment)
        if config.state.fixed_bytes and config.engine.checks_states and not self.fixed.max_num_seqs:
            sequences = max_startable_sequences(config, self.calibration)
            if 0 < sequences < config.limits.max_num_seqs:
                return replace(deployment, max_num_seqs=sequences)
        return deployment

    def _with_graphs(self, deployment: Deployment) -> Deployment:
        """Keeps vLLM's CUDA graphs at their default size, which a low sequence limit shrinks."""

        def captured_tokens(each: Deployment) -> int:
            return captured_graphs(self.resolve(each)).prefill.max_tokens

        tokens = captured_tokens(replace(deployment, max_num_seqs=None))
        widened = replace(deployment, max_graph_tokens=tokens or None)
        is_shrunk = captured_tokens(deployment) < tokens
        return widened if is_shrunk and not self.refusal(widened) else deployment
