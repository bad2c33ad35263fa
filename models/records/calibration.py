"""The fitted constants, and the JSON file that stores them. Every one has a physical meaning.

Each named tuple is one group of constants. Its field names are keys of the stored file, and its
defaults are where a fit starts. A name that ends in `_s` is in seconds.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple, TypeVar

from ..base.errors import InputError, error_context
from ..base.shipped import shipped_text
from ..base.validation import validate
from ..files import StrPath, check_format, read_json, write_text
from .error_model import ErrorModel

FORMAT = 2
POOLED = "pooled"  # the entry of a table that stands in for any entry that the table lacks
ANY_KERNEL = "any"  # the entry of `barely_measured` that lists whole GPUs

# The kinds of kernel that start so were first measured after calibrations had been released.
LATER_KERNELS = ("conv1d", "delta_rule", "mamba2", "absorbed", "expanded", "indexer", "sparse")

T = TypeVar("T")
Constants = dict[str, float]
Intervals = dict[str, tuple[float, float]]  # by figure, the factors that give its 90% interval
OverheadWeights = dict[str, Constants]  # shaped like `MEMORY_OVERHEAD_TERMS`


def library_entry(kernel: str, library: str) -> str:
    """Names the entry of `Calibration.kernels` for one library's kernel."""
    return f"{kernel} in {library}"


class KernelConstants(NamedTuple):
    """The roofline of one kind of kernel on one GPU."""

    launch_s: float = 4e-6  # the time of the smallest kernel
    compute: float = 0.7  # the share of the peak FLOP/s that full tiles reach
    memory: float = 0.85  # the share of the DRAM's, or the link's, bandwidth
    side_passes: float = 0.6  # the same, for passes that convert, gather or scatter
    wave_s: float = 1e-6  # to fill and drain one wave of tiles, or for each peer of a collective
    overlap: float = 2.0  # the p-norm of compute and memory time: 1 adds them, infinity hides one
    cache: float = 2.0  # how many times as fast as DRAM the L2 cache is


class EngineOverheads(NamedTuple):
    """What one engine version adds: times on the host, and factors on the best kernels' times."""

    step_s: float = 1e-3  # to schedule and prepare a step
    gap_s: float = 1e-4  # between two steps, where one is prepared while the other runs
    sync_s: float = 5e-5  # more there, where ranks wait for each other
    sequence_s: float = 5e-6  # for each sequence in a step
    broadcast_s: float = 2e-4  # for each step, to reach the other ranks
    eager_kernel_s: float = 3e-5  # to launch a kernel without a CUDA graph
    piece_s: float = 1e-4  # to launch one layer's piece of a piecewise graph, and its attention
    draft_s: float = 3e-4  # to prepare each pass of a speculative draft
    token_s: float = 3e-5  # in the HTTP front end, to detokenise and stream each output token
    request_s: float = 8e-3  # in the HTTP front end, where it delays only its own request
    prompt_token_s: float = 2e-6  # the same, for each prompt token
    stream_s: float = 1e-4  # and for each other request whose tokens it is streaming
    burst_s: float = 2e-3  # and for each request that arrived just before it
    overall: float = 1.0  # on every time
    host: float = 1.0  # on all of the times above, as the speed of the host's CPU is
    compute: float = 1.0  # on the compute-bound time of every kind of kernel
    launch: float = 1.0  # on their launch times
    expert_reads: float = 1.0  # on the time to read the experts that a batch is routed to
    packed_reads: float = 1.0  # on the time to read weights that are expanded to 16 bits
    weight_reads: float = 1.0  # on that to read any dense GEMM's weights; only a trace moves it
    transit: float = 1.0  # on the time to stream what is offloaded
    tier_weights: float = 1.0  # on GEMMs that run in the tier that holds their weights
    tier_attention: float = 1.0  # on attention that runs in the tier that holds the KV cache
    gemm: float = 1.0  # this and the rest are factors on the time of one kind of kernel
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
    sampling: float = 5.0  # high, since its operator counts only the least memory traffic
    collective: float = 1.0
    collective_through_host: float = 1.0
    dispatch: float = 1.0  # the all-to-all that sends tokens to their experts
    sparse_attention: float = 1.0  # with its indexer
    gemm_block: float = 1.0  # this and the rest multiply the factor of one of `WIDER_KINDS`
    latent_attention_decode: float = 1.0
    routing: float = 1.0  # the small kernels around an expert layer's GEMMs
    recurrent: float = 1.0
    collective_latency: float = 1.0  # the part of a collective's time that its size does not set


WIDER_KINDS = {
    "gemm_block": "gemm_8bit",
    "latent_attention_decode": "attention_decode",
    "routing": "elementwise",
    "recurrent": "elementwise",
    "collective_latency": "collective",
}
OFFLOAD_FACTORS = ("transit", "tier_weights", "tier_attention")


class DeviceFactors(NamedTuple):
    """A GPU's time on each resource inside a whole model, over what its kernel constants give."""

    compute: float = 1.0
    memory: float = 1.0
    link: float = 1.0
    launch: float = 1.0


class PowerShares(NamedTuple):
    """The shares of its rated power that a GPU draws for each activity. They add up."""

    idle: float = 0.18
    busy: float = 0.08  # while any kernel runs, even one that waits
    working: float = 0.35  # while a kernel computes or streams
    attending: float = 0.15  # more while it reads the KV cache, each value of which it works on
    unpacking: float = 0.3  # more while it expands weights to 16 bits
    compute: float = 0.9  # more at the datasheet's peak FLOP/s, and in proportion below it
    memory: float = 0.1  # the same for its peak bandwidth


class TrainerConstants(NamedTuple):
    """What a training framework and its machines add. Those up to `update` scale kernels."""

    product: float = 1.0  # GEMMs in 16 or 32 bits
    low_product: float = 1.0  # GEMMs in fp8, with one scale for a tensor
    scaled_product: float = 1.1  # GEMMs in fp8, with a scale for each row or block
    fp4_product: float = 1.0
    experts: float = 1.2
    low_experts: float = 1.0  # on top of `experts`, at 8 or 4 bits
    attention: float = 1.1
    older_attention: float = 2.0  # FlashAttention 2, on GPUs whose instructions it leaves unused
    scores: float = 1.0  # the score matrices of eager attention
    elementwise: float = 1.0
    casting: float = 1.0  # to 8 or 4 bits
    unpacking: float = 1.0  # of quantised weights
    loss: float = 1.0
    gradients: float = 1.0  # to accumulate them over micro-batches
    update: float = 1.0  # the optimizer's step
    link: float = 1.0  # on collectives inside a node
    network: float = 1.25  # on the wire time between nodes
    dispatch: float = 1.2  # more on either, for tokens on their way to experts
    exposed: float = 0.4  # the share of a layer's overlapped collectives that still shows
    contention: float = 0.15  # compute lost for each second of a collective beside it
    lag: float = 0.012  # the relative standard deviation of data-parallel ranks' speeds
    hop_s: float = 1e-5  # from one node of a collective to the next
    launch_s: float = 1.5e-5  # on the host, for each kernel
    hook_s: float = 3e-4  # on the host, for each module that ZeRO 3 gathers apart
    peer_s: float = 3e-5  # more in each layer of a pipeline, for each tensor-parallel rank
    pass_s: float = 1e-3  # for each micro-batch
    handover_s: float = 2e-4  # from one pipeline stage to the next
    step_s: float = 2e-2  # for each optimizer step
    compute: float = 1.0  # on all GEMMs and attention: the clock that a long load sustains
    memory: float = 1.0  # on all other kernels
    offload: float = 1.0  # on copies to and from other tiers, and on updates by the CPU


def host_factors(names: Sequence[str], speed: float | None) -> list[float]:
    """Returns what a host of this speed multiplies an engine's or a trainer's constants by."""
    own = ("host",) if "host" in names else ("launch_s", "hook_s", "peer_s", "pass_s", "step_s")
    return [1 / speed if speed and name in own else 1 for name in names]


class EngineFootprint(NamedTuple):
    """The memory that an engine takes on each GPU beside weights and KV cache."""

    logit_bytes: float = 12.0  # while sampling, for each sequence and vocabulary entry
    runtime_bytes: float = 2e8  # outside PyTorch's allocator
    collective_bytes: float = 1e9  # more, with tensor parallelism
    graph_bytes: float = 4e8  # for CUDA graphs
    graph_layer_bytes: float = 1e7  # more for them, for each layer


# What a count of tensors misses at each level of memory, and where the fit starts: a share of each
# counted size, or for `once`, `distributed` and `communicators` a number of GiB. `stage_count`
# defines the sizes. A calibration of an earlier release lacks some, whose weights are then 0.
MEMORY_OVERHEAD_TERMS = {
    "allocated": {
        "once": 0.05,
        "activations": 0.0,
        "logits": 0.0,
        "buffers": 0.0,
        "outputs": 0.5,
        "quantised": 0.0,
    },
    "reserved": {
        "once": 0.1,
        "exact": 0.01,
        "activations": 0.05,
        "logits": 0.33,
        "buffers": 0.0,
        "hidden_states": 2.0,
        "exchanged": 2.0,
        "gathered": 1.0,
        "scattered": 0.1,
    },
    "device": {"once": 0.6, "distributed": 1.0, "communicators": 1.0},
}


@dataclass(frozen=True, eq=False)
class Calibration:
    """All the fitted tables. `docs/files.md` describes them, and the estimators look them up.

    Calibrations compare by identity, and caches are keyed by it. So never change a table in place.
    """

    sources: dict[str, list[str]] = field(default_factory=dict)  # that the fit saw, by table
    left_out: list[str] = field(default_factory=list)  # the rules of `refit --without`
    seen_rows: list[str] = field(default_factory=list)  # a hash of each row given to `calibrate`
    # `KernelConstants` by kind of kernel, and then by GPU.
    kernels: dict[str, dict[str, Constants]] = field(default_factory=dict)
    corrections: dict[str, str] = field(default_factory=dict)  # packed trees, by family of kernels
    # `EngineOverheads` by engine, and then by version.
    overheads: dict[str, dict[str, Constants]] = field(default_factory=dict)
    ports: dict[str, Constants] = field(default_factory=dict)  # factors on those, without CUDA
    pace: dict[str, Constants] = field(default_factory=dict)  # `DeviceFactors` by GPU
    power: dict[str, Constants] = field(default_factory=dict)  # `PowerShares` by GPU
    # Factors on `TrainerConstants` that multiply: pooled, by framework, by GPU, and by both.
    training: dict[str, Constants] = field(default_factory=dict)
    footprint: Constants = field(default_factory=dict)  # an `EngineFootprint`
    unseen: dict[str, OverheadWeights] = field(default_factory=dict)  # by training framework
    errors: dict[str, ErrorModel] = field(default_factory=dict)  # by kind of answer
    # Only format 1 wrote the next two. This lists the GPUs that `calibrate` knew from few rows, by
    # entry of `kernels` or under `ANY_KERNEL`. They get the intervals of unmeasured ones.
    barely_measured: dict[str, list[str]] = field(default_factory=dict)
    spreads: dict[str, Intervals] = field(default_factory=dict)  # its intervals; kept, but unread
    name: str = "unsaved"  # the file and a hash of its contents, which every answer records

    def _tables(self) -> Iterator[tuple[Iterable[Constants], tuple[str, ...]]]:
        """Yields tables of positive constants, with the names that those may have."""
        yield from ((own.values(), KernelConstants._fields) for own in self.kernels.values())
        for by_name in (*self.overheads.values(), self.ports):
            yield by_name.values(), EngineOverheads._fields
        yield self.pace.values(), DeviceFactors._fields
        yield self.power.values(), PowerShares._fields
        yield self.training.values(), TrainerConstants._fields
        yield [self.footprint], EngineFootprint._fields
        for intervals in self.spreads.values():
            yield [{"low": low, "high": high} for low, high in intervals.values()], ("low", "high")

    def check(self) -> None:
        """Refuses unknown names, and values that no fit can have made."""
        for model in self.errors.values():
            model.check()
        for levels in self.unseen.values():
            for level, terms in MEMORY_OVERHEAD_TERMS.items():
                weights = levels.get(level, {})
                is_known = "once" in weights and weights.keys() <= terms.keys()
                if not (is_known and all(abs(w) < 1e3 for w in weights.values())):
                    raise InputError(f"unseen has no sound terms for {level}. Make the file again.")
        for tables, names in self._tables():
            for key, value in (pair for constants in tables for pair in constants.items()):
                if key not in names or not 0 < value < 1e15:
                    raise InputError(f"{key} = {value} is no constant. Make the file again.")

    def save(self, path: StrPath) -> None:
        """Writes the JSON file that `load_calibration` reads."""
        exact = json.dumps({"format": FORMAT, **vars(self)}, default=vars)
        # Four digits are more than any measurement has, and keep refits comparable.
        document = json.loads(exact, parse_float=lambda number: float(f"{float(number):.4g}"))
        del document["name"]
        write_text(path, json.dumps(document, indent=1, sort_keys=True) + "\n")


def _named(calibration: Calibration, label: object, text: str) -> Calibration:
    digest = hashlib.sha256(text.encode()).hexdigest()
    return replace(calibration, name=f"{label} ({digest[:8]})")


@cache
def _shipped() -> Calibration:
    """Skips validation, since importing pydantic would slow the start of every command."""
    document = json.loads(text := shipped_text("calibration.json"))
    tables = {key: value for key, value in document.items() if key != "format"}
    tables["errors"] = {kind: ErrorModel(**own) for kind, own in document["errors"].items()}
    return _named(Calibration(**tables), "shipped", text)


def _from_format_1(stored: Calibration) -> Calibration:
    """Keeps every constant of a format 1 calibration, and gives it the shipped model of error.

    That format kept no covariance. It also lacked four of the host's times, whose effect its other
    constants took in, and it left a step's preparation between two steps even if they overlap.
    """
    absent = dict.fromkeys(("piece_s", "draft_s", "token_s", "burst_s"), 1e-12)
    unstated = {"step_s": 3e-4, "broadcast_s": 2e-4, "stream_s": 2e-4}

    def completed(stored: Constants) -> Constants:
        own = absent | unstated | stored
        return own | {"gap_s": own["step_s"], "sync_s": own["broadcast_s"]}

    overheads = {
        engine: {version: completed(constants) for version, constants in versions.items()}
        for engine, versions in stored.overheads.items()
    }
    return replace(stored, overheads=overheads, errors=_shipped().errors)


def _with_later_kernels(stored: Calibration) -> Calibration:
    """Gives a calibration that knows none of `LATER_KERNELS` the shipped constants for them.

    One whose fit left kernel rows out stays as it is, since it may have left out just those.
    """
    has_some = any(entry.startswith(LATER_KERNELS) for entry in stored.kernels)
    if has_some or any(rule.startswith("kernels.") for rule in stored.left_out):
        return stored
    shipped = _shipped()
    families = (*LATER_KERNELS, "latent_attention_prefill")

    def added(own: dict[str, T], theirs: dict[str, T]) -> dict[str, T]:
        return {key: value for key, value in theirs.items() if key.startswith(families)} | own

    errors = dict(stored.errors)
    if model := errors.get("kernels"):
        usual = shipped.errors["kernels"]
        errors["kernels"] = replace(
            model, noise=added(model.noise, usual.noise), scales=added(model.scales, usual.scales)
        )
    return replace(
        stored,
        kernels=added(stored.kernels, shipped.kernels),
        corrections=added(stored.corrections, shipped.corrections),
        errors=errors,
    )


def load_calibration(path: StrPath | None = None) -> Calibration:
    """Reads and checks a calibration file. Without a path, it returns the shipped one."""
    if path is None:
        return _shipped()
    document = read_json(path)
    with error_context(path):
        check_format(document, FORMAT)
        if not {"format", "kernels", "overheads"} <= document.keys():
            raise InputError("is not a calibration. Make one with `roofcast refit`.")
        if document["format"] != 1 and not document.get("errors"):
            raise InputError(
                "has no `errors`, from which every interval and chance comes. Make the file again "
                "with `roofcast calibrate` or `roofcast refit`."
            )
        calibration = validate(Calibration, document)
        calibration.check()
    if document["format"] == 1:
        calibration = _from_format_1(calibration)
    return _named(_with_later_kernels(calibration), path, json.dumps(document, sort_keys=True))
