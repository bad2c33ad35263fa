"""The time, energy and cost of a whole run, with its checkpoints and its failures.

Failures come at random. Each loses the work since the last stored checkpoint, and may strike again
while the job restarts (Daly, 2006).
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ...models.base.errors import InputError
from ...models.base.units import duration
from ...models.training.campaign import Campaign

_NODE_STORAGE_GB_S = 1  # assumed
_MAX_STORAGE_GB_S = 500  # assumed, for all nodes together
_COORDINATION_S = 2  # assumed, for all ranks to agree on what each saves
_TOKENS_PER_PARAMETER = 20  # of a compute-optimal model (Hoffmann et al., 2022)
_MAX_FAILURES = 30  # with more expected in one interval or one restart, a run makes no progress


class SteadyState(NamedTuple):
    """A whole job's throughput, power and cost between checkpoints and failures."""

    gpus: int
    nodes: int
    tokens_per_s: float
    flops_per_s: float
    power_w: float
    usd_per_hour: float | None
    checkpoint_bytes: float
    host_bytes_per_s: float  # at which all the GPUs together copy to their hosts


@dataclass(frozen=True)
class WholeRun:
    """The expected totals of a run."""

    tokens: float
    days: float
    gpu_hours: float
    energy_kwh: float
    usd: float | None
    failures: float
    useful_share: float  # the goodput: the share of the time whose steps are kept
    checkpoint_bytes: int
    checkpoint_every_s: float
    checkpoint_stall_s: float
    checkpoint_write_s: float
    optimal_parameters: float  # of the compute-optimal model for the same FLOPs
    optimal_tokens: float


def best_interval_s(stall_s: float, failures_per_s: float) -> float:
    """Return the time between checkpoints that loses least.

    At a failure rate r, it is the t at which exp(r (t + stall)) (1 - r t) = 1, found by bisection
    on r t. For rare failures it tends to Young's sqrt(2 stall / r).
    """
    low, high = 0.0, 1.0
    for _ in range(60):
        middle = (low + high) / 2
        if middle + stall_s * failures_per_s + math.log1p(-middle) > 0:
            low = middle
        else:
            high = middle
    return high / failures_per_s


def whole_run(campaign: Campaign, steady: SteadyState) -> WholeRun:
    """Return the totals of a run that trains on the campaign's tokens, or spends its budget."""
    storage_gb_s = campaign.storage_gb_s or min(
        steady.nodes * _NODE_STORAGE_GB_S, _MAX_STORAGE_GB_S
    )
    write_s = steady.checkpoint_bytes / (storage_gb_s * 1e9)
    blocked_s = write_s
    background_s = 0.0  # for which a checkpoint is still being written, and so of no use
    if campaign.checkpointing == "async":
        blocked_s = min(steady.checkpoint_bytes / steady.host_bytes_per_s, write_s)
        background_s = write_s
    rate = steady.gpus / campaign.gpu_mtbf  # failures a second
    stall_s = _COORDINATION_S + blocked_s
    every_s = campaign.checkpoint_every or max(best_interval_s(stall_s, rate), background_s)
    stall_s = max(stall_s, background_s - every_s)
    lost_s = campaign.restart + write_s + background_s  # reading takes as long as writing
    if rate * max(lost_s, every_s + stall_s) > _MAX_FAILURES:
        raise InputError(
            f"A GPU fails every {duration(1 / rate)}, so the run would never reach a checkpoint. "
            "Raise --gpu-mtbf or --storage-gb-s, or lower --checkpoint-every."
        )
    goodput = every_s * rate / (math.exp(rate * lost_s) * math.expm1(rate * (every_s + stall_s)))
    if campaign.tokens:
        wall_s = campaign.tokens / steady.tokens_per_s / goodput
    elif steady.usd_per_hour:
        wall_s = (campaign.budget_usd or 0) / steady.usd_per_hour * 3600
    else:
        raise InputError("--budget-usd needs this GPU's price. Give one with --prices.")
    hours = wall_s / 3600
    # Training takes 6 FLOPs for each parameter and token.
    parameters = math.sqrt(wall_s * goodput * steady.flops_per_s / 6 / _TOKENS_PER_PARAMETER)
    return WholeRun(
        tokens=wall_s * goodput * steady.tokens_per_s,
        days=wall_s / 86400,
        gpu_hours=hours * steady.gpus,
        energy_kwh=hours * steady.power_w / 1e3,
        usd=steady.usd_per_hour and hours * steady.usd_per_hour,
        failures=wall_s * rate,
        useful_share=goodput,
        checkpoint_bytes=round(steady.checkpoint_bytes),
        checkpoint_every_s=every_s,
        checkpoint_stall_s=stall_s,
        checkpoint_write_s=write_s,
        optimal_parameters=parameters,
        optimal_tokens=_TOKENS_PER_PARAMETER * parameters,
    )
