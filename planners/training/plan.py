"""How to train a model on these GPUs; or else what must change."""

from dataclasses import asdict

from ...estimators.training.step_builder import StepPlanner
from ...models.base.errors import InputError, check_range
from ...models.base.settings import build
from ...models.base.units import MOST_TOKENS, duration
from ...models.checkpoints.catalogue import load_model
from ...models.files import StrPath
from ...models.hardware.prices import PriceList
from ...models.llm.architecture import Architecture
from ...models.records.calibration import load_calibration
from ...models.records.results import make_record
from ...models.scenarios.training import training_toml
from ...models.training.campaign import Campaign
from ...models.training.cluster import MOST_GPUS
from ...models.training.job import MAX_MICRO_BATCH, Training
from ...models.training.stages import check_stages
from .layouts import Options, Split
from .refusals import refuse
from .remedies import lossy_plans, more_host_memory, remedies, shortfall
from .results import Remedy, TrainingPlan, describe_training
from .search import SIMULATED, Search, flags

_DISTINCT = ("tp", "pp", "cp", "ep", "zero", "offload")  # listed options differ in one of these
_MOST_USUAL_STEP_TOKENS = 2**28


def _check_question(values: Options, top: int) -> None:
    for key in ("gpu", "gpus", "context", "global_batch"):
        if key not in values:
            name = flags({key: ""}).strip()
            raise InputError(
                f"{name} is not given. Add --gpu, --gpus, --seq-len and --global-batch."
            )
    check_range("seq_len", values["context"], 1, MOST_TOKENS)
    check_range("micro_batch", values.get("batch"), 1, MAX_MICRO_BATCH)
    check_range("gpus", values["gpus"], 1, MOST_GPUS)
    check_range("virtual_stages", values.get("virtual_stages"), 1, 1024)
    check_range("top", top, 1, SIMULATED)


def _warnings(model: Architecture, values: Options) -> list[str]:
    warnings = list(model.caveats)
    context = values["context"]
    if model.context and context > model.context:
        warnings.append(f"{context:,} tokens exceed the model's context of {model.context:,}.")
    if (step_tokens := values["global_batch"] * context) > _MOST_USUAL_STEP_TOKENS:
        warnings.append(f"--global-batch counts sequences, so a step has {step_tokens:,} tokens.")
    if "expert_imbalance" in values and not model.experts:
        warnings.append(f"{model.name} has no experts, so --expert-imbalance does nothing.")
    return warnings


def _faster_text(faster: Remedy, step_s: float) -> str:
    return (
        f"More host memory would make a step {step_s / faster.step_s:,.1f} times as fast: with "
        f"{faster.text}, a layout that offloads takes {duration(faster.step_s)}."
    )


def plan_training(
    values: Options, top: int, try_lossy: bool, prices: StrPath | None
) -> TrainingPlan:
    """Return the `top` fastest layouts that start and fit, or what would make one fit."""
    _check_question(values, top)
    model = load_model(values["model"])
    campaign = build(Campaign, values)
    search = Search(StepPlanner(model, load_calibration(values.get("calibration"))), values)
    check_stages(model, Training(**{**search.own, "virtual_stages": 1, "stage_layers": ()}))
    if not search.starts:
        refuse(search)
    found = search.fastest()
    warnings = _warnings(model, values)
    changes = []
    if found and (faster := more_host_memory(search, found[0])):
        changes.append(faster)
        warnings.append(_faster_text(faster, found[0].slowest.step_s))
    changed: Options = {}
    if not found and try_lossy:
        changed, found = next(lossy_plans(search), ({}, []))
    listed = PriceList(prices, tuple(site.device.id for site in search.node_groups))
    own_prices = [listed.of(site.device) for site in search.node_groups]
    made = make_record(search.planner.calibration, price=own_prices[0])
    layouts = {tuple(getattr(f.job, k) for k in _DISTINCT): f for f in reversed(found)}
    best = sorted(layouts.values(), key=lambda each: each.slowest.step_s)[:top]

    def scenario(job: Training) -> str:
        chosen = {key: getattr(job, key) for key in (*Split._fields, "framework")}
        settled = {**values, **job.given(), **chosen, "shard_group": job.zero_group_size}
        return training_toml(settled, asdict(made))

    return TrainingPlan(
        model=model.name,
        gpu=search.node_groups[0].device.id,
        gpus=values["gpus"],
        other_gpu=search.node_groups[1].device.id if search.node_groups[1:] else None,
        other_gpus=search.cluster.other_gpus,
        seq_len=values["context"],
        global_batch=values["global_batch"],
        options=[
            describe_training(
                search.planner, f, search.node_groups, campaign, own_prices, scenario(f.job)
            )
            for f in best
        ],
        learning_changed_by=flags(changed) or None,
        message=None if found else shortfall(search),
        changes=changes if found else remedies(search),
        sensitivity=None,
        warnings=warnings,
        record=made,
    )
