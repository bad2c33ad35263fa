"""A training job as a TOML file or as flat options. `train` searches what they leave out."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from ..base import units
from ..base.errors import InputError
from ..base.settings import Option, declared_options, parse
from ..files import StrPath
from ..hardware.edits import Hardware
from ..training.campaign import Campaign
from ..training.cluster import Cluster
from ..training.job import Training
from ..training.rollout import Rollout
from .documents import Document, flatten, is_time, open_scenario, require_model, scenario_text
from .serving import SERVING_OPTIONS, overridden, parse_price

FORMAT = 1  # the version of training files
# The names that `train`, its files and measurement tables use for three fields of `Training`.
TRAINING_ALIASES = {"seq_len": "context", "micro_batch": "batch", "method": "train"}
_ALIAS_OF = {name: alias for alias, name in TRAINING_ALIASES.items()}
_SECTIONS = {
    "training": Training,
    "generation": Rollout,
    "cluster": Cluster,
    "campaign": Campaign,
    "hardware": Hardware,
}

_AT_THE_TOP = {
    "model": SERVING_OPTIONS["model"],
    "gpu": SERVING_OPTIONS["gpu"],
    "gpus": Option("N", "How many GPUs the job has; by default the best number.", units.count),
    "accumulation_steps": Option(
        "N", "Micro-batches in a step on each rank, in place of --global-batch.", units.count
    ),
    "calibration": SERVING_OPTIONS["calibration"],
}
TRAINING_OPTIONS = _AT_THE_TOP | {
    _ALIAS_OF.get(key, key): option for key, option in declared_options(*_SECTIONS.values()).items()
}


def as_arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return options under the names that `train` gives them, such as `micro_batch` for `batch`."""
    return {_ALIAS_OF.get(key, key): value for key, value in options.items()}


def as_fields(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return options under the names of the fields that they set, which `memory` has too."""
    return {TRAINING_ALIASES.get(key, key): value for key, value in options.items()}


def parse_training_options(options: Mapping[str, object]) -> dict[str, Any]:
    """Return `train`'s options in base units, under the names of the fields that they set."""
    return as_fields(parse(options, TRAINING_OPTIONS))


def read_training_scenario(path: StrPath, overrides: Mapping[str, object]) -> dict[str, Any]:
    """Return the parsed options of a training scenario, with those that override it."""
    given = parse_training_options(overrides)
    with open_scenario(path, FORMAT) as document:
        if "traffic" in document:
            raise InputError("describes serving. Run it with `roofcast simulate`.")
        price = parse_price("price", document.pop("price", {}))
        values = parse_training_options(flatten(document, TRAINING_OPTIONS, _SECTIONS))
        values |= {"price": price} if price else {}
        require_model(values)
    return overridden(values, given)


def training_toml(values: Mapping[str, Any], record: Mapping[str, object]) -> str:
    """Return parsed options as TOML, with `record` as `scenario_text` describes it."""
    sections = {key: name for name, group in _SECTIONS.items() for key in declared_options(group)}
    document: Document = {"format": FORMAT}
    for key, value in values.items():
        if key == "price":
            document[key] = asdict(value)
            continue
        table = document if key in _AT_THE_TOP else document.setdefault(sections[key], {})
        table[_ALIAS_OF.get(key, key)] = f"{value!r}s" if is_time(key, TRAINING_OPTIONS) else value
    return scenario_text(document, record)
