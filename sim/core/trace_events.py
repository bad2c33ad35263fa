"""The pieces of a file in Chrome's Trace Event format, which Perfetto opens."""

import json
from collections.abc import Iterable

Event = dict[str, object]


def track_of(process: int, number: int) -> Event:
    """The keys that put an event on a track. A thread's id must be unique over all processes."""
    return {"pid": process, "tid": process * 10**7 + number}


def name_event(what: str, name: str, track: Event) -> Event:
    """The event that names a `process` or a `thread`."""
    return {"ph": "M", "name": f"{what}_name", **track, "args": {"name": name}}


def span_event(name: str, start_us: float, end_us: float, track: Event, **args: object) -> Event:
    """A complete event. Its ends are rounded to nanoseconds, so that neighbours never overlap."""
    start_us = round(start_us, 3)
    duration_us = round(round(end_us, 3) - start_us, 3)
    return {"ph": "X", "name": name, "ts": start_us, "dur": duration_us, **track, "args": args}


def trace_json(events: Iterable[Event]) -> str:
    """The whole file. Events are encoded one by one, so that they need not all be held."""
    encode = json.JSONEncoder(separators=(",", ":")).encode
    return f'{{"traceEvents":[{",".join(map(encode, events))}],"displayTimeUnit":"ms"}}'
