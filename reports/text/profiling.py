"""Profiles, samples, bounds and comparisons as text."""

import shlex
from typing import TYPE_CHECKING

from ...fitting.commands.bounds import Bound, Score
from ...planners.analysis.comparison import Comparison
from ...profilers.live.sampler import Samples
from ..formatting import footer, indented, lines, paragraph, plural, sections, table, warnings
from .inspection import log_text, microseconds
from .serving import LIMITS

if TYPE_CHECKING:  # it needs torch
    from ...profilers.live.machine import Profile

_OPERATORS_SHOWN = 15


def samples_text(samples: Samples) -> str:
    parts = []
    for gpu in samples.gpus:
        throttled = ", ".join(f"{name} {share:.0%}" for name, share in gpu.throttled.items())
        parts += [log_text(gpu), f"Throttled by: {throttled or 'nothing'}."]
        parts += [f"Not given by this GPU: {', '.join(gpu.unsupported)}."] * bool(gpu.unsupported)
    status = f" The command's exit status was {samples.exit_status}." * bool(samples.exit_status)
    return sections(*parts, f"Driver {samples.driver}.{status}")


def profile_text(profile: "Profile") -> str:
    rates = profile.peaks | {f"{name}_copy_gb_s": x for name, x in profile.copies_gb_s.items()}
    rates |= {"launch_us": profile.launch_us, "drive_gb_s": profile.drive_gb_s or 0}
    left = f" Run it again for {profile.rows_left:,} more." * bool(profile.rows_left)
    return sections(
        f"{profile.device}, with torch {profile.torch_version}",
        table([], [(name, f"{rate:,.3g}") for name, rate in rates.items() if rate]),
        samples_text(profile.samples) if profile.samples else "",
        lines(
            f"{profile.out} has {plural(profile.rows, 'row')}.{left} Fit them with:",
            indented(f"roofcast calibrate {shlex.quote(profile.out)} --out calibration.json"),
            f"and then give --gpu {shlex.quote(profile.gpu)} --calibration calibration.json.",
        ),
        warnings(profile.warnings),
    )


def _scores(score: Score) -> dict[str, str]:
    forms = {"of the bound": "{:.0%}", "speed-up": "{:.2f}x", "SOL score": "{:.2f}"}
    values = (score.share_of_bound, score.speedup, score.sol_score)
    return {
        name: form.format(x) for (name, form), x in zip(forms.items(), values, strict=True) if x
    }


def bound_text(bound: Bound) -> str:
    interval = " to ".join(map(microseconds, (bound.estimated_us_low, bound.estimated_us_high)))
    facts = [
        ("bound, fused", f"{microseconds(bound.fused_us)}, by {LIMITS[bound.bound_by]}"),
        ("bound, unfused", microseconds(bound.unfused_us)),
        ("estimate", f"{microseconds(bound.estimated_us)} ({interval})"),
        ("power", f"{bound.power_w:,.0f} W, {bound.energy_j:.3g} J in all"),
        *_scores(bound).items(),
    ]
    if bound.geometric_mean_speedup:
        above = f"{bound.share_above_threshold:.0%} are above {bound.threshold:g}x"
        facts.append(("mean speed-up", f"{bound.geometric_mean_speedup:.2f}x, geometric; {above}"))
    shown = bound.operators[:_OPERATORS_SHOWN]
    scored = list(dict.fromkeys(name for each in shown for name in _scores(each)))
    rows = [
        (
            o.name,
            f"{o.calls:,g}",
            microseconds(o.bound_us),
            o.bound_by,
            microseconds(o.estimated_us),
            *(_scores(o).get(name, "-") for name in scored),
        )
        for o in shown
    ]
    hidden = len(bound.operators) - len(shown)
    return sections(
        f"{bound.flops:.3g} FLOPs and {bound.bytes_moved:.3g} bytes on {bound.gpu}",
        table([], facts, left=(0, 1)),
        table(["operator", "calls", "bound", "by", "estimate", *scored], rows, left=(0, 3)),
        paragraph(f"--json lists {hidden:,} more.") * bool(hidden),
        warnings(bound.warnings),
        footer(bound.record),
    )


def comparison_text(found: Comparison) -> str:
    def number(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    rows = [
        (
            f.name,
            number(f.measured),
            number(f.predicted),
            f"{number(f.low)} to {number(f.high)}",
            f"{f.measured / f.predicted:.2f}x" if f.predicted else "-",
            f.verdict,
        )
        for f in found.figures
    ]
    offer = found.calibrate_command and lines(
        "Fit to this run with:", indented(found.calibrate_command)
    )
    return sections(
        table(["", "measured", "predicted", "interval", "ratio", ""], rows, left=(0, 5)),
        "Every figure lies inside its interval." * found.agrees,
        *map(paragraph, found.causes),
        offer,
        warnings(found.warnings),
        footer(found.record),
    )
