"""ggml's back ends: which GPUs each runs on, and what its kernels are like."""

from collections.abc import Sequence
from typing import NamedTuple

from ..base.errors import InputError
from ..base.shipped import shipped_toml
from ..hardware.devices import Device


class Backend(NamedTuple):
    """One back end, as `data/ggml.toml` lists it. A share is that of the GPU's fp16 peak."""

    name: str
    vendors: Sequence[str]
    launch_us: float  # the time of the smallest kernel, with the gap before the next
    gemm_share: float  # that full tiles reach in a GEMM
    tile_rows: int  # the most tokens of a tile, to which each expert's are padded
    row_clocks: float  # the SM clocks in which a matrix-vector kernel multiplies a weight
    attention_share: float  # that flash attention reaches on a prompt
    vector_expert_rows: int  # up to so many tokens, experts run in matrix-vector kernels
    rereads_experts: bool = False  # those read an expert again for each of its tokens
    # The latency of each step of a tile along its rows, where a GEMM's rows are not split over SMs.
    tile_step_us: float = 0
    # Where heads that are wide or not grouped get no matrix units: the share that they reach.
    vector_attention_share: float | None = None
    integer_gemms: bool = False  # it multiplies quantised weights as 8-bit integers
    groups_heads: bool = False  # a decode's heads that share a KV head are multiplied together
    converts_cache: bool = False  # most kernels first convert a quantised cache to fp16
    loops_float_experts: bool = False  # the host launches a prompt's 16-bit experts one by one

    def check_runs_on(self, device: Device) -> None:
        """Raise an InputError if the GPU is of a vendor that it does not support."""
        usable = [name for name, each in BACKENDS.items() if device.vendor in each.vendors]
        if usable and self.name not in usable:
            raise InputError(
                f"--backend {self.name} does not run on {device.id}. Use {' or '.join(usable)}."
            )


BACKENDS = {name: Backend(name, **keys) for name, keys in shipped_toml("ggml.toml").items()}
