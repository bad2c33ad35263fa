"""Families of vision and diffusion networks. Each writes its blocks to a tape."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .builder import GraphBuilder, Tensor

_SQUEEZE = 4  # a squeeze-and-excitation gate is so much narrower than its block's input
_LATENT_PIXELS, _LATENT_PATCH = 8, 2  # along one side
_DECODER_BLOCKS = 3  # at each resolution


@dataclass(frozen=True, kw_only=True)
class Network:
    """Stages, each of so many blocks of one width. `width` and `depth` scale them all."""

    widths: Sequence[int]
    depths: Sequence[int]
    image_size: int = 224
    classes: int = 1000
    width: float = 1
    depth: float = 1

    def scaled(self, channels: int, grain: int = 8) -> int:
        """To the nearest multiple, unless that loses over a tenth."""
        wanted = channels * self.width
        nearest = max(int(wanted / grain + 0.5), 1) * grain
        return nearest + grain * (nearest < 0.9 * wanted)

    def blocks(self, tape: GraphBuilder, repeats: int = 1) -> Iterator[tuple[int, bool]]:
        """Opens each block, and gives its stage and whether it is the first there."""
        for stage, depth in enumerate(self.depths):
            for place in range(math.ceil(round(depth * self.depth, 6))):
                tape.block(repeats)
                yield stage, place == 0

    def image(self, tape: GraphBuilder) -> Tensor:
        tape.block()
        return tape.input(self.image_size**2, 3)

    def build(self, tape: GraphBuilder) -> None:
        raise NotImplementedError


def _normed(
    tape: GraphBuilder, x: Tensor, channels: int, size: int = 1, stride: int = 1, groups: int = 1
) -> Tensor:
    return tape.batch_norm(tape.conv(x, channels, size, stride, groups))


def _joined(tape: GraphBuilder, y: Tensor, x: Tensor, stride: int) -> Tensor:
    """Adds the block's input, projected if its shape differs."""
    if stride > 1 or x.channels != y.channels:
        x = _normed(tape, x, y.channels, 1, stride)
    return tape.relu(tape.sum(y, x))


def _gated(tape: GraphBuilder, x: Tensor, channels: int) -> Tensor:
    gate = tape.relu(tape.conv(tape.mean(x), max(channels, 1), bias=True))
    return tape.as_gemm(x, tape.smooth(tape.conv(gate, x.channels, bias=True)))


def _mlp(tape: GraphBuilder, x: Tensor, hidden: int) -> Tensor:
    return tape.linear(tape.smooth(tape.linear(x, hidden)), x.channels)


def _transformer_layer(tape: GraphBuilder, x: Tensor, head_dim: int, hidden: int) -> Tensor:
    mixed = tape.attention([tape.linear(tape.layer_norm(x), 3 * x.channels)], head_dim)
    x = tape.sum(x, tape.linear(mixed, x.channels))
    return tape.sum(x, _mlp(tape, tape.layer_norm(x), hidden))


@dataclass(frozen=True, kw_only=True)
class ResNet(Network):
    expansion: int = 1  # above 1, its blocks are bottlenecks
    shrinks_first: bool = True

    def stem(self, tape: GraphBuilder) -> Tensor:
        x, channels = self.image(tape), self.scaled(self.widths[0])
        if self.shrinks_first:
            return tape.pool(tape.relu(_normed(tape, x, channels, 7, 2)))
        return tape.relu(_normed(tape, x, channels, 3))

    def residual(self, tape: GraphBuilder, x: Tensor, stage: int, stride: int) -> Tensor:
        channels, is_narrow = self.scaled(self.widths[stage]), self.expansion > 1
        y = tape.relu(_normed(tape, x, channels)) if is_narrow else x
        y = tape.relu(_normed(tape, y, channels, 3, stride))
        y = _normed(tape, y, channels * self.expansion, 1 if is_narrow else 3)
        return _joined(tape, y, x, stride)

    def build(self, tape: GraphBuilder) -> None:
        x = self.stem(tape)
        for stage, is_first in self.blocks(tape):
            x = self.residual(tape, x, stage, 1 + (is_first and stage > 0))
        tape.linear(tape.mean(x), self.classes)


@dataclass(frozen=True, kw_only=True)
class Vgg(Network):
    hidden: Sequence[int] = ()
    normalises: bool = False  # each image's channels; its pools then take the mean

    def build(self, tape: GraphBuilder) -> None:
        x = self.image(tape)
        for stage, is_first in self.blocks(tape):
            if is_first and stage:
                x = tape.pool(x, picks=not self.normalises)
                tape.block()
            x = tape.conv(x, self.scaled(self.widths[stage]), 3, bias=True)
            x = tape.relu(tape.batch_norm(x, per_image=True) if self.normalises else x)
        tape.block()
        x = tape.pool(x, picks=not self.normalises)
        for channels in self.hidden:
            x = tape.relu(tape.linear(x, self.scaled(channels), flattens=True))
        tape.linear(x, self.classes, flattens=True)


@dataclass(frozen=True, kw_only=True)
class RegNet(Network):
    group_width: int
    squeezes: bool = False

    def build(self, tape: GraphBuilder) -> None:
        x, group = (
            tape.relu(_normed(tape, self.image(tape), 32, 3, 2)),
            self.scaled(self.group_width),
        )
        for stage, is_first in self.blocks(tape):
            channels, stride = self.scaled(self.widths[stage], group), 1 + is_first
            y = tape.relu(_normed(tape, x, channels))
            y = tape.relu(_normed(tape, y, channels, 3, stride, channels // group))
            y = _gated(tape, y, x.channels // _SQUEEZE) if self.squeezes else y
            x = _joined(tape, _normed(tape, y, channels), x, stride)
        tape.linear(tape.mean(x), self.classes)


@dataclass(frozen=True, kw_only=True)
class EfficientNet(Network):
    expansions: Sequence[int]
    kernels: Sequence[int]
    strides: Sequence[int]

    def build(self, tape: GraphBuilder) -> None:
        x = tape.smooth(_normed(tape, self.image(tape), self.scaled(32), 3, 2))
        for stage, is_first in self.blocks(tape):
            inner, stride = x.channels * self.expansions[stage], self.strides[stage] ** is_first
            y = tape.smooth(_normed(tape, x, inner)) if inner > x.channels else x
            y = tape.smooth(_normed(tape, y, inner, self.kernels[stage], stride, inner))
            y = _gated(tape, y, x.channels // _SQUEEZE)
            y = _normed(tape, y, self.scaled(self.widths[stage]))
            x = y if is_first else tape.sum(y, x)
        tape.linear(tape.mean(tape.smooth(_normed(tape, x, self.scaled(1280)))), self.classes)


@dataclass(frozen=True, kw_only=True)
class ConvNeXt(Network):
    def build(self, tape: GraphBuilder) -> None:
        x = tape.conv(self.image(tape), self.scaled(self.widths[0]), 4, 4, bias=True)
        x = tape.layer_norm(x)
        for stage, is_first in self.blocks(tape):
            channels = self.scaled(self.widths[stage])
            if is_first and stage:
                x = tape.conv(tape.layer_norm(x), channels, 2, 2, bias=True)
            y = tape.layer_norm(tape.conv(x, channels, 7, groups=channels, bias=True))
            x = tape.sum(tape.learned("scale", _mlp(tape, y, 4 * channels), channels), x)
        tape.linear(tape.layer_norm(tape.mean(x)), self.classes)


@dataclass(frozen=True, kw_only=True)
class Vit(Network):
    patch: int = 16
    head_dim: int = 64

    def build(self, tape: GraphBuilder) -> None:
        channels = self.scaled(self.widths[0], self.head_dim)
        x = tape.conv(self.image(tape), channels, self.patch, self.patch, bias=True)
        with_class = x.like(positions=x.positions + 1, value_bytes=tape.mode.weight_bytes)
        x = tape.map("copy", [x], with_class, parameters=channels)
        x = tape.learned("add", x, x.positions * channels)
        for _ in self.blocks(tape):
            x = _transformer_layer(tape, x, self.head_dim, 4 * channels)
        tape.linear(tape.mean(tape.layer_norm(x)), self.classes)


@dataclass(frozen=True, kw_only=True)
class Diffusion(Network):
    """A prompt's encoder, `steps` passes of a transformer over latents, and their decoder.

    The text has weights of its own in each block, and attends jointly with the image. Training
    covers the transformer alone.
    """

    head_dim: int
    latent_channels: int
    decoder_widths: Sequence[int]
    decoder_frames: int = 1  # a video decoder pads a still image to its kernels' depth
    text_tokens: int = 0
    text_encoder: Sequence[int] = ()  # its width, its layers, and the width of its MLP
    steps: int = 1

    def build(self, tape: GraphBuilder) -> None:
        channels = self.scaled(self.widths[0], self.head_dim)
        side = self.image_size // (_LATENT_PIXELS * _LATENT_PATCH)
        streams = [tape.input(side**2, self.latent_channels * _LATENT_PATCH**2)]
        streams += [self._prompt(tape)] if self.text_tokens else []
        tape.block(self.steps)
        time = _mlp(tape, tape.input(1, channels), channels)
        x, *text = (tape.linear(stream, channels) for stream in streams)
        for _ in self.blocks(tape, self.steps):
            x, *text = self._joint_layer(tape, [x, *text], time)
        x = tape.linear(tape.layer_norm(x, learns=False), streams[0].channels)
        if not tape.mode.train:
            tape.block()
            latents = x.like(positions=(side * _LATENT_PATCH) ** 2, channels=self.latent_channels)
            self._decode(tape, tape.map("copy", [x], latents))

    def _prompt(self, tape: GraphBuilder) -> Tensor:
        channels, layers, hidden = self.text_encoder
        x = tape.input(self.text_tokens, channels)
        for _ in range(0 if tape.mode.train else layers):
            tape.block()
            x = _transformer_layer(tape, x, self.head_dim, hidden)
        return x

    def _joint_layer(self, tape: GraphBuilder, streams: list[Tensor], time: Tensor) -> list[Tensor]:
        """The time step shifts, scales and gates both halves of each stream's layer."""
        channels, outputs = time.channels, []
        controls = [tape.linear(time, 6 * channels) for _ in streams]

        def steered(x: Tensor, control: Tensor) -> Tensor:
            return tape.sum(tape.as_gemm(tape.layer_norm(x, learns=False), control), control)

        pairs = list(zip(streams, controls, strict=True))
        packed = [tape.linear(steered(*pair), 3 * channels) for pair in pairs]
        if self.text_tokens:  # queries and keys are normalised, rotated and joined
            packed = [tape.map("copy", [x], x.like()) for x in packed]
            packed = [tape.layer_norm(x, learns=False) for x in packed]
        mixed = tape.attention(packed, self.head_dim)
        for x, control in pairs:
            own = mixed if x is streams[0] else tape.map("copy", [x], x.like())
            y = tape.sum(x, tape.as_gemm(tape.linear(own, channels), control))
            wide = _mlp(tape, steered(y, control), 4 * channels)
            outputs.append(tape.sum(y, tape.as_gemm(wide, control)))
        return outputs

    def _decode(self, tape: GraphBuilder, x: Tensor) -> None:
        def unit(x: Tensor, channels: int) -> Tensor:
            x = tape.smooth(tape.batch_norm(x, per_image=True))
            if self.decoder_frames > 1:
                x = tape.map("copy", [x], x.like(channels=x.channels * self.decoder_frames))
            return tape.conv(x, channels, 3, bias=True)

        x = tape.conv(x, self.decoder_widths[0], 3, bias=True)
        for stage, channels in enumerate(self.decoder_widths):
            if stage:
                doubled = tape.map("copy", [x], x.like(positions=4 * x.positions))
                x = tape.conv(doubled, channels, 3, bias=True)
            for _ in range(_DECODER_BLOCKS + 2 * (stage == 0)):
                tape.block()
                x = tape.sum(unit(unit(x, channels), channels), x)
        unit(x, 3)
