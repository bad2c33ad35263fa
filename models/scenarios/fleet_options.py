"""What a fleet adds to a deployment. `docs/fleets.md` explains how each setting acts."""

from dataclasses import dataclass
from typing import Any

from ..base.errors import InputError, check_choice, check_range, error_context, flag
from ..base.settings import OptionGroup, chosen, freeform, ranged, switch
from ..base.units import count, number, seconds, watts
from ..base.validation import check_keys
from ..serving.mechanisms import MAX_REPLICAS

DAY_S = 86_400
LOSSES = ("gpu", "node", "spot")
# Assumed, hour by hour from midnight: one time zone's working day, with a smaller evening peak.
_DAY = (
    *(0.3, 0.22, 0.17, 0.15, 0.15, 0.18, 0.28, 0.45, 0.68, 0.88, 0.98, 1.0),
    *(0.9, 0.93, 1.0, 0.98, 0.9, 0.76, 0.65, 0.66, 0.7, 0.65, 0.53, 0.4, 0.3),
)
_MOST_LEVELS, _MOST_TICKS = 100_000, 1_000_000


def _levels(key: str, given: object) -> tuple[float, ...]:
    if given == "day":
        return _DAY
    words = given if isinstance(given, list | tuple) else str(given).split(",")
    levels = tuple(number(key, each) for each in words[:_MOST_LEVELS])
    if len(words) > _MOST_LEVELS or min(levels, default=0) < 0 or not any(levels):
        raise InputError(
            f"{flag(key)} is no load. Give day, or up to {_MOST_LEVELS:,} levels like 0.2,1,0.5."
        )
    return levels


def _outages(key: str, given: object) -> tuple[tuple[float, str], ...]:
    if not isinstance(given, list | tuple) or not all(isinstance(each, dict) for each in given):
        raise InputError(f'{key} is not a list. Write it like [{{at = "10min", of = "node"}}].')
    found = []
    with error_context(key):
        for each in given:
            check_keys(each, ("at", "of"))
            found.append((seconds("at", each.get("at")), str(each.get("of", "gpu"))))
            check_range("at", found[-1][0], 0, 31 * DAY_S)
            check_choice("of", found[-1][1], LOSSES)
    return tuple(found)


def _time(default: float | None, least_s: float, help: str, most_s: float = DAY_S) -> Any:
    return ranged(default, seconds, "TIME", least_s, most_s, help)


@dataclass(frozen=True)
class LoadProfile(OptionGroup):
    duration: float | None = _time(None, 1, "How long the traffic lasts, like 24h.", 31 * DAY_S)
    load: tuple[float, ...] = freeform(
        (1.0,), _levels, "LEVELS", "day, or evenly spaced levels like 0.2,1,0.5. --rate is the top."
    )
    tick: float = _time(5, 0.1, "How often controllers act, and power is read: 5s.", 3600)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(("duration",), "load")
        if (self.duration or 0) > _MOST_TICKS * self.tick:
            raise InputError(f"--duration holds over {_MOST_TICKS:,} of --tick. Raise --tick.")


@dataclass(frozen=True)
class AutoscaleConfig(OptionGroup):
    autoscale: str = chosen(
        "none",
        ("none", "utilisation", "queue", "decode_tokens"),
        "none, or what to scale on: utilisation, queue or decode_tokens.",
    )
    scale_target: float | None = ranged(
        None, number, "X", 1e-3, 10**7, "A replica's busy share (0.7), requests or tokens a second."
    )
    scale_together: bool = freeform(True, switch, None, "Keep the two pools in their ratio: yes.")
    min_replicas: int = ranged(1, count, "N", 1, MAX_REPLICAS, "The fewest that decode: 1.")
    scale_window: float = _time(60, 0.1, "The signal is a mean over this long: 60s.")
    scale_down_after: float = _time(300, 0, "Fewer must have been enough for this long: 5min.")
    startup: float = _time(90, 0, "A new replica's start, apart from its weights: 90s.")
    weights_gb_s: float = ranged(2, number, "GB_S", 1e-3, 10**5, "How fast it loads them: 2.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.autoscale == "utilisation":
            check_range("scale_target", self.scale_target, 0.01, 1)
        elif self.autoscale != "none" and not self.scale_target:
            each = "unfinished requests" if self.autoscale == "queue" else "tokens a second"
            raise InputError(
                f"--autoscale {self.autoscale} has no target. Add --scale-target: the {each} that "
                "one replica should have. A fixed fleet's --over-time shows them."
            )


@dataclass(frozen=True)
class RackConfig(OptionGroup):
    nodes_per_rack: int = ranged(4, count, "N", 1, 10**5, "Servers in a rack: 4.")
    packing: str = chosen(
        "together", ("together", "by_pool"), "Pools share each rack (together), or not (by_pool)."
    )
    rack_uplink_gb_s: float | None = ranged(
        None, number, "GB_S", 1e-3, 10**6, "What all caches that leave a rack share."
    )
    rack_budget_w: float | None = ranged(None, watts, "W", 1, 1e10, "Each rack's power, like 40kW.")
    row_budget_w: float | None = ranged(None, watts, "W", 1, 1e10, "The whole fleet's power.")
    host_w: float | None = ranged(
        None, watts, "W", 0, 10**5, "A server's own power, for each GPU: half the GPU's rating."
    )
    capping: bool = freeform(True, switch, None, "Cap GPUs to keep the budgets: yes.")
    cap_at: float = ranged(0.95, number, "SHARE", 0.1, 1, "Start at this share of a budget: 0.95.")
    cap_delay: float = _time(40, 0, "From ordering a cap until it acts: 40s.", 3600)
    usd_per_kwh: float = ranged(0.1, number, "USD", 0, 100, "The price of energy: 0.10.")


@dataclass(frozen=True)
class FailureConfig(OptionGroup):
    gpu_mtbf: float | None = _time(None, 60, "One GPU's mean time between failures.", 1e12)
    node_mtbf: float | None = _time(None, 60, "The same for a whole node.", 1e12)
    spot_mtbf: float | None = _time(None, 60, "A spot node's mean time until it is taken.", 1e12)
    spot_notice: float = _time(120, 0, "The warning before that: 2min.")
    repair: float = _time(3600, 0, "Until lost GPUs are back, and start again: 1h.", 31 * DAY_S)
    retries: int = ranged(2, count, "N", 0, 100, "How often a lost request is sent again: 2.")
    outages: tuple[tuple[float, str], ...] = freeform((), _outages, None, "")

    @property
    def mtbfs_s(self) -> dict[str, float]:
        return {kind: s for kind in LOSSES if (s := getattr(self, f"{kind}_mtbf"))}


@dataclass(frozen=True)
class TenancyConfig(OptionGroup):
    """A service's standing among the others."""

    priority: int = ranged(0, count, "N", 0, 1000, "Higher numbers are capped first.")
    latency_cost: float | None = ranged(
        None, number, "SHARE", 0, 100, "Find how many servers the row takes at this much more time."
    )
    share_by: str = chosen(
        "none", ("none", "time_slices", "mps", "mig"), "Share GPUs by time_slices, mps or mig."
    )
    gpu_share: float = ranged(1, number, "SHARE", 0.01, 1, "A replica's share of a GPU's memory.")
    sm_share: float = ranged(1, number, "SHARE", 0.01, 1, "Under MPS, the SMs that it may use.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(("share_by",), "gpu_share")
        if self.sm_share < 1 and self.share_by != "mps":
            raise InputError(
                "--sm-share does nothing without --share-by mps. Add that, or drop it."
            )


@dataclass(frozen=True)
class AdmissionConfig(OptionGroup):
    """Of queued jobs."""

    admission: str = chosen(
        "utilisation",
        ("exclusive", "memory", "utilisation"),
        "A job joins others never (exclusive), if it fits (memory), or by utilisation too.",
    )
    most_busy: float = ranged(1, number, "X", 0.01, 100, "What jobs' busy shares may add up to: 1.")
    memory_margin: float = ranged(0.1, number, "SHARE", 0, 0.9, "Of a shared GPU, kept free: 0.1.")
