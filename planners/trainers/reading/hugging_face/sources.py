"""Gathers the files and flags of one job, with those that they name, under keys of one spelling."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .....models.base.errors import InputError, error_context
from ....engines.syntax import flattened, read_flags
from ..commands import Launch
from ..files import Files, TrainerFile, parse_settings

_FRONT_ENDS = ("axolotl", "llama-factory", "trl")
_TRAINERS = (*_FRONT_ENDS, "transformers")
_ENDINGS = (".yaml", ".yml", ".json")
_CONFIG_FLAGS = ("", "config", "config_file", "config_path")  # The first is a positional argument.
_WORD_LISTS = ("fsdp", "plugins")  # Each of their words counts as a switch of its own.
_DEEPSPEED_KEYS = (
    *("deepspeed", "dist_config.config_file"),
    *("deepspeed_config.deepspeed_config_file", "deepspeed_config_file"),
)


class Sources(NamedTuple):
    """The settings of one job. In each list, a later file overrides an earlier one."""

    tool: str
    launchers: list[TrainerFile]  # those of accelerate
    engines: list[TrainerFile]  # those of DeepSpeed
    trainers: list[TrainerFile]
    names: list[str]  # what the job is called, the most telling first
    notes: list[str]


def gather(files: Files, launch: Launch | None) -> Sources:
    """Return the settings that the given files and the command hold, or name."""
    launchers = files.of("accelerate")
    trainers = [file for file in files.given if file.tool in (*_TRAINERS, "") and file.settings]
    if launch:
        if launch.launcher == "accelerate":
            flags = dict(launch.launcher_flags)
            if (name := flags.pop("config_file", None)) and not launchers:
                launchers = [_named(files, str(name), launch.path)]
            launchers.append(TrainerFile("accelerate", launch.path, "", flags))
        flags = _flags(launch.words)
        for key in _CONFIG_FLAGS:
            if str(flags.get(key)).lower().endswith(_ENDINGS):
                named = _named(files, flags.pop(key), launch.path)
                trainers = [named, *(file for file in trainers if file is not named)]
        if str(flags.get("accelerate_config")).endswith(_ENDINGS):  # as `trl` takes it
            launchers = [_named(files, flags.pop("accelerate_config"), launch.path)]
        trainers.append(TrainerFile(launch.tool, launch.path, "", flags))
    tool = _tool(trainers, launch) or ("accelerate" if launchers else "deepspeed")
    names = [launch.program] if launch else []
    names += [os.path.basename(file.path) for file in trainers]
    launchers = [_with_named_files(file, files) for file in launchers]
    trainers = [_with_named_files(file, files) for file in trainers]
    return completed(Sources(tool, launchers, files.of("deepspeed"), trainers, names, []), files)


def completed(sources: Sources, files: Files) -> Sources:
    """Add the DeepSpeed config that a file names or holds, and drop what is overridden."""
    engines, notes = list(sources.engines), list(sources.notes)
    launchers, trainers = _merged(sources.launchers), _merged(sources.trainers)
    for file in (*trainers[::-1], *launchers[::-1]):
        inner = [key for key in file.settings if key.startswith("deepspeed.")]
        held = {key.removeprefix("deepspeed."): file.settings.pop(key) for key in inner}
        names = [file.settings.pop(key, None) for key in _DEEPSPEED_KEYS]
        if engines or not (held or any(names)):
            continue
        name = str(next(filter(None, names), ""))
        if held:
            engines = [file._replace(tool="deepspeed", settings=held)]
        elif files.find(name, file.path) or not (guess := _by_name(name)):
            engines = [_named(files, name, file.path)]
        else:
            engines = [file._replace(tool="deepspeed", settings=guess)]
            file.settings["deepspeed"] = "absent"
            notes.append(
                f"{os.path.basename(name)} is not here, so its ZeRO stage and offload are taken "
                "from its name. Give it as another --config."
            )
    names = [*sources.names, *(str(file.settings.get("output_dir", "")) for file in trainers)]
    return Sources(sources.tool, launchers, engines, trainers, names, notes)


def _tool(trainers: Sequence[TrainerFile], launch: Launch | None) -> str:
    """A program such as `trl sft` tells the tool best. Of plain arguments, only TRL reads YAML."""
    if launch and launch.tool in _FRONT_ENDS and launch.is_told_by_program:
        return launch.tool
    tools = list(dict.fromkeys(file.tool for file in trainers if file.tool in _FRONT_ENDS))
    if len(tools) > 1:
        raise InputError(f"The files are for {' and '.join(tools)}. Give those of one job.")
    is_yaml = any(f.path.lower().endswith(_ENDINGS[:2]) for f in trainers)
    has_model = any("model_name_or_path" in file.settings for file in trainers)
    if tools or (is_yaml and has_model):
        return next(iter(tools), "trl")
    return "transformers" if any(file.settings for file in trainers) else ""


def _named(files: Files, name: str, beside: str) -> TrainerFile:
    if file := files.named(name, beside):
        return file
    raise InputError(
        f"{beside}: names {os.path.basename(name)}, which is not here. Give it as another --config."
    )


def _by_name(name: str) -> dict[str, Any]:
    """Return what a name such as `ds_z3_offload.json` says. The tools ship files of such names."""
    name = os.path.basename(name).lower()
    if not (found := re.search(r"(?:zero|stage|(?<![a-z])z)[-_]?([0-3])", name)):
        return {}
    stage = int(found[1])
    parts = ["optimizer", "param"][: 1 + (stage == 3)] if re.search("(?<!no_)offload", name) else []
    offloads = {f"zero_optimization.offload_{part}.device": "cpu" for part in parts}
    return {"zero_optimization.stage": stage, "bf16.enabled": "auto", **offloads}


def _flags(words: Sequence[str]) -> dict[str, Any]:
    """Read `--key value`, and the `key=value` with which LLaMA-Factory overrides its file."""
    first_flag = next((at for at, word in enumerate(words) if word.startswith("--")), len(words))
    words = [f"--{w}" if at < first_flag and "=" in w else w for at, w in enumerate(words)]
    settings = {}
    for name, value in read_flags([word for word in words if word != "--"]).items():
        key = name.lstrip("-").replace("-", "_")
        if key.startswith("no_") and value is True:
            key, value = key.removeprefix("no_"), False
        if not key and isinstance(value, list):
            value = next((word for word in value if str(word).endswith(_ENDINGS)), None)
        settings[key] = value
    return flattened(settings)


def _with_named_files(file: TrainerFile, files: Files) -> TrainerFile:
    """`fsdp_config` may be a file's name, and `deepspeed` may be JSON in a string."""
    settings = dict(file.settings)
    for key in ("fsdp_config", "deepspeed"):
        if not isinstance(value := settings.get(key), str):
            continue
        if value.lstrip().startswith("{"):
            with error_context(f"{file.path}: {key}"):
                inner = parse_settings(value, ".json")
        elif key == "fsdp_config" and value.endswith(".json"):
            inner = _named(files, value, file.path).settings
        else:
            continue
        del settings[key]
        settings |= flattened(inner, f"{key}.")
    return file._replace(settings=settings)


def _merged(files: Sequence[TrainerFile]) -> list[TrainerFile]:
    """Return copies of the files, each without the settings that a later one has too."""
    merged: list[TrainerFile] = []
    later: set[str] = set()
    for file in files[::-1]:
        own = {key: value for key, value in file.settings.items() if key not in later}
        later |= file.settings.keys()
        merged.insert(0, file._replace(settings=_respelled(own)))
    return merged


def _respelled(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Each tool has had FSDP's keys with and without `fsdp_`, and as flags with no section."""
    respelled: dict[str, Any] = {}
    for key, value in settings.items():
        key = re.sub(r"^fsdp_(?:config\.(?:fsdp_)?|(?!config$))", "fsdp_config.", key)
        if key in _WORD_LISTS and isinstance(value, str | list) and value not in ("true", "True"):
            words = value.split() if isinstance(value, str) else map(str, value)
            respelled |= {f"{key}.{word.rpartition('.')[2]}": True for word in words}
        else:
            respelled[key] = sorted(value, key=str) if isinstance(value, set) else value
    return respelled
