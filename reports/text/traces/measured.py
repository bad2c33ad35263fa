"""What a replayed trace measured, which no what-if changes, as text."""

import re
from itertools import groupby

from ....models.base.units import plural
from ....planners.diagnosis.results import DiagnosedTrace
from ...formatting import lines, microseconds, paragraph, sections, table
from ..inspection import kernels_table, operators_table, short_name

# The rows of each list, unless --top is given.
_KERNELS_SHOWN = 5
_OTHERS_SHOWN = 2
_CHAIN_WIDTH = 60  # characters


def measured_text(found: DiagnosedTrace) -> str:
    """Show how busy the GPUs were, and the lists of kernels, chains and operators."""
    kernels, others = (_KERNELS_SHOWN, _OTHERS_SHOWN) if found._is_brief else (None, None)
    chains = table(
        {
            "chain to fuse": f"{number}. {_chain_name(chain.kernels, found._is_brief)}",
            "repeats": chain.repeats,
            "launches saved": chain.launches_saved,
            "MB saved": chain.saved_bytes and f"{chain.saved_bytes / 1e6:,.1f}",
        }
        for number, chain in enumerate(found.diagnosis.chains[:others], 1)
    )
    return sections(
        lines(_usage(found), kernels_table(found.top_kernels[:kernels])),
        chains,
        operators_table(found.operators[:others]),
    )


def _chain_name(kernels: list[str], is_brief: bool) -> str:
    runs = ((name, len(list(run))) for name, run in groupby(kernels))
    name = ", ".join(_bare_name(name) + f" x {count}" * (count > 1) for name, count in runs)
    return f"{name[: _CHAIN_WIDTH - 3]}..." if is_brief and len(name) > _CHAIN_WIDTH else name


def _bare_name(kernel: str) -> str:
    """Shorten a kernel's name further, by its namespace, its templates and its arguments."""
    name = short_name(kernel, len(kernel) + _CHAIN_WIDTH).removeprefix("elementwise ")
    return short_name(re.split(r"[<(]", name)[0].rpartition("::")[2] or name)


def _usage(found: DiagnosedTrace) -> str:
    if not found.span_us:
        return ""
    gpus = found.gpu or "an unnamed GPU"
    copies = "1 copy" if found.copies == 1 else f"{found.copies:,} copies"
    work = f"{plural(found.kernels, 'kernel')} and {copies}"
    busy = f"{found.gpu_busy_us / found.span_us:.0%} of {microseconds(found.span_us / found.gpus)}"
    hidden = found.communication_us and (
        f"Collectives ran for {found.communication_us / found.span_us:.0%}, with other kernels "
        f"beside {found.overlapped_us / found.communication_us:.0%} of that."
    )
    if found.gpus > 1:
        return paragraph(
            f"As measured on {found.gpus} x {gpus}, {work} kept the mean GPU busy for {busy}.",
            hidden or None,
        )
    return paragraph(f"As measured on {gpus}, {work} kept it busy for {busy}.", hidden or None)
