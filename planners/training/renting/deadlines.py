"""What to say when no offer meets a deadline. Each change is checked by searching again with it."""

import math
from collections.abc import Collection, Iterator

from ....models.base.errors import InputError
from ....models.base.units import long_duration
from ....models.scenarios.training import as_arguments
from ....models.training.defaults import Options
from ..question import Question
from ..results import Remedy
from ..search import as_flags
from .market import Limits, Market, Quote, Stage

_MIDDLE_CONFIDENCE = 50
_BATCH_DOUBLINGS = 2  # that are tried, from the fewest that could do


def missed_deadline(question: Question, soonest: Quote) -> str:
    """Say by how much the soonest finish is late."""
    campaign = question.campaign
    offer = soonest.prospect.offer
    cost = soonest.cost
    return (
        f"No option ends within {long_duration(campaign.deadline or 0)} at "
        f"{campaign.confidence:g}% confidence. The soonest, on {offer.gpus:,} x {offer.device.id}, "
        f"takes {long_duration(cost.time_s)} and ends within {long_duration(cost.within_s)}."
    )


def deadline_remedies(question: Question, soonest: Quote) -> list[Remedy]:
    """Return changes with any one of which the run ends in time."""
    campaign = question.campaign
    within_s = soonest.cost.within_s
    unit, unit_s = ("h", 3600) if within_s > 36_000 else ("min", 60)
    found = [_remedy({"deadline": f"{math.ceil(within_s / unit_s)}{unit}"}, soonest)]
    middle_s = soonest.cost.time_s + soonest.cost.run.checkpoint_write_s
    if campaign.confidence > _MIDDLE_CONFIDENCE and middle_s <= (campaign.deadline or 0):
        found.append(_remedy({"confidence": _MIDDLE_CONFIDENCE}, soonest))
    return [*found, *_more_gpus(question, soonest)]


def _more_gpus(question: Question, soonest: Quote) -> Iterator[Remedy]:
    """Yield more GPUs than the user gave or, failing that, a batch that keeps more of them busy."""
    if question.values.get("other_gpus"):
        return
    gpu = soonest.prospect.offer.gpu
    question = question._replace(gpu_names=[gpu])
    late = soonest.cost.within_s / (question.campaign.deadline or math.inf)
    is_given = "gpus" in question.values
    sequences = question.values.get("global_batch")
    fewest = 2 ** math.ceil(math.log2(late))
    for factor in [1] * is_given + [fewest << n for n in range(_BATCH_DOUBLINGS) if sequences]:
        change = {"global_batch": factor * (sequences or 0)} if factor > 1 else {}
        if quote := _cheapest_with(question, change, ("gpus", "dp") * is_given):
            if is_given:
                change["gpus"] = quote.prospect.offer.gpus
            if is_given and "dp" in question.values:
                change["dp"] = quote.candidate.job.dp
            yield _remedy(change, quote, alters_results=factor > 1)
            return


def _cheapest_with(question: Question, change: Options, freed: Collection[str]) -> Quote | None:
    values = {key: value for key, value in question.values.items() if key not in freed}
    try:
        market = Market(question._replace(values={**values, **change}))
    except InputError:  # The batch is beyond its range.
        return None
    return market.cheapest(Limits(question.campaign.deadline or math.inf), Stage.SCREENED)


def _remedy(options: Options, quote: Quote, alters_results: bool = False) -> Remedy:
    step_s = quote.candidate.step_s
    return Remedy(
        as_arguments(options),
        as_flags(options),
        step_s,
        alters_results,
        run_s=quote.cost.time_s,
        usd=quote.cost.run.usd,
    )
