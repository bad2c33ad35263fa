"""Reads traces of the PyTorch profiler, whose library is called Kineto."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import ijson

from ...models.base.errors import InputError
from ...models.files import StrPath
from ...models.files.reading import read_start, stream_text
from ...models.hardware.devices import Device, devices_like
from .aten import with_paged_attention
from .collectives import find_collectives
from .events import Events
from .gpu_trace import GpuTrace
from .links import link_events
from .steps import find_steps

_DEEPEST_NESTING = 1000  # the parser's time grows with the square of the depth
# The profiler writes two things that JSON forbids: control characters in names, and numbers such as
# the bandwidth of a copy that took no time.
_AS_SPACES = bytes.maketrans(bytes(range(32)), b" " * 32)
_NOT_FINITE = re.compile(rb'": -?(?:inf|nan)(?=\s*[,}])')


def read_kineto(path: StrPath) -> GpuTrace:
    """Read a trace of `export_chrome_trace`, one event at a time."""
    start = read_start(path)
    depths = (1 if mark in "[{" else -1 for mark in re.findall(r"[][{}]", start))
    if max(itertools.accumulate(depths), default=0) > _DEEPEST_NESTING:
        raise InputError(f"{path}: is nested too deeply. Check that it is the right file.")
    events = Events()
    prefix = "item" if start.lstrip().startswith("[") else "traceEvents.item"
    for number, event in enumerate(_values(path, prefix), 1):
        try:
            events.add(event)
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
            raise InputError(
                f"{path}: event {number:,} lacks a sound name, ts or dur. Export it again."
            ) from None
    # These mostly come before the events, and then take no time to find.
    devices = next(_values(path, "deviceProperties"), None) or []
    job = next(_values(path, "distributedInfo"), None) or {}
    # Only the ranks of a job need a common clock.
    base_ns = next(_values(path, "baseTimeNanoseconds"), 0) if job else 0
    gpu_name, alike_gpus = _gpu(devices, events)
    trace = replace(
        link_events(events, gpu_name),
        alike_gpus=alike_gpus,
        rank=_count(job.get("rank")),
        world_size=_count(job.get("world_size")),
        origin_ns=int(base_ns) + round(1000 * events.origin_us),
        path=os.fspath(path),
    )
    steps, phases = find_steps(trace)
    collectives = find_collectives(trace, events.messages, job.get("pg_config") or [])
    trace = replace(trace, collectives=collectives, steps=steps, phases=phases)
    return with_paged_attention(trace)


def _values(path: StrPath, prefix: str) -> Iterator[Any]:
    """Stream the values that lie at one place of the document."""
    pieces = (piece.encode().translate(_AS_SPACES) for piece in stream_text(path))
    file = ijson.from_iter(_NOT_FINITE.sub(b'": null', piece) for piece in pieces)
    try:
        yield from ijson.items(file, prefix, use_float=True)
    except ijson.JSONError:
        raise InputError(f"{path}: its JSON is cut short or damaged. Export it again.") from None


def _count(value: object) -> int | None:
    return int(value) if isinstance(value, int | float) and value >= 0 else None


def _gpu(devices: list[dict[str, Any]], events: Events) -> tuple[str | None, list[Device]]:
    """Return the name of the first GPU that did any work, and the shipped GPUs that are like it.

    Some drivers give no name. It is then that of the one GPU with such cores and memory, if any.
    """
    used = events.device_ids
    device = next(
        (each for each in devices if each.get("id") in used), devices[0] if devices else {}
    )
    name = str(device.get("name") or "").strip()
    if not (sms := _count(device.get("numSms"))):
        alike = devices_like(name, events.sms, None, "")
        return name or None, [each for each in alike if each.sms == events.sms]
    memory_mib = (_count(device.get("totalGlobalMem")) or 0) / 2**20 or None
    capability = "{computeMajor}.{computeMinor}".format_map(defaultdict(str, device)).strip(".")
    alike = devices_like(name, sms, memory_mib, capability)
    return name or (alike[0].id if [each.sms for each in alike] == [sms] else None), alike
