"""What `train` is asked, checked, with the model, the prices and the calibration loaded."""

from collections.abc import Sequence
from typing import NamedTuple

from ...estimators.training.step_builder import StepPlanner
from ...models.base.errors import InputError, check_range, flag
from ...models.base.settings import build
from ...models.base.units import MOST_TOKENS
from ...models.checkpoints.catalogue import load_model
from ...models.files import StrPath
from ...models.hardware.devices import load_device
from ...models.hardware.price_lists import PriceList
from ...models.llm.architecture import Architecture
from ...models.records.calibration import load_calibration
from ...models.training.campaign import Campaign
from ...models.training.cluster import MAX_GPUS
from ...models.training.defaults import Options, framework_warnings
from ...models.training.job import MAX_MICRO_BATCH, Training
from ...models.training.stages import check_stages
from .search import Search, as_arguments

_MAX_USUAL_STEP_TOKENS = 2**28  # beyond this, --global-batch was probably given in tokens


class Question(NamedTuple):
    """All that the searches for one answer share."""

    values: Options
    planner: StepPlanner  # It has the model and the calibration.
    campaign: Campaign
    price_list: PriceList
    warnings: list[str]

    def search(self, values: Options) -> Search:
        """Return the search for layouts on the GPUs that `values` name."""
        return Search(self.planner, values)


def read_question(
    values: Options, prices: StrPath | None, clouds: Sequence[str], spot: bool
) -> Question:
    """Load what the parsed options name, or refuse them."""
    own_devices = tuple(
        load_device(values[key]).id for key in ("gpu", "other_gpu") if key in values
    )
    price_list = PriceList(prices, own_devices, clouds, spot)
    _check_question(values, bool(price_list.instances))
    model = load_model(values["model"])
    campaign = build(Campaign, values)
    planner = StepPlanner(model, load_calibration(values.get("calibration")))
    check_stages(model, build(Training, {**values, "virtual_stages": 1, "stage_layers": ()}))
    warnings = [*_warnings(model, values), *framework_warnings(values), *price_list.notes]
    return Question(values, planner, campaign, price_list, warnings)


def _check_question(values: Options, has_instances: bool) -> None:
    """Refuse a question that lacks a size, or has one on which the search would not end."""
    arguments = as_arguments(values)
    for key in ("gpu", "gpus", "seq_len", "global_batch"):
        if key not in arguments and not (key == "gpu" and has_instances):
            raise InputError(
                f"{flag(key)} is not given. Add --gpu, --gpus, --seq-len and --global-batch."
            )
    check_range("seq_len", values["context"], 1, MOST_TOKENS)
    check_range("micro_batch", values.get("batch"), 1, MAX_MICRO_BATCH)
    check_range("gpus", values["gpus"], 1, MAX_GPUS)
    check_range("virtual_stages", values.get("virtual_stages"), 1, 1024)


def _warnings(model: Architecture, values: Options) -> list[str]:
    warnings = list(model.caveats)
    context = values["context"]
    if model.context and context > model.context:
        warnings.append(f"{context:,} tokens exceed the model's context of {model.context:,}.")
    if (step_tokens := values["global_batch"] * context) > _MAX_USUAL_STEP_TOKENS:
        warnings.append(f"--global-batch counts sequences, so a step has {step_tokens:,} tokens.")
    if "expert_imbalance" in values and not model.experts:
        warnings.append(f"{model.name} has no experts, so --expert-imbalance does nothing.")
    return warnings
