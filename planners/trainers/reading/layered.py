"""What the readers of torchtune, TorchTitan and verl share.

These tools lay a file over their defaults, and a command's `key=value` arguments over the file.
Two of them use OmegaConf, in which `${a.b}` stands for another key's value.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from ....models.base.errors import InputError, flag
from ....models.files.yaml_documents import parse_yaml
from ....models.scenarios.training import TRAINING_OPTIONS
from ....models.training.defaults import model_ranks, ranks_within
from ....models.training.spellings import joined_targets, projections_of
from ...engines.syntax import flattened, read_flags
from ...engines.table import Table
from .files import TrainerFile, literal
from .results import JobRead

Settings = Mapping[str, Any]

_REFERENCE = re.compile(r"\$\{(?:(oc\.select|oc\.env):)? *([\w.]+) *(?:,([^{}]*))?\}")
_SHARES = "fraction|utilization|dropout"  # The other numbers are counts.
_DEEPEST = 20  # of references to references
_LONGEST = 4096  # characters of a value with its references filled in


def value_of(text: str) -> Any:
    """Return the value that an argument or a reference's default spells."""
    text = text.strip()
    if text.startswith(("[", "{", "'", '"')):
        with suppress(InputError, IndexError):
            return parse_yaml(text)[0]
    return literal(text)


def overridden(settings: Settings, words: Iterable[str]) -> dict[str, Any]:
    """Apply Hydra's `key=value`, `+key=value` and `~key` arguments."""
    settings = dict(settings)
    for word in words:
        found = re.fullmatch(r"(~|\+*)([A-Za-z_][\w.]*)(?:=(.*))?", word, re.DOTALL)
        if found and found[1] == "~":
            settings = {k: v for k, v in settings.items() if not f"{k}.".startswith(f"{found[2]}.")}
        elif found and found[3] is not None:
            settings |= flattened({found[2]: value_of(found[3])})
    return settings


def flag_value(words: Sequence[str], name: str) -> str:
    """Return the word that a flag has, which `key=value` arguments may follow."""
    value = read_flags(words).get(name, "")
    return str(value[0] if isinstance(value, list) and value else value)


def interpolated(settings: Settings) -> dict[str, Any]:
    """Fill in references to other keys. No resolver is called, and no variable is looked up."""

    @cache
    def value(key: str, depth: int) -> Any:
        own = settings[key]
        if not isinstance(own, str) or "${" not in own or depth > _DEEPEST:
            return own
        if whole := _REFERENCE.fullmatch(own):
            return meant(whole, key, depth)
        return _REFERENCE.sub(lambda part: str(meant(part, key, depth)), own)[:_LONGEST]

    def meant(reference: re.Match[str], key: str, depth: int) -> Any:
        resolver, name, default = reference.groups()
        if dots := len(name) - len(name.lstrip(".")):  # One dot is the key's own section.
            name = ".".join([*key.split(".")[:-dots], name[dots:]])
        if name in settings and resolver != "oc.env":
            return value(name, depth + 1)
        return reference[0] if default is None else value_of(default)

    return {key: literal(value(key, 0)) for key in settings}


def absent_settings(table: Table) -> dict[str, Any]:
    """Return the values that the tool gives to the keys that a file leaves out."""
    return flattened(table.facts.get("absent", {}))


def read_rows(tool: str, table: Table, settings: Settings, path: str, given: Settings) -> JobRead:
    """Apply a table's rows. A setting that is off, or has the tool's default, is not named."""
    absent = absent_settings(table)
    # A switch with no value is off.
    empty = {k: False for k, own in settings.items() if own is None and type(absent.get(k)) is bool}
    settings = absent | dict(settings) | empty
    stand_ins = check_numbers(table, settings, path, given)
    job = JobRead(tool)
    job.take(table, TrainerFile(tool, path, "", settings))
    job.options |= stand_ins
    job.unmodelled = [k for k in job.unmodelled if literal(settings[k]) != absent.get(k, False)]
    return job


def check_numbers(table: Table, settings: Settings, path: str, given: Settings) -> Settings:
    """Refuse a size that is no number. Return the user's own options that stand in for any."""
    absent = absent_settings(table)
    stand_ins = {}
    for row in table.rows("settings"):
        if not row.option or row.type != "number":
            continue
        for name in settings.keys() & {row.name, *row.aliases}:
            value = literal(settings[name])
            is_share = type(value) is float and 0 < value < 1 and re.search(_SHARES, name)
            # Where the tool's default is no size, these leave the choice to it too.
            is_open = value in (None, 0, -1) and absent.get(name, 0) <= 0
            if (type(value) is int and value > 0) or is_share or is_open:
                continue
            if row.option in given:
                stand_ins[row.option] = given[row.option]
                continue
            other = f", or give {flag(row.option)}" * (row.option in TRAINING_OPTIONS)
            raise InputError(
                f"{path}: {name} is not a positive whole number, or only running would tell "
                f"which. Write one there{other}."
            )
    return stand_ins


def data_ranks(job: JobRead, given: Settings) -> int | None:
    """Return the data-parallel degree, or None if neither the files nor the user tell it."""
    options = job.options | dict(given)
    if "dp" in given or "gpus" not in options:
        return given.get("dp")
    return ranks_within(options)


def set_mesh(job: JobRead, gpus: int | None, given: Settings) -> None:
    """Turn the `replicas` and `shards` of PyTorch's device mesh into GPUs and a shard group."""
    options = job.options
    replicas, shards = options.pop("replicas", 1), options.pop("shards", None)
    if gpus := (shards and replicas * shards * model_ranks(options)) or gpus:
        options["gpus"] = gpus
    if replicas == 1:
        return
    if not (dp := data_ranks(job, given)):
        raise InputError(
            f"The weights are replicated {replicas} times, and sharded over the rest of the GPUs, "
            "whose number the file does not give. Add --gpus."
        )
    if dp % replicas:
        raise InputError(
            f"The file replicates the weights {replicas} times, which does not divide {dp} "
            "data-parallel ranks. Change --gpus."
        )
    group = dp // replicas * options.get("cp", 1)
    options |= {"shard_group": group} if group > 1 else {"zero": 0}


def lora_targets(job: JobRead, key: str, modules: object) -> str:
    """Return the projections that these modules are. Any other module makes the key unmodelled."""
    found = [projections_of(str(m)) for m in (modules if isinstance(modules, list) else [modules])]
    if not all(found):
        job.leave(key)
    return joined_targets({name for each in found for name in each})
