"""Prefill and decode side by side, each on its own share of a GPU's SMs."""

import numpy as np

from ...models.records.calibration import Calibration, DeviceFactors
from ..kernel.parts import PEAK_MEMORY, TIMES, time_factors
from .step import StepCosts
from .tables import interpolate

_SMS_TO_FILL_DRAM = 0.6  # It is assumed that a smaller share of the SMs cannot saturate the DRAM.
_FAIR_SHARE = 0.5  # Of two phases that both want all of the DRAM's bandwidth, each gets this.


def sm_share_factors(sm_share: float, bandwidth_taken: float = 0) -> DeviceFactors:
    """Return the slowdown on a share of the SMs, while a neighbour takes a share of the DRAM."""
    memory = max(_SMS_TO_FILL_DRAM / sm_share, 1 / (1 - bandwidth_taken))
    return DeviceFactors(compute=1 / sm_share, memory=memory)


def partitioned_costs(
    alone: StepCosts, calibration: Calibration
) -> tuple[StepCosts, StepCosts] | None:
    """Return the costs of prefill and of decode while the other runs, if the SMs are split."""
    config = alone.config
    if not (share := config.mechanisms.phases.prefill_sm_share):
        return None
    share = max(share, 1 / config.device.sms)

    def costs(sm_share: float, bandwidth_taken: float) -> StepCosts:
        crowding = sm_share_factors(sm_share, bandwidth_taken)
        return StepCosts(config, calibration, alone.deviation, alone.tables, crowding)

    # Decode always wants all of the bandwidth. Prefill takes what a full step of it draws.
    full_step = interpolate(alone.tables.by_tokens, config.limits.max_batched_tokens)
    factors = DeviceFactors(*np.multiply(alone.device_factors, sm_share_factors(share)))
    drawn = full_step[PEAK_MEMORY] / (full_step[TIMES] @ time_factors(alone.overheads, factors))
    return costs(share, _FAIR_SHARE), costs(1 - share, min(drawn, _FAIR_SHARE))
