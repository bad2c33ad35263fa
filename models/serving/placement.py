"""Which tensors lie outside the GPU while it runs, and how they reach it."""

from dataclasses import dataclass
from typing import NamedTuple

from ..base.settings import OptionGroup, chosen, freeform, ranged
from ..base.units import GIB, count, number
from ..hardware.tiers import TIERS, TierEdits, parse_tier_edits
from ..llm.architecture import Architecture
from ..llm.blocks import Attention, ParallelConfig
from ..llm.sizes import Stage

MIN_TOKENS_TO_FETCH = 32  # a larger step computes on the GPU wherever its weights lie
_BLOCKS_PER_HEAD = 16  # assumed: a head's cache moves in this many pieces
OFFLOADS = (
    "weights_offload_share",
    "weights_offload_gib",
    "gpu_layers",
    "experts_offload_share",
    "kv_offload_share",
)


class OffloadedWeights(NamedTuple):
    """Bytes of one GPU."""

    dense_share: float  # of what every step reads
    dense_bytes: float
    expert_bytes: float
    stored_bytes: float  # those, and the token table's share
    buffer_bytes: float  # on the GPU, for the layers in transit


@dataclass(frozen=True)
class Placement(OptionGroup):
    offload_tier: str = chosen("host", TIERS, "host, peer, cxl, nvme or remote.")
    weights_offload_share: float = ranged(
        0, number, "SHARE", 0, 1, "The share of the weights kept there."
    )
    weights_offload_gib: float = ranged(0, number, "GIB", 0, 10**6, "Or so much of each GPU's.")
    gpu_layers: int | None = ranged(
        None, count, "N", 0, 10**4, "Or all but these layers, as llama.cpp's -ngl."
    )
    experts_offload_share: float = ranged(
        0, number, "SHARE", 0, 1, "The share of the experts kept there."
    )
    kv_offload_share: float = ranged(
        0, number, "SHARE", 0, 1, "The share of running requests' cache kept there."
    )
    offload_unit: str = chosen(
        "layer", ("layer", "head", "block"), "The cache moves by layer, head or block."
    )
    prefetch_depth: int | None = ranged(
        None, count, "N", 0, 1024, "Units fetched ahead; with 0, nothing overlaps."
    )
    transit_compression: float = ranged(
        1, number, "RATIO", 1, 100, "Weights and cache shrink this much on links."
    )
    compute_in_tier: str | None = chosen(
        None,
        ("none", "attention", "weights", "both"),
        "Compute attention, weights or both where they lie, or none.",
    )
    host_bandwidth_gb_s: float | None = ranged(
        None, number, "GB_S", 0.1, 10**5, "The peak of the host's memory."
    )
    tiers: TierEdits = freeform((), parse_tier_edits, None, "")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.exclude(*OFFLOADS[:3])

    def computes(self, what: str) -> bool:
        return self.compute_in_tier in (what, "both")

    @property
    def units_on_gpu(self) -> int:
        """The one in use, and those fetched ahead."""
        return 2 if self.prefetch_depth is None else self.prefetch_depth + 1

    def weights(self, stage: Stage, layers: int) -> OffloadedWeights:
        """`layers` are those of the whole model."""
        roles = stage.weights_by_role
        experts, output = roles.get("experts", 0), roles.get("output", 0)
        dense = stage.weights_bytes - experts - roles.get("embedding", 0)
        share = self.weights_offload_share or min(
            self.weights_offload_gib * GIB / max(stage.weights_bytes, 1), 1
        )
        dense_bytes, table_bytes = share * dense, share * roles.get("embedding", 0)
        if self.gpu_layers is not None and self.gpu_layers <= layers:
            share = 1 - self.gpu_layers / layers
            dense_bytes = share * (dense - output) + output
        expert_bytes = max(share, self.experts_offload_share) * experts
        layer_bytes = (dense * bool(share) + experts * bool(expert_bytes)) / (
            len(stage.layers) or 1
        )
        moved_bytes = dense_bytes + expert_bytes
        buffer_bytes = min(self.units_on_gpu * layer_bytes, moved_bytes)
        sizes = (dense_bytes, expert_bytes, moved_bytes + table_bytes, buffer_bytes)
        return OffloadedWeights(dense_bytes / max(dense, 1), *sizes)

    def kv_units(self, model: Architecture, parallel: ParallelConfig) -> int:
        """How many pieces one GPU's cache moves in."""
        heads = [parallel.per_rank(b.kv_heads) for b, _ in model.blocks if isinstance(b, Attention)]
        each = {"layer": 1, "head": min(heads, default=1)}
        each["block"] = each["head"] * _BLOCKS_PER_HEAD
        return max(model.layers // parallel.pp, 1) * each[self.offload_unit]

    def kv_gpu_share(self, model: Architecture, parallel: ParallelConfig) -> float:
        """Of a running request's cache: what stays, and the units in transit."""
        if not self.kv_offload_share:
            return 1
        units = 1 if self.computes("attention") else self.units_on_gpu  # the one being written
        in_transit = units / self.kv_units(model, parallel)
        return min(1 - self.kv_offload_share + in_transit, 1)
