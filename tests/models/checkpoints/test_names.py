"""A checkpoint that cannot be fetched is sized by its name, or not at all."""

import pytest

from roofcast.models.base.errors import InputError
from roofcast.models.checkpoints import catalogue
from roofcast.models.serving.deployment import Deployment
from roofcast.models.serving.resolve import resolve


@pytest.fixture(autouse=True)
def _no_hub(monkeypatch):
    def refuse(repository, *_):
        raise InputError(f"{repository} is out of reach.")

    monkeypatch.setattr(catalogue, "download_config", refuse)


@pytest.mark.parametrize(
    "hub_id",
    [
        "Qwen/Qwen3-32B-FP8",
        "Qwen/Qwen3-4B-AWQ",
        "meta-llama/Llama-3.1-405B-Instruct-FP8",
        "unsloth/llama-3-8b-Instruct-bnb-4bit",
    ],
)
def test_a_name_gives_the_size_of_the_published_checkpoint(shared, hub_id):
    named = catalogue.load_model(hub_id, cached=False)
    published = catalogue.load_model(shared / "models" / hub_id.replace("/", "--"))
    own, true = (resolve(each, Deployment(gpu="b200")) for each in (named, published))
    assert own.weights_bytes == pytest.approx(true.weights_bytes, rel=0.02)
    assert own.precision.weight_dtype == true.precision.weight_dtype
    assert named.source == hub_id and "out of reach" in named.caveats[-1]


@pytest.mark.parametrize(
    "hub_id",
    ["a/Qwen3-32B-pruned", "a/Qwen3-32B-NVFP4", "a/DeepSeek-V4-Flash-FP8", "a/Qwen3-8B-GGUF"],
)
def test_a_name_that_does_not_tell_the_size_is_refused(hub_id):
    with pytest.raises(InputError, match="out of reach"):
        catalogue.load_model(hub_id, cached=False)


@pytest.mark.parametrize(
    ("hub_id", "original"),
    [
        ("meta-llama/Meta-Llama-3.1-70B", "meta-llama/Meta-Llama-3.1-70B"),
        ("NousResearch/Meta-Llama-3.1-8B", "meta-llama/Llama-3.1-8B"),
        ("unsloth/Qwen2.5-7B", "Qwen/Qwen2.5-7B"),
        ("Qwen/Qwen2.5-72B", "Qwen/Qwen2.5-72B"),
        ("Qwen/Qwen3-30B-A3B-Instruct-2507", "Qwen/Qwen3-30B-A3B-Instruct-2507"),
    ],
)
def test_a_known_copy_needs_no_hub_and_keeps_its_id(shared, hub_id, original):
    copy = catalogue.load_model(hub_id, cached=False)
    published = catalogue.load_model(shared / "models" / original.replace("/", "--"))
    assert (copy.stack, copy.context) == (published.stack, published.context)
    assert (copy.parameters, copy.source, copy.caveats) == (published.parameters, hub_id, ())


@pytest.mark.parametrize("hub_id", ["someone/Qwen2.5-7B", "unsloth/Qwen2.5-7B@v2"])
def test_the_hub_is_asked_for_any_other_publisher_or_revision(hub_id):
    assert "out of reach" in catalogue.load_model(hub_id, cached=False).caveats[-1]
