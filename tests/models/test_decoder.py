import pytest

from roofcast import InputError
from roofcast.models.blocks import WHOLE, Shard
from roofcast.models.config import families
from roofcast.models.decoder import read_decoder
from roofcast.models.dtypes import Precision
from roofcast.models.model_catalogue import load_model, shipped_models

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
    "ministral": {"head_dim": 128},
    "deepseek_v2": {"num_experts_per_tok": 6},
}
NOT_IN_TRANSFORMERS = {"internlm2", "kimi_k2"}


def test_real_configs_are_exact_or_refused(shared_rows, shared_model):
    exact = 0
    for row in shared_rows("models/truth.csv"):
        try:
            model = load_model(shared_model(row["model"]))
        except InputError as error:
            assert "does not understand" in str(error)
            continue
        for tokens in (4096, 131072):
            state_bytes = model.state(WHOLE, Precision()).size_bytes(tokens)
            assert state_bytes == int(row[f"state_bytes_at_{tokens}"]), row["model"]
        if not model.caveats:
            assert model.parameters == int(row["parameters"]), row["model"]
            exact += 1
    assert exact > 100


def test_shipped_shapes_equal_the_publishers_configs(shared_model):
    assert len(shipped_models()) >= 30
    for name, shape in shipped_models().items():
        own = load_model(name)
        for hub_id in shape["ids"]:
            real = load_model(shared_model(hub_id))
            assert (own.blocks, own.embedding, own.context) == (
                real.blocks,
                real.embedding,
                real.context,
            )
            assert load_model(hub_id.upper()).source == hub_id
        assert own.precision == load_model(shared_model(shape["ids"][0])).precision


@pytest.mark.parametrize("family", sorted(families().keys() - NOT_IN_TRANSFORMERS))
def test_each_family_has_the_parameters_that_transformers_builds(family):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family).get_text_config()
    for key, value in UNSET_BY_DEFAULT.get(family, {}).items():
        setattr(config, key, value)
    build = (
        transformers.AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        else transformers.AutoModel
    )
    with torch.device("meta"):
        module = build.from_config(config)
    expected = sum(parameter.numel() for parameter in module.parameters())
    model = read_decoder(
        config.to_dict() | {"tie_word_embeddings": True}
        if build is transformers.AutoModel
        else config.to_dict(),
        "",
        "",
    )
    assert model.parameters == expected


def test_operators_have_the_flops_that_torch_counts():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from torch.utils.flop_counter import FlopCounterMode

    module = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**LLAMA)
    )
    with FlopCounterMode(display=False) as counter:
        module(torch.zeros(2, 50, dtype=torch.long), logits_to_keep=1)
    model, layout = read_decoder(LLAMA, "", ""), (WHOLE, Precision())
    ops = model.token_operators(100, *layout) + model.sampling_operators(2, *layout)
    assert (
        sum(n * op.flops for op, n in ops) == counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    )


def test_kv_heads_that_do_not_divide_are_copied():
    model = read_decoder(LLAMA, "", "")
    sizes = [model.state(Shard(tp), Precision()).size_bytes(1) for tp in (1, 2, 4, 8)]
    assert sizes == [768, 384, 384, 384]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "rwkv"}, "does not understand the architecture 'rwkv'"),
        ({"model_type": None}, "has no model_type"),
        ({"layer_types": ["conv"] * 3}, "layers of type 'conv'"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "big"}, "hidden_size is 'big'"),
        ({"num_hidden_layers": -1}, "num_hidden_layers is -1"),
        ({"num_hidden_layers": 10**9}, "from 1 to 4,096"),
        ({"num_key_value_heads": 3}, "do not divide"),
        ({"quantization_config": {"quant_method": "new"}}, "quantization_config"),
    ],
)
def test_a_config_that_is_not_understood_is_named(write, change, message):
    path = write("mine/config.json", LLAMA | change)
    with pytest.raises(InputError, match=message) as caught:
        load_model(path.parent)
    assert str(path) in str(caught.value)
