"""How to train a model on these GPUs, or else what must change."""

from collections.abc import Iterator, Sequence

from ...models.base.errors import check_range
from ...models.base.units import duration, size_bytes
from ...models.files import StrPath
from ...models.training.defaults import Options
from .candidate import Candidate
from .describing import choice_record, describe
from .question import read_question
from .remedies import lossy_plans, more_host_memory, remedies, shortfall
from .renting.choice import Choice, given_choice
from .renting.instances import Offer, cheapest_choice, instance_offers
from .results import Remedy, TrainingPlan
from .search import MAX_SIMULATED, as_flags

_DISTINCT = ("tp", "pp", "cp", "ep", "zero", "offload")  # listed options differ in one of these


def plan_training(
    values: Options,
    top: int,
    try_lossy: bool,
    prices: StrPath | None,
    clouds: Sequence[str] = (),
    spot: bool = False,
) -> TrainingPlan:
    """Return the `top` fastest layouts that start and fit, or what would make one fit.

    With `try_lossy`, a job that does not fit may be changed in what it learns, as by QLoRA. Where
    whole instances are rented, the layouts are those on the type whose step costs least.
    """
    check_range("top", top, 1, MAX_SIMULATED)
    question = read_question(values, prices, clouds, spot)
    offers = instance_offers(question.values, question.price_list)
    choice = cheapest_choice(question, offers) if offers else given_choice(question)
    lossy: Options = {}
    changes = _changes(choice, offers) if choice.found else []
    if try_lossy and not choice.found:
        lossy, found = next(lossy_plans(choice.search), ({}, []))
        choice = choice._replace(found=found)
    if not choice.found:
        changes = _changes(choice, offers)
    search = choice.search
    devices = [nodes.device for nodes in search.node_groups]
    return TrainingPlan(
        model=search.model.name,
        gpu=devices[0].id,
        gpus=search.gpus,
        other_gpu=devices[1].id if devices[1:] else None,
        other_gpus=search.cluster.other_gpus,
        seq_len=question.values["context"],
        global_batch=question.values["global_batch"],
        options=[describe(question, choice, each) for each in _distinct(choice.found)[:top]],
        learning_changed_by=as_flags(lossy) or None,
        message=None if choice.found else _no_fit(choice, offers),
        changes=changes,
        sensitivity=None,
        warnings=[*question.warnings, *_warnings(choice, offers, changes)],
        record=choice_record(choice),
        _values=choice.values,
    )


def _distinct(found: list[Candidate]) -> list[Candidate]:
    """Keep the first of the layouts that differ only in details, such as the micro-batch."""
    firsts: dict[tuple[object, ...], Candidate] = {}
    for each in found:
        firsts.setdefault(tuple(getattr(each.job, key) for key in _DISTINCT), each)
    return list(firsts.values())


def _changes(choice: Choice, offers: list[Offer]) -> list[Remedy]:
    """Return what would make the job much faster or, if no layout fits, what would make one."""
    if not choice.found:
        return [each for each in remedies(choice.search) if _can_be_had(each, offers)]
    faster = more_host_memory(choice.search, choice.found[0])
    return [faster] if faster and _can_be_had(faster, offers) else []


def _can_be_had(remedy: Remedy, offers: list[Offer]) -> bool:
    """Whether a change needs no more host memory than some instance has, if any are rented."""
    wanted_bytes = size_bytes("host_memory", remedy.options.get("host_memory", 0))
    return not offers or any(each.host_bytes >= wanted_bytes for each in offers)


def _no_fit(choice: Choice, offers: list[Offer]) -> str:
    message = shortfall(choice.search)
    if offers and (rental := choice.rentals[0]):
        instance = f"{rental.price.cloud}'s {rental.price.instance}"
        message += f" That is on {instance}, and it fits on no other instance."
    return message


def _warnings(choice: Choice, offers: list[Offer], changes: list[Remedy]) -> Iterator[str]:
    rental = choice.rentals[0]
    if offers and rental and rental.units > 1 and "network_gb_s" not in choice.values:
        gb_s = choice.search.node_groups[0].network_bytes_per_s / 1e9
        yield (
            f"The price list does not give the network between instances, and {gb_s:g} GB/s for "
            "each GPU is assumed. Give your own with --network-gb-s."
        )
    for best in choice.found[:1]:
        for faster in changes:
            yield (
                f"More host memory would make a step {best.step_s / faster.step_s:,.1f} times as "
                f"fast: with {faster.text}, a layout that offloads takes {duration(faster.step_s)}."
            )
