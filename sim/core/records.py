"""The two records of a run: what happened to each request, and each engine's log of its leaps."""

import struct
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from ...models.base.ops import Floats


class RequestMetrics:
    """Arrays by request id, and totals over the run. A time is NaN until it has happened."""

    def __init__(self, count: int) -> None:
        self.queued_ps: Floats = np.full(count, np.nan)  # it reached an engine's queue
        self.admitted_ps: Floats = np.full(count, np.nan)  # it was first given a slot and KV blocks
        self.prefilled_ps = np.full(count, np.nan)  # a prefill-only engine handed it over
        self.first_token_ps: Floats = np.full(count, np.nan)
        self.finished_ps: Floats = np.full(count, np.nan)
        self.fetching_ps = np.zeros(count)  # how long it waited for its prefix or its adapter
        self.streams = np.zeros(count)  # the other open requests per replica when it arrived
        self.engines = np.full(count, -1)  # the number of the engine on which it finished
        self.cached_tokens = np.zeros(count, np.int32)  # of its prompt, that were not computed
        self.hit_tokens = Counter[str]()  # prefix cache hits, by the tier that held them
        # For each preemption of a decoding request: its id, and the gap between its two tokens.
        self.stalls_ps: list[tuple[int, int]] = []
        self.preemptions = self.swaps = self.samples_cut = 0


# A step log has a row for each leap, packed into bytes since a long run has millions. These are
# its columns, with their `struct` types. What describes a step describes the leap's first.
_COLUMNS = {
    "start_ps": "d",
    "steps": "i",
    "step_ps": "d",
    "increase_ps": "f",  # how much longer each step takes than the one before
    "wait_ps": "f",  # the part of `step_ps` that it spent behind other batches in a pipeline
    "engine": "i",
    "decoding": "i",  # sequences that have begun to decode, even if this batch leaves them out
    "blocked": "b",  # why the head of the waiting queue was not admitted; see `scheduler.py`
    "free_bytes": "f",  # of the KV cache
    # The rest are the fields of `StepBatches`, which price the step.
    "decodes": "i",
    "decode_attention_ps": "f",
    "prompts": "i",
    "prompt_tokens": "i",
    "prefill_attention_ps": "f",
    "all_prompt_tokens": "i",
    "ends": "i",
    "adapters": "i",
    "transit_bytes": "f",
    "tier_weights_bytes": "f",
    "tier_cache_bytes": "f",
}
StepLog = NDArray[np.void]  # a structured array with those columns

_ROW = np.dtype(list(_COLUMNS.items()))
pack_row = struct.Struct("=" + "".join(_COLUMNS.values())).pack


def join_logs(packed_logs: list[bytearray]) -> StepLog:
    """Joins the rows of several engines. Each one's bytes are emptied, to save memory."""
    joined = bytearray()
    for packed in packed_logs:
        joined += packed
        packed.clear()
    return unpack_log(joined)


def unpack_log(packed: bytearray) -> StepLog:
    """A view of packed rows, as columns."""
    return np.frombuffer(packed, _ROW)
