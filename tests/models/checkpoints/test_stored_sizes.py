"""Headers and indices decide the weights' size. Their tensors here are Transformers' own."""

import huggingface_hub
import pytest
from huggingface_hub.utils import SafetensorsFileMetadata, TensorInfo

import roofcast
from roofcast.models.checkpoints.catalogue import load_model, shipped_models
from roofcast.models.llm.blocks import SINGLE_GPU
from roofcast.models.llm.sizes import fullest_stage

INDEX = "model.safetensors.index.json"
CONFIG = {
    "model_type": "qwen3_moe",
    "hidden_size": 256,
    "head_dim": 32,
    "moe_intermediate_size": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 3,
    "vocab_size": 1000,
    "dtype": "bfloat16",
}
FP8 = {"quantization_config": {"quant_method": "fp8"}}


@pytest.fixture(scope="module")
def values():
    """The values of each tensor of the model with a fourth layer, which stands for an MTP head."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(**CONFIG | {"num_hidden_layers": 4})
    with torch.device("meta"):
        module = transformers.AutoModelForCausalLM.from_config(config)
    own = {name: each.numel() for name, each in module.named_parameters()}
    return own | {"model.layers.3.eh_proj.weight": 2 * 256 * 256}


def index_of(sizes):
    return {
        "metadata": {"total_size": sum(sizes.values())},
        "weight_map": dict.fromkeys(sizes, "model-00001-of-00001.safetensors"),
    }


def loaded(sizes):
    return sum(size for name, size in sizes.items() if "layers.3." not in name)


def partly_fp8(values):
    """Attention stays in 16 bits, which the config does not say, and so does the head."""
    return {k: n * (1 if "experts" in k and "layers.3." not in k else 2) for k, n in values.items()}


@pytest.mark.parametrize("head", ["model.layers.3.", "mtp.layers.0.", "model.mtp_layers.0."])
def test_an_index_gives_the_size_less_the_prediction_layer(values, write, head):
    sizes = partly_fp8(values)
    folder = write("m/config.json", CONFIG | FP8).parent
    assert roofcast.memory(folder).weights_bytes < 0.95 * loaded(sizes)
    write(f"m/{INDEX}", index_of({k.replace("model.layers.3.", head): n for k, n in sizes.items()}))
    answer = roofcast.memory(folder)
    assert answer.weights_bytes == pytest.approx(loaded(sizes), rel=1e-3)
    assert not answer.warnings


@pytest.mark.parametrize(
    "metadata",
    ["unquantised", {}, None, {"total_size": "9"}, {"total_size": -1}, {"total_size": 9}],
)
def test_an_index_without_a_true_total_leaves_the_configs_size(values, write, metadata):
    folder = write("m/config.json", CONFIG | FP8).parent
    expected = roofcast.memory(folder).weights_bytes
    index = index_of({name: 2 * n for name, n in values.items()})
    write(f"m/{INDEX}", index if metadata == "unquantised" else index | {"metadata": metadata})
    assert roofcast.memory(folder).weights_bytes == expected


def test_an_index_far_from_its_config_is_used_with_a_warning(values, write):
    sizes = partly_fp8(values)
    write(f"m/{INDEX}", index_of(sizes))
    answer = roofcast.memory(write("m/config.json", CONFIG).parent)
    assert answer.weights_bytes == pytest.approx(loaded(sizes), rel=1e-3)
    assert "belong together" in answer.warnings[0]


@pytest.fixture
def hub(monkeypatch, write):
    """Puts small files, and the header of one file of weights, on a stand-in for the Hub."""

    def serve(files, sizes=None):
        def download(repository, name, revision=None):
            if name not in files:
                raise huggingface_hub.errors.EntryNotFoundError(name)
            return write(f"snapshot/{name}", files[name])

        def header(repository, name, revision=None):
            if sizes is None:
                raise ConnectionError(name)
            tensors = {k: TensorInfo("U8", [n], (0, n)) for k, n in sizes.items()}
            return SafetensorsFileMetadata({}, tensors)

        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", header)
        model = load_model("org/sized", cached=False)
        return [fullest_stage(model, SINGLE_GPU, model.precision, n) for n in (True, False)]

    return serve


def test_the_hubs_header_or_index_gives_the_size(values, hub):
    sizes, files = partly_fp8(values), {"config.json": CONFIG | FP8}
    assert hub(files)[0].weights_bytes < 0.95 * loaded(sizes)
    with_tower = sizes | {"visual.blocks.0.attn.qkv.weight": 10**6}  # The config has no tower.
    assert hub(files, with_tower)[0].weights_bytes == pytest.approx(loaded(sizes))
    indexed = hub(files | {INDEX: index_of(sizes)})[0]
    assert indexed.weights_bytes == pytest.approx(loaded(sizes), rel=1e-3)


def test_a_stored_tower_is_left_out_with_the_images(hub):
    language = {"model.language_model.layers.0.mlp.up_proj.weight": 50 * 10**9}
    tower = {"model.visual.blocks.70.mlp.weight": 7 * 10**8}
    head = {"model.language_model.layers.64.mlp.up_proj.weight": 10**9}
    whole, text = hub({"config.json": shipped_models()["qwen3.5-27b"]}, language | tower | head)
    assert (whole.weights_bytes, text.weights_bytes) == pytest.approx((50.7e9, 50e9))
