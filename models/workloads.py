"""Traffic as the user describes it, and the requests that it stands for."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..data import FOLDER
from .errors import InputError, check_choice, check_positive, check_range, flag
from .files import read_toml
from .ops import Floats
from .traces import MOST_REQUESTS, MOST_TOKENS, read_trace

Ints = NDArray[np.int64]

_LONGEST_RUN_S = 1e9


@cache
def presets() -> dict[str, dict[str, Any]]:
    return read_toml(FOLDER / "workloads.toml")


@dataclass(frozen=True)
class Traffic:
    trace: str | None = None
    workload: str | None = None
    input_tokens: float | None = None
    output_tokens: float | None = None
    length_spread: float | None = None  # lengths are uniform within this share of their mean
    length_cv: float | None = None  # or log-normal, with this deviation over their mean
    rate: float | None = None
    concurrency: int | None = None
    burstiness: float | None = None  # the gamma shape of the gaps: 1 is Poisson, less is bursty
    requests: int | None = None

    def __post_init__(self) -> None:
        check_choice("workload", self.workload, presets())
        check_positive("rate", self.rate)
        check_range("rate", self.rate, 1e-6, 10**6)
        check_range("input_tokens", self.input_tokens, 1, MOST_TOKENS)
        check_range("output_tokens", self.output_tokens, 1, MOST_TOKENS)
        check_range("length_spread", self.length_spread, 0, 1)
        check_range("length_cv", self.length_cv, 0, 10)
        check_range("concurrency", self.concurrency, 1, 100_000)
        check_range("burstiness", self.burstiness, 0.01, 1000)
        check_range("requests", self.requests, 1, MOST_REQUESTS)
        lengths = ("input_tokens", "output_tokens", "length_spread", "length_cv")
        self._exclude("trace", "workload", "burstiness", *lengths)
        self._exclude("workload", *lengths)
        self._exclude("concurrency", "rate", "burstiness")
        self._exclude("length_spread", "length_cv")
        if not (self.trace or self.workload or (self.input_tokens and self.output_tokens)):
            raise InputError(
                f"No traffic is given. Add --trace FILE, --workload {'|'.join(presets())}, "
                "or both --input-tokens N and --output-tokens N."
            )

    def _exclude(self, key: str, *others: str) -> None:
        for other in others:
            if getattr(self, key) is not None and getattr(self, other) is not None:
                raise InputError(f"{flag(key)} and {flag(other)} do not go together. Drop one.")

    @property
    def mean_output_tokens(self) -> float:
        preset = presets().get(self.workload or "")
        return float(preset["output_tokens"][0] if preset else self.output_tokens or 0)


@dataclass(frozen=True)
class Workload:
    """Requests in order of arrival. With `concurrency`, each waits for a free client instead.

    Only the `measured` ones count; the others warm the system up, or keep it loaded to the end.
    """

    arrival_s: Floats
    input_tokens: Ints
    output_tokens: Ints
    measured: slice
    concurrency: int | None = None
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.arrival_s[-1] < _LONGEST_RUN_S:
            raise InputError(
                f"The traffic lasts {self.arrival_s[-1]:.3g} s, which is over 30 years. "
                "Check the unit of the trace's times, or raise --rate."
            )

    def __len__(self) -> int:
        return len(self.arrival_s)

    @property
    def measured_count(self) -> int:
        return len(self.arrival_s[self.measured])

    @property
    def rate_per_s(self) -> float | None:
        span_s = float(self.arrival_s[-1] - self.arrival_s[0])
        return (len(self) - 1) / span_s if span_s else None

    @property
    def total_tokens(self) -> Ints:
        return self.input_tokens + self.output_tokens

    def at_rate(self, rate_per_s: float) -> "Workload":
        if self.rate_per_s is None:
            raise InputError(
                "The requests all arrive at once, so they have no rate to scale. "
                "Drop --rate, or give more of them."
            )
        return replace(self, arrival_s=self.arrival_s * (self.rate_per_s / rate_per_s))

    @property
    def is_steady(self) -> bool:
        """Whether it stands for traffic that goes on for ever."""
        return self.measured_count < len(self)

    def digest(self, requests: int, blocks: int = 16) -> "Workload":
        """Evenly spaced runs of requests, joined end to end: the same day, in less time."""
        if len(self) <= requests:
            return self
        size = requests // blocks
        starts = np.linspace(0, len(self) - size, blocks).astype(int)
        picked = (starts[:, None] + np.arange(size)).ravel()
        first, last = np.searchsorted(picked, self.measured.indices(len(self))[:2]).tolist()
        return Workload(
            np.diff(self.arrival_s, prepend=0)[picked].cumsum(),
            self.input_tokens[picked],
            self.output_tokens[picked],
            slice(first, last),
            self.concurrency,
        )

    def excerpt(self, start: int, stop: int) -> "Workload":
        """These requests alone, on an empty system."""
        first, last, _ = self.measured.indices(len(self))
        return Workload(
            self.arrival_s[start:stop] - self.arrival_s[start],
            self.input_tokens[start:stop],
            self.output_tokens[start:stop],
            slice(max(first - start, 0), max(min(last, stop) - start, 0)),
            self.concurrency,
        )


def usual_requests(traffic: Traffic) -> int:
    """Enough for a 99th percentile, and for a run many times as long as one request."""
    if traffic.concurrency:
        return traffic.concurrency * max(4, math.ceil(1000 / traffic.concurrency))
    lifetime_s = 1 + 0.03 * traffic.mean_output_tokens
    return min(max(4000, 100 * round(6 * lifetime_s * (traffic.rate or 0) / 100)), 100_000)


def build_workload(traffic: Traffic, seed: int = 0, steady: bool = True) -> Workload:
    """`steady` surrounds generated requests with a warm-up and a cool-down that do not count."""
    workload = unscaled_workload(traffic, seed, steady)
    return workload.at_rate(traffic.rate) if traffic.rate and len(workload) > 1 else workload


def unscaled_workload(traffic: Traffic, seed: int = 0, steady: bool = True) -> Workload:
    """Before its clock is scaled to the rate."""
    return _replayed(traffic) if traffic.trace else _generated(traffic, seed, steady)


def _replayed(traffic: Traffic) -> Workload:
    trace = read_trace(traffic.trace or "")
    arrival_s, inputs, outputs = (column[: traffic.requests] for column in trace[:3])
    return Workload(
        arrival_s * (traffic.concurrency is None),
        inputs.astype(np.int64),
        outputs.astype(np.int64),
        slice(None),
        traffic.concurrency,
        trace.notes,
    )


def _generated(traffic: Traffic, seed: int, steady: bool) -> Workload:
    if not (traffic.rate or traffic.concurrency or traffic.requests):
        raise InputError(
            "The load is not given. Add --rate R, --concurrency N, or --requests N to queue "
            "that many at once."
        )
    requests = traffic.requests or usual_requests(traffic)
    before = after = 0
    if steady and traffic.concurrency:
        before, after = 2 * traffic.concurrency, traffic.concurrency
    elif steady and traffic.rate:
        before, after = requests // 4, requests // 8
    total = before + requests + after
    gaps, inputs, outputs = np.random.default_rng(seed).spawn(3)
    arrival_s = np.zeros(total)
    if traffic.rate:
        arrival_s[1:] = gaps.gamma(traffic.burstiness or 1, size=total - 1).cumsum()
    output_tokens = _lengths(traffic, "output_tokens", total, outputs)
    if steady and (clients := traffic.concurrency):
        # Each client's first answer is cut short, so that they do not go on in lockstep.
        output_tokens[:clients] = np.ceil(output_tokens[:clients] * (1 + _even(clients)) / 2)
    input_tokens = _lengths(traffic, "input_tokens", total, inputs)
    measured = slice(before, before + requests)
    return Workload(arrival_s, input_tokens, output_tokens, measured, traffic.concurrency)


def _lengths(traffic: Traffic, key: str, count: int, rng: np.random.Generator) -> Ints:
    if traffic.workload:
        mean, cv, longest = presets()[traffic.workload][key]
    else:
        mean, cv = getattr(traffic, key), traffic.length_cv or 0
        longest = min(mean * (2 + 4 * cv), MOST_TOKENS)
    if cv:
        lengths = rng.lognormal(0, math.sqrt(math.log1p(cv**2)), count)
        for _ in range(4):  # cutting the tail lowers the mean, so scale again
            lengths = np.minimum(lengths * mean / lengths.mean(), longest)
    else:
        lengths = mean * (1 + (traffic.length_spread or 0) * rng.permutation(_even(count)))
    return np.maximum(np.rint(lengths), 1).astype(np.int64)


def _even(count: int) -> Floats:
    """Spread evenly from -1 to 1, so that even a few draws have the right mean."""
    return (2.0 * np.arange(count) + 1) / count - 1
