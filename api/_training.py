"""Planning a training job."""

from typing import Any

from roofcast._reporting import reporting
from roofcast.models.base import units
from roofcast.models.base.settings import taking
from roofcast.models.files import StrPath, path_text
from roofcast.models.scenarios.examples import scenario_path
from roofcast.models.scenarios.options import TRAINING_GROUPS, TRAINING_SETTINGS, with_design
from roofcast.models.scenarios.paths import write_scenario
from roofcast.models.scenarios.training import parse_training_options, read_training_scenario
from roofcast.planners.analysis.sensitivity import training_sensitivity
from roofcast.planners.training.plan import plan_training
from roofcast.planners.training.results import TrainingPlan
from roofcast.reports.progress import progress_bar

_NOT_STORED = ("try_lossy", "sensitivity", "top", "prices", "save")


@taking(*TRAINING_GROUPS)
@reporting
def train(
    model: StrPath,
    *,
    gpu: StrPath | None = None,
    gpus: int | str | None = None,
    seq_len: int | str | None = None,
    micro_batch: int | None = None,
    method: str | None = None,
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    weight_dtype: str | None = None,
    try_lossy: bool = False,
    sensitivity: bool = False,
    top: int = 3,
    prices: StrPath | None = None,
    calibration: StrPath | None = None,
    save: StrPath | None = None,
    report: StrPath | None = None,
    **design: Any,
) -> TrainingPlan:
    """The fastest layouts that fit, each simulated. What you give is fixed, and the rest searched.

    `model` may be a scenario file or "example:NAME", which the other arguments override. `design`
    takes `global_batch` and the other options of docs/training.md. `options` is empty when nothing
    fits, and `changes` then says what would. `try_lossy` lets it change what is learned, if only
    that fits. `sensitivity` searches again with each of the GPU's roofs raised. `save` writes the
    first option's scenario to a file.
    """
    given = with_design(locals(), TRAINING_SETTINGS)
    options = {key: value for key, value in given.items() if key not in _NOT_STORED}
    if path := scenario_path(path_text(model)):
        values = read_training_scenario(path, options | {"model": None})
    else:
        values = parse_training_options(options)
    answer = plan_training(values, units.count("top", top), try_lossy, prices)
    if sensitivity:
        with progress_bar() as progress:
            answer = training_sensitivity(answer, values, try_lossy, progress)
    if save is not None and answer.options:
        write_scenario(save, answer.options[0].scenario)
    return answer
