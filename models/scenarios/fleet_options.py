"""The options that a fleet adds to a deployment. `docs/fleets.md` explains how each acts.

Times are in seconds.
"""

from typing import Any

from ..base.errors import InputError, check_choice, check_range, error_context, flag
from ..base.settings import OptionGroup, chosen, declared_options, freeform, ranged, toggle
from ..base.shipped import shipped_toml
from ..base.units import count, number, seconds, watts
from ..base.validation import check_keys
from ..serving.deployment import MAX_REPLICAS

_DAY_S = 86_400
_MONTH_S = 31 * _DAY_S
_OUTAGE_KINDS = ("gpu", "node", "spot")
_MAX_LEVELS = 100_000
_MAX_TICKS = 1_000_000


def _parse_levels(key: str, given: object) -> tuple[float, ...]:
    if given == "day":
        given = shipped_toml("load.toml")["day"]
    words = given if isinstance(given, list | tuple) else str(given).split(",")
    levels = tuple(number(key, each) for each in words[:_MAX_LEVELS])
    if len(words) > _MAX_LEVELS or min(levels, default=0) < 0 or not any(levels):
        raise InputError(
            f"{flag(key)} is no load. Give day, or up to {_MAX_LEVELS:,} levels like 0.2,1,0.5."
        )
    return levels


def _parse_outages(key: str, given: object) -> tuple[tuple[float, str], ...]:
    if not isinstance(given, list | tuple) or not all(isinstance(each, dict) for each in given):
        raise InputError(f'{key} is not a list. Write it like [{{at = "10min", of = "node"}}].')
    outages = []
    with error_context(key):
        for each in given:
            check_keys(each, ("at", "of"))
            at_s = seconds("at", each.get("at"))
            kind = str(each.get("of", "gpu"))
            check_range("at", at_s, 0, _MONTH_S)
            check_choice("of", kind, _OUTAGE_KINDS)
            outages.append((at_s, kind))
    return tuple(outages)


def _time(default_s: float | None, low_s: float, high_s: float, help: str) -> Any:
    return ranged(default_s, seconds, "TIME", low_s, high_s, help)


class LoadProfile(OptionGroup):
    """How long traffic arrives, and how its rate rises and falls."""

    title = "Load over time"

    duration: float | None = _time(None, 1, _MONTH_S, "How long the traffic lasts, like 24h.")
    load: tuple[float, ...] = freeform(
        (1.0,),
        _parse_levels,
        "LEVELS",
        "day, or evenly spaced levels like 0.2,1,0.5. The highest runs at --rate.",
    )
    tick: float = _time(5, 0.1, 3600, "How often controllers act and power is read. Default: 5s.")

    def check(self) -> None:
        self.require(("duration",), "load")
        if (self.duration or 0) > _MAX_TICKS * self.tick:
            raise InputError(f"--duration holds over {_MAX_TICKS:,} of --tick. Raise --tick.")


class AutoscaleConfig(OptionGroup):
    """The signal that a service scales on, and how quickly its replicas come and go."""

    title = "Autoscaling"

    autoscale: str = chosen(
        "none",
        ("none", "utilisation", "queue", "decode_tokens"),
        "The signal to scale on: none (the default), utilisation, queue or decode_tokens.",
    )
    scale_target: float | None = ranged(
        None,
        number,
        "X",
        1e-3,
        10**7,
        "The target for each replica: utilisation (default 0.7), requests, or tokens a second.",
    )
    scale_together: bool = toggle(True, "Keep the ratio of prefill to decode. Default: on.")
    min_replicas: int = ranged(
        1, count, "N", 1, MAX_REPLICAS, "The fewest replicas that decode. Default: 1."
    )
    scale_window: float = _time(60, 0.1, _DAY_S, "The signal's averaging window. Default: 60s.")
    scale_down_after: float = _time(
        300, 0, _DAY_S, "Scale down once fewer replicas have sufficed this long. Default: 5min."
    )
    startup: float = _time(
        90, 0, _DAY_S, "A replica's start-up time, apart from loading weights. Default: 90s."
    )
    weights_gb_s: float = ranged(
        2, number, "GB_S", 1e-3, 10**5, "How fast a new replica loads its weights. Default: 2."
    )

    def check(self) -> None:
        if self.autoscale == "utilisation":
            check_range("scale_target", self.scale_target, 0.01, 1)
        elif self.autoscale != "none" and not self.scale_target:
            signal = "unfinished requests" if self.autoscale == "queue" else "tokens a second"
            raise InputError(
                f"--autoscale {self.autoscale} has no target. Add --scale-target: the {signal} "
                "that one replica should have. A fixed fleet's --over-time shows them."
            )


class RackConfig(OptionGroup):
    """How servers fill racks, and the power and bandwidth that they share. A row is all racks."""

    title = "Racks and power"

    nodes_per_rack: int = ranged(4, count, "N", 1, 10**5, "Servers in a rack. Default: 4.")
    packing: str = chosen(
        "together",
        ("together", "by_pool"),
        "Pools share each rack (together, the default), or fill racks in turn (by_pool).",
    )
    rack_uplink_gb_s: float | None = ranged(
        None, number, "GB_S", 1e-3, 10**6, "A rack's uplink, which all its KV transfers share."
    )
    rack_budget_w: float | None = ranged(
        None, watts, "W", 1, 1e10, "Each rack's power budget, like 40kW."
    )
    row_budget_w: float | None = ranged(None, watts, "W", 1, 1e10, "The fleet's power budget.")
    host_w: float | None = ranged(
        None, watts, "W", 0, 10**5, "The host's power for each GPU. Default: half the GPU's TDP."
    )
    capping: bool = toggle(True, "Cap the GPUs' power to keep within the budgets. Default: on.")
    cap_at: float = ranged(
        0.95, number, "SHARE", 0.1, 1, "Start capping at this share of a budget. Default: 0.95."
    )
    cap_delay: float = _time(40, 0, 3600, "How long a power cap takes to act. Default: 40s.")
    usd_per_kwh: float = ranged(0.1, number, "USD", 0, 100, "The price of energy. Default: 0.10.")


class FailureConfig(OptionGroup):
    """When GPUs and nodes are lost, at random or at set times, and how the fleet recovers."""

    title = "Failures"

    gpu_mtbf: float | None = _time(None, 60, 1e12, "One GPU's mean time between failures.")
    node_mtbf: float | None = _time(None, 60, 1e12, "One node's mean time between failures.")
    spot_mtbf: float | None = _time(None, 60, 1e12, "A spot node's mean time until preemption.")
    spot_notice: float = _time(120, 0, _DAY_S, "The notice of a spot preemption. Default: 2min.")
    repair: float = _time(3600, 0, _MONTH_S, "How long lost GPUs stay away. Default: 1h.")
    retries: int = ranged(2, count, "N", 0, 100, "Retries of a lost request. Default: 2.")
    # Each outage at a set time: that time, and whether it takes a gpu, a node or a spot node.
    outages: tuple[tuple[float, str], ...] = freeform((), _parse_outages, None, "")

    @property
    def mtbfs_s(self) -> dict[str, float]:
        """The mean times between failures that are set, by the kind of outage."""
        return {kind: mtbf_s for kind in _OUTAGE_KINDS if (mtbf_s := getattr(self, f"{kind}_mtbf"))}


class TenancyConfig(OptionGroup):
    """A service's claim on the power and the GPUs that it shares with others."""

    title = "Sharing GPUs and power"

    priority: int = ranged(
        0, count, "N", 0, 1000, "Services with higher numbers are power-capped first."
    )
    latency_cost: float | None = ranged(
        None,
        number,
        "SHARE",
        0,
        100,
        "Find how far the power budget can be oversubscribed, for this much more latency.",
    )
    share_by: str = chosen(
        "none", ("none", "time_slices", "mps", "mig"), "Share GPUs by time_slices, mps or mig."
    )
    gpu_share: float = ranged(1, number, "SHARE", 0.01, 1, "A replica's share of a GPU's memory.")
    sm_share: float = ranged(1, number, "SHARE", 0.01, 1, "A replica's share of the SMs, in MPS.")

    def check(self) -> None:
        self.require(("share_by",), "gpu_share")
        if self.sm_share < 1 and self.share_by != "mps":
            raise InputError(
                "--sm-share does nothing without --share-by mps. Add that, or drop it."
            )


class AdmissionConfig(OptionGroup):
    """When a queued training job may start on a GPU that other jobs already use."""

    title = "Job queues"

    admission: str = chosen(
        "utilisation",
        ("exclusive", "memory", "utilisation"),
        "Jobs share a GPU never (exclusive), if they fit (memory), or if they also stay within "
        "--most-busy (utilisation, the default).",
    )
    most_busy: float = ranged(
        1, number, "X", 0.01, 100, "The most that jobs' GPU utilisations may add up to. Default: 1."
    )
    memory_margin: float = ranged(
        0.1, number, "SHARE", 0, 0.9, "The share of a shared GPU's memory kept free. Default: 0.1."
    )


FLEET_SECTIONS = ("day", "scaling", "racks", "failures", "tenancy")
FLEET_OPTIONS = declared_options(
    LoadProfile, AutoscaleConfig, RackConfig, FailureConfig, TenancyConfig, AdmissionConfig
)
