"""An optimistic closed form for what one replica can take. It only ranks and prunes."""

from typing import NamedTuple

import numpy as np

from ...estimators.serving.step import PS_PER_S, StepCosts
from ...models.traffic.sharing import Ints
from ...models.traffic.workloads import Workload
from ...sim.serving.design import Design


def repeated_tokens(workload: Workload) -> Ints:
    """Of each prompt, those that a cache without limit would hold."""
    traits, seen = workload.traits, set[int]()
    counts = np.zeros(len(workload), dtype=np.int64)
    for request, blocks in enumerate(traits.blocks or ()):
        counts[request] = sum([traits.block_tokens[block] for block in blocks if block in seen])
        seen.update(blocks)
        if traits.output_blocks is not None:
            seen.add(int(traits.output_blocks[request]))
    return np.minimum(counts, workload.input_tokens - 1)


class MeanRequest(NamedTuple):
    """The mean request. The cached lengths are what an average token of each phase meets."""

    inputs: float  # that are computed
    decodes: float
    prefill_cached: float
    decode_cached: float
    repeated: float  # tokens that it may share with other requests

    @classmethod
    def of(cls, workload: Workload, context: int, repeated: Ints) -> "MeanRequest":
        served = np.zeros(len(workload), dtype=bool)
        served[workload.measured] = workload.total_tokens[workload.measured] <= context
        inputs, decodes = 1.0 * workload.input_tokens[served], workload.output_tokens[served] - 1.0
        new = inputs - repeated[served]
        decode_cached = decodes @ (inputs + decodes / 2) / max(decodes.sum(), 1)
        prefill_cached = new @ (inputs - new / 2) / new.sum()
        means = (new.mean(), decodes.mean(), prefill_cached, decode_cached, repeated[served].mean())
        return cls(*map(float, means))


def step_s(costs: StepCosts, mix: MeanRequest, decodes: int, prompt_tokens: int) -> float:
    cached = round(mix.decode_cached)
    below = [(decodes * min(cached, knot), 0) for knot in costs.server.knots]
    decode_ps, prefill_ps = costs.decode_ps(decodes, decodes * cached, below)[0], 0
    if chunk := min(prompt_tokens, round(mix.inputs)):
        prefix = max(0, round(mix.prefill_cached - chunk / 2))
        prefill_ps = costs.chunk_ps(chunk, prefix) * prompt_tokens // chunk
    prompts = (0, prompt_tokens, prefill_ps, prompt_tokens, 0)
    time_s = costs.step_ps(decodes, decode_ps, 0, prompts)[0] / PS_PER_S
    if streaming := costs.streaming:  # of weights; a plan leaves the cache on the GPU
        size_bytes = streaming.step_bytes(decodes, prompt_tokens, (), ())[0] * streaming.factors[0]
        transit_s = size_bytes / streaming.transit_bytes_per_s * costs.slowdown
        time_s = max(time_s, transit_s) + min(time_s, transit_s) * streaming.exposed
    return time_s


def most_decodes(design: Design, mix: MeanRequest) -> int:
    own_tokens = max(1, round(mix.decode_cached - mix.repeated))
    room = design.kv_pool.size_bytes / design.kv_pool.state.size_bytes(own_tokens)
    return max(1, min(design.costs.server.limits.max_num_seqs, int(room)))


class Capacity(NamedTuple):
    rate_per_s: float
    decodes: int  # the batch at that rate


def capacity(design: Design, mix: MeanRequest, tpot_s: float | None) -> Capacity:
    """With perfectly even traffic, every step holds prompts and decodes in the mix's ratio."""
    each_tokens, budget = mix.inputs + mix.decodes, design.costs.server.limits.max_batched_tokens
    most = most_decodes(design, mix)
    largest = min(budget, most * each_tokens / mix.decodes) if mix.decodes else budget
    best = Capacity(0.0, 1)
    for tokens in np.unique(np.geomspace(1, largest, 48).astype(int)).tolist():
        decodes = int(tokens * mix.decodes / each_tokens)
        time_s = step_s(design.costs, mix, decodes, tokens - decodes)
        # A lone decode may see no prompt at all, so the target rules out only larger batches.
        if decodes <= 1 or time_s <= (tpot_s or time_s):
            best = max(best, Capacity(tokens / each_tokens / time_s, max(decodes, 1)))
    return best
