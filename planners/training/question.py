"""What `train` is asked, checked, with the model, the prices and the calibration loaded."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...estimators.training.step_builder import StepPlanner
from ...models.base.errors import InputError, check_range
from ...models.base.settings import build
from ...models.base.units import MOST_TOKENS
from ...models.checkpoints.catalogue import load_model
from ...models.datasets.batches import Batches, batches_of
from ...models.files import StrPath
from ...models.hardware.devices import catalogue, load_device
from ...models.hardware.price_lists import PriceList
from ...models.llm.architecture import Architecture
from ...models.records.calibration import load_calibration
from ...models.training.campaign import Campaign
from ...models.training.cluster import MAX_GPUS
from ...models.training.defaults import Options, framework_warnings, model_ranks
from ...models.training.job import MAX_MICRO_BATCH, Training
from ...models.training.rollout import Rollout, rollout_of
from ...models.training.stages import check_stages
from .search import Search, as_flags

_MAX_USUAL_STEP_TOKENS = 2**28  # beyond this, --global-batch was probably given in tokens
# What is assumed if the user does not say.
_USUAL_CONTEXT = 2048
_USUAL_GLOBAL_BATCH = 64
_MAX_USUAL_STEPS = 500_000  # a longer run gets a larger batch
_PRICED_TOKENS = 10**6
_OF_A_DATASET = ("dataset", "epochs", "packing", "pad_to_seq_len")


class Question(NamedTuple):
    """All that the searches for one answer share."""

    values: Options  # with the sizes that were assumed
    gpu_names: list[str]  # the types to choose among
    are_gpus_named: bool  # by the user
    planner: StepPlanner  # It has the model and the calibration.
    campaign: Campaign  # It has a budget or tokens: the user's, the data set's, or a million.
    batches: Batches | None
    price_list: PriceList
    warnings: list[str]

    def search(self, values: Options) -> Search:
        """Return the search for layouts on the GPUs that `values` name."""
        if values.get("objective") == "grpo":
            from .rollouts.search import RolloutSearch  # It loads the serving simulator.

            return RolloutSearch(self.planner, values)
        search = Search(self.planner, values)
        search.batches = self.batches
        return search

    @property
    def is_one_cluster(self) -> bool:
        """Whether both the type of GPU and their number are given."""
        return "gpu" in self.values and "gpus" in self.values

    @property
    def has_run(self) -> bool:
        """Whether the user said how much to train."""
        return not self.values.keys().isdisjoint(("tokens", "dataset", "budget_usd"))

    def batch_tokens(self, job: Training) -> float:
        """Return the mean tokens of a whole batch, without padding."""
        each = self.batches.sequence_tokens if self.batches else job.example_sequences * job.context
        return (job.global_batch or 0) * each

    def step_tokens(self, job: Training) -> float:
        """Return those of a mean step, since an epoch's last batch may be short."""
        if self.batches:
            return self.batches.tokens / self.batches.steps(job.global_batch or 1)
        return self.batch_tokens(job)


def read_question(
    values: Options,
    prices: StrPath | None,
    clouds: Sequence[str] = (),
    spot: bool = False,
    gpu_names: Sequence[str] = (),
) -> Question:
    """Load what the parsed options name, or refuse them. `gpu_names` are for a choice of GPUs."""
    named = [values["gpu"]] if "gpu" in values else list(gpu_names)
    own = (name for name in (*named, values.get("other_gpu")) if name not in (None, "all"))
    price_list = PriceList(prices, tuple(load_device(name).id for name in own), clouds, spot)
    _check_sizes(values)
    model = load_model(values["model"])
    build(Campaign, values)
    planner = StepPlanner(model, load_calibration(values.get("calibration")))
    warnings: list[str] = []
    if batches := batches_of(model, values):
        values = {**batches.implied, **values, "context": batches.context}
        warnings += batches.warnings()
    if assumed := _assumed_sizes(model, values):
        values = {**values, **assumed}
        warnings.append(
            f"This is for an assumed {as_flags(assumed)}. Give your own, as both memory and time "
            "depend on it."
        )
    job = build(Training, {**values, "virtual_stages": 1, "stage_layers": ()})
    check_stages(model, job)
    rollout_of(values, job)  # refuses its options in any other job than GRPO
    warnings += [*_warnings(model, values), *framework_warnings(values), *price_list.notes]
    names = _gpu_names(named, price_list)
    return Question(
        values,
        names,
        bool(named),
        planner,
        _campaign(values, batches),
        batches,
        price_list,
        warnings,
    )


def _check_sizes(values: Options) -> None:
    """Refuse a size on which the search would not end."""
    check_range("seq_len", values.get("context"), 1, MOST_TOKENS)
    check_range("micro_batch", values.get("batch"), 1, MAX_MICRO_BATCH)
    check_range("gpus", values.get("gpus"), 1, MAX_GPUS)
    for key in ("virtual_stages", "tp", "pp", "cp"):
        check_range(key, values.get(key), 1, 1024)
    check_range("accumulation_steps", values.get("accumulation_steps"), 1, 10**6)
    if "accumulation_steps" in values and "batch" not in values:
        raise InputError("--accumulation-steps counts micro-batches. Add --micro-batch.")
    if values.get("other_gpus") and not values.keys() >= {"gpu", "gpus"}:
        raise InputError("--other-gpus describes one cluster. Give one --gpu, and --gpus.")


def _gpu_names(named: list[str], price_list: PriceList) -> list[str]:
    """Return the GPUs to choose among: by default the clouds', or else the usual choices."""
    usual = price_list.gpus or [each.id for each in catalogue().values() if each.plan_default]
    every = price_list.gpus or list(catalogue())
    names = [each for name in named or usual for each in (every if name == "all" else [name])]
    return list({load_device(name): name for name in names}.values())


def _assumed_sizes(model: Architecture, values: Options) -> Options:
    """Return a usual length and batch, where they are not given. The batch divides the GPUs."""
    context = values.get("context") or min(_USUAL_CONTEXT, model.context or _USUAL_CONTEXT)
    sequences = _USUAL_GLOBAL_BATCH
    while values.get("tokens", 0) > _MAX_USUAL_STEPS * sequences * context:
        sequences *= 2
    ranks = values.get("dp") or max(values.get("gpus", 1) // model_ranks(values), 1)
    multiple = ranks * values.get("batch", 1) * values.get("pp", 1)
    if values.get("objective") == "grpo":
        multiple = math.lcm(multiple, build(Rollout, values).num_generations)
    usual = {"context": context, "global_batch": math.ceil(sequences / multiple) * multiple}
    if "accumulation_steps" in values:  # The batch then follows from the number of GPUs.
        del usual["global_batch"]
    return {key: value for key, value in usual.items() if key not in values}


def _campaign(values: Options, batches: Batches | None) -> Campaign:
    """Return the run that the options are priced for, with a data set as its tokens."""
    run = {key: value for key, value in values.items() if key not in _OF_A_DATASET}
    if "budget_usd" not in run:
        run.setdefault("tokens", max(batches.tokens, 1) if batches else _PRICED_TOKENS)
    return build(Campaign, run)


def _warnings(model: Architecture, values: Options) -> list[str]:
    warnings = list(model.caveats)
    context = values["context"]
    if model.context and context > model.context:
        warnings.append(f"{context:,} tokens exceed the model's context of {model.context:,}.")
    if (step_tokens := values.get("global_batch", 0) * context) > _MAX_USUAL_STEP_TOKENS:
        warnings.append(f"--global-batch counts sequences, so a step has {step_tokens:,} tokens.")
    if "expert_imbalance" in values and not model.experts:
        warnings.append(f"{model.name} has no experts, so --expert-imbalance does nothing.")
    return warnings
