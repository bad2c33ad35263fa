"""The flat names that the command line, the API and scenario files share, read into base units."""

from collections.abc import Collection, Mapping
from typing import Any

from ..base import units
from ..base.errors import InputError
from ..base.settings import Parser, declared_options, policy, switch, text, word
from ..base.validation import check_keys
from ..hardware.edits import Hardware
from ..serving.mechanisms import Mechanisms
from ..traffic.request_logs import parse_trace_columns
from ..traffic.sharing import Sharing
from ..training.campaign import Campaign
from ..training.cluster import Cluster
from ..training.job import Training
from .fleet_options import (
    AdmissionConfig,
    AutoscaleConfig,
    FailureConfig,
    LoadProfile,
    RackConfig,
    TenancyConfig,
)

DESIGN_SETTINGS = declared_options(Sharing) | declared_options(Mechanisms)
SERVING_OPTIONS: dict[str, Parser] = {
    **dict.fromkeys(("model", "gpu", "trace", "calibration", "engine", "engine_version"), text),
    **dict.fromkeys(("workload", "attention", "weight_dtype", "kv_dtype"), word),
    **dict.fromkeys(("tp", "pp", "ep", "replicas", "spare", "max_num_seqs"), units.count),
    **dict.fromkeys(("concurrency", "requests", "warm_up", "seed"), units.count),
    **dict.fromkeys(("context", "max_batched_tokens", "kv_cache_tokens"), units.tokens),
    "max_graph_tokens": units.tokens,
    **dict.fromkeys(("input_tokens", "output_tokens"), units.tokens),
    **dict.fromkeys(("memory_fraction", "length_spread", "length_cv"), units.number),
    **dict.fromkeys(("burstiness", "percentile"), units.number),
    **dict.fromkeys(("ttft", "tpot"), units.seconds),
    **dict.fromkeys(("cautious", "cuda_graphs", "text_only"), switch),
    "router": policy,
    "trace_columns": parse_trace_columns,
    "rate": units.per_second,
    "power_limit_w": units.watts,
    "clock_mhz": units.megahertz,
    **{key: setting.parse for key, setting in DESIGN_SETTINGS.items()},
}
TRAINING_GROUPS = (Training, Cluster, Campaign, Hardware)
TRAINING_SETTINGS = {
    key: own for kind in TRAINING_GROUPS for key, own in declared_options(kind).items()
}
_TRAINING_PARSERS: dict[str, Parser] = {
    "batch": units.count,
    "gpus": units.count,
    "train": word,
    **{key: setting.parse for key, setting in TRAINING_SETTINGS.items()},
}
FLEET_GROUPS = (
    LoadProfile,
    AutoscaleConfig,
    RackConfig,
    FailureConfig,
    TenancyConfig,
    AdmissionConfig,
)
FLEET_OPTIONS = {key: own for kind in FLEET_GROUPS for key, own in declared_options(kind).items()}
_PARSERS = SERVING_OPTIONS | _TRAINING_PARSERS | {k: own.parse for k, own in FLEET_OPTIONS.items()}
TIME_KEYS = {"at", "every", *(key for key, parse in _PARSERS.items() if parse is units.seconds)}


def require_units(table: Mapping[str, Any]) -> None:
    """Of a file's times, at any depth: `ttft = 200` may mean either unit."""
    for key, value in table.items():
        if key in TIME_KEYS and isinstance(value, int | float) and value:
            raise InputError(
                f'{key} = {value} has no unit. Write it like "{value}s" or "{value}ms".'
            )
        for inner in value if isinstance(value, list) else [value]:
            if isinstance(inner, dict) and key not in ("study", "record"):
                require_units(inner)


def parse_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The given options, in base units."""
    given = ((key, value) for key, value in options.items() if value is not None)
    return {key: _PARSERS[key](key, value) if key in _PARSERS else value for key, value in given}


def with_design(arguments: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """A function's arguments, with those that it gathered as `design` checked and among them."""
    named = {key: value for key, value in arguments.items() if key != "design"}
    check_keys(arguments["design"], [*known, *named])
    return {**named, **arguments["design"]}
