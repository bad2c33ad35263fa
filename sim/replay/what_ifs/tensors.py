"""Tells a trace's activations, which follow the batch, from its weights and other constants.

A trace records only shapes. So each is judged by the places in which it appears: the second
argument of a linear layer is a weight, the first is an activation, and the optimizer sees only
weights. A shape that is both is an activation, except after the backward pass.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from ....profilers.traces.gpu_trace import Flags, GpuTrace, Operators, Phase, Signature
from ....profilers.traces.kinds import KernelKind

Dims = tuple[int, ...]

_TAKES_WEIGHTS = re.compile(  # after its input
    r"aten::(linear|conv(_transpose)?\dd|_?convolution|(layer|batch|group|rms)_norm)$"
)
_RECURRENT = re.compile(r"rnn|lstm|gru")
_ON_WEIGHTS = re.compile(
    r"^Optimizer\.|AccumulateGrad|^aten::_(amp_)?foreach_|^torch(\.|::)distributed.*reducer|^FSDP::"
)
_AUTOGRAD = re.compile(r"autograd::|Backward\d*$")
_AGREEING_SHARE = 0.9  # of the time of the operators that show the batch


def _within(operators: Operators, pattern: re.Pattern[str]) -> Flags:
    return operators.nearest(operators.named(pattern.search)) >= 0


def is_recurrent(call: Signature) -> bool:
    """Tell whether an operator is a recurrent layer, on an input of [time, batch, features]."""
    is_layer = _RECURRENT.search(call.name) and not re.match(r"aten::(lstm|gru|rnn_)", call.name)
    return bool(is_layer and call.inputs and len(call.inputs[0].dims) == 3)


class Tensors:
    """What the shapes of one trace stand for."""

    def __init__(self, trace: GpuTrace, batch: int | None = None) -> None:
        operators = trace.operators
        phase = trace.phase_at(operators.start_us)
        is_update = _within(operators, _ON_WEIGHTS) | (phase == Phase.OPTIMIZER)
        is_forward = ~is_update & (phase != Phase.BACKWARD)
        size = len(operators.signatures)
        times_us = np.bincount(operators.signature, operators.duration_us * is_forward, size)
        forward = [(operators.signatures[i], float(times_us[i])) for i in np.flatnonzero(times_us)]
        forward = [(call, time_us) for call, time_us in forward if call.inputs]
        self.batch = batch or _batch(forward)

        updated = (operators.signatures[i] for i in np.unique(operators.signature[is_update]))
        self._weights = {each.dims for call in updated for each in call.inputs}
        self._weights |= {dims for call, _ in forward for dims in _weights(call)}
        self._weights |= {dims[::-1] for dims in self._weights if len(dims) == 2}
        seen = {dims for call, _ in forward for dims in _activations(call) if dims}
        # One that is broadcast over the batch, such as a table of positions, starts with a 1.
        seen = {dims for dims in seen if len(dims) < 3 or dims[0] > 1 or self.batch in dims[:2]}
        self._activations = seen | {(math.prod(dims[:-1]), dims[-1]) for dims in seen}
        self._rows = {dims[0] for dims in self._activations if len(dims) == 2}

        # Gradients are clipped and unscaled between autograd's last operator and the optimizer.
        is_like = [any(t.dims in self._weights for t in s.inputs) for s in operators.signatures]
        is_after = (phase == Phase.BACKWARD) & ~_within(operators, _AUTOGRAD)
        # The operators that work on weights or their gradients, whatever else has those shapes.
        self.updates = is_update | (is_after & np.array(is_like, bool)[operators.signature])

    def is_weight(self, dims: Dims) -> bool:
        """Tell whether only weights have this shape."""
        return dims in self._weights and dims not in self._activations

    def may_hold_batch(self, size: int) -> bool:
        """Tell whether a dimension could be the batch, or have it folded in."""
        return size % self.batch == 0 or size in self._rows

    def follows(self, dims: Dims) -> bool:
        """Tell whether a tensor grows with the batch."""
        if not dims or self.is_weight(dims):
            return False
        if dims in self._activations or (self.batch in dims[:2] and dims[0] > 1):
            return True
        if len(dims) == 2 and dims[0] == dims[1]:  # a mask of positions
            return dims[0] in self._rows
        return self.may_hold_batch(dims[0]) or (len(dims) == 2 and dims[1] in self._rows)

    def gemm_dimension(self, batch: int, m: int, n: int, k: int) -> str | None:
        """Return which size of a GEMM grows with the batch, if any."""
        if batch > 1:
            name, size = "batch", batch
        elif (k, n) in self._weights and not (self.is_weight((m, n)) and k in self._rows):
            name, size = "m", m
        elif self.is_weight((m, k)) and (m, n) not in self._weights:
            name, size = "n", n
        else:  # A weight's gradient sums over the batch.
            name, size = ("k", k) if (m, n) in self._weights else ("m", m)
        return name if self.may_hold_batch(size) else None


def _weights(call: Signature) -> list[Dims]:
    dims = [each.dims for each in call.inputs]
    if _TAKES_WEIGHTS.match(call.name):
        return dims[1:]
    if call.name == "aten::addmm":
        return dims[2:]
    if call.name == "aten::embedding":
        return dims[:1]
    if call.name == "aten::matmul" and len(dims[0]) > 2 == len(dims[-1]):
        return dims[1:]
    if is_recurrent(call):
        return dims[1:3]
    return []


def _activations(call: Signature) -> Iterator[Dims]:
    dims = [each.dims for each in call.inputs]
    if _TAKES_WEIGHTS.match(call.name) or call.kind == KernelKind.ATTENTION or is_recurrent(call):
        yield dims[0]
    if call.name == "aten::linear" and len(dims) > 1:
        yield dims[0][:-1] + dims[1][:1]
    elif call.name == "aten::addmm" and len(dims) > 2:
        yield from (dims[1], dims[1][:1] + dims[2][1:])
    elif call.kind == KernelKind.CONVOLUTION and call.output:
        yield call.output.dims


def _batch(forward: list[tuple[Signature, float]]) -> int:
    """Return the largest size that divides the leading dimension of nearly all heavy operators.

    Convolutions, attention and recurrent layers keep the batch apart, and so count first.
    """
    apart, folded = Counter[int](), Counter[int]()
    for call, time_us in forward:
        dims, weight = call.inputs[0].dims, math.ceil(time_us)
        if is_recurrent(call):
            apart[dims[1]] += weight
        elif (call.kind == KernelKind.CONVOLUTION and len(dims) > 2) or (
            call.kind == KernelKind.ATTENTION and len(dims) == 4
        ):
            apart[dims[0]] += weight
        elif call.name in ("aten::linear", "aten::bmm", "aten::layer_norm") and len(dims) > 1:
            folded[dims[0]] += weight
    sizes = apart or folded
    batch = counted = 0
    for size, weight in sizes.most_common():
        if counted < _AGREEING_SHARE * sizes.total():
            batch = math.gcd(batch, size)
        counted += weight
    return batch or 1
