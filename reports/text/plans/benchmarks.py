"""The benchmarks that a plan advises: one that narrows it, and one that checks a deployment."""

import shlex
from pathlib import Path

from ....models.base.units import plural
from ....planners.serving.results import Measurement, Plan, PlanOption
from ...formatting import lines, milliseconds, paragraph, significant, titled
from .options import rate_text

_NOTABLE_GAIN = 1.03  # A benchmark is advised if it should raise the safe rate by this factor.


def measurement_text(plan: Plan) -> str:
    """Say what a benchmark would be worth and, if it is worth anything, how to run and use it."""
    best = plan.options[0]
    measurement = plan.measurement
    if best.task != "generate" or best.image_tokens:  # `calibrate` reads no such benchmark
        return ""
    if not (measurement and (worth := _worth(best, measurement))):
        return paragraph("Measuring a replica first is unlikely to change this answer.")
    measured = "one replica of each pool" if best.prefill_replicas else "one replica"
    minutes = plural(max(round(measurement.duration_s / 60), 1), "minute")
    scenario = plan._saved or "plan.toml"
    given = best._outlook.load.scenario.calibration
    own = "own-2.json" if Path(given or "").name == "own.json" else "own.json"
    files = [run.file for run in measurement.runs]
    commands = [
        *(run.command for run in measurement.runs),
        shlex.join(["roofcast", "calibrate", scenario, *files, "--out", own]),
        f"{plan._asked} --calibration {own}",
    ]
    target = "their router" if best.prefill_replicas else "that replica"
    saving = "" if plan._saved else f" Save this plan with --save {scenario}."
    aim = ""
    if not best.cautious:
        aim = f"to raise the chance from {best.confidence:g}% to {measurement.confidence:g}%, "
    title = f"Measure, then buy: {aim}{measured} for about {minutes} {worth}."
    intro = paragraph(f"{title}{saving} Against {target}, run:")
    return lines(intro, *(titled("", command) for command in commands))


def _worth(best: PlanOption, measurement: Measurement) -> str:
    """Say how near the benchmark would bring the safe figure to the likely one, if any nearer."""
    rate_per_s = measurement.safe_request_rate_per_s or 0
    if (
        after_per_s := measurement.safe_request_rate_after_per_s
    ) and best.middle_request_rate_per_s:
        likely_per_s = best.middle_request_rate_per_s
        if after_per_s < _NOTABLE_GAIN * rate_per_s:
            return ""
        span = f"{significant(rate_per_s)} to {rate_text(likely_per_s)} requests/s"
        return f"should settle {span} to within {max(1 - after_per_s / likely_per_s, 0.01):.0%}"
    safe, after, likely = measurement.safe_gpus, measurement.safe_gpus_after, best.middle_gpus
    is_same_price = best.cautious and best.middle_usd_per_hour == best.usd_per_hour
    if not (after and likely) or likely == safe or is_same_price:
        return ""
    unit, size = ("GPU", 1) if best.prefill_replicas else ("replica", best.tp * best.pp)
    if safe is None:
        return f"should make {plural(after // size, unit)} safe, where today no number is"
    if safe - likely <= size or after == safe:
        return f"may show that {plural((safe - 1) // size, unit)} will do"
    span = f"{likely // size} to {plural(safe // size, unit)}"
    return f"should settle {span} to within {max(after - likely, size) // size}"


def check_text(best: PlanOption, rank: str) -> str:
    """Introduce the benchmark's command, with what it should measure."""
    expected = " and ".join(
        f"{name} near {milliseconds(best.bench_expects[key])}"
        for name, key in (
            ("TTFT" if best.task == "generate" else "E2EL", "ttft_ms"),
            ("TPOT", "tpot_ms"),
        )
        if best.bench_expects[key] is not None
    )
    checked = "it through the router" if best.prefill_command else "one replica"
    load = ""
    if best.bench_load_share < 1:
        load = f", at {best.bench_load_share:.0%} of its load"
    elif best.bench_load_share > 1:
        load = f", at {best.bench_load_share:,.0f} times its load to save time"
    verdict = "It must meet the targets"
    if best.confidence < 50:
        verdict = "It is sure to meet the targets only if steps are quicker than they likely are"
    if not best.bench_meets_targets:
        verdict = "Its cold start and its lengths are not your traffic's, so ignore the targets"
    return f"Check {checked} with this{load}. {verdict}; expect a {rank} {expected}:"
