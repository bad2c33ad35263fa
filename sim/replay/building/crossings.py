"""Finds what one stream waited for on another: from `cuda_sync` records, or else by inference."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ....models.base.ops import Floats
from ....profilers.traces.gpu_trace import GpuTrace, Ids, take
from ....profilers.traces.kinds import SYNC_CALLS, CallKind, KernelKind
from .evidence import (
    DELAYED_US,
    LONG_US,
    PROMPT_US,
    ROUNDING_US,
    begins_run,
    greatest,
    last_marked,
    tolerance_us,
)
from .queues import Queues


def lacks_syncs(trace: GpuTrace) -> bool:
    """Tell whether a trace has no call that waits, as when a tool has kept only the launches."""
    return not np.isin(trace.calls.kind, (*SYNC_CALLS, CallKind.STREAM_WAIT)).any()


def recorded_waits(queues: Queues) -> Ids:
    """Return rows of a call and a position that its record says it waits for.

    A stream that was told to wait passes that on to whoever waits for it, even with no work.
    """
    calls = queues.trace.calls
    has_event = (calls.awaited_call >= 0) & (calls.awaited_stream >= 0)
    is_told = has_event & (calls.kind == CallKind.STREAM_WAIT) & (calls.stream >= 0)
    on_event = is_told | (has_event & (calls.kind == CallKind.EVENT_SYNC))
    chosen = np.flatnonzero(on_event | ((calls.kind == CallKind.STREAM_SYNC) & (calls.stream >= 0)))
    issued_us, start_us = queues.issued_us.data, calls.start_us.data
    told_us: dict[int, list[float]] = defaultdict(list)
    told: dict[int, list[dict[int, int]]] = defaultdict(list)

    def ahead(stream: int, time_us: float) -> dict[int, int]:
        """Return, by stream, the last positions that a stream has to get past at some time."""
        rows = queues.streams.get(stream, slice(0, 0))
        last = bisect_left(issued_us, time_us, rows.start, rows.stop) - 1
        own = {stream: last} if last >= rows.start else {}
        count = bisect_left(told_us[stream], time_us)
        is_pending = count and (not own or told_us[stream][count - 1] > issued_us[last])
        return told[stream][count - 1] | own if is_pending else own

    pairs = []
    for call in chosen[np.argsort(calls.start_us[chosen], kind="stable")].tolist():
        stream = int(calls.stream[call])
        if on_event[call]:
            awaited = ahead(int(calls.awaited_stream[call]), start_us[calls.awaited_call[call]])
        else:
            awaited = ahead(stream, start_us[call])
        pairs += [(call, position) for position in awaited.values()]
        if is_told[call]:
            before = ahead(stream, start_us[call])
            told[stream].append(before | {s: max(p, before.get(s, p)) for s, p in awaited.items()})
            told_us[stream].append(start_us[call])
    return np.array(pairs, np.int64).reshape(-1, 2)


def find_crossings(queues: Queues, recorded: Ids) -> tuple[Ids, Ids]:
    """Return the positions that were waited for, and those on other streams that waited."""
    call, source = recorded[queues.trace.calls.kind[recorded[:, 0]] == CallKind.STREAM_WAIT].T
    target = _next_work(queues, call)
    is_sound = queues.end_us[source] <= take(queues.start_us, target, -np.inf) + LONG_US
    pairs = [(source[is_sound], target[is_sound]), *_inferred(queues)]
    pairs += _crowded_out(queues, *map(np.concatenate, zip(*pairs, strict=True)))
    source, target = map(np.concatenate, zip(*pairs, strict=True))
    # Once a stream has waited for something, its later work need not.
    order = np.lexsort((target, source))
    source, target = source[order], target[order]
    is_needed = begins_run(source, queues.stream[target])
    is_needed &= queues.stream[source] != queues.stream[target]
    return source[is_needed], target[is_needed]


def _next_work(queues: Queues, chosen: Ids) -> Ids:
    """Return the first position issued after each call, on its stream if that is known, or -1."""
    calls = queues.trace.calls
    after_us = calls.start_us[chosen]
    by_issue = np.lexsort((queues.start_us, queues.issued_us))
    found = np.append(by_issue, -1)[np.searchsorted(queues.issued_us[by_issue], after_us, "right")]
    is_known = (calls.stream[chosen] >= 0) & (calls.kind[chosen] == CallKind.STREAM_WAIT)
    found[is_known] = -1
    for stream, rows in queues.streams.items():
        own = is_known & (calls.stream[chosen] == stream)
        position = rows.start + np.searchsorted(queues.issued_us[rows], after_us[own], "right")
        found[own] = np.where(position < rows.stop, position, -1)
    return found


def _told_to_wait_us(queues: Queues) -> Floats:
    """Return when each position was told to wait for streams that the trace does not name.

    That is minus infinity for the others.
    """
    trace, calls = queues.trace, queues.trace.calls
    is_wait = calls.kind == CallKind.STREAM_WAIT
    has_records = (is_wait & (calls.awaited_call >= 0)).any()
    is_wait &= (calls.awaited_call < 0) & ((calls.stream >= 0) | ~has_records)
    # After its kernel, NCCL makes a stream of its own wait. That holds up nothing else.
    is_collective = np.zeros(len(is_wait), bool)
    is_collective[queues.call[queues.is_collective & (queues.call >= 0)]] = True
    in_collective = take(trace.operators.column("kind", np.int64), calls.operator)
    is_after = last_marked(is_collective, calls.operator) >= 0
    is_wait &= ~(is_after & (in_collective == KernelKind.COLLECTIVE))

    # A graph with several streams begins after the work before it, and ends as one.
    stream_counts = np.bincount(queues.call[queues.opens_call], minlength=len(is_wait))
    is_forked = take(stream_counts, queues.call) > 1
    forked = np.flatnonzero(is_forked)
    forked = forked[np.lexsort((queues.start_us[forked], queues.call[forked]))]
    is_first = begins_run(queues.call[forked])

    is_told = np.zeros(len(queues) + 1, bool)  # the spare one takes -1
    is_told[_next_work(queues, np.flatnonzero(is_wait | (stream_counts > 1)))] = True
    is_told[forked[is_first | np.roll(is_first, -1)]] = True
    if lacks_syncs(trace):
        # A collective needs its input, and its result is needed by the next phase at the latest.
        parts = trace.step_at(queues.issued_us), trace.phase_at(queues.issued_us)
        is_busiest = queues.stream == np.bincount(queues.stream, minlength=1).argmax()
        is_told[:-1] |= np.where(is_busiest, begins_run(*parts), queues.is_collective)
    # An operator that forks, as cuDNN's do, tells all its streams to wait before it launches.
    wait = take(last_marked(is_wait & (calls.operator >= 0), calls.operator), queues.call)
    wait_us = take(calls.start_us, wait, -np.inf)
    wait_us[wait_us < queues.before(queues.issued_us)] = -np.inf
    return np.where(is_told[:-1], np.nextafter(queues.issued_us, np.inf), wait_us)


def _ready_us(queues: Queues) -> Floats:
    """Return when each position had been launched and had its turn on its stream."""
    call_us = np.minimum(take(queues.trace.calls.duration_us, queues.call, 0), LONG_US)
    ready_us: Floats = np.maximum(queues.free_us, queues.issued_us + call_us)
    return ready_us


def _crowded_out(queues: Queues, source: Ids, target: Ids) -> list[tuple[Ids, Ids]]:
    """Link work that is still late to what ended just before it, even if that was launched later.

    That is how a kernel waits for room on a GPU that another stream's kernel has filled.
    """
    ready_us = np.maximum(_ready_us(queues), greatest(len(queues), target, queues.end_us[source]))
    late = np.flatnonzero(queues.start_us - ready_us > 2 * PROMPT_US)
    by_end = np.argsort(queues.end_us, kind="stable")
    cause = take(by_end, np.searchsorted(queues.end_us[by_end], queues.start_us[late]) - 1)
    is_prompt = queues.start_us[late] - take(queues.end_us, cause, -np.inf) < PROMPT_US
    return [(cause[is_prompt], late[is_prompt])]


def _inferred(queues: Queues) -> Iterator[tuple[Ids, Ids]]:
    """Yield, for each stream, its positions that work on other streams waited for, and that work.

    Delayed work waited for whatever ended just before it began. Work that was told to wait did so
    for what each other stream had last been given, if that did end first, or for the last
    collective that did.
    """
    if len(queues.streams) < 2:
        return
    ready_us = _ready_us(queues)
    is_delayed, told_us = queues.start_us - ready_us > DELAYED_US, _told_to_wait_us(queues)
    delayed, told = np.flatnonzero(is_delayed), np.flatnonzero(np.isfinite(told_us))
    target = np.append(delayed, told)
    asked_us = np.append(np.nextafter(queues.issued_us[delayed], np.inf), told_us[told])
    start_us, is_told = queues.start_us[target], np.arange(len(target)) >= len(delayed)
    # Within a graph nothing else can delay work, however long ago the cause ended.
    is_in_graph = queues.trace.is_replayed[queues.entry[target]]
    slack_us = np.where(is_in_graph, np.inf, tolerance_us(start_us - ready_us[target]))
    recent_us = np.maximum(ready_us[target], start_us - slack_us)
    for stream in queues.streams:
        last = queues.last_issued(stream, asked_us)
        source = np.minimum(last, queues.last_ended(stream, start_us + ROUNDING_US))
        is_awaited = (source == last) | queues.is_collective[source]
        is_linked = np.where(is_told, is_awaited, queues.end_us[source] > recent_us)
        is_linked &= (source >= 0) & (queues.start_us[source] < start_us)
        yield source[is_linked], target[is_linked]
