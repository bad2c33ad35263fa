"""The results of `profile` and `bound` as text."""

import shlex
from typing import TYPE_CHECKING

from ...fitting.commands.bounds import Bound, Score
from ...models.base.units import plural
from ...profilers.live.sampler import Samples
from ..formatting import (
    lines,
    listing,
    microseconds,
    paragraph,
    report,
    sections,
    shares_text,
    significant,
    table,
    titled,
    warnings,
)
from .inspection import readings_table
from .terms import bottleneck, tiling_text

if TYPE_CHECKING:  # it needs torch
    from ...profilers.live.machine import Profile

_OPERATORS_SHOWN = 15


def samples_text(samples: Samples) -> str:
    """Show what each GPU did while a command ran."""
    parts = []
    for gpu in samples.gpus:
        parts += [readings_table(gpu), f"Throttled by: {shares_text(gpu.throttled) or 'nothing'}."]
        if gpu.unsupported:
            parts.append(f"Not given by this GPU: {', '.join(gpu.unsupported)}.")
    status = f"The command's exit status was {samples.exit_status}." if samples.exit_status else ""
    return sections(*parts, paragraph(f"Driver {samples.driver}.", status))


def profile_text(profile: "Profile") -> str:
    """Show the peak rates that this machine reached, and how to calibrate with its kernels."""
    rates = {
        **profile.peaks,
        **{f"{name}_copy_gb_s": rate for name, rate in profile.copies_gb_s.items()},
        "launch_us": profile.launch_us,
        "drive_gb_s": profile.drive_gb_s,
    }
    left = f" Run it again for {profile.rows_left:,} more." if profile.rows_left else ""
    return sections(
        f"{profile.device}, with torch {profile.torch_version}",
        listing((name, significant(rate)) for name, rate in rates.items() if rate),
        samples_text(profile.samples) if profile.samples else "",
        lines(
            titled(
                f"{profile.out} has {plural(profile.rows, 'row')}.{left} Fit them with:",
                f"roofcast calibrate {shlex.quote(profile.out)} --out calibration.json",
            ),
            f"and then give --gpu {shlex.quote(profile.gpu)} --calibration calibration.json.",
            f"For this host's CPU, give --host-speed {profile.host_speed:g} to each command, "
            "`calibrate` included.",
        ),
        warnings(profile.warnings),
    )


def bound_text(bound: Bound) -> str:
    """Show the speed of light of some operators, and how near any measured time comes to it."""
    interval = f"{microseconds(bound.estimated_us_low)} to {microseconds(bound.estimated_us_high)}"
    facts = {
        "bound, fused": f"{microseconds(bound.fused_us)}, by {bottleneck(bound.bound_by)}",
        "bound, unfused": microseconds(bound.unfused_us),
        "estimate": f"{microseconds(bound.estimated_us)} ({interval})",
        "power": f"{bound.power_w:,.0f} W, {bound.energy_j:.3g} J in all",
        **_scores(bound),
    }
    if bound.geometric_mean_speedup:
        above = f"{bound.share_above_threshold:.0%} are above {bound.threshold:g}x"
        facts["mean speed-up"] = f"{bound.geometric_mean_speedup:.2f}x, geometric; {above}"
    shown = bound.operators[:_OPERATORS_SHOWN]
    operators = table(
        {
            "operator": operator.name,
            "calls": f"{operator.calls:,g}",
            "bound": microseconds(operator.bound_us),
            "by": operator.bound_by,
            "estimate": microseconds(operator.estimated_us),
            "tile": operator.gemm_tile and tiling_text(operator.gemm_tile, operator.split_k),
            "waves": operator.waves and f"{operator.waves:,.2f}",
            **_scores(operator),
        }
        for operator in shown
    )
    hidden = len(bound.operators) - len(shown)
    return report(
        bound,
        f"{bound.flops:.3g} FLOPs and {bound.bytes_moved:.3g} bytes on {bound.gpu}",
        listing((label, text) for label, text in facts.items() if text),
        operators,
        f"--json lists {hidden:,} more." if hidden else "",
    )


def _scores(score: Score) -> dict[str, str | None]:
    """Only a measured time has scores, and only one with a baseline has the last two."""
    return {
        "of the bound": f"{score.share_of_bound:.0%}" if score.share_of_bound else None,
        "speed-up": f"{score.speedup:.2f}x" if score.speedup else None,
        "SOL score": f"{score.sol_score:.2f}" if score.sol_score else None,
    }
