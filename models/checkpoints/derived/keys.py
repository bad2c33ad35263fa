"""What can be said of a config's keys without its family: which are unknown, and which absurd."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ...base.shipped import shipped_toml
from ..config import as_table, whole_number
from ..layers.kinds import MAX_LAYERS

_MOST_LISTED = 12
_LARGEST = (
    (re.compile(r"(num|n)_\w*layers?|depth"), MAX_LAYERS),
    (re.compile(r"(num|n)_\w*(experts|heads?|groups?|labels)|\w+_iters"), 2**16),
    (re.compile(r"\w+_(size|dim|rank|positions|embeddings)|d_model|n_embd"), 2**31),
)
# These change what a model computes or how it was trained, but neither a shape nor its cache.
_SHAPELESS = re.compile(
    r"(^|_)(eps|epsilon|dropout|pdrop|initializer|init|token_ids?|token_index|act|activation|loss"
    r"|rope|theta|scale|scaling|multiplier|softcapping|version|config|dtype|tokenizer|summary)(_|$)|^(_|use_cache$|auto_map$)"
)


def check_sizes(table: Mapping[str, Any]) -> None:
    """Refuse the sizes that would take Transformers hours, or all the memory, to build."""
    for key, value in table.items():
        if isinstance(value, dict):
            check_sizes(value)
        elif isinstance(value, int | float):
            for pattern, largest in _LARGEST:
                if value > largest and pattern.fullmatch(key):
                    whole_number(key, value, largest)


def unknown_keys(document: Mapping[str, Any]) -> list[str]:
    """The keys that may shape the language model, and that no reader of roofcast knows."""
    return keys_outside(document, _words_of_readers())


def keys_outside(document: Mapping[str, Any], words: Iterable[str]) -> list[str]:
    """The keys that are set, may shape the language model, and are not among the `words`."""
    keys = {**document, **as_table(document.get("text_config"))}
    stated = {key for key, value in keys.items() if value and not _SHAPELESS.search(key)}
    return sorted(stated.difference(words))


def words_in(files: Iterable[Path]) -> set[str]:
    """The identifiers in source files, which include every key that their code can read."""
    return set().union(*map(_words_in_file, files))


@cache
def _words_in_file(file: Path) -> set[str]:
    return set(re.findall(r"\w+", file.read_text("utf-8")))


def listed(keys: Sequence[str]) -> str:
    """Keys as a message names them."""
    more = f" and {len(keys) - _MOST_LISTED} more" * (len(keys) > _MOST_LISTED)
    return ", ".join(repr(key[:40])[1:-1] for key in keys[:_MOST_LISTED]) + more


@cache
def _words_of_readers() -> set[str]:
    readers = Path(__file__).parents[1]
    tables = repr([shipped_toml(name) for name in ("families.toml", "checkpoints.toml")])
    files = [*readers.glob("*.py"), *readers.glob("layers/*.py")]
    return words_in(files) | set(re.findall(r"\w+", tables))
