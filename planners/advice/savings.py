"""Finds what FP8, speculation or looser targets would save, by planning again with each.

Only the few most promising designs of the first option's GPU type are searched. A plan that is
given the same flags searches at least those, so it saves at least as much.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ...models.base.errors import InputError, flag
from ...models.base.progress import Progress, with_progress
from ...models.base.settings import with_options
from ...models.hardware.bills import billed
from ...models.scenarios.options import parse_options
from ..engines.checkpoints import has_own_head
from ..screen.screening import Screened
from ..serving.plan import best_size
from ..serving.question import Question
from ..serving.results import PlanOption, Saving
from .rivals import promising

_LOOSER = 1.25  # A target is multiplied by this.
# These give 2.5 tokens a step. Published runs of EAGLE-3 and MTP heads mostly give 2.5 to 3.5.
_SPECULATION = {"draft_tokens": "3", "acceptance": "0.7"}
_NOTABLE_SHARE = 0.03  # A smaller difference is within the sampling error.


class _Change(NamedTuple):
    name: str
    options: dict[str, str]  # The values are as they are typed, so that the flags mean the same.
    caveat: str | None = None


def find_savings(question: Question, best: PlanOption, progress: Progress) -> list[Saving]:
    """Returns the changes that beat the first option, with the largest saving first."""
    types = {pool.gpu for pool in best.pools}
    offers = [offer for offer in question.offers if offer.device.id in types]
    space = replace(
        question.space,
        gpu_names=[offer.name for offer in offers],
        available={each.name: each.available_gpus for each in offers if each.available_gpus},
    )
    before = question.screened
    question = question.varied(space=space)
    changes = [*_fp8(question), *_speculation(question), _looser_targets(question, best)]
    tried = with_progress(changes, "Looking for savings", progress)
    found = filter(None, (_saving(question, best, change, before) for change in tried))
    return sorted(found, key=lambda saving: -saving.share)


def _fp8(question: Question) -> Iterator[_Change]:
    """Yields nothing for a type that the user has chosen, or has already let the plan choose."""
    if question.space.try_fp8:
        return
    deployment = question.scenario.deployment
    stored = question.settings.model.precision
    caveat = "changes the model's output"
    if not (deployment.weight_dtype or stored.quantised):
        yield _Change("fp8_weights", {"weight_dtype": "fp8"}, caveat)
    if not (deployment.kv_dtype or stored.kv == "fp8"):
        yield _Change("fp8_kv_cache", {"kv_dtype": "fp8"}, caveat)


def _speculation(question: Question) -> Iterator[_Change]:
    deployment = question.load.scenario.deployment
    if not deployment.mechanisms.generation.draft_tokens:
        is_own = has_own_head(question.settings.model, deployment.engine, deployment.engine_version)
        head = "its MTP head" if is_own else "an EAGLE-3 head"
        yield _Change("speculation", _SPECULATION, f"if {head} does so well")


def _looser_targets(question: Question, best: PlanOption) -> _Change:
    """Loosens the targets that limit the first option, or all of them if none does."""
    limits_s = question.scenario.targets.limits_s()
    options = {}
    for name in [name for name in limits_s if name in best.limited_by] or limits_s:
        looser_s = float(f"{limits_s[name] * _LOOSER:.3g}")
        options[name] = f"{looser_s:g}s" if looser_s >= 1 else f"{looser_s * 1e3:g}ms"
    return _Change("looser_targets", options)


def _saving(
    question: Question, best: PlanOption, change: _Change, before: Screened
) -> Saving | None:
    options = change.options
    rate_per_s = best._outlook.sized.rate_per_s
    cost = best._outlook.sized.cost
    under = -rate_per_s * (1 + _NOTABLE_SHARE) if rate_per_s else cost * (1 - _NOTABLE_SHARE)
    try:
        changed = question.varied(
            scenario=with_options(question.scenario, **parse_options(options))
        )
        candidates = promising(changed, best._outlook.candidate, before)
    except InputError:  # The engine does not take this change with this model and these options.
        return None
    if not (size := best_size(changed, under, candidates)):
        return None
    share = (size.rate_per_s or 0) / rate_per_s - 1 if rate_per_s else 1 - size.cost / cost
    if share < _NOTABLE_SHARE:
        return None
    return Saving(
        change=change.name,
        flags=" ".join(f"{flag(key)} {value}" for key, value in options.items()),
        share=share,
        gpu=size.gpu,
        gpus=size.gpus,
        usd_per_hour=size.usd_per_hour,
        request_rate_per_s=size.rate_per_s,
        caveat=change.caveat,
        **billed(size.rental),
    )
