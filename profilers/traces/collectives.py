"""Finds a trace's collectives, with their sizes and process groups.

PyTorch describes a collective on its kernel, on the operator `record_param_comms`, or only by the
shapes of an annotation such as `nccl:all_reduce`, depending on its release and the backend.
"""

import math
import re
from collections import deque
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .gpu_trace import Collectives, GpuTrace, Group, Numbering, Operators, take
from .kinds import KernelKind, label_of
from .tensors import element_bytes

_LARGEST_GROUP = 2**20
_MOST_WAITING = 256  # requests that a CPU's backend has not begun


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
    roles = np.array([label_of("collective_roles", name) or "" for name in names], str)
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
            op
            or (signature and label_of("collectives", signature.name))
            or label_of("collectives", name)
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
    for index, issuer in _on_cpu(operators, role, set(issuers)):
        name = names[operators.signature[index]]
        when_us = (operators.start_us[issuer if issuer >= 0 else index], operators.start_us[index])
        message = complete(messages.of_operators.get(index), name, index)
        rows.append((when_us, message, -1, index, issuer))
    rows.sort(key=lambda row: row[0])
    ops, groups = Numbering(), Numbering()
    ids = [(ops[message.op], groups[message.group], *links) for _, message, *links in rows]
    op, group, entry_ids, operator, issuer_ids = np.array(ids, np.int64).reshape(-1, 5).T
    size_bytes = np.array([row[1].bytes for row in rows], float)
    return Collectives(
        list(ops), op, list(groups), group, size_bytes, entry_ids, operator, issuer_ids
    )


def _on_cpu(operators: Operators, role: np.ndarray, on_gpu: set[int]) -> Iterator[tuple[int, int]]:
    """Yield each range in which a CPU carries out a collective, and the operator that issued it.

    A backend's threads take the requests in order, but may begin them slightly out of order.
    """

    @cache
    def traits(signature: int) -> tuple[str | None, set[tuple[int, ...]]]:
        found = operators.signatures[signature]
        op = label_of("collectives", found.name)
        # Gloo reduces the whole buffer for a reduce-scatter.
        return "all_reduce" if op == "reduce_scatter" else op, {t.dims for t in found.inputs}

    waiting: deque[int] = deque(maxlen=_MOST_WAITING)
    chosen = np.flatnonzero(role != "")
    for index in chosen[np.argsort(operators.start_us[chosen], kind="stable")].tolist():
        if role[index] == "issuer":
            waiting.extend({index} - on_gpu)
            continue
        op, dims = traits(operators.signature[index])
        alike = [each for each in waiting if traits(operators.signature[each])[0] == op]
        sized = [each for each in alike if dims & traits(operators.signature[each])[1]]
        if (issuer := [*sized, *alike, -1][0]) >= 0:
            waiting.remove(issuer)
        yield index, issuer


def _default_group(trace: GpuTrace, configs: list[dict[str, Any]]) -> Group:
    """Return the group of a collective that names none: all ranks, if no other group is in use."""
    sizes = {each.get("pg_size") for each in configs} - {1}
    is_clear = sizes <= {trace.world_size}
    return (_group("", "", trace.world_size) if is_clear else None) or Group("", ())
