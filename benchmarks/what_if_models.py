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


class Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(2000, 256)
        self.layers = nn.LSTM(256, 256, 2, batch_first=True)
        self.output = nn.Linear(256, 2000)

    def forward(self, ids: Any) -> Any:
        return self.output(self.layers(self.embedding(ids))[0])


class Mish(nn.Module):
    def forward(self, x: Any) -> Any:
        return x * torch.tanh(torch.log(1 + torch.exp(x)))


def waveform_network() -> Any:
    layers: list[Any] = [nn.Conv1d(1, 16, 5, padding=2)]
    for dilation in (1, 2, 4, 8):
        layers += [nn.GroupNorm(4, 16), Mish(), nn.Conv1d(16, 16, 3, 1, dilation, dilation)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(16, 10))


ENCODER = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
T5 = {"d_model": 256, "d_ff": 512, "num_heads": 4, "feed_forward_proj": "gated-gelu"}

# These were held out at first, and the rule for page faults was then mended on them.
MENDED_ON = {
    "BERT": Case(
        transformer("Bert", "BertForMaskedLM", **TEXT, **ENCODER), tokens(48), 4, {"all": None}
    ),
    "T5": Case(
        transformer(
            "T5", "T5ForConditionalGeneration", **T5, vocab_size=2000, num_layers=1, use_cache=False
        ),
        lambda batch: {"input_ids": tokens(32)(batch), "decoder_input_ids": tokens(8)(batch)},
        8,
        {NEW_GELU: "NewGELUActivation"},
    ),
    "Swin": Case(
        transformer(
            "Swin",
            "SwinForImageClassification",
            image_size=64,
            embed_dim=48,
            depths=[2, 2],
            num_heads=[2, 4],
            window_size=4,
        ),
        values(3, 64, 64),
        4,
        {},
    ),
    "MobileNetV2": Case(
        transformer("MobileNetV2", "MobileNetV2ForImageClassification", depth_multiplier=0.5),
        values(3, 64, 64),
        8,
        {},
    ),
    "ConvNeXt V2": Case(
        transformer(
            "ConvNextV2",
            "ConvNextV2ForImageClassification",
            hidden_sizes=[32, 64, 128, 256],
            depths=[1, 1, 1, 1],
        ),
        values(3, 96, 96),
        8,
        {"all": None},
    ),
    "Mixtral": Case(
        transformer(
            "Mixtral",
            "MixtralForCausalLM",
            **TEXT,
            **ENCODER | {"intermediate_size": 256},
            num_key_value_heads=2,
            num_local_experts=4,
        ),
        tokens(32),
        4,
        {RMS_NORM: "MixtralRMSNorm"},
    ),
    "LSTM": Case(Lstm, tokens(16), 16, {}),
    "waveform": Case(waveform_network, values(1, 4096), 4, {"exp,add,log,tanh,mul": "Mish"}),
}


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU())
        down = (nn.Conv2d(16, 64, 3, 2, 1), nn.SiLU(), nn.Conv2d(64, 64, 3, padding=1), nn.SiLU())
        self.inner = nn.Sequential(*down, nn.ConvTranspose2d(64, 16, 2, 2))
        self.last = nn.Conv2d(32, 4, 3, padding=1)

    def forward(self, image: Any) -> Any:
        skip = self.first(image)
        return self.last(torch.cat([skip, self.inner(skip)], 1)).movedim(1, -1)


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(2000, 64)
        self.top = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU())
        self.output = nn.Linear(256, 2)

    def forward(self, ids: Any) -> Any:
        features = self.table(ids)
        return self.output(self.top((features @ features.mT).flatten(1)))


class Gru(Lstm):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.GRU(256, 256, batch_first=True)


# So were these, which showed that the profiler itself causes page faults.
MENDED_ON |= {
    "ResNet": Case(
        transformer(
            "ResNet",
            "ResNetForImageClassification",
            embedding_size=32,
            hidden_sizes=[64, 128, 256],
            depths=[1, 2, 1],
        ),
        values(3, 96, 96),
        8,
        {},
    ),
    "Whisper": Case(
        transformer(
            "Whisper",
            "WhisperForAudioClassification",
            d_model=192,
            encoder_layers=2,
            encoder_ffn_dim=768,
            max_source_positions=100,
        ),
        values(80, 200),
        4,
        {"all": None},
    ),
    "BLOOM": Case(
        transformer("Bloom", "BloomForCausalLM", **TEXT, hidden_size=256, n_head=8),
        tokens(64),
        4,
        {"mul,mul,mul,mul,add,mul,tanh,add,mul": "BloomGelu", "all": None},
    ),
    "CLIP": Case(
        transformer(
            "CLIPVision", "CLIPVisionModel", **ENCODER, num_hidden_layers=2, image_size=224
        ),
        values(3, 224, 224),
        4,
        {"mul,sigmoid,mul": "QuickGELUActivation"},
    ),
    "U-Net": Case(UNet, values(3, 64, 64), 4, {}),
    "recommender": Case(Recommender, tokens(16), 512, {}),
    "GRU": Case(Gru, tokens(24), 12, {}),
}


class SquaredRelu(nn.Module):
    def forward(self, x: Any) -> Any:
        return torch.relu(x) ** 2 * 0.9 - 0.4


class Mixer(nn.Module):
    def __init__(self, places: int = 64, width: int = 192) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.across, self.along = (
            nn.Sequential(nn.Linear(n, 4 * n), SquaredRelu(), nn.Linear(4 * n, n))
            for n in (places, width)
        )

    def forward(self, x: Any) -> Any:
        for _ in range(2):
            x = x + self.across(self.norm(x).mT).mT
            x = x + self.along(self.norm(x))
        return x.mean(1)


# These were first run on the code as it is.
HELD_OUT = {
    "GPT-Neo": Case(
        transformer(
            "GPTNeo",
            "GPTNeoForCausalLM",
            vocab_size=2000,
            hidden_size=320,
            num_layers=2,
            num_heads=4,
            attention_types=[[["global", "local"], 1]],
            use_cache=False,
        ),
        tokens(48),
        4,
        {NEW_GELU: "NewGELUActivation", "all": None},
    ),
    "Mixer": Case(Mixer, values(64, 192), 8, {"relu,pow,mul,sub": "SquaredRelu", "all": None}),
    "RegNet": Case(
        transformer(
            "RegNet",
            "RegNetForImageClassification",
            hidden_sizes=[64, 128, 256],
            depths=[1, 2, 2],
            groups_width=32,
        ),
        values(3, 64, 64),
        8,
        {},
    ),
    "SegFormer": Case(
        transformer("Segformer", "SegformerForImageClassification", depths=[1, 1, 1, 1]),
        values(3, 96, 96),
        4,
        {},
    ),
    "wav2vec 2": Case(
        transformer(
            "Wav2Vec2",
            "Wav2Vec2ForSequenceClassification",
            **ENCODER,
            num_hidden_layers=2,
            conv_dim=[64] * 7,
            num_conv_pos_embeddings=16,
            layerdrop=0.0,
            mask_time_prob=0.0,
        ),
        values(8000),
        4,
        {},
    ),
}
SETS = {"developed on": DEVELOPED_ON, "mended on": MENDED_ON, "held out": HELD_OUT}
