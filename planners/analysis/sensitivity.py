"""Which of a GPU's numbers an answer depends on most."""

from collections.abc import Callable
from dataclasses import replace

from ...models.base.progress import Progress, with_progress
from ...models.base.settings import build
from ...models.files import StrPath
from ...models.hardware.edits import SCALED_FIELDS, Hardware, RoofSensitivity
from ...models.scenarios.serving import Scenario
from ...sim.metrics.results import Simulation
from ...sim.metrics.summary import run_scenario
from ...sim.serving.steady import with_warm_up_of
from ..space.search_space import with_group
from ..training.layouts import Options
from ..training.plan import plan_training
from ..training.results import TrainingPlan

_RAISE = 1.25

Figures = dict[str, float | None]


def _ranked(
    hardware: Hardware, own: Figures, rerun: Callable[[dict[str, float]], Figures], bar: Progress
) -> list[RoofSensitivity]:
    """By the change in the first figure."""
    roofs = []
    for roof in with_progress(list(SCALED_FIELDS), "Raising each roof", bar):
        is_unified = roof == "scale_memory" and hardware.unified_memory
        key = "unified_memory" if is_unified else roof
        other = rerun({key: getattr(hardware, key) * _RAISE})
        changes = {k: (other[k] or before) / before - 1 for k, before in own.items() if before}
        roofs.append(RoofSensitivity(roof.removeprefix("scale_"), _RAISE, changes))
    return sorted(roofs, key=lambda roof: next(iter(roof.changes.values())))


def serving_sensitivity(
    run: Simulation, scenario: Scenario, prices: StrPath | None, progress: Progress
) -> Simulation:
    def figures(each: Simulation) -> Figures:
        means = {key: getattr(each, key)["mean"] for key in ("e2e_s", "ttft_ms", "tpot_ms")}
        return means | {"output_tokens_per_s": each.output_tokens_per_s}

    traffic = with_warm_up_of(
        scenario.traffic, run._details.run
    )  # the same requests, where they settle

    def rerun(edit: dict[str, float]) -> Figures:
        deployment = with_group(scenario.deployment, "hardware", **edit)
        return figures(
            run_scenario(replace(scenario, deployment=deployment, traffic=traffic), prices=prices)
        )

    hardware = scenario.deployment.mechanisms.hardware
    return replace(run, sensitivity=_ranked(hardware, figures(run), rerun, progress))


def training_sensitivity(
    plan: TrainingPlan, values: Options, try_lossy: bool, progress: Progress
) -> TrainingPlan:
    """Each is searched again, since more memory helps only through another layout."""

    def figures(each: TrainingPlan) -> Figures:
        return {"step_s": next((option.step_s for option in each.options), None)}

    def rerun(edit: dict[str, float]) -> Figures:
        return figures(plan_training({**values, **edit}, 1, try_lossy, None))

    if not plan.options:
        return plan
    return replace(
        plan, sensitivity=_ranked(build(Hardware, values), figures(plan), rerun, progress)
    )
