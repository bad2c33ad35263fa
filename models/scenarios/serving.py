"""One serving run, whole: a model, a deployment, traffic and targets. It round-trips as TOML."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, asdict, fields, replace
from typing import Any, Self

from ..base.errors import InputError, check_positive
from ..base.settings import (
    Option,
    OptionGroup,
    Options,
    build,
    declared_options,
    freeform,
    parse,
    path,
    ranged,
    toggle,
)
from ..base.units import count, number, percent, seconds
from ..base.validation import check_keys, validate
from ..checkpoints.catalogue import load_model
from ..files import StrPath
from ..hardware.devices import load_device
from ..hardware.prices import Price
from ..serving.deployment import Deployment, DisaggConfig, Mechanisms
from ..serving.mechanisms import DRAFT_OPTIONS
from ..traffic.contents import Contents, served_for
from ..traffic.workloads import LENGTH_OPTIONS, Traffic
from .documents import (
    SCENARIO_FORMAT,
    Document,
    flatten,
    open_scenario,
    require_model,
    scenario_text,
)
from .fleet_options import FLEET_OPTIONS, FLEET_SECTIONS

TARGET_NAMES = {"ttft": "TTFT", "tpot": "TPOT", "throughput": "the request rate"}
MIDDLE_CONFIDENCE = 50.0
SAFE_CONFIDENCE = 90.0  # A plan has this confidence, unless it is given another.


def missed_text(names: Iterable[str]) -> str:
    """Name these targets in a sentence: "TTFT and TPOT"."""
    return " and ".join(TARGET_NAMES[name] for name in names)


class Targets(OptionGroup):
    """The latency SLOs, in seconds. Each must be met by `percentile` per cent of the requests."""

    title = "Latency targets"

    ttft: float | None = freeform(
        None, seconds, "TIME", "The target for time to first token, like 2s. See --percentile."
    )
    tpot: float | None = freeform(
        None, seconds, "TIME", "The target for time per output token, like 50ms."
    )
    percentile: float = ranged(
        99.0, number, "P", 1, 100, "The percentile at which each target must hold. Default: 99."
    )

    def check(self) -> None:
        check_positive("ttft", self.ttft)
        check_positive("tpot", self.tpot)

    def limits_s(self) -> dict[str, float]:
        """Return the targets that are set, by name."""
        limits_s = {"ttft": self.ttft, "tpot": self.tpot}
        return {name: limit_s for name, limit_s in limits_s.items() if limit_s}

    def allowed_misses(self, requests: int) -> int:
        """Return how many of so many requests may miss a target that is still met."""
        return math.floor(requests * (100 - self.percentile) / 100 + 1e-9)


class Scenario(OptionGroup):
    """All that the simulator needs for one run. Its options are those of `simulate`."""

    model: str = freeform(
        MISSING,
        path,
        "MODEL",
        "A name from `roofcast models`, a Hugging Face id, a folder, a config.json or a GGUF file.",
    )
    deployment: Deployment  # type: ignore[misc]
    traffic: Traffic  # type: ignore[misc]
    targets: Targets = Targets()
    seed: int = ranged(
        0, count, "N", 0, 2**63 - 1, "The seed of generated traffic.", also=("plan", "fleet")
    )
    confidence: float | None = ranged(
        None,
        percent,
        "P",
        1,
        99,  # No measurement could check a higher chance.
        "The chance, in percent, that the real deployment does at least as well as the answer "
        "says. Default: 90 for a plan, and otherwise 50, which is the middle estimate.",
        also=("plan", "fleet"),
    )
    cautious: bool | None = toggle(
        None, "The same as --confidence 90, or with --no-cautious 50.", also=("plan", "fleet")
    )
    calibration: str | None = freeform(
        None,
        path,
        "FILE",
        "A calibration to use instead of the shipped one.",
        also=("plan", "memory", "fleet"),
    )
    price: Price | None = None  # that a saved plan used
    prefill_price: Price | None = None  # the same for a prefill pool of another GPU type

    def check(self) -> None:
        if None not in (self.cautious, self.confidence) and self.confidence != self._implied:
            raise InputError(
                f"--{'' if self.cautious else 'no-'}cautious means --confidence {self._implied:g}, "
                f"and --confidence is {self.confidence:g}. Drop one."
            )

    @property
    def _implied(self) -> float:
        return SAFE_CONFIDENCE if self.cautious else MIDDLE_CONFIDENCE

    @property
    def confidence_percent(self) -> float:
        """The confidence that the figures are for, whichever option gave it."""
        return self.confidence or self._implied

    @property
    def chance(self) -> float:
        """The same confidence, from 0 to 1."""
        return self.confidence_percent / 100

    def at_confidence(self, percent: float) -> Self:
        """Return the same scenario for another confidence."""
        return replace(self, confidence=percent, cautious=None)

    def at_planning_confidence(self) -> Self:
        """Return the same scenario at its own confidence or, if it has none, at a plan's."""
        is_given = self.confidence or self.cautious is not None
        return self.at_confidence(self.confidence_percent if is_given else SAFE_CONFIDENCE)

    def contents(self) -> Contents:
        """Return what the model's task and the images do to the requests' lengths."""
        model = served_for(load_model(self.model), self.deployment.task)
        if model.pooling and self.targets.tpot:
            raise InputError(
                f"--tpot: {model.name} gives no tokens. Use --ttft for the whole request's latency."
            )
        return Contents.of(model, self.deployment.mechanisms.vision, self.deployment.context)

    def mechanism_groups(self) -> dict[str, OptionGroup]:
        """Return the groups that are off by default, by the names of their sections."""
        return vars(self.deployment.mechanisms) | {"sharing": self.traffic.sharing}

    def to_toml(self, record: Mapping[str, object]) -> str:
        """Return the scenario as TOML, with `record` as `scenario_text` describes it."""
        document: Document = {"format": SCENARIO_FORMAT, **asdict(self)}
        for name, limit_s in self.targets.limits_s().items():
            document["targets"][name] = f"{limit_s * 1e3:.12g}ms"
        del document["deployment"]["mechanisms"], document["traffic"]["sharing"]
        document["traffic"] |= document["traffic"].pop("metrics")
        if window_s := self.traffic.metrics.window:
            document["traffic"]["window"] = f"{window_s:.12g}s"
        for name, group in self.mechanism_groups().items():
            document[name] = group.given() or None
        for tier, key, value in (document["placement"] or {}).pop("tiers", ()):
            document.setdefault("tiers", {}).setdefault(tier, {})[key] = value
        return scenario_text(document, record)


SERVING_OPTIONS = declared_options(Scenario)
_PRICES = ("price", "prefill_price")
_SECTIONS = (
    *("deployment", "traffic", "targets", "sharing"),
    *(each.name for each in fields(Mechanisms)),
    *FLEET_SECTIONS,
)
_TRACE_OPTIONS = ("trace", "trace_columns", "peak_ratio", "window", "selector")
# An option that overrides a file drops those of the file's keys that it could not stand beside.
_DISPLACES = {
    "trace": (
        *("workload", "burstiness", "requests", "warm_up", "turns", "conversations"),
        *LENGTH_OPTIONS,
    ),
    "workload": (*_TRACE_OPTIONS, *LENGTH_OPTIONS),
    "input_tokens": (*_TRACE_OPTIONS, "workload"),
    "rate": ("concurrency",),
    "concurrency": ("rate", "burstiness"),
    "images": ("text_only",),
    "confidence": ("cautious",),
    "cautious": ("confidence",),
    "acceptance": ("acceptance_length",),
    "acceptance_length": ("acceptance",),
    # The rest act in training files.
    "tokens": ("budget_usd",),
    "budget_usd": ("tokens",),
    "pp": ("stage_layers", "dp"),
    "virtual_stages": ("stage_layers",),
    **dict.fromkeys(("gpus", "tp", "cp"), ("dp",)),
    "offload": ("swapped_share", "gpu_update_share"),
}
# A value that turns a mechanism off also drops the keys that only refine that mechanism.
_TURNS_OFF = {
    "prefill_replicas": (0, declared_options(DisaggConfig)),
    "draft_tokens": (0, DRAFT_OPTIONS),
    "images": (0, ("image_size",)),
    "samples": (1, ("cut_after_tokens", "cut_when_full")),
    "adapters": (0, ("adapter_skew", "adapter_rank", "delta_dtype")),
    "prefix_caching": (False, ("kv_offload_gib", "eviction")),
}


def scenario_from_options(options: Mapping[str, object]) -> Scenario:
    """Make a scenario from flat options, as a user gives them."""
    return build(Scenario, parse(options, SERVING_OPTIONS))


def read_scenario(path: StrPath, overrides: Mapping[str, object]) -> Scenario:
    """Read a serving scenario, and apply the options that override it."""
    with open_scenario(path) as document:
        values = overridden(one_service_values(document), parse(overrides, SERVING_OPTIONS))
        require_model(values)
        return build(Scenario, values)


def one_service_values(document: Document) -> dict[str, Any]:
    """Like `serving_values`, but refuse a fleet."""
    if command_for(document) == "fleet":
        raise InputError("describes a fleet. Run it with `roofcast fleet`.")
    return serving_values(document)


def saved_price(path: StrPath) -> Price | None:
    """Return the price in a scenario file, which may be incomplete without its overrides."""
    with open_scenario(path) as document:
        price: Price | None = serving_values(document).get("price")
        return price


def overridden(values: Mapping[str, Any], *overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply each set of parsed overrides in turn, dropping the values that they displace."""
    kept = dict(values)
    for given in overrides:
        for name, price in (("gpu", "price"), ("prefill_gpu", "prefill_price")):
            gpu = given.get(name)
            if gpu and price in kept and load_device(gpu) != load_device(kept.get(name, gpu)):
                del kept[price]
        displaced = [old for key in given for old in _DISPLACES.get(key, ())]
        for key, (off, refinements) in _TURNS_OFF.items():
            if given.get(key) == off:
                displaced += refinements
        kept = {key: value for key, value in kept.items() if key not in displaced} | dict(given)
    return kept


def command_for(document: Mapping[str, object]) -> str:
    """Return the command that runs a scenario file, told by its keys: simulate, train or fleet."""
    if document.keys() & {*FLEET_SECTIONS, *FLEET_OPTIONS, "services", "jobs"}:
        return "fleet"
    is_training = document.keys() & {"training", "seq_len", "global_batch"}
    return "train" if is_training else "simulate"


def serving_values(document: Document, options: Options = SERVING_OPTIONS) -> dict[str, Any]:
    """Return the parsed values of a serving scenario, or of a fleet's table, by flat name."""
    if "training" in document:
        raise InputError("describes training. Run it with `roofcast train`.")
    in_files = {**options, **dict.fromkeys(_PRICES, Option(None, "", parse_price))}
    return parse(flatten(document, in_files, _SECTIONS), in_files)


def parse_price(key: str, given: object) -> Price | None:
    """Parse the section in which a saved scenario has its price."""
    if not isinstance(given, dict):
        raise InputError(f"{key} is not a section. Start it with a line [{key}].")
    check_keys(given, [each.name for each in fields(Price)])
    return validate(Price, given | {"date": str(given.get("date", "undated"))}) if given else None
