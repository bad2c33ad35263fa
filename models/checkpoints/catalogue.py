"""Finds the model that a name, a Hugging Face id or a path means."""

import json
import os
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from ..base.errors import InputError, error_context, nearest
from ..base.shipped import shipped_toml
from ..files import StrPath, change_stamp, check_not_an_output, read_json, resolve_path
from ..llm.architecture import Architecture
from .config import has_family, whole_number
from .hf_reader import read_config
from .hub import (
    BESIDE_CONFIG,
    HUB_ID,
    QUANTISATION_FILE,
    SENTENCE_FILE,
    download_config,
    fetch_header,
)
from .names import known_copy, likeness
from .safetensors import at_stored_size, read_safetensors
from .tensors import weights_only

_FILE_ENDINGS = (".json", ".gguf", ".safetensors")


@cache
def shipped_models() -> dict[str, dict[str, Any]]:
    """The config of each built-in model, by its short name, with the Hub `ids` that it has."""
    return shipped_toml("models.toml")


def load_model(model: StrPath, cached: bool = True) -> Architecture:
    """A built-in model, a local one, or one on the Hub, whose id may end in `@REVISION`.

    Without `cached`, its files are read again even if they seem unchanged.
    """
    name = os.fspath(model)
    if found := _shipped(name):
        return found
    if name.startswith('{"model_type"'):
        return _from_text(name)
    path = resolve_path(name)
    if path.suffix.lower() == ".toml":
        raise InputError(
            f"{name}: is a scenario, and this takes a model. Name the model, or give the file to "
            "`roofcast simulate`, `train` or `fleet`."
        )
    if name and (os.path.exists(path) or path.suffix.lower() in _FILE_ENDINGS):
        file = path / "config.json" if path.is_dir() else path
        check_not_an_output(file)  # a cached model's file is not opened again
        return (_read_file if cached else _read_file.__wrapped__)(file, _stamps(file))
    if hub_id := HUB_ID.fullmatch(name):
        if found := _known_copy(name):
            return found
        return (_from_hub if cached else _from_hub.__wrapped__)(name, *hub_id.groups())
    raise InputError(
        f"The model {name!r} is neither built in nor a file or folder. The nearest names are "
        f"{nearest(name, shipped_models())}; `roofcast models` lists all."
    )


def hub_revision(model: Architecture) -> str | None:
    """The branch, tag or commit that the model's id named, which an engine must load too."""
    hub_id = HUB_ID.fullmatch(model.name)
    return hub_id["revision"] if hub_id else None


def is_shipped(model: str) -> bool:
    """Whether the name is that of a built-in model, which comes before a folder of that name."""
    return _shipped(model) is not None


def is_local(model: str, folder: Path) -> bool:
    """Whether the name is a path, which a stored scenario must keep pointing at."""
    return not is_shipped(model) and os.path.exists(folder / model)


@cache
def _shipped(name: str) -> Architecture | None:
    """The built-in model with this short name or Hub id, in any case."""
    wanted = name.lower()
    for key, config in shipped_models().items():
        ids = {hub_id.lower(): hub_id for hub_id in config["ids"]}
        if wanted == key or wanted in ids:
            return read_config(config, key, source=ids.get(wanted, config["ids"][0]))
    return None


@lru_cache(maxsize=256)
def _known_copy(hub_id: str) -> Architecture | None:
    """A checkpoint that is known to have a built-in model's shape. It keeps its own id."""
    if not (copy := known_copy(hub_id, shipped_models())):
        return None
    return read_config(copy, hub_id, hub_id)


@lru_cache(maxsize=16)
def _from_text(config: str) -> Architecture:
    """A config in place of a name, which is how a scenario keeps a model that has no file."""
    try:
        document = json.loads(config)
    except (ValueError, RecursionError):
        raise InputError("The model is not valid JSON. Give the path of its config.json.") from None
    return read_config(document, "the model of these sizes", "my_model")


def _stamps(file: Path) -> tuple[tuple[int, ...], ...]:
    """A cache key that changes with the file, or with another one of the same checkpoint."""
    try:
        beside = [file.with_name(name) for name in ("config.json", *BESIDE_CONFIG)]
        beside += sorted(file.parent.glob("*.safetensors*"))
    except (OSError, ValueError):
        return ()
    return tuple(map(change_stamp, (file, file.parent, *beside)))


def _as_source(path: Path) -> str:
    """The path as an engine is given it. A relative one starts with a dot, unlike any Hub id."""
    return str(path) if path.is_absolute() or str(path).startswith(".") else f"./{path}"


@lru_cache(maxsize=256)
def _read_file(file: Path, stamps: object) -> Architecture:
    """The model in a GGUF, safetensors or config file. `stamps` serves only as the cache's key."""
    if file.suffix.lower() == ".gguf":
        from .gguf import file_parts
        from .gguf_reader import read_gguf_model

        return read_gguf_model(file, _as_source(file_parts(file)[0]))
    config = file.with_name("config.json")
    if file.suffix.lower() == ".safetensors":
        tensors = read_safetensors(file)
        if not any(tensor.values for tensor in tensors):
            raise InputError(f"{file}: holds no tensors. Check that it is the right file.")
        if not (config.is_file() and file.name.startswith("model")):
            return weights_only(file.name, tensors)
    elif file != config:
        return _read_config_file(file, file.name, _as_source(file.parent))
    return _read_folder(file.parent)


def _read_folder(folder: Path) -> Architecture:
    """The model that a folder's config describes, at the size of any weights that lie beside it."""
    model = _read_config_file(folder / "config.json", folder.resolve().name, _as_source(folder))
    return at_stored_size(model, folder)


def _read_config_file(config: Path, name: str, source: str) -> Architecture:
    document = read_json(config)
    if (beside := config.with_name(QUANTISATION_FILE)).is_file():
        document.setdefault("quantization_config", read_json(beside).get("quantization"))
    # A Hub model's config lies deep in a cache, so an error names the id instead.
    with error_context(name if name == source else config):
        model = described_model(document, name, source)
    return _with_sentence_limit(model, config.with_name(SENTENCE_FILE))


def described_model(document: dict[str, Any], name: str, source: str) -> Architecture:
    """The model of a parsed config.json. Transformers builds one of a family that is not known."""
    if has_family(document):
        return read_config(document, name, source)
    from .derived.reader import derive_model

    return derive_model(document, name, source)


def _with_sentence_limit(model: Architecture, file: Path) -> Architecture:
    """The model with the context that vLLM takes from a Sentence Transformers checkpoint."""
    if not file.is_file() or (stated := read_json(file).get("max_seq_length")) is None:
        return model
    with error_context(file):
        limit = whole_number("max_seq_length", stated)
    # Other engines ignore the file, and vLLM follows it even past the model's positions. So a
    # command states the context.
    checkpoint = model.checkpoint._replace(has_plain_context=False, has_length_limit=True)
    context = min(filter(None, (limit, model.context)), default=None)
    return replace(model, context=context, checkpoint=checkpoint)


@lru_cache(maxsize=256)
def _from_hub(name: str, repository: str, revision: str | None) -> Architecture:
    similar_names = nearest(Path(repository).name, shipped_models())
    try:
        config = download_config(repository, revision, similar_names)
    except InputError as error:
        if model := _by_name(name, repository, cause=str(error).partition(" The nearest")[0]):
            return model
        raise
    model = replace(_read_config_file(config, name, name), source=repository)
    return at_stored_size(model, config.parent, partial(fetch_header, repository, revision))


def _by_name(name: str, repository: str, cause: str) -> Architecture | None:
    """The shape of the built-in model that a repository is named after, in the type that it states.

    It keeps its own id, so that commands and scenarios load the real checkpoint.
    """
    if not (like := likeness(repository)) or "gguf" in repository.lower():
        return None
    config = shipped_models()[like.key]
    if like.dtype:
        if like.scheme is None:
            return None
        stored = read_config(config, name, repository).precision.quantised or ""
        if not stored.startswith(like.dtype):
            config = config | {"quantization_config": like.scheme}
    model = read_config(config, name, repository)
    if like.scheme and not model.precision.weight_dtype.startswith(like.dtype or ""):
        return None  # Its config has types of its own for some parts.
    caveat = f"By its name, {name} is taken to be {like.key} in {model.precision.weight_dtype}."
    return replace(model, caveats=(*model.caveats, f"{caveat} {cause}"))
