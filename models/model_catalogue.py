"""Finds the model that a name, a Hugging Face id or a path means."""

import os
import re
from functools import cache
from pathlib import Path
from typing import Any

from ..data import FOLDER
from .architecture import Architecture
from .decoder import read_decoder
from .errors import InputError, blame, nearest
from .files import StrPath, read_json, read_toml

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_QUANTISATION_FILE = "hf_quant_config.json"  # where NVIDIA's ModelOpt describes a checkpoint


@cache
def shipped_models() -> dict[str, dict[str, Any]]:
    return read_toml(FOLDER / "models.toml")


def load_model(model: StrPath) -> Architecture:
    name = os.fspath(model)
    if found := _shipped(name):
        return found
    path = Path(os.path.expanduser(name))
    if path.suffix == ".gguf":
        raise InputError(
            f"{name}: GGUF files cannot be read. Name the model that it was made from, and give "
            "its type with --weight-dtype, such as q4_k_m."
        )
    if name and (os.path.exists(path) or path.suffix == ".json"):
        config = path / "config.json" if path.is_dir() else path
        folder = config.resolve().parent
        return _read(config, folder.name if config.name == "config.json" else name, str(folder))
    if _HUB_ID.fullmatch(name):
        return _read(_download(name), name, name)
    raise InputError(
        f"The model {name!r} is neither built in nor a file or folder. The nearest names are "
        f"{nearest(name, shipped_models())}; `roofcast models` lists all."
    )


def is_local(model: str, folder: Path) -> bool:
    """Whether the name is a path, which a stored scenario must keep pointing at."""
    return _shipped(model) is None and os.path.exists(folder / model)


@cache
def _shipped(name: str) -> Architecture | None:
    wanted = name.lower()
    for key, shape in shipped_models().items():
        ids = {hub_id.lower(): hub_id for hub_id in shape["ids"]}
        if wanted == key or wanted in ids:
            return read_decoder(shape, key, ids.get(wanted, shape["ids"][0]))
    return None


def _read(config: Path, name: str, source: str) -> Architecture:
    document = read_json(config)
    if (beside := config.with_name(_QUANTISATION_FILE)).is_file():
        document.setdefault("quantization_config", read_json(beside).get("quantization"))
    with blame(name if name == source else config):
        return read_decoder(document, name, source)


def _download(hub_id: str) -> Path:
    """Only the config files, through the Hub's own cache, token and offline mode."""
    import huggingface_hub
    from huggingface_hub import errors

    try:
        config = Path(huggingface_hub.hf_hub_download(hub_id, "config.json"))
    except errors.GatedRepoError:
        raise InputError(
            f"{hub_id} is a gated model. Accept its licence on huggingface.co and run "
            "`hf auth login`, or give the path of its config.json."
        ) from None
    except Exception as error:  # the Hub's client and its transport share no base class
        raise InputError(
            f"{hub_id} is no folder here, and its config.json could not be fetched from Hugging "
            f"Face ({type(error).__name__}). Check the id and the network, or give the file's "
            f"path. The nearest built-in names are {nearest(Path(hub_id).name, shipped_models())}."
        ) from None
    try:
        huggingface_hub.hf_hub_download(hub_id, _QUANTISATION_FILE)  # lands beside the config
    except (errors.EntryNotFoundError, OSError):
        return config  # most repositories have none
    return config
