"""Finds the layouts whose replicas the engine would start, and prices their steps."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from ...estimators.memory.kv_pool import KvPool, kv_pool
from ...estimators.memory.startup import with_running_limit
from ...estimators.serving.tables import StepTables
from ...models.base.settings import with_options
from ...models.serving.deployment import Deployment
from ...models.serving.engine_config import EngineConfig
from ...models.serving.engines import SchedulerConfig, load_engine
from ...models.serving.kernels import absorbed_tokens
from ..engines.refusals import engine_title
from .engine_settings import EngineSettings
from .search_space import Layout

SMALLEST_MEASURED_BUDGET = 1024
"""The smallest token budget among the runs that the shipped calibration was fitted on."""
DOES_NOT_FIT = "does not fit"
_SMALL_LIMITS = SchedulerConfig(64, 1024)  # These leave more KV cache than any engine's defaults.
# Data-parallel ranks keep buffers for each other's tokens, so their budgets should add up to this.
_GATHERED_TOKENS = 65_536


@dataclass(frozen=True, eq=False)
class PricedReplica:
    """One layout in one role and precision, with the largest batch limits that start."""

    layout: Layout
    settings: EngineSettings
    deployment: Deployment
    config: EngineConfig
    kv_pool: KvPool
    like: "PricedReplica | None" = None  # This replica, in another role, runs the same kernels.
    same_stage: "PricedReplica | None" = None  # This one differs only in its pipeline's stages.

    @cached_property
    def tables(self) -> StepTables:
        """The parts of its steps, under any limits."""
        if self.like:
            return self.like.tables
        attention_of = self.same_stage.tables if self.same_stage else None
        return StepTables(self.config, self.settings.calibration, attention_of)

    @property
    def is_offloaded(self) -> bool:
        """Whether it fits only with some of its weights on the host."""
        return bool(self.config.offloaded.stored_bytes)


@dataclass
class ReplicaPricer:
    """Prices each replica once for all questions that share a model and the traffic's lengths."""

    _known: dict[object, PricedReplica | str] = field(default_factory=dict)
    _by_stage: dict[object, PricedReplica] = field(default_factory=dict)

    def replica(
        self,
        settings: EngineSettings,
        layout: Layout,
        deployment: Deployment,
        has_hits: bool,
        like: PricedReplica | None = None,
    ) -> PricedReplica | str:
        """Returns the replica, or the reason why it cannot run.

        `has_hits` says that prompts share prefixes. `like` is the same replica in another role.
        """
        key = layout.offer.name, layout.parallel, settings.role, deployment, settings.context
        if (known := self._known.get(key)) is None:
            placed = with_options(deployment, gpu=layout.offer.name, **vars(layout.parallel))
            known = _priced(settings, layout, placed, has_hits, like)
            if not (isinstance(known, str) or known.is_offloaded):
                kernels = absorbed_tokens(known.config)
                stage = key[0], replace(layout.parallel, pp=1), *key[2:], kernels
                if (first := self._by_stage.setdefault(stage, known)) is not known:
                    known = replace(known, same_stage=first)
            self._known[key] = known
        if isinstance(known, str) or known.settings is settings:
            return known
        return replace(known, layout=layout, settings=settings, like=known)


def _priced(
    settings: EngineSettings,
    layout: Layout,
    deployment: Deployment,
    has_hits: bool,
    like: PricedReplica | None,
) -> PricedReplica | str:
    fitted = _fitted(settings, deployment, has_hits)
    if isinstance(fitted, str):
        return fitted
    config = settings.resolve(fitted)
    pool = kv_pool(config, settings.calibration)
    # The role chooses only the kernels that send tokens to their experts, and latent attention's.
    if like and (layout.parallel.ep > 1 or absorbed_tokens(like.config) != absorbed_tokens(config)):
        like = None
    return PricedReplica(layout, settings, fitted, with_running_limit(config, pool), pool, like)


def _fitted(settings: EngineSettings, deployment: Deployment, has_hits: bool) -> Deployment | str:
    """Tries the engine's default limits, then small limits, and last offloaded weights."""
    engine = load_engine(deployment.engine, deployment.engine_version)
    if deployment.parallel.dcp > 1 and not engine.dcp_exchange:
        return f"{engine_title(engine.name)} {engine.version} has no decode context parallelism"
    default = settings.completed(deployment)
    limits = settings.resolve(default).limits
    tokens = max(_GATHERED_TOKENS // deployment.parallel.attention_dp, SMALLEST_MEASURED_BUDGET)
    if tokens < limits.max_batched_tokens and settings.role != "decode":
        default = settings.completed(deployment, tokens=tokens)
    if not has_hits:
        default = settings.without_idle_cache(default)
    if refusal := settings.refusal(default):
        return refusal
    if not settings.memory_error(default):
        return default
    small = settings.with_limits_below(default, _SMALL_LIMITS)
    if not (error := settings.memory_error(small)):
        return small
    is_plain = not settings.role and deployment.ep == 1
    offloaded = is_plain and settings.with_offloaded_weights(small)
    if offloaded and (host_error := settings.host_error(offloaded)):
        return f"{DOES_NOT_FIT}: {host_error}"
    return offloaded if offloaded and settings.starts(offloaded) else f"{DOES_NOT_FIT}: {error}"
