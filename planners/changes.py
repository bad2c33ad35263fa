"""The smallest changes that would make a job fit."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..models.dtypes import DTYPES
from ..models.errors import InputError, flag
from .needs import Need, Needs

_MOST_CHANGES = 5
_MOST_GPUS = 1024
_NODE_GPUS = 8
_USEFUL_CONTEXT = 1024
_ALTERS_RESULTS = ("weight_dtype", "kv_dtype", "train", "optimizer")

Options = Mapping[str, Any]
Trial = Callable[[Options], Need | None]
"""What the job needs with these options changed, or None unless it then fits."""


@dataclass(frozen=True)
class Change:
    options: dict[str, Any]  # arguments of `memory`
    text: str
    peak_bytes: int
    alters_results: bool  # the model's output, or what it learns


def _doublings(key: str, start: int) -> list[Options]:
    return [{key: start * 2**power} for power in range(1, 11) if start * 2**power <= _MOST_GPUS]


def _ladders(options: Options, needs: Needs) -> Iterator[list[Options]]:
    """Each kind of change, from its mildest step up. The least disruptive kinds come first."""
    if "train" in options:
        dp, zero = options.get("dp", 1), options.get("zero", 0)
        yield [{"attention": "fused"}] * (options.get("attention") == "eager")
        yield [{"loss": "fused_linear"}]
        yield [{"recompute": "full"}]
        yield [{"zero": stage} for stage in range(zero + 1, 4) if dp > 1]
        yield [{"offload": "optimizer"}] * ("offload" not in options)
        yield [{**more, "zero": 3} for more in _doublings("dp", dp)]
        if options["train"] == "full":
            yield [{"optimizer": "adamw8bit"}] * (
                options.get("optimizer", "adamw") in ("adam", "adamw")
            )
        methods = ("full", "dora", "lora", "qlora")
        yield [
            {"train": m}
            for m in methods[methods.index(options["train"]) + 1 :]
            if "weight_dtype" not in options and m != "dora"
        ]
        return
    yield [{"memory_fraction": 0.9}] * (options.get("memory_fraction", 1) < 0.9)
    tp = options.get("tp", 1)
    wider = [step for step in _doublings("tp", tp) if step["tp"] <= _NODE_GPUS]
    deeper = _doublings("pp", options.get("pp", 1))
    yield wider + [{**width, **depth} for depth in deeper for width in [*wider[::-1], {}]]
    yield [{"kv_dtype": "fp8"}]
    bits = DTYPES[needs.weight_dtype].bits
    yield [
        {"weight_dtype": name} for name in ("bf16", "fp8", "int4") if DTYPES[name].bits < bits - 1
    ]


def smallest_changes(
    options: Options, needs: Needs, trial: Trial, smaller: list[Options]
) -> list[Change]:
    """Single changes, and then the fewest together, until one leaves the job's results alone.

    `smaller` has the steps that the caller found: larger tiers, and the largest batch and context
    that fit as they are.
    """
    shortest = min(_USEFUL_CONTEXT, needs.context // 2)  # any less is another job
    ladders = [[step] for step in smaller if step.get("context", shortest) >= shortest]
    ladders += [steps for steps in _ladders(options, needs) if steps]
    if needs.batch > 1 and not any("batch" in step for step in smaller):
        ladders.insert(0, [{"batch": 1}])
    changes: list[Change] = []
    for count in range(1, 4):
        for chosen in itertools.combinations(ladders, count):
            keys = {key for ladder in chosen for key in ladder[0]}
            if any(change.options.keys() <= keys for change in changes):
                continue  # a part of it is enough
            steps = (
                {k: v for step in combo for k, v in step.items()}
                for combo in itertools.product(*chosen)
            )
            if change := next(filter(None, (_tried(step, options, trial) for step in steps)), None):
                changes.append(change)
            if len(changes) >= _MOST_CHANGES and any(map(_keeps_the_job, changes)):
                break
        if any(map(_keeps_the_job, changes)):
            break
    return sorted(changes, key=lambda change: change.alters_results)[:_MOST_CHANGES]


def _keeps_the_job(change: Change) -> bool:
    return not change.alters_results and "context" not in change.options


def _tried(step: Options, options: Options, trial: Trial) -> Change | None:
    changed = {key: value for key, value in step.items() if options.get(key) != value}
    try:
        need = trial(changed) if changed else None
    except InputError:  # a layout that does not divide the model
        return None
    if need is None:
        return None
    text = " ".join(f"{flag(key)} {value}" for key, value in changed.items())
    return Change(
        changed, text, round(need.peak_bytes), not changed.keys().isdisjoint(_ALTERS_RESULTS)
    )
