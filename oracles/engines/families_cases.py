"""Deployments of the models whose caches or weights have layouts of their own."""

from oracles.engines.layout_cases import printable
from oracles.engines.serving_cases import Case

# Each model, and the GPUs of one replica.
_MODELS = {
    "deepseek-v3.2": 8,
    "deepseek-v4-flash": 4,
    "deepseek-v4-pro": 8,
    "deepseek-v4.1-flash": 8,
    "gemma-4-26b-a4b": 1,
    "glm-4.7-flash": 1,
    "glm-5.2-fp8": 8,
    "glm-5.3-flash": 8,
    "kimi-k2.5": 8,
    "kimi-k3": 16,
    "mimo-v2-flash": 4,
    "minimax-m3": 8,
    "muse-glimmer-30b": 1,
    "nemotron-3-super": 4,
    "qwen3.6-35b-a3b": 1,
    "step-3.7-flash": 4,
    "published/nvidia--DeepSeek-V4-Flash-NVFP4": 4,
    "published/nvidia--Qwen3.6-35B-A3B-NVFP4": 1,
}
# On RTX Blackwell, vLLM asks FlashInfer about these models' kernels, which a mock cannot say.
_ASK_FLASHINFER = ("deepseek-v4", "minimax-m3")
LENGTHS = (4096, 65_536)  # of the requests whose share of vLLM's pool is asked for
# What roofcast leaves out of a plan. The engine should refuse it too.
REFUSED: tuple[Case, ...] = (
    {"model": "deepseek-v4-flash", "gpu": "h200", "tp": 4, "kv_dtype": "bf16"},
    {"model": "glm-5.3-flash", "gpu": "h200", "tp": 8, "kv_dtype": "fp8", "text_only": True},
    {"model": "mimo-v2-flash", "gpu": "h200", "tp": 4, "kv_dtype": "fp8"},
    {"model": "glm-5.2-fp8", "gpu": "a100", "tp": 16},
    {"model": "glm-5.2-fp8", "gpu": "rtx-pro-6000", "tp": 16},
    {"model": "mimo-v2-flash", "gpu": "h200", "tp": 4, "adapters": 1, "adapter_slots": 1},
    {"model": "kimi-k3", "gpu": "mi355x", "tp": 16, "text_only": True},
)


def family_cases(engine: str) -> list[Case]:
    """Each model on Hopper, Blackwell and AMD, and in the other layouts that a plan tries."""
    cases: list[Case] = []
    for model, gpus in _MODELS.items():
        plain = {"model": model, "engine": engine, "tp": gpus, "context": LENGTHS[-1]}
        layouts: list[Case] = [
            {"gpu": "h200"},
            {"gpu": "h200", "kv_dtype": "fp8"},
            {"gpu": "b300", "kv_dtype": "fp8"},
            {"gpu": "mi355x"},
            {"gpu": "a100", "tp": 2 * gpus},
            {"gpu": "b300", "draft_tokens": 2, "acceptance": 0.7},
            {"gpu": "b300", "tp": max(gpus // 2, 1), "pp": 2},
            {"gpu": "b300", "tp": max(gpus, 8), "ep": max(gpus, 8), "attention_dp": 4},
            {"gpu": "b300", "prefill_replicas": 1},
        ]
        if engine == "sglang" or not any(name in model.lower() for name in _ASK_FLASHINFER):
            layouts.append({"gpu": "rtx-pro-6000", "tp": 2 * gpus, "kv_dtype": "fp8"})
        cases += printable(plain | layout for layout in layouts)
    return cases
