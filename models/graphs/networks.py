"""Families of vision and diffusion networks. Their fields are the keys of `data/graphs.toml`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .builder import GraphBuilder, Tensor

_SQUEEZE = 4  # A squeeze-and-excitation gate is this many times narrower than its block's input.
_PIXELS_PER_LATENT = 8  # Along one side.
_LATENTS_PER_PATCH = 2  # Along one side.
_DECODER_BLOCKS = 3  # A diffusion's decoder has these at each resolution.


@dataclass(frozen=True, kw_only=True)
class Network:
    """A network of stages, each of which has some blocks of one width."""

    widths: Sequence[int]  # The channels of each stage.
    depths: Sequence[int]  # The blocks of each stage.
    image_size: int = 224
    classes: int = 1000
    width: float = 1  # It multiplies all channels.
    depth: float = 1  # It multiplies each stage's blocks.

    def scaled(self, channels: int, multiple: int = 8) -> int:
        """Scale channels by `width` to the nearest multiple, unless that loses over a tenth."""
        wanted = channels * self.width
        nearest = max(int(wanted / multiple + 0.5), 1) * multiple
        return nearest + multiple * (nearest < 0.9 * wanted)

    def blocks(self, builder: GraphBuilder, repeats: int = 1) -> Iterator[tuple[int, bool]]:
        """Open each block in turn, and yield its stage and whether it is the first there."""
        for stage, depth in enumerate(self.depths):
            for place in range(math.ceil(round(depth * self.depth, 6))):
                builder.block(repeats)
                yield stage, place == 0

    def image(self, builder: GraphBuilder) -> Tensor:
        """Open the first block, and return a batch of RGB images."""
        builder.block()
        return builder.input(self.image_size**2, 3)

    def build(self, builder: GraphBuilder) -> None:
        """Record the network's forward pass."""
        raise NotImplementedError


def _add_shortcut(y: Tensor, x: Tensor, stride: int) -> Tensor:
    """Add a block's input `x` to its output `y`, through a projection if their shapes differ."""
    if stride > 1 or x.channels != y.channels:
        x = x.conv(y.channels, 1, stride).batch_norm()
    return (y + x).relu()


def _squeeze_excite(x: Tensor, channels: int) -> Tensor:
    return x * x.mean().conv(max(channels, 1), bias=True).relu().conv(x.channels, bias=True).gelu()


def _mlp(x: Tensor, hidden: int) -> Tensor:
    return x.linear(hidden).gelu().linear(x.channels)


def _transformer_layer(x: Tensor, head_dim: int, hidden: int) -> Tensor:
    x += x.layer_norm().linear(3 * x.channels).attention(head_dim=head_dim).linear(x.channels)
    return x + _mlp(x.layer_norm(), hidden)


@dataclass(frozen=True)
class ResNet(Network):
    """A residual network, with basic or bottleneck blocks."""

    expansion: int = 1  # Above 1, its blocks are bottlenecks with so many times wider outputs.
    shrinks_first: bool = True  # The stem quarters the image's side, as for ImageNet.

    def stem(self, builder: GraphBuilder) -> Tensor:
        """Record the layers before the first stage."""
        x = self.image(builder)
        channels = self.scaled(self.widths[0])
        if self.shrinks_first:
            return x.conv(channels, 7, 2).batch_norm().relu().pool()
        return x.conv(channels, 3).batch_norm().relu()

    def residual(self, x: Tensor, stage: int, stride: int) -> Tensor:
        """Record one residual block of a stage."""
        channels = self.scaled(self.widths[stage])
        is_bottleneck = self.expansion > 1
        y = x.conv(channels).batch_norm().relu() if is_bottleneck else x
        y = y.conv(channels, 3, stride).batch_norm().relu()
        y = y.conv(channels * self.expansion, 1 if is_bottleneck else 3).batch_norm()
        return _add_shortcut(y, x, stride)

    def build(self, builder: GraphBuilder) -> None:
        x = self.stem(builder)
        for stage, is_first in self.blocks(builder):
            x = self.residual(x, stage, 2 if is_first and stage else 1)
        x.mean().linear(self.classes)


@dataclass(frozen=True)
class Vgg(Network):
    """A plain stack of 3 x 3 convolutions, with a pool after each stage."""

    hidden: Sequence[int] = ()  # The widths of the classifier's hidden layers.
    normalises: bool = False  # It has instance norms and average pools, in place of max pools.

    def build(self, builder: GraphBuilder) -> None:
        x = self.image(builder)
        for stage, is_first in self.blocks(builder):
            if is_first and stage:
                x = x.pool(is_max=not self.normalises)
                builder.block()
            x = x.conv(self.scaled(self.widths[stage]), 3, bias=True)
            x = (x.batch_norm(per_image=True) if self.normalises else x).relu()
        builder.block()
        x = x.pool(is_max=not self.normalises)
        for channels in self.hidden:
            x = x.linear(self.scaled(channels), flatten=True).relu()
        x.linear(self.classes, flatten=True)


@dataclass(frozen=True)
class RegNet(Network):
    """A residual network of grouped convolutions."""

    group_width: int  # The channels of each group.
    squeezes: bool = False  # Its blocks have squeeze-and-excitation gates, as in RegNetY.

    def build(self, builder: GraphBuilder) -> None:
        x = self.image(builder).conv(32, 3, 2).batch_norm().relu()
        group_width = self.scaled(self.group_width)
        for stage, is_first in self.blocks(builder):
            channels = self.scaled(self.widths[stage], group_width)
            stride = 1 + is_first
            y = x.conv(channels).batch_norm().relu()
            y = y.conv(channels, 3, stride, channels // group_width).batch_norm().relu()
            if self.squeezes:
                y = _squeeze_excite(y, x.channels // _SQUEEZE)
            x = _add_shortcut(y.conv(channels).batch_norm(), x, stride)
        x.mean().linear(self.classes)


@dataclass(frozen=True)
class EfficientNet(Network):
    """Inverted bottlenecks around depthwise convolutions. Each field has a value for each stage."""

    expansions: Sequence[int]
    kernels: Sequence[int]
    strides: Sequence[int]

    def build(self, builder: GraphBuilder) -> None:
        x = self.image(builder).conv(self.scaled(32), 3, 2).batch_norm().gelu()
        for stage, is_first in self.blocks(builder):
            inner = x.channels * self.expansions[stage]
            stride = self.strides[stage] if is_first else 1
            y = x.conv(inner).batch_norm().gelu() if inner > x.channels else x
            y = y.conv(inner, self.kernels[stage], stride, groups=inner).batch_norm().gelu()
            y = _squeeze_excite(y, x.channels // _SQUEEZE)
            y = y.conv(self.scaled(self.widths[stage])).batch_norm()
            x = y if is_first else y + x
        x.conv(self.scaled(1280)).batch_norm().gelu().mean().linear(self.classes)


class ConvNeXt(Network):
    """Blocks of a 7 x 7 depthwise convolution and a transformer's MLP."""

    def build(self, builder: GraphBuilder) -> None:
        x = self.image(builder).conv(self.scaled(self.widths[0]), 4, 4, bias=True).layer_norm()
        for stage, is_first in self.blocks(builder):
            channels = self.scaled(self.widths[stage])
            if is_first and stage:
                x = x.layer_norm().conv(channels, 2, 2, bias=True)
            y = x.conv(channels, 7, groups=channels, bias=True).layer_norm()
            x = _mlp(y, 4 * channels).learned("scale", channels) + x
        x.mean().layer_norm().linear(self.classes)


@dataclass(frozen=True)
class Vit(Network):
    """A vision transformer."""

    patch: int = 16  # The pixels along a side of the square that becomes one token.
    head_dim: int = 64

    def build(self, builder: GraphBuilder) -> None:
        channels = self.scaled(self.widths[0], self.head_dim)
        x = self.image(builder).conv(channels, self.patch, self.patch, bias=True)
        with_class_token = x.like(positions=x.positions + 1, value_bytes=builder.job.weight_bytes)
        x = x.map("copy", with_class_token, parameters=channels)
        x = x.learned("add", x.positions * channels)  # These are the position embeddings.
        for _ in self.blocks(builder):
            x = _transformer_layer(x, self.head_dim, 4 * channels)
        x.layer_norm().mean().linear(self.classes)


@dataclass(frozen=True)
class Diffusion(Network):
    """A prompt's encoder, a transformer over latents for each denoising step, and their decoder.

    The text has weights of its own in each block, and attends jointly with the image. Training
    covers the transformer alone.
    """

    head_dim: int
    latent_channels: int
    decoder_widths: Sequence[int]  # The channels at each resolution, from the lowest.
    decoder_frames: int = 1  # A video decoder pads a still image to its kernels' depth.
    text_tokens: int = 0
    text_encoder: Sequence[int] = ()  # Its width, its layers, and the width of its MLP.

    def build(self, builder: GraphBuilder) -> None:
        channels = self.scaled(self.widths[0], self.head_dim)
        side = self.image_size // (_PIXELS_PER_LATENT * _LATENTS_PER_PATCH)
        patches = builder.input(side**2, self.latent_channels * _LATENTS_PER_PATCH**2)
        inputs = [patches, self._encode_prompt(builder)] if self.text_tokens else [patches]
        builder.block(builder.job.steps)
        time = _mlp(builder.input(1, channels), channels)
        streams = [x.linear(channels) for x in inputs]
        for _ in self.blocks(builder, builder.job.steps):
            streams = self._joint_layer(streams, time)
        x = streams[0].layer_norm(affine=False).linear(patches.channels)
        if not builder.job.train:
            builder.block()
            positions = (side * _LATENTS_PER_PATCH) ** 2
            self._decode(x.copy(positions=positions, channels=self.latent_channels))

    def _encode_prompt(self, builder: GraphBuilder) -> Tensor:
        channels, layers, hidden = self.text_encoder
        x = builder.input(self.text_tokens, channels)
        for _ in range(0 if builder.job.train else layers):
            builder.block()
            x = _transformer_layer(x, self.head_dim, hidden)
        return x

    def _joint_layer(self, streams: list[Tensor], time: Tensor) -> list[Tensor]:
        """The time step shifts, scales and gates both halves of each stream's layer (adaLN)."""
        channels = time.channels
        pairs = [(x, time.linear(6 * channels)) for x in streams]

        def modulated(x: Tensor, control: Tensor) -> Tensor:
            return x.layer_norm(affine=False) * control + control

        packed = [modulated(*pair).linear(3 * channels) for pair in pairs]
        if self.text_tokens:  # Queries and keys are rotated, joined and normalised.
            packed = [x.copy() for x in packed]
            packed = [x.layer_norm(affine=False) for x in packed]
        mixed = packed[0].attention(*packed[1:], head_dim=self.head_dim)
        outputs = []
        for x, control in pairs:
            attended = mixed if x is streams[0] else x.copy()
            y = x + attended.linear(channels) * control
            outputs.append(y + _mlp(modulated(y, control), 4 * channels) * control)
        return outputs

    def _decode(self, x: Tensor) -> None:
        """Record the VAE's decoder, which doubles the image's side from stage to stage."""

        def half_block(x: Tensor, channels: int) -> Tensor:
            x = x.batch_norm(per_image=True).gelu()
            if self.decoder_frames > 1:
                x = x.copy(channels=x.channels * self.decoder_frames)
            return x.conv(channels, 3, bias=True)

        for stage, channels in enumerate(self.decoder_widths):
            if stage:
                x = x.copy(positions=4 * x.positions)
            x = x.conv(channels, 3, bias=True)
            for _ in range(_DECODER_BLOCKS + 2 * (stage == 0)):  # Two form the middle block.
                x.builder.block()
                x = half_block(half_block(x, channels), channels) + x
        half_block(x, 3)
