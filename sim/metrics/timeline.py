"""A run in Chrome's Trace Event format, which Perfetto opens."""

from collections import defaultdict
from collections.abc import Iterator
from heapq import heappop, heappush

import numpy as np

from ...estimators.serving.step import PS_PER_S
from ..core.trace_events import Event, name_event, span_event, trace_json, track_of
from .details import Details

MAX_REQUESTS = 20_000  # the timeline ends with the arrival after these, so that it still opens
_ENGINES, _REQUESTS, _LINKS, _LOAD = range(1, 5)  # the ids of the trace's processes
_LOAD_POINTS = 500


def timeline_json(details: Details) -> str:
    """The trace: a track for each engine, then the requests, the transfers and the load."""
    end_s = np.sort(np.nan_to_num(details.run.queued_s, nan=np.inf))[MAX_REQUESTS:].min(
        initial=np.inf
    )
    names = {_ENGINES: "engines", _REQUESTS: "requests", _LINKS: "transfers", _LOAD: "load"}
    events = [name_event("process", name, track_of(process, 0)) for process, name in names.items()]
    for source in (_steps, _requests, _transfers, _load):
        events += source(details, end_s)
    return trace_json(events)


def _span(name: str, start_s: float, end_s: float, track: Event, **args: object) -> Event:
    return span_event(name, round(start_s * 1e6), round(end_s * 1e6), track, **args)


class _TrackAllocator:
    """Gives each span, in order of their starts, the lowest track that is free."""

    def __init__(self) -> None:
        self._busy: list[tuple[float, int]] = []  # a heap by the end of each track's span
        self._free: list[int] = []

    def take(self, start_s: float, end_s: float) -> int:
        while self._busy and self._busy[0][0] <= start_s:
            heappush(self._free, heappop(self._busy)[1])
        number = heappop(self._free) if self._free else len(self._busy)
        heappush(self._busy, (end_s, number))
        return number


def _steps(details: Details, end_s: float) -> Iterator[Event]:
    """A span for each leap."""
    for engine, name in enumerate(details.run.engines):
        yield name_event("thread", name, track_of(_ENGINES, engine))
    for pool in details.pools:
        shown = pool.start_s < end_s
        log = pool.log[shown]
        starts_s = pool.start_s[shown]
        stops_s = pool.end_s[shown]
        # The log rounds a leap's increase, so its end may pass the start of the engine's next leap.
        has_next = log["engine"][1:] == log["engine"][:-1]
        np.minimum(stops_s[:-1], starts_s[1:], out=stops_s[:-1], where=has_next)
        rows = log[["engine", "steps", "decodes", "all_prompt_tokens"]].tolist()
        for start_s, stop_s, (engine, steps, decodes, tokens) in zip(
            starts_s.tolist(), stops_s.tolist(), rows, strict=True
        ):
            name = "+".join(["prefill"] * bool(tokens) + ["decode"] * bool(decodes)) or "swap"
            track = track_of(_ENGINES, engine)
            yield _span(
                name, start_s, stop_s, track, steps=steps, decodes=decodes, prompt_tokens=tokens
            )


def _requests(details: Details, end_s: float) -> Iterator[Event]:
    """A span for each request, with one inside it for each phase."""
    run = details.run
    tracks = _TrackAllocator()
    shown = np.flatnonzero(run.queued_s < end_s)
    for request in shown[np.argsort(run.queued_s[shown], kind="stable")].tolist():
        start_s = run.queued_s[request]
        finished_s = run.finished_s[request]
        track = track_of(_REQUESTS, tracks.take(start_s, finished_s))
        yield _span(
            f"request {request}",
            start_s,
            finished_s,
            track,
            input_tokens=int(run.workload.input_tokens[request]),
            output_tokens=int(run.workload.output_tokens[request]),
            engine=run.engines[run.metrics.engines[request]],
        )
        for name in ("queue", "fetch", "prefill", "handover", "decode"):
            # Preemptions and others' prompts are scattered through the last span, and so lie in it.
            length_s = np.inf if name == "decode" else details.phases_s[name][request]
            if (stop_s := min(start_s + length_s, finished_s)) > start_s + 1e-6:
                yield _span(name, start_s, stop_s, track)
                start_s = stop_s


def _transfers(details: Details, end_s: float) -> Iterator[Event]:
    """A span for each transfer, on one of the tracks of its first link."""
    tracks = defaultdict[str, _TrackAllocator](_TrackAllocator)
    numbers: dict[tuple[str, int], int] = {}  # by link, and its own track
    for what, links, start_ps, end_ps, size_bytes in sorted(
        details.run.transfers, key=lambda transfer: transfer.start_ps
    ):
        if (start_s := start_ps / PS_PER_S) >= end_s:
            return
        stop_s = end_ps / PS_PER_S
        name = links[0].name
        key = (name, tracks[name].take(start_s, stop_s))
        is_new = key not in numbers
        track = track_of(_LINKS, numbers.setdefault(key, len(numbers)))
        if is_new:
            yield name_event("thread", name, track)
        yield _span(what, start_s, stop_s, track, bytes=round(size_bytes))


def _load(details: Details, end_s: float) -> Iterator[Event]:
    """A counter for each column of `over_time`."""
    columns = details.over_time(_LOAD_POINTS)
    times_s = columns.pop("time_s").tolist()
    for name, values in columns.items():
        for time_s, mean in zip(times_s, values.tolist(), strict=True):
            if time_s < end_s:
                time_us = round(time_s * 1e6)
                yield {"ph": "C", "name": name, "ts": time_us, "pid": _LOAD, "args": {"mean": mean}}
