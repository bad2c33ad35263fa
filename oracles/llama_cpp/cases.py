"""Tiny GGUF models, and deployments of them whose commands a real server is started with."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from roofcast.models.base.settings import build
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.serving.deployment import Deployment
from roofcast.models.serving.engine_config import EngineConfig
from roofcast.models.serving.resolve import resolve
from roofcast.models.traffic.sharing import RequestTraits
from roofcast.planners.engines.launch import launch_refusal, serve_command

Case = dict[str, Any]

_LAYERS, _HIDDEN, _HEADS, _KV_HEADS, _WIDTH = 6, 256, 4, 2, 256
# Each file's experts, and the width of its heads.
_MODELS = {"dense.gguf": (0, 64), "experts.gguf": (4, 64), "narrow.gguf": (0, 48)}
_PLAIN = {"model": "dense.gguf", "max_num_seqs": 4, "context": 2048}
_CACHE_TYPES = ("fp32", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")

CASES: list[Case] = [
    _PLAIN | options
    for options in (
        {},
        {"max_num_seqs": 1, "context": 32768},
        {"max_num_seqs": 32, "context": 1024, "max_batched_tokens": 4096},
        {"max_num_seqs": 3, "context": 1000, "max_batched_tokens": 256},
        {"pp": 2, "prefix_caching": False},
        {"gpu_layers": 3},
        {"model": "experts.gguf", "n_cpu_moe": 2},
        {"model": "experts.gguf", "n_cpu_moe": 4, "pp": 2},
        {"k_dtype": "q8_0", "v_dtype": "q4_0"},
        *({"kv_dtype": dtype} for dtype in _CACHE_TYPES),
        # These are refused.
        {"model": "narrow.gguf", "kv_dtype": "q8_0"},
        {"max_num_seqs": 257, "context": 256},
    )
]


def deployed(case: Case) -> tuple[EngineConfig, str, str]:
    """Return a case's replica, command and any refusal. Its model is in the working folder."""
    gpu = "rtx-4090" if case.get("kv_dtype") != "iq4_nl" else "m4-max"
    deployment = build(Deployment, {"gpu": gpu, "engine": "llama.cpp", **case})
    config = resolve(load_model(case["model"]), deployment)
    command = serve_command(config, deployment, RequestTraits(), None)
    return config, command, launch_refusal(config, deployment)


def write_models(folder: Path) -> None:
    """Write each model with zeros for weights, and a vocabulary of single bytes."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds = gguf.TokenType
    for name, (experts, head_dim) in _MODELS.items():
        writer = gguf.GGUFWriter(folder / name, "llama")
        writer.add_block_count(_LAYERS)
        writer.add_context_length(32768)
        writer.add_embedding_length(_HIDDEN)
        writer.add_feed_forward_length(_WIDTH)
        writer.add_head_count(_HEADS)
        writer.add_head_count_kv(_KV_HEADS)
        writer.add_key_length(head_dim)
        writer.add_value_length(head_dim)
        writer.add_rope_dimension_count(head_dim)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_vocab_size(len(tokens))
        if experts:
            writer.add_expert_count(experts)
            writer.add_expert_used_count(2)
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens)
        writer.add_token_types([kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256])
        for tensor, shape in _tensors(len(tokens), experts, head_dim):
            dtype = np.float32 if "norm" in tensor or "gate_inp" in tensor else np.float16
            writer.add_tensor(f"{tensor}.weight", np.zeros(shape, dtype))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def _tensors(vocabulary: int, experts: int, head_dim: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield from ((name, (vocabulary, _HIDDEN)) for name in ("token_embd", "output"))
    yield "output_norm", (_HIDDEN,)
    ending, copies = ("_exps", (experts,)) if experts else ("", ())
    shapes = {
        **dict.fromkeys(("attn_norm", "ffn_norm"), (_HIDDEN,)),
        "attn_q": (_HEADS * head_dim, _HIDDEN),
        **dict.fromkeys(("attn_k", "attn_v"), (_KV_HEADS * head_dim, _HIDDEN)),
        "attn_output": (_HIDDEN, _HEADS * head_dim),
        **{f"ffn_{name}{ending}": (*copies, _WIDTH, _HIDDEN) for name in ("gate", "up", "down")},
        **({"ffn_gate_inp": (experts, _HIDDEN)} if experts else {}),
    }
    for layer in range(_LAYERS):
        yield from ((f"blk.{layer}.{name}", shape) for name, shape in shapes.items())
