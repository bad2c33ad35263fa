"""The designs that a search chooses among."""

from dataclasses import dataclass

from ...models.base.settings import with_options
from ...models.serving.deployment import Deployment
from ...models.serving.engines import SchedulerConfig
from ...sim.serving.design import Design
from ...sim.serving.design_point import Reliability
from ...sim.serving.fluid import Capacity
from .search_space import GpuOffer


@dataclass(frozen=True)
class Candidate:
    """One replica with all its settings, or one replica of each pool if it is disaggregated.

    The search decides only how many replicas it needs.
    """

    deployment: Deployment
    design: Design  # Its constants are those of the plan's confidence.
    reliability: Reliability  # It gives the same design at any other confidence.
    capacity: Capacity
    prefill_capacity: Capacity | None = None
    is_dominated: bool = False  # Its layout has a candidate with fewer bits or a host cache.
    is_paced: bool = False  # Its batch limits were lowered to meet the TPOT target.
    is_unchecked: bool = False  # The search gave it a token budget below the measured range.

    @property
    def limits(self) -> SchedulerConfig:
        """The limits on a step of the main pool."""
        return self.design.config.limits

    @property
    def without_limits(self) -> Deployment:
        """What it shares with the candidates that differ from it only in their batch limits."""
        limits = (*SchedulerConfig._fields, "max_graph_tokens", "context")
        return with_options(self.deployment, **dict.fromkeys(limits))

    @property
    def prefill_tp(self) -> int:
        """The GPUs of a prefill replica, or 0 if there is no prefill pool."""
        return self.design.prefill.config.gpus if self.design.prefill else 0

    @property
    def complexity(self) -> tuple[int, int]:
        """Orders candidates of equal cost: by lossy types first, then by pools and host cache."""
        deployment = self.deployment
        lossy = (deployment.weight_dtype == "fp8") + (deployment.kv_dtype == "fp8")
        return lossy, 2 * bool(self.prefill_tp) + bool(deployment.mechanisms.cache.kv_offload_gib)


@dataclass(frozen=True)
class Layout:
    """A GPU type and a degree of tensor parallelism, with the candidates that use them.

    In a disaggregated candidate, `tp` is the decode pool's.
    """

    offer: GpuOffer
    tp: int
    candidates: tuple[Candidate, ...] = ()
    fault: str = ""  # This says why there are no candidates.
    unloaded_s: dict[str, float] | None = None  # Each target's latency on an idle replica.

    @property
    def key(self) -> tuple[str, int]:
        """The GPU's id and `tp`."""
        return self.offer.device.id, self.tp

    @property
    def aggregated(self) -> list[Candidate]:
        """The candidates that prefill and decode on the same replicas."""
        return [candidate for candidate in self.candidates if not candidate.prefill_tp]

    def retunings(self, chosen: Candidate) -> list[Candidate]:
        """Returns a candidate and, if it is paced, the same with the engine's own batch limits.

        Quicker steps than it was sized for may not need its limits.
        """
        unpaced = (each for each in self.candidates if chosen.is_paced and not each.is_paced)
        return [chosen, *(each for each in unpaced if each.without_limits == chosen.without_limits)]
