"""The time and energy of whole steps: their kernels, and what the GPU waits for besides.

Everything here takes arrays with a row for each step, and so do the fitted constants. The fit and
the reports use these formulas, and `step.StepCosts` applies the same ones in integers.
"""

from typing import NamedTuple

import numpy as np

from ...models.base.ops import FloatOrArray, Floats
from ...models.records.calibration import DeviceFactors, EngineOverheads, PowerShares
from ..kernel.parts import ALL_RESOURCES, LAUNCHES, resource_s, uncapped_energy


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
    overheads: EngineOverheads,
    sequences: FloatOrArray,
    overlapped: FloatOrArray,
    broadcasts: FloatOrArray,
) -> tuple[FloatOrArray, FloatOrArray]:
    """Return the host's seconds between two steps, and its seconds beside a running one."""
    batch_s = overheads.sequence_s * sequences
    between_s = overheads.step_s + overheads.broadcast_s * broadcasts
    return between_s + batch_s * (1 - overlapped), batch_s * overlapped


def front_end_s(
    overheads: EngineOverheads, requests: FloatOrArray, tokens: FloatOrArray, streams: FloatOrArray
) -> FloatOrArray:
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
