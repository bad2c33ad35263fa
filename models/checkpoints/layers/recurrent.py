"""The readers of recurrent layers."""

import math

from ...llm.recurrent import Recurrent
from ..config import Config


def read_recurrent(config: Config) -> Recurrent:
    """The kind of recurrent layer that the family names."""
    readers = {"mamba": _mamba, "mamba2": _mamba2, "gated_delta": _gated_delta, "kda": _kda}
    return readers[config.family["Recurrent"]](config)


def _mamba(config: Config) -> Recurrent:
    inner = (
        config.optional("mamba_expand") * config.hidden
        or config.optional("intermediate_size")
        or config.size("expand") * config.hidden
    )
    state = config.size("state_size")
    is_auto = config.get("time_step_rank") in (None, "auto")
    step_rank = math.ceil(config.hidden / 16) if is_auto else config.size("time_step_rank")
    step_outputs = step_rank + 2 * state  # the step size, B and C
    per_channel = state + 1 + bool(config.get("use_conv_bias"))  # A, D and the convolution's bias
    return Recurrent(
        config.hidden,
        heads=inner,
        projected=2 * inner,  # the scan's input, and a gate
        inner=inner,
        conv_channels=inner,
        conv_kernel=config.size("conv_kernel"),
        state_values=inner * state,
        other_values=inner * per_channel + step_outputs * config.has("StepNorms"),
        bias=bool(config.get("use_bias")),
        step_rank=step_rank,
        step_outputs=step_outputs,
    )


def _mamba2(config: Config) -> Recurrent:
    heads = config.size("mamba_num_heads")
    state = config.size("state_size")
    inner = heads * config.size("mamba_head_dim")
    channels = inner + 2 * config.size("n_groups") * state  # the scan's input, B and C
    return Recurrent(
        config.hidden,
        heads,
        projected=inner + channels + heads,  # a gate, the convolution's input, and step sizes
        inner=inner,
        conv_channels=channels,
        conv_kernel=config.size("conv_kernel"),
        state_values=inner * state,
        other_values=3 * heads + inner + channels * bool(config.get("use_conv_bias")),
        bias=bool(config.get("use_bias")),
    )


def _gated_delta(config: Config) -> Recurrent:
    key_heads = config.size("linear_num_key_heads")
    key_dim = config.size("linear_key_head_dim")
    value_heads = config.size("linear_num_value_heads")
    value_dim = config.size("linear_value_head_dim")
    inner = value_heads * value_dim
    channels = 2 * key_heads * key_dim + inner  # queries, keys and values
    return Recurrent(
        config.hidden,
        key_heads,
        projected=channels + inner + 2 * value_heads,  # with a gate, and two scalars a head
        inner=inner,
        conv_channels=channels,
        conv_kernel=config.size("linear_conv_kernel_dim"),
        state_values=inner * key_dim,
        other_values=2 * value_heads + value_dim,
        delta_heads=value_heads,
    )


def _kda(config: Config) -> Recurrent:
    """Kimi Delta Attention: the gated delta rule, with a decay for each channel."""
    heads = config.size("linear_num_heads")
    head_dim = config.size("linear_head_dim")
    inner = heads * head_dim
    has_full_gate = bool(config.get("linear_attn_config.use_full_rank_gate"))
    return Recurrent(
        config.hidden,
        heads,
        projected=(3 + has_full_gate) * inner + heads,  # with each head's rate of learning
        inner=inner,
        conv_channels=3 * inner,  # queries, keys and values
        conv_kernel=config.size("linear_conv_kernel_dim"),
        state_values=inner * head_dim,
        other_values=inner + heads + head_dim,  # the decay's bias and scale, and the norm
        delta_heads=heads,
        channel_decay=True,
        low_rank=((head_dim, inner),) * (2 - has_full_gate),  # the decay, and the output's gate
    )
