"""A model's config and the sizes of its weights from the Hugging Face Hub, through the Hub's cache,
token and offline mode."""

import re
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path

from ..base.errors import InputError
from .safetensors import INDEX_FILE, SINGLE_FILE, header_tensor
from .tensors import Tensor

QUANTISATION_FILE = "hf_quant_config.json"  # where NVIDIA's ModelOpt describes a checkpoint
SENTENCE_FILE = "sentence_bert_config.json"  # where Sentence Transformers limits a text's length
BESIDE_CONFIG = (QUANTISATION_FILE, SENTENCE_FILE)
HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\w[\w./-]*))?")


def download_config(repository: str, revision: str | None, similar_names: str) -> Path:
    """The path of the model's config.json, beside any index of its weights. No weights are fetched.

    `similar_names` are the built-in models to suggest if the Hub has no such repository.
    """
    import huggingface_hub
    from huggingface_hub import errors

    download = partial(huggingface_hub.hf_hub_download, repository, revision=revision)
    try:
        config = Path(download("config.json"))
    except Exception as error:  # the Hub's client and its transport share no base class
        raise InputError(_explained(error, repository, revision, similar_names)) from None
    for name in BESIDE_CONFIG:
        with suppress(errors.EntryNotFoundError, OSError):  # most repositories have none
            download(name)
    with suppress(Exception):  # without it, the config gives the size
        download(INDEX_FILE)
    return config


def fetch_header(repository: str, revision: str | None) -> list[Tensor]:
    """The tensors of a checkpoint in one file, from its first bytes, or none if that fails."""
    import huggingface_hub

    try:
        header = huggingface_hub.parse_safetensors_file_metadata(
            repository, SINGLE_FILE, revision=revision
        )
        return [
            header_tensor(name, each.dtype, each.shape, each.data_offsets)
            for name, each in header.tensors.items()
        ]
    except Exception:  # the Hub's client and its transport share no base class
        return []


def _explained(error: Exception, repository: str, revision: str | None, similar_names: str) -> str:
    """The message for a failed download, with its likeliest cause and the cure."""
    from huggingface_hub import constants, errors

    causes = (error, error.__cause__)
    statuses = {getattr(getattr(each, "response", None), "status_code", None) for each in causes}
    if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
        return (
            f"{repository} is a gated model. Accept its licence on huggingface.co and run "
            "`hf auth login`, or give the path of its config.json."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repository} has no revision {revision!r}. Name a branch, a tag or a commit of it."
    if isinstance(error, errors.RepositoryNotFoundError) or HTTPStatus.UNAUTHORIZED in statuses:
        return (
            f"{repository} is no folder here, and on Hugging Face it is private or does not exist. "
            "Check the id, and for a private model run `hf auth login`. The nearest built-in names "
            f"are {similar_names}."
        )
    if constants.HF_HUB_OFFLINE:
        return (
            f"{repository}{f'@{revision}' if revision else ''} is not in the Hugging Face cache, "
            "and HF_HUB_OFFLINE is set. Unset it, or give the path of the model's config.json."
        )
    return (
        f"{repository} is no folder here, and its config.json could not be fetched from Hugging "
        f"Face ({type(error).__name__}). Check the id and the network, or give the file's "
        f"path. The nearest built-in names are {similar_names}."
    )
