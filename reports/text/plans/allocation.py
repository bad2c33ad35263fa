"""An allocation as text: who gets which GPUs, what is short, and how to start each model."""

from collections.abc import Iterator
from itertools import groupby

from ....estimators.intervals import least_certain
from ....models.base.units import plural
from ....planners.advice.results import AllocatedService, Allocation, Shortfall
from ...formatting import lines, paragraph, report, table, titled
from ..terms import certainty_text
from .launch import launch_sections
from .options import POOLS_KEY, latency_cells, layout_cells, rate_text


def allocation_text(allocation: Allocation) -> str:
    """Show the verdict, the services, their places, and then each one's commands."""
    services = allocation.services
    notes = dict.fromkeys(note for service in services for note in service.launch_notes)
    return report(
        allocation,
        lines(*map(paragraph, (_verdict(allocation), *map(_shortfall, allocation.shortfalls)))),
        _services_table(services),
        paragraph(*_certainty(services)),
        titled(
            "Give each replica its GPUs in CUDA_VISIBLE_DEVICES, and a --port of its own:",
            _nodes_table(services),
        ),
        *(part for service in services for part in launch_sections(service._option, service.name)),
        paragraph(*notes),
    )


def allocation_headline(allocation: Allocation) -> list[str]:
    """Headline the pool, with what it holds or lacks."""
    pool = " and ".join(f"{each.available_gpus} x {each.gpu}" for each in allocation.pool)
    count = len(allocation.services) + len(allocation.shortfalls)
    return [
        f"{plural(count, 'service')} on {pool}",
        " ".join([_verdict(allocation), *map(_shortfall, allocation.shortfalls)]),
    ]


def _verdict(allocation: Allocation) -> str:
    used = " and ".join(f"{e.used_gpus} of {e.available_gpus} x {e.gpu}" for e in allocation.pool)
    if not allocation.shortfalls:
        return f"Every service meets its targets, on {used}."
    missing: dict[str, int] = {}
    for each in allocation.shortfalls:
        if each.gpu and each.missing_gpus:
            missing[each.gpu] = missing.get(each.gpu, 0) + each.missing_gpus
    verdict = "The pool cannot hold every service."
    if missing:
        lacked = " and ".join(f"{gpus} x {gpu}" for gpu, gpus in missing.items())
        verdict = f"The pool is short of {lacked}."
    return f"{verdict} The services that fit take {used}." if allocation.services else verdict


def _shortfall(short: Shortfall) -> str:
    if short.reason:
        return f"{short.name} meets its targets on no number of these GPUs. {short.reason}"
    needs = f"{short.name} needs {short.gpus} x {short.gpu}"
    if not short.missing_gpus:
        return f"{needs}, and would fit once the pool has grown for those before it."
    return f"{needs}, and is short of {short.missing_gpus}."


def _services_table(services: list[AllocatedService]) -> str:
    rows = []
    for service in services:
        option = service._option
        rank = f"p{option._details.targets.percentile:g}"
        ttft, tpot = latency_cells(option, rank).values()
        rows.append(
            {
                "service": service.name,
                "requests/s": rate_text(service.request_rate_per_s),
                **layout_cells(option),
                "likely GPUs": service.middle_gpus if service.confidence != 50 else None,
                "at": rank,
                "TTFT": ttft,
                "TPOT": tpot,
                "headroom": f"{service.headroom:.2f}x" if service.headroom else "-",
            }
        )
    return lines(table(rows), POOLS_KEY if any(each.prefill_replicas for each in services) else "")


def _certainty(services: list[AllocatedService]) -> Iterator[str]:
    if services:
        least = min(service.confidence for service in services)
        yield f"Each is sized to meet its targets with a chance of at least {least:g}%."
        yield "For the least sure:"
        yield certainty_text(least_certain([service.certainty for service in services]))


def _nodes_table(services: list[AllocatedService]) -> str:
    """Show a row for each run of GPUs that one pool takes on the same nodes."""
    rows = []
    for service in services:
        for (role, nodes), group in groupby(service.placement, lambda e: (e.role, e.nodes)):
            name = service.name if role == "both" else f"{service.name}, {role}"
            shares = "; ".join(_span(replica.node_gpus) for replica in group)
            rows.append((service.gpu, nodes, shares, name))
    return table(
        {"GPU": gpu, "nodes": _span(nodes), "service": name, "each replica's GPUs": shares}
        for gpu, nodes, shares, name in sorted(rows)
    )


def _span(numbers: list[int]) -> str:
    if len(numbers) > 1 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"{numbers[0]}-{numbers[-1]}"
    return ",".join(map(str, numbers))
