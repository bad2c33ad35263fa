"""A memory estimate as text."""

from ..estimators.preflight import Memory
from ..models.units import gib
from .text import footer, plural, sections, table, warnings


def memory_text(memory: Memory) -> str:
    rows = [
        (f"weights ({memory.weight_dtype})", gib(memory.weights_bytes)),
        (f"KV cache ({memory.kv_dtype})", gib(memory.kv_bytes)),
        ("activations", gib(memory.activations_bytes)),
        ("runtime", gib(memory.overhead_bytes)),
        ("peak", gib(memory.peak_bytes)),
    ]
    verdict = ["Add --gpu for a verdict."]
    if memory.capacity_bytes:
        fit = "Fits" if memory.fits else "Does not fit"
        verdict = [f"{fit} on {memory.gpu}, which has {gib(memory.capacity_bytes)}."]
    if memory.fits is False:
        verdict.append("Raise --tp, lower --context or --batch, or quantise.")
    if memory.kv_pool_tokens is not None:
        verdict.append(f"The engine's KV pool holds {memory.kv_pool_tokens:,} tokens.")
    return sections(
        f"{memory.model}: {memory.parameters:,} parameters, {memory.active_parameters:,} active; "
        f"{plural(memory.batch, 'sequence')} of {plural(memory.context, 'token')}",
        table(["", "each GPU"], rows),
        " ".join(verdict),
        warnings(memory.warnings),
        footer(memory.record),
    )
