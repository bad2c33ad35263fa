"""Divides a trace into steps and phases, by the marks that PyTorch and the engines leave in it."""

import itertools
import re
from functools import cache

import numpy as np

from ..tool_names import TOOL_NAMES
from .gpu_trace import Flags, GpuTrace, Ids, Operators, Phase, PhaseSpan, Step
from .kinds import KernelKind, label_of

_MODEL_KINDS = (KernelKind.GEMM, KernelKind.CONVOLUTION, KernelKind.ATTENTION)


def find_steps(trace: GpuTrace) -> tuple[list[Step], list[PhaseSpan]]:
    """Return the steps and their phases.

    Steps come from the first of these that the trace has: an engine's annotations, those of the
    profiler's schedule, an engine's Python function, or the optimizer's steps. A trace with none
    of them is one step.
    """
    tables = (trace, trace.calls, trace.operators)
    starts_us = np.concatenate([table.start_us for table in tables])
    if not len(starts_us):
        return [], []
    first_us = float(starts_us.min())
    last_us = float(np.concatenate([table.end_us for table in tables]).max())
    operators = trace.operators
    names = [each.name for each in operators.signatures]
    marks = np.array(list(map(cache(_mark), names)), str)[operators.signature]

    def marked(mark: str) -> list[Step]:
        index = _outermost(operators, marks == mark)
        labels = [names[signature] for signature in operators.signature[index]]
        rows = zip(labels, operators.start_us[index], operators.end_us[index], strict=True)
        return [
            Step(label, float(start_us), float(end_us), **_counts(label))
            for label, start_us, end_us in rows
        ]

    changes = _training_changes(operators, marks)
    if steps := marked("engine_step") or marked("profiler_step") or marked("step"):
        work_us = np.append(trace.issued_us, operators.start_us[~operators.is_annotation])
        if len(steps) > 1 and not (work_us >= steps[-1].start_us).any():
            steps.pop()  # the profiler begins a step just before it is stopped
        # What follows a mark, such as sampling, belongs to its step.
        ends_us = [*(step.start_us for step in steps[1:]), last_us]
        steps = [step._replace(end_us=end_us) for step, end_us in zip(steps, ends_us, strict=True)]
    else:
        cuts_us = [
            at_us
            for (_, before), (at_us, phase) in itertools.pairwise(changes)
            if (before, phase) == (Phase.OPTIMIZER, Phase.FORWARD)
        ]
        steps = [
            Step(f"step {number}" if cuts_us else "the whole trace", *span_us)
            for number, span_us in enumerate(itertools.pairwise([first_us, *cuts_us, last_us]), 1)
        ]
    return steps, _phases(steps, changes)


def _mark(name: str) -> str:
    if _engine_matches(name):
        return "engine_step"
    return label_of("marks", name) or label_of("python_functions", name) or ""


def _engine_matches(name: str) -> list[re.Match[str]]:
    matches = (re.match(pattern, name) for pattern in TOOL_NAMES["engine_steps"].values())
    return [found for found in matches if found]


def _counts(name: str) -> dict[str, int]:
    """Read the requests and tokens from an engine's annotation."""
    fields = (item for found in _engine_matches(name) for item in found.groupdict().items())
    return {key: int(text) for key, text in fields if text}


def _outermost(operators: Operators, chosen: Flags) -> Ids:
    """Return the chosen operators that start after all earlier ones have ended, in order."""
    index = np.flatnonzero(chosen)
    index = index[np.argsort(operators.start_us[index], kind="stable")]
    reached_us = np.maximum.accumulate(np.append(-np.inf, operators.end_us[index]))[:-1]
    middles_us = operators.start_us[index] + operators.duration_us[index] / 2
    return index[middles_us > reached_us]


def _training_changes(operators: Operators, marks: np.ndarray) -> list[tuple[float, Phase]]:
    """Return the moments at which training goes on to another phase."""
    phase = np.select(
        [marks == "backward", marks == "optimizer"], [Phase.BACKWARD, Phase.OPTIMIZER], Phase.OTHER
    )
    if not phase.any():
        return []
    is_forward = np.zeros(len(phase), bool)
    is_forward[operators.forward[operators.forward >= 0]] = True
    # Without links from the backward pass, a product or a convolution shows a forward pass.
    is_forward |= np.isin(operators.column("kind", int), _MODEL_KINDS)
    phase[is_forward & (phase == Phase.OTHER)] = Phase.FORWARD
    index = _outermost(operators, phase != Phase.OTHER)  # recomputation stays in the backward pass
    changes: list[tuple[float, Phase]] = []
    for place in np.flatnonzero(np.diff(phase[index], prepend=Phase.OTHER)).tolist():
        at_us = operators.start_us[index[place]]
        if place and phase[index[place - 1]] == Phase.OPTIMIZER:
            at_us = operators.end_us[index[place - 1]]  # loading a batch begins a forward pass
        changes.append((float(at_us), Phase(phase[index[place]])))
    return changes


def _phases(steps: list[Step], changes: list[tuple[float, Phase]]) -> list[PhaseSpan]:
    """Fill each step with phases."""
    times_us = np.array([at_us for at_us, _ in changes])
    spans = []
    for number, step in enumerate(steps):
        first, stop = np.searchsorted(times_us, (step.start_us, step.end_us))
        within = changes[first:stop]
        prefills = step.prefill_tokens or step.prefill_requests
        decodes = step.decode_tokens or step.decode_requests
        if prefills or decodes:
            phase = (
                Phase.MIXED if prefills and decodes else Phase.PREFILL if prefills else Phase.DECODE
            )
            within = []
        elif within and within[0][1] == Phase.FORWARD:
            phase = within.pop(0)[1]
        else:
            phase = changes[first - 1][1] if first else Phase.OTHER
            if phase == Phase.OPTIMIZER and not within:
                phase = Phase.OTHER
        # Nothing is left for a step's last moments to begin: the next step holds that pass.
        if len(within) > 1 and [each for _, each in within[-2:]] == [
            Phase.OPTIMIZER,
            Phase.FORWARD,
        ]:
            within.pop()
        starts = [(step.start_us, phase), *within]
        ends_us = [*(at_us for at_us, _ in within), step.end_us]
        spans += [
            PhaseSpan(each, number, start_us, end_us)
            for (start_us, each), end_us in zip(starts, ends_us, strict=True)
        ]
    return spans
