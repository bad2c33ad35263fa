"""Planning a training job."""

from typing import Annotated, Unpack

import roofcast
from roofcast._command import (
    Clouds,
    Model,
    Prices,
    Report,
    Sensitivity,
    Spot,
    cloud_names,
    command,
    output_file,
)
from roofcast._option_types import TrainOptions
from roofcast.models.base.settings import Option
from roofcast.models.base.units import count
from roofcast.models.files import StrPath
from roofcast.models.scenarios.examples import scenario_path
from roofcast.models.scenarios.paths import write_scenario
from roofcast.models.scenarios.training import (
    TRAINING_OPTIONS,
    parse_training_options,
    read_training_scenario,
)
from roofcast.reports.progress import progress_bar


@command(
    TRAINING_OPTIONS,
    common=(
        "gpu",
        "gpus",
        "seq_len",
        "global_batch",
        "method",
        "framework",
        "tokens",
        "cloud",
        "save",
    ),
)
def train(
    model: Model,
    *,
    try_lossy: Annotated[
        bool, Option(None, "If nothing else fits, try methods that change what is learned.")
    ] = False,
    sensitivity: Sensitivity = False,
    top: Annotated[int, Option("N", "How many layouts to list. Default: 3.", count)] = 3,
    cloud: Clouds = (),
    spot: Spot = False,
    prices: Prices = None,
    save: Annotated[StrPath | None, output_file("Write the best layout's scenario.")] = None,
    report: Report = None,
    **options: Unpack[TrainOptions],
) -> "roofcast._types.TrainingPlan":
    """The fastest training layouts that fit. What you give is fixed, and the rest is searched.

    It needs --gpu, --gpus, --seq-len and --global-batch. With --cloud it rents the instances on
    which a step costs least, of any GPU unless you name one. MODEL may be a scenario file or
    example:NAME, which the options override.

    In Python, the result's `options` is empty when nothing fits, and its `changes` say what would.
    """
    from roofcast.planners.analysis.sensitivity import training_sensitivity
    from roofcast.planners.training.plan import plan_training

    if path := scenario_path(model):
        values = read_training_scenario(path, options)
    else:
        values = parse_training_options({"model": model, **options})
    answer = plan_training(values, top, try_lossy, prices, cloud_names(cloud), spot)
    if sensitivity:
        with progress_bar() as progress:
            answer = training_sensitivity(answer, answer._values, try_lossy, progress)
    if save and answer.options:
        write_scenario(save, answer.options[0].scenario)
    return answer
