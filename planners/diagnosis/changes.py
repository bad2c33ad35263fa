"""Tries the changes that could shorten a replay, and keeps those that are worth most."""

import math
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ...models.base.dtypes import DTYPES
from ...models.base.errors import InputError, flag
from ...models.base.settings import with_options
from ...models.hardware.devices import Device
from ...models.replay.what_if import WhatIf
from ...profilers.traces import kinds
from ...profilers.traces.gpu_trace import Flags, GpuTrace, Phase
from ...profilers.traces.kinds import HEAVY, KernelKind
from ...sim.replay.graph import NodeKind, TraceGraph
from ...sim.replay.what_ifs.columns import kernel_kinds, looked_up
from ...sim.replay.what_ifs.speed_ups import kernels_named
from ...sim.replay.what_ifs.stalls import slowest_rank
from . import remedies
from .host import host_shares, loading_share
from .limits import Limits
from .path import Path
from .remedies import Remedy
from .results import Change, RankWait, Stall
from .stalls import PAGEABLE_COPY, SYNCHRONISATION
from .trials import gain_us

_SHOWN = 3
LEAST_GAIN = 0.01  # of the span
_REACHED_SHARE = 0.75  # of the datasheet's peaks, by a well-tuned kernel
_LEAST_SPEED_UP = 1.2
_KERNELS_CONSIDERED = 5
_TICK_US = 1e-6  # of the replay's clock
_COMPILED_SHARE = 0.25  # of the light kernels, from which the model counts as compiled
_WHOLE_NAME = 48  # characters, up to which a kernel is named in full
_LOADING_SHARE = 0.1  # of the traced time, from which the DataLoader is named
_NAMED_SHARE = 0.05  # of the host's time, from which an operator is named
_COMPILED = re.compile(r"CompiledF|Torch-Compiled Region|^triton_\w+_fused")
_UNKNOWN_ROOM = "; the trace does not show how much room there is"
_WORD = re.compile(r"[A-Za-z_]\w{3,47}")


class Evidence(NamedTuple):
    """What is known of the replay that the changes are to shorten."""

    what_if: WhatIf
    path: Path
    limits: Limits
    device: Device | None
    stalls: list[Stall]
    ranks: list[RankWait]


class _Idea(NamedTuple):
    remedy: Remedy
    options: dict[str, Any]  # of `WhatIf`
    most_us: float  # that it could gain
    facts: dict[str, Any] | None = None  # for the remedy's braces


def best_changes(
    evidence: Evidence, graph_of: Callable[[WhatIf], TraceGraph], asked: WhatIf
) -> list[Change]:
    """Replay each idea alone on top of the evidence. Options are given beyond the `asked` ones."""
    kernels = _faster_kernels(evidence)
    changes = _best(_SHOWN, [*_ideas(evidence), *kernels[:1]], evidence, graph_of, asked)
    # Further kernels only fill up the list, since nobody may have faster ones.
    if len(changes) < _SHOWN:
        changes += _best(_SHOWN - len(changes), kernels[1:], evidence, graph_of, asked)
    return sorted(changes, key=lambda each: -each.gain_us)


def _best(
    count: int,
    ideas: Iterable[_Idea],
    evidence: Evidence,
    graph_of: Callable[[WhatIf], TraceGraph],
    asked: WhatIf,
) -> list[Change]:
    """Stop replaying ideas once none that is left could be among the `count` best."""
    path = evidence.path
    is_engine = np.isin(path.graph.phase, (Phase.PREFILL, Phase.DECODE, Phase.MIXED)).any()
    found: list[Change] = []
    for remedy, options, most_us, facts in sorted(ideas, key=lambda idea: -idea.most_us):
        least_us = found[-1].gain_us if len(found) == count else LEAST_GAIN * path.span_us
        if most_us <= least_us:
            break
        with suppress(InputError):  # such as for a chain that the trace lacks
            tried = with_options(evidence.what_if, **options)
            if (saved_us := gain_us(path, graph_of(tried))) > least_us:
                how = (is_engine and remedy.in_engine) or remedy.in_pytorch
                name, how = (text.format(**facts or {}) for text in (remedy.name, how))
                speedup = path.span_us / max(path.span_us - saved_us, _TICK_US)
                found.append(Change(name, how, options_text(tried, asked), saved_us, speedup))
                found = sorted(found, key=lambda each: -each.gain_us)[:count]
    return found


def options_text(what_if: WhatIf, beyond: WhatIf | None = None) -> str:
    """Return a what-if as options of the command line, less those that are also in `beyond`."""
    known = beyond.given() if beyond else {}
    words = []
    for key, value in what_if.given().items():
        if value == known.get(key):
            continue
        for each in value[len(known.get(key, ())) :] if isinstance(value, tuple) else [value]:
            words += [flag(key)] if each is True else [flag(key), _value_text(each)]
    return shlex.join(words)


def _value_text(value: object) -> str:
    if isinstance(value, tuple):
        return "=".join(map(_value_text, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


def _ideas(evidence: Evidence) -> Iterator[_Idea]:
    """Yield what has not been done and can be, apart from making single kernels faster."""
    what_if, path, _, _, stalls, ranks = evidence
    graph, whole = path.graph, path.whole()
    # Removing a wait or a launch also closes the gaps on the GPU, which count with its work.
    hosts_us = whole.time_us - path.time_us(graph.is_work & (graph.kind != NodeKind.COPY))
    if graph.is_on_gpu.any() and not what_if.cuda_graphs:
        yield _Idea(remedies.CUDA_GRAPHS, {"cuda_graphs": True}, hosts_us)
    yield _faster_host(evidence, whole.host_us / 2)
    for kind, remedy, key in (
        (SYNCHRONISATION, remedies.SYNCS, "without_syncs"),
        (PAGEABLE_COPY, remedies.PINNED, "pinned_copies"),
    ):
        if any(stall.kind == kind for stall in stalls):
            yield _Idea(remedy, {key: True}, hosts_us)
    kind_of = kernel_kinds(graph)
    if not what_if.fuse:
        is_compiled = _is_compiled(graph, kind_of == KernelKind.ROWWISE)
        remedy, chain = (remedies.CHAIN, "1") if is_compiled else (remedies.COMPILE, "all")
        yield _Idea(
            remedy, {"fuse": (chain,)}, hosts_us + path.time_us(kind_of == KernelKind.ROWWISE)
        )
    if ranks and not what_if.level_ranks:
        late = max(ranks, key=lambda each: each.delaying_us)
        is_slowest = late is ranks[slowest_rank(path.schedule)]
        if is_slowest and late.delaying_us > LEAST_GAIN * path.span_us:
            facts = {"rank": late.rank}
            yield _Idea(remedies.LEVEL_RANKS, {"level_ranks": True}, path.span_us, facts)
    if "collective" not in dict(what_if.speed_up):
        speed_up = (*what_if.speed_up, ("collective", 2.0))
        yield _Idea(remedies.COLLECTIVES, {"speed_up": speed_up}, whole.communication_us / 2)
    if dtype := _lower_precision(evidence):
        yield _Idea(remedies.PRECISIONS[dtype], {"to_dtype": dtype}, path.time_us(graph.is_work))


def _is_compiled(graph: TraceGraph, is_light: Flags) -> bool:
    def is_within(trace: GpuTrace) -> Flags:
        return trace.operators.nearest(trace.operators.named(_COMPILED.search)) >= 0

    is_made = np.array([bool(_COMPILED.search(name)) for name in graph.names], bool)[graph.name]
    is_made |= looked_up(graph, graph.operator, is_within, False)
    return bool((is_made & is_light).sum() > _COMPILED_SHARE * is_light.sum())


def _faster_host(evidence: Evidence, most_us: float) -> _Idea:
    """Halve the host's time, with the remedy for where that time goes."""
    loading = max(map(loading_share, evidence.path.graph.traces))
    shares = host_shares(evidence.path)
    inside = min(sum(share for _, share in shares), 1)
    named = [
        f"{name[:_WHOLE_NAME]} {share:.0%}" for name, share in shares[:2] if share > _NAMED_SHARE
    ]
    facts = {"loading": loading, "inside": inside, "between": 1 - inside}
    remedy = remedies.OPERATORS if inside > 0.5 else remedies.PYTHON if shares else remedies.HOST
    return _Idea(
        remedies.DATA_LOADER if loading > _LOADING_SHARE else remedy,
        {"host_speed": 2.0 * (evidence.what_if.hardware.host_speed or 1)},
        most_us,
        facts | {"named": f" ({', '.join(named)})" * bool(named)},
    )


def _lower_precision(evidence: Evidence) -> str | None:
    """Return the next type below that of most of the products' time, if the GPU has it."""
    graph, device = evidence.path.graph, evidence.device
    if not device or evidence.what_if.to_dtype:
        return None
    dtype = looked_up(graph, graph.entry, lambda trace: trace.dtype)
    is_typed = np.isin(kernel_kinds(graph), HEAVY) & (dtype >= 0)
    if not is_typed.any():
        return None
    usual = kinds.DTYPES[np.bincount(dtype[is_typed], graph.duration_us[is_typed]).argmax()]
    if usual == "fp32" and device.flops_per_s("tf32") > device.flops_per_s("fp32"):
        return "tf32"
    lower = {32: ("bf16", "fp16"), 16: ("fp8",)}.get(int(DTYPES[usual].bits), ())
    return next(filter(device.computes_in, lower), None)


def _faster_kernels(evidence: Evidence) -> list[_Idea]:
    """Return the kernels with most to gain, made at most twice as fast and kept under their roofs.

    A library's products are near their roofs unless their shapes show otherwise.
    """
    what_if, path, graph = evidence.what_if, evidence.path, evidence.path.graph
    kind = kernel_kinds(graph)
    is_product = np.isin(kind, (KernelKind.GEMM, KernelKind.CONVOLUTION))
    is_open = graph.kind == NodeKind.KERNEL
    is_open &= np.isfinite(evidence.limits.least_us) | ~is_product
    is_open &= ~np.isin(kind, [KernelKind[name.upper()] for name in remedies.KINDS])
    on_path_us = np.bincount(graph.name[path.nodes], path.own_us * is_open[path.nodes], 1)
    names = [name for name in remedies.KINDS if (kind == KernelKind[name.upper()]).any()]
    names += [
        _telling_word(graph, graph.names[index])
        for index in np.argsort(-on_path_us)[:_KERNELS_CONSIDERED]
        if on_path_us[index] > 2 * LEAST_GAIN * path.span_us
    ]
    ideas = []
    for name in dict.fromkeys(names):
        chosen = kernels_named(graph, name, "--speed-up")
        least_us, times_us = evidence.limits.least_us[chosen], graph.duration_us[chosen]
        is_known = np.isfinite(least_us)
        speed, room = 1.0 if is_product[chosen].any() else 2.0, _UNKNOWN_ROOM
        if times_us[is_known].sum() > times_us.sum() / 2:
            reached = least_us[is_known].sum() / times_us[is_known].sum()
            speed = math.floor(10 * _REACHED_SHARE / max(reached, _REACHED_SHARE / 2)) / 10
            room = f", at {reached:.0%} of the roofline"
        if speed >= _LEAST_SPEED_UP and name not in dict(what_if.speed_up):
            own_us = path.time_us(chosen)
            facts = {"name": name, "speed": speed, "share": own_us / path.span_us, "room": room}
            options = {"speed_up": (*what_if.speed_up, (name, speed))}
            remedy = remedies.KINDS.get(name, remedies.KERNEL)
            ideas.append(_Idea(remedy, options, own_us * (1 - 1 / speed), facts))
    return sorted(ideas, key=lambda idea: -idea.most_us)


def _telling_word(graph: TraceGraph, kernel: str) -> str:
    """Return a short name, or else the first of the words in it that fewest others have."""
    words = _WORD.findall(kernel)
    if len(kernel) <= _WHOLE_NAME or not words:
        return kernel
    counts = {word: sum(word in name for name in graph.names) for word in set(words[:50])}
    return str(min(words[:50], key=counts.__getitem__))
