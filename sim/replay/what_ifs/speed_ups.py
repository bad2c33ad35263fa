"""Makes kernels faster, as a user names them."""

import numpy as np

from ....models.base.errors import InputError, nearest
from ....profilers.traces.gpu_trace import Flags, GpuTrace, Ids
from ....profilers.traces.kinds import KernelKind
from ..graph import TraceGraph
from .columns import kernel_kinds, looked_up

_KINDS = {kind.name.lower(): kind for kind in KernelKind}
_SUGGESTED_CHARACTERS = 60  # of a kernel's name


def sped_up(graph: TraceGraph, chosen: Flags, speed: float) -> TraceGraph:
    """Make the `chosen` nodes `speed` times as fast. At `math.inf` they take no time."""
    return graph.scaled(np.where(chosen, 1 / speed, 1.0))


def kernels_named(graph: TraceGraph, name: str, option: str) -> Flags:
    """Mark the kernels, copies and collectives that a name stands for, and refuse it if none."""
    return calls_named(graph, name, option) >= 0


def calls_named(graph: TraceGraph, name: str, option: str) -> Ids:
    """Number the work that a name stands for, and give the rest -1.

    The first of these that finds any holds: its kind; the whole name of an operator that it runs
    within; its own name; a part of that; a part of an operator's. The kernels of one call of a
    named operator have the same number.
    """
    wanted = name.lower()
    is_work = graph.is_work
    places = np.arange(len(graph))

    def among(names: list[str], whole: bool) -> Flags:
        short = _short(wanted)
        return np.array([_short(n) == short if whole else wanted in n.lower() for n in names], bool)

    def of_kind(_: bool) -> Ids:
        return np.where(kernel_kinds(graph) == _KINDS.get(wanted, -2), places, -1)

    def own(whole: bool) -> Ids:
        return np.where(among(graph.names, whole)[graph.name], places, -1)

    def within(whole: bool) -> Ids:
        def column(trace: GpuTrace) -> Ids:
            operators = trace.operators
            chosen = among([each.name for each in operators.signatures], whole)
            return operators.nearest(chosen[operators.signature])

        return looked_up(graph, graph.operator, column)

    for find, whole in (of_kind, True), (within, True), (own, True), (own, False), (within, False):
        if (found := np.where(is_work, find(whole), -1)).max(initial=-1) >= 0:
            return found
    kinds = [KernelKind(kind).name.lower() for kind in np.unique(kernel_kinds(graph)[is_work])]
    names = [graph.names[each] for each in np.unique(graph.name[is_work])]
    names = [each.removeprefix("void ")[:_SUGGESTED_CHARACTERS].lower() for each in names]
    raise InputError(
        f"{option} {name}: no kernel of the trace has that in its name. The nearest names are "
        f"{nearest(name, names)}. Use a part of a name, or one of the kinds {', '.join(kinds)}."
    )


def _short(name: str) -> str:
    """Return an operator's name as people say it: aten::add_ is add."""
    return name.lower().removeprefix("aten::").rstrip("_")
