"""On which GPUs and in which layout to train a model, or else what must change."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...estimators.memory.overhead import TIGHT
from ...models.base.errors import InputError, check_range
from ...models.base.units import duration, long_duration, size_bytes
from ...models.files import StrPath
from ...models.training.defaults import Options
from .candidate import Candidate
from .describing import choice_record, describe
from .question import Question, read_question
from .refusals import check_starts
from .remedies import lossy_plans, more_host_memory, remedies, shortfall
from .renting.deadlines import deadline_remedies, missed_deadline
from .renting.market import Limits, Market, Prospect, Quote, Stage
from .renting.shortlist import alternatives, best_quote, cheapest_quotes, gpu_types, layouts_on
from .results import Remedy, TrainingOption, TrainingPlan
from .search import MAX_SIMULATED, Search, as_flags

_LONG_RUN_S = 90 * 86400


def plan_training(
    values: Options,
    top: int,
    try_lossy: bool,
    prices: StrPath | None,
    clouds: Sequence[str] = (),
    spot: bool = False,
    gpu_names: Sequence[str] = (),
) -> TrainingPlan:
    """Return the `top` options that start, fit and meet any deadline, or what would make one.

    If `values` name the GPUs and their number, those are the fastest layouts, on the instances
    where a step costs least. Otherwise they are the cheapest runs, on any of `gpu_names`. With
    `try_lossy`, a job that does not fit may be changed in what it learns, as by QLoRA.
    """
    check_range("top", top, 1, MAX_SIMULATED)
    return _plan(read_question(values, prices, clouds, spot, gpu_names), top, try_lossy)


def _plan(question: Question, top: int, try_lossy: bool) -> TrainingPlan:
    market = Market(question)
    if len(market.prospects) == 1:  # There is nothing to screen it against.
        market.prospects[0].advance(Stage.SEARCHED)
    best, limits = best_quote(market)
    if best:
        return _with_options(market, best, limits, top)
    if question.campaign.deadline and (soonest := _soonest(market)):
        return replace(
            _empty_plan(market, soonest.prospect, None, limits),
            soonest=_option(question, soonest),
            message=missed_deadline(question, soonest),
            changes=deadline_remedies(question, soonest),
        )
    roomiest = _roomiest(market)
    search = roomiest.choice.search
    if try_lossy and (lossy := next(lossy_plans(search), None)):
        changed = question._replace(values={**question.values, **lossy[0]})
        return replace(_plan(changed, top, False), learning_changed_by=as_flags(lossy[0]))
    return replace(
        _empty_plan(market, roomiest, None, limits),
        alternatives=[_option(question, roomiest.quote(each)) for each in _unlikely(search)],
        message=_no_fit(question, roomiest),
        changes=_remedies(market, roomiest),
    )


def _unlikely(search: Search) -> list[Candidate]:
    """Return the layout that came nearest to fitting and the fastest, if they may still run."""
    nearest = search.nearest
    tight = [nearest] if nearest and nearest.verdict == TIGHT and not nearest.shortages else []
    return tight + [each for each in search.risky[:1] if all(each.job != n.job for n in tight)]


def _soonest(market: Market) -> Quote | None:
    return market.soonest(Limits()) or market.soonest(Limits(may_be_tight=True))


def _roomiest(market: Market) -> Prospect:
    """Return the offer with the most memory on which a layout starts, or say why none does."""

    def memory_bytes(each: Prospect) -> tuple[float, float]:
        return each.offer.gpus * each.offer.device.memory_bytes, each.offer.host_bytes

    prospects = sorted(market.prospects, key=memory_bytes, reverse=True)
    for each in prospects:
        if not each.error and each.choice.search.starts():
            each.advance(Stage.SEARCHED)
            return each
    fewest = min(prospects, key=lambda each: each.offer.gpus)
    if not fewest.error:
        check_starts(fewest.choice.search)
    raise fewest.error or InputError("No layout starts on any number of GPUs. Fix fewer options.")


def _option(question: Question, quote: Quote) -> TrainingOption:
    return describe(question, quote.prospect.choice, quote.candidate, quote.cost)


def _empty_plan(
    market: Market, prospect: Prospect, best: Quote | None, limits: Limits
) -> TrainingPlan:
    """Return what every answer has. `prospect` has the GPUs that it is mainly about."""
    question = market.question
    search = prospect.choice.search
    devices = [nodes.device for nodes in search.node_groups]
    campaign = question.campaign
    return TrainingPlan(
        model=search.model.name,
        gpu=devices[0].id,
        gpus=search.gpus,
        other_gpu=devices[1].id if devices[1:] else None,
        other_gpus=search.cluster.other_gpus,
        seq_len=question.values["context"],
        global_batch=search.values["global_batch"],
        searched=[key for key in ("gpu", "gpus") if key not in question.values],
        dataset=question.batches.summary() if question.batches else None,
        deadline_s=campaign.deadline,
        confidence=campaign.confidence,
        usd_for="the run" if question.has_run else "a million tokens",
        gpu_types=[] if "gpu" in question.values else list(gpu_types(market, best, limits)),
        warnings=[*question.warnings, *_rent_warnings(market, prospect)],
        record=choice_record(prospect.choice),
        _values=prospect.choice.values,
    )


def _with_options(market: Market, best: Quote, limits: Limits, top: int) -> TrainingPlan:
    question = market.question
    if question.is_one_cluster:
        listed, others = layouts_on(best.prospect, limits, top)
    else:
        listed = cheapest_quotes(market, best, limits, top)
        best = listed[0]  # It may differ by a rounding of prices.
        others = alternatives(market, listed, limits)
    plan = _empty_plan(market, best.prospect, best, limits)
    plan.warnings.extend(best.prospect.choice.search.warnings(best.candidate))
    faster = more_host_memory(best.prospect.choice.search, best.candidate)
    if faster and _can_be_had(faster, market):
        plan.changes.append(faster)
        plan.warnings.append(
            f"More host memory would make a step {best.candidate.step_s / faster.step_s:,.1f} "
            f"times as fast: with {faster.text}, a layout that offloads takes "
            f"{duration(faster.step_s)}."
        )
    if "gpus" in plan.searched and limits.within_s == math.inf and best.cost.time_s > _LONG_RUN_S:
        plan.warnings.append(
            f"The cheapest run takes {long_duration(best.cost.time_s)}. Give --deadline to get "
            "the cheapest that ends in time."
        )
    return replace(
        plan,
        options=[_option(question, each) for each in listed],
        alternatives=[_option(question, each) for each in others],
    )


def _remedies(market: Market, prospect: Prospect) -> list[Remedy]:
    return [each for each in remedies(prospect.choice.search) if _can_be_had(each, market)]


def _can_be_had(remedy: Remedy, market: Market) -> bool:
    """Whether a change needs no more host memory than some instance has, if any are rented."""
    wanted_bytes = size_bytes("host_memory", remedy.options.get("host_memory", 0))
    is_rented = bool(market.question.price_list.instances)
    return not is_rented or any(each.offer.host_bytes >= wanted_bytes for each in market.prospects)


def _no_fit(question: Question, roomiest: Prospect) -> str:
    message = shortfall(roomiest.choice.search)
    offer = roomiest.offer
    if price := offer.instance:
        instance = f"{price.cloud}'s {price.instance}"
        return f"{message} That is on {instance}, and it fits on no other instance."
    if question.is_one_cluster:
        return message
    return f"{message} That is on {offer.gpus:,} x {offer.device.id}, which have the most memory."


def _rent_warnings(market: Market, prospect: Prospect) -> Iterator[str]:
    offer = prospect.offer
    question = market.question
    nodes = prospect.choice.search.node_groups[0]
    is_chosen = question.price_list.instances or "gpus" not in question.values
    if is_chosen and nodes.gpus > nodes.domain_gpus and "network_gb_s" not in question.values:
        yield (
            "The price list does not give the network between machines, and "
            f"{nodes.network_bytes_per_s / 1e9:g} GB/s for each GPU is assumed. Give your own with "
            "--network-gb-s."
        )
    if "gpu" not in question.values and not offer.device.cuda_capability:
        yield (
            f"{offer.device.id} does not run CUDA, so it needs {offer.device.vendor}'s builds of "
            "the framework and its kernels. To choose among other GPUs, repeat --gpu."
        )
    if unpriced := list(dict.fromkeys(each.offer.device.id for each in market.unpriced)):
        yield f"No price is known for {', '.join(unpriced)}, so it is left out. Give --prices."
    if not (offer.rental or question.is_one_cluster):
        yield "No price is known, so the options are ranked by GPU-hours. Give --prices."
