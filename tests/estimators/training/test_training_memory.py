"""What each way of training adds to the peak, against sizes worked out by hand."""

import json

import pytest

from roofcast.estimators.training.memory import StageMemory
from roofcast.estimators.training.tensors.layers import LayerCounter
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.training.job import Training
from roofcast.models.training.passes import sequence_flops
from roofcast.models.training.rank_parameters import RankParameters

HIDDEN, WIDTH, LAYERS, VOCABULARY = 4096, 11008, 32, 32000  # of llama-2-7b
MATRICES = [(HIDDEN, HIDDEN)] * 4 + [(HIDDEN, WIDTH)] * 3
ENDS = 2 * VOCABULARY * HIDDEN + HIDDEN


def stage(model="llama-2-7b", **options):
    return StageMemory(load_model(model), Training(master_weights="none", **options), 0)


def test_each_projection_has_factors_of_its_own():
    layer = sum(8 * (m + n) for m, n in MATRICES) + 2 * HIDDEN
    assert stage(factor_rank=8).states.weights == 2 * (LAYERS * layer + ENDS)


def test_8_bit_moments_leave_their_projection_at_16():
    wide, narrow = (
        stage(optimizer=name, optimizer_rank=64).states.optimizer for name in ("adamw", "adamw8bit")
    )
    # Doubling the narrow state overcounts just the projections: one for each fused matrix.
    assert 2 * narrow - wide == pytest.approx(LAYERS * 4 * 2 * 64 * HIDDEN)


def test_unfused_dora_holds_an_identity_and_four_dense_matrices():
    def buffers(is_fused):
        return stage(train="dora", fused_ops=is_fused, loss="fused_linear").at_peak["buffers"]

    assert buffers(False) - buffers(True) == 2 * (WIDTH**2 + 4 * WIDTH * HIDDEN)


def test_forward_only_streaming_holds_three_layers_and_one_matrix_of_noise():
    layer = sum(m * n for m, n in MATRICES) + 2 * HIDDEN
    parts = stage(optimizer="forward_only", offload="weights", context=128).at_peak
    assert parts["buffers"] == 2 * (ENDS + 3 * layer + 2 * HIDDEN * WIDTH)


def test_a_ring_adds_six_copies_of_the_features():
    def loss_bytes(ranks):
        job = {"loss": "contrastive_tiled", "optimizer": "sgd", "context": 8}
        return stage(**job, dp=ranks, global_batch=65536 * ranks).at_peak["logits"]

    assert loss_bytes(4) - loss_bytes(1) == 6 * 4 * 65536 * HIDDEN


def test_only_a_masked_lm_head_gives_an_encoder_logits(tmp_path):
    found = {}
    for head in ("BertModel", "BertForMaskedLM"):
        config = {"model_type": "bert", "architectures": [head], "vocab_size": 30000}
        config |= {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
        config |= {"max_position_embeddings": 512}
        (path := tmp_path / f"{head}.json").write_text(json.dumps(config))
        flops = sequence_flops(load_model(path), Training(context=512))[0]
        found[head] = stage(path, batch=8, context=512).at_peak["logits"], flops
    assert found["BertModel"][0] == 0
    assert found["BertForMaskedLM"][0] == 3 * 4 * 8 * 512 * 30000
    added = found["BertForMaskedLM"][1] - found["BertModel"][1]
    assert added == pytest.approx(2 * 512 * 128 * 30000, rel=0.02)


def activations(model, **options):
    """What the last layer saves, for a token."""
    rank = RankParameters(load_model(model), Training(**options))
    return LayerCounter(rank).layer(rank.model.stack[-1]).kept


@pytest.fixture
def gpt(tmp_path):
    config = {"model_type": "gpt2", "n_embd": 25600, "n_layer": 8, "n_head": 160}
    config |= {"vocab_size": 51200, "n_positions": 2048, "tie_word_embeddings": False}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    return path


@pytest.mark.parametrize("is_split", [False, True])
def test_dropout_gives_megatrons_published_count(gpt, is_split):
    """Korthikanti and others, equations 2 and 4."""
    job = {"framework": "megatron", "attention": "eager", "tp": 8, "sequence_parallel": is_split}
    published = 25600 * (10 / (8 if is_split else 1) + 24 / 8) + 5 * 160 * 2048 / 8
    assert activations(gpt, dropout=True, **job) == published
    masks = 2 * 25600 / (8 if is_split else 1) + 3 * 160 * 2048 / 8
    assert activations(gpt, dropout=False, **job) == published - masks


def test_megatron_saves_narrow_inputs_and_no_experts_output():
    wide, narrow = (
        activations("llama-2-7b", framework="megatron", dtype=d) for d in ("bf16", "fp8")
    )
    # Attention saves its output at 16 bits, so the next GEMM's narrow copy is one more.
    assert wide - narrow == 2 * HIDDEN + WIDTH - HIDDEN
    assert activations("llama-2-7b", fused_ops=True, dtype="fp8") == wide
    early = activations("mixtral-8x7b", framework="megatron")
    assert activations("mixtral-8x7b", fused_ops=True) - early == 2 * 2 * 4096


def test_projected_inputs_give_projected_gradients():
    layers = LAYERS * sum(m * n for m, n in MATRICES)
    saved = stage().states.gradients - stage(saved_rank_share=0.25).states.gradients
    assert saved == 2 * 0.75 * layers


def test_streamed_ends_take_turns_with_the_layers():
    layer = sum(m * n for m, n in MATRICES) + 2 * HIDDEN
    job = {"offload": "optimizer+gradients+weights", "recompute": "full", "loss": "fused"}
    parts = stage(**job, context=1).at_peak  # two layers, and their gradients
    assert parts["buffers"] + parts["gradients"] == 2 * 4 * layer
    parts = stage(
        "llama-3.1-8b", **job, context=1
    ).at_peak  # a layer, the output layer, its gradient
    assert parts["buffers"] + parts["gradients"] == pytest.approx(
        2 * (218_112_000 + 2 * 128256 * 4096), rel=1e-5
    )


def test_deepspeed_streams_a_huge_layer_by_matrices(gpt):
    job = {"framework": "deepspeed", "zero": 3, "offload": "optimizer+gradients+weights"}
    parts = stage(gpt, **job, context=1).at_peak
    assert parts["buffers"] + parts["gradients"] == pytest.approx(2 * 4 * 25600 * 4 * 25600)


def test_the_host_holds_what_deepspeed_documents():
    """16 bytes a parameter, and 2 more for each of the 16-bit weights and gradients."""
    model = load_model("llama-2-7b")

    def each_bytes(offload, **more):
        job = Training(framework="deepspeed", zero=3, offload=offload, **more)
        return sum(StageMemory(model, job, 0).offloaded.values()) / model.parameters

    assert each_bytes("optimizer") == 16
    assert each_bytes("optimizer+weights") == 18
    assert each_bytes("optimizer+weights+gradients") == 20
    early = each_bytes("optimizer+weights+gradients", optimizer_in_backward=True)
    assert early == pytest.approx(14 + 2 * 2 * ENDS / model.parameters)


@pytest.mark.parametrize("share", [0, 0.25, 1])
def test_inputs_and_attentions_output_swap_whole_in_all_but_two_layers(share):
    whole, saved = 2 * 2 * HIDDEN, activations("llama-2-7b")
    away = stage(offload="activations", swapped_share=share).offloaded["activations"]
    assert away == pytest.approx(2048 * (LAYERS - 2) * (whole + share * (saved - whole)))
    inputs = stage(offload="activations", swapped_share=share, recompute="full").offloaded
    assert inputs["activations"] == 2048 * (LAYERS - 2) * 2 * HIDDEN


def test_a_loss_in_pieces_never_gathers_the_whole_sequence():
    job = {"tp": 8, "sequence_parallel": True, "loss": "chunked"}
    parts = stage("llama-3.1-8b", **job, context=2**20).at_peak
    final_norm = (4 + 2 + 2) * 4096 / 8  # its input in fp32, that normalised, and its output
    assert parts["activations"] / 2**20 == 32 * activations("llama-3.1-8b", **job) + final_norm


@pytest.mark.parametrize("is_early", [False, True])
def test_a_rank_with_twice_the_state_offloads_twice_the_gradients(is_early):
    job = Training(dp=4, zero=3, offload="optimizer+gradients", optimizer_in_backward=is_early)
    even, doubled = (
        StageMemory(load_model("llama-2-7b"), job, 0, state_share).offloaded["gradients"]
        for state_share in (1, 2)
    )
    assert doubled == 2 * even


def test_eager_scores_count_in_a_model_that_also_has_linear_attention():
    """The backward pass of an attention layer holds its scores twice, at 6 bytes each."""
    job = {"recompute": "full", "loss": "fused_linear", "train": "lora", "context": 32768}
    parts = stage("qwen3.5-27b", attention="eager", **job).at_peak
    assert parts["activations"] > 2 * 6 * 24 * 32768**2  # it has 24 heads


@pytest.mark.parametrize(("zero", "share"), [(0, 1), (2, 1), (3, 1 / 4)])
def test_a_reference_copy_is_sharded_only_with_the_weights(zero, share):
    whole_bytes = 2 * load_model("llama-2-7b").parameters
    job = {"objective": "dpo", "dp": 4, "zero": zero}
    copied, offloaded = (stage(**job, reference=where) for where in ("copy", "offloaded"))
    assert copied.at_peak["weights"] == 2 * share * whole_bytes
    assert offloaded.at_peak["weights"] == offloaded.offloaded["weights"] == share * whole_bytes
    assert stage(**job, train="lora").reference_bytes == 0


def test_grpo_scores_only_its_completions():
    job = {"objective": "grpo", "reference": "none", "recompute": "full", "batch": 8}
    logits = stage(**job, completion_tokens=512).largest["logits"]
    assert logits == 12 * 8 * 512 * VOCABULARY


def test_trained_ends_are_copies_with_their_own_state():
    plain, saved = (stage(train="lora", trained_modules=ends) for ends in (None, "embed+head"))
    assert sum(saved.states) - sum(plain.states) == 4 * 2 * 2 * VOCABULARY * HIDDEN


def test_nf4_without_double_quantisation_has_an_fp32_scale_for_64_weights():
    quantised = LAYERS * sum(m * n for m, n in MATRICES)
    twice, once = (stage(train="qlora", double_quant=on).states.weights for on in (True, False))
    assert once - twice == pytest.approx(quantised * (4 / 64 - 1 / 64 - 4 / 64 / 256))


def test_upcasting_a_large_embedding_can_be_the_peak():
    job = {"train": "qlora", "unquantised_dtype": "fp32", "autocast": False, "context": 16}
    parts = stage("llama-3.1-8b", **job, lora_targets="q", recompute="full").at_peak
    assert (parts["buffers"], parts["optimizer"]) == (2 * 128256 * 4096, 0)


def test_fsdp_holds_the_ends_twice_as_it_gathers_them():
    parts = stage("llama-3.1-8b", train="lora", dp=8, zero=3, context=1).at_peak
    assert parts["buffers"] == pytest.approx(2 * (2 * 2 * 128256 * HIDDEN + 218_112_000), rel=1e-5)
