"""Reads the traffic columns of a serving table as the requests that the benchmark sent."""

from dataclasses import dataclass, replace

from ...models.base.errors import InputError
from ...models.base.settings import build
from ...models.files.csv_tables import Row
from ...models.scenarios.options import read_columns
from ...models.traffic.sharing import Sharing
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
_DATASET_LENGTH_CVS = {"sharegpt": 0.9}  # the standard deviation of lengths, over their mean
# These set the length of a run whose row does not state it.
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

    def workload(self, sharing: Sharing) -> Workload:
        """Generates the run's requests. A run of unstated length stands for the steady state."""
        kind = self.kind
        if not sharing.shared_prefix_tokens:
            sharing = replace(sharing, prefix_groups=None)
        length_cv = self.length_cv
        if length_cv is None and self.length_spread is None:
            length_cv = _DATASET_LENGTH_CVS.get(self.dataset.lower())
        traffic = Traffic(
            input_tokens=_ASSUMED_INPUT_TOKENS if self.input_tokens is None else self.input_tokens,
            output_tokens=self.output_tokens,
            length_spread=self.length_spread,
            length_cv=length_cv,
            rate=self.request_rate_per_s if kind == "rate" else None,
            concurrency=self.concurrency if kind == "concurrency" else None,
            requests=self._request_count(),
            sharing=sharing,
        )
        workload = build_workload(traffic, steady=self.requests is None)
        if kind == "concurrency" and self.request_rate_per_s:
            return workload.ramped(self.request_rate_per_s)
        return workload

    def _request_count(self) -> int:
        if self.kind == "static":
            return self.requests or 1 if self.concurrency is None else self.concurrency
        if self.requests is not None:
            return self.requests
        if self.kind == "concurrency":
            clients = self.concurrency or 1
            return clients * max(_REQUESTS_PER_CLIENT, _CLOSED_LOOP_REQUESTS // clients)
        return _OPEN_LOOP_REQUESTS


def read_sharing(row: Row) -> Sharing:
    """Reads the columns that say what requests have in common, such as a prefix."""
    return build(Sharing, read_columns(row, Sharing))


def read_workload(row: Row, sharing: Sharing) -> Workload:
    """Generates the requests of the run that a row describes."""
    return read_row(TrafficRow, row).workload(sharing)
