"""Reads the files of the package's own data folder, which are UTF-8 and need no checks."""

import tomllib
from typing import Any

from ...data import FOLDER


def shipped_text(name: str) -> str:
    """Return the text of the file `data/NAME`."""
    return (FOLDER / name).read_text("utf-8")


def shipped_toml(name: str) -> dict[str, Any]:
    """Parse the file `data/NAME`. Each call gives new tables, which the caller may change."""
    return tomllib.loads(shipped_text(name))
