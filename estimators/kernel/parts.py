"""The parts of a time: one vector that says where the time goes, and that sums and interpolates.

An engine is faster or slower at some kinds of kernel, and a device on some resources. So a time is
kept as seconds for each pair of `KINDS` and `RESOURCES`, before any such factor. The fit can then
try new factors on a whole step with one dot product, and never price its operators again.

Three more entries follow the times: the kernels launched, and the seconds that the FLOPs and the
bytes would take at the datasheet's peaks. Power follows from the same vector.
"""

from typing import NamedTuple

import numpy as np

from ...models.base.ops import Collective, Counts, Floats
from ...models.records.calibration import DeviceFactors, EngineOverheads, PowerShares
from .pricer import Kernel
from .roofline import Cost
from .work import peak_flops_per_s

KINDS = EngineOverheads._fields[EngineOverheads._fields.index("gemm") :]
RESOURCES = DeviceFactors._fields  # They are compute, memory, link and launch.
_TIME_ENTRIES = len(KINDS) * len(RESOURCES)
TIMES = slice(_TIME_ENTRIES)
WIDTH = _TIME_ENTRIES + 3
LAUNCHES, PEAK_COMPUTE, PEAK_MEMORY = range(_TIME_ENTRIES, WIDTH)
_GEMM_KINDS = slice(KINDS.index("attention_decode"))  # The dense and expert GEMMs come first.
_MEMORY = RESOURCES.index("memory")
# A dot product with these weights sums over resources, which is quicker than `sum` on a short axis.
ALL_RESOURCES = np.ones(len(RESOURCES))
_WORKING = np.isin(RESOURCES, ("compute", "memory")).astype(float)


def _working_weights(suffix: str) -> Floats:
    """Return the weights on parts that sum the compute and memory time of the kinds so named."""
    weights = np.outer([kind.endswith(suffix) for kind in KINDS], _WORKING).ravel()
    return np.pad(weights, (0, WIDTH - _TIME_ENTRIES))


_DECODE_ATTENTION = _working_weights("attention_decode")
_DEQUANTISING = _working_weights("weight_only")


def kind_of(kernel: Kernel) -> str:
    """Return the entry of `KINDS`, and so the engine's factor, that applies to a kernel."""
    op = kernel.op
    variant = kernel.work.kernel.partition("/")[2]
    if op.name in ("dispatch", "sampling"):
        return op.name
    if isinstance(op, Collective):
        return "collective_through_host" if variant == "host" else "collective"
    if op.kind in ("gemm", "moe") and variant not in ("16bit", "fp32", "tf32"):
        low_bit = "4bit" if variant == "fp4" else "8bit"
        return f"{op.kind}_{'weight_only' if variant.startswith('weights') else low_bit}"
    return {"conv": "gemm", "rowwise": "elementwise"}.get(op.kind, op.kind.removeprefix("latent_"))


def as_parts(kernel: Kernel, cost: Cost) -> Floats:
    """Return a kernel's cost as parts, with a row for each of its shapes."""
    op = kernel.op
    parts = np.zeros((*np.shape(cost.total_s), WIDTH))
    parts[..., LAUNCHES] = kernel.work.launches
    if not isinstance(op, Collective):
        parts[..., PEAK_COMPUTE] = op.flops / peak_flops_per_s(op.dtype, kernel.device)
        parts[..., PEAK_MEMORY] = op.bytes_moved / kernel.device.bytes_per_s
    if op.kind == "attention_decode":  # With so little to compute, its SMs only wait for loads.
        cost = cost._replace(compute_s=0.0, memory_s=cost.memory_s + cost.compute_s)
    for index, time_s in enumerate(cost, KINDS.index(kind_of(kernel)) * len(RESOURCES)):
        parts[..., index] = time_s
    return parts


def by_kind(parts: Floats) -> Floats:
    """Return a view of the times, as [..., kind, resource]."""
    return parts[..., TIMES].reshape(*parts.shape[:-1], len(KINDS), len(RESOURCES))


def at_peaks_s(parts: Floats) -> Floats:
    """Return the seconds that the plain roofline gives for all the FLOPs and bytes together."""
    return np.maximum(parts[..., PEAK_COMPUTE], parts[..., PEAK_MEMORY])


def _factors(overheads: EngineOverheads, device: DeviceFactors) -> tuple[Floats, Floats]:
    """Return the factors on each kind's time, and those on each resource's."""
    kinds = [getattr(overheads, kind) for kind in KINDS]
    resources = device._replace(
        compute=device.compute * overheads.compute, launch=device.launch * overheads.launch
    )
    return np.stack(kinds, axis=-1), np.stack(resources, axis=-1)


def time_factors(overheads: EngineOverheads, device: DeviceFactors) -> Floats:
    """Return what each of the `TIMES` is multiplied by, in one engine on one device.

    Engines tile their GEMMs more or less well, but all stream weights as fast as the DRAM allows.
    So an engine's factor on a GEMM spares its memory time.
    """
    factors = np.outer(*_factors(overheads, device))
    factors[_GEMM_KINDS, _MEMORY] = device.memory
    return factors.ravel()


def resource_s(parts: Floats, overheads: EngineOverheads, device: DeviceFactors) -> Floats:
    """Return the seconds on each resource under `time_factors`, as [..., resource].

    Each constant may be an array with a value for each row. That is the fit's inner loop, so the
    factors of every row are never written out.
    """
    kinds, resources = _factors(overheads, device)
    times_s = by_kind(parts)
    scaled_s = (kinds[..., None, :] @ times_s)[..., 0, :]
    spared = kinds[..., _GEMM_KINDS] - 1
    scaled_s[..., _MEMORY] -= np.einsum("...k,...k", times_s[..., _GEMM_KINDS, _MEMORY], spared)
    return np.asarray(scaled_s * resources)


def uncapped_energy(
    parts: Floats, gpu_s: Floats, power: PowerShares, clock: Counts = 1.0
) -> Floats:
    """Return the energy above idle under no power limit, in seconds at the rated power.

    `gpu_s` is the time on each resource. Power goes as the square of the `clock`, which is a share
    of the usual one, so the energy of a FLOP goes as the clock.
    """
    by_time = gpu_s @ ALL_RESOURCES * power.busy + gpu_s @ _WORKING * power.working
    by_time += parts @ _DECODE_ATTENTION * power.attending + parts @ _DEQUANTISING * power.unpacking
    by_flops = parts[..., PEAK_COMPUTE] * power.compute * clock
    return np.asarray(by_time * clock**2 + by_flops + parts[..., PEAK_MEMORY] * power.memory)


def uncapped_power(parts: Floats, power: PowerShares) -> Floats:
    """Return the share of the rated power that these kernels would draw under no power limit."""
    gpu_s = by_kind(parts).sum(axis=-2)
    return np.asarray(power.idle + uncapped_energy(parts, gpu_s, power) / gpu_s.sum(axis=-1))


class StepClasses(NamedTuple):
    """Classes of like steps, a row each, with all that their time and energy depend on."""

    parts: Floats  # The sum over the step's kernels, laid out as in `kernel.parts`.
    sequences: Floats
    eager: Floats  # It is 1 where the host launches each kernel, for want of a CUDA graph.
    overlapped: Floats  # It is 1 where the host prepares a step while the one before it runs.
    broadcasts: Floats  # It is 1 where other ranks must be told of the step.
    power_limit: Floats  # A share of the rated power.
    clock: Floats  # A share of the boost clock.
    transit_s: Floats  # The time to stream what is offloaded, with the link to itself.
    tier_weights_s: Floats  # The time to read the weights that are multiplied inside the tier.
    tier_cache_s: Floats  # The time to read the KV cache that is attended to inside the tier.
    exposed: Floats  # The share of the shorter of compute and transit that is not hidden.


class StepTime(NamedTuple):
    """The seconds of each step. The three add up."""

    gpu_s: Floats  # Kernels run. It is [step, resource].
    host_s: Floats  # The GPU waits for the host.
    offload_s: Floats  # The GPU waits for a memory tier.

    @property
    def total_s(self) -> Floats:
        return np.asarray(self.gpu_s @ ALL_RESOURCES + self.host_s + self.offload_s)


def host_s(
    overheads: EngineOverheads, sequences: Counts, overlapped: Counts, broadcasts: Counts
) -> tuple[Counts, Counts]:
    """Return the host's seconds between two steps, and its seconds beside a running one."""
    batch_s = overheads.sequence_s * sequences
    between_s = overheads.step_s + overheads.broadcast_s * broadcasts
    return between_s + batch_s * (1 - overlapped), batch_s * overlapped


def front_end_s(
    overheads: EngineOverheads, requests: Counts, tokens: Counts, streams: Counts
) -> Counts:
    """Return the seconds that requests with so many prompt tokens spend in the API server.

    That server is one event loop, so a new request takes turns with each of the open `streams`.
    """
    own_s = overheads.request_s * requests + overheads.prompt_token_s * tokens
    return own_s + overheads.stream_s * streams


def step_time(steps: StepClasses, overheads: EngineOverheads, device: DeviceFactors) -> StepTime:
    """Return the time of each step, in an engine with these overheads on such a device."""
    gpu_s = resource_s(steps.parts, overheads, device)
    busy_s = gpu_s @ ALL_RESOURCES

    # The host's work beside a step shows only where it outlasts the kernels.
    between_s, beside_s = host_s(overheads, steps.sequences, steps.overlapped, steps.broadcasts)
    beside_s = beside_s + steps.eager * steps.parts[..., LAUNCHES] * overheads.eager_kernel_s
    idle_s = between_s + np.maximum(beside_s - busy_s, 0)

    # Prefetching hides transfers behind the step, but work inside a tier is not hidden.
    transit_s = steps.transit_s * overheads.transit
    hidden_s = np.minimum(transit_s, busy_s + idle_s) * (1 - steps.exposed)
    tier_s = steps.tier_weights_s * overheads.tier_weights
    tier_s += steps.tier_cache_s * overheads.tier_attention
    return StepTime(gpu_s, idle_s, transit_s - hidden_s + tier_s)


def active_energy(steps: StepClasses, time: StepTime, power: PowerShares) -> Floats:
    """Return each step's energy above idle, in seconds at the rated power, within its limit."""
    uncapped = uncapped_energy(steps.parts, time.gpu_s, power, steps.clock)
    return np.minimum(uncapped, np.maximum(steps.power_limit - power.idle, 0) * time.total_s)
