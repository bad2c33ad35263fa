"""Prefill and decode side by side, each on its own share of a GPU's SMs."""

import numpy as np

from ...models.records.calibration import Calibration, DeviceFactors
from ..kernel.parts import PEAK_MEMORY, TIMES, scales
from ..kernel.roofline import CLOCK_TO_FILL_DRAM
from .step import StepCosts
from .tables import at

_MOST_TAKEN = 0.5  # of the DRAM's bandwidth, by one of two that both want it all


def sm_share_factors(sm_share: float, taken: float = 0) -> DeviceFactors:
    """While a neighbour takes this share of the bandwidth."""
    return DeviceFactors(
        compute=1 / sm_share, memory=max(CLOCK_TO_FILL_DRAM / sm_share, 1 / (1 - taken))
    )


def partitioned_costs(
    alone: StepCosts, calibration: Calibration
) -> tuple[StepCosts, StepCosts] | None:
    """Of each phase while the other runs. Both also lose bandwidth that the other draws."""
    server = alone.server
    if not (share := server.mechanisms.phases.prefill_sm_share):
        return None
    share = max(share, 1 / server.device.sms)

    full_step = at(alone.tables.by_tokens, np.array([1.0 * server.limits.max_batched_tokens]))[0]
    pace = DeviceFactors(*np.multiply(alone.pace, sm_share_factors(share)))
    drawn = full_step[PEAK_MEMORY] / (full_step[:TIMES] @ scales(alone.overheads, pace))
    prefill, decode = (
        StepCosts(server, calibration, alone.slowdown, alone.tables, sm_share_factors(*each))
        for each in ((share, _MOST_TAKEN), (1 - share, min(drawn, _MOST_TAKEN)))
    )
    return prefill, decode
