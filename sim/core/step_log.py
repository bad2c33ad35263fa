"""An engine's record of its leaps, packed, since a long run has millions."""

import struct

import numpy as np
from numpy.typing import NDArray

# Times are picoseconds; those of a step are the first's of its leap.
_COLUMNS = {
    "start": "d",
    "steps": "i",
    "step": "d",
    "engine": "i",
    "increase": "f",
    "decodes": "i",
    "decode": "f",  # attention
    "prompts": "i",  # these five as in `Prompts`
    "prompt_tokens": "i",
    "prefill": "f",
    "all_prompt_tokens": "i",
    "ends": "i",
    "adapters": "i",
    "held": "i",  # decoding sequences, whether or not they are in the batch
    "blocked": "b",
    "free_bytes": "f",
    "transit_bytes": "f",
    "tier_weights_bytes": "f",
    "tier_cache_bytes": "f",
}
Log = NDArray[np.void]

pack = struct.Struct("=" + "".join(_COLUMNS.values())).pack


def unpack(rows: list[bytearray]) -> Log:
    """Each engine's rows are emptied as they are joined."""
    joined = bytearray()
    for own in rows:
        joined += own
        own.clear()
    return np.frombuffer(joined, list(_COLUMNS.items()))
