"""Measures the speed of the host's CPU, on the kind of work that an engine does between steps.

That work runs on one thread and in Python: it walks over requests, looks blocks up by their hashes,
makes many calls on small arrays, and writes JSON. So the interpreter counts as part of the host.
"""

import json
import time
from dataclasses import dataclass

import numpy as np

# The reference host is the one on which `_step` takes this long. Any change to `_step` needs a new
# figure. docs/profiling.md says where it comes from.
REFERENCE_STEP_S = 2e-3
_REQUESTS = 256
_BLOCK_TOKENS = 16
_STEPS = 200


@dataclass
class _Request:
    name: str
    tokens: list[int]


def _step(requests: list[_Request]) -> list[str]:
    """Do the host's share of one decode step, which is the same at every call."""
    blocks: dict[int, int] = {}
    table = np.zeros((len(requests), 8), np.int32)
    replies = []
    for row, request in enumerate(sorted(requests, key=lambda each: each.name)):
        own = []
        digest = 0
        for start in range(0, len(request.tokens), _BLOCK_TOKENS):
            digest = hash((digest, tuple(request.tokens[start : start + _BLOCK_TOKENS])))
            own.append(blocks.setdefault(digest, len(blocks)))
        table[row, : len(own)] = own
        token = int(table[row].max())
        replies.append(json.dumps({"id": request.name, "choices": [{"text": f"token {token}"}]}))
    return replies


def measured_host_speed() -> float:
    """Return how many times as fast as the reference this host is, to two digits.

    It is that of the fastest step, so other load on the machine hardly counts.
    """
    requests = [
        _Request(f"request-{n * 97 % _REQUESTS}", list(range(n, n + 64 + n % 64)))
        for n in range(_REQUESTS)
    ]
    times_s = []
    for _ in range(_STEPS):
        start_s = time.perf_counter()
        _step(requests)
        times_s.append(time.perf_counter() - start_s)
    return float(f"{REFERENCE_STEP_S / min(times_s):.2g}")
