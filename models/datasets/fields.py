"""The fields in which a data set keeps each part of an example, as a count or as a text."""

from collections.abc import Mapping
from functools import cache, lru_cache

from ..base.shipped import shipped_toml
from ..files.csv_tables import column_key, column_words

Record = Mapping[str, object]

_PARTS = ("whole", "prompt", "completion", "chosen", "rejected")


@cache
def _names(kind: str) -> dict[str, list[str]]:
    """Return the names of the fields that hold the `counts` or the `texts` of each part."""
    table = shipped_toml("datasets.toml")[kind]
    if kind == "texts":
        return dict(table)
    return {
        part: table[part].get("names")
        or [f"{stem}_{ending}" for ending in table["endings"] for stem in table[part]["stems"]]
        for part in _PARTS
    }


def known_names(kind: str) -> list[str]:
    """Return the names of all the fields that hold `counts`, or `texts`."""
    return [name for own in _names(kind).values() for name in own]


@lru_cache(maxsize=256)
def fields_by_part(keys: tuple[str, ...], kind: str) -> dict[str, list[str]]:
    """Return the keys that hold each part, in order of preference. Absent parts are left out."""
    spelled = {column_key(key): key for key in keys}
    found = {
        part: [spelled[key] for key in map(column_key, names) if key in spelled]
        for part, names in _names(kind).items()
    }
    return {part: own for part, own in found.items() if own}


@lru_cache(maxsize=256)
def guessed_length(keys: tuple[str, ...]) -> str | None:
    """Return the one key that must hold an example's length, where none has a known name."""
    if fields_by_part(keys, "counts") or fields_by_part(keys, "texts"):
        return None
    table = shipped_toml("datasets.toml")["guesses"]
    words = {key: set(column_words(key).split()) for key in keys}
    likely = [key for key, own in words.items() if own and own.isdisjoint(table["other_words"])]
    named = [key for key in likely if not words[key].isdisjoint(table["words"])]
    return (named or likely)[0] if len(named or likely) == 1 else None


def frequency_names() -> list[str]:
    """Return the names of a histogram's column that says how many examples have a length."""
    return list(shipped_toml("datasets.toml")["guesses"]["frequencies"])
