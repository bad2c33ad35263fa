"""Tells which built-in model a checkpoint is a copy of, where only its name is known."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from ..base.dtypes import DTYPE_ALIASES, DTYPES
from ..base.shipped import shipped_toml

_GGUF_TYPE = re.compile(r"(?<![a-z0-9])(?:i?q\d(?:_[a-z0-9]{1,3}){1,2}|f16|f32)(?![a-z0-9])")
_CONTEXT = "max_position_embeddings"
_SEPARATORS = re.compile(r"[-_:.\s]+")


class Likeness(NamedTuple):
    """The built-in model whose name differs from another only by publisher, tuning or type."""

    key: str
    hub_id: str
    dtype: str | None  # that the other name states, unless the built-in model's does too
    scheme: Mapping[str, Any] | None  # that type's `quantization_config`; GGUF's types have none


@cache
def name_facts() -> dict[str, Any]:
    """Return `data/model_names.toml`, which explains its entries."""
    return shipped_toml("model_names.toml")


def known_copy(hub_id: str, built_in: Mapping[str, Mapping[str, Any]]) -> dict[str, Any] | None:
    """Return the config of a sibling of a built-in model, or of a mirror of either, by its id."""
    facts = name_facts()
    known: list[tuple[str, Mapping[str, Any], dict[str, int]]]
    known = [(each, config, {}) for config in built_in.values() for each in config["ids"]]
    for key, contexts in facts["siblings"].items():
        known += [(each, built_in[key], {_CONTEXT: own}) for each, own in contexts.items()]
    publisher, name = _publisher_and_name(hub_id)
    for each, config, changed in known:
        owner, own_name = _publisher_and_name(each)
        if name == own_name and publisher in (owner, *facts["mirrors"]):
            return {**config, **changed}
    return None


def _publisher_and_name(hub_id: str) -> tuple[str, str]:
    """Meta has published its models both with its own name in front and without."""
    publisher, _, name = hub_id.lower().partition("/")
    return publisher, name.removeprefix("meta-")


def likeness(name: str) -> Likeness | None:
    """Return the built-in model that a Hub id, a folder or a GGUF file is named after, if any.

    Any word that is not known to leave the shape as it is, such as "pruned", makes it another.
    """
    shape, dtype, scheme = _read_name(name)
    alike = _built_in_names().get(shape)
    if not alike or (dtype and dtype not in DTYPES):
        return None
    if dtype in alike:
        return Likeness(*alike[dtype], None, None)
    return Likeness(*(alike.get(None) or next(iter(alike.values()))), dtype, scheme)


def _read_name(name: str) -> tuple[str, str | None, Mapping[str, Any] | None]:
    """Return the words that tell one shape from another, and any stated type with its scheme."""
    name = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$|@.*", "", name.lower())
    rows = name_facts()["types"]
    others = {"", *name_facts()["tunings"], *(word for each in rows for word in each["words"])}
    publisher, _, last = name.rpartition("/")
    words = _SEPARATORS.split(_GGUF_TYPE.sub("", last))
    shape = "-".join(word for word in words if word not in others)
    if found := _GGUF_TYPE.search(last):
        return shape, DTYPE_ALIASES.get(found[0], found[0]), None
    for row in rows:
        if set(row["words"]) <= set(words) and publisher in row.get("publishers", [publisher]):
            return shape, row["dtype"], row["scheme"]
    return shape, None, None


@cache
def _built_in_names() -> dict[str, dict[str | None, tuple[str, str]]]:
    """Each built-in model's key and Hub id, by the shape and then the type that its names state."""
    names: dict[str, dict[str | None, tuple[str, str]]] = {}
    for key, config in shipped_toml("models.toml").items():
        for name in (*config["ids"], key):
            shape, dtype, _ = _read_name(name)
            hub_id = config["ids"][0] if name == key else name
            names.setdefault(shape, {}).setdefault(dtype, (key, hub_id))
    return names
