"""The factors on a trace's copies and collectives, which follow the links and the memory."""

from dataclasses import replace

import numpy as np

from ...models.base.ops import COLLECTIVES, Collective, Floats
from ...models.hardware.devices import Device
from ...models.hardware.edits import base_device
from ...models.hardware.topology import collective_route
from ...profilers.traces.gpu_trace import GpuTrace, Ids, take
from ...profilers.traces.kinds import Direction, KernelKind, label_of
from ..posterior import ASSUMED_NOISE
from .factors import Factors, equal_rows
from .scaling import Scaler
from .typical import STREAMING, Kind, by_kind, collective_by_kind

_OVER_HOST_LINK = (Direction.HOST_TO_DEVICE, Direction.DEVICE_TO_HOST)
# The collective of the kernels table whose traffic is most like each other one's.
_STAND_INS = {"send_recv": "all_to_all", "barrier": "all_reduce"}
_MOST_GPUS = 256  # Beyond these, a ring's share of the network no longer changes.
_LINK_SHARE = 0.75  # A large copy reaches about this share of a link's stated speed.
COPY_LATENCY_US = 2.0  # of the smallest transfer over PCIe
_LINK_DEVIATION = 0.2  # It is assumed, for how another machine's GPU is wired to its host.
_LONGEST_TRANSFER = 1.5  # times its estimate, which few measured collectives exceed
_NOTABLE_WAIT = 0.25  # of the collectives' time, from which a warning says so


def collective_bytes(trace: GpuTrace) -> Floats:
    """Return the size of each entry that is a collective, or NaN."""
    return take(trace.collectives.bytes, _records(trace), np.nan)


def _records(trace: GpuTrace) -> Ids:
    """Return each entry's index into the trace's collectives."""
    record = np.full(len(trace.name) + 1, -1)
    record[trace.collectives.entry] = np.arange(len(trace.collectives.entry))
    return record[:-1]


def move_copies(trace: GpuTrace, scaler: Scaler, work: Floats, factors: Factors) -> None:
    """Fill in the factors of copies and memsets. `work` multiplies each entry's bytes."""
    copies = np.flatnonzero(~trace.is_kernel & (trace.direction != Direction.HOST_TO_HOST))
    for entry, members in equal_rows(copies, trace.direction, work):
        direction, measured_us = trace.direction[entry], trace.duration_us[members]
        if direction in (*_OVER_HOST_LINK, Direction.PEER_TO_PEER):
            factors.put(members, _over_link(trace, members, scaler, work[entry]))
        else:
            kind = Kind((STREAMING,), "bf16", "bf16", work=work[entry], keeps_dtype=True)
            factors.put(members, by_kind(scaler, kind, measured_us / 1e6))


def _over_link(trace: GpuTrace, copies: Ids, scaler: Scaler, work: float) -> Factors:
    """Scale the time that the bytes need on the link.

    The host stages a pageable copy while the link carries it, so the slower one sets its time.
    """

    def bytes_per_us(gpu: Device) -> float:
        is_peer = trace.direction[copies[0]] == Direction.PEER_TO_PEER
        gb_s = collective_route(gpu, 2).bytes_per_s / 1e9 if is_peer else gpu.host_link_gb_s
        return 1e3 * gb_s * _LINK_SHARE

    measured_us = np.maximum(trace.duration_us[copies], COPY_LATENCY_US)
    body_us = measured_us - COPY_LATENCY_US
    link_us = np.fmin(trace.bytes[copies] / bytes_per_us(scaler.source), body_us)
    moved_us = link_us * (bytes_per_us(scaler.source) / bytes_per_us(scaler.target))
    new_body_us = np.where(
        trace.is_pageable[copies],
        np.maximum(body_us, moved_us) * work,
        body_us + (moved_us * work - link_us),
    )
    factor = 1 + (new_body_us - body_us) / measured_us
    is_elsewhere = base_device(scaler.source) != base_device(scaler.target)
    deviation = _LINK_DEVIATION * np.clip(np.abs(np.log(factor)), is_elsewhere, 1)
    return Factors(factor, deviation, deviation)


def move_collectives(
    trace: GpuTrace, scaler: Scaler, work: Floats, factors: Factors, traced_ranks: int
) -> list[str]:
    """Fill in the factors of collectives, and return any warning.

    Unless every rank was traced, a collective's time includes its wait for the others. What it took
    far beyond its estimate is then taken as that wait, and keeps its length.
    """
    records = trace.collectives
    record, size_bytes = _records(trace), collective_bytes(trace)
    assumed = traced_ranks if traced_ranks > 1 else max(scaler.source.gpus_per_node, 2)
    ranks = trace.world_size or assumed
    members_of = np.array([len(group.ranks) or ranks for group in records.groups], np.int64)
    gpus = take(members_of, take(records.group, record), ranks)
    op_index = take(records.op, record)
    is_sized = size_bytes > 0
    chosen = np.flatnonzero((trace.kind == KernelKind.COLLECTIVE) & (gpus > 1))
    waited_us = 0.0
    for entry, members in equal_rows(chosen, trace.name, op_index, gpus, is_sized, work):
        name = trace.names[trace.name[entry]]
        kind = (
            records.ops[op_index[entry]] if op_index[entry] >= 0 else label_of("collectives", name)
        )
        kind = kind if kind in COLLECTIVES else _STAND_INS.get(kind or "barrier", "all_gather")
        is_nccl = kind != "all_reduce" or "ccl" in name.lower()
        sizes, places = np.unique(size_bytes[members], return_inverse=True)
        op = Collective(kind, kind, sizes, min(int(gpus[entry]), _MOST_GPUS), is_nccl)
        measured_s = np.maximum(trace.duration_us[members] / 1e6, 1e-12)
        if not is_sized[entry]:
            factors.put(members, collective_by_kind(scaler, op, work[entry], measured_s))
            continue
        source_s, own = scaler.by_shape(op, replace(op, size_bytes=sizes * work[entry])).at(places)
        if traced_ranks < gpus[entry]:
            share = np.minimum(source_s * _LONGEST_TRANSFER / measured_s, 1)
            waited_us += float((1 - share) @ trace.duration_us[members] * (own.factor != 1).any())
            own = own.on_share(share, np.minimum(np.abs(np.log(own.factor)), ASSUMED_NOISE))
        factors.put(members, own)
    waited = waited_us / max(trace.duration_us[chosen].sum(), 1e-9)
    note = (
        f"{waited:.0%} of the collectives' time is more than their sizes need on the links of "
        f"{scaler.source.id}. It is taken as waiting for other ranks, and keeps its length. Give "
        "the traces of all ranks to replay that wait."
    )
    return [note] if waited > _NOTABLE_WAIT else []
