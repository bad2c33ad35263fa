"""A memory estimate as text."""

from collections.abc import Iterator

from ...models.base.units import GIB, MIB, gib, plural
from ...planners.memory.preflight import Memory
from ..formatting import lines, paragraph, report, table
from .terms import chance_text, edit_text, memory_part, remedies_text

_TENSORS_SHOWN = 8


def _size(size_bytes: float) -> str:
    return gib(size_bytes) if abs(size_bytes) >= GIB else f"{size_bytes / MIB:,.1f} MiB"


def memory_text(memory: Memory) -> str:
    """Show what a GPU holds at the peak, and the verdict."""
    heading = f"{memory.model}: {memory.parameters:,} parameters"
    if memory.active_parameters != memory.parameters:
        heading += f", {memory.active_parameters:,} active"
    if memory.batch and memory.context:
        heading += f"; {memory.train} training on" if memory.train else ";"
        heading += f" {plural(memory.batch, 'sequence')} of {plural(memory.context, 'token')}"
    parts = table(
        {"at the peak": _label(memory, part), "each GPU": _size(size_bytes)}
        for part, size_bytes in (memory.at_peak | {"total": memory.peak_bytes}).items()
    )
    tensors = table(
        {
            f"largest tensors, in the {memory.peak_phase}": tensor["name"],
            "shape": " x ".join(map(str, tensor["shape"])),
            "size": _size(tensor["size_bytes"]),
        }
        for tensor in (memory.live_at_peak or [])[:_TENSORS_SHOWN]
    )
    more = (_phases_text(memory), _offload_text(memory), tensors)
    return report(memory, heading, parts, *more, verdict_text(memory))


def _phases_text(memory: Memory) -> str:
    phases = (memory.phase_bytes or {}).items()
    peaks = ", ".join(f"{phase.replace('_', ' ')} {_size(size)}" for phase, size in phases)
    return peaks and f"The peak of each phase: {peaks}."


def _label(memory: Memory, part: str) -> str:
    label = memory_part(part)
    dtype = {"weights": memory.weight_dtype, "kv_cache": memory.kv_dtype}.get(part)
    return f"{label} ({dtype})" if dtype else label


def _offload_text(memory: Memory) -> str:
    if not memory.offloaded_bytes:
        return ""
    text = f"Another {_size(memory.offloaded_bytes)} for each GPU is offloaded."
    if memory.host_bytes:
        text += f" Each node needs {_size(memory.host_bytes)} of host memory."
    return text


def verdict_text(memory: Memory) -> str:
    """Say whether the job fits, how far it could grow, and what would make it fit."""
    changes = [
        (
            change.text,
            _size(change.peak_bytes),
            "alters the results" if change.alters_results else "",
        )
        for change in memory.changes
    ]
    edits = [edit_text(change.diff, change.note) for change in memory.changes]
    return lines(paragraph(*_verdict(memory)), remedies_text(changes, edits))


def measured_text(memory: Memory, allocated_bytes: int, reserved_bytes: int) -> str:
    """Set a running job's measured peak beside the one that was predicted for its longest batch."""
    return (
        f"roofcast: the peak so far is {_size(allocated_bytes)} allocated and "
        f"{_size(reserved_bytes)} reserved. For sequences of {memory.context:,} tokens, it "
        f"predicted {_size(memory.peak_allocated_bytes or 0)} and "
        f"{_size(memory.peak_reserved_bytes or 0)}."
    )


def _verdict(memory: Memory) -> Iterator[str]:
    is_measured = memory.basis == "measured"
    interval = "90% interval" if is_measured else "an interval carried over from other jobs"
    needs = (
        f"It needs {_size(memory.peak_bytes_low)} to {_size(memory.peak_bytes_high)} ({interval})."
    )
    if memory.verdict is None or memory.capacity_bytes is None:
        yield f"{needs} No GPU is named or present; add --gpu for a verdict."
        return
    capacity = _size(memory.capacity_bytes)
    if memory.shortages:
        yield f"Does not fit on {memory.gpu}: it needs {', and '.join(memory.shortages)}."
        yield f"Each GPU has {capacity}. {needs}"
    else:
        yield f"{memory.verdict.capitalize()} on {memory.gpu}, which has {capacity}. {needs}"
        yield f"The chance that it runs out of memory is {chance_text(memory.oom_chance or 0)}."
    if memory.kv_pool_tokens is not None:
        # An engine may count the room that a request takes while its prompt runs, which is more.
        held_tokens = (memory.max_concurrency or 0) * (memory.context or 0)
        is_understated = held_tokens > 2 * memory.kv_pool_tokens
        counted = " by its own count, and more once prompts have run" * is_understated
        yield f"The engine's KV pool holds {memory.kv_pool_tokens:,} tokens{counted}:"
        # If the job fits only with a lower limit on sequences, a warning names that limit.
        if memory.engine_starts or memory.fits:
            yield f"{plural(memory.max_concurrency or 0, 'such sequence')} at once."
        else:
            yield "it does not start with these settings."
    if memory.max_batch:
        yield f"The largest batch that fits safely is {memory.max_batch:,}."
    if memory.max_context:
        yield f"The longest context is {memory.max_context:,}."
    if memory.counted_by == "traced" and memory.verdict != "fits":
        yield "Smaller inputs, checkpointing or 16-bit types lower the peak."
