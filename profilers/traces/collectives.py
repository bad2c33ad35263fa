"""Finds a trace's collectives, with their sizes and process groups.

PyTorch describes a collective on its kernel, on the operator `record_param_comms`, or only by the
shapes of an annotation such as `nccl:all_reduce`, depending on its release and the backend.
"""

import math
import re
from collections import Counter, defaultdict, deque
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .gpu_trace import Collectives, GpuTrace, Group, Numbering, take
from .kinds import KernelKind, label_of
from .tensors import element_bytes

_LARGEST_GROUP = 2**20


class Message(NamedTuple):
    """What PyTorch recorded about a collective."""

    op: str | None
    bytes: float
    group: Group | None


class Messages(NamedTuple):
    """The recorded messages, by the index of the kernel or the operator that carries each."""

    of_entries: dict[int, Message]
    of_operators: dict[int, Message]


def read_message(args: dict[str, Any]) -> Message:
    """Read the arguments of an event that has a `Collective name`."""
    values = max(float(args.get(f"{side} msg nelems", 0)) for side in ("In", "Out"))
    size_bytes = values * element_bytes(str(args.get("dtype"))) if values else math.nan
    name = str(args.get("Process Group Name", ""))
    group = _group(name, str(args.get("Process Group Ranks", "")), args.get("Group size"))
    return Message(label_of("collectives", str(args["Collective name"])), size_bytes, group)


def _group(name: str, listed: str, size: object) -> Group | None:
    """Make a group. PyTorch cuts a long list of ranks short, and leaves out that of all ranks."""
    ranks = tuple(map(int, re.findall(r"\d+", listed)))
    if isinstance(size, int) and len(ranks) < size <= _LARGEST_GROUP:
        first, second = ranks[:2] if len(ranks) > 1 else (0, 1)
        ranks = tuple(first + (second - first) * index for index in range(size))
    return Group(name, ranks) if name or ranks else None


def find_collectives(
    trace: GpuTrace, messages: Messages, configs: list[dict[str, Any]]
) -> Collectives:
    """List the collectives. `configs` are the process groups in the trace's header."""
    operators = trace.operators
    names = [each.name for each in operators.signatures]
    label = cache(label_of)
    roles = np.array([label("collective_roles", name) or "" for name in names], str)
    role = roles[operators.signature]
    kernels = np.flatnonzero(trace.kind == KernelKind.COLLECTIVE)
    is_described = np.zeros(len(role), bool)
    is_described[list(messages.of_operators)] = True
    has_tensors = np.array([bool(each.inputs) for each in operators.signatures], bool)
    is_collective = operators.column("kind", np.int64) == KernelKind.COLLECTIVE
    described, sized, issuers = (
        take(operators.nearest(chosen), trace.operator[kernels]).tolist()
        for chosen in (
            is_described,
            is_collective & has_tensors[operators.signature],
            role == "issuer",
        )
    )
    world = _default_group(trace, configs)

    def complete(message: Message | None, name: str, operator: int) -> Message:
        """Fill in what is not recorded from the name, and from the operator's tensors."""
        op, size_bytes, group = message or (None, math.nan, None)
        group = group or world
        signature = operators.signatures[operators.signature[operator]] if operator >= 0 else None
        op = (
            op or (signature and label("collectives", signature.name)) or label("collectives", name)
        )
        if math.isnan(size_bytes) and signature and signature.inputs:
            sizes = [tensor.bytes for tensor in signature.inputs]
            is_shard = op == "all_gather" and len(sizes) == 1
            size_bytes = max(sizes) * ((len(group.ranks) or math.nan) if is_shard else 1)
        return Message(op or "other", size_bytes, group)

    rows = []  # when each was issued, its message, its entry, its operator and its issuer
    for entry, holder, shaped, issuer in zip(
        kernels.tolist(), described, sized, issuers, strict=True
    ):
        message = messages.of_entries.get(entry) or messages.of_operators.get(holder)
        message = complete(message, trace.names[trace.name[entry]], shaped)
        when_us = (trace.issued_us[entry], trace.start_us[entry])
        rows.append((when_us, message, entry, -1, issuer if issuer >= 0 else trace.operator[entry]))
    # A backend on the CPU runs what it is asked for in order, on threads of its own.
    asked: dict[str | None, deque[int]] = defaultdict(deque)
    on_gpu = set(issuers)
    on_cpu = np.flatnonzero((role == "worker") | (role == "issuer"))
    for index in on_cpu[np.argsort(operators.start_us[on_cpu], kind="stable")].tolist():
        name = names[operators.signature[index]]
        queue = asked[label("collectives", name)]
        if role[index] == "issuer":
            if index not in on_gpu:
                queue.append(index)
            continue
        issuer = queue.popleft() if queue else -1
        when_us = (operators.start_us[issuer if issuer >= 0 else index], operators.start_us[index])
        message = complete(messages.of_operators.get(index), name, index)
        rows.append((when_us, message, -1, index, issuer))
    rows.sort(key=lambda row: row[0])
    ops, groups, counts = Numbering(), Numbering(), Counter[Group | None]()
    ids = []
    for _, message, *links in rows:
        ids.append((ops[message.op], groups[message.group], counts[message.group], *links))
        counts[message.group] += 1
    op, group, sequence, entry_ids, operator, issuer_ids = np.array(ids, np.int64).reshape(-1, 6).T
    size_bytes = np.array([row[1].bytes for row in rows], float)
    return Collectives(
        list(ops), op, list(groups), group, sequence, size_bytes, entry_ids, operator, issuer_ids
    )


def _default_group(trace: GpuTrace, configs: list[dict[str, Any]]) -> Group:
    """Return the group of a collective that names none: all ranks, if no other group is in use."""
    sizes = {each.get("pg_size") for each in configs} - {1}
    is_clear = sizes <= {trace.world_size}
    return (_group("", "", trace.world_size) if is_clear else None) or Group("", ())
