"""Finds which of a GPU's limits an answer depends on most, by raising each in turn."""

from collections.abc import Callable
from dataclasses import replace

from ...models.base.progress import Progress, with_progress
from ...models.base.settings import build, with_options
from ...models.files import StrPath
from ...models.hardware.edits import SCALED_FIELDS, Hardware, RoofSensitivity
from ...models.scenarios.serving import Scenario
from ...models.training.defaults import Options
from ...sim.metrics.results import Simulation
from ...sim.metrics.summary import run_scenario
from ...sim.serving.steady import with_warm_up_of
from ..training.plan import plan_training
from ..training.results import TrainingPlan

_FACTOR = 1.25

Figures = dict[str, float | None]
"""The figures of an answer whose changes are reported. The first ranks the limits."""


def _sensitivities(
    hardware: Hardware, base: Figures, rerun: Callable[..., Figures], progress: Progress
) -> list[RoofSensitivity]:
    """Reruns the question with each limit raised. `rerun` takes one hardware option by keyword."""
    found = []
    for name in with_progress(list(SCALED_FIELDS), "Raising each roof", progress):
        key = "unified_memory" if name == "scale_memory" and hardware.unified_memory else name
        raised = rerun(**{key: getattr(hardware, key) * _FACTOR})
        changes = {k: (raised[k] or before) / before - 1 for k, before in base.items() if before}
        found.append(RoofSensitivity(name.removeprefix("scale_"), _FACTOR, changes))
    return sorted(found, key=lambda each: next(iter(each.changes.values())))


def serving_sensitivity(
    run: Simulation, scenario: Scenario, prices: StrPath | None, progress: Progress
) -> Simulation:
    """Adds the sensitivities to a simulation. Each rerun starts from the same warm-up."""
    scenario = replace(scenario, traffic=with_warm_up_of(scenario.traffic, run._details.run))

    def figures(result: Simulation) -> Figures:
        means = {key: getattr(result, key)["mean"] for key in ("e2e_s", "ttft_ms", "tpot_ms")}
        return means | {"output_tokens_per_s": result.output_tokens_per_s}

    def rerun(**edit: float) -> Figures:
        return figures(run_scenario(with_options(scenario, **edit), prices=prices))

    hardware = scenario.deployment.mechanisms.hardware
    return replace(run, sensitivity=_sensitivities(hardware, figures(run), rerun, progress))


def training_sensitivity(
    plan: TrainingPlan, values: Options, try_lossy: bool, progress: Progress
) -> TrainingPlan:
    """Adds the sensitivities to a training plan.

    Each rerun is a whole search, because more memory helps only through another layout.
    """
    if not plan.options:
        return plan

    def rerun(**edit: float) -> Figures:
        options = plan_training({**values, **edit}, 1, try_lossy, None).options
        return {"step_s": options[0].step_s if options else None}

    base: Figures = {"step_s": plan.options[0].step_s}
    return replace(plan, sensitivity=_sensitivities(build(Hardware, values), base, rerun, progress))
