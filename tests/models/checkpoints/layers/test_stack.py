"""Small models in the spellings of their publishers' files, against what Transformers builds."""

import copy
import json

import pytest

from roofcast import InputError, memory, simulate
from roofcast.models.base.dtypes import Precision
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.checkpoints.hf_reader import read_config
from roofcast.models.llm.blocks import SINGLE_GPU, AttentionShape, ParallelConfig
from roofcast.models.llm.feed_forward import Experts
from roofcast.models.llm.sizes import fullest_stage

SMALL = {
    "hidden_size": 48,
    "intermediate_size": 56,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "vocab_size": 99,
    "pad_token_id": 0,
    "max_position_embeddings": 256,
}
EXPERTS = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 14,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 4,
    "v_head_dim": 12,
    "n_shared_experts": 1,
    "first_k_dense_replace": 3,
}
INDEXER = {"index_n_heads": 3, "index_head_dim": 8, "index_topk": 8}
KDA = {"num_heads": 2, "head_dim": 6, "short_conv_kernel_size": 3}
DOCUMENTS = {
    "glm_moe_dsa": EXPERTS | LATENT | INDEXER | {"index_topk_freq": 3, "index_skip_topk_offset": 1},
    "glm5_next_text": (EXPERTS | LATENT | INDEXER)
    | {"qk_rope_head_dim": 0, "index_kpool": 2, "hc_mult": 3, "linear_attn_config": KDA},
    "kimi_linear": LATENT
    | {
        "num_experts": 6,
        "num_experts_per_token": 2,
        "moe_intermediate_size": 20,
        "linear_attn_config": KDA | {"kda_layers": [1, 2, 3], "full_attn_layers": [4]},
    },
    "deepseek_v4": (EXPERTS | INDEXER)
    | {
        "intermediate_size": 20,
        "n_shared_experts": 1,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "qk_rope_head_dim": 4,
        "q_lora_rank": 24,
        "o_groups": 2,
        "o_lora_rank": 10,
        "hc_mult": 3,
        "sliding_window": 5,
        "num_hash_layers": 1,
        "num_nextn_predict_layers": 1,
        "compress_ratios": [0, 4, 128, 4, 0],
    },
    "minimax_m3_vl_text": {
        "num_key_value_heads": 2,
        "head_dim": 16,
        "rotary_dim": 8,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "dense_intermediate_size": 72,
        "shared_intermediate_size": 28,
        "moe_layer_freq": [0, 1, 1, 1],
        "sparse_attention_config": {
            "sparse_attention_freq": [0, 0, 1, 1],
            "sparse_num_index_heads": 2,
            "sparse_index_dim": 16,
            "sparse_block_size": 4,
            "sparse_topk_blocks": 3,
        },
    },
    "mimo_v2_flash": EXPERTS
    | {
        "num_key_value_heads": 1,
        "swa_num_key_value_heads": 2,
        "head_dim": 24,
        "v_head_dim": 10,
        "sliding_window_size": 5,
        "hybrid_layer_pattern": [0, 1, 1, 1],
        "moe_layer_freq": [0, 1, 1, 1],
    },
    "step3p5": {
        "num_attention_groups": 2,
        "head_dim": 16,
        "attention_other_setting": {"num_attention_heads": 6, "num_attention_groups": 2},
        "sliding_window": 5,
        "num_nextn_predict_layers": 2,
        "layer_types": ["full_attention", *["sliding_attention"] * 5],
        "moe_layers_enum": "2,3",
        "moe_num_experts": 6,
        "moe_top_k": 2,
        "moe_intermediate_size": 20,
        "share_expert_dim": 28,
    },
    "muse_glimmer_text": {
        "num_key_value_heads": 2,
        "head_dim": 16,
        "sliding_window": 5,
        "layer_types": [*["sliding_attention"] * 3, "full_attention"],
    },
    "nemotron_h": EXPERTS
    | {
        "num_key_value_heads": 2,
        "head_dim": 16,
        "hybrid_override_pattern": "ME*E",
        "moe_latent_size": 18,
        "moe_shared_expert_intermediate_size": 28,
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "ssm_state_size": 6,
        "n_groups": 2,
        "conv_kernel": 3,
    },
}


def document(family, **changes):
    """Tied, since the modules that are built here have no output layer."""
    own = {"model_type": family, "tie_word_embeddings": True}
    return copy.deepcopy(SMALL | DOCUMENTS[family] | own | changes)


def read(family, **changes):
    return read_config(document(family, **changes), family, "")


def transformers_model(family):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(**document(family))
    named = {"step3p5": "Step3p7TextModel", "glm5_next_text": "Glm5NextTextModel"}.get(family)
    module = getattr(transformers, named) if named else transformers.AutoModel.from_config
    return module(config), json.loads(config.to_json_string(use_diff=False))


@pytest.mark.parametrize("family", DOCUMENTS)
def test_both_spellings_have_the_parameters_that_transformers_builds(family):
    module, rewritten = transformers_model(family)
    model = read(family)
    output = 0 if model.embedding.tied else module.get_input_embeddings().weight.numel()
    assert model.parameters == output + sum(each.numel() for each in module.parameters())
    assert read_config(rewritten, "", "").stack == model.stack


def cached_values(module, tokens):
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        cache = module(torch.ones(1, tokens, dtype=torch.long), use_cache=True).past_key_values
    held = [each for layer in cache.layers for each in vars(layer).values()]
    held += [each for table in held if isinstance(table, dict) for each in table.values()]
    tensors = {id(each): each for each in held if torch.is_tensor(each) and each.dim() > 2}
    return sum(tensor.numel() for tensor in tensors.values())


@pytest.mark.parametrize(
    "family", ["deepseek_v4", "minimax_m3_vl_text", "mimo_v2_flash", "step3p5"]
)
def test_state_grows_as_the_cache_of_a_forward_pass_does(family):
    """Transformers also keeps unfinished groups, which are alike at these two lengths."""
    module, _ = transformers_model(family)
    state = fullest_stage(read(family), SINGLE_GPU, Precision()).state
    growth = cached_values(module, 140) - cached_values(module, 12)
    assert state.size_bytes(140) - state.size_bytes(12) == 2 * growth > 0


def scored_keys(model, prefix):
    shape = AttentionShape(1, prefix, decode=True)
    return [
        float(op.keys)
        for layer in model.stack
        for block in layer
        for op in block.sequence_operators(shape, SINGLE_GPU, Precision())
        if op.kind == "indexer_scores"
    ]


def test_later_indexers_score_only_the_candidates_of_a_shared_cache(shared_model):
    model = load_model(shared_model("deepseek-ai/DeepSeek-V4.1-Flash"))
    assert scored_keys(model, 99_999) == [50_000] * 3 + [100_000] + [2048 * 8] * 4
    assert model.knots == (128, 512, 1024, 2048 * 8)


@pytest.mark.parametrize(
    "hub_id",
    [
        "deepseek-ai/DeepSeek-V4.1-Flash",
        "moonshotai/Kimi-K3",
        "MiniMaxAI/MiniMax-M3",
        "zai-org/GLM-5.3-Flash",
        "nvidia/Llama-3_3-Nemotron-Super-49B-v1",
    ],
)
def test_a_decode_step_takes_longer_than_reading_its_weights(shared_model, hub_id):
    """Even at 4 bits a weight, over the 8 TB/s of each of 8 GPUs."""
    path = shared_model(hub_id)
    lengths = {"input_tokens": 5000, "output_tokens": 20}
    run = simulate(path, gpu="b300", tp=8, pp=2, rate=0.1, requests=3, **lengths).to_dict()
    assert run["tpot_ms"]["p50"] > 1e3 * load_model(path).active_parameters / 2 / (8 * 8e12)


def test_n_gram_tables_are_not_trained(shared_model):
    with pytest.raises(InputError, match="has n-gram tables"):
        memory(shared_model("deepseek-ai/DeepSeek-V4.1-Flash"), train="lora", context=1024)


def test_a_layer_that_shares_an_indexer_still_reads_only_its_selection():
    model = read("glm_moe_dsa")
    assert scored_keys(model, 99) == [100, 100]
    assert {layer[0].selected for layer in model.stack} == {8}
    assert model.window is None


def test_latent_experts_run_at_their_own_width():
    experts = next(b for b, _ in read("nemotron_h").blocks if isinstance(b, Experts))
    router, moe = experts.operators(1.0, SINGLE_GPU, Precision())
    assert (router.flops, moe.flops) == (2 * 48 * 6, 2 * 2 * (2 * 18 * 20))


@pytest.mark.parametrize(
    ("hub_id", "kinds"),
    [
        ("deepseek-ai/DeepSeek-V4-Flash", {"PooledAttention"}),
        ("zai-org/GLM-5.2", {"LatentAttention", "Indexer"}),
        ("zai-org/GLM-5.3-Flash", {"LatentAttention", "Indexer", "Compressor"}),
        ("nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-FP8", {"Attention", "LatentProjection"}),
    ],
)
def test_a_prediction_layer_need_not_be_like_the_last_layer(shared_model, hub_id, kinds):
    model = load_model(shared_model(hub_id))
    names = {type(block).__name__ for block in model.prediction_layer}
    assert names - {"Norm", "Mlp", "HyperConnection"} == kinds | {"Experts"}
    assert names != {type(block).__name__ for block in model.stack[-1]}


def test_a_pruned_model_has_its_published_size(shared_model):
    """NVIDIA's checkpoint has 49.9 billion parameters, and attention in 49 of its 80 layers."""
    model = load_model(shared_model("nvidia/Llama-3_3-Nemotron-Super-49B-v1"))
    assert round(model.parameters / 1e9, 1) == 49.9
    assert fullest_stage(model, SINGLE_GPU, Precision()).state.size_bytes(1) == 49 * 8 * 128 * 4


def test_layouts_that_would_split_a_group_or_a_window_are_refused():
    model = read("deepseek_v4")
    with pytest.raises(InputError, match=r"or their groups\. Use 1 or 2"):
        model.check_parallel(ParallelConfig(4))
    with pytest.raises(InputError, match="cannot split the sliding windows"):
        model.check_parallel(ParallelConfig(2, dcp=2))


NAS = {"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 2.625}}


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("muse_glimmer_text", {"hc_mult": 4}, "a model with hc_mult = 4"),
        ("glm_moe_dsa", {"index_kpool": 4}, "a model with index_kpool = 4"),
        ("glm_moe_dsa", {"indexer_types": ["half"] * 4}, "indexer_types = 'half'"),
        ("glm_moe_dsa", {"mlp_layer_types": ["odd"] * 4}, "layers of type 'odd'"),
        ("deepseek_v4", {"engram_layer_ids": [1]}, "a model with engram_layer_ids"),
        ("deepseek_v4", {"compress_ratios": [0, 4]}, "compress_ratios lists 2 of 4 layers"),
        ("deepseek_v4", {"compress_ratios": [0, 4, "x", 4]}, "compress_ratios is 'x'"),
        ("deepseek_v4", {"compress_ratios": None}, "compress_ratios is missing"),
        ("minimax_m3_vl_text", {"model_type": "minimax_m2"}, "with sparse_attention_config"),
        ("step3p5", {"moe_layers_enum": "2;3"}, "moe_layers is '2;3'"),
        ("step3p5", {"per_layer_config": {"1": {"skip": ["mlp"]}}}, r"per_layer_config\.1\.skip"),
        (
            "muse_glimmer_text",
            {
                "model_type": "nemotron-nas",
                "block_configs": [NAS] * 3 + [NAS | {"ffn": {"replace_with_linear": True}}],
            },
            "replace_with_linear in block_configs",
        ),
    ],
)
def test_a_part_that_is_not_understood_is_refused_by_name(family, changes, message):
    with pytest.raises(InputError, match=message):
        read(family, **changes)
