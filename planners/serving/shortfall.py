"""When nothing meets the targets: which is out of reach, and the best value found."""

from dataclasses import replace

from ...models.base.units import duration
from ...models.scenarios.serving import TARGET_NAMES, Targets
from ...sim.metrics.results import distribution
from ..space.layouts import Layout
from .best_first import OPTIMISM, BestFirstSearch
from .loads import Load
from .results import OutOfReach

_LAYOUTS_TRIED = 3
_MANY_REPLICAS = 256  # are too slow to simulate only to show that they are overloaded


def explain_shortfall(
    layouts: list[Layout], search: BestFirstSearch, load: Load, finds_max_rate: bool
) -> tuple[list[OutOfReach], str]:
    targets = load.targets
    fitting = [layout for layout in layouts if layout.unloaded_s is not None]
    if not fitting:
        roomiest = max(layouts, key=lambda layout: layout.tp * layout.device.memory_bytes)
        message = (
            f"The model cannot run on these GPUs. On {roomiest.tp or 1} x {roomiest.device.id}: "
            f"{roomiest.fault}."
        )
        if not roomiest.fault.startswith("does not fit"):
            return [], f"{message} Choose other GPUs, or other options."
        return [], (
            f"{message} Raise --tp or lower --context if you gave them, choose larger GPUs or a "
            "quantised model; or `simulate` it across nodes, with --pp."
        )
    viable = [layout for layout in fitting if layout.aggregated]
    if finds_max_rate or not viable:
        found, is_overloaded = _alone(fitting, targets), False
    else:
        found, is_overloaded = _loaded(viable, search, load)
    best = [
        min((f for f in found if f.target == name), key=lambda f: f.best_ms)
        for name in {f.target for f in found}
    ]
    beyond = sorted((f for f in best if f.best_ms > f.target_ms), key=lambda f: f.target)
    if beyond:
        advice = (
            "Allow more GPUs, lower the load, or relax it."
            if beyond[0].replicas
            else "Relax it, or try a smaller or quantised model."
        )
        return beyond, " ".join([*(_sentence(f, targets) for f in beyond), advice])
    # Each target is met somewhere. Name the miss that came nearest.
    misses = [f for f in found if f.best_ms > f.target_ms]
    if not misses and not is_overloaded:
        return [], (
            "The targets are met only within the sampling error, so other requests of the same "
            "traffic would miss them. Relax them a little, or allow more GPUs."
        )
    if not misses:
        return [], "The queue grows without end on every layout. Allow more GPUs, or lower --rate."
    nearest = min(misses, key=lambda f: f.best_ms / f.target_ms)
    return [
        nearest
    ], f"No layout meets the targets together. {_sentence(nearest, targets)} Relax one."


def _sentence(found: OutOfReach, targets: Targets) -> str:
    load = (
        f"{found.replicas:,} replica{'s' * (found.replicas > 1)}"
        if found.replicas
        else "no other request"
    )
    return (
        f"{TARGET_NAMES[found.target]} of {duration(found.target_ms / 1e3)} is out of reach: "
        f"the best p{targets.percentile:g} found is {duration(found.best_ms / 1e3)}, on "
        f"{found.gpu} with TP {found.tp} and {load}."
    )


def _alone(layouts: list[Layout], targets: Targets) -> list[OutOfReach]:
    return [
        OutOfReach(
            name, targets.limits_s()[name] * 1e3, unloaded_s * 1e3, la.device.id, la.tp, None
        )
        for la in layouts
        for name, unloaded_s in (la.unloaded_s or {}).items()
    ]


def _loaded(
    layouts: list[Layout], search: BestFirstSearch, load: Load
) -> tuple[list[OutOfReach], bool]:
    """The latencies of the strongest layouts, each with all the replicas that it is allowed, and
    whether all of them are overloaded."""

    def strength(layout: Layout) -> float:
        return search.most_replicas(layout) * max(c.capacity.rate_per_s for c in layout.aggregated)

    found, targets, is_overloaded = [], load.targets, True
    for layout in sorted(layouts, key=strength)[-_LAYOUTS_TRIED:]:
        replicas = search.most_replicas(layout)
        if replicas > _MANY_REPLICAS and OPTIMISM * strength(layout) < (load.traffic.rate or 0):
            continue
        for candidate in (layout.aggregated[0], layout.aggregated[-1]):
            run = load.finished_run(replace(candidate.design, replicas=replicas))
            is_overloaded &= run.overloaded
            for name, limit_s in targets.limits_s().items():
                if name == "tpot" and run.overloaded:  # its queue hides the load from its steps
                    continue
                latency = distribution(run.latencies_s[name] * 1e3, targets.percentile)
                best_ms = latency[f"p{targets.percentile:g}"] or 0
                found.append(
                    OutOfReach(name, limit_s * 1e3, best_ms, layout.device.id, layout.tp, replicas)
                )
    return found, is_overloaded
