"""A video read in segments. A recurrent memory carries the past, so the decoder sees the last."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

import roofcast

from .. import OnGpu

Count = Annotated[int, Field(gt=0, le=10**4)]


@dataclass(frozen=True, kw_only=True)
class Setup(OnGpu):
    model: str
    encoder_model: str
    frames: Count
    frame_tokens: Count  # that the decoder gets of each frame
    segment_frames: Count | None = None  # without it, the decoder reads every frame
    text_tokens: Count = 128


def _sizes(setup: Setup, frames: int) -> tuple[int, int]:
    """The peak and the GPU's room. The allocator keeps the encoder's blocks for the decoder."""
    seen = min(frames, setup.segment_frames or frames)
    encoder = roofcast.memory(setup.encoder_model, batch=frames, **setup.gpu_options)
    decoder = roofcast.memory(
        setup.model,
        context=seen * setup.frame_tokens + setup.text_tokens,
        engine="transformers",
        **setup.gpu_options,
    )
    working_bytes = max(each.peak_bytes - each.weights_bytes for each in (encoder, decoder))
    peak_bytes = encoder.weights_bytes + decoder.weights_bytes + working_bytes
    return peak_bytes, decoder.capacity_bytes or 0


def run(setup: Setup) -> dict[str, float]:
    peak_bytes, capacity_bytes = _sizes(setup, setup.frames)
    return {
        "peak_bytes": peak_bytes,
        "capacity_bytes": capacity_bytes,
        "frame_bytes": _sizes(setup, setup.frames + 1)[0] - peak_bytes,
    }
