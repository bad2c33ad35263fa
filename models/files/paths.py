"""Paths as users give them."""

import os
from pathlib import Path

from ...data import FOLDER
from ..base.errors import InputError

StrPath = str | os.PathLike[str]

SHIPPED_PREFIX = "roofcast:"  # starts the path of a file in the installed package's data folder


def path_text(path: object) -> str:
    """Return a path or a name as a string, and refuse a value of any other type."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(
            f"{path!r:.60} is no name or path. Give one, in quotes if it is in a file."
        )
    return str(os.fspath(path))


def resolve_path(path: StrPath) -> Path:
    """Expand a leading `~` or `roofcast:`."""
    text = path_text(path)
    if text.startswith(SHIPPED_PREFIX):
        return FOLDER / text.removeprefix(SHIPPED_PREFIX)
    return Path(os.path.expanduser(text))


def change_stamp(path: Path) -> tuple[int, ...]:
    """Return a key for caches that differs after any write, even one that keeps size and mtime."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return ()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
