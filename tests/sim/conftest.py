import json

import pytest

from roofcast.sim.serving import compiled_run

SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_hidden_layers": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 8192,
}
CONFIGS = {
    "full": {"model_type": "llama"},
    "mixed": {"model_type": "gemma2", "sliding_window": 100},
    "experts": {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2},
    "recurrent": {
        "model_type": "jamba",
        "attn_layer_period": 4,
        "attn_layer_offset": 1,
        "mamba_d_state": 16,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "num_experts": 1,
        "num_experts_per_tok": 1,
    },
}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Small models, one with each kind of layer that the simulator tells apart."""
    folder = tmp_path_factory.mktemp("models")
    for name, config in CONFIGS.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(SHAPE | config))
    return {name: folder / name for name in CONFIGS}


@pytest.fixture
def python_loop(monkeypatch):
    """Runs are made as if there were no compiler, so that a test can look inside them."""
    monkeypatch.setattr(compiled_run, "load_loop", lambda: None)
