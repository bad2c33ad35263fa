"""The printed words for keys that several results share, and the sentences that they share."""

from typing import TYPE_CHECKING

from ...models.base.errors import flag
from ..formatting import dollars, lines, listing, table, titled

if TYPE_CHECKING:  # `roofcast memory` imports this module, and must start quickly
    from ...estimators.intervals import Certainty
    from ...models.hardware.edits import RoofSensitivity

MEMORY_PARTS = {
    "kv_cache": "KV cache",
    "recurrent_state": "recurrent state",
    "master_weights": "master weights",
    "optimizer": "optimizer state",
    "buffers": "temporary buffers",
    "overhead": "CUDA context and allocator slack",
    "margin": "left unused by the engine",
}
REQUEST_PHASES = {
    "front_end": "in the API server",
    "queue": "queued",
    "fetch": "loading its prefix or adapter",
    "prefill": "in prefill",
    "handover": "in KV transfer",
    "decode": "decoding",
    "behind_prompts": "decoding behind others' prefills",
    "preempted": "preempted",
}
TRAINING_STEP_PARTS = {
    "products": "GEMMs",
    "attention": "attention",
    "other_kernels": "other kernels and the optimizer",
    "layer_collectives": "collectives inside layers",
    "stragglers": "waiting for the slowest rank",
    "host": "launching kernels",
    "bubble": "pipeline bubble",
    "data_collectives": "exposed data-parallel collectives",
    "offload": "waiting for offloaded data",
}
_BOTTLENECKS = {
    "compute": "compute",
    "memory": "memory bandwidth",
    "link": "the links between GPUs",
    "launch": "kernel launches",
    "host": "the host's CPU",
    "offload": "the link to the offload tier",
    "transfers": "the links for KV transfer",
    "kv_cache": "KV cache capacity",
}
_ROOFS = {
    "compute": "compute",
    "bandwidth": "memory bandwidth",
    "memory": "memory capacity",
    "links": "links between GPUs",
    "host_link": "link to the host",
    "network": "network",
}
_FIGURES = {
    "e2e_s": "mean end to end",
    "ttft_ms": "TTFT",
    "tpot_ms": "TPOT",
    "output_tokens_per_s": "output",
    "step_s": "step time",
}
_BASES = {
    "measured": "calibrated on this GPU",
    "transferred": "carried over from related GPUs",
    "datasheet": "from the datasheet alone",
}


def bottleneck(bound_by: str) -> str:
    """Return the words for a result's `bound_by`, which is a resource or the name of an option."""
    return _BOTTLENECKS.get(bound_by, f"the {flag(bound_by)} limit")


def certainty_text(certainty: "Certainty", cautious: bool | None = None) -> str:
    """Say how sure the step times are and, given `cautious`, which end the figures are for."""
    low, high = certainty.step_time_interval
    kind = "90% interval"
    if certainty.unchecked:
        kind = f"an assumed range: no measurement covers {' or '.join(certainty.unchecked)}"
    text = (
        f"Steps take {low:.2f} to {high:.2f} times the middle estimate ({kind}), "
        f"{_BASES[certainty.basis]}, with the overheads of {certainty.overheads_from}."
    )
    if cautious is None:
        return text
    return f"{text} These figures are for the {'slow end' if cautious else 'middle'}."


def sensitivity_text(roofs: "list[RoofSensitivity] | None") -> str:
    """Show how the figures change when each resource is scaled. The first matters most."""
    if not roofs:
        return ""
    rows = (
        {f"{roof.factor:g} times the": _ROOFS[roof.name]}
        | {_FIGURES[key]: f"{change:+z.1%}" for key, change in roof.changes.items()}
        for roof in roofs
    )
    return lines(table(rows), f"It is most sensitive to the {_ROOFS[roofs[0].name]}.")


def remedies_text(rows: list[tuple[str, str, str]]) -> str:
    """List changes that would make a job fit, each with its cost and any caveat."""
    return titled("Any one of these would fit:", listing(rows))


def cost_clause(usd: float | None) -> str:
    """Return ", for $12.30" to end a sentence with, or nothing if no price is known."""
    return f", for ${dollars(usd)}" if usd else ""
