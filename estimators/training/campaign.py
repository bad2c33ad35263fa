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

_STORAGE_BYTES_PER_S, _MOST_STORAGE_BYTES_PER_S = 1e9, 5e11  # assumed: for a node, and for all
_TOKENS_PER_PARAMETER = (
    20  # at which a budget of FLOPs gives the least loss (Hoffmann et al., 2022)
)
_COORDINATION_S = 2  # assumed: for all ranks to agree on what each saves
_MOST_FAILURES = 30  # expected in one interval, or in one restart


class Pace(NamedTuple):
    """Of a job while nothing goes wrong."""

    gpus: int
    nodes: int
    tokens_per_s: float
    flops_per_s: float
    power_w: float
    usd_per_hour: float | None
    checkpoint_bytes: float
    host_bytes_per_s: float  # from all the GPUs


@dataclass(frozen=True)
class WholeRun:
    tokens: float
    days: float
    gpu_hours: float
    energy_kwh: float
    usd: float | None
    failures: float
    useful_share: float
    checkpoint_bytes: int
    checkpoint_every_s: float
    checkpoint_stall_s: float
    optimal_parameters: float  # for the same FLOPs
    optimal_tokens: float


def best_interval_s(stall_s: float, failures_per_s: float) -> float:
    """Where exp(r (t + stall)) (1 - r t) = 1. For rare failures, sqrt(2 stall / r)."""
    low, high = 0.0, 1.0
    for _ in range(60):
        middle = (low + high) / 2
        is_short = middle + stall_s * failures_per_s + math.log1p(-middle) > 0
        low, high = (middle, high) if is_short else (low, middle)
    return high / failures_per_s


def whole_run(campaign: Campaign, pace: Pace) -> WholeRun:
    usual = min(pace.nodes * _STORAGE_BYTES_PER_S, _MOST_STORAGE_BYTES_PER_S)
    write_s = pace.checkpoint_bytes / ((campaign.storage_gb_s or 0) * 1e9 or usual)
    rate, is_async = pace.gpus / campaign.gpu_mtbf, campaign.checkpointing == "async"
    copy_s = min(pace.checkpoint_bytes / pace.host_bytes_per_s, write_s)
    stall_s = _COORDINATION_S + (copy_s if is_async else write_s)
    behind_s = write_s * is_async  # a checkpoint is of use only once it is stored
    every_s = campaign.checkpoint_every or max(best_interval_s(stall_s, rate), behind_s)
    stall_s = max(stall_s, behind_s - every_s)
    lost_s = campaign.restart + write_s + behind_s
    if rate * max(lost_s, every_s + stall_s) > _MOST_FAILURES:
        raise InputError(
            f"A GPU fails every {duration(1 / rate)}, so the run would never reach a checkpoint. "
            "Raise --gpu-mtbf or --storage-gb-s, or lower --checkpoint-every."
        )
    useful = every_s * rate / (math.exp(rate * lost_s) * math.expm1(rate * (every_s + stall_s)))
    if campaign.tokens:
        wall_s = campaign.tokens / pace.tokens_per_s / useful
    elif pace.usd_per_hour:
        wall_s = (campaign.budget_usd or 0) / pace.usd_per_hour * 3600
    else:
        raise InputError("--budget-usd needs this GPU's price. Give one with --prices.")
    parameters = math.sqrt(wall_s * useful * pace.flops_per_s / 6 / _TOKENS_PER_PARAMETER)
    return WholeRun(
        tokens=wall_s * useful * pace.tokens_per_s,
        days=wall_s / 86400,
        gpu_hours=wall_s / 3600 * pace.gpus,
        energy_kwh=wall_s / 3600 * pace.power_w / 1e3,
        usd=pace.usd_per_hour and wall_s / 3600 * pace.usd_per_hour,
        failures=wall_s * rate,
        useful_share=useful,
        checkpoint_bytes=round(pace.checkpoint_bytes),
        checkpoint_every_s=every_s,
        checkpoint_stall_s=stall_s,
        optimal_parameters=parameters,
        optimal_tokens=_TOKENS_PER_PARAMETER * parameters,
    )
