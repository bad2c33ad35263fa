"""Reads a training job from the files that --config names."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

from ....models.base.errors import InputError
from ....models.files import StrPath
from ....models.files.kinds import file_kind, misplaced
from ...engines.table import load_table
from .commands import Launch, launches
from .files import Files, tool_of
from .results import JobRead


def read_job(
    paths: Sequence[StrPath],
    given: Mapping[str, Any] | None = None,
    texts: Mapping[str, str] | None = None,
) -> JobRead:
    """Return the job that these files describe together.

    `given` are the user's own options, parsed, under the names of `train`. They are not applied
    here, but a tool's settings may depend on them. `texts` stand in for the files at those paths.
    """
    files = Files(paths, texts)
    for file in files.given:
        if not file.tool and (kind := file_kind(file.path)) and kind.family != "trainer":
            raise misplaced(file.path, kind, "a trainer's config")
    launch = _launch(files)
    if not (launch or any(file.tool for file in files.given)):
        raise InputError(
            f"{files.given[0].path}: has none of the keys by which a trainer is told. Give a file "
            "of Axolotl, LLaMA-Factory, TRL, accelerate, DeepSpeed, torchtune, TorchTitan or verl."
        )
    tools = [launch.tool if launch else "", *(file.tool for file in files.given)]
    readers = load_table("trainer_files").facts["readers"]
    names = dict.fromkeys(readers[tool] for tool in tools if tool)
    if len(names) > 1:
        titles = " and ".join(dict.fromkeys(filter(None, tools)))
        raise InputError(f"The files are for {titles}, which do not run together. Drop one.")
    reader = import_module(f".{next(iter(names), 'hugging_face')}", __package__)
    job: JobRead = reader.read(files, launch, given or {})
    job.files = list(files.opened.values())
    return job


def _launch(files: Files) -> Launch | None:
    """Return the command that trains. A script may also prepare data, or merge adapters."""
    found = []
    for script in (file for file in files.given if not file.settings):
        own = [
            each._replace(tool=each.tool or tool_of(dict.fromkeys(_flag_names(each))))
            for each in launches(files, script)
        ]
        own = [each for each in own if each.tool] or [e for e in own if e.launcher != "python"]
        if not own:
            raise InputError(
                f"{script.path}: holds neither a trainer's settings nor a command that starts "
                "one. Python is not read. Give the trainer's YAML, JSON or TOML file, or the shell "
                "script that launches it."
            )
        found += own
    return found[0] if found else None


def _flag_names(launch: Launch) -> list[str]:
    flags = (word.partition("=")[0] for word in launch.words if word.startswith("--"))
    keys = (word.lstrip("+").partition("=")[0] for word in launch.words if "=" in word)
    return [*(name[2:].replace("-", "_") for name in flags), *keys]
