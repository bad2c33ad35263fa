"""The shipped example scenarios, which commands take as example:NAME.

Each file opens with two comments: what it shows, and the options to compare it with.
"""

from pathlib import Path

import tomli

from ..files import path_text
from .documents import Catalogue
from .serving import command_for

EXAMPLES = Catalogue("examples", "example", "roofcast examples")
EXAMPLE_PREFIX = "example:"


def scenario_path(argument: object) -> Path | None:
    """Return the scenario file that a command's argument names, or None if it names a model."""
    name = path_text(argument)
    if name.startswith(EXAMPLE_PREFIX):
        return EXAMPLES.find(name.removeprefix(EXAMPLE_PREFIX))
    return Path(name) if name.lower().endswith(".toml") else None


def describe_example(path: Path) -> dict[str, str]:
    """Return an example's row in `roofcast examples`."""
    text = path.read_text()
    summary, compare = (line.removeprefix("# ") for line in text.splitlines()[:2])
    return {
        "name": path.stem,
        "command": command_for(tomli.loads(text)),
        "summary": summary,
        "compare_with": compare.partition(": ")[2],
        "scenario": text,
    }
