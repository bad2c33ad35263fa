"""The models of `what_ifs.py`, with random weights. They need torch and Transformers.

No rule was developed on these. If one ever is, score it on others.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import nn


class Fusion(NamedTuple):
    chain: str  # the value of --fuse
    class_name: str  # of the modules that hold it
    replacement: Callable[[], Any] | None = None  # ATen's fused module; without one, Inductor's


class Case(NamedTuple):
    build: Callable[[], Any]
    inputs: Callable[[int], Any]  # for a batch
    batch: int  # that is profiled
    fusions: tuple[Fusion, ...] = ()


def tokens(length: int) -> Callable[[int], Any]:
    return lambda batch: torch.randint(3000, (batch, length))


def values(*dims: int) -> Callable[[int], Any]:
    return lambda batch: torch.randn(batch, *dims)


def transformer(family: str, task: str, **sizes: Any) -> Callable[[], Any]:
    return lambda: getattr(hf, family + task)(getattr(hf, f"{family}Config")(**sizes))


class Mish(nn.Module):
    def forward(self, x: Any) -> Any:
        return x * torch.tanh(nn.functional.softplus(x))


class Fire(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.squeeze = nn.Sequential(nn.Conv2d(inputs, width // 4, 1), nn.ReLU())
        self.small, self.large = (nn.Conv2d(width // 4, width, n, 1, n // 2) for n in (1, 3))

    def forward(self, x: Any) -> Any:
        x = self.squeeze(x)
        return torch.cat([self.small(x), self.large(x)], 1).relu()


def squeezenet() -> Any:
    layers: list[Any] = [nn.Conv2d(3, 64, 3, 2), Mish()]
    for inputs, width in (64, 64), (128, 128), (256, 192):
        layers += [nn.MaxPool2d(3, 2), Fire(inputs, width), Fire(2 * width, width)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(384, 10))


class Gelu(nn.Module):
    def forward(self, x: Any) -> Any:
        return 0.5 * x * (1 + torch.tanh(0.79788 * (x + 0.044715 * x * x * x)))


class GatedMlp(nn.Module):
    def __init__(self, places: int = 96, width: int = 160) -> None:
        super().__init__()
        self.up = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), Gelu())
        self.across, self.down = nn.Linear(places, places), nn.Linear(2 * width, width)

    def forward(self, x: Any) -> Any:
        signal, gate = self.up(x).chunk(2, -1)
        return x + self.down(signal * self.across(gate.mT).mT)


def gmlp() -> Any:
    return nn.Sequential(*(GatedMlp() for _ in range(4)), nn.Linear(160, 10))


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.window = nn.Embedding(3000, 128), nn.Conv1d(128, 192, 5, padding=2)
        self.layers = nn.LSTM(192, 192, 2, batch_first=True, bidirectional=True)
        self.output = nn.Linear(384, 20)

    def forward(self, ids: Any) -> Any:
        return self.output(self.layers(self.window(self.embedding(ids).mT).relu().mT)[0])


TEXT = {"vocab_size": 3000, "num_hidden_layers": 3, "bos_token_id": 1, "eos_token_id": 2}
SIZES = TEXT | {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
NEW_GELU = Fusion("mul,pow,mul,add,mul,tanh,add,mul", "NewGELUActivation", partial(nn.GELU, "tanh"))
OWN_GELU = Fusion("mul,mul,mul,mul,add,mul,tanh,add,mul", "Gelu")
RMS_NORM = Fusion("pow,mean,add,rsqrt,mul,mul", "Olmo2RMSNorm")

MODELS = {
    "Phi": Case(transformer("Phi", "ForCausalLM", **SIZES), tokens(128), 4, (NEW_GELU,)),
    "OLMo 2": Case(transformer("Olmo2", "ForCausalLM", **SIZES), tokens(48), 8, (RMS_NORM,)),
    "MPNet": Case(
        transformer("MPNet", "ForSequenceClassification", **TEXT | {"num_hidden_layers": 1}),
        tokens(32),
        6,
    ),
    "DINOv2": Case(
        transformer("Dinov2", "ForImageClassification", hidden_size=192, num_hidden_layers=4),
        values(3, 140, 140),
        6,
    ),
    "MobileViT": Case(transformer("MobileViT", "ForImageClassification"), values(3, 96, 96), 4),
    "SqueezeNet": Case(
        squeezenet, values(3, 128, 128), 8, (Fusion("softplus,tanh,mul", "Mish", nn.Mish),)
    ),
    "gMLP": Case(gmlp, values(96, 160), 8, (OWN_GELU,)),
    "tagger": Case(Tagger, tokens(48), 16),
}
