"""An engine's record of its leaps. Rows are packed into bytes, since a long run has millions."""

import struct

import numpy as np
from numpy.typing import NDArray

# Each column with its `struct` type. What describes a step describes the leap's first.
_COLUMNS = {
    "start_ps": "d",
    "steps": "i",
    "step_ps": "d",
    "increase_ps": "f",  # how much longer each step takes than the one before
    "engine": "i",
    "decoding": "i",  # sequences that have begun to decode, even if this batch leaves them out
    "blocked": "b",  # why the head of the waiting queue was not admitted; see `scheduler.py`
    "free_bytes": "f",  # of the KV cache
    # The rest are the fields of `StepBatches`, which price the step.
    "decodes": "i",
    "decode_ps": "f",
    "prompts": "i",
    "prompt_tokens": "i",
    "prefill_ps": "f",
    "all_prompt_tokens": "i",
    "ends": "i",
    "adapters": "i",
    "transit_bytes": "f",
    "tier_weights_bytes": "f",
    "tier_cache_bytes": "f",
}
StepLog = NDArray[np.void]  # a structured array with those columns

pack_row = struct.Struct("=" + "".join(_COLUMNS.values())).pack


def join_logs(packed_logs: list[bytearray]) -> StepLog:
    """Joins the rows of several engines. Each one's bytes are emptied, to save memory."""
    joined = bytearray()
    for packed in packed_logs:
        joined += packed
        packed.clear()
    return np.frombuffer(joined, list(_COLUMNS.items()))
