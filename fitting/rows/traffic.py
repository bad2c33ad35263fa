"""Reads the traffic columns of a serving table as the requests that the benchmark sent."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import betaincinv

from ...models.base.errors import InputError
from ...models.base.ops import Floats
from ...models.base.settings import build
from ...models.files.csv_tables import Row
from ...models.scenarios.options import read_columns
from ...models.traffic.sharing import Ints, Sharing
from ...models.traffic.workloads import Traffic, Workload, build_workload
from .typed import read_row

# Each kind of load, with the column that it needs. Where a row names no kind, the first one whose
# column is filled in applies.
_LOADS = {
    "concurrency": "concurrency",
    "rate": "request_rate_per_s",
    "offline": "requests",
    "static": None,
}
_ASSUMED_INPUT_TOKENS = 256  # a short chat prompt
# The sampler of `vllm bench serve` drops ShareGPT's turns of under 4 tokens, and its prompts of
# over 1,024, which leaves as many for an answer. Between these, lengths follow a beta distribution.
_SHAREGPT_SHORTEST = 4
_SHAREGPT_LONGEST = 1024
_SHAREGPT_SHAPE = 0.5  # assumed; a quarter of them are then under a sixth of the mean
_SHAREGPT_LEAST_REACH = 3  # times the mean, for a row whose mean that sampler could not give
# Answers that end by themselves, or whose drafts are accepted by chance, take unequal numbers of
# steps. No column says how unequal, so they get this spread, which just parts a loop's clients.
# A loop that stands for the steady state has them apart already.
_UNEQUAL_SPREAD = 0.2
# These set the length of a run whose row does not state it.
USUAL_WAVES = 10  # the requests that each client of a benchmark sends
_REQUESTS_PER_CLIENT = 3
_CLOSED_LOOP_REQUESTS = 200
_OPEN_LOOP_REQUESTS = 1000


@dataclass(frozen=True)
class TrafficRow:
    """The traffic columns, which `docs/files.md` explains. Lengths are means."""

    output_tokens: float
    input_tokens: float | None = None
    length_spread: float | None = None
    length_cv: float | None = None
    dataset: str = ""
    load: str = ""
    concurrency: int | None = None
    request_rate_per_s: float | None = None
    requests: int | None = None
    repeated_prompt_share: float = 0
    draft_tokens: int = 0

    @property
    def kind(self) -> str:
        """The kind of load: `static`, `concurrency`, `rate` or `offline`."""
        implied = (kind for kind, column in _LOADS.items() if not column or getattr(self, column))
        kind = self.load.lower() or next(implied)
        if kind not in _LOADS:
            raise InputError(f"load is {kind[:40]!r}. Use one of: {', '.join(_LOADS)}.")
        if (column := _LOADS[kind]) and getattr(self, column) is None:
            raise InputError(f"load {kind} needs {column}. Fill it in.")
        return kind

    @property
    def _is_lockstep(self) -> bool:
        """Whether it is a closed loop of equal answers. Its clients start, and stay, in waves."""
        varies = self.length_spread or self.length_cv or self.dataset or self.draft_tokens
        return self.kind == "concurrency" and not (varies or self.output_tokens % 1)

    def workload(self, sharing: Sharing) -> Workload:
        """Generates the run's requests.

        A run of unstated length stands for the steady state, unless its clients keep in step.
        """
        kind = self.kind
        if not sharing.shared_prefix_tokens:
            sharing = replace(sharing, prefix_groups=None)
        traffic = Traffic(
            input_tokens=_ASSUMED_INPUT_TOKENS if self.input_tokens is None else self.input_tokens,
            output_tokens=self.output_tokens,
            length_spread=self.length_spread,
            length_cv=self.length_cv,
            rate=self.request_rate_per_s if kind == "rate" else None,
            concurrency=self.concurrency if kind == "concurrency" else None,
            requests=self._request_count(),
            sharing=sharing,
        )
        # A lone client has no waves, and in the steady state it finds its prefix cached.
        is_alone = self.concurrency == 1 and bool(sharing.shared_prefix_tokens)
        is_steady = self.requests is None and (is_alone or not self._is_lockstep)
        workload = self._with_implied_lengths(build_workload(traffic, steady=is_steady), traffic)
        if kind == "concurrency" and self.request_rate_per_s:
            return workload.ramped(self.request_rate_per_s)
        return workload

    def with_repeats(self, workload: Workload, replicas: int) -> Workload:
        """Marks the prompts that an earlier run left in the caches of so many replicas.

        A seed gives the same first prompts whatever their number, so those are the repeats. One
        reaches the replica that has it only once in `replicas` times, which spreads the hits out.
        """
        share = self.repeated_prompt_share
        if not 0 <= share <= 1:
            raise InputError(f"repeated_prompt_share is {share:g}. Give a share from 0 to 1.")
        if not share:
            return workload
        seen_share = 1 if workload.is_steady else min(share * replicas, 1)
        hits = np.minimum(np.arange(len(workload) + 1) / seen_share, len(workload)) * share
        repeats = np.diff(np.floor(hits + 0.5)) > 0
        return replace(workload, traits=replace(workload.traits, repeats=repeats))

    def _with_implied_lengths(self, workload: Workload, traffic: Traffic) -> Workload:
        """Varies the lengths where no spread is stated, but other columns imply one."""
        if self.length_spread or self.length_cv or traffic.sharing.turns:
            return workload
        inputs, outputs = workload.input_tokens, workload.output_tokens
        rng = np.random.default_rng([0, 4])
        input_ranks, output_ranks = (
            (rng.permutation(len(workload)) + 0.5) / len(workload) for _ in range(2)
        )
        is_unstated = self.length_spread is None and self.length_cv is None
        is_unequal = self.draft_tokens or (is_unstated and self.output_tokens % 1)
        if is_unstated and self.dataset.lower() == "sharegpt":
            prefix = traffic.sharing.shared_prefix_tokens or 0
            inputs = prefix + _sharegpt_lengths(traffic.mean("input_tokens") - prefix, input_ranks)
            outputs = _sharegpt_lengths(self.output_tokens, output_ranks)
        elif is_unequal and workload.concurrency and not workload.is_steady:
            outputs = _whole(self.output_tokens * (1 + _UNEQUAL_SPREAD * (2 * output_ranks - 1)))
        return replace(workload, input_tokens=inputs, output_tokens=np.maximum(outputs, 1))

    def _request_count(self) -> int:
        if self.kind == "static":
            return self.requests or 1 if self.concurrency is None else self.concurrency
        if self.requests is not None:
            return self.requests
        if self.kind == "concurrency":
            clients = self.concurrency or 1
            if self._is_lockstep:
                return clients * USUAL_WAVES
            return clients * max(_REQUESTS_PER_CLIENT, _CLOSED_LOOP_REQUESTS // clients)
        return _OPEN_LOOP_REQUESTS


def _sharegpt_lengths(mean: float, ranks: Floats) -> Ints:
    """Returns the lengths at these quantiles: many of a few words, and a long tail."""
    if mean <= _SHAREGPT_SHORTEST:
        return _whole(np.full_like(ranks, mean))
    width = max(_SHAREGPT_LONGEST, _SHAREGPT_LEAST_REACH * mean) - _SHAREGPT_SHORTEST
    excess = mean - _SHAREGPT_SHORTEST
    shares = betaincinv(_SHAREGPT_SHAPE, _SHAREGPT_SHAPE * (width / excess - 1), ranks)
    return _whole(_SHAREGPT_SHORTEST + excess * shares / shares.mean())


def _whole(lengths: Floats) -> Ints:
    """Rounds lengths up or down, so that their total stays the same."""
    return np.asarray(np.diff(np.rint(lengths.cumsum()), prepend=0), dtype=np.int64)


def read_sharing(row: Row) -> Sharing:
    """Reads the columns that say what requests have in common, such as a prefix."""
    return build(Sharing, read_columns(row, Sharing))


def read_workload(row: Row) -> Workload:
    """Generates the requests of the run that a row describes."""
    return read_row(TrafficRow, row).workload(read_sharing(row))
