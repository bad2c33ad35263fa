"""A memory estimate as text."""

from ...models.base.units import GIB, MIB, gib
from ...planners.memory.preflight import Memory
from ..formatting import footer, indented, lines, paragraph, plural, sections, table, warnings

PART_LABELS = {
    "kv_cache": "KV cache",
    "recurrent_state": "recurrent state",
    "master_weights": "master weights",
    "optimizer": "optimizer state",
    "buffers": "temporary buffers",
    "overhead": "context and slack",
    "margin": "left unused by the engine",
}
_TENSORS_SHOWN = 8


def _size(size_bytes: float) -> str:
    return gib(size_bytes) if abs(size_bytes) >= GIB else f"{size_bytes / MIB:,.1f} MiB"


def memory_text(memory: Memory) -> str:
    types = {"weights": memory.weight_dtype, "kv_cache": memory.kv_dtype}
    rows = [
        (PART_LABELS.get(part, part) + f" ({types.get(part)})" * bool(types.get(part)), _size(size))
        for part, size in memory.at_peak.items()
    ]
    heading = f"{memory.model}: {memory.parameters:,} parameters"
    if memory.active_parameters != memory.parameters:
        heading += f", {memory.active_parameters:,} active"
    if memory.batch and memory.context:
        heading += f"; {memory.train} training on" if memory.train else ";"
        heading += f" {plural(memory.batch, 'sequence')} of {plural(memory.context, 'token')}"
    return sections(
        heading,
        table(["at the peak", "each GPU"], [*rows, ("total", _size(memory.peak_bytes))]),
        _offload_text(memory),
        _live_text(memory),
        verdict_text(memory),
        warnings(memory.warnings),
        footer(memory.record),
    )


def _offload_text(memory: Memory) -> str:
    if not memory.offloaded_bytes:
        return ""
    host = (
        f" Each node needs {_size(memory.host_bytes)} of host memory." if memory.host_bytes else ""
    )
    return f"Another {_size(memory.offloaded_bytes)} for each GPU is offloaded.{host}"


def _live_text(memory: Memory) -> str:
    rows = [
        (tensor["name"], " x ".join(map(str, tensor["shape"])), _size(tensor["size_bytes"]))
        for tensor in (memory.live_at_peak or [])[:_TENSORS_SHOWN]
    ]
    return (
        table([f"largest tensors, in the {memory.peak_phase}", "shape", "size"], rows)
        if rows
        else ""
    )


def verdict_text(memory: Memory) -> str:
    interval = (
        "90% interval" if memory.basis == "measured" else "an interval carried over from other jobs"
    )
    needs = (
        f"It needs {_size(memory.peak_bytes_low)} to {_size(memory.peak_bytes_high)} ({interval})."
    )
    if memory.verdict is None or memory.capacity_bytes is None:
        return paragraph(f"{needs} No GPU is named or present; add --gpu for a verdict.")
    words = [
        f"{memory.verdict.capitalize()} on {memory.gpu}, which has {_size(memory.capacity_bytes)}.",
        needs,
    ]
    if memory.shortages:
        words = [
            f"Does not fit on {memory.gpu}: it needs {', and '.join(memory.shortages)}.",
            f"Each GPU has {_size(memory.capacity_bytes)}. {needs}",
        ]
    if memory.kv_pool_tokens is not None:
        words.append(f"The engine's KV pool holds {memory.kv_pool_tokens:,} tokens:")
        at_once = f"{plural(memory.max_concurrency or 0, 'such sequence')} at once."
        # If the job fits only with a lower limit on sequences, a warning names that limit.
        runs = memory.engine_starts or memory.fits
        words.append(at_once if runs else "it does not start with these settings.")
    if memory.max_batch:
        words.append(f"The largest batch that fits safely is {memory.max_batch:,}.")
    if memory.max_context:
        words.append(f"The longest context is {memory.max_context:,}.")
    rows = [
        (change.text, _size(change.peak_bytes), "alters the results" * change.alters_results)
        for change in memory.changes
    ]
    if memory.counted_by == "traced" and memory.verdict != "fits":
        words.append("Smaller inputs, checkpointing or 16-bit types lower the peak.")
    return lines(paragraph(" ".join(words)), remedies(rows))


def remedies(rows: list[tuple[str, str, str]]) -> str:
    listed = indented(table([], rows, left=(0, 2)))
    return lines("Any one of these would fit:", listed) if rows else ""
