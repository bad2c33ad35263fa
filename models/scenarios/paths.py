"""The paths in a scenario.

In a file they count from the file's folder. In memory, and so in every result, they count from
the working folder, and are absolute only where the user typed them so.
"""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tomli
import tomli_w

from ...data import FOLDER
from ..checkpoints.catalogue import is_local, is_shipped
from ..files import SHIPPED_PREFIX, StrPath, resolve_path, write_text
from ..hardware.devices import is_device_file
from ..metrics.urls import is_url

_DATA = FOLDER.resolve()
_FILE_KEYS = ("trace", "dataset", "calibration", "prices")
_LABEL_SECTIONS = (
    "record",
    "price",
    "prefill_price",
)  # they name files, but those are never opened


def folder_of(path: StrPath) -> Path:
    """Return the folder that a file's paths count from. It is relative if `path` is."""
    folder = resolve_path(path).resolve().parent
    return folder if resolve_path(path).is_absolute() else Path(os.path.relpath(folder))


def rebase_paths(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return `values` with their paths, which count from `folder`, from the working folder."""

    def anchor(path: str) -> str:
        joined = _shortest(folder / path)
        if joined.is_relative_to(_DATA) and not os.path.isabs(path):
            return SHIPPED_PREFIX + joined.relative_to(_DATA).as_posix()
        return str(joined)

    return dict(_with_paths(values, folder, anchor))


def _shortest(path: Path) -> Path:
    """Drop a path's needless steps, minding that `..` after a link leaves the link's target."""
    plain = Path(os.path.normpath(path))
    real = os.path.realpath(path)
    if os.path.realpath(plain) == real:
        return plain
    return Path(real if path.is_absolute() else os.path.relpath(real))


def write_scenario(path: StrPath, text: str) -> None:
    """Save a scenario whose paths count from the working folder, so that they count from its own.

    An absolute path stays absolute, unless it leads into the scenario's folder.
    """
    folder = resolve_path(path).resolve().parent

    def relative(named: str) -> str:
        if os.path.isabs(named) and not Path(named).is_relative_to(folder):
            return named
        return Path(os.path.relpath(_shortest(Path(named)), folder)).as_posix()

    document = _with_paths(tomli.loads(text), Path(), relative)
    for labels in (document.get(section, {}) for section in _LABEL_SECTIONS):
        for key, label in labels.items():
            if isinstance(label, str):
                labels[key] = label.removeprefix(f"{folder}{os.sep}")
    write_text(path, tomli_w.dumps(document))


def names_file(key: str, value: str) -> bool:
    """Whether a scenario's key has a file as its value. It does not judge a model's name."""
    is_file = key in _FILE_KEYS or (key.endswith("gpu") and is_device_file(value))
    return is_file and not is_url(value)


def _with_paths(value: Any, folder: Path, move: Callable[[str], str], key: str = "") -> Any:
    """Apply `move` to a document's paths, at any depth. They count from `folder`."""
    if isinstance(value, Mapping) and key not in _LABEL_SECTIONS:
        return {name: _with_paths(item, folder, move, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_paths(item, folder, move, key) for item in value]
    if not isinstance(value, str) or value.startswith(("~", SHIPPED_PREFIX)):
        return value
    if names_file(key, value):
        return move(value)
    if key.endswith("model") and is_local(value, folder):
        moved = move(value)
        # A folder may have the name of a built-in model, which would be taken in its place.
        return f"./{moved}" if is_shipped(moved) else moved
    return value
