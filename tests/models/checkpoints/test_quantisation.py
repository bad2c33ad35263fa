"""A type for each module: the sizes of real checkpoints, and the GEMMs that mixed ones run."""

import json

import pytest

from roofcast import InputError
from roofcast.models.base.ops import Gemm, Moe
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.checkpoints.tensors import prediction_bytes
from roofcast.models.llm.blocks import SINGLE_GPU
from roofcast.models.llm.sizes import fullest_stage
from roofcast.models.serving.deployment import Deployment
from roofcast.models.serving.operators import sampling_operators, token_operators
from roofcast.models.serving.resolve import resolve

CONFIG = {
    "model_type": "mixtral",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_local_experts": 64,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 100,
    "vocab_size": 1000,
}


def weights_bytes(model):
    return fullest_stage(model, SINGLE_GPU, model.precision).weights_bytes


def gemm_types(model):
    """How often a step runs each matrix in each type."""
    config = resolve(model, Deployment(gpu="b200"))
    ops = token_operators(config, 1.0) + sampling_operators(config, 1.0)
    return {(op.name, op.dtype): count for op, count in ops if isinstance(op, Gemm | Moe)}


def mixed(write, layers):
    scheme = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    return load_model(write("m/config.json", CONFIG | {"quantization_config": scheme}))


def test_weights_and_prediction_layers_add_up_to_the_published_checkpoints(
    shared_rows, shared_model
):
    rows = [row for row in shared_rows("models/truth-2026.csv") if row["checkpoint_bytes"]]
    assert len(rows) >= 11
    for row in rows:
        model = load_model(shared_model(row["model"]))
        config = json.loads((shared_model(row["model"]) / "config.json").read_text())
        config |= config.get("text_config", {})
        layers = config.get("num_nextn_predict_layers") or config.get("mtp_num_hidden_layers") or 0
        experts = config.get("dspark_n_routed_experts", model.experts)
        names = [f"mtp.{n}.experts.{e}.weight_scale" for n in range(layers) for e in range(experts)]
        total_bytes = weights_bytes(model) + prediction_bytes(model, names)
        assert total_bytes == pytest.approx(int(row["checkpoint_bytes"]), rel=0.02), row["model"]


def test_a_mixed_checkpoints_gemms_run_in_their_own_types(shared_model):
    model = load_model(shared_model("nvidia/Qwen3.6-35B-A3B-NVFP4"))
    assert model.precision.weight_dtype == "nvfp4"
    assert gemm_types(model).keys() >= {
        ("qkv", "fp8"),
        ("mixer_in", "fp8"),
        ("router", "bf16"),
        ("experts", "nvfp4_weights"),
        ("output", "nvfp4_weights"),
    }


@pytest.mark.parametrize(
    ("hub_id", "experts", "others", "predicting"),
    [
        ("deepseek-ai/DeepSeek-V4-Flash", "mxfp4", "fp8_block", "mxfp4"),
        ("nvidia/DeepSeek-V4-Flash-NVFP4", "nvfp4", "fp8_block", "mxfp4"),
        ("sgl-project/DeepSeek-V4-Flash-FP8", "fp8_block", "fp8_block", "fp8_block"),
        ("deepseek-ai/DeepSeek-V4.1-Flash", "mxfp4", "mxfp8", "mxfp4"),
        ("nvidia/GLM-5.2-NVFP4", "nvfp4", "bf16", "bf16"),
    ],
)
def test_experts_may_have_a_type_of_their_own(shared_model, hub_id, experts, others, predicting):
    model = load_model(shared_model(hub_id))
    types = model.precision
    assert (types.of("experts"), types.of("attention")) == (experts, others)
    down = next(m for b, _ in model.blocks for m in b.matrices(SINGLE_GPU) if m.role == "experts")
    assert types.in_layer(model.layers).of(down) == predicting


def test_each_layer_is_sized_and_priced_in_its_own_types(write):
    """The list names each matrix of each expert, which makes a file of megabytes."""
    layers = {
        f"model.layers.{layer}.block_sparse_moe.experts.{expert}.{name}": {"quant_algo": algorithm}
        for layer, algorithm in enumerate(["NVFP4"] * 90 + ["MXFP8"] * 7)
        for expert in range(64)
        for name in ("w1", "w2", "w3")
    }
    model, plain = mixed(write, layers), load_model(write("plain/config.json", CONFIG))
    saved_bits = 90 * (16 - 4.5) + 7 * (16 - 8.25)
    assert weights_bytes(plain) - weights_bytes(model) == 64 * 3 * 256 * 512 * saved_bits / 8
    experts = {dtype: n for (name, dtype), n in gemm_types(model).items() if name == "experts"}
    assert experts == {"nvfp4": 90, "mxfp8": 7, "bf16": 3}


def test_compressed_tensors_groups_cover_their_own_targets(write):
    fp8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    fp4 = {"num_bits": 4, "type": "float", "group_size": 16}
    groups = {
        "a": {"targets": ["re:.*self_attn.*", "lm_head"], "weights": fp8, "input_activations": fp8},
        "b": {"targets": ["re:.*experts.*"], "weights": fp4},
    }
    scheme = {"quant_method": "compressed-tensors", "config_groups": groups}
    model = load_model(write("config.json", CONFIG | {"quantization_config": scheme}))
    assert gemm_types(model).keys() >= {
        ("qkv", "fp8"),
        ("output", "fp8"),
        ("experts", "nvfp4_weights"),
    }


@pytest.mark.parametrize(
    "layers",
    [
        None,
        {},
        {"model.layers.0.self_attn.q_proj": {"quant_algo": "INT5"}},
        {"model.layers.0.self_attn.q_proj": "FP8"},
        {
            "model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"},
            "model.layers.0.unheard_of.experts": {"quant_algo": "NVFP4"},
        },
    ],
)
def test_a_list_that_is_not_understood_is_refused(write, layers):
    with pytest.raises(InputError, match="does not understand the quantization_config"):
        mixed(write, layers)
