"""What a running step draws, and how much it slows a neighbour on its GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import log2

import numpy as np

from ..kernel.parts import RESOURCES
from .step import StepBatch, StepBatches, StepCosts
from .step_time import active_energy

_BINS = 8  # Steps are told apart by this many bins for each doubling of their size.
_MVA_ROUNDS = 12


@dataclass(eq=False, slots=True)
class StepPower:
    """The power of the steps of about one shape, and the time that they have run."""

    active_w: float  # The watts above idle, of all the GPUs that run the step.
    shares: dict[str, float]  # The shares of the step's time, by what is waited for.
    spent_ps: int = 0


class StepPowerModel:
    """The power of one engine's steps. Like steps share the first's, so that few are priced."""

    def __init__(self, costs: StepCosts) -> None:
        self.costs = costs
        self.readings: dict[tuple[int, int, int, int], StepPower] = {}

    def read(self, step_ps: int, batch: StepBatch) -> StepPower:
        """Return the power of a step, by its sizes and by attention's share of its time."""
        decodes, decode_attention_ps, (_, prompt_tokens, prefill_ps, _, _), _, _ = batch
        key = (
            int(_BINS * log2(decodes + 1)),
            int(_BINS * log2(prompt_tokens + 1)),
            2 * _BINS * decode_attention_ps // step_ps,
            _BINS * prefill_ps // step_ps,
        )
        return self.readings.get(key) or self.readings.setdefault(key, self._priced(batch))

    def _priced(self, batch: StepBatch) -> StepPower:
        costs = self.costs
        decodes, decode_attention_ps, prompts, adapters, moved = batch
        row = (decodes, decode_attention_ps, *prompts, adapters, *moved)
        steps = costs.steps(StepBatches(*np.array(row, dtype=float)[:, None]))
        time = costs.time(steps)
        active_share = (active_energy(steps, time, costs.power) / time.total_s).item()
        shares = np.concatenate([time.gpu_s[0], time.host_s, time.offload_s]) / time.total_s
        return StepPower(
            costs.config.parallel.tp * costs.config.device.tdp_w * active_share,
            dict(zip((*RESOURCES, "host", "offload"), shares.tolist(), strict=True)),
        )


def mva_slowdowns(demands: Sequence[Sequence[float]]) -> list[float]:
    """Return how many times as long each of several neighbours on a GPU takes as it would alone.

    `demands` has the share of its time that each spends alone on each resource. Those who use a
    resource at once split it evenly. This is Schweitzer's approximate mean value analysis: at each
    resource, a job also waits for the others that it finds there.
    """
    alone = np.array(demands, dtype=float)
    elsewhere = 1 - alone.sum(axis=1)
    present = alone
    for _ in range(_MVA_ROUNDS):
        times = alone * (1 + present.sum(axis=0) - present)
        slowdowns = elsewhere + times.sum(axis=1)
        present = times / slowdowns[:, None]
    return list(slowdowns.tolist())
