"""Planning a training job."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Unpack

import roofcast
from roofcast._command import (
    Clouds,
    ModelOrConfig,
    Prices,
    Report,
    Sensitivity,
    Spot,
    TrainerConfigs,
    cloud_names,
    command,
    config_editor,
    configured,
    listed,
    output_file,
)
from roofcast._option_types import TrainOptions
from roofcast.models.base.errors import InputError
from roofcast.models.base.settings import Option, text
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
        "config",
        "gpu",
        "gpus",
        "seq_len",
        "global_batch",
        "method",
        "framework",
        "tokens",
        "dataset",
        "deadline",
        "cloud",
        "save",
    ),
)
def train(
    model: ModelOrConfig = None,
    *,
    config: TrainerConfigs = (),
    gpu: Annotated[
        StrPath | Sequence[StrPath],
        Option(
            "NAME",
            "A GPU type. Repeat it, say all, or leave it out to choose among the usual ones.",
            is_repeated=True,
        ),
    ] = (),
    try_lossy: Annotated[
        bool, Option(None, "If nothing else fits, try methods that change what is learned.")
    ] = False,
    sensitivity: Sensitivity = False,
    top: Annotated[int, Option("N", "How many options to list. Default: 3.", count)] = 3,
    cloud: Clouds = (),
    spot: Spot = False,
    prices: Prices = None,
    save: Annotated[StrPath | None, output_file("Write the best option's scenario.")] = None,
    report: Report = None,
    **options: Unpack[TrainOptions],
) -> "roofcast._types.TrainingPlan":
    """Which GPUs to train on, how many, and in which layout. What you do not give is searched.

    With one --gpu and --gpus, it lists the fastest layouts that fit. Otherwise it lists the
    cheapest runs of --tokens or --dataset, within any --deadline. With --cloud it rents whole
    instances. MODEL may be a scenario file or example:NAME, which the options override.

    In Python, the result's `options` is empty when nothing fits or ends in time, and its `changes`
    say what would.
    """
    from roofcast.planners.analysis.sensitivity import training_sensitivity
    from roofcast.planners.training.plan import plan_training

    gpu_names = [text("gpu", name) for name in listed(gpu)]
    is_a_choice = len(gpu_names) > 1 or "all" in gpu_names
    given: dict[str, object] = {**options}
    if gpu_names and not is_a_choice:
        given["gpu"] = gpu_names[0]
    read, own = None, {"model": model, **given}
    if model is not None and (path := scenario_path(model)):
        if config:
            raise InputError(f"{model} is a scenario, and --config describes a job too. Drop one.")
        values = read_training_scenario(path, given)
    else:
        given, read = configured("train", config, own)
        values = parse_training_options(given)
    if is_a_choice:  # A scenario's GPU gives way, and with it its price.
        values = {key: value for key, value in values.items() if key not in ("gpu", "price")}
    renting = prices, cloud_names(cloud), spot, gpu_names
    answer = plan_training(values, top, try_lossy, *renting)
    if read:
        from roofcast.planners.training.edits import with_diffs

        answer = with_diffs(
            answer,
            config_editor("train", config, own),
            lambda job: plan_training(parse_training_options(job), 1, False, *renting),
        )
    if sensitivity:
        with progress_bar() as progress:
            answer = training_sensitivity(answer, answer._values, try_lossy, progress)
    if save and answer.options:
        write_scenario(save, answer.options[0].scenario)
    return replace(answer, config=read)
