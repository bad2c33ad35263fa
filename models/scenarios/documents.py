"""The steps that all readers and writers of scenario files share."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from ...data import FOLDER
from ..base import units
from ..base.errors import InputError, error_context, nearest
from ..base.settings import Options
from ..base.validation import check_keys
from ..files import StrPath, check_format, read_toml
from .paths import folder_of, rebase_paths

SCENARIO_FORMAT = 1  # the version of serving and fleet files
_MAX_TABLES = 1000

Document = dict[str, Any]
"""A TOML table, as it was read."""


@contextmanager
def open_scenario(path: StrPath, newest_format: int = SCENARIO_FORMAT) -> Iterator[Document]:
    """Read a scenario file, so that its paths count from the working folder.

    Any InputError that is raised inside the block names the file.
    """
    document = read_toml(path)
    with error_context(path):
        check_format(document, newest_format)
        yield rebase_paths(document, folder_of(path))


def scenario_text(document: Document, record: Mapping[str, object]) -> str:
    """Return a document as TOML, to be saved with `write_scenario`, which mends its paths.

    `record` says what made the file, and is never read back.
    """
    return tomli_w.dumps(_without_none(document | {"record": dict(record)}))


def _without_none(table: Document) -> Document:
    return {
        key: _without_none(value) if isinstance(value, dict) else value
        for key, value in table.items()
        if value is not None
    }


class Catalogue(NamedTuple):
    """The scenarios that ship in one folder of `data/`."""

    folder: str
    noun: str  # what a message calls one of them
    command: str  # the command that lists them

    def paths(self) -> dict[str, Path]:
        """Return every file by its name."""
        return {path.stem: path for path in sorted((FOLDER / self.folder).glob("*.toml"))}

    def find(self, name: str) -> Path:
        """Return the file of this name, or suggest the nearest names."""
        paths = self.paths()
        if name not in paths:
            raise InputError(
                f"No {self.noun} is called {name[:60]!r}. The nearest are {nearest(name, paths)}; "
                f"`{self.command}` lists all."
            )
        return paths[name]


def flatten(
    document: Mapping[str, Any],
    options: Options,
    sections: Collection[str] = (),
) -> Document:
    """Return a document's values by flat name, unparsed, and refuse any key that is not known.

    Sections only group keys for the reader, so a key may stand in any of them, or at the top.
    """
    check_keys(document, [*options, *sections, "format", "record", "study"])
    require_units(document, options)
    values = {key: value for key, value in document.items() if key in options}
    for name in sections:
        if not isinstance(section := document.get(name, {}), dict):
            raise InputError(f"{name} is not a section. Start it with a line [{name}].")
        check_keys(section, options)
        if twice := values.keys() & section.keys():
            raise InputError(f"{min(twice)} is given twice. Keep one.")
        values |= section
    return values


def is_time(key: str, options: Options) -> bool:
    """Whether a key holds a time. `at` and `every` are keys of an outage or a queued job."""
    return options[key].parse is units.seconds if key in options else key in ("at", "every")


def require_units(table: Mapping[str, Any], options: Options) -> None:
    """Refuse a time with no unit, at any depth: `ttft = 200` may mean either s or ms."""
    for key, value in table.items():
        if is_time(key, options) and isinstance(value, int | float) and value:
            raise InputError(
                f'{key} = {value} has no unit. Write it like "{value}s" or "{value}ms".'
            )
        for inner in value if isinstance(value, list) else [value]:
            if isinstance(inner, dict) and key not in ("study", "record"):
                require_units(inner, options)


def require_model(values: Mapping[str, object]) -> None:
    """Refuse a scenario that names no model."""
    if "model" not in values:
        raise InputError('has no model. Add a line like model = "llama-3.1-8b" at the top.')


def pop_tables(document: Document, key: str) -> list[Document]:
    """Take the `[[key]]` tables out of a document. With none, there is one empty table."""
    if (singular := key.removesuffix("s")) in document:
        raise InputError(f"{singular!r} is not a known key. Write [[{key}]].")
    tables = document.pop(key, [{}])
    if not (isinstance(tables, list) and tables and all(isinstance(t, dict) for t in tables)):
        raise InputError(f"{key} is not a list of tables. Start each with a line [[{key}]].")
    if len(tables) > _MAX_TABLES:
        raise InputError(f"has over {_MAX_TABLES:,} {key}. Merge some.")
    return tables
