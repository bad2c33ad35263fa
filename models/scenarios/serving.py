"""One run, whole: a model, a design, traffic and targets. It round-trips through TOML."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from ..base.errors import InputError, check_positive, check_range, error_context
from ..base.settings import build, declared_options, groups
from ..base.validation import check_keys, validate
from ..files import StrPath, check_format, read_toml
from ..hardware.devices import load_device
from ..hardware.prices import Price
from ..serving.deployment import Deployment
from ..serving.mechanisms import DisaggConfig, Mechanisms
from ..traffic.workloads import Traffic
from .options import FLEET_OPTIONS, SERVING_OPTIONS, parse_options, require_units
from .paths import folder_of, rebase_paths

SCENARIO_FORMAT = 1


TARGET_NAMES = {"ttft": "TTFT", "tpot": "TPOT", "throughput": "the request rate"}


def missed_text(names: Iterable[str]) -> str:
    return " and ".join(TARGET_NAMES[name] for name in names)


@dataclass(frozen=True)
class Targets:
    """Latencies in seconds that `percentile` per cent of the requests must each meet."""

    ttft: float | None = None
    tpot: float | None = None
    percentile: float = 99

    def __post_init__(self) -> None:
        check_positive("ttft", self.ttft)
        check_positive("tpot", self.tpot)
        check_range("percentile", self.percentile, 1, 100)

    def limits_s(self) -> dict[str, float]:
        return {name: s for name, s in (("ttft", self.ttft), ("tpot", self.tpot)) if s}

    def allowed_misses(self, requests: int) -> int:
        return math.floor(requests * (100 - self.percentile) / 100 + 1e-9)


@dataclass(frozen=True)
class Scenario:
    model: str
    deployment: Deployment
    traffic: Traffic
    targets: Targets = field(default_factory=Targets)
    seed: int = 0
    cautious: bool = False
    calibration: str | None = None
    price: Price | None = None

    def __post_init__(self) -> None:
        check_range("seed", self.seed, 0, 2**63 - 1)

    def to_toml(self, record: Mapping[str, Any]) -> str:
        """Its paths count from the working folder, so save it with `write_scenario`.

        `record` says what made the file, and is never read back.
        """
        import tomli_w

        document: dict[str, Any] = {
            "format": SCENARIO_FORMAT,
            **asdict(self),
            "record": dict(record),
        }
        document["targets"] |= {k: f"{s * 1e3:.12g}ms" for k, s in self.targets.limits_s().items()}
        del document["deployment"]["mechanisms"], document["traffic"]["sharing"]
        document |= {name: given for name, group in groups(self) if (given := group.given())}
        for tier, key, value in document.get("placement", {}).pop("tiers", ()):
            document.setdefault("tiers", {}).setdefault(tier, {})[key] = value
        document["record"] = document.pop("record")
        return tomli_w.dumps(_without_none(document))


def _without_none(table: Mapping[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in table.items() if value is not None}
    return {k: _without_none(v) if isinstance(v, dict) else v for k, v in given.items()}


_PARTS = {"deployment": Deployment, "traffic": Traffic, "targets": Targets}
_SECTIONS = (*_PARTS, "sharing", *(each.name for each in fields(Mechanisms)))
_FLEET_SECTIONS = ("day", "scaling", "racks", "failures", "tenancy")
# An option replaces the keys of a file that it could not stand beside.
_LENGTHS = ("input_tokens", "output_tokens", "length_spread", "length_cv")
_DISPLACES = {
    "trace": ("workload", "burstiness", "requests", "warm_up", "turns", "conversations", *_LENGTHS),
    "workload": ("trace", "trace_columns", *_LENGTHS),
    "input_tokens": ("trace", "trace_columns", "workload"),
    "rate": ("concurrency",),
    "concurrency": ("rate", "burstiness"),
}
# And one that turns a mechanism off, those that only refine it.
_REFINEMENTS = {
    ("prefill_replicas", 0): tuple(declared_options(DisaggConfig)),
    ("draft_tokens", 0): ("acceptance", "draft_model", "draft_layers"),
    ("samples", 1): ("cut_after_tokens", "cut_when_full"),
    ("adapters", 0): ("adapter_skew", "adapter_rank", "delta_dtype"),
    ("prefix_caching", False): ("kv_offload_gib", "eviction"),
}


def scenario_from_options(options: Mapping[str, Any]) -> Scenario:
    return scenario_from_values(parse_options(options))


def scenario_from_values(values: dict[str, Any]) -> Scenario:
    return build(Scenario, values | {name: build(kind, values) for name, kind in _PARTS.items()})


def read_scenario(path: StrPath, overrides: Mapping[str, Any]) -> Scenario:
    """Paths in the file count from its folder."""
    document = read_toml(path)
    with error_context(path):
        check_format(document, SCENARIO_FORMAT)
        if command_for(document) == "fleet":
            raise InputError("describes a fleet. Run it with `roofcast fleet`.")
        values = serving_values(document, folder_of(path))
        if "model" not in values:
            raise InputError('has no model. Add a line like model = "llama-3.1-8b" at the top.')
        return scenario_from_values(overridden(values, parse_options(overrides)))


def overridden(values: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    kept = dict(values)
    if "gpu" in given and load_device(given["gpu"]) != load_device(kept.get("gpu", given["gpu"])):
        kept.pop("price", None)
    for key, value in given.items():
        refinements = (keys for off, keys in _REFINEMENTS.items() if off == (key, value))
        for displaced in (*_DISPLACES.get(key, ()), *next(refinements, ())):
            kept.pop(displaced, None)
    return {**kept, **given}


def flattened(
    document: Mapping[str, Any], keys: Collection[str], sections: Collection[str]
) -> dict[str, Any]:
    """Sections only group keys for the reader, so a key may stand in any of them."""
    check_keys(document, [*keys, *sections, "format", "record", "study"])
    require_units(document)
    values = {key: value for key, value in document.items() if key in keys}
    for name in sections:
        if not isinstance(section := document.get(name, {}), dict):
            raise InputError(f"{name} is not a section. Start it with a line [{name}].")
        check_keys(section, keys)
        if twice := values.keys() & section.keys():
            raise InputError(f"{min(twice)} is given twice. Keep one.")
        values |= section
    return values


def command_for(document: Mapping[str, Any]) -> str:
    if document.keys() & {*_FLEET_SECTIONS, *FLEET_OPTIONS, "services", "jobs"}:
        return "fleet"
    is_training = document.keys() & {"training", "seq_len", "global_batch"}
    return "train" if is_training else "simulate"


def serving_values(
    document: Mapping[str, Any], folder: Path, keys: Iterable[str] = ()
) -> dict[str, Any]:
    """Parsed. `keys` are those of a fleet, if it is one."""
    if "training" in document:
        raise InputError("describes training. Run it with `roofcast train`.")
    values = flattened(document, [*SERVING_OPTIONS, "price", *keys], _SECTIONS + _FLEET_SECTIONS)
    if not isinstance(price := values.pop("price", {}), dict):
        raise InputError("price is not a section. Start it with a line [price].")
    if price:
        check_keys(price, [f.name for f in fields(Price)])
        values["price"] = validate(Price, price | {"date": str(price.get("date", "undated"))})
    return parse_options(rebase_paths(values, folder))
