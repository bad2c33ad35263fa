"""Chooses the few benchmark runs of one replica that would narrow a plan the most.

How far a run narrows the constants depends on its steps, and not on what it then measures. So the
runs can be compared beforehand, and each is chosen for what it adds to those before it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ...estimators.serving.confidence import Sensitivity
from ...models.traffic.workloads import Traffic
from ...sim.serving.design import Design
from ...sim.serving.design_point import Reliability
from ...sim.serving.fluid import (
    MeanRequest,
    breakdown,
    capacity,
    decode_steps,
    lone_prefill,
    max_batch_size,
    steps_at,
    total_s,
)
from .benchmark import bench_command

_RUNS = 3
_RUN_S = 180
_DISTINCT_CLIENTS = 1.25  # Two runs of the same lengths differ in their clients by this factor.
_WAVES = (4, 100)  # A client sends this many requests. With fewer, a run is mostly start and end.
_LENGTH_SPREAD = 0.5  # Clients with equal answers would move in lockstep, as real ones do not.
_BATCH_SHARES = (0, 0.25, 0.5, 1, 1.5)  # The clients, over the batch at the limit of the targets.
_PREFILL_LOAD = 0.8  # A run keeps a prefill replica no busier than this.
_SHORT_TOKENS = 64  # A prompt or an answer this short leaves the other phase to decide the run.


@dataclass(frozen=True)
class MeasuringRun:
    """One closed-loop run of `vllm bench serve`, which saves its result in `file`."""

    command: str
    file: str
    concurrency: int
    input_tokens: int
    output_tokens: int
    duration_s: float


class _Trial(NamedTuple):
    """A run that could be made, and the slopes of the figures that it would give."""

    traffic: Traffic
    duration_s: float
    figures: list[Sensitivity]


def choose_runs(reliability: Reliability, sized: Design) -> tuple[list[MeasuringRun], float]:
    """Returns the runs, and the share of the error that they would leave at the `sized` design."""
    limits = reliability.limit_states(sized)
    # The first time is that of the main pool, and the others are of the pool that prefills.
    confidences = [reliability.confidence, *[reliability.prefill_confidence] * (len(limits) - 1)]

    def shares_left(trials: list[_Trial]) -> list[float]:
        runs = [trial.figures for trial in trials]
        return [
            confidence.log_deviation_after(limit, runs) / confidence.log_deviation(limit)
            for confidence, limit in zip(confidences, limits, strict=True)
        ]

    trials = _possible_runs(reliability, sized)
    chosen: list[_Trial] = []
    while trials and len(chosen) < _RUNS:
        left = [math.hypot(*shares_left([*chosen, trial])) for trial in trials]
        chosen.append(trials.pop(left.index(min(left))))
    runs = []
    for number, (traffic, duration_s, _) in enumerate(chosen, 1):
        file = f"run-{number}.json"
        # A seed of its own keeps a run's prompts out of the prefix cache that the last one left.
        flags = {"--seed": number, "--save-result": True, "--result-filename": file}
        command = bench_command(sized.config, traffic, flags)
        # The result would not otherwise say how its lengths were drawn.
        command += f" --metadata dataset_name=random random_range_ratio={traffic.length_spread:g}"
        inputs, outputs = (round(traffic.mean(key)) for key in ("input_tokens", "output_tokens"))
        runs.append(
            MeasuringRun(command, file, traffic.concurrency or 1, inputs, outputs, duration_s)
        )
    return runs, min(max(shares_left(chosen)), 1)


def _possible_runs(reliability: Reliability, sized: Design) -> list[_Trial]:
    """Lists the traffic's own lengths at several loads, and its prompts and its answers alone."""
    mean, tail_prompt = reliability.shape.lengths(sized)
    means = (
        mean.prefill_tokens + mean.shared_tokens,
        mean.decode_tokens + 1,
        tail_prompt.prefill_tokens,
    )
    prompt, answer, long_prompt = (float(f"{tokens:.2g}") for tokens in means)
    batch = reliability.capacities(sized)[0].batch_size
    shapes = [(prompt, answer, max(round(share * batch), 1)) for share in _BATCH_SHARES]
    shapes.append((long_prompt, min(answer, _SHORT_TOKENS), 1))
    shapes.append((min(prompt, _SHORT_TOKENS), answer, batch))
    trials: list[_Trial] = []
    for trial in (_trial(reliability, *shape) for shape in shapes):
        if not any(_is_alike(trial.traffic, other.traffic) for other in trials):
            trials.append(trial)
    return trials


def _is_alike(first: Traffic, second: Traffic) -> bool:
    """Runs of the same lengths, with about as many clients, would show the same."""
    fewer, more = sorted(each.concurrency or 1 for each in (first, second))
    lengths = {(each.input_tokens, each.output_tokens) for each in (first, second)}
    return len(lengths) == 1 and more < _DISTINCT_CLIENTS * fewer


def _trial(reliability: Reliability, prompt: float, answer: float, clients: int) -> _Trial:
    design = reliability.middle
    entrance = design.pools[-1]
    room = design.config.context - 2  # The tokenizer may add a special token at each end.
    outputs = max(min(round(answer), room // 2 if prompt + answer > room else room), 1)
    inputs = max(min(round(prompt), room - outputs), 1)
    spread = min(_LENGTH_SPREAD, room / (inputs + outputs) - 1, 1 - 1 / min(inputs, outputs))
    request = MeanRequest.fixed(inputs, outputs)
    batches = design.config.virtual_engines  # A pipeline keeps several in flight.
    clients = min(clients, batches * max_batch_size(design, request))

    prefill = lone_prefill(entrance.config, request)
    times = {"ttft": breakdown(entrance.costs, request, prefill)}
    latency_s = total_s(entrance.costs, request, prefill)
    if request.decode_tokens:
        own = request.in_pool(design.config)
        batch = math.ceil(clients / batches)
        rounds = decode_steps(design.config, request)  # Speculation takes fewer than the tokens.
        steps = steps_at(design.config, own, batch, (batch - 1) / rounds)
        times["tpot"] = breakdown(design.costs, own, steps)
        latency_s += rounds * total_s(design.costs, own, steps)
    if clients > 1 and (design.prefill or outputs == 1):
        # By Little's law, more clients than these would only queue for the prefill replica.
        prompts_per_s = capacity(entrance, request.in_pool(entrance.config), None).rate_per_s
        if clients > (most := max(int(_PREFILL_LOAD * prompts_per_s * latency_s), 1)):
            return _trial(reliability, prompt, answer, min(most, int(0.9 * clients)) or 1)
    waves = min(max(round(_RUN_S / latency_s), _WAVES[0]), _WAVES[1])
    traffic = Traffic(
        input_tokens=inputs,
        output_tokens=outputs,
        length_spread=max(math.floor(spread * 100) / 100, 0),
        concurrency=clients,
        requests=waves * clients,
    )
    figures = [reliability.confidence.sensitivity(*time) for time in times.items()]
    return _Trial(traffic, round(waves * latency_s), figures)
