"""A training job's size as launchers and trainers state it: GPUs, and steps of accumulation."""

import math
from dataclasses import replace
from typing import Any

from ...models.base.errors import InputError, check_range
from ...models.training.cluster import MAX_GPUS
from ...models.training.defaults import data_ranks
from .changes import Change
from .model import Options

_DEGREES = ("dp", "tp", "pp", "cp")


def by_ranks(options: Options) -> dict[str, Any]:
    """Return the options with `dp` in place of `gpus`, and with only one measure of a step."""
    values = dict(options)
    if "gpus" in values:
        check_range("gpus", values["gpus"], 1, MAX_GPUS)
        values["dp"] = data_ranks(values)
        del values["gpus"]
    if "accumulation_steps" in values:
        check_range("accumulation_steps", values["accumulation_steps"], 1, 10**6)
        sequences = values["accumulation_steps"] * values.get("batch", 1) * values.get("dp", 1)
        if values.pop("global_batch", sequences) != sequences:
            raise InputError(
                f"--accumulation-steps makes a --global-batch of {sequences}. Drop one of the two."
            )
    return values


def with_gpus(change: Change, options: Options) -> Change:
    """Return a change of the layout with the --gpus that it needs."""
    if change.options.keys().isdisjoint(_DEGREES):
        return change
    changed = {**options, **change.options}
    gpus = math.prod(changed.get(key, 1) for key in _DEGREES) + changed.get("rollout_gpus", 0)
    kept = {key: value for key, value in change.options.items() if key != "dp"}
    return replace(change, options={"dp": gpus, **kept}).renamed({"dp": "gpus"})
