"""Parsers that take the names of Transformers, PEFT and their front ends for a job's options."""

from collections.abc import Collection
from typing import Any

from ..base.errors import check_choice
from ..base.settings import Several, word
from ..base.shipped import shipped_toml

LORA_TARGETS = ("q", "k", "v", "o", "gate", "up", "down")


def _spellings(option: str) -> dict[str, Any]:
    spellings: dict[str, Any] = shipped_toml("spellings.toml")[option]
    return spellings


def joined_words(joined: str) -> list[str]:
    """Split a list that is joined with `+`, commas or spaces."""
    return joined.replace(",", " ").replace("+", " ").split() or [joined]


def optimizer_name(key: str, given: object) -> object:
    """Parse an optimizer. A name such as `paged_adamw_8bit` sets other options too."""
    name = word(key, given)
    options = _spellings("optimizer").get(name)
    return Several(options) if options else name


def projections_of(module: str) -> list[str]:
    """Return the `LORA_TARGETS` that a name such as `self_attn.qkv_proj` stands for, if any."""
    name = module.lower().replace("-", "_").rpartition(".")[2]
    short = name.removesuffix("_proj")
    if short in LORA_TARGETS:
        return [short]
    spellings = _spellings("lora_targets")
    meaning = spellings.get(name) or spellings.get(short)
    return joined_words(meaning) if meaning else []


def peft_targets(model_type: str, modules: str | list[str] | None) -> str | list[str]:
    """Return what PEFT makes of `target_modules` in a model, where that is none or `all-linear`."""
    if not modules:
        return joined_words(_spellings("default_lora_targets").get(model_type, "q+v"))
    if modules == "all-linear" and (own := _spellings("all_linear_targets").get(model_type)):
        return joined_words(own)
    return modules


def joined_targets(projections: Collection[str]) -> str:
    """Return projections as a value of `lora_targets`, in their usual order."""
    return "+".join(name for name in LORA_TARGETS if name in projections)


def _modules(key: str, given: object) -> list[str]:
    listed = given if isinstance(given, list | tuple | set | frozenset) and given else [given]
    return [module for each in listed for module in joined_words(word(key, each))]


def module_names(key: str, given: object) -> str:
    """Parse the names of modules, as text or a list, into projections in their usual order."""
    found: set[str] = set()
    for module in _modules(key, given):
        if not (projections := projections_of(module)):
            check_choice(key, module, (*LORA_TARGETS, "all-linear"))
        found.update(projections)
    return joined_targets(found)


def end_names(key: str, given: object) -> str:
    """Parse the names of the embedding and the output layer, as in PEFT's `modules_to_save`."""
    spellings = _spellings("trained_modules")
    return "+".join(sorted({spellings.get(name, name) for name in _modules(key, given)}))
