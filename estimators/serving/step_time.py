"""The time and energy of whole steps: their kernels, and what the GPU waits for besides.

Everything here takes arrays with a row for each step, and so do the fitted constants. The fit and
the reports use these formulas, and `step.StepCosts` applies the same ones in integers.
"""

from typing import NamedTuple

import numpy as np

from ...models.base.ops import FloatOrArray, Floats
from ...models.records.calibration import DeviceFactors, EngineOverheads, PowerShares
from ..kernel.parts import ALL_RESOURCES, LAUNCHES, resource_s
from ..kernel.power import BoardPower, uncapped_energy


class StepClasses(NamedTuple):
    """Classes of like steps, a row each, with all that their time and energy depend on."""

    parts: Floats  # The sum over the step's kernels, laid out as in `kernel.parts`.
    sequences: Floats
    eager: Floats  # It is 1 where the host launches each kernel, for want of a CUDA graph.
    pieces: Floats  # The layers that the host launches one by one, under a piecewise graph.
    streamed: Floats  # The output tokens that the step gives the HTTP front end to stream.
    tokenised: Floats  # The prompt tokens that the front end must tokenise to keep up with it.
    overlapped: Floats  # It is 1 where the host prepares a step while the one before it runs.
    broadcasts: Floats  # It is 1 where other ranks must be told of the step.
    drafts: Floats  # The passes of a speculative draft.
    power_limit: Floats  # A share of the rated power.
    clock: Floats  # A share of the boost clock.
    power_scale: Floats  # This and the next two are the GPU's `BoardPower`.
    extra_busy: Floats
    standby: Floats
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


class FrontEndWork(NamedTuple):
    """What the HTTP front end does before a request's first token. Each may be an array."""

    requests: FloatOrArray = 0
    prompt_tokens: FloatOrArray = 0
    streams: FloatOrArray = 0  # The other requests whose tokens it is streaming.
    burst: FloatOrArray = 0  # The requests that arrived just before this one.


class TimeBreakdown(NamedTuple):
    """A time as a sum of engine steps and of work in the engine's HTTP front end."""

    steps: StepClasses  # a few classes of step
    counts: Floats  # how many steps of each class
    front_end: FrontEndWork = FrontEndWork()


def host_factor(overheads: EngineOverheads) -> float:
    """Return the factor on every one of the host's times."""
    return overheads.overall * overheads.host


def host_s(
    overheads: EngineOverheads,
    sequences: FloatOrArray,
    overlapped: FloatOrArray,
    broadcasts: FloatOrArray,
    drafts: FloatOrArray,
) -> tuple[FloatOrArray, FloatOrArray]:
    """Return the host's seconds between two steps, and its seconds beside a running one."""
    preparing_s = overheads.step_s + overheads.broadcast_s * broadcasts
    preparing_s = preparing_s + overheads.sequence_s * sequences + overheads.draft_s * drafts
    gap_s = overheads.gap_s + overheads.sync_s * broadcasts
    between_s = gap_s * overlapped + preparing_s * (1 - overlapped)
    return between_s * host_factor(overheads), preparing_s * overlapped * host_factor(overheads)


def front_end_s(overheads: EngineOverheads, work: FrontEndWork) -> FloatOrArray:
    """Return the seconds that requests spend in the API server.

    That server is one event loop. So a new request takes turns with each open stream, and waits
    while those ahead of it in a burst are parsed and tokenised.
    """
    own_s = overheads.request_s * work.requests + overheads.prompt_token_s * work.prompt_tokens
    others_s = overheads.stream_s * work.streams + overheads.burst_s * work.burst
    return (own_s + others_s) * host_factor(overheads)


def step_time(steps: StepClasses, overheads: EngineOverheads, device: DeviceFactors) -> StepTime:
    """Return the time of each step, in an engine with these overheads on such a device."""
    return with_waits(steps, overheads, resource_s(steps.parts, overheads, device))


def with_waits(steps: StepClasses, overheads: EngineOverheads, gpu_s: Floats) -> StepTime:
    """Add what the GPU waits for to the seconds that each step's kernels take on each resource."""
    busy_s = gpu_s @ ALL_RESOURCES

    # The engine's work beside a step shows only where it outlasts the kernels. So does that of the
    # front end, which is a process of its own.
    between_s, beside_s = host_s(
        overheads, steps.sequences, steps.overlapped, steps.broadcasts, steps.drafts
    )
    launching_s = steps.eager * steps.parts[..., LAUNCHES] * overheads.eager_kernel_s
    launching_s += steps.pieces * overheads.piece_s
    beside_s = beside_s + launching_s * host_factor(overheads)
    serving_s = steps.streamed * overheads.token_s + steps.tokenised * overheads.prompt_token_s
    serving_s = serving_s * host_factor(overheads)
    idle_s = between_s + np.maximum(np.maximum(beside_s, serving_s) - busy_s, 0)

    # Prefetching hides transfers behind the step, but work inside a tier is not hidden.
    transit_s = steps.transit_s * overheads.transit * overheads.overall
    hidden_s = np.minimum(transit_s, busy_s + idle_s) * (1 - steps.exposed)
    tier_s = steps.tier_weights_s * overheads.tier_weights
    tier_s += steps.tier_cache_s * overheads.tier_attention
    return StepTime(gpu_s, idle_s, transit_s - hidden_s + tier_s * overheads.overall)


def active_energy(steps: StepClasses, time: StepTime, power: PowerShares) -> Floats:
    """Return each step's energy above idle, in seconds at the rated power, within its limit."""
    board = BoardPower(steps.power_scale, steps.extra_busy, steps.standby)
    uncapped = uncapped_energy(steps.parts, time.gpu_s, power, board, steps.clock)
    uncapped += board.standby * time.total_s
    return np.minimum(uncapped, np.maximum(steps.power_limit - power.idle, 0) * time.total_s)
