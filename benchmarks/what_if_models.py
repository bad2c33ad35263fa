"""The models of `what_ifs.py`, with random weights. They need torch and Transformers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import nn


class Case(NamedTuple):
    build: Callable[[], Any]
    inputs: Callable[[int], Any]  # for a batch
    batch: int  # that is profiled
    # For each value of --fuse, the class whose instances are compiled; None is the whole model.
    fusions: dict[str, str | None]


def tokens(length: int) -> Callable[[int], Any]:
    return lambda batch: torch.randint(2000, (batch, length))


def values(*dims: int) -> Callable[[int], Any]:
    return lambda batch: torch.randn(batch, *dims)


def mlp() -> Any:
    hidden = (nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.GELU())
    last = (nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 512), nn.Linear(512, 10))
    return nn.Sequential(*hidden, *last)


def cnn() -> Any:
    layers = []
    for inputs, outputs, pools in (3, 32, 1), (32, 64, 1), (64, 64, 0), (64, 128, 1), (128, 256, 0):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
        layers += [nn.MaxPool2d(2)] * pools
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))


def transformer(family: str, model: str, **sizes: Any) -> Callable[[], Any]:
    return lambda: getattr(hf, model)(getattr(hf, f"{family}Config")(**sizes))


TEXT = {"vocab_size": 2000, "num_hidden_layers": 2, "use_cache": False}
NEW_GELU = "mul,pow,mul,add,mul,tanh,add,mul"
RMS_NORM = "pow,mean,add,rsqrt,mul,mul"

DEVELOPED_ON = {
    "MLP": Case(mlp, values(512), 64, {}),
    "CNN": Case(cnn, values(3, 48, 48), 8, {}),
    "GPT-2": Case(
        transformer("GPT2", "GPT2LMHeadModel", **TEXT, n_embd=256, n_head=4, n_positions=128),
        tokens(64),
        4,
        {NEW_GELU: "NewGELUActivation", "all": None},
    ),
    "Llama": Case(
        transformer(
            "Llama",
            "LlamaForCausalLM",
            **TEXT,
            hidden_size=384,
            intermediate_size=1024,
            num_attention_heads=6,
            num_key_value_heads=2,
        ),
        tokens(32),
        4,
        {RMS_NORM: "LlamaRMSNorm", "all": None},
    ),
}
