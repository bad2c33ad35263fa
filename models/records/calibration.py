"""Fitted constants, stored as plain JSON. Every one has a physical meaning."""

import hashlib
import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

from ...data import FOLDER
from ..base.errors import InputError, error_context
from ..base.validation import validate
from ..files import StrPath, check_format, read_json, write_text

FORMAT = 1
POOLED = "pooled"  # the entry of a table that stands for all that it lacks
ANY_KERNEL = "any"

Constants = dict[str, float]


def library_entry(kernel: str, library: str) -> str:
    """The entry of `Calibration.kernels` for one library's kernel."""
    return f"{kernel} in {library}"


class KernelConstants(NamedTuple):
    """One kind of kernel on one device. The defaults are where the fit starts."""

    launch_s: float = 4e-6
    compute: float = 0.7  # the share of the peak that full tiles reach
    memory: float = 0.85  # the share of the DRAM's, or the link's, bandwidth
    side_passes: float = 0.6  # the same, for passes that convert, gather or scatter
    wave_s: float = 1e-6  # to fill and drain one wave of tiles, or for each peer of a collective
    overlap: float = 2.0  # the p-norm of compute and memory time: 1 adds them, infinity hides one
    cache: float = 2.0  # how much faster L2 is than DRAM


class EngineOverheads(NamedTuple):
    """What one engine version adds: host times, and factors on the best benchmarked kernels."""

    step_s: float = 3e-4
    sequence_s: float = 5e-6  # for each sequence in a step
    broadcast_s: float = 2e-4  # for each step, to reach the other ranks
    eager_kernel_s: float = 3e-5  # to launch a kernel without a CUDA graph
    request_s: float = 8e-3  # in the front end, where it delays only its own request
    prompt_token_s: float = 2e-6  # the same, for each token
    stream_s: float = 2e-4  # and for each other request whose tokens it is streaming
    compute: float = 1.0  # on the compute-bound time of every kind of kernel
    launch: float = 1.0  # on their launch floors
    transit: float = 1.0  # on the time to stream what is offloaded
    tier_weights: float = 1.0  # on the time to read weights where they lie, to multiply there
    tier_attention: float = 1.0  # the same for a cache
    gemm: float = 1.0  # from here on, the kinds of kernel
    gemm_8bit: float = 1.0
    gemm_4bit: float = 1.0
    gemm_weight_only: float = 1.0
    moe: float = 1.0
    moe_8bit: float = 1.0
    moe_4bit: float = 1.0
    moe_weight_only: float = 1.0
    attention_decode: float = 1.0
    attention_prefill: float = 1.0
    elementwise: float = 1.0
    sampling: float = 5.0  # its operator counts only the least traffic
    collective: float = 1.0
    collective_through_host: float = 1.0
    dispatch: float = 1.0  # of tokens to their experts


OFFLOAD_FACTORS = ("transit", "tier_weights", "tier_attention")


class DeviceFactors(NamedTuple):
    """A device's time on each resource inside a model, over what its kernel constants give."""

    compute: float = 1.0
    memory: float = 1.0
    link: float = 1.0
    launch: float = 1.0


class PowerShares(NamedTuple):
    """Shares of the power limit, which add up."""

    idle: float = 0.18
    busy: float = 0.08  # while any kernel runs, even one that waits
    working: float = 0.35  # while a kernel computes or streams
    attending: float = 0.15  # more while it reads the cache, each value of which it works on
    unpacking: float = 0.3  # more while it expands weights to 16 bits
    compute: float = 0.9  # at each datasheet peak
    memory: float = 0.1


class TrainerConstants(NamedTuple):
    """What a training framework and its machines add to the best benchmarked kernels."""

    product: float = 1.0  # factors on each kind of kernel
    low_product: float = 1.0  # in fp8, with one scale for a tensor
    scaled_product: float = 1.1  # with one for a row or a block
    fp4_product: float = 1.0
    experts: float = 1.2
    low_experts: float = 1.0  # beside that factor, at 8 or 4 bits
    attention: float = 1.1
    older_attention: float = 2.0  # FlashAttention 2, on GPUs whose instructions it leaves unused
    scores: float = 1.0  # of eager attention
    elementwise: float = 1.0
    casting: float = 1.0  # to 8 or 4 bits
    unpacking: float = 1.0
    loss: float = 1.0
    gradients: float = 1.0  # to sum them over passes
    update: float = 1.0
    link: float = 1.0  # on collectives inside a node
    network: float = 1.25  # on the wire time between nodes
    dispatch: float = 1.2  # more on either, for tokens on their way to experts
    exposed: float = 0.4  # the share of a layer's overlapped collectives that still shows
    contention: float = 0.15  # compute lost for each second of a collective beside it
    lag: float = 0.012  # the deviation of data-parallel ranks' speeds
    hop_s: float = 1e-5  # from one node of a collective to the next
    launch_s: float = 1.2e-5  # the host's, for each kernel
    peer_s: float = 3e-5  # and in a pipeline's layer, for each tensor-parallel rank
    pass_s: float = 1e-3  # for each micro-batch
    handover_s: float = 2e-4  # to the next stage
    step_s: float = 2e-2
    compute: float = 1.0  # on all products and attention: the clock that a long load sustains
    memory: float = 1.0  # on all other kernels


class EngineFootprint(NamedTuple):
    """The memory that an engine takes beside weights and cache."""

    logit_bytes: float = 12.0  # while sampling, for each sequence and vocabulary entry
    runtime_bytes: float = 2e8
    collective_bytes: float = 1e9  # more, with tensor parallelism
    graph_bytes: float = 4e8
    graph_layer_bytes: float = 1e7


# What a count of tensors misses at each level of memory, and where the fit starts: a share of each
# counted size, or for `once` and `distributed` a number of GiB.
MEMORY_OVERHEAD_TERMS = {
    "allocated": {"once": 0.05, "activations": 0.0, "logits": 0.0, "buffers": 0.0},
    "reserved": {"once": 0.1, "activations": 0.1, "logits": 0.1, "buffers": 0.1, "exact": 0.02},
    "device": {"once": 0.6, "distributed": 1.0},
}


@dataclass(frozen=True)
class Calibration:
    """Plain tables, which `estimators.constants` reads. `docs/files.md` describes them."""

    sources: dict[str, list[str]] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    kernels: dict[str, dict[str, Constants]] = field(default_factory=dict)  # kind, device
    corrections: dict[str, str] = field(default_factory=dict)  # packed trees, by family of kernels
    overheads: dict[str, dict[str, Constants]] = field(default_factory=dict)  # engine, version
    ports: dict[str, Constants] = field(default_factory=dict)  # factors on those, off CUDA
    pace: dict[str, Constants] = field(default_factory=dict)  # device
    power: dict[str, Constants] = field(default_factory=dict)  # device
    # New, and known from too few rows: the devices of an entry of `kernels` or of `ANY_KERNEL`,
    # and the versions of an engine.
    barely_measured: dict[str, list[str]] = field(default_factory=dict)
    # Factors on `TrainerConstants` that multiply: pooled, by framework, by GPU, and by both.
    training: dict[str, Constants] = field(default_factory=dict)
    footprint: Constants = field(default_factory=dict)
    unseen: dict[str, dict[str, Constants]] = field(default_factory=dict)  # framework, level
    spreads: dict[str, dict[str, tuple[float, float]]] = field(default_factory=dict)
    name: str = "unsaved"

    def _tables(self) -> Iterator[tuple[Constants, tuple[str, ...]]]:
        for outer, kind in ((self.kernels, KernelConstants), (self.overheads, EngineOverheads)):
            yield from ((c, kind._fields) for inner in outer.values() for c in inner.values())
        yield from ((constants, EngineOverheads._fields) for constants in self.ports.values())
        yield from ((constants, DeviceFactors._fields) for constants in self.pace.values())
        yield from ((constants, PowerShares._fields) for constants in self.power.values())
        yield from ((constants, TrainerConstants._fields) for constants in self.training.values())
        yield self.footprint, EngineFootprint._fields
        for spread in (ends for table in self.spreads.values() for ends in table.values()):
            yield dict(zip(("low", "high"), spread, strict=True)), ("low", "high")

    def check(self) -> None:
        for levels in self.unseen.values():
            for level, terms in MEMORY_OVERHEAD_TERMS.items():
                weights = levels.get(level, {})
                if weights.keys() != terms.keys() or not all(
                    abs(w) < 1e3 for w in weights.values()
                ):
                    raise InputError(f"unseen has no sound terms for {level}. Make the file again.")
        for constants, names in self._tables():
            for key, value in constants.items():
                if key not in names or not 0 < value < 1e15:
                    raise InputError(f"{key} = {value} is no constant. Make the file again.")

    def save(self, path: StrPath) -> None:
        document = {"format": FORMAT, **_rounded(asdict(self))}
        del document["name"]
        write_text(path, json.dumps(document, indent=1, sort_keys=True) + "\n")


def _rounded(value: Any) -> Any:
    """Four digits are more than any measurement has, and keep refits comparable."""
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) and math.isfinite(value) else value


def _named(calibration: Calibration, label: object, document: dict[str, Any]) -> Calibration:
    digest = hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
    return replace(calibration, name=f"{label} ({digest[:8]})")


@cache
def _shipped() -> Calibration:
    document = read_json(FOLDER / "calibration.json")
    tables = {key: value for key, value in document.items() if key != "format"}
    return _named(Calibration(**tables), "shipped", document)


def load_calibration(path: StrPath | None = None) -> Calibration:
    if path is None:
        return _shipped()
    document = read_json(path)
    with error_context(path):
        check_format(document, FORMAT)
        if not {"format", "kernels", "overheads"} <= document.keys():
            raise InputError("is not a calibration. Make one with `roofcast refit`.")
        calibration = validate(Calibration, document)
        calibration.check()
    return _named(calibration, path, document)
