"""A plan's options as a table, and the remarks on one of them."""

from collections.abc import Iterator, Mapping
from typing import cast

from ....models.base.units import plural
from ....models.hardware.edits import base_device
from ....models.hardware.mig import is_slice
from ....planners.serving.results import CurvePoint, MixMember, Plan, PlanOption
from ...formatting import dollars, lines, milliseconds, number, table
from ..bills import instances_cell, rent_sentences
from ..serving import gpus_text
from ..terms import bottleneck, certainty_text, layout_text

POOLS_KEY = "P replicas prefill, D decode."


def rate_text(rate_per_s: float | None) -> str:
    """Format a number of requests a second."""
    return number(rate_per_s, ",.4g")


def latency_cells(option: PlanOption | MixMember, rank: str) -> dict[str, str]:
    """Return a table's cells for the two latencies at this percentile."""
    tpot_ms = option.tpot_ms[rank]  # A vector, a score or one token has none.
    return {
        f"{rank} TTFT": milliseconds(option.ttft_ms[rank]),
        f"{rank} TPOT": "" if tpot_ms is None else milliseconds(tpot_ms),
    }


def layout_cells(option: PlanOption | CurvePoint) -> dict[str, str]:
    """Return a table's cells for the GPUs, the layouts and the replicas, with prefill first."""
    decode, *prefill = option.pools
    spare = option.spare if isinstance(option, PlanOption) else 0
    replicas = f"{decode.replicas} + {spare}" if spare else str(decode.replicas)
    return {
        "GPUs": gpus_text(option),
        "layout": " / ".join(layout_text(pool) for pool in reversed(option.pools)),
        "replicas": f"{prefill[0].replicas}P/{replicas}D" if prefill else replicas,
    }


def options_table(plan: Plan, options: list[PlanOption], rank: str) -> str:
    """Show a row for each option. Nodes are shown if some replica spans several."""
    is_by_cost = plan.ranked_by == "cost"
    spans_nodes = any(pool.nodes > 1 for option in options for pool in option.pools)
    rows = []
    for option in options:
        row: dict[str, object] = {
            **layout_cells(option),
            "instances": instances_cell(option),
            "nodes": option.nodes if spans_nodes and not option.instance else None,
            "$/hour": dollars(option.usd_per_hour),
            "likely": _likely(option) if plan.confidence != 50 and is_by_cost else None,
            **_token_price_cell(option),
            **latency_cells(option, rank),
        }
        if is_by_cost:
            row["headroom"] = f"{option.headroom:.2f}x" if option.headroom else "-"
        else:
            row["requests/s"] = rate_text(option.request_rate_per_s)
            if plan.confidence != 50:
                row["likely/s"] = rate_text(option.middle_request_rate_per_s)
        rows.append(row | {"limited by": _limits(option), "with": _extras(option)})
    is_disaggregated = any(option.prefill_replicas for option in options)
    return lines(table(rows), POOLS_KEY if is_disaggregated else "")


def _token_price_cell(option: PlanOption) -> dict[str, str]:
    if option.task == "generate":
        return {"$/M out": dollars(option.usd_per_million_output_tokens)}
    return {"$/M in": dollars(option.usd_per_million_input_tokens)}


def _likely(option: PlanOption) -> str:
    if not option.middle_gpus:
        return "-"
    usd_per_hour = option.middle_usd_per_hour
    return f"{option.middle_gpus}" + (f" (${dollars(usd_per_hour)})" if usd_per_hour else "")


def _extras(option: PlanOption) -> str:
    uses = {
        f"{option.weight_dtype} weights": option._outlook.candidate.deployment.weight_dtype,
        "fp8 KV cache": option.kv_dtype == "fp8",
        "speculation": option.mechanisms.get("draft_tokens"),
        "KV offload": option.mechanisms.get("kv_offload_gib"),
        "weight offload": option.mechanisms.get("weights_offload_gib"),
    }
    return ", ".join(name for name, is_used in uses.items() if is_used)


def _limits(option: PlanOption) -> str:
    """Name the targets that more load would miss first, and then the busiest resource."""
    targets = "+".join(
        "rate" if name == "throughput" else name.upper() for name in option.limited_by
    )
    resource = "bandwidth" if option.bound_by == "memory" else option.bound_by
    return f"{targets}, {resource}" if targets else resource


def remarks(best: PlanOption) -> Iterator[str]:
    """Say what limits the first option, and what it assumes."""
    limit = bottleneck(best.bound_by)
    yield f"The first option is bound by {limit}, and draws {best.power_w:,.0f} W."
    yield from _rent(best)
    settings = cast(Mapping[str, float], best.mechanisms)
    weights_gib = settings.get("weights_offload_gib", 0) * best.tp * best.pp
    if host_gib := weights_gib + settings.get("kv_offload_gib", 0):
        yield f"Each replica needs {host_gib:,.0f} GiB of host memory."
    if best.task != "generate":
        yield "It gives no tokens, so its TTFT is the latency of a whole request."
    yield speculation_text(best.mechanisms)
    if best.prefix_hit_rate:
        yield f"{best.prefix_hit_rate:.0%} of its prompt tokens come from the prefix cache."
    if best.prefill_replicas and best.links:
        link = best.links[0]
        pool = best.pools[0] if "decode" in link.name else best.pools[1]
        gpu_gb_s = link.peak_gb_s / pool.tp
        yield f"It assumes KV transfer between the pools at {gpu_gb_s:,.0f} GB/s a GPU."
    if best.overloaded:
        yield "Its queue is still growing as the trace ends."
    if best.spare:
        yield f"Its figures are with {plural(best.spare, 'replica')} down."
    yield certainty_text(best.certainty)


def _rent(best: PlanOption) -> Iterator[str]:
    """Say what is paid for beyond the GPUs in use, and what is assumed of any instances."""
    layout = best._outlook.candidate.layout
    device = layout.offer.device
    if is_slice(device):
        yield f"Each {base_device(device).id} is rented whole, and holds {device.slices} of these."
    unit = "slice" if is_slice(device) else "GPU"
    yield from rent_sentences(best, best.gpus, unit)
    if not (best.instance and (rental := best._outlook.sized.rental)):
        if best.rented_gpus > best.gpus:
            whole = "GPUs" if is_slice(device) else "nodes"
            yield f"Its price is that of whole {whole}, which have {best.rented_gpus} {unit}s."
        return
    held = layout.held_by(rental.price)
    if held < min(rental.price.gpus // layout.gpus, best.replicas):
        yield f"An instance has the vCPUs and the memory for only {plural(int(held), 'replica')}."
    if layout.needs.offloaded_bytes and not rental.price.host_memory_gib:
        yield "Its host memory is not listed, and is assumed to equal that of its GPUs."
    if rental.units > 1 and (best.prefill_replicas or best.pools[0].nodes > 1):
        if best.gpus <= (device.link_domain_gpus or 0):
            yield "It assumes that the instances are in one NVLink rack."
            return
        yield (
            f"It assumes a network of {device.network_gb_s * 8:g} Gb/s for each GPU between the "
            "instances, which the price list does not give."
        )


def speculation_text(mechanisms: Mapping[str, object]) -> str:
    """Say what the figures assume of speculation, or nothing if there is none."""
    if not (tokens := cast(int | None, mechanisms.get("draft_tokens"))):
        return ""
    accepted = f"each is accepted with a chance of {mechanisms.get('acceptance', 0):.0%}"
    if length := mechanisms.get("acceptance_length"):
        accepted = f"a step gives {length:g} tokens on average"
    return (
        f"It drafts {plural(tokens, 'token')} a step, and assumes that {accepted}. Check that on "
        "your own requests."
    )
