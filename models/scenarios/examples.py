"""The shipped example scenarios, which commands take as example:NAME.

Each file opens with two comments: what it shows, and the options to compare it with.
"""

import tomllib
from pathlib import Path

from ...data import FOLDER
from ..base.errors import InputError, nearest
from .serving import command_for

_PREFIX = "example:"


def example_paths() -> dict[str, Path]:
    """Return every example's file by its name."""
    return {path.stem: path for path in sorted((FOLDER / "examples").glob("*.toml"))}


def example_path(name: str) -> Path:
    """Return the file of NAME or example:NAME."""
    paths = example_paths()
    name = name.removeprefix(_PREFIX)
    if name not in paths:
        raise InputError(
            f"No example is called {name[:60]!r}. The nearest are {nearest(name, paths)}; "
            "`roofcast examples` lists all."
        )
    return paths[name]


def scenario_path(name: str) -> Path | None:
    """Return the scenario file that a command's argument names, or None if it names a model."""
    if name.startswith(_PREFIX):
        return example_path(name)
    return Path(name) if name.lower().endswith(".toml") else None


def describe_example(path: Path) -> dict[str, str]:
    """Return an example's row in `roofcast examples`."""
    text = path.read_text()
    summary, compare = (line.removeprefix("# ") for line in text.splitlines()[:2])
    return {
        "name": path.stem,
        "command": command_for(tomllib.loads(text)),
        "summary": summary,
        "compare_with": compare.partition(": ")[2],
        "scenario": text,
    }
