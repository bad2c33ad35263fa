"""What the Hugging Face Hub really gives: revisions and refusals."""

import json
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import errors

from roofcast import InputError
from roofcast.models.checkpoints.catalogue import hub_revision, load_model


@pytest.fixture
def hub(monkeypatch, write, sample_text):
    config = json.loads(sample_text("config.json"))

    def download(repository, name, revision=None):
        response = SimpleNamespace(status_code=401, headers={}, request=None)
        if repository == "org/private":
            raise errors.RepositoryNotFoundError("401", response=response)
        if revision not in (None, "refs/pr/2"):
            raise errors.RevisionNotFoundError("404", response=response)
        if (repository, name) == ("org/sentences", "sentence_bert_config.json"):
            return write(f"{revision}/{name}", {"max_seq_length": 256, "do_lower_case": False})
        if name != "config.json":
            raise FileNotFoundError(name)
        return write(f"{revision}/{name}", config | {"num_hidden_layers": 2 if revision else 3})

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)


def test_an_id_may_name_a_revision(hub):
    main, other = load_model("org/revised"), load_model("org/revised@refs/pr/2")
    assert other.parameters < main.parameters
    assert (other.source, hub_revision(other), hub_revision(main)) == (
        "org/revised",
        "refs/pr/2",
        None,
    )


def test_sentence_transformers_limit_is_fetched(hub):
    assert load_model("org/plain").context > load_model("org/sentences").context == 256


@pytest.mark.parametrize(
    ("name", "said"), [("org/private", "hf auth login"), ("org/revised@v9", "no revision 'v9'")]
)
def test_the_hubs_refusals_are_explained(hub, name, said):
    with pytest.raises(InputError, match=said):
        load_model(name)
