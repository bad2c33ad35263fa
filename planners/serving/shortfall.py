"""Explains a search that found nothing: which target is out of reach, and by how much."""

from dataclasses import asdict
from itertools import islice

from ...models.base.units import duration, plural
from ...models.llm.blocks import ParallelConfig
from ...models.scenarios.serving import TARGET_NAMES, Targets
from ..space.candidates import Candidate, Pool
from ..space.replicas import DOES_NOT_FIT
from ..trials.trial import percentile_ms
from .best_first import OPTIMISM, BestFirstSearch
from .question import Question
from .results import OutOfReach

_LAYOUTS_TRIED = 3
_MOST_OVERSIZING = 50  # With no limit on GPUs, so many times the screen's replicas are tried.
_MANY_REPLICAS = 256  # More than these are too slow to simulate only to show their overload.


def explain_shortfall(question: Question, search: BestFirstSearch) -> tuple[list[OutOfReach], str]:
    """Returns the targets that are out of reach, and a message that says what to change."""
    targets = question.load.targets
    unloaded = _unloaded_latencies(question, search)
    if not unloaded:
        return [], _cannot_run(question)
    reached: list[OutOfReach] = []
    is_overloaded = False
    if not question.finds_max_rate:
        reached, is_overloaded = _loaded_latencies(question, search)
    if not (reached or is_overloaded):
        reached = unloaded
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


def _cannot_run(question: Question) -> str:
    advice = "Choose other GPUs, or other options."
    if not (dropped := question.screened.dropped):
        offer = question.offers[0]
        reason = question.unavailable(offer) or "has no layout that the engine would start"
        return f"The model cannot run on these GPUs: {offer.device.id} {reason}. {advice}"
    nearest = max(
        dropped,
        key=lambda each: (
            each.reason.startswith(DOES_NOT_FIT),
            each.layout.gpus * each.layout.offer.device.memory_bytes,
        ),
    )
    if nearest.reason.startswith(DOES_NOT_FIT):
        advice = (
            "Raise --gpus, --tp or --pp, or lower --context, if you gave them; or choose larger "
            "GPUs or a quantised model."
        )
    layout = nearest.layout
    return (
        f"The model cannot run on these GPUs. On {layout.gpus} x {layout.offer.device.id}: "
        f"{nearest.reason}. {advice}"
    )


def _sentence(found: OutOfReach, targets: Targets) -> str:
    load = plural(found.replicas, "replica") if found.replicas else "no other request"
    layout = ParallelConfig(found.tp, found.pp, found.ep, found.attention_dp, found.dcp)
    return (
        f"{TARGET_NAMES[found.target]} of {duration(found.target_ms / 1e3)} is out of reach: "
        f"the best p{targets.percentile:g} found is {duration(found.best_ms / 1e3)}, on "
        f"{found.gpu} with {layout} and {load}."
    )


def _reached(candidate: Candidate, target: str, time_ms: float, replicas: int | None) -> OutOfReach:
    gpu, parallel = candidate.layout.key
    limit_s = candidate.main.replica.settings.scenario.targets.limits_s()[target]
    return OutOfReach(target, limit_s * 1e3, time_ms, gpu, replicas=replicas, **asdict(parallel))


def _unloaded_latencies(question: Question, search: BestFirstSearch) -> list[OutOfReach]:
    """Simulates idle replicas of the layouts that the screen finds quickest, for each target and
    for both together."""
    limits_s = question.load.targets.limits_s()
    guesses_s = question.screened.unloaded_s
    pools = [pool for pool in guesses_s if not pool.replica.is_offloaded]
    quickest: dict[Pool, None] = {}
    for names in (*([name] for name in limits_s), limits_s):
        slowness = {pool: max(guesses_s[pool][n] / limits_s[n] for n in names) for pool in pools}
        quickest |= dict.fromkeys(sorted(pools, key=slowness.__getitem__)[:_LAYOUTS_TRIED])
    return [
        _reached(candidate, name, time_s * 1e3, None)
        for candidate in map(Candidate, quickest)
        if not candidate.fault
        for name, time_s in search.unloaded_s(candidate).items()
    ]


def _loaded_latencies(question: Question, search: BestFirstSearch) -> tuple[list[OutOfReach], bool]:
    """Simulates the layouts with the most throughput, each with all the replicas it may have.

    It returns their latencies, and whether all of them are overloaded.
    """
    load = question.load
    by_layout: dict[object, list[Candidate]] = {}
    for candidate in question.screened.candidates:
        if not candidate.prefill:
            by_layout.setdefault(candidate.layout.key, []).append(candidate)

    def most_replicas(own: list[Candidate]) -> int:
        needed = max(min(each.main.replicas for each in own), 4)
        return min(question.space.most_replicas(own[0].layout), round(_MOST_OVERSIZING * needed))

    def rate_per_s(own: list[Candidate]) -> float:
        return most_replicas(own) * max(each.main.rate_per_s for each in own)

    ranked = sorted(by_layout.values(), key=rate_per_s, reverse=True)
    quick = (own for own in ranked if not search.fault(own[0]))
    reached = []
    is_overloaded = []
    for own in islice(quick, _LAYOUTS_TRIED):
        replicas = most_replicas(own)
        if replicas > _MANY_REPLICAS and OPTIMISM * rate_per_s(own) < (load.traffic.rate or 0):
            is_overloaded.append(True)
            continue
        # These have the engine's own batch limits, and the best that the screen found.
        for candidate in {own[0]: None, max(own, key=lambda each: each.main.rate_per_s): None}:
            if candidate.fault:
                continue
            run = load.finished_run(candidate.design.sized(replicas))
            is_overloaded.append(run.overloaded)
            for name in load.targets.limits_s():
                if name == "tpot" and run.overloaded:  # The queue hides the load from the steps.
                    continue
                latency_ms = percentile_ms(run, name, load.targets) or 0
                reached.append(_reached(candidate, name, latency_ms, replicas))
    return reached, bool(is_overloaded) and all(is_overloaded)
