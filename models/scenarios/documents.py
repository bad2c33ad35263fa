"""The steps that all readers of scenario files share."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..base import units
from ..base.errors import InputError, error_context
from ..base.settings import Options
from ..base.validation import check_keys
from ..files import StrPath, check_format, read_toml

SCENARIO_FORMAT = 1  # the version of serving and fleet files
_MAX_TABLES = 1000

Document = dict[str, Any]
"""A TOML table, as it was read."""


@contextmanager
def open_scenario(path: StrPath, newest_format: int = SCENARIO_FORMAT) -> Iterator[Document]:
    """Read a scenario file. Any InputError that is raised inside then names the file."""
    document = read_toml(path)
    with error_context(path):
        check_format(document, newest_format)
        yield document


def flatten(
    document: Mapping[str, Any],
    options: Options,
    sections: Collection[str] = (),
    other_keys: Collection[str] = (),
) -> Document:
    """Return a document's values by flat name, unparsed, and refuse any key that is not known.

    Sections only group keys for the reader, so a key may stand in any of them, or at the top.
    """
    keys = [*options, *other_keys]
    check_keys(document, [*keys, *sections, "format", "record", "study"])
    require_units(document, options)
    values = {key: value for key, value in document.items() if key in keys}
    for name in sections:
        if not isinstance(section := document.get(name, {}), dict):
            raise InputError(f"{name} is not a section. Start it with a line [{name}].")
        check_keys(section, keys)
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
