"""A config.json seen through its family: one name for each key, with defaults and traits."""

from collections.abc import Mapping
from copy import copy
from functools import cache
from typing import Any

from ..base.errors import InputError
from ..base.shipped import shipped_toml

_MAX_DIMENSION = 2**27
_MEND = "Add it, or copy the model's config.json again."
CONVENTIONS = shipped_toml("checkpoints.toml")  # what holds for every family


@cache
def _written_families() -> dict[str, dict[str, Any]]:
    merged: dict[str, dict[str, Any]] = {}
    for name, family in shipped_toml("families.toml").items():
        merged[name] = merged.get(family.pop("like", "base"), {}) | family
    return merged


@cache
def families() -> dict[str, dict[str, Any]]:
    """The defaults and traits of each `model_type`, merged with those of the family it is like."""
    return {name: family for name, family in _written_families().items() if name != "base"}


def has_family(document: Mapping[str, Any]) -> bool:
    """False only for a config whose `model_type` is none of the `families`."""
    model_type = _language_keys(document).get("model_type")
    return not isinstance(model_type, str) or model_type.removesuffix("_text") in families()


def not_understood(key: str, value: Any) -> InputError:
    """The refusal of a key that adds a part for which there is no block kind."""
    return InputError(
        f"roofcast does not understand a model with {key} = {value!r:.40}, "
        "and will not guess at it. Try the nearest model without that part."
    )


def whole_number(key: str, value: Any, largest: int = _MAX_DIMENSION) -> int:
    """A file's value as a size from 0 to `largest`, or an InputError that names its key."""
    if type(value) not in (int, float) or not 0 <= value <= largest or value % 1:
        raise InputError(f"{key} is {value!r:.40}. Give a whole number from 1 to {largest:,}.")
    return int(value)


def as_table(value: object) -> Mapping[str, Any]:
    """A JSON object, or an empty one in place of any other value."""
    return value if isinstance(value, dict) else {}


def _spellings(key: str) -> list[str]:
    return [key, *CONVENTIONS["aliases"].get(key, ())]


def _language_keys(document: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's keys. Those of the `nested_tables` also get a name such as `a.b`."""
    values = {**document, **as_table(document.get("text_config"))}
    nested = {
        f"{table}.{key}": value
        for table in CONVENTIONS["nested_tables"]
        for key, value in as_table(values.get(table)).items()
    }
    return {**as_table(values.get("attn_config")), **nested, **values}


class Config:
    """The keys of a language model, which a multimodal config nests under `text_config`.

    Lower-case keys come from the file, or else from its family's defaults. Capitalised traits come
    from the family alone; the head of `data/families.toml` explains each. A `family` that is given
    holds the traits, beyond the usual ones, of a `model_type` that the file does not have.
    """

    def __init__(
        self, document: Mapping[str, Any], family: Mapping[str, Any] | None = None
    ) -> None:
        self.values = _language_keys(document)
        model_type = self.values.get("model_type")
        if not isinstance(model_type, str):
            raise InputError("has no model_type. Give the config.json of a Hugging Face model.")
        self.model_type = model_type.removesuffix("_text")
        if family is None and self.model_type not in families():
            raise InputError(
                f"roofcast does not understand the architecture {model_type[:40]!r}, and will not "
                f"guess at it. It reads these model types: {', '.join(sorted(families()))}."
            )
        own = families()[self.model_type] if family is None else family
        self.family = {**_written_families()["base"], **own}
        if "tie_word_embeddings" in document and not self.has("InnerHead"):
            self.values["tie_word_embeddings"] = document["tie_word_embeddings"]
        for names in map(_spellings, self.family["Required"]):
            if self.values.keys().isdisjoint(names):
                raise InputError(f"{' or '.join(names)} is missing. {_MEND}")
        self.hidden = self.size("hidden_size")  # the width of the residual stream

    def with_keys(self, keys: Mapping[str, Any]) -> "Config":
        """The config with other values for some keys, as one layer has them."""
        edited = copy(self)
        edited.values = {**self.values, **keys}
        return edited

    def get(self, key: str) -> Any:
        """A key's value under any of its spellings. An explicit null switches the default off."""
        names = _spellings(key)
        for source in (self.values, self.family):
            if found := [source[name] for name in names if name in source]:
                return next((value for value in found if value is not None), None)
        return None

    def trait(self, name: str) -> Any:
        """A trait's value. Where the family gives text, that names the key which decides it."""
        value = self.family.get(name, False)
        if not isinstance(value, str):
            return value
        key = value.removeprefix("not ")
        return self.get(key) if key == value else not self.get(key)

    def has(self, name: str) -> bool:
        """Whether a trait is on."""
        return bool(self.trait(name))

    @property
    def is_decoder(self) -> bool:
        """Whether the model is decoder-only. A config can make an encoder of a decoder's family."""
        # Gemma 4 gives the second key as "vision", which leaves its text causal.
        is_bidirectional = (
            self.get("is_causal") is False or self.get("use_bidirectional_attention") is True
        )
        return not (is_bidirectional or "Encoder" in self.family)

    def optional(self, key: str, largest: int = _MAX_DIMENSION, default: int = 0) -> int:
        """A size that may be 0, or `default` where the config has none."""
        value = self.get(key)
        return default if value is None else whole_number(key, value, largest)

    def size(self, key: str, largest: int = _MAX_DIMENSION) -> int:
        """A size that the config must have."""
        if value := self.optional(key, largest):
            return value
        raise InputError(f"{key} is missing or 0. {_MEND}")

    def items(self, key: str) -> list[Any]:
        """A list, which is empty where the config has none."""
        value = self.get(key)
        if not isinstance(value, list | None):
            raise InputError(f"{key} is {value!r:.40}. Give a list.")
        return value or []

    def indices(self, key: str) -> list[int]:
        """A list of layers, which may be written as a string with commas."""
        value = self.get(key)
        if not isinstance(value, str):
            return [whole_number(key, each) for each in self.items(key)]
        words = filter(None, map(str.strip, value.split(",")))
        return [whole_number(key, int(w) if w.isdecimal() and len(w) < 9 else w) for w in words]
