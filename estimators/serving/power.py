"""What a running step draws, and what it leaves for a neighbour on its GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import log2

import numpy as np

from ..kernel.parts import RESOURCES, active_energy
from .step import StepBatch, StepBatches, StepCosts

_GRADES = 8  # for each doubling of a step's size, and of the share that attention has in it
_ROUNDS = 12


@dataclass(eq=False, slots=True)
class StepPower:
    active_w: float  # of all the GPUs that run the step, above idle
    shares: dict[str, float]  # of the step's time, by what is waited for
    spent_ps: int = 0


class StepPowerModel:
    """Steps of about one shape share the reading of the first, so that few are ever priced."""

    def __init__(self, costs: StepCosts) -> None:
        self.costs = costs
        self.readings: dict[tuple[int, int, int, int], StepPower] = {}

    def read(self, step_ps: int, batch: StepBatch) -> StepPower:
        decodes, decode_ps, prompts = batch[:3]
        key = (
            int(_GRADES * log2(decodes + 1)),
            int(_GRADES * log2(prompts[1] + 1)),
            2 * _GRADES * decode_ps // step_ps,
            _GRADES * prompts[2] // step_ps,
        )
        return self.readings.get(key) or self.readings.setdefault(key, self._priced(batch))

    def _priced(self, batch: StepBatch) -> StepPower:
        costs, (decodes, decode_ps, prompts, adapters, moved) = self.costs, batch
        count, tokens, prefill_ps, all_tokens, ends = prompts
        row = (decodes, count, tokens, all_tokens, ends, adapters, decode_ps, prefill_ps, *moved)
        steps = costs.steps(StepBatches(*np.array(row, dtype=float)[:, None]))
        time, server = costs.time(steps), costs.server
        active = (active_energy(steps, time, costs.power) / time.total_s).item()
        shares = np.concatenate([time.gpu_s[0], time.host_s, time.offload_s]) / time.total_s
        named = dict(zip((*RESOURCES, "host", "offload"), shares.tolist(), strict=True))
        return StepPower(server.parallel.tp * server.device.tdp_w * active, named)


def mva_slowdowns(demands: Sequence[Sequence[float]]) -> list[float]:
    """How many times as long each of several neighbours takes. Alone, each spends these shares of
    its time on resources that those who use them at once split evenly.

    This is Schweitzer's mean value analysis: on each, one waits for the others found there.
    """
    own = np.array(demands, dtype=float)
    present, free = own, 1 - own.sum(axis=1)
    for _ in range(_ROUNDS):
        times = own * (1 + present.sum(axis=0) - present)
        whole = free + times.sum(axis=1)
        present = times / whole[:, None]
    return list(whole.tolist())
