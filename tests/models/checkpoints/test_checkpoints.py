import json
import re

import numpy as np
import pytest

import roofcast
from roofcast import InputError
from roofcast.models.checkpoints.catalogue import load_model

CONFIG = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 3,
    "vocab_size": 1000,
}


@pytest.mark.parametrize(
    ("hub_id", "expected"),
    [
        # Four bits a weight; for each group of 128, a 16-bit scale and a 4-bit zero point.
        ("Qwen/Qwen3-4B-AWQ", 3_633_315_840 * (4 + 20 / 128) / 8 + 2 * 389_152_256),
        # Only the experts, with one 8-bit scale for 32 weights.
        ("openai/gpt-oss-20b", 19_110_297_600 * 4.25 / 8 + 2 * 1_804_459_584),
        # An 8-bit scale for 64 weights, and a 32-bit one for 256 of those.
        (
            "unsloth/llama-3-8b-Instruct-bnb-4bit",
            6_979_321_856 * (4 + 8 / 64 + 32 / 64 / 256) / 8 + 2 * 1_050_939_392,
        ),
        ("nvidia/Llama-3.1-70B-Instruct-FP8", 68_451_041_280 + 2 * 2_102_665_216),
    ],
)
def test_quantised_checkpoints_have_their_formats_sizes(shared_model, hub_id, expected):
    assert roofcast.memory(shared_model(hub_id)).weights_bytes == pytest.approx(expected, abs=1)


@pytest.mark.parametrize(
    ("skipped", "spared_weights"),
    [
        (["model.layers.1.mlp.down_proj"], 256 * 512),
        (["re:.*mlp\\.(gate|up)_proj$", "lm_head"], 3 * 2 * 256 * 512),
        (["model.layers.*.self_attn"], 3 * 256 * (2 * 256 + 2 * 64)),
        (["gate", "re:.*mlp.gate$", "model.layers.10"], 0),
    ],
)
def test_layers_left_unquantised_keep_two_bytes(write, skipped, spared_weights):
    sizes = [
        roofcast.memory(
            write(
                f"{n}/config.json",
                CONFIG | {"quantization_config": {"quant_method": "fp8", "ignored_layers": names}},
            )
        ).weights_bytes
        for n, names in enumerate(([], skipped))
    ]
    assert sizes[1] - sizes[0] == spared_weights


@pytest.mark.parametrize("shard_size", ["1GB", "2MB"])
def test_safetensors_headers_give_the_stored_bytes(tmp_path, shard_size):
    transformers = pytest.importorskip("transformers")
    module = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**CONFIG)
    )
    module.model.layers[0].half()
    module.save_pretrained(tmp_path, max_shard_size=shard_size)
    assert roofcast.memory(tmp_path).weights_bytes == sum(p.nbytes for p in module.parameters())
    assert not roofcast.memory(tmp_path).warnings
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": 20}))
    assert "belong together" in roofcast.memory(tmp_path).warnings[0]
    path = sorted(tmp_path.glob("*.safetensors"))[0]
    (tmp_path / "cut.safetensors").write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match=r"cut\.safetensors: is cut short"):
        roofcast.memory(tmp_path / "cut.safetensors")


def test_a_lone_safetensors_file_gives_its_weights(tmp_path):
    save_file = pytest.importorskip("safetensors.numpy").save_file
    save_file(
        {"a": np.zeros((30, 7), np.float16), "b": np.zeros(5, np.float32)},
        tmp_path / "x.safetensors",
    )
    answer = roofcast.memory(tmp_path / "x.safetensors", gpu="l4")
    assert (answer.parameters, answer.weights_bytes, answer.fits) == (215, 440, True)


@pytest.fixture
def gguf_file(tmp_path):
    """Written by llama.cpp's own library. Returns the path, its values and its tensors' bytes."""
    gguf = pytest.importorskip("gguf")

    def make(family="llama", **split):
        writer = gguf.GGUFWriter(tmp_path / "tiny.gguf", family, **split)
        writer.add_block_count(3)
        writer.add_embedding_length(256)
        writer.add_feed_forward_length(512)
        writer.add_head_count(8)
        writer.add_head_count_kv(2)
        writer.add_context_length(4096)
        writer.add_file_type(15)
        writer.add_token_list([f"token{n}" for n in range(1000)])
        shapes = {
            "attn_q": (256, 256),
            "attn_k": (64, 256),
            "attn_v": (64, 256),
            "attn_output": (256, 256),
        }
        shapes |= {
            "ffn_gate": (512, 256),
            "ffn_up": (512, 256),
            "ffn_down": (256, 512),
            "attn_norm": (256,),
            "ffn_norm": (256,),
        }
        tensors = {f"blk.{n}.{name}": shape for n in range(3) for name, shape in shapes.items()}
        tensors |= {"token_embd": (1000, 256), "output": (1000, 256), "output_norm": (256,)}
        size_bytes = 0
        for name, shape in tensors.items():
            kind = (
                "F32" if len(shape) == 1 else "Q6_K" if re.search("^output|down", name) else "Q4_K"
            )
            kind = gguf.GGMLQuantizationType[kind]
            data = np.zeros(gguf.quant_shape_to_byte_shape(shape, kind), np.uint8)
            writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)
            size_bytes += data.nbytes
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return sorted(tmp_path.glob("*.gguf"))[-1], sum(map(np.prod, tensors.values())), size_bytes

    return make


@pytest.mark.parametrize("split", [{}, {"split_max_tensors": 12}])
def test_a_gguf_header_gives_the_model(gguf_file, write, split):
    path, values, size_bytes = gguf_file(**split)
    answer, source = (
        roofcast.memory(m, context=1000) for m in (path, write("m/config.json", CONFIG))
    )
    assert (answer.weights_bytes, answer.weight_dtype) == (size_bytes, "q4_k_m")
    assert (answer.parameters, answer.kv_bytes) == (values, source.kv_bytes)
    assert answer.parameters == source.parameters
    last_part = max(path.parent.glob("tiny*.gguf"))
    assert load_model(last_part).source == str(min(path.parent.glob("tiny*.gguf")))


def test_a_gguf_files_kv_heads_override_its_familys_one(gguf_file):
    answer = roofcast.memory(gguf_file("falcon")[0], context=1)
    assert answer.kv_bytes == 3 * 2 * 64 * 2


def test_ggml_block_sizes_equal_llama_cpps():
    gguf = pytest.importorskip("gguf")
    from roofcast.models.checkpoints.gguf import TABLES

    for number, (name, *sizes) in TABLES["tensor_types"].items():
        assert tuple(sizes) == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(int(number))], name


def test_a_gguf_file_cut_or_damaged_anywhere_gets_a_message(gguf_file, write):
    whole, rng = gguf_file()[0].read_bytes(), np.random.default_rng(0)
    for length in (0, 3, 20, 100, 5000, 19_000, len(whole) - 100):
        with pytest.raises(InputError, match=r"cut short.*Download it again"):
            roofcast.memory(write(f"{length}.gguf", whole[:length]))
    refused = 0
    for place in range(0, 400, 2):
        damaged = whole[:place] + rng.bytes(2) + whole[place + 2 :]
        try:
            assert roofcast.memory(write(f"damaged{place}.gguf", damaged)).weights_bytes > 0
        except InputError:
            refused += 1
    assert refused > 50


def test_a_hub_id_fetches_only_small_files_and_a_gated_one_is_explained(monkeypatch, write):
    import huggingface_hub
    from huggingface_hub import errors

    asked = []

    def download(hub_id, name, revision=None):
        asked.append(name)
        if hub_id == "org/gated":
            raise errors.GatedRepoError.__new__(errors.GatedRepoError)
        if name != "config.json":
            raise errors.EntryNotFoundError(name)
        return write("snapshot/config.json", CONFIG)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert roofcast.memory("org/open").model == "org/open"
    beside = ["hf_quant_config.json", "sentence_bert_config.json", "model.safetensors.index.json"]
    assert asked == ["config.json", *beside]
    with pytest.raises(InputError, match=r"org/gated is a gated model.*hf auth login"):
        roofcast.memory("org/gated")
