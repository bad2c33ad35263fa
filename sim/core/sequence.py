"""A request as an engine sees it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...models.serving.mechanisms import GenerationConfig
from ...models.traffic.sharing import Ints
from ...models.traffic.workloads import Workload
from .links import Path

NO_ADAPTER = -1


class RemoteKV(NamedTuple):
    """Where a sequence's KV cache waits outside its engine: in swap space or a prefill replica."""

    path: Path  # from there to the engine
    free: Callable[[], None]  # gives that room back, once the cache has arrived


@dataclass(slots=True, eq=False)
class Sequence:
    """The state of one request, with all its parallel samples. It has counts, and no token ids.

    A sequence is prefilled in chunks until `num_computed_tokens` reaches `num_prefill_tokens`,
    which gives its first token. Then each decode step adds one to its `length`, until that is
    `final_length`. The simulator knows an answer's length in advance, which lets it leap.

    A length counts the tokens in the KV cache. Under speculative decoding a step gives several
    tokens, so the three lengths count in units of `tokens_per_step`, and still grow by one a step.
    """

    request_id: int  # its index in the workload
    num_prefill_tokens: int  # the prompt; after a preemption, with the output to recompute
    prompt_length: int
    length: int  # when it last entered decode; while it decodes, `clock_offset` gives the true one
    final_length: int  # at which its last token is out
    num_samples: int  # answers that share its prompt, as vLLM's `n`; each takes a sequence slot
    priority: int  # the lowest goes first
    prefix_blocks: tuple[int, ...]  # the ids of the shareable pieces that its prompt starts with
    adapter: int  # its LoRA adapter, or NO_ADAPTER

    num_computed_tokens: int = 0  # whose KV is in the cache; not updated while it decodes
    is_new: bool = True  # it has never been admitted
    ready_step: int = 0  # the first step of its engine that it can join
    admission_order: int = 0  # how many sequences its KV cache had admitted before it
    remote_kv: RemoteKV | None = None
    fetch_start_ps: int = 0
    preempted_ps: int | None = None  # when it was last preempted while decoding

    # While it decodes, `DecodeBatch` does not touch it at every step, and keeps these instead.
    clock_offset: int = 0  # its true length, less the decode clock
    knots_passed: int = 0

    def moved(self, remote_kv: RemoteKV) -> "Sequence":
        """A copy of a prefilled sequence for another engine, which fetches its KV from there."""
        return Sequence(
            self.request_id,
            self.num_prefill_tokens,
            self.prompt_length,
            self.length,
            self.final_length,
            self.num_samples,
            self.priority,
            self.prefix_blocks,
            self.adapter,
            is_new=False,
            remote_kv=remote_kv,
        )


def sequence_lengths(workload: Workload, generation: GenerationConfig) -> tuple[Ints, Ints]:
    """Each request's `prompt_length` and `final_length`."""
    prompts, steps = workload.input_tokens, workload.output_tokens - 1
    if (unit := generation.tokens_per_step) != 1:
        prompts, steps = np.ceil(prompts / unit), np.ceil(steps / unit)
    return np.ascontiguousarray(prompts, np.int64), np.asarray(prompts + steps, np.int64)


def sequence_maker(workload: Workload, generation: GenerationConfig) -> Callable[[int], Sequence]:
    """Returns a function that makes a fresh sequence for a request id of the workload."""
    traits = workload.traits
    # A memoryview gives plain ints, which are much faster to compute with than NumPy's.
    tokens, starts, ends, priorities, adapters = (
        np.broadcast_to(np.asarray(column, np.int64), len(workload)).data
        for column in (
            workload.input_tokens,
            *sequence_lengths(workload, generation),
            0 if traits.priorities is None else traits.priorities,
            NO_ADAPTER if traits.adapters is None else traits.adapters,
        )
    )
    blocks = traits.blocks
    samples = generation.samples

    def new_sequence(i: int) -> Sequence:
        start = starts[i]
        prefix = blocks[i] if blocks else ()
        return Sequence(
            i, tokens[i], start, start, ends[i], samples, priorities[i], prefix, adapters[i]
        )

    return new_sequence
