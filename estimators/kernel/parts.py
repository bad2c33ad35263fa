"""The parts of a time: one vector that says where the time goes, and that sums and interpolates.

An engine is faster or slower at some kinds of kernel, and a device on some resources. So a time is
kept as seconds for each pair of `FACTOR_KINDS` and `RESOURCES`, before any such factor. The fit can
then try new factors on a whole step with one dot product, and never price its operators again.

Three more entries follow the times: the kernels launched, and the seconds that the FLOPs and the
bytes would take at the datasheet's peaks. Power follows from the same vector.
"""

from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

import numpy as np

from ...models.base.ops import Collective, FloatOrArray, Floats
from ...models.base.sequence_ops import CausalConv, IndexerOp, Scan, SparseAttention, SparseLayer
from ...models.records.calibration import WIDER_KINDS, DeviceFactors, EngineOverheads
from .pricer import Kernel
from .roofline import Cost
from .work import peak_flops_per_s

FACTOR_KINDS = EngineOverheads._fields[EngineOverheads._fields.index("gemm") :]
RESOURCES = DeviceFactors._fields  # They are compute, memory, link and launch.
_TIME_ENTRIES = len(FACTOR_KINDS) * len(RESOURCES)
TIMES = slice(_TIME_ENTRIES)
PARTS_SIZE = _TIME_ENTRIES + 3
_COUNTS = LAUNCHES, PEAK_COMPUTE, PEAK_MEMORY = range(_TIME_ENTRIES, PARTS_SIZE)
_ENTRY_OF = {pair: entry for entry, pair in enumerate(product(FACTOR_KINDS, RESOURCES))}
# A dot product with these weights sums over resources, which is quicker than `sum` on a short axis.
ALL_RESOURCES = np.ones(len(RESOURCES))


def kind_of(kernel: Kernel) -> str:
    """Return the entry of `FACTOR_KINDS`, and so the engine's factor, that applies to a kernel."""
    op = kernel.op
    variant = kernel.work.kernel.partition("/")[2]
    if op.name in ("dispatch", "sampling"):
        return op.name
    if isinstance(op, Collective):
        return "collective_through_host" if variant == "host" else "collective"
    if isinstance(op, Scan | CausalConv) or op.name == "gated_norm":
        return "recurrent"
    if isinstance(op, IndexerOp | SparseAttention | SparseLayer):
        return "sparse_attention"
    if op.kind == "latent_attention_prefill":
        return "attention_prefill"
    if kernel.work.kernel == "gemm/fp8_block":
        return "gemm_block"
    if op.kind in ("gemm", "moe") and variant not in ("16bit", "fp32", "tf32"):
        low_bit = "4bit" if variant == "fp4" else "8bit"
        return f"{op.kind}_{'weight_only' if variant.startswith('weights') else low_bit}"
    return {"conv": "gemm", "rowwise": "elementwise"}.get(op.kind, op.kind)


class SparseParts(NamedTuple):
    """One kernel's parts, without the many that belong to other kinds of kernel and so are 0."""

    entries: tuple[int, ...]  # Where in the parts each column lies. The times come last.
    values: Floats  # It is [shape, column].

    @property
    def peak_compute_s(self) -> Floats:
        """The seconds of its FLOPs at the datasheet's peak."""
        return self.values[..., _COUNTS.index(PEAK_COMPUTE)]

    @property
    def at_peaks_s(self) -> Floats:
        """The seconds that the plain roofline gives."""
        return np.maximum(self.peak_compute_s, self.values[..., _COUNTS.index(PEAK_MEMORY)])

    def raised_to(self, floor_s: Floats, factors: Floats) -> "SparseParts":
        """Stretch the times, so that under these `time_factors` they take at least so long."""
        time_s = self.values[..., len(_COUNTS) :] @ factors.take(self.entries[len(_COUNTS) :])
        if not (time_s < floor_s).any():
            return self
        values = self.values.copy()
        values[..., len(_COUNTS) :] *= stretch_to(floor_s, time_s)
        return SparseParts(self.entries, values)


def stretch_to(floor_s: Floats, time_s: Floats) -> Floats:
    """Return a column of the factors that take times up to a floor. A time of 0 stays."""
    return np.maximum(floor_s / np.where(time_s > 0, time_s, np.inf), 1)[..., None]


def sparse_parts(kernel: Kernel, cost: Cost, launch_kind: str | None = None) -> SparseParts:
    """Return a kernel's cost as parts. `launch_kind` takes its launch time from its own kind."""
    op = kernel.op
    found: dict[int, FloatOrArray] = dict.fromkeys(_COUNTS, 0.0)
    found[LAUNCHES] = kernel.work.launches
    if not isinstance(op, Collective):
        found[PEAK_COMPUTE] = op.flops / peak_flops_per_s(op.dtype, kernel.device)
        found[PEAK_MEMORY] = op.bytes_moved / kernel.device.bytes_per_s
    if op.kind == "attention_decode":  # With so little to compute, its SMs only wait for loads.
        cost = cost._replace(compute_s=0.0, memory_s=cost.memory_s + cost.compute_s)
    kind = kind_of(kernel)
    if kind == "collective":
        fixed_s = kernel.constants.launch_s + kernel.work.waves * kernel.constants.wave_s
        latency_s = np.minimum(fixed_s, cost.link_s)
        found[_ENTRY_OF["collective_latency", "link"]] = latency_s
        cost = cost._replace(link_s=cost.link_s - latency_s)
    for resource, time_s in zip(RESOURCES, cost, strict=True):
        found[_ENTRY_OF[(resource == "launch" and launch_kind) or kind, resource]] = time_s
    values = np.empty((*np.broadcast(*cost).shape, len(found)))
    for column, value in enumerate(found.values()):
        values[..., column] = value
    return SparseParts(tuple(found), values)


def summed_parts(counted: Iterable[tuple[SparseParts, float]]) -> Floats:
    """Return all the parts of some kernels together, each of which runs so many times."""
    by_entries: dict[tuple[int, ...], FloatOrArray] = {}
    for (entries, values), count in counted:
        by_entries[entries] = by_entries.get(entries, 0.0) + count * values
    shapes = np.broadcast_shapes(*(np.shape(values)[:-1] for values in by_entries.values()))
    parts = np.zeros((*shapes, PARTS_SIZE))
    for entries, total in by_entries.items():
        parts[..., entries] += total
    return parts


def as_parts(kernel: Kernel, cost: Cost) -> Floats:
    """Return a kernel's cost as parts, with a row for each of its shapes."""
    return summed_parts([(sparse_parts(kernel, cost), 1)])


def by_kind(parts: Floats) -> Floats:
    """Return a view of the times, as [..., kind, resource]."""
    return parts[..., TIMES].reshape(*parts.shape[:-1], len(FACTOR_KINDS), len(RESOURCES))


def at_peaks_s(parts: Floats) -> Floats:
    """Return the seconds that the plain roofline gives for all the FLOPs and bytes together."""
    return np.maximum(parts[..., PEAK_COMPUTE], parts[..., PEAK_MEMORY])


def _scaled_by(name: str, kind: str, resource: str) -> bool:
    """Tell whether one of an engine's factors applies to a kind of kernel's time on a resource.

    Engines tile their GEMMs more or less well, but all stream plain weights as fast as the DRAM
    allows. So the factor of a kind of GEMM spares its memory time.
    """
    reads_weights = resource == "memory" and kind.startswith(("gemm", "moe"))
    rules = {
        kind: not reads_weights,
        WIDER_KINDS.get(kind): not reads_weights,
        "overall": True,
        "compute": resource == "compute",
        "launch": resource == "launch",
        "expert_reads": reads_weights and kind.startswith("moe"),
        "weight_reads": reads_weights and kind.startswith("gemm"),
        "packed_reads": reads_weights and kind.endswith("weight_only"),
    }
    return rules.get(name, False)


# For each engine's and then each device's factor, which of the `TIMES` it multiplies.
_ENGINE_FACTORS = [name for name in EngineOverheads._fields if not name.endswith("_s")]
_APPLIES = np.array(
    [[_scaled_by(name, *entry) for entry in _ENTRY_OF] for name in _ENGINE_FACTORS]
    + [[resource == name for _, resource in _ENTRY_OF] for name in RESOURCES],
    dtype=float,
)


def time_factors(overheads: EngineOverheads, device: DeviceFactors) -> Floats:
    """Return what each of the `TIMES` is multiplied by, in one engine on one device.

    Each constant may be an array, for which the result has a row each.
    """
    factors = [*(getattr(overheads, name) for name in _ENGINE_FACTORS), *device]
    return np.asarray(np.exp(np.log(factors).T @ _APPLIES))


def resource_s(parts: Floats, overheads: EngineOverheads, device: DeviceFactors) -> Floats:
    """Return the seconds on each resource under `time_factors`, as [..., resource]."""
    return np.asarray(by_kind(parts[..., TIMES] * time_factors(overheads, device)).sum(axis=-2))
