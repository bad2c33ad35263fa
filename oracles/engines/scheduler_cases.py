"""Traffic for comparing schedulers, and the steps that roofcast takes to serve it.

Both sides keep time by `step_ps`, so no calibration enters into the answers.
"""

import itertools
import random
from dataclasses import dataclass, replace
from typing import Any, TypedDict, cast

import numpy as np

from roofcast.estimators.memory.kv_pool import KvPool
from roofcast.estimators.serving.step import PS_PER_S, UNLIMITED, PromptTotals, StepCosts
from roofcast.estimators.serving.step_time import FrontEndWork
from roofcast.models.base.ops import FloatOrArray
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.scenarios.serving import scenario_from_options
from roofcast.models.serving.engine_config import EngineConfig
from roofcast.models.serving.resolve import resolve
from roofcast.models.traffic.sharing import BlockRegistry, RequestTraits
from roofcast.models.traffic.workloads import Workload
from roofcast.sim.serving.cluster import simulate
from roofcast.sim.serving.design import Design

MODEL = "meta-llama/Llama-3.1-8B-Instruct"
CONTEXT_TOKENS = 8192
STORED_CASES = 60
_REQUESTS = 48
_CONVERSATIONS = 12
_SHARING = ("none", "prefixes", "turns")


class Schedule(TypedDict):
    """What a scheduler did. The last three lists have an entry for each request."""

    batches: list[list[int]]  # how many steps in a row, and their decodes, prompts, prompt tokens
    preemptions: int
    cached_tokens: list[int]
    first_steps: list[int]  # the step that gave its first token
    last_steps: list[int]


@dataclass(frozen=True)
class Case:
    """An engine's settings and its traffic."""

    is_async: bool
    prefix_caching: bool
    block_tokens: int
    pool_blocks: int
    max_num_seqs: int
    max_batched_tokens: int
    workload: Workload


def step_ps(tokens: int) -> int:
    """The stand-in cost of a step: 5 ms, and 20 microseconds for each token."""
    return (5000 + 20 * tokens) * 10**6


def make_case(seed: int) -> Case:
    """Any twelve seeds in a row cover each mode with each kind of sharing and of priority."""
    rng = random.Random(seed)
    mean_input, mean_output = rng.choice([(600, 40), (300, 200), (100, 300), (900, 4)])
    inputs = [rng.randint(1, 2 * mean_input) for _ in range(_REQUESTS)]
    outputs = [rng.randint(1, 2 * mean_output) for _ in range(_REQUESTS)]
    gap_s = rng.choice([0, 0.03, 0.1, 0.4])
    arrival_s = np.cumsum([gap_s * rng.expovariate(1) for _ in range(_REQUESTS)])
    traits = RequestTraits()
    if (sharing := _SHARING[seed // 2 % 3]) != "none":
        traits, inputs = _shared(rng, inputs, outputs, has_turns=sharing == "turns")
    if seed // 6 % 2:
        traits = replace(traits, priorities=np.array([rng.randrange(3) for _ in inputs]))
    workload = Workload(arrival_s, np.array(inputs), np.array(outputs), slice(None), traits=traits)
    block_tokens = rng.choice([64, 64, 16])
    pool_tokens = int(workload.total_tokens.max()) * rng.choice([1.5, 2, 3, 4, 30])
    return Case(
        is_async=seed % 2 == 0,
        prefix_caching=rng.random() < 0.85,
        block_tokens=block_tokens,
        pool_blocks=int(pool_tokens // block_tokens),
        max_num_seqs=rng.choice([6, 32, 32]),
        max_batched_tokens=rng.choice([128, 512, 2048]),
        workload=workload,
    )


def _shared(
    rng: random.Random, messages: list[int], outputs: list[int], has_turns: bool
) -> tuple[RequestTraits, list[int]]:
    """Each prompt starts with one of three system prompts, or else with the turns before it."""
    names = BlockRegistry()
    systems = [
        tuple(names.number((group, piece), rng.randint(30, 250)) for piece in range(3))
        for group in range(3)
    ]
    blocks: list[tuple[int, ...]] = []
    answers = np.full(_REQUESTS, -1)
    turns = np.arange(_REQUESTS) // _CONVERSATIONS % 3
    for request, message in enumerate(messages):
        history = rng.choice(systems)
        if has_turns and turns[request]:
            before = request - _CONVERSATIONS
            answers[before] = answer = names.number(("answer", before), outputs[before])
            history = (*blocks[before], answer)
        blocks.append((*history, names.number(("message", request), message)))
    inputs = [sum(names.tokens[block] for block in own) for own in blocks]
    if not has_turns:
        return RequestTraits([own[:-1] for own in blocks], block_tokens=names.tokens), inputs
    traits = RequestTraits(
        blocks, answers, turns, block_tokens=names.tokens, conversations=_CONVERSATIONS
    )
    return traits, inputs


def in_runs(batches: list[list[int]]) -> list[list[int]]:
    """Write each run of equal batches once, after its number of steps."""
    return [[len(list(run)), *batch] for batch, run in itertools.groupby(batches)]


@dataclass(frozen=True)
class _StandInCosts:
    """As much of `StepCosts` as a plain replica uses."""

    config: EngineConfig
    streaming: None = None

    def front_end_s(self, work: FrontEndWork) -> FloatOrArray:
        return 0 * work.prompt_tokens

    def prefill_attention_ps(self, *_: object) -> int:
        return 0

    def decode_attention_ps(self, *_: object) -> tuple[int, int]:
        return 0, 0

    def step_ps(
        self,
        decodes: int,
        _decode_ps: int,
        _increase_ps: int,
        prompts: PromptTotals,
        _adapters: int,
    ) -> tuple[int, int, int]:
        return step_ps(decodes + prompts[3]), 0, UNLIMITED


def _design(case: Case) -> Design:
    options: dict[str, Any] = {
        "model": MODEL,
        "gpu": "h100",
        "workload": "chat",
        "engine_version": "0.36.0",
        "context": CONTEXT_TOKENS,
        "prefix_caching": case.prefix_caching,
        "block_tokens": case.block_tokens,
        "max_num_seqs": case.max_num_seqs,
        "max_batched_tokens": case.max_batched_tokens,
    }
    config = resolve(load_model(MODEL), scenario_from_options(options).deployment)
    if not case.is_async:
        config = replace(config, engine=replace(config.engine, lookahead_steps=0))
    size_bytes = int(case.pool_blocks * case.block_tokens * config.state.token_bytes)
    pool = KvPool(size_bytes, case.block_tokens, config.state)
    return Design(cast(StepCosts, _StandInCosts(config)), pool)


def roofcast_schedule(case: Case, leap: bool = True) -> Schedule:
    """Serve a case with roofcast's simulator."""
    run = simulate(_design(case), case.workload, leap)
    batches: list[list[int]] = []
    ends_ps: list[float] = []
    for row in run.logs[0]:
        for step in range(row["steps"]):
            batches.append([int(row[key]) for key in ("decodes", "prompts", "all_prompt_tokens")])
            ends_ps.append(row["start_ps"] + (step + 1) * row["step_ps"])
    return Schedule(
        batches=in_runs(batches),
        preemptions=run.metrics.preemptions,
        cached_tokens=run.metrics.cached_tokens.tolist(),
        first_steps=np.searchsorted(ends_ps, run.metrics.first_token_ps).tolist(),
        last_steps=np.searchsorted(ends_ps, run.metrics.finished_ps).tolist(),
    )


def arrivals_ps(case: Case) -> list[int]:
    """When each request is due, on the shared clock."""
    return [round(time_s * PS_PER_S) for time_s in case.workload.arrival_s.tolist()]
