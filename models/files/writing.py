"""Writes a file whole or not at all, and never over one that the same command reads."""

import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path

from ..base.errors import InputError
from .paths import StrPath, path_text

_OUTPUTS = ContextVar[tuple[str, ...]]("outputs", default=())  # the real paths to be written


def check_writable(path: StrPath) -> None:
    """Refuse a path that cannot be written. Call it before long work, so that none is lost."""
    if _is_stream(path_text(path)):
        return
    target = _real_path(path)
    folder = os.path.dirname(target)
    # Neither a folder nor a loop of links can be replaced.
    is_replaceable = os.path.isfile(target) or not os.path.lexists(target)
    if not (is_replaceable and os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise InputError(f"{path}: cannot be written. Name a file in a folder that you can write.")


@contextmanager
def about_to_write(paths: Iterable[StrPath]) -> Iterator[None]:
    """Check a command's outputs at once. Inside the block, none of them opens as an input."""
    outputs = _OUTPUTS.get()
    for path in paths:
        check_writable(path)
        if _real_path(path) in outputs:
            raise InputError(f"{path}: is named for two outputs. Name another file for one.")
        outputs += (_real_path(path),)
    token = _OUTPUTS.set(outputs)
    try:
        yield
    finally:
        _OUTPUTS.reset(token)


def check_not_an_output(path: StrPath) -> None:
    """Refuse an input file that `about_to_write` has named as an output."""
    if _OUTPUTS.get() and _real_path(path) in _OUTPUTS.get():
        raise InputError(f"{path}: is both read and to be written. Name another output file.")


def write_text(path: StrPath, text: str) -> None:
    """Write UTF-8 text, as `write_bytes` does."""
    write_bytes(path, text.encode(errors="surrogateescape"))


def write_bytes(path: StrPath, data: bytes) -> None:
    """Write a draft beside the file and rename it, so that the file is never half written.

    A file that exists keeps its permissions.
    """
    check_writable(path)
    target = Path(_real_path(path))
    draft = target.with_name(f".roofcast-{os.urandom(8).hex()}")
    try:
        if _is_stream(path):
            Path(path).expanduser().write_bytes(data)
            return
        is_new = not target.exists()
        # A draft that replaces a file is closed to others until it has that file's permissions.
        mode = 0o666 if is_new else target.stat().st_mode & 0o600
        with open(draft, "xb", opener=partial(os.open, mode=mode)) as file:
            if not is_new:
                _copy_permissions(target, draft)
            file.write(data)
        draft.replace(target)
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror}). Try another.") from None
    finally:
        draft.unlink(missing_ok=True)


def _copy_permissions(old: Path, new: Path) -> None:
    """Copy the owner, the group, the mode and any access list, as far as this user may."""
    status = old.stat()
    if hasattr(os, "chown"):  # Windows has no owners
        with suppress(OSError):
            os.chown(new, -1, status.st_gid)
            os.chown(new, status.st_uid, -1)
    if new.stat().st_gid == status.st_gid:
        shutil.copystat(old, new)
        os.utime(new)
    else:  # the old group's rights must not pass to another group
        new.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)


def _is_stream(path: StrPath) -> bool:
    """Tell whether the path is a pipe or a terminal, which can be written but not replaced."""
    path = os.path.expanduser(path)
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def _real_path(path: StrPath) -> str:
    return os.path.realpath(os.path.expanduser(path))
