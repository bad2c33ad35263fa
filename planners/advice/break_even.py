"""Finds the lowest steady load at which renting GPUs costs no more than a hosted API does.

The API's bill grows in proportion to the load, and the rent in steps of whole replicas. If a load
needs a rent of C, so does every higher load at least. So nothing breaks even below the load whose
bill is C, and the search moves there, starting from the smallest deployment that runs.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from ...models.base.errors import InputError
from ...models.base.progress import Progress
from ...models.base.settings import with_options
from ...models.hardware.bills import billed
from ..serving.brackets import Size
from ..serving.plan import best_size
from ..serving.question import Question
from ..serving.results import BreakEven, PlanOption
from .rivals import rivals

_IDLE_RATE_PER_S = 0.01  # Requests at this rate seldom meet, so they need the smallest deployment.
_HIGHEST_RATE_PER_S = 1e6
_LARGE_SCALE = 64  # At this many times the smallest rent, more load makes a request no cheaper.
_EXACT_STEPS = 8  # After so many, the load grows by at least the factor below, and may overshoot.
_LEAST_GROWTH = 1.5


class ApiPrice(NamedTuple):
    """A hosted API's dollars for a million tokens."""

    input_usd: float
    output_usd: float


def find_break_even(
    question: Question, best: PlanOption, price: ApiPrice, progress: Progress
) -> BreakEven | None:
    """Compares the API with plans for the same lengths and targets."""
    if not question.is_priced:
        raise InputError("--api-price needs the GPUs' own price. Give one with --prices.")
    if best.headroom is None:
        raise InputError(
            "--api-price needs a rate, and these requests all arrive at once. Drop it."
        )
    inputs, outputs = question.mean_lengths
    usd_per_rate = 3600 * (inputs * price.input_usd + outputs * price.output_usd) / 1e6

    def cheapest(rate_per_s: float, under: float | None = None) -> Size | None:
        progress(f"Comparing with the API at {rate_per_s:.3g} requests/s", 0)
        scenario = with_options(question.scenario, rate=rate_per_s, concurrency=None, warm_up=None)
        loaded = question.varied(scenario)
        return best_size(loaded, under, rivals(loaded, best._outlook.candidate))

    if not (smallest := cheapest(min(_IDLE_RATE_PER_S, best.request_rate_per_s))):
        return None
    is_capped = bool(question.space.gpus or question.space.available)
    rate_per_s, size = lowest_crossing(cheapest, smallest, usd_per_rate, is_capped) or (None, None)
    return BreakEven(
        api_usd_per_million_input_tokens=price.input_usd,
        api_usd_per_million_output_tokens=price.output_usd,
        api_usd_per_hour=usd_per_rate * best.request_rate_per_s,
        request_rate_per_s=rate_per_s,
        gpu=size and size.gpu,
        gpus=size and size.gpus,
        usd_per_hour=size and size.usd_per_hour,
        smallest_usd_per_hour=smallest.usd_per_hour or 0,
        is_capped=is_capped,
        **billed(size.rental if size else None),
    )


def lowest_crossing(
    cheapest: Callable[[float, float], Size | None],
    smallest: Size,
    usd_per_rate: float,
    is_capped: bool = False,
) -> tuple[float, Size] | None:
    """Returns the break-even rate and its deployment, or None if the API wins at any load.

    `usd_per_rate` is the API's bill for an hour at one request a second. `cheapest` takes a rate
    and a rent, and finds the cheapest deployment for that rate if it costs less than that rent.
    Unless the GPUs are capped, an API that wins at a large scale wins at any.
    """
    large_usd = _LARGE_SCALE * (smallest.usd_per_hour or 0)
    large_per_s = min(large_usd / usd_per_rate, _HIGHEST_RATE_PER_S)
    is_worth_asking = not is_capped and large_per_s > _IDLE_RATE_PER_S
    if is_worth_asking and not cheapest(large_per_s, usd_per_rate * large_per_s):
        return None
    size: Size | None = smallest
    rate_per_s = 0.0
    steps = 0
    while size and (rent := size.usd_per_hour or 0) > usd_per_rate * rate_per_s:
        least_per_s = rate_per_s * _LEAST_GROWTH if steps >= _EXACT_STEPS else 0
        rate_per_s = _rounded_up(max(rent / usd_per_rate, least_per_s))
        steps += 1
        if rate_per_s > _HIGHEST_RATE_PER_S:
            return None
        if rate_per_s > _IDLE_RATE_PER_S:
            size = cheapest(rate_per_s, max(large_usd, usd_per_rate * rate_per_s))
    return size and (rate_per_s, size)


def _rounded_up(rate_per_s: float) -> float:
    """Keeps three digits, so that the rate that is printed is the one that was confirmed."""
    unit = 10.0 ** (math.floor(math.log10(rate_per_s)) - 2)
    return float(f"{math.ceil(rate_per_s * (1 + 1e-12) / unit) * unit:.3g}")
