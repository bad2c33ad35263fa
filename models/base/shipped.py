"""Reads the files of the package's own data folder, which are UTF-8 and need no checks."""

from typing import Any

import tomli  # It is the standard library's parser, compiled, which shortens every start.

from ...data import FOLDER


def shipped_text(name: str) -> str:
    """Return the text of the file `data/NAME`."""
    return (FOLDER / name).read_text("utf-8")


def shipped_toml(name: str) -> dict[str, Any]:
    """Parse the file `data/NAME`. Each call gives new tables, which the caller may change."""
    return tomli.loads(shipped_text(name))
