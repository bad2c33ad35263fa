"""Chooses the operators that stand for kernels in a trace with no GPU work."""

import re

import numpy as np

from ....profilers.traces.gpu_trace import Ids, Numbering, Operators, take
from ....profilers.traces.kinds import HEAVY, KernelKind

# An operator of the dispatcher has a namespace, and Inductor's kernels are called fused.
_COMPUTES = re.compile(r"^(?!(torch::)?autograd::|profiler::|\w*c10d)(\w+::|\w*fused)")


def cpu_kernels(operators: Operators) -> Ids:
    """Return the outermost operators that do their work themselves.

    A wrapper, such as aten::linear, holds a heavy operator or spends most of its time in others.
    The rest of its time is the host's, as is that of views.
    """
    numbers = Numbering()
    name = np.array([numbers[each.name] for each in operators.signatures], int)[operators.signature]
    kind = operators.column("kind", np.int64)
    computes = np.array([bool(_COMPUTES.match(each)) for each in numbers], bool)[name]
    computes &= ~operators.is_annotation & ~operators.column("is_view", bool)
    computes &= kind != KernelKind.COLLECTIVE
    outer = take(operators.nearest(computes), operators.parent)
    inner = np.flatnonzero(computes & (outer >= 0))
    # The choice is made for each name, so that all its calls are treated alike.
    inner_us = np.bincount(name[outer[inner]], operators.duration_us[inner], len(numbers))
    works = (inner_us <= np.bincount(name, operators.duration_us, len(numbers)) / 2)[name]
    has_shape = operators.call == np.arange(len(name))
    works[outer[inner[has_shape[inner] & (kind[inner] == kind[outer[inner]])]]] = False
    works |= np.isfinite(operators.column("output_bytes")) & (kind != KernelKind.OTHER)
    holders = inner[np.isin(kind[inner], HEAVY)]
    while len(holders := np.setdiff1d(outer[holders], -1)):
        works[holders] = False
    works = computes & (works | has_shape)
    return np.flatnonzero(works & (take(operators.nearest(works), operators.parent) < 0))
