"""The traffic and the targets, as the few numbers that the queueing model needs."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ...models.base.ops import Floats
from ...models.scenarios.serving import Targets
from ...models.traffic.sharing import Ints
from ...models.traffic.workloads import Workload
from ...sim.serving.fluid import MeanRequest, served_requests
from ..space.engine_settings import EngineSettings
from ..trials.margins import STANDARD_ERRORS
from ..trials.sampling import peak_window

# A tail is taken over classes of request. Each holds this many times the share that may be late,
# of the longest prompts or of the shortest answers.
_CLASS_SIZES = np.array([2, 6, 20, np.inf])
_LUCKY_REQUESTS = 20  # A short trace may by luck have this many fewer late requests than expected.
_MOST_GAP_VARIATION = 4  # A trace's gaps count for no more, since its peak stands for the rest.


@dataclass(frozen=True)
class Demand:
    """A load and its targets. A *variation* is a squared coefficient of variation."""

    targets: Targets
    rate_per_s: float | None  # It is None in a closed loop, and where the rate is searched for.
    clients: int | None
    is_lockstep: bool  # Clients with answers of one length can keep their prompts together.
    late_share: float  # This share of the requests may miss a target.
    request: MeanRequest
    gap_variation: float
    prompt_variation: float
    prompt_skew: float  # This is E[L^3] / (E[L^2] E[L]) of the prompts' uncached lengths.
    output_variation: float
    class_shares: Floats
    long_prompts: Floats  # Each is the median prompt of a class.
    short_outputs: Floats  # Each is the median number of decoded tokens of a class.
    tail_requests: Workload  # The two requests at the targets' percentile of TTFT and of TPOT.

    @classmethod
    def of(cls, settings: EngineSettings, cached: Ints, rate_per_s: float | None) -> Self:
        """Sums up the measured requests. `cached` has the tokens that a prefix cache could hold."""
        workload = settings.workload
        traffic = settings.scenario.traffic
        targets = settings.scenario.targets
        served = served_requests(workload, settings.context)
        prompts = np.maximum(workload.input_tokens - cached, 1.0)[served]
        decodes = workload.output_tokens[served] - 1.0
        late_share = max(1 - targets.percentile / 100, 1 / len(served))
        gap_variation = 1 / (traffic.burstiness or 1)
        if traffic.trace:
            late_share += _LUCKY_REQUESTS / len(served)
            gaps_s = np.diff(workload.arrival_s)
            gap_variation = min(_variation(gaps_s), _MOST_GAP_VARIATION) if gaps_s.any() else 1
            peak = rate_per_s and peak_window(workload)
            if rate_per_s and peak and 2 * late_share < len(peak) / len(workload):
                late_share *= len(workload) / len(peak)  # The late requests are those of the peak.
                rate_per_s *= (peak.rate_per_s or 0) / (workload.rate_per_s or 1)
        late_share = min(late_share, 0.99)
        shares = np.unique(np.minimum(_CLASS_SIZES * late_share, 1))
        return cls(
            targets,
            rate_per_s,
            workload.concurrency,
            bool(workload.concurrency and workload.has_equal_outputs),
            late_share,
            MeanRequest.of(workload, settings.context, cached),
            gap_variation,
            _variation(prompts),
            float((prompts**3).mean() / (prompts**2).mean() / prompts.mean()),
            _variation(decodes + 1),
            shares,
            np.quantile(prompts, 1 - shares / 2),
            np.asarray(np.quantile(decodes[decodes > 0] if decodes.any() else 1, shares / 2)),
            _tail_requests(settings, cached),
        )


def _variation(values: Floats) -> float:
    return float(values.var() / values.mean() ** 2)


def _tail_requests(settings: EngineSettings, cached: Ints) -> Workload:
    """Returns two requests, sent in turn: those at the targets' percentile of TTFT and of TPOT.

    On an idle replica, TTFT grows with the uncached prompt, and TPOT with the mean context.
    """
    workload = settings.workload
    scenario = settings.scenario
    served = served_requests(workload, settings.context)
    inputs = workload.input_tokens[served]
    outputs = workload.output_tokens[served]
    uncached = np.maximum(inputs - cached[served], 1)

    def at_percentile(tokens: Floats, judged: NDArray[np.bool_]) -> int:
        requests = np.flatnonzero(judged) if judged.any() else np.arange(len(inputs))
        late = min(scenario.targets.allowed_misses(len(requests)), len(requests) - 1)
        if not scenario.traffic.trace:  # Another sample may have more long requests.
            late = max(late - math.ceil(STANDARD_ERRORS * math.sqrt(late)), 0)
        return int(requests[np.argsort(tokens[requests], kind="stable")[-1 - late]])

    first = at_percentile(1.0 * uncached, outputs > 0)
    second = at_percentile(inputs + outputs / 2, outputs > 1)
    prompts = np.array([uncached[first], inputs[second]])
    return Workload(np.zeros(2), prompts, outputs[[first, second]], slice(None), concurrency=1)
