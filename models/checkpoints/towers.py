"""Counts the parameters of image towers and encoders' heads, by the sums in `data/towers.toml`."""

from collections.abc import Mapping
from typing import Any

from ..base.errors import InputError
from ..base.formula import Formula
from ..base.shipped import shipped_toml
from .config import Config, whole_number

_COUNTED = ("id2label", "deepstack_visual_indexes")  # lists that stand for their length
_PARTS = {
    name: part
    for key, part in shipped_toml("towers.toml").items()
    for name in (key, *part.get("also", ()))
}


def tower_parameters(config: Config, document: Mapping[str, Any]) -> dict[str, int | None]:
    """The parameters of each part beside the layers, or None for one that is not described."""
    counts: dict[str, int | None] = {}
    if isinstance(vision := document.get("vision_config"), dict):
        counts["vision tower"] = _count(
            str(document.get("model_type")), {"text": config.hidden} | vision
        )
    if document.get("audio_config"):
        counts["audio tower"] = None
    if not config.is_decoder:
        classes = config.items("architectures") or [config.family["Encoder"]]
        counts["head"] = _count(str(classes[0]).removeprefix("XLM"), config.values)
    return counts


def _count(name: str, values: Mapping[str, Any]) -> int | None:
    """The formula is shipped, and the part's config supplies only its numbers."""
    if (part := _PARTS.get(name)) is None:
        return None

    def size(key: str) -> int:
        if (value := values.get(key)) is None:
            value = part.get("defaults", {}).get(key)
        if isinstance(value, bool):
            return value
        if isinstance(value, list | dict) and key in _COUNTED:
            return len(value)
        if not value:
            raise InputError(f"{key} of the {name} part is missing or 0. Add it.")
        return whole_number(key, value)

    return round(Formula(f"({part['parameters']})").value(size))
