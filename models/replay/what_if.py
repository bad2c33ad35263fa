"""The options that ask what a recorded trace would do after a change. They combine freely."""

from collections.abc import Iterable, Mapping

from ..base.dtypes import DTYPES
from ..base.errors import InputError, check_range, flag
from ..base.settings import (
    OptionGroup,
    chosen,
    declared_options,
    freeform,
    path,
    ranged,
    text,
    toggle,
)
from ..base.units import count, number
from ..hardware.edits import Hardware

_DTYPES = tuple(name for name, dtype in DTYPES.items() if not dtype.ggml)
_NOT_OF_A_TRACE = ("scale_memory", "unified_memory", "split_gpu")


def _listed(given: object) -> list[object]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _chains(key: str, given: object) -> tuple[str, ...]:
    """Parse one chain or several. Python may give a chain's number as an int."""
    return tuple(text(key, str(each) if type(each) is int else each) for each in _listed(given))


def _speed_ups(key: str, given: object) -> tuple[tuple[str, float], ...]:
    """Parse NAME=X, a list of those, or a mapping from names to factors."""
    if isinstance(given, Mapping):
        given = [f"{name}={factor}" for name, factor in given.items()]
    found = []
    for each in _listed(given):
        name, _, factor = text(key, each).rpartition("=")  # a kernel's name may hold an = too
        if not name.strip():
            raise InputError(
                f"{flag(key)} {each} lacks a name or a factor. Write it like gemm=2, with a "
                "kernel's kind or a part of its name."
            )
        found.append((name.strip(), number(key, factor.lower().removesuffix("x"))))
        check_range(key, found[-1][1], 0.001, 10**6)
    return tuple(found)


class WhatIf(OptionGroup):
    """The changes to make to a trace before it is replayed."""

    title = "What-ifs on a trace"

    to_gpu: str | None = freeform(None, path, "NAME", "Replay the trace on this GPU.")
    to_dtype: str | None = chosen(None, _DTYPES, "Replay the trace in this precision.")
    scale_batch: float = ranged(1, number, "X", 0.001, 1000, "Multiply the batch by this.")
    traced_batch: int | None = ranged(
        None, count, "N", 1, 2**31, "The trace's own batch, if the one inferred is wrong."
    )
    cuda_graphs: bool = toggle(False, "Launch the work between synchronisations as one graph.")
    without_syncs: bool = toggle(False, "Let the host run ahead where it waits for the GPU.")
    pinned_copies: bool = toggle(False, "Copy from pinned memory, without blocking.")
    level_ranks: bool = toggle(False, "Make the slowest rank as fast as the others.")
    warmed_up: bool = toggle(False, "Leave out one-off work, such as loading kernels.")
    fuse: tuple[str, ...] = freeform(
        (),
        _chains,
        "CHAIN",
        "Fuse a chain: its number in the list, names in order such as add,gelu, or all. Repeat it.",
        is_repeated=True,
    )
    speed_up: tuple[tuple[str, float], ...] = freeform(
        (),
        _speed_ups,
        "NAME=X",
        "Make the kernels of this kind, or with this in their name, X times as fast. Repeat it.",
        is_repeated=True,
    )
    hardware: Hardware = Hardware()  # the host's speed, and edits to `to_gpu` or the traced GPU

    def check(self) -> None:
        self.require(("scale_batch",), "traced_batch")


WHAT_IF_OPTIONS = {
    key: option for key, option in declared_options(WhatIf).items() if key not in _NOT_OF_A_TRACE
}
