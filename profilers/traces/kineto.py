"""Reads traces of the PyTorch profiler, whose library is called Kineto."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...models.base.errors import InputError
from ...models.files import StrPath
from ...models.files.reading import stream_text
from ...models.hardware.devices import catalogue
from .aten import with_paged_attention
from .collectives import find_collectives
from .events import Events
from .gpu_trace import GpuTrace
from .links import link_events
from .steps import find_steps

_LONGEST_VALUE = 2**25  # characters in one event, or in one item of the header
_SAME_MEMORY = 0.05  # drivers keep a few percent for themselves
_NOT_JSON = re.compile(r'": -?(?:inf|nan)(?=\s*[,}])')  # such as a copy's bandwidth in no time
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(strict=False)  # the profiler does not escape control characters


def read_kineto(path: StrPath) -> GpuTrace:
    """Read a trace of `export_chrome_trace`, which may be larger than memory."""
    document = _Document(stream_text(path))
    events = Events()
    try:
        for number, event in enumerate(document.events(), 1):
            try:
                events.add(event)
            except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
                raise InputError(
                    f"{path}: event {number:,} lacks a sound name, ts or dur. Export it again."
                ) from None
    except RecursionError:
        raise InputError(
            f"{path}: is nested too deeply. Check that it is the right file."
        ) from None
    except json.JSONDecodeError:
        raise InputError(f"{path}: its JSON is cut short or damaged. Export it again.") from None
    header = document.header
    job = header.get("distributedInfo") or {}
    trace = replace(
        link_events(events, _gpu_name(header.get("deviceProperties") or [], events.device_ids)),
        rank=_count(job.get("rank")),
        world_size=_count(job.get("world_size")),
        origin_ns=int(header.get("baseTimeNanoseconds", 0)) + round(1000 * events.origin_us),
        path=os.fspath(path),
    )
    steps, phases = find_steps(trace)
    collectives = find_collectives(trace, events.messages, job.get("pg_config") or [])
    trace = replace(trace, collectives=collectives, steps=steps, phases=phases)
    return with_paged_attention(trace)


def _count(value: object) -> int | None:
    return int(value) if isinstance(value, int | float) and value >= 0 else None


def _gpu_name(devices: list[dict[str, Any]], used: list[object]) -> str | None:
    """Return the name of the first GPU that did any work.

    Some drivers give no name. It is then that of the one GPU with such cores and memory, if any.
    """
    device = next(
        (each for each in devices if each.get("id") in used), devices[0] if devices else {}
    )
    if name := str(device.get("name") or "").strip():
        return name
    memory_mib = float(device.get("totalGlobalMem", 0)) / 2**20
    alike = [
        each.id
        for each in catalogue().values()
        if each.sms == device.get("numSms") and abs(memory_mib / each.memory_mib - 1) < _SAME_MEMORY
    ]
    return alike[0] if len(alike) == 1 else None


class _Document:
    """A JSON document that is decoded a few thousand events at a time.

    That is several times as fast as a streaming parser, which makes a call for each token.
    """

    def __init__(self, pieces: Iterator[str]) -> None:
        self.header: dict[str, Any] = {}  # all but the events; complete once they have been read
        self._pieces = pieces
        self._text = ""
        self._at = 0
        self._is_fresh = False  # whether the text has grown since a batch was last tried

    def events(self) -> Iterator[Any]:
        if self._skip("["):
            yield from self._items()
        else:
            yield from self._members()
        if self._skip(""):
            raise json.JSONDecodeError("Extra data", self._text, self._at)

    def _members(self) -> Iterator[Any]:
        self._expect("{")
        while not self._skip("}"):
            key = str(self._value())
            self._expect(":")
            if key == "traceEvents" and self._skip("["):
                yield from self._items()
            else:
                self.header[key] = self._value()
            self._skip(",")

    def _items(self) -> Iterator[Any]:
        while not self._skip("]"):
            yield from self._batch() or [self._value()]
            self._skip(",")

    def _batch(self) -> list[Any]:
        """Decode the whole events at hand. A cut that is not between two events cannot parse."""
        if not self._is_fresh:
            return []
        self._is_fresh = False
        end = len(self._text)
        for _ in range(3):
            end = self._text.rfind("},", self._at, end)
            if end < 0:
                break
            try:
                batch: list[Any] = _DECODER.decode(f"[{self._text[self._at : end + 1]}]")
            except json.JSONDecodeError:
                continue
            self._at = end + 1
            return batch
        return []

    def _value(self) -> Any:
        self._skip("")
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError:
                if len(self._text) - self._at > _LONGEST_VALUE or not self._read_on():
                    raise
            else:
                if end < len(self._text) or not self._read_on():  # a number may go on
                    self._at = end
                    return value

    def _read_on(self) -> bool:
        if (piece := next(self._pieces, None)) is None:
            return False
        self._text = _NOT_JSON.sub('": null', self._text[self._at :] + piece)
        self._at, self._is_fresh = 0, True
        return True

    def _skip(self, mark: str) -> bool:
        """Pass any space, and then `mark` if it comes next."""
        while (space := _SPACE.match(self._text, self._at)) and space.end() == len(self._text):
            self._at = space.end()
            if not self._read_on():
                return False
        self._at = space.end() if space else self._at
        is_next = self._text.startswith(mark, self._at)
        self._at += len(mark) * is_next
        return is_next

    def _expect(self, mark: str) -> None:
        if not self._skip(mark):
            raise json.JSONDecodeError(f"Expecting {mark}", self._text, self._at)
