"""A run in the Trace Event format, which Perfetto opens."""

import heapq
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...estimators.serving.step import PS_PER_S
from .details import Details

MOST_REQUESTS = 20_000  # the timeline ends with the arrival after these, so that it still opens
_ENGINES, _REQUESTS, _LINKS, _LOAD = range(1, 5)  # processes
_BEFORE_DECODING = ("queue", "fetch", "prefill", "handover")
_POINTS = 500

Event = dict[str, Any]


def timeline_json(details: Details) -> str:
    run = details.run
    end_s = np.sort(np.nan_to_num(run.queued_s, nan=np.inf))[MOST_REQUESTS:].min(initial=np.inf)
    names = {_ENGINES: "engines", _REQUESTS: "requests", _LINKS: "transfers", _LOAD: "load"}
    events = [_name("process", name, process) for process, name in names.items()]
    for source in (_steps, _requests, _transfers, _load):
        events += source(details, end_s)
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}, separators=(",", ":"))


def _name(what: str, name: str, process: int, track: int = 0) -> Event:
    return {"ph": "M", "name": f"{what}_name", **_place(process, track), "args": {"name": name}}


def _place(process: int, track: int) -> Event:
    """Perfetto wants a thread's number to be unique over all processes."""
    return {"pid": process, "tid": process * 10**7 + track}


def _span(name: str, start_s: float, end_s: float, place: Event, **facts: object) -> Event:
    """In whole microseconds, so that no rounding makes neighbours overlap."""
    start_us, end_us = round(start_s * 1e6), round(end_s * 1e6)
    return {
        "ph": "X",
        "name": name,
        "ts": start_us,
        "dur": end_us - start_us,
        **place,
        "args": facts,
    }


class _Tracks:
    """Gives each span, in order of their starts, the first track that is free."""

    def __init__(self) -> None:
        self._busy: list[tuple[float, int]] = []
        self._free: list[int] = []

    def take(self, start_s: float, end_s: float) -> int:
        while self._busy and self._busy[0][0] <= start_s:
            heapq.heappush(self._free, heapq.heappop(self._busy)[1])
        track = heapq.heappop(self._free) if self._free else len(self._busy)
        heapq.heappush(self._busy, (end_s, track))
        return track


def _steps(details: Details, end_s: float) -> Iterator[Event]:
    for engine, name in enumerate(details.run.engines):
        yield _name("thread", name, _ENGINES, engine)
    for pool in details.usage.pools:
        shown = pool.start_s < end_s
        log, starts_s = pool.log[shown], pool.start_s[shown]
        ends_s = starts_s + pool.length_s[shown]
        follows = log["engine"][1:] == log["engine"][:-1]
        ends_s[:-1] = np.where(follows, np.minimum(ends_s[:-1], starts_s[1:]), ends_s[:-1])
        columns = (log[name] for name in ("engine", "steps", "decodes", "all_prompt_tokens"))
        for start_s, stop_s, engine, steps, decodes, prompt_tokens in zip(
            *(column.tolist() for column in (starts_s, ends_s, *columns)), strict=True
        ):
            name = "+".join(["prefill"] * bool(prompt_tokens) + ["decode"] * bool(decodes))
            facts = {"steps": steps, "decodes": decodes, "prompt_tokens": prompt_tokens}
            yield _span(name or "swap", start_s, stop_s, _place(_ENGINES, engine), **facts)


def _requests(details: Details, end_s: float) -> Iterator[Event]:
    run, tracks = details.run, _Tracks()
    shown = np.flatnonzero(run.queued_s < end_s)
    for request in shown[np.argsort(run.queued_s[shown], kind="stable")].tolist():
        start_s, finished_s = float(run.queued_s[request]), float(run.finished_s[request])
        place = _place(_REQUESTS, tracks.take(start_s, finished_s))
        facts = {
            "input_tokens": int(run.workload.input_tokens[request]),
            "output_tokens": int(run.workload.output_tokens[request]),
            "engine": run.engines[run.metrics.engines[request]],
        }
        yield _span(f"request {request}", start_s, finished_s, place, **facts)
        for name in (*_BEFORE_DECODING, "decode"):
            stop_s = min(start_s + float(details.phases_s[name][request]), finished_s)
            if (stop_s := finished_s if name == "decode" else stop_s) > start_s + 1e-6:
                yield _span(name, start_s, stop_s, place)
                start_s = stop_s


def _transfers(details: Details, end_s: float) -> Iterator[Event]:
    tracks, numbers = defaultdict[str, _Tracks](_Tracks), dict[tuple[str, int], int]()
    for what, links, start_ps, end_ps, size_bytes in sorted(
        details.run.transfers, key=lambda transfer: transfer.start_ps
    ):
        if (start_s := start_ps / PS_PER_S) >= end_s:
            return
        stop_s, name = end_ps / PS_PER_S, links[0].name
        if (key := (name, tracks[name].take(start_s, stop_s))) not in numbers:
            yield _name("thread", name, _LINKS, numbers.setdefault(key, len(numbers)))
        yield _span(what, start_s, stop_s, _place(_LINKS, numbers[key]), bytes=round(size_bytes))


def _load(details: Details, end_s: float) -> Iterator[Event]:
    columns = details.over_time(_POINTS)
    times_s = columns.pop("time_s").tolist()
    for name, values in columns.items():
        for time_s, value in zip(times_s, values.tolist(), strict=True):
            if time_s < end_s:
                time_us = round(time_s * 1e6)
                yield {
                    "ph": "C",
                    "name": name,
                    "ts": time_us,
                    "pid": _LOAD,
                    "args": {"mean": value},
                }
