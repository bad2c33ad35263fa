"""How sure a serving estimate is, and the constants at which a plan has a stated chance."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ...models.base.dtypes import DTYPES
from ...models.base.ops import Floats
from ...models.hardware.mig import is_slice
from ...models.hardware.topology import collective_route
from ...models.llm.recurrent import Recurrent
from ...models.llm.sparse import Compressor, Indexer
from ...models.records.calibration import Calibration
from ...models.serving.engine_config import EngineConfig
from ..intervals import Certainty, Spread, make_certainty
from ..kernel import constants
from ..posterior import Variance, quantile
from .constants import (
    NAMES,
    OVERALL,
    figure_class,
    log_figure,
    serving_groups,
    serving_posterior,
    serving_vector,
)
from .step_time import TimeBreakdown

STEP = "step"  # The figure for the time of a step, from which a capacity follows.
# These exponents on an interval's ends are assumed.
_GUESS_WIDENING = 1.5  # No GPU of the device's architecture was measured.
_LENGTH_WIDENING = 1.1  # The length of the prompts is not given.
_TTFT_LENGTH_WIDENING = 3.0  # The time to the first token follows that length.
_LOWEST_MEASURED_CAP = 0.28  # No measured run had a lower share of its rated power.
_NUDGE = 1e-4  # The step of the finite differences.
_NUDGES = np.exp(_NUDGE * np.eye(len(NAMES) + 1, len(NAMES)))  # The last row nudges nothing.


class Sensitivity(NamedTuple):
    """How one figure of one run depends on the constants.

    The figure is ttft, tpot, e2e, power, or throughput, which is taken as the time for each token.
    """

    figure: str
    slopes: Floats  # The derivative of its logarithm by that of each of `NAMES`.


class ServingConfidence:
    """The distribution of one deployment's constants, and what follows from it for its figures.

    `length_assumed` says that the length of the prompts is a guess.
    """

    def __init__(
        self, config: EngineConfig, calibration: Calibration, length_assumed: bool = False
    ) -> None:
        self._config = config
        self._calibration = calibration
        self._length_assumed = length_assumed
        self._posterior = serving_posterior(calibration)
        self._groups = serving_groups(config)
        self._class_of = partial(figure_class, config)

    @cached_property
    def _prior(self) -> Floats:
        return self._posterior.prior_covariance(self._groups)

    @cached_property
    def _covariance(self) -> Floats:
        has_runs = self._posterior.model.evidence
        return self._posterior.covariance(self._groups) if has_runs else self._prior

    @cached_property
    def _basis(self) -> str:
        calibration, device = self._calibration, self._config.device
        is_known = constants.device_key(device) in constants.measured_devices(calibration)
        if is_known or self._posterior.own_runs(self._groups, "site"):
            return "measured"
        has_kin = constants.is_architecture_measured(calibration, device)
        return "transferred" if has_kin else "datasheet"

    @property
    def _widening(self) -> float:
        return _GUESS_WIDENING if self._basis == "datasheet" else 1.0

    def sensitivity(
        self, figure: str, breakdown: TimeBreakdown, deviation: Floats | None = None
    ) -> Sensitivity:
        """Differentiate a figure that is made of these steps, at the constants of `deviation`."""
        vector = serving_vector(self._calibration, self._config, deviation)
        logs = log_figure(breakdown, vector * _NUDGES, is_power=figure == "power")
        return Sensitivity(figure, (logs[:-1] - logs[-1]) / _NUDGE)

    def spread(self, of: Sensitivity) -> Spread:
        """Return the factors on a figure that give its 90% interval."""
        widening = self._widening
        if self._length_assumed:
            widening *= _TTFT_LENGTH_WIDENING if of.figure == "ttft" else _LENGTH_WIDENING
        low, high = self._posterior.spread(
            self._class_of(of.figure), self._groups, of.slopes
        ).widened(widening)
        return Spread(1 / high, 1 / low) if of.figure == "throughput" else Spread(low, high)

    def energy_spread(self, power: Sensitivity, throughput: Sensitivity) -> Spread:
        """Return the spread of the energy for a token, which is the power times a token's time."""
        low, high = self.spread(Sensitivity("throughput", power.slopes + throughput.slopes))
        by_power = self.spread(power)
        return Spread(min(1 / high, by_power.low), max(1 / low, by_power.high))

    def log_deviation(self, of: Sensitivity, is_slow: bool = True) -> float:
        """Return the deviation of a time's logarithm, on its slow or its fast side."""
        return self._widening * self._deviation(of, self._variance(of), is_slow)

    def _variance(self, of: Sensitivity) -> Variance:
        before, after = (
            float(of.slopes @ each @ of.slopes) for each in (self._prior, self._covariance)
        )
        return Variance(before, after)

    def _deviation(self, of: Sensitivity, variance: Variance, is_slow: bool) -> float:
        return float(self._posterior.deviation(self._class_of(of.figure), variance, is_slow))

    def design_point(self, limits: Sequence[Sensitivity], chance: float) -> Floats:
        """Return the likeliest deviation at which each time is at its quantile for `chance`.

        This is the design point of the first-order reliability method. The constants are not all
        slow at once: each moves by how unsure it is, and by how much these times depend on it.
        What the constants leave unexplained, such as the noise between runs, moves all times alike.
        """
        is_slow = chance >= 0.5
        reach = abs(quantile(chance))
        covariance = self._covariance * self._posterior.scale(self._class_of(STEP), is_slow) ** 2
        slopes = np.array([limit.slopes for limit in limits])
        deviations = np.array([self.log_deviation(limit, is_slow) for limit in limits])
        left = (deviations / self._widening) ** 2 - (slopes @ covariance * slopes).sum(axis=1)
        covariance[OVERALL, OVERALL] += max(left.min(), 0)
        gram = slopes @ covariance @ slopes.T
        wanted = reach * deviations
        # One time's design point may already take another past its quantile. So try each set of
        # times as the one that is met exactly, the smallest sets first.
        for count in range(1, len(limits) + 1):
            for exact in map(list, itertools.combinations(range(len(limits)), count)):
                pulls = np.linalg.lstsq(gram[np.ix_(exact, exact)], wanted[exact])[0]
                deviation: Floats = covariance @ slopes[exact].T @ pulls
                if (slopes @ deviation >= wanted - 1e-9).all() and (pulls >= 0).all():
                    return deviation if is_slow else -deviation
        return deviation if is_slow else -deviation

    def unscaled_point(self, of: Sensitivity, chance: float) -> Floats:
        """Return one time's design point under the fit's covariance, with no conformal scale."""
        covariance = self._covariance.copy()
        covariance[OVERALL, OVERALL] += self._posterior.noise(self._class_of(STEP)) ** 2
        pull = covariance @ of.slopes
        return np.asarray(quantile(chance) * pull / math.sqrt(of.slopes @ pull))

    def difference_deviation(
        self, of: Sensitivity, other: "ServingConfidence", of_other: Sensitivity
    ) -> float:
        """Return the deviation of the log of the ratio of this deployment's time to another's.

        They share the terms of their common groups, such as the engine's, so those partly cancel.
        Scale a sensitivity's slopes to compare what follows from the time, such as a capacity.
        """
        shared = self._posterior.covariance(self._groups, other._groups)
        figure = self._class_of(of.figure)
        scales = math.prod(self._posterior.scale(figure, side) for side in (False, True))
        variance = -2 * scales * float(of.slopes @ shared @ of_other.slopes)
        for confidence, own in ((self, of), (other, of_other)):
            # This slope is 1 for a time, so the noise is stretched with the other slopes.
            stretch = own.slopes[OVERALL] or 1.0
            time = own._replace(slopes=own.slopes / stretch)
            variance += math.prod(
                stretch * confidence.log_deviation(time, s) for s in (False, True)
            )
        return math.sqrt(max(variance, 0))

    def log_deviation_after(
        self, of: Sensitivity, runs: Sequence[Sequence[Sensitivity]], is_slow: bool = True
    ) -> float:
        """Return what `log_deviation` would be after `calibrate` had seen these runs' figures.

        It does not depend on what the runs measure, so it says beforehand what they are worth.
        """
        before, variance = self._variance(of)
        if figures := [figure for run in runs for figure in run]:
            slopes = np.array([figure.slopes for figure in figures])
            noise = [
                self._posterior.noise(self._class_of(figure.figure)) ** 2 * math.sqrt(len(run))
                for run in runs
                for figure in run
            ]
            shared = slopes @ self._covariance @ of.slopes
            gram = slopes @ self._covariance @ slopes.T + np.diag(noise)
            variance -= float(shared @ np.linalg.solve(gram, shared))
        return self._deviation(of, Variance(before, variance), is_slow)

    def certainty(self, step: Sensitivity) -> Certainty:
        """Return what a result reports, given the sensitivity of its steps' time."""
        engine = self._config.engine
        overheads_from = f"{engine.name} {constants.overheads_version(self._calibration, engine)}"
        uses = _unmeasured_mechanisms(self._config, self._calibration)
        return make_certainty(self._basis, self.spread(step), overheads_from, uses)


def _unmeasured_mechanisms(config: EngineConfig, calibration: Calibration) -> dict[str, object]:
    """Name each mechanism that no measurement covers, with whether this deployment uses it."""
    used = config.mechanisms
    placement = used.placement
    blocks = [block for block, _ in config.architecture.blocks]
    recurrent = [block for block in blocks if isinstance(block, Recurrent)]
    groups = constants.kernel_groups(calibration, "sparse_attention/16bit", config.device)
    is_sparse_measured = groups["architecture"] is None
    link = collective_route(config.device, config.parallel.tp).link
    port = constants.port_key(config.engine, config.device)
    tiers = {placement.offload_tier, *(tier for tier, _, _ in placement.tiers)}
    return {
        str(port): port not in (None, *calibration.ports),
        "collectives across nodes": link == "network" and config.parallel.attention_dp == 1,
        "decode context parallelism": config.parallel.dcp > 1,
        "Mamba layers": any(not block.delta_heads for block in recurrent),
        "a decay for each channel": any(block.channel_decay for block in recurrent),
        "pooled attention": any(isinstance(block, Compressor) for block in blocks),
        "block-sparse attention": any(isinstance(b, Indexer) and b.per_head for b in blocks),
        "sparse attention on this GPU": config.architecture.has_indexer and not is_sparse_measured,
        "expert parallelism over PCIe": link in ("pcie", "host") and config.parallel.ep > 1,
        "a power cap": config.throttle.power_share < _LOWEST_MEASURED_CAP,
        "a locked clock": config.throttle.clock_share < 1,
        f"{used.cache.kv_allocation} allocation": used.cache.kv_allocation != "paged",
        "swapping": used.cache.preemption == "swap",
        "a cut or sparsely read cache": used.retention.given(),
        "a cache below 8 bits": DTYPES[config.precision.kv].bits < 8,
        "tiers other than the host": tiers != {"host"},
        "offloaded experts": placement.experts_offload_share and not config.engine.backend,
        "a host whose memory's speed is assumed": placement.computes("weights")
        and config.offloaded.stored_bytes
        and not (placement.host_bandwidth_gb_s or placement.tiers),
        "a streamed cache": placement.kv_offload_share and not placement.computes("attention"),
        "compression in transit": placement.transit_compression > 1,
        "shared SMs": used.phases.prefill_sm_share,
        "nano-batches": used.parallelism.nano_batches > 1,
        "speculation": used.generation.draft_tokens,
        "several samples": used.generation.samples > 1,
        "image towers": used.vision.images,
        "pooling models": config.architecture.pooling,
        "adapters": config.has_adapters,
        "edited hardware": used.hardware.edits_gpu,
        "a MIG slice": is_slice(config.device),
    }
