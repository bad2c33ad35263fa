import json

import pytest

from roofcast import InputError
from roofcast.models.base.dtypes import Precision
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.checkpoints.config import families
from roofcast.models.checkpoints.hf_reader import read_config
from roofcast.models.llm.blocks import SINGLE_GPU, ParallelConfig
from roofcast.models.llm.sizes import fullest_stage

LLAMA = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 704,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 3,
    "vocab_size": 1000,
}
UNSET_BY_DEFAULT = {
    "nemotron": {"num_key_value_heads": 8},
    "gemma4": {"hidden_size_per_layer_input": 0},
    "ministral": {"head_dim": 128},
    "deepseek_v2": {"num_experts_per_tok": 6},
}
NOT_IN_TRANSFORMERS = {
    *("internlm2", "kimi_k2", "mimo", "nemotron-nas"),
    *("deepseek_ref", "deepseek_v41", "minimax_m3"),
}


@pytest.mark.parametrize("table", ["truth.csv", "truth-2026.csv"])
def test_parameters_and_state_equal_the_truth(shared_rows, shared_model, table):
    rows = shared_rows(f"models/{table}")
    assert len(rows) > 60
    for row in rows:
        model = load_model(shared_model(row["model"]))
        if row["parameters"]:
            assert model.parameters == int(row["parameters"]), row["model"]
        for tokens in (4096, 131072):
            if expected := row[f"state_bytes_at_{tokens}"]:
                assert fullest_stage(model, SINGLE_GPU, Precision()).state.size_bytes(
                    tokens
                ) == int(expected)


def built(config):
    """The Transformers module, with no memory behind it."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    named = getattr(transformers, (config.architectures or [""])[0] or "-", None)
    is_decoder = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    automatic = transformers.AutoModelForCausalLM if is_decoder else transformers.AutoModel
    with torch.device("meta"):
        return named(config) if named else automatic.from_config(config)


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def edited(config):
    """Other sizes that are still consistent: wider, with more of everything but heads."""
    more = {
        **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "d_ff", "ffn_dim"), 128),
        **dict.fromkeys(("vocab_size", "kv_lora_rank", "q_lora_rank", "out_hidden_size"), 64),
        **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "depth"), 8),
        **dict.fromkeys(("state_size", "ssm_state_size", "mamba_d_state", "mamba_num_heads"), 16),
        **dict.fromkeys(("linear_key_head_dim", "index_head_dim", "v_head_dim", "d_kv"), 32),
        **dict.fromkeys(("conv_kernel", "linear_conv_kernel_dim", "mamba_d_conv", "patch_size"), 2),
    }
    result = {}
    for key, value in config.items():
        if key in ("text_config", "vision_config"):
            value = edited(value)
        elif key in ("hidden_size", "n_embd", "d_model", "word_embed_proj_dim"):
            value *= 2
        elif key in more and value:
            value += more[key]
        result[key] = value
    return result


def test_edited_configs_have_the_parameters_that_transformers_builds(
    shared_rows, shared_model, write
):
    transformers = pytest.importorskip("transformers")
    examples = {row["model_type"]: row["model"] for row in shared_rows("models/truth.csv")}
    del examples["kimi_k2"]  # Transformers has no class of that name
    for family, hub_id in examples.items():
        document = json.loads((shared_model(hub_id) / "config.json").read_text())
        document.pop("auto_map", None)
        document.pop("rope_scaling", None)  # its lists are tied to the head size
        path = write(f"{family}/config.json", edited(document))
        expected = count(built(transformers.AutoConfig.from_pretrained(path.parent)))
        assert (
            load_model(path).parameters == expected != load_model(shared_model(hub_id)).parameters
        ), family


@pytest.mark.parametrize(
    ("family", "top", "inner"),
    [
        ("gemma4", {"tie_word_embeddings": False}, {}),
        ("llama4", {"tie_word_embeddings": True}, {"tie_word_embeddings": False}),
        ("qwen3_5", {"tie_word_embeddings": False}, {"tie_word_embeddings": True}),
        ("nemotron_h", {"tie_word_embeddings": True}, None),
        ("deepseek_v3", {"attention_bias": True}, None),
    ],
)
def test_switches_count_where_transformers_reads_them(
    shared_rows, shared_model, write, family, top, inner
):
    transformers = pytest.importorskip("transformers")
    hub_id = next(r["model"] for r in shared_rows("models/truth.csv") if r["model_type"] == family)
    document = json.loads((shared_model(hub_id) / "config.json").read_text()) | top
    document.pop("auto_map", None)
    if inner:
        document["text_config"] |= inner
    path = write("edited/config.json", document)
    expected = count(built(transformers.AutoConfig.from_pretrained(path.parent)))
    assert load_model(path).parameters == expected


SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "vocab_size": 99}
HEADS = SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}


@pytest.mark.parametrize(
    "document",
    [
        HEADS | {"model_type": "qwen3", "head_dim": 24},
        HEADS | DELTA | {"model_type": "qwen3_5_text", "head_dim": 32, "linear_conv_kernel_dim": 3},
        HEADS
        | {
            "model_type": "jamba",
            "num_experts": 1,
            "attn_layer_period": 2,
            "attn_layer_offset": 1,
            "mamba_d_state": 5,
            "mamba_d_conv": 3,
        },
        SMALL | {"model_type": "falcon_mamba", "state_size": 7, "conv_kernel": 3},
    ],
    ids=lambda document: document["model_type"],
)
def test_state_equals_the_cache_that_a_forward_pass_leaves(document):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(**document)
    output = transformers.AutoModelForCausalLM.from_config(config)(
        torch.ones(1, 11, dtype=torch.long), use_cache=True
    )
    values = 0
    for layer in (output.get("past_key_values") or output["cache_params"]).layers:
        for name in ("keys", "values", "recurrent_states", "conv_states"):
            held = getattr(layer, name, None)
            for tensor in held.values() if isinstance(held, dict) else [held]:
                if (
                    tensor is not None
                ):  # Transformers keeps one more convolution input than it needs
                    values += (tensor[..., 1:] if name == "conv_states" else tensor).numel()
    model = read_config(config.to_dict(), "", "")
    assert fullest_stage(model, SINGLE_GPU, Precision()).state.size_bytes(11) == 2 * values


@pytest.mark.parametrize("family", sorted(families().keys() - NOT_IN_TRANSFORMERS))
def test_each_family_has_the_parameters_that_transformers_builds(family):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family).get_text_config()
    for key, value in UNSET_BY_DEFAULT.get(family, {}).items():
        setattr(config, key, value)
    if encoder := families()[family].get("Encoder"):
        config.architectures = [
            {"roberta": "RobertaModel", "xlm-roberta": "XLMRobertaModel"}.get(family, encoder)
        ]
    if config.model_type == "step3p5":  # no automatic class builds its language model alone
        config.architectures = ["Step3p7TextModel"]
    module, document = built(config), config.to_dict()
    if module.get_output_embeddings() is None:
        document["tie_word_embeddings"] = True
    assert read_config(document, "", "").parameters == count(module)


def test_operators_have_the_flops_that_torch_counts():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from torch.utils.flop_counter import FlopCounterMode

    module = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**LLAMA)
    )
    with FlopCounterMode(display=False) as counter:
        module(torch.zeros(2, 50, dtype=torch.long), logits_to_keep=1)
    model, layout = read_config(LLAMA, "", ""), (SINGLE_GPU, Precision())
    ops = [(op, n) for block, n in model.all_blocks for op in block.operators(100, *layout)]
    ops += [(op, 1) for op in model.embedding.sampling_operators(2, *layout)]
    assert (
        sum(n * op.flops for op, n in ops) == counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    )


def test_kv_heads_that_do_not_divide_are_copied():
    model = read_config(LLAMA, "", "")
    sizes = [
        fullest_stage(model, ParallelConfig(tp), Precision()).state.size_bytes(1)
        for tp in (1, 2, 4, 8)
    ]
    assert sizes == [768, 384, 384, 384]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "newest"}, "does not understand the architecture 'newest'"),
        ({"model_type": None}, "has no model_type"),
        ({"layer_types": ["conv"] * 3}, "layers of type 'conv'"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "big"}, "hidden_size is 'big'"),
        ({"num_hidden_layers": -1}, "num_hidden_layers is -1"),
        ({"num_hidden_layers": 10**9}, "from 1 to 4,096"),
        ({"num_key_value_heads": 3}, "do not divide"),
        ({"quantization_config": {"quant_method": "new"}}, "quantization_config"),
        (
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": "x"}},
            "quantization_config",
        ),
        ({"model_type": "qwen3_moe", "num_experts": 4}, "moe_intermediate_size is missing"),
        ({"model_type": "nemotron_h"}, "hybrid_override_pattern is missing"),
        (
            {"model_type": "gemma3", "vision_config": {"patch_size": []}},
            r"of the gemma3 part is missing",
        ),
    ],
)
def test_a_config_that_is_not_understood_is_named(write, change, message):
    path = write("mine/config.json", LLAMA | change)
    with pytest.raises(InputError, match=message) as caught:
        load_model(path.parent)
    assert str(path) in str(caught.value)
