"""The room that a plan leaves for chance, when its traffic is a random sample.

Another seed is the same traffic, so a plan must hold on seeds that it has not seen. Two things
differ between samples. The share of late requests varies, which batch means can measure. And a
sample may lack the rare surge that fills a KV pool or a queue; no statistic of that sample shows
the surge, so a second sample is run at a slightly higher load.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from ...models.scenarios.serving import Targets
from ...sim.serving.run import Run, judged_requests

_BATCHES = 20
# A rerun misses with a chance of 5% at 1.65 standard errors. This sample and the rerun each have
# that error, so their difference has the root of two times as much.
STANDARD_ERRORS = 1.65 * math.sqrt(2)
REPLICATIONS = 8
_PREDICTION_DEVIATIONS = 2.0  # Student's one-sided 95% bound on a ninth value, given eight
_LEAST_SURGE = 2.5  # standard errors of the rate; it keeps the queue stable at any percentile


def doubtful_targets(run: Run, targets: Targets) -> list[str]:
    """The targets that this run meets so narrowly that another sample might miss them.

    Late requests come in clusters, so the error of their share is found by batch means. It is
    added on the square-root scale, on which a count's error does not depend on its size.
    """
    names = []
    for name, late in run.late(targets).items():
        if not (share := late.mean()):
            continue
        batch_shares = [batch.mean() for batch in np.array_split(late, _BATCHES)]
        error = np.std(batch_shares, ddof=1) / math.sqrt(_BATCHES)
        bound = (math.sqrt(share) + STANDARD_ERRORS * error / (2 * math.sqrt(share))) ** 2
        if bound * len(late) > targets.allowed_misses(judged_requests(run.workload, name)):
            names.append(name)
    return names


def doubtful_across(runs: Sequence[Run], targets: Targets) -> list[str]:
    """The targets that one more run might miss, judged by how `REPLICATIONS` runs differ."""
    names = []
    for name, limit_s in targets.limits_s().items():
        latencies_s = [run.latencies_s[name] for run in runs]
        if np.isnan(latencies_s[0]).all():  # answers of one token have no time per token
            continue
        logs = np.log([np.nanpercentile(own_s, targets.percentile) for own_s in latencies_s])
        if logs.mean() + _PREDICTION_DEVIATIONS * logs.std(ddof=1) > math.log(limit_s):
            names.append(name)
    return names


def surge_factor(requests: int, percentile: float, burstiness: float | None) -> float:
    """The factor on the rate at which a second sample of so many requests must also pass.

    The count of Poisson arrivals has a relative error of one over its root, and the requests'
    lengths add about as much again. A higher percentile is decided by a rarer surge.
    """
    rarity = NormalDist().inv_cdf(min(percentile / 100, 1 - 1 / requests))
    variance = (1 + 1 / (burstiness or 1)) / 2
    return 1 + max(_LEAST_SURGE, 2 * rarity) * math.sqrt(variance / requests)
