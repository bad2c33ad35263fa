"""The time to generate one batch of completions, from the serving simulator.

The update waits for the last completion, so the few longest ones run almost alone at the end.
"""

from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from ....estimators.intervals import Certainty
from ....estimators.serving.confidence import ServingConfidence
from ....models.traffic.lengths import log_normal, shared_out
from ....models.traffic.sharing import Ints, RequestTraits
from ....models.traffic.workloads import Workload
from ....models.training.job import Training
from ....models.training.rollout import GENERATE, Rollout, completion_cap, prompt_tokens
from ....sim.metrics.activity import ClusterActivity
from ....sim.serving.cluster import simulate
from ....sim.serving.design import make_design
from ....sim.serving.design_point import run_sensitivities
from ...memory.generator import Generator

_LENGTH_CV = 0.8  # assumed, of the completions' lengths before the longest are cut off
_ENOUGH_COMPLETIONS = 2048  # Of a larger batch, only the busiest replicas are simulated.


@lru_cache(maxsize=4)
def _lengths(completions: int, mean_tokens: int, most_tokens: int) -> Ints:
    weights = log_normal(_LENGTH_CV)((np.arange(completions) + 0.5) / completions)
    total = np.array([completions * mean_tokens], float)
    rows = np.zeros(completions, np.int64)
    lengths = shared_out(total, rows, weights, np.full(completions, float(most_tokens)))
    return np.random.default_rng(0).permutation(lengths.clip(1, most_tokens).astype(np.int64))


def completion_lengths(job: Training, rollout: Rollout) -> Ints:
    """Return the lengths of a batch: the quantiles of a log-normal, cut off at the limit."""
    return _lengths(rollout.completions(job), rollout.mean_tokens(job), completion_cap(job))


def batch_workload(generator: Generator) -> Workload:
    """Return a batch as requests that arrive at once, to be dealt to the replicas in turn.

    A replica gets neighbouring completions, so that those of one prompt share its prefix cache.
    """
    job, rollout = generator.job, generator.rollout
    outputs = completion_lengths(job, rollout)
    count = len(outputs)
    if rollout.place == GENERATE:  # A static batch is padded, and runs until its last row ends.
        inputs = np.full(count, prompt_tokens(job))
        return Workload(np.zeros(count), inputs, np.full(count, outputs.max()), slice(None))
    inputs = np.full(count, rollout.mean_prompt(job))
    turns, replicas = np.divmod(np.arange(count), generator.replicas)
    prompts = (replicas * generator.replica_completions + turns) // rollout.num_generations
    traits = RequestTraits(
        blocks=[(prompt,) for prompt in prompts.tolist()],
        block_tokens=[rollout.mean_prompt(job)] * (int(prompts.max()) + 1),
    )
    return Workload(np.zeros(count), inputs, outputs, slice(None), traits=traits)


class Generation:
    """One batch of completions, run through the serving simulator."""

    def __init__(self, generator: Generator) -> None:
        self._calibration = generator.calibration
        workload = batch_workload(generator)
        replicas = np.arange(len(workload)) % generator.replicas
        busiest_first = np.argsort(-np.bincount(replicas, workload.output_tokens))
        simulated = busiest_first[: max(_ENOUGH_COMPLETIONS // generator.replica_completions, 2)]
        self._simulated_share = len(simulated) / generator.replicas
        design = make_design(generator.deployment, generator.config, self._calibration)
        self.run = simulate(
            replace(design, replicas=len(simulated), router="round_robin"),
            workload.take(np.flatnonzero(np.isin(replicas, simulated))),
        )
        self.time_s = float(self.run.latencies_s["e2e"].max())

    @cached_property
    def certainty(self) -> Certainty:
        """How sure the time is, for completions of these lengths."""
        confidence = ServingConfidence(self.run.design.config, self._calibration)
        return confidence.certainty(run_sensitivities(self.run, self._calibration)[0])

    @cached_property
    def power_w(self) -> float:
        """The mean power of all the GPUs that generate."""
        return ClusterActivity(self.run).power_w / self._simulated_share
