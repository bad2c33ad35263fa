"""Runs `roofcast profile`, and holds a few large kernels long enough to read their power."""

import statistics
from functools import partial
from typing import Any

import torch

import roofcast
from roofcast.profilers.live.microbenchmarks import prepared

from .machine import Machine, half_dtype
from .run import Cells, Run

_HEADS = {"heads": 32, "kv_heads": 32, "head_dim": 128}
# These run from the bound of compute to that of memory. Each takes far longer than its launch.
_HELD_KERNELS: tuple[dict[str, Any], ...] = (
    {"op": "gemm", "batch": 1, "m": 8192, "n": 8192, "k": 8192},
    {"op": "gemm", "batch": 1, "m": 16, "n": 16384, "k": 16384},
    {"op": "attention_prefill", "batch": 2, "seq_len": 4096, **_HEADS},
    {"op": "add", "m": 16384, "n": 8192},
)
_CPU_SIDE = 64
_QUEUED_CALLS = 20  # between two waits, so that the GPU hardly rests
_HELD_S = 2
_CPU_PROFILE_S = 0.5


def measure_power(run: Run) -> None:
    """Fill the table of kernels that has their power."""
    machine = Machine(run.device)

    def measure(case: dict[str, Any]) -> Cells:
        machine.release()
        kernel = prepared(case, machine.device)

        def queue() -> None:
            for _ in range(_QUEUED_CALLS):
                kernel()

        timing = machine.timed(queue, _HELD_S, with_power=True)
        return {
            "library": "torch",
            "library_version": torch.__version__,
            **case,
            "cold": 0,
            "measured_time_us": 1e6 * statistics.median(timing.times_s) / _QUEUED_CALLS,
            "measured_power_w": timing.power_w,
        }

    for kernel in _HELD_KERNELS:
        sizes = {key: size for key, size in kernel.items() if key != "op"}
        if not machine.is_gpu:
            sizes = {key: min(size, _CPU_SIDE) for key, size in sizes.items()}
        name = f"{kernel['op']} {'x'.join(map(str, sizes.values()))}"
        case = kernel | sizes | {"dtype": half_dtype(machine)}
        run.add_case("power", name, partial(measure, case))


def profile(run: Run) -> None:
    """Fill the kernels table, for all the time that the stage has."""
    is_gpu = run.device == "cuda"
    budget_s = max(run.left_s, 1) if is_gpu else _CPU_PROFILE_S
    found = roofcast.profile(out=run.results.table("kernels"), device=run.device, budget=budget_s)
    document = found.to_dict()
    run.results.save("profile", **document)
    print(*document["warnings"], sep="\n")
    # Each row that the device cannot run has a warning, and would not run the next time either.
    run.is_partial = is_gpu and document["rows_left"] > len(document["warnings"])
