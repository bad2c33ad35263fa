"""Runs a study's experiment. Nothing here sees what was published."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ...models.base.errors import InputError, nearest
from ...models.base.formula import Formula
from ...models.records.results import flatten
from ...models.scenarios.study import Experiment, Options

RunCommand = Callable[[str, Options], Mapping[str, Any]]
"""Runs a command with some options, and returns the JSON document of its result."""


@dataclass(frozen=True)
class Prediction:
    """A study's metric for one setup. `figures` has its ingredients, and whatever else it shows."""

    setup: Options
    predicted: float
    figures: dict[str, float]
    bound_by: str | None
    basis: str | None
    unchecked: list[str]
    warnings: list[str]


def predictions(experiment: Experiment, run: RunCommand) -> list[Prediction]:
    """Predicts the metric for each setup of an experiment."""
    return [predict(experiment, *pair, run) for pair in experiment.runs()]


def predict(
    experiment: Experiment, variant: Options, baseline: Options | None, run: RunCommand
) -> Prediction:
    """Runs a variant and its baseline, and evaluates the metric's formula on their results."""
    found: dict[str, Any] = {}
    for path, options in (("", variant), ("baseline", baseline)):
        if options is not None:
            found.update(flatten({**run(experiment.command, options), "given": options}, path))

    def figure(name: str) -> float:
        if isinstance(value := found.get(name), int | float):
            return float(value)
        side = "baseline." if name.startswith("baseline.") else ""
        if cause := found.get(f"{side}message"):
            raise InputError(f"the {'baseline' if side else 'variant'} has no answer. {cause}")
        numbers = [key for key, value in found.items() if isinstance(value, int | float)]
        raise InputError(
            f"the result has no number called {name}. The nearest are {nearest(name, numbers)}."
        )

    metric = Formula(experiment.figure)
    figures = {name: figure(name) for name in metric.names if "given." not in name}
    figures |= {label: Formula(text).value(figure) for label, text in experiment.shows.items()}
    unchecked = (found.get(f"{side}certainty.unchecked") or "" for side in ("", "baseline."))
    warnings = [found["warnings"]] if found.get("warnings") else []
    if found.get("fits") is False:
        warnings.append("It does not fit on this GPU.")
    return Prediction(
        setup={
            key: variant[key]
            for setup in experiment.setups
            for key in setup
            if key in variant and not isinstance(variant[key], dict | list)
        },
        predicted=metric.value(figure),
        figures=figures,
        bound_by=found.get("bound_by"),
        basis=found.get("certainty.basis"),
        unchecked=sorted({name for names in unchecked for name in names.split("; ") if name}),
        warnings=warnings,
    )
