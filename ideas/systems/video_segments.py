"""VideoLLaMB (study `videollamb`): a video that is read in segments.

A recurrent memory carries the past, so the language model sees only the last segment. The peaks of
the image encoder and of the language model both come from `memory`.
"""

import roofcast

from .. import Count, Figures, ModelSetup

_TEXT_TOKENS = 128


class Setup(ModelSetup):
    """A video, its image encoder and its language model."""

    encoder_model: str
    frames: Count
    frame_tokens: Count  # that the decoder gets of each frame
    segment_frames: Count | None = None  # without it, the decoder reads every frame


def _sizes(setup: Setup, frames: int) -> tuple[int, int]:
    """Return the peak and the GPU's capacity. The decoder reuses the encoder's working memory."""
    seen = min(frames, setup.segment_frames or frames)
    encoder = roofcast.memory(setup.encoder_model, batch=frames, **setup.gpu_options)
    decoder = roofcast.memory(
        context=seen * setup.frame_tokens + _TEXT_TOKENS,
        engine="transformers",
        **setup.options,
    )
    working_bytes = max(each.peak_bytes - each.weights_bytes for each in (encoder, decoder))
    peak_bytes = encoder.weights_bytes + decoder.weights_bytes + working_bytes
    return peak_bytes, decoder.capacity_bytes or 0


def run(setup: Setup) -> Figures:
    """Return the peak memory, and what one more frame would add to it."""
    peak_bytes, capacity_bytes = _sizes(setup, setup.frames)
    return {
        "peak_bytes": peak_bytes,
        "capacity_bytes": capacity_bytes,
        "frame_bytes": _sizes(setup, setup.frames + 1)[0] - peak_bytes,
    }
