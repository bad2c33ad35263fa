"""The margins that a plan leaves for sampling error when its traffic is generated.

Another seed is the same traffic, so a plan must hold on seeds that it has not seen. Two things
differ between samples. The share of late requests varies, which the method of batch means can
measure. A sample may also lack the rare surge that fills a KV cache or a queue. No statistic of
that sample shows such a surge, so a second sample is run at a slightly higher load.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from ...models.scenarios.serving import Targets
from ...models.traffic.workloads import Workload
from ...sim.serving.run import Run, judged_requests

_BATCHES = 20
# A rerun misses with a chance of 5% at 1.65 standard errors. This sample and the rerun each have
# that error, so the error of their difference is larger by the square root of two.
STANDARD_ERRORS = 1.65 * math.sqrt(2)
REPLICATIONS = 8
_PREDICTION_DEVIATIONS = 2.0  # This is Student's one-sided 95% bound on a ninth value, given eight.
_MIN_SURGE_ERRORS = 2.5  # This many standard errors of the rate keep the queue stable.
_NOTABLE_WAIT = 0.02  # A replica is far from full while its queue takes less of a request's time.
MEDIAN = 50


def marginal_targets(run: Run, targets: Targets) -> list[str]:
    """Names the targets that this run meets so narrowly that another sample might miss them.

    Late requests come in clusters, so the standard error of their share comes from batch means.
    It is added on the square-root scale, where a count's error does not depend on its size.
    """
    names = []
    for name, late in run.late(targets).items():
        if not (share := late.mean()):
            continue
        error = _standard_error(late, run.workload)
        bound = (math.sqrt(share) + STANDARD_ERRORS * error / (2 * math.sqrt(share))) ** 2
        if bound * len(late) > targets.allowed_misses(judged_requests(run.workload, name)):
            names.append(name)
    return names


def _standard_error(late: NDArray[np.bool_], workload: Workload) -> float:
    """Returns the standard error of the share of late requests, by batch means.

    Every sample is scaled to the same mean rate, so what a batch owes to its own rate cancels over
    the run. That rate is therefore a control variate, and only the residuals count.
    """
    shares = np.array([batch.mean() for batch in np.array_split(late, _BATCHES)])
    if not workload.rate_per_s or len(late) < 2 * _BATCHES:
        return float(shares.std(ddof=1) / math.sqrt(_BATCHES))
    batches = np.array_split(workload.arrival_s[workload.measured], _BATCHES)
    spans_s = np.array([np.ptp(batch) for batch in batches])
    controls = np.column_stack([np.ones(_BATCHES), spans_s / spans_s.mean()])
    residuals = shares - controls @ np.linalg.lstsq(controls, shares)[0]
    return float(residuals.std(ddof=2) / math.sqrt(_BATCHES))


def could_surge_decide(run: Run, targets: Targets) -> bool:
    """Whether a rare surge could fail this design: it moves a tail, or it tips a queue over."""
    measured = run.workload.measured
    waits_s = (run.admitted_s - run.queued_s)[measured]
    is_queueing = np.nanmedian(waits_s) > _NOTABLE_WAIT * np.nanmedian(run.latencies_s["e2e"])
    return targets.percentile > MEDIAN or bool(is_queueing)


def marginal_across_runs(runs: Sequence[Run], targets: Targets) -> list[str]:
    """Names the targets that one more run might miss, from `REPLICATIONS` independent runs."""
    names = []
    for name, limit_s in targets.limits_s().items():
        latencies_s = [run.latencies_s[name] for run in runs]
        if np.isnan(latencies_s[0]).all():  # Outputs of one token have no time per token.
            continue
        logs = np.log([np.nanpercentile(run_s, targets.percentile) for run_s in latencies_s])
        if logs.mean() + _PREDICTION_DEVIATIONS * logs.std(ddof=1) > math.log(limit_s):
            names.append(name)
    return names


def surge_factor(requests: int, percentile: float, burstiness: float | None) -> float:
    """Returns the factor on the rate at which a second sample of `requests` must also pass.

    A count of N Poisson arrivals has a relative error of 1/sqrt(N), and the requests' lengths add
    about as much again. A higher percentile is decided by a rarer surge.
    """
    rarity = NormalDist().inv_cdf(min(percentile / 100, 1 - 1 / requests))
    variance = (1 + 1 / (burstiness or 1)) / 2
    return 1 + max(_MIN_SURGE_ERRORS, 2 * rarity) * math.sqrt(variance / requests)
