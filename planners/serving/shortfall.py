"""Explains a search that found nothing: which target is out of reach, and by how much."""

from ...models.base.units import duration, plural
from ...models.scenarios.serving import TARGET_NAMES, Targets
from ..space.candidates import Layout
from ..trials.trial import percentile_ms
from .best_first import OPTIMISM, BestFirstSearch
from .results import OutOfReach

_LAYOUTS_TRIED = 3
_MANY_REPLICAS = 256  # More than these are too slow to simulate only to show their overload.


def explain_shortfall(
    layouts: list[Layout], search: BestFirstSearch, finds_max_rate: bool
) -> tuple[list[OutOfReach], str]:
    """Returns the targets that are out of reach, and a message that says what to change."""
    targets = search.load.targets
    limits_s = targets.limits_s()
    if all(layout.unloaded_s is None for layout in layouts):
        return [], _cannot_run(
            max(layouts, key=lambda each: each.tp * each.offer.device.memory_bytes)
        )
    viable = [layout for layout in layouts if layout.aggregated]
    if viable and not finds_max_rate:
        reached, is_overloaded = _loaded_latencies(viable, search)
    else:
        is_overloaded = False
        reached = [
            OutOfReach(name, limits_s[name] * 1e3, unloaded_s * 1e3, *layout.key, None)
            for layout in layouts
            for name, unloaded_s in (layout.unloaded_s or {}).items()
        ]
    best: dict[str, OutOfReach] = {}
    for each in sorted(reached, key=lambda each: (each.target, each.best_ms)):
        best.setdefault(each.target, each)
    if beyond := [each for each in best.values() if each.best_ms > each.target_ms]:
        advice = (
            "Allow more GPUs, lower the load, or relax it."
            if beyond[0].replicas
            else "Relax it, or try a smaller or quantised model."
        )
        return beyond, " ".join([*(_sentence(each, targets) for each in beyond), advice])
    # Each target is met on some layout, so the message names the miss that came nearest.
    if misses := [each for each in reached if each.best_ms > each.target_ms]:
        nearest = min(misses, key=lambda each: each.best_ms / each.target_ms)
        message = f"No layout meets the targets together. {_sentence(nearest, targets)} Relax one."
        return [nearest], message
    if is_overloaded:
        return [], "The queue grows without end on every layout. Allow more GPUs, or lower --rate."
    return [], (
        "The targets are met only within the sampling error, so other requests of the same "
        "traffic would miss them. Relax them a little, or allow more GPUs."
    )


def _cannot_run(largest: Layout) -> str:
    advice = "Choose other GPUs, or other options."
    if largest.fault.startswith("does not fit"):
        advice = (
            "Raise --tp or lower --context if you gave them, choose larger GPUs or a "
            "quantised model; or `simulate` it across nodes, with --pp."
        )
    return (
        f"The model cannot run on these GPUs. On {largest.tp or 1} x {largest.offer.device.id}: "
        f"{largest.fault}. {advice}"
    )


def _sentence(found: OutOfReach, targets: Targets) -> str:
    load = plural(found.replicas, "replica") if found.replicas else "no other request"
    return (
        f"{TARGET_NAMES[found.target]} of {duration(found.target_ms / 1e3)} is out of reach: "
        f"the best p{targets.percentile:g} found is {duration(found.best_ms / 1e3)}, on "
        f"{found.gpu} with TP {found.tp} and {load}."
    )


def _loaded_latencies(
    layouts: list[Layout], search: BestFirstSearch
) -> tuple[list[OutOfReach], bool]:
    """Simulates the layouts with the most throughput, each with all the replicas it may have.

    It returns their latencies, and whether all of them are overloaded.
    """

    def fluid_rate_per_s(layout: Layout) -> float:
        each_per_s = max(candidate.capacity.rate_per_s for candidate in layout.aggregated)
        return search.max_replicas(layout) * each_per_s

    load = search.load
    reached = []
    is_overloaded = True
    for layout in sorted(layouts, key=fluid_rate_per_s)[-_LAYOUTS_TRIED:]:
        replicas = search.max_replicas(layout)
        is_too_small = OPTIMISM * fluid_rate_per_s(layout) < (load.traffic.rate or 0)
        if is_too_small and replicas > _MANY_REPLICAS:
            continue
        for candidate in (layout.aggregated[0], layout.aggregated[-1]):
            run = load.finished_run(candidate.design.sized(replicas))
            is_overloaded &= run.overloaded
            for name, limit_s in load.targets.limits_s().items():
                if name == "tpot" and run.overloaded:  # The queue hides the load from the steps.
                    continue
                latency_ms = percentile_ms(run, name, load.targets) or 0
                reached.append(OutOfReach(name, limit_s * 1e3, latency_ms, *layout.key, replicas))
    return reached, is_overloaded
