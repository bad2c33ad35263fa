"""Finds where the host waited for the GPU, and for which work."""

from typing import NamedTuple

import numpy as np

from ....models.base.ops import Floats
from ....profilers.traces.gpu_trace import Ids, take
from ....profilers.traces.kinds import SYNC_CALLS, CallKind, Direction
from .crossings import lacks_syncs
from .evidence import LONG_US, greatest, last_marked, tolerance_us
from .launches import Launches
from .queues import Queues
from .threads import Pauses


class Syncs(NamedTuple):
    """Stretches of threads' time that were spent waiting, and pairs of a position and a stretch."""

    thread: Ids
    start_us: Floats
    end_us: Floats
    call: Ids  # or -1
    awaited: Ids
    awaiting: Ids
    unexplained_us: Floats | float = 0.0  # the part of each that no recorded work accounts for


def blocking_copies(queues: Queues, launches: Launches) -> Syncs:
    """Return the waits within calls that copy."""
    chosen = np.flatnonzero(launches.is_blocking)
    call = launches.call[chosen]
    times_us = launches.left_us[chosen], launches.copy_ends_us()[chosen]
    thread = queues.trace.calls.thread[call]
    return Syncs(thread, *times_us, call, launches.first[chosen], np.arange(len(call)))


def sync_calls(queues: Queues, launches: Launches, recorded: Ids) -> Syncs:
    """Return the waits within calls that synchronise, or that free or allocate memory.

    A call waits for the work that its kind implies, even if that was long done, since on a slower
    GPU it would not be. A guess at that work is dropped if it ended after the call returned.
    """
    calls = queues.trace.calls
    call = np.flatnonzero(np.isin(calls.kind, (*SYNC_CALLS, CallKind.FREE, CallKind.MALLOC)))
    kind, start_us, end_us = calls.kind[call], calls.start_us[call], calls.end_us[call]
    slack_us = tolerance_us(end_us - start_us)
    stream_of = np.full(len(calls.kind), -1)
    stream_of[launches.call] = queues.stream[launches.first]
    # A thread's current stream is taken to be the one on which it last launched.
    current = take(stream_of, last_marked(stream_of >= 0, calls.thread))
    current = np.where(calls.stream >= 0, calls.stream, current)

    recorded = recorded[calls.kind[recorded[:, 0]] != CallKind.STREAM_WAIT]
    pairs = [(recorded[:, 1], np.searchsorted(call, recorded[:, 0]))]
    is_device_wide = np.isin(kind, (CallKind.DEVICE_SYNC, CallKind.FREE))
    for stream in queues.streams:
        is_own = (kind == CallKind.STREAM_SYNC) & (current[call] == stream)
        index = np.flatnonzero(is_device_wide | is_own)
        pairs.append((queues.last_issued(stream, start_us[index]), index))
    index = np.flatnonzero((kind == CallKind.EVENT_SYNC) & (calls.awaited_call[call] < 0))
    pairs.append((_last_event(queues, current, start_us[index], end_us[index]), index))
    awaited, awaiting = map(np.concatenate, zip(*pairs, strict=True))
    is_sound = take(queues.end_us, awaited, np.inf) <= (end_us + slack_us)[awaiting]
    # Where there is no doubt what a call waits for, it does so whatever the times say.
    is_sure = (kind == CallKind.DEVICE_SYNC) & (np.ptp(queues.trace.device) == 0)
    is_sure |= (kind == CallKind.STREAM_SYNC) & (
        (calls.stream[call] >= 0) | (len(queues.streams) == 1)
    )
    is_sound |= is_sure[awaiting] & (awaited >= 0)
    awaited, awaiting = awaited[is_sound], awaiting[is_sound]

    done_us = np.maximum(greatest(len(call), awaiting, queues.end_us[awaited]), start_us)
    index = np.flatnonzero(end_us - done_us > slack_us)  # these waited for something else
    cause = _cause(
        queues, start_us[index], end_us[index], drained=kind[index] != CallKind.EVENT_SYNC
    )
    index, cause = index[cause >= 0], cause[cause >= 0]
    awaited, awaiting = np.append(awaited, cause), np.append(awaiting, index)
    done_us[index] = np.maximum(done_us[index], queues.end_us[cause])
    done_us = np.minimum(done_us, end_us)
    # A call with work of its own, such as cudaFree, waited only as long as dependencies explain.
    if (is_doubted := ~np.isin(kind, SYNC_CALLS) & (done_us - start_us > LONG_US)).any():
        explained_us = greatest(len(call), awaiting, launches.explained_ends_us()[awaited])
        is_doubted &= done_us - explained_us > slack_us + LONG_US
        done_us[is_doubted] = np.maximum(explained_us, start_us)[is_doubted]
    rest_us = (end_us - done_us) * (np.isin(kind, SYNC_CALLS) & (end_us - done_us > LONG_US))

    is_kept = rest_us > 0
    is_kept[awaiting] = True
    times_us = start_us[is_kept], (done_us + rest_us)[is_kept]
    call, awaiting = call[is_kept], is_kept.cumsum()[awaiting] - 1
    return Syncs(calls.thread[call], *times_us, call, awaited, awaiting, rest_us[is_kept])


def _last_event(queues: Queues, current: Ids, start_us: Floats, end_us: Floats) -> Ids:
    """Return, for each wait for an unknown event, the last work before an event that was done."""
    calls = queues.trace.calls
    record = np.flatnonzero(calls.kind == CallKind.EVENT_RECORD)
    marked = np.full(len(record), -1)
    for stream in queues.streams:
        own = current[record] == stream
        marked[own] = queues.last_issued(stream, calls.start_us[record[own]])
    marked = np.unique(marked[marked >= 0])
    marked = marked[np.argsort(queues.end_us[marked], kind="stable")]
    found = take(marked, np.searchsorted(queues.end_us[marked], end_us, "right") - 1)
    return np.where(take(queues.issued_us, found, np.inf) < start_us, found, -1)


def _cause(queues: Queues, start_us: Floats, end_us: Floats, drained: np.ndarray) -> Ids:
    """Return the position whose end ended each wait, or -1.

    Where `drained`, it has to be the last that its stream was given before the wait.
    """
    cause, slack_us = np.full(len(start_us), -1), tolerance_us(end_us - start_us)
    latest_us = np.maximum(start_us, end_us - slack_us)
    for stream in queues.streams:
        last = queues.last_issued(stream, start_us)
        found = np.where(drained, last, np.minimum(last, queues.last_ended(stream, end_us)))
        found_us = take(queues.end_us, found, -np.inf)
        is_better = (found_us > latest_us) & (found_us <= end_us)
        cause[is_better], latest_us[is_better] = found[is_better], found_us[is_better]
    return cause


def hidden_syncs(queues: Queues, launches: Launches, pauses: Pauses) -> Syncs:
    """Return the waits that no call shows: loops that poll an event, and calls that were dropped.

    Such a wait is a pause that ends just as some work does, if dependencies explain that end.
    """
    trace, calls = queues.trace, queues.trace.calls
    is_dropped = lacks_syncs(trace)
    pauses = pauses.where((pauses.queries > 1) | is_dropped)
    cause = _cause(queues, pauses.start_us, pauses.end_us, drained=pauses.queries < 2)
    explained_us = launches.explained_ends_us() if is_dropped else queues.end_us
    done_us = take(queues.end_us, cause, np.inf)
    slack_us = tolerance_us(pauses.end_us - pauses.start_us)
    is_wait = done_us - take(explained_us, cause, 0) < 2 * slack_us
    columns = [pauses.thread, pauses.start_us, done_us, np.full(len(cause), -1), cause]
    columns = [column[is_wait] for column in columns]
    if is_dropped:
        # A download that was done before its thread's next call is taken to have been awaited.
        call, first = launches.call, launches.first
        is_last = np.append(np.diff(calls.thread) != 0, True)[call]
        next_us = np.where(is_last, np.inf, np.roll(calls.start_us, -1)[call])
        is_read = trace.direction[queues.entry[first]] == Direction.DEVICE_TO_HOST
        is_read &= ~launches.is_blocking & (queues.end_us[first] <= next_us)
        is_read &= ~np.isin(first, columns[-1])
        until_us = np.maximum(np.minimum(queues.end_us, explained_us)[first], launches.end_us)
        reads = (calls.thread[call], launches.end_us, until_us, call, first)
        columns = [np.append(a, b[is_read]) for a, b in zip(columns, reads, strict=True)]
    thread, start_us, end_us, call, awaited = columns
    return Syncs(thread, start_us, end_us, call, awaited, np.arange(len(awaited)))
