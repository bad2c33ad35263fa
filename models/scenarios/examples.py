"""The shipped example scenarios. Each opens with a line on what it shows, and one to compare."""

import tomllib
from pathlib import Path

from ...data import FOLDER
from ..base.errors import InputError, nearest
from .serving import command_for

PREFIX = "example:"


def example_paths() -> dict[str, Path]:
    return {path.stem: path for path in sorted((FOLDER / "examples").glob("*.toml"))}


def example_path(name: str) -> Path:
    paths, name = example_paths(), name.removeprefix(PREFIX)
    if name not in paths:
        raise InputError(
            f"No example is called {name[:60]!r}. The nearest are {nearest(name, paths)}; "
            "`roofcast examples` lists all."
        )
    return paths[name]


def scenario_path(name: str) -> Path | None:
    """None for the name of a model."""
    if name.startswith(PREFIX):
        return example_path(name)
    return Path(name) if name.lower().endswith(".toml") else None


def describe_example(path: Path) -> dict[str, str]:
    text = path.read_text()
    summary, compare = (line.removeprefix("# ") for line in text.splitlines()[:2])
    options = compare.partition(": ")[2]
    return {
        "name": path.stem,
        "command": command_for(tomllib.loads(text)),
        "summary": summary,
        "compare_with": options,
        "scenario": text,
    }
