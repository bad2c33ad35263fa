"""Times the prefill and the decode steps of Transformers' `generate`, with the power they draw."""

import statistics
import time
from functools import cache, partial
from typing import Any

import torch

from .machine import Machine, half_dtype
from .run import Cells, Run
from .workloads import (
    DTYPES,
    Shape,
    build_model,
    engine_conditions,
    generate,
    largest_shape,
    random_tokens,
    tokens_on,
)

# The largest model of each group that fits is run.
_MODELS = (
    ("qwen2.5-0.5b", "llama-3.2-1b", "llama-3.2-3b", "llama-3.1-8b"),
    ("qwen3-0.6b",),
    ("qwen3-0.6b", "qwen3-4b", "qwen3-8b", "qwen3-14b", "qwen3-32b"),
)
_WEIGHTS_SHARE = 0.8  # of the GPU's memory, at most
_BATCHES = ((1, 512), (32, 512), (1, 8192))  # prompts and their tokens
_OUTPUT_TOKENS = 16
_TIMED_S = 2  # NVML's counter of energy moves only about ten times a second.


def _answer(machine: Machine, model: Any, prompts: torch.Tensor) -> float:
    """Answer a batch of prompts, and return the time to its first token."""
    start_s = time.perf_counter()
    firsts_s: list[float] = []

    def note_first() -> None:
        if not firsts_s:
            machine.wait()
            firsts_s.append(time.perf_counter())

    generate(model, prompts, _OUTPUT_TOKENS, note_first)
    return firsts_s[0] - start_s


def _figures(machine: Machine, model: Any, batch: int, tokens: int) -> Cells:
    prompts = random_tokens(model, batch, tokens)
    ttfts_s: list[float] = []
    # The warm-up has the same lengths, since cuDNN plans its attention anew for each.
    timing = machine.timed(
        lambda: ttfts_s.append(_answer(machine, model, prompts)), _TIMED_S, with_power=True
    )
    del ttfts_s[0]
    decodes_s = [e2e_s - ttft_s for e2e_s, ttft_s in zip(timing.times_s, ttfts_s, strict=True)]
    e2e_s = statistics.median(timing.times_s)
    return {
        "measured_ttft_ms": 1e3 * statistics.median(ttfts_s),
        "measured_tpot_ms": 1e3 * statistics.median(decodes_s) / (_OUTPUT_TOKENS - 1),
        "measured_e2e_s": e2e_s,
        "measured_output_tokens_per_s": batch * _OUTPUT_TOKENS / e2e_s,
        "measured_power_w": timing.power_w,
    }


def _time_model(run: Run, machine: Machine, shape: Shape, dtype: str) -> None:
    model = cache(partial(build_model, machine, shape, dtype))  # A resumed run may not need it.

    def measure(batch: int, tokens: int) -> Cells:
        machine.release()
        return {
            **engine_conditions(machine, shape),
            "gpus": 1,
            "host_speed": run.results.findings("machine")["host_speed"],
            "load": "static",
            "concurrency": batch,
            "requests": batch,
            "input_tokens": tokens,
            "output_tokens": _OUTPUT_TOKENS,
            "notes": "greedy generate; random weights",
            **_figures(machine, model(), batch, tokens),
        }

    for batch, tokens in _BATCHES if machine.is_gpu else _BATCHES[:2]:
        length = tokens_on(machine, tokens)
        run.add_case("serving", f"{shape.name} {batch}x{length}", partial(measure, batch, length))


def time_generation(run: Run) -> None:
    """Fill the serving table."""
    machine = Machine(run.device)
    dtype = half_dtype(machine)
    most_parameters = _WEIGHTS_SHARE * machine.free_bytes / DTYPES[dtype].itemsize
    for names in _MODELS:
        _time_model(run, machine, largest_shape(machine, names, most_parameters), dtype)
