"""What a checkpoint's config says that decides how an engine must be started."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Checkpoint:
    """Facts that change no size or time, but do change the command or whether it starts."""

    quant_method: str = ""  # the tool whose format the quantised weights have
    group_size: int = 1  # the inputs of a quantised matrix that share a scale
    rope_type: str = ""  # empty where the rotary positions are not scaled
    rope_theta: float | None = None
    has_plain_context: bool = False  # left alone, every engine serves the model's own context
