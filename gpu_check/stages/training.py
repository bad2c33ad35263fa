"""Times training steps, and finds their peaks of memory up to the batch that runs out of it."""

import statistics
from collections.abc import Callable
from functools import partial

from .machine import Machine
from .run import Cells, Run, is_out_of_memory
from .workloads import Job, Trainer, tokens_on

JOBS = (
    Job(("qwen2.5-0.5b", "llama-3.2-1b", "llama-3.2-3b")),
    Job(("qwen2.5-0.5b", "llama-3.2-1b", "llama-3.2-3b", "llama-3.1-8b"), method="lora"),
    Job(("qwen2.5-0.5b", "qwen3-0.6b"), weight_dtype="fp32"),
    Job(("qwen2.5-0.5b", "qwen3-0.6b", "qwen3-4b"), recompute="full"),
)
# Sequences and their tokens. A fast GPU waits for the host in the second.
_BATCHES = ((2, 2048), (1, 512), (1, 8192))
_TIMED_S = 1
_LADDER_TOKENS = 2048
_LADDER_RESOLUTION = 1.15  # It ends when the batches either side of the limit are this close.
_SAFE_BATCHES = (1, 2)


def time_steps(run: Run) -> None:
    """Fill the training table."""
    machine = Machine(run.device)

    def measure(trainer: Trainer, batch: int, tokens: int) -> Cells:
        machine.release()
        step_s = statistics.median(machine.timed(trainer.step(batch, tokens), _TIMED_S).times_s)
        figures = {
            "measured_step_s": step_s,
            "measured_tokens_per_s_per_gpu": batch * tokens / step_s,
        }
        host_speed = run.results.findings("machine")["host_speed"]
        return {**trainer.conditions(batch, tokens), "host_speed": host_speed, **figures}

    for batch, tokens in _BATCHES if machine.is_gpu else _BATCHES[:1]:
        for trainer in (Trainer(machine, job) for job in JOBS):
            sizes = batch, tokens_on(machine, tokens)
            run.add_case("training", trainer.name(*sizes), partial(measure, trainer, *sizes))


def climb(fits: Callable[[int], bool | None]) -> None:
    """Double a batch until it does not fit, and then close in on the limit. None ends the climb."""
    low, high = 0, None
    while high is None or high > max(low + 1, low * _LADDER_RESOLUTION):
        batch: int = max(2 * low, 1) if high is None else (low + high) // 2
        if (has_fitted := fits(batch)) is None:
            return
        low, high = (batch, high) if has_fitted else (low, batch)


def find_peaks(run: Run) -> None:
    """Fill the memory table."""
    machine = Machine(run.device)
    tokens = tokens_on(machine, _LADDER_TOKENS)

    def two_steps(trainer: Trainer, batch: int) -> None:
        """The optimizer makes its state at the end of the first, so the second has the peak."""
        step = trainer.step(batch, tokens)
        step()
        step()

    def measure(trainer: Trainer, batch: int) -> Cells:
        conditions = trainer.conditions(batch, tokens)
        try:
            peaks = machine.peaks(partial(two_steps, trainer, batch))
        except RuntimeError as error:
            if not (is_out_of_memory(error) and machine.has_own_memory):
                raise
            return {**conditions, "measured_peak_allocated_gib": None, "measured_oom": 1}
        return {**conditions, **peaks, "measured_oom": 0}

    def fits(trainer: Trainer, batch: int) -> bool | None:
        if not (machine.has_own_memory or batch in _SAFE_BATCHES):
            return None
        row = run.add_case("memory", trainer.name(batch, tokens), partial(measure, trainer, batch))
        return row["measured_oom"] == "0" if row else None

    for job in JOBS:
        climb(partial(fits, Trainer(machine, job)))
