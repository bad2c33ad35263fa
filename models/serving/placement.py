"""Offload: which weights and KV cache lie outside the GPU while it runs, and how they reach it."""

from typing import NamedTuple

from ..base.settings import OptionGroup, chosen, freeform, ranged
from ..base.units import GIB, count, number, size_bytes
from ..hardware.tiers import TIERS, TierEdits, parse_tier_edits
from ..llm.architecture import Architecture
from ..llm.attention import Attention
from ..llm.blocks import ParallelConfig
from ..llm.feed_forward import Experts
from ..llm.sizes import Stage

_BLOCKS_PER_HEAD = 16  # assumed: a head's cache moves in this many pieces
_SIZING = ("memory",)  # `memory` also takes the options that change sizes
_LLAMA_CPP = ("plan", "estimate", "memory")
OFFLOADS = (
    "weights_offload_share",
    "weights_offload_gib",
    "gpu_layers",
    "experts_offload_share",
    "kv_offload_share",
    "n_cpu_moe",
)


class OffloadedWeights(NamedTuple):
    """The weights of one GPU that lie in the offload tier."""

    dense_share: float  # the offloaded share of the weights that every step reads
    dense_bytes: float  # the size of that share
    expert_bytes: float  # of routed experts, which a step reads only as its tokens need them
    stored_bytes: float  # both of those, and the offloaded part of the token table
    buffer_bytes: float  # the room on the GPU for the layers in transit


class Placement(OptionGroup):
    """The options that move weights or running requests' KV cache to another memory tier."""

    title = "Offload"

    offload_tier: str = chosen(
        "host", TIERS, "The tier that takes what is offloaded: host, peer, cxl, nvme or remote."
    )
    weights_offload_share: float = ranged(
        0, number, "SHARE", 0, 1, "The share of the weights that is offloaded.", also=_SIZING
    )
    weights_offload_gib: float = ranged(
        0, number, "GIB", 0, 10**6, "The weights that each GPU offloads.", also=_SIZING
    )
    gpu_layers: int | None = ranged(
        None,
        count,
        "N",
        0,
        10**4,
        "Offload all but this many layers, as llama.cpp's -ngl does.",
        also=_LLAMA_CPP,
    )
    experts_offload_share: float = ranged(
        0, number, "SHARE", 0, 1, "The share of the experts that is offloaded.", also=_SIZING
    )
    kv_offload_share: float = ranged(
        0,
        number,
        "SHARE",
        0,
        1,
        "The share of running requests' KV cache that is offloaded.",
        also=_SIZING,
    )
    offload_unit: str = chosen(
        "layer",
        ("layer", "head", "block"),
        "The KV cache moves by layer, head or block.",
        also=_SIZING,
    )
    prefetch_depth: int | None = ranged(
        None,
        count,
        "N",
        0,
        1024,
        "The units that are fetched ahead. With 0, nothing overlaps.",
        also=_SIZING,
    )
    transit_compression: float = ranged(
        1, number, "RATIO", 1, 100, "Weights and KV cache shrink by this ratio on links."
    )
    compute_in_tier: str | None = chosen(
        None,
        ("none", "attention", "weights", "both"),
        "What is computed in the offload tier: attention, weights, both or none.",
    )
    host_memory: float | None = ranged(
        None, size_bytes, "SIZE", GIB, 10**15, "A node's host memory, like 192GiB.", also=("plan",)
    )
    host_bandwidth_gb_s: float | None = ranged(
        None,
        number,
        "GB_S",
        0.1,
        10**5,
        "The peak bandwidth of the host's memory.",
        also=("plan", "estimate"),
    )
    tiers: TierEdits = freeform((), parse_tier_edits, None, "")
    n_cpu_moe: int = ranged(
        0,
        count,
        "N",
        0,
        10**4,
        "Keep the experts of the first N layers on the host, as llama.cpp's flag does.",
        also=_LLAMA_CPP,
    )

    def check(self) -> None:
        self.exclude(*OFFLOADS[:3])
        self.exclude("experts_offload_share", "n_cpu_moe")

    def computes(self, what: str) -> bool:
        """Whether the tier's own processor works on offloaded "attention", or on "weights"."""
        return self.compute_in_tier in (what, "both")

    @property
    def units_on_gpu(self) -> int:
        """The layers or pieces of cache that need a buffer: one in use, and those fetched ahead."""
        return 2 if self.prefetch_depth is None else self.prefetch_depth + 1

    def _experts_share(self, model: Architecture) -> float:
        """The share of the routed experts that is offloaded. Some first layers may have none."""
        if not self.n_cpu_moe:
            return self.experts_offload_share
        sizes = [sum(b.parameters for b in each if isinstance(b, Experts)) for each in model.stack]
        return sum(sizes[: self.n_cpu_moe]) / (sum(sizes) or 1)

    def weights(self, stage: Stage, model: Architecture) -> OffloadedWeights:
        """What one GPU of this stage offloads. Several GPUs are taken to share the rest evenly."""
        roles = stage.weights_by_role
        all_experts_bytes = roles.get("experts", 0)
        output_bytes = roles.get("output", 0)
        table_bytes = roles.get("embedding", 0)
        all_dense_bytes = stage.weights_bytes - all_experts_bytes - table_bytes
        if self.gpu_layers is not None and self.gpu_layers <= model.layers:
            # llama.cpp counts the output layer as one more, and gives it to the GPU first.
            share = 1 - max(self.gpu_layers - 1, 0) / model.layers
            dense_bytes = share * (all_dense_bytes - output_bytes)
            dense_bytes += output_bytes * (not self.gpu_layers)
            table_bytes = 0
        else:
            gib_share = min(self.weights_offload_gib * GIB / max(stage.weights_bytes, 1), 1)
            share = self.weights_offload_share or gib_share
            dense_bytes = share * all_dense_bytes
        expert_bytes = max(share, self._experts_share(model)) * all_experts_bytes
        moved_bytes = dense_bytes + expert_bytes
        # A buffer takes a whole layer of each kind of weight that is offloaded at all.
        buffered_bytes = all_dense_bytes * bool(share) + all_experts_bytes * bool(expert_bytes)
        layer_bytes = buffered_bytes / (len(stage.layers) or 1)
        return OffloadedWeights(
            dense_bytes / max(all_dense_bytes, 1),
            dense_bytes,
            expert_bytes,
            stored_bytes=moved_bytes + share * table_bytes,
            buffer_bytes=min(self.units_on_gpu * layer_bytes, moved_bytes),
        )

    def kv_units(self, model: Architecture, parallel: ParallelConfig) -> int:
        """The number of pieces in which one GPU's KV cache moves."""
        attentions = (block for block, _ in model.blocks if isinstance(block, Attention))
        heads = min((parallel.per_rank(block.kv_heads) for block in attentions), default=1)
        per_layer = {"layer": 1, "head": heads, "block": heads * _BLOCKS_PER_HEAD}
        return max(model.layers // parallel.pp, 1) * per_layer[self.offload_unit]

    def kv_gpu_share(self, model: Architecture, parallel: ParallelConfig) -> float:
        """The share of a running request's KV cache on the GPU, the units in transit included."""
        if not self.kv_offload_share:
            return 1
        # Where the tier computes attention, the GPU holds only the unit that it is writing.
        units = 1 if self.computes("attention") else self.units_on_gpu
        return min(1 - self.kv_offload_share + units / self.kv_units(model, parallel), 1)
