"""Serves generated traffic with vLLM's own scheduler and KV cache manager, and no model.

It stores the steps of the first cases for the tests, and fails if roofcast differs in any case.
"""

import heapq
import random
import sys
from collections import deque
from typing import Any, NamedTuple

from oracles.answers import write_answers
from oracles.engines.checkpoints import among_checkpoints
from oracles.engines.scheduler_cases import (
    CONTEXT_TOKENS,
    MODEL,
    STORED_CASES,
    Case,
    Schedule,
    arrivals_ps,
    in_runs,
    make_case,
    roofcast_schedule,
    step_ps,
)
from oracles.engines.vllm_stand_ins import vllm_config
from roofcast.models.hardware.devices import load_device

_CASES = 120
_VOCABULARY = range(1000, 100_000)


class _Step(NamedTuple):
    """A batch that has been scheduled, and whose output the scheduler has not yet seen."""

    output: Any
    sampled: set[str]  # the requests that get a token from it
    number: int
    end_ps: int


def _config(case: Case) -> Any:
    words = [
        MODEL,
        f"--max-model-len={CONTEXT_TOKENS}",
        f"--block-size={case.block_tokens}",
        f"--max-num-seqs={case.max_num_seqs}",
        f"--max-num-batched-tokens={case.max_batched_tokens}",
    ]
    if not case.is_async:
        words.append("--no-async-scheduling")
    if not case.prefix_caching:
        words.append("--no-enable-prefix-caching")
    if case.workload.traits.priorities is not None:
        words.append("--scheduling-policy=priority")
    return vllm_config(words, load_device("h100"))


def _scheduler(config: Any, case: Case) -> Any:
    """vLLM's scheduler over a cache of one layer of full attention."""
    import torch
    from vllm.utils.hashing import sha256
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
    from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
    from vllm.v1.structured_output import StructuredOutputManager

    kv_cache_utils.init_none_hash(sha256)
    config.cache_config.num_gpu_blocks = blocks = case.pool_blocks + 1  # one is the null block
    spec = AttentionSpec(
        block_size=case.block_tokens, num_kv_heads=1, head_size=64, dtype=torch.bfloat16
    )
    group = KVCacheGroup.from_layers({"layer": FullAttentionManager.layer_config(spec)})
    cache = KVCacheConfig(num_blocks=blocks, kv_cache_tensors=[], kv_cache_groups=[group])
    block_size, cache.hash_block_size = kv_cache_utils.resolve_kv_cache_block_sizes(cache, config)
    cache.cache_hit_alignment_tokens = kv_cache_utils.resolve_cache_hit_alignment_tokens(
        cache, config, block_size, cache.hash_block_size
    )
    return config.scheduler_config.get_scheduler_cls()(
        config, cache, StructuredOutputManager(config), block_size, cache.hash_block_size
    )


def _texts(case: Case) -> tuple[list[list[int]], list[list[int]]]:
    """Each request's prompt and answer, as token ids that are equal where a block is shared."""
    rng = random.Random(0)
    workload, traits = case.workload, case.workload.traits
    blocks = [rng.choices(_VOCABULARY, k=size) for size in traits.block_tokens]
    prompts, answers = [], []
    for request in range(len(workload)):
        own = traits.blocks[request] if traits.blocks else ()
        prefix = [token for block in own for token in blocks[block]]
        rest = rng.choices(_VOCABULARY, k=workload.input_tokens[request] - len(prefix))
        prompts.append(prefix + rest)
        if traits.output_blocks is not None and traits.output_blocks[request] >= 0:
            answers.append(blocks[traits.output_blocks[request]])
        else:
            answers.append(rng.choices(_VOCABULARY, k=workload.output_tokens[request]))
    return prompts, answers


class _Engine:
    """The loop of vLLM's engine core, with a GPU that takes `step_ps` for each batch."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._config = _config(case)
        self._scheduler = _scheduler(self._config, case)
        self._prompts, self._answers = _texts(case)
        self._due = [(time_ps, request) for request, time_ps in enumerate(arrivals_ps(case))]
        self._next_turns: dict[int, int] = {}  # that wait for these requests' answers
        self._prefilling: set[str] = set()
        self._sampling: set[str] = set()  # that get a token from the latest batch
        self._now_ps = self._gpu_free_ps = self._sent = self._preemptions = 0
        self._batches: list[list[int]] = []
        self._cached_tokens: dict[int, int] = {}
        self._token_steps: list[list[int]] = [[] for _ in self._prompts]

    def run(self) -> Schedule:
        """Serve all requests."""
        in_flight: deque[_Step] = deque()
        while self._due or in_flight or self._scheduler.has_unfinished_requests():
            if not in_flight and not self._scheduler.has_unfinished_requests():
                self._now_ps = max(self._now_ps, self._due[0][0])
                self._receive(self._now_ps)
            if step := self._schedule():
                in_flight.append(step)
                if len(in_flight) < self._config.max_concurrent_batches:
                    continue
            if in_flight:
                self._finish(in_flight.popleft())
        return Schedule(
            batches=in_runs(self._batches),
            preemptions=self._preemptions,
            cached_tokens=[tokens for _, tokens in sorted(self._cached_tokens.items())],
            first_steps=[steps[0] for steps in self._token_steps],
            last_steps=[steps[-1] for steps in self._token_steps],
        )

    def _is_answered(self, request: int) -> bool:
        return len(self._token_steps[request]) == len(self._answers[request])

    def _receive(self, until_ps: int) -> None:
        """A client sends a request when it is due and its previous one has been answered."""
        traits = self._case.workload.traits
        while self._due and self._due[0][0] <= until_ps:
            _, request = heapq.heappop(self._due)
            before = request - traits.conversations
            if traits.turns is not None and before >= 0 and not self._is_answered(before):
                self._next_turns[before] = request
            else:
                self._scheduler.add_request(self._request(request))

    def _request(self, request: int) -> Any:
        from vllm.sampling_params import SamplingParams
        from vllm.utils.hashing import sha256
        from vllm.v1.core.kv_cache_utils import get_request_block_hasher
        from vllm.v1.request import Request

        hasher = get_request_block_hasher(self._case.block_tokens, sha256)
        priorities = self._case.workload.traits.priorities
        self._sent += 1
        return Request(
            request_id=str(request),
            prompt_token_ids=self._prompts[request],
            sampling_params=SamplingParams(max_tokens=len(self._answers[request]), ignore_eos=True),
            pooling_params=None,
            arrival_time=float(self._sent),  # vLLM only orders by it
            priority=0 if priorities is None else int(priorities[request]),
            block_hasher=hasher if self._case.prefix_caching else None,
        )

    def _schedule(self) -> _Step | None:
        """Choose a batch and queue it on the GPU. An empty batch takes no time, and is left out."""
        requests = self._scheduler.requests
        output = self._scheduler.schedule()
        for name in output.preempted_req_ids:
            # Evicting a request whose last token is already on its way delays nothing.
            request = int(name)
            is_last = len(self._token_steps[request]) + 1 == len(self._answers[request])
            self._preemptions += not (self._case.is_async and is_last and name in self._sampling)
        for new in output.scheduled_new_reqs:
            self._prefilling.add(new.req_id)
            self._cached_tokens.setdefault(int(new.req_id), new.num_computed_tokens)
        tokens = output.num_scheduled_tokens
        self._sampling = {name for name in tokens if not requests[name].is_prefill_chunk}
        if not tokens:
            return None
        chunks = [count for name, count in tokens.items() if name in self._prefilling]
        self._prefilling -= self._sampling
        self._batches.append([len(tokens) - len(chunks), len(chunks), sum(chunks)])
        self._gpu_free_ps = max(self._gpu_free_ps, self._now_ps) + step_ps(sum(tokens.values()))
        return _Step(output, self._sampling, len(self._batches) - 1, self._gpu_free_ps)

    def _finish(self, step: _Step) -> None:
        """Wait for a step to end, and hand its tokens to the scheduler."""
        from vllm.v1.outputs import ModelRunnerOutput

        self._now_ps = step.end_ps
        self._receive(step.end_ps - 1)
        names = list(step.output.num_scheduled_tokens)
        sampled: list[list[int]] = [[] for _ in names]
        for request, tokens in zip(map(int, names), sampled, strict=True):
            if str(request) in step.sampled:
                tokens.append(self._answers[request][len(self._token_steps[request])])
                self._token_steps[request].append(step.number)
                if self._is_answered(request) and request in self._next_turns:
                    heapq.heappush(self._due, (step.end_ps, self._next_turns.pop(request)))
        answer = ModelRunnerOutput(names, sampled)
        self._scheduler.update_from_output(step.output, answer)


def main() -> None:
    """Store vLLM's answers, and compare roofcast's with them."""
    cases = [make_case(seed) for seed in range(_CASES)]
    with among_checkpoints():
        schedules = [_Engine(case).run() for case in cases]
    write_answers("scheduler", schedules[:STORED_CASES])
    differing = [
        seed for seed, case in enumerate(cases) if roofcast_schedule(case) != schedules[seed]
    ]
    if differing:
        sys.exit(f"roofcast's steps differ from vLLM's in the cases with the seeds {differing}.")


if __name__ == "__main__":
    main()
