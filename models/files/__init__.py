"""Text in and out of files, however they were saved."""

import codecs
import gzip
import io
import json
import os
import secrets
import shutil
import stat
import tomllib
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ...data import FOLDER
from ..base.errors import InputError
from ..base.units import MIB

StrPath = str | os.PathLike[str]

SHIPPED_PREFIX = "roofcast:"  # starts the path of a file in the installed package's data folder
TABLE_LIMIT_BYTES = 512 * MIB
DOCUMENT_LIMIT_BYTES = 32 * MIB
_TOO_DEEP = "is nested too deeply. Check that it is the right file."
_START_BYTES = MIB // 4
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_OUTPUTS = ContextVar[tuple[str, ...]]("outputs", default=())
_WATCHER = ContextVar[Callable[[Path, bytes], None] | None]("watcher", default=None)


def path_text(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise InputError(
            f"{path!r:.60} is no name or path. Give one, in quotes if it is in a file."
        )
    return str(os.fspath(path))


def resolve_path(path: StrPath) -> Path:
    """Where a path leads, if it starts with `~` or names a file that ships with roofcast."""
    text = path_text(path)
    if text.startswith(SHIPPED_PREFIX):
        return FOLDER / text.removeprefix(SHIPPED_PREFIX)
    return Path(os.path.expanduser(text))


def change_stamp(path: Path) -> tuple[int, ...]:
    """It differs after any write, even one that keeps the size and the time of modification."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return ()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def watching_reads(watcher: Callable[[Path, bytes], None]) -> Iterator[None]:
    """Inside, `watcher` is given each file as it is opened, and then each block read from it."""
    token = _WATCHER.set(watcher)
    try:
        yield
    finally:
        _WATCHER.reset(token)


class _Reader(io.BufferedReader):
    """An input file, which shows what is read from it to the watcher, if there is one."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path))
        self._path = path
        self._watcher = _WATCHER.get()
        self.read(0)

    def read(self, size: int | None = -1, /) -> bytes:
        block = super().read(size)
        if self._watcher:
            self._watcher(self._path, block)
        return block


@contextmanager
def open_binary(path: StrPath) -> Iterator[tuple[io.BufferedReader, int]]:
    """The file and its size in bytes."""
    path = path_text(path)
    try:
        check_not_an_output(path)
        file = _Reader(resolve_path(path))
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path}: no such file. Check the path.") from None
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"{path}: cannot be read ({cause}). Name a readable file.") from None
    with file:
        yield file, os.fstat(file.fileno()).st_size


@contextmanager
def _open_unzipped(path: StrPath) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    with open_binary(path) as (file, _):
        try:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        except (EOFError, OSError, zlib.error):
            raise InputError(f"{path}: its data is cut short or damaged. Copy it again.") from None


@contextmanager
def open_utf8(path: StrPath) -> Iterator[Any]:
    """A stream of the text's UTF-8 bytes, for a file too large to hold."""
    with _open_unzipped(path) as file:
        start = file.peek(3)
        if start.startswith(_UTF16_MARKS):
            text = codecs.getreader("utf-16")(file)
            yield SimpleNamespace(read=lambda size=-1: text.read(size, size).encode())
            return
        if start.startswith(codecs.BOM_UTF8):
            file.read(len(codecs.BOM_UTF8))
        yield file


def read_start(path: StrPath) -> str:
    """Enough of a file's text to tell its format."""
    with _open_unzipped(path) as file:
        return _unix_lines(_decode(file.read(_START_BYTES)))


def read_text(path: StrPath, limit_bytes: int = TABLE_LIMIT_BYTES) -> str:
    """Plain or gzip; UTF-8, UTF-16 or Windows-1252; any line ends."""
    with _open_unzipped(path) as file:
        raw = file.read(limit_bytes + 1)
    if len(raw) > limit_bytes:
        raise InputError(f"{path}: holds over {limit_bytes // MIB} MiB. Use a part of it.")
    text = _decode(raw)
    if "\0" in text:
        raise InputError(f"{path}: is not a text file. Save or export it as text.")
    return _unix_lines(text)


def lines_of(text: str) -> Iterator[str]:
    """With their ends. A block at a time, since StringIO takes four bytes a character."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + MIB) + 1 or len(text)
        yield from io.StringIO(text[start:end])
        start = end


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode(raw: bytes) -> str:
    if raw.startswith(_UTF16_MARKS):
        return raw.decode("utf-16", errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def read_json(path: StrPath) -> dict[str, Any]:
    text = read_text(path, DOCUMENT_LIMIT_BYTES)
    try:
        document = json.loads(text)
    except RecursionError:
        raise InputError(f"{path}: {_TOO_DEEP}") from None
    except ValueError as error:
        raise InputError(f"{path}: is not valid JSON ({error}). Mend or copy it again.") from None
    if not isinstance(document, dict):
        raise InputError(f"{path}: holds no JSON object. Check that it is the right file.")
    return document


def read_toml(path: StrPath) -> dict[str, Any]:
    text = read_text(path, DOCUMENT_LIMIT_BYTES)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{path}: {_TOO_DEEP}") from None
    except ValueError as error:
        raise InputError(f"{path}: is not valid TOML ({error}). Mend that line.") from None


def check_format(document: Mapping[str, Any], newest: int) -> None:
    """A file without a version was written by hand, for the first format."""
    version = document.get("format", 1)
    if type(version) is not int or version < 1:
        raise InputError(f"format {version!r} is not a format version. Use format = {newest}.")
    if version > newest:
        raise InputError(f"has format {version}; this release reads {newest}. Upgrade roofcast.")


def check_writable(path: StrPath) -> None:
    """Fail before long work, not after it."""
    if _is_stream(path_text(path)):
        return
    target = _real(path)
    folder = os.path.dirname(target)
    is_replaceable = os.path.isfile(target) or not os.path.lexists(target)  # no folder, no loop
    if not (is_replaceable and os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise InputError(f"{path}: cannot be written. Name a file in a folder that you can write.")


def _is_stream(path: StrPath) -> bool:
    """Whether it is a pipe or a terminal, which is written to and cannot be replaced."""
    path = os.path.expanduser(path)
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def _real(path: StrPath) -> str:
    return os.path.realpath(os.path.expanduser(path))


def check_not_an_output(path: StrPath) -> None:
    """Of an input."""
    if _OUTPUTS.get() and _real(path) in _OUTPUTS.get():
        raise InputError(f"{path}: is both read and to be written. Name another output file.")


@contextmanager
def about_to_write(paths: Iterable[StrPath]) -> Iterator[None]:
    """Checks the outputs at once. Inside, none of them can be opened as an input."""
    outputs = list(_OUTPUTS.get())
    for path in paths:
        check_writable(path)
        if _real(path) in outputs:
            raise InputError(f"{path}: is named for two outputs. Name another file for one.")
        outputs.append(_real(path))
    token = _OUTPUTS.set(tuple(outputs))
    try:
        yield
    finally:
        _OUTPUTS.reset(token)


def write_text(path: StrPath, text: str) -> None:
    write_bytes(path, text.encode(errors="surrogateescape"))


def write_bytes(path: StrPath, data: bytes) -> None:
    """The file holds either its old data or all of the new, and keeps its permissions."""
    check_writable(path)
    target = Path(_real(path))
    draft = target.with_name(f".roofcast-{secrets.token_hex(8)}")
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
    """The owner, the group, the mode and any access list, as far as this user may set them."""
    status = old.stat()
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(new, -1, status.st_gid)
            os.chown(new, status.st_uid, -1)
    if new.stat().st_gid == status.st_gid:
        shutil.copystat(old, new)
        os.utime(new)
    else:  # the old group's rights must not pass to another group
        new.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)
