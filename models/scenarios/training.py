"""A training question as a TOML file. What it leaves out is searched."""

from collections.abc import Mapping
from typing import Any

from ..base.errors import InputError, error_context
from ..base.settings import declared_options
from ..files import StrPath, check_format, read_toml
from ..hardware.edits import Hardware
from ..training.campaign import Campaign
from ..training.cluster import Cluster
from .options import TIME_KEYS, TRAINING_SETTINGS, parse_options
from .paths import folder_of, rebase_paths
from .serving import flattened

FORMAT = 1
# The names that files, commands and measurement tables use, for those of `Training`.
TRAINING_ALIASES = {"seq_len": "context", "micro_batch": "batch", "method": "train"}
_TOP = ("model", "gpu", "gpus", "calibration")
TRAINING_OPTIONS = (*_TOP, *TRAINING_ALIASES, "tp", "pp", "ep", "weight_dtype", *TRAINING_SETTINGS)
_SECTIONS = {"training": None, "cluster": Cluster, "campaign": Campaign, "hardware": Hardware}
# An option replaces the keys of a file that it could not stand beside.
_DISPLACES = {
    "tokens": ("budget_usd",),
    "budget_usd": ("tokens",),
    "pp": ("stage_layers", "dp"),
    "virtual_stages": ("stage_layers",),
    **dict.fromkeys(("gpus", "tp", "cp"), ("dp",)),
    "offload": ("swapped_share", "gpu_update_share"),
}


def parse_training_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return parse_options({TRAINING_ALIASES.get(key, key): value for key, value in options.items()})


def read_training_scenario(path: StrPath, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Paths in the file count from its folder."""
    document, given = read_toml(path), parse_training_options(overrides)
    with error_context(path):
        check_format(document, FORMAT)
        if "traffic" in document:
            raise InputError("describes serving. Run it with `roofcast simulate`.")
        written = flattened(document, TRAINING_OPTIONS, _SECTIONS)
        values = parse_training_options(rebase_paths(written, folder_of(path)))
        if "model" not in values:
            raise InputError('has no model. Add a line like model = "llama-3.1-8b" at the top.')
    displaced = {old for key in given for old in _DISPLACES.get(key, ())}
    return {key: value for key, value in values.items() if key not in displaced} | given


def training_toml(values: Mapping[str, Any], record: Mapping[str, Any]) -> str:
    """Return a scenario whose paths count from the working folder; `write_scenario` saves it.

    `record` says what made the file, and is never read back.
    """
    import tomli_w

    names = {own: alias for alias, own in TRAINING_ALIASES.items()}
    document: dict[str, Any] = {"format": FORMAT}
    for key, value in values.items():
        homes = (name for name, kind in _SECTIONS.items() if kind and key in declared_options(kind))
        table = document if key in _TOP else document.setdefault(next(homes, "training"), {})
        table[names.get(key, key)] = f"{value!r}s" if key in TIME_KEYS else value
    document["record"] = {key: value for key, value in record.items() if value is not None}
    return tomli_w.dumps(document)
