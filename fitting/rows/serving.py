"""A row of a serving table as the deployment and the traffic that it describes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ...estimators.serving.memory import (
    CUDA_CONTEXT_BYTES,
    KvPool,
    kv_pool,
    require_pool,
    server_memory,
)
from ...models.base.errors import InputError
from ...models.base.settings import build, declared_options
from ...models.files.csv_tables import Row
from ...models.llm.architecture import Architecture
from ...models.records.calibration import Calibration
from ...models.scenarios.options import parse_options
from ...models.serving.deployment import Deployment, resolve
from ...models.serving.engine_config import EngineConfig
from ...models.serving.engines import DEFAULT_ENGINE, UNKNOWN_VERSION, engine_name, version_key
from ...models.serving.mechanisms import Mechanisms
from ...models.serving.placement import OFFLOADS
from ...models.traffic.sharing import Sharing
from ...models.traffic.workloads import Traffic, Workload, build_workload
from ...sim.serving.design import Design, make_design

LOADS = ("static", "concurrency", "rate", "offline")
ASSUMED_INPUT_TOKENS = 256  # where a row does not say: a short chat prompt
_DATASET_LENGTH_CVS = {"sharegpt": 0.9}  # the deviation of lengths, over their mean
_USUAL_FRACTION = 0.9
_REQUESTS_PER_CLIENT = 3
_USUAL_OPEN_REQUESTS = 1000
_FEWEST_WAVES, _FEWEST_REQUESTS = 4, 3000  # that are replayed of a closed loop
_COUNTS = ("tp", "pp", "ep", "replicas", "max_num_seqs", "max_batched_tokens", "kv_cache_tokens")
_NUMBERS = ("memory_fraction", "power_limit_w", "clock_mhz")

ModelLoader = Callable[[str], Architecture]


@dataclass(frozen=True)
class ServingCase:
    server: EngineConfig
    deployment: Deployment
    workload: Workload
    load: str
    length_assumed: bool
    requests: int  # of the real run, of which the workload may be the first

    def design(self, calibration: Calibration, slowdown: float = 1.0) -> Design:
        return make_design(self.deployment, self.server, calibration, slowdown, pool_of=_pool)


def _pool(server: EngineConfig, calibration: Calibration, replicas: int) -> KvPool:
    """Where the engine's defaults leave no room, whoever ran the row raised its fraction."""
    pool = kv_pool(server, calibration, replicas)
    needed_bytes = pool.sequence_bytes(server.context) * server.parallel.pp
    gpu_share = server.mechanisms.placement.kv_gpu_share(server.architecture, server.parallel)
    memory = server_memory(server, calibration)
    room_bytes = server.device.memory_bytes - CUDA_CONTEXT_BYTES - memory.weights - memory.tables
    if server.engine.pool == "none":  # nothing is set aside, and the batch is known to have run
        batch_bytes = needed_bytes * server.limits.max_num_seqs
        needed_bytes = max(needed_bytes, min(batch_bytes, room_bytes / gpu_share))
    if pool.size_bytes < needed_bytes <= room_bytes / gpu_share:
        usual_bytes = _USUAL_FRACTION * server.device.memory_bytes - sum(memory)
        return kv_pool(server, calibration, replicas, max(needed_bytes * gpu_share, usual_bytes))
    return require_pool(server, calibration, server.context * server.parallel.pp, replicas)


def read_design(row: Row, description: type) -> dict[str, Any]:
    """The row's cells that are settings of this description."""
    readers: dict[str | None, Callable[[str], object]] = {
        None: lambda key: row.number(key) != 0,
        **dict.fromkeys(("NAME", "MODEL", "LIST", "PARTS", "SIZE"), row.text),
    }
    return {
        key: readers.get(setting.metavar, row.number)(key)
        for key, setting in declared_options(description).items()
        if setting.help and row.text(key)
    }


def read_deployment(row: Row) -> dict[str, Any]:
    """Its options, but for the context and the limits that its traffic implies."""
    engine, version = row.text("engine") or DEFAULT_ENGINE, row.text("engine_version") or ""
    known = engine_name(engine)
    options = {
        **{key: row.count(key) for key in _COUNTS},
        **{
            key: row.text(key) for key in ("gpu", "weight_dtype", "kv_dtype", "attention", "router")
        },
        **{key: row.number(key) for key in _NUMBERS},
        **read_design(row, Mechanisms),
        "cuda_graphs": row.number("cuda_graphs") != 0,
        "engine": known,
        "engine_version": version if known and version_key(version) else UNKNOWN_VERSION,
    }
    if options["tp"] is None and (gpus := row.count("gpus")):
        options["tp"] = gpus // ((row.count("pp") or 1) * (row.count("replicas") or 1))
    if "prefill_tp" in options:
        options.setdefault("prefill_replicas", 1)
    return options


def read_case(row: Row, models: ModelLoader) -> ServingCase:
    if not (model := row.text("model")):
        raise InputError("model is empty. Fill it in.")
    architecture, load = models(model), _load(row)
    whole = read_workload(row)
    workload, options = _shortened(whole), read_deployment(row)
    options["context"] = int(workload.total_tokens.max())
    has_implied_seats = load == "static" and options["max_num_seqs"] is None
    if has_implied_seats:
        options["max_num_seqs"] = min(
            len(workload) * options.get("samples", 1), row.count("max_batched_tokens") or 2**16
        )
    options["router"] = options["router"] or _usual_router(options, workload)

    def resolved() -> tuple[EngineConfig, Deployment]:
        deployment = build(Deployment, parse_options(options))
        has_adapters = workload.traits.adapters is not None
        is_offline = load in ("static", "offline")
        return resolve(architecture, deployment, is_offline, None, has_adapters), deployment

    server, deployment = resolved()
    # A row about offload that is silent on weights which exceed the GPU had them offloaded.
    is_silent = options.keys().isdisjoint(OFFLOADS[:4]) and "kv_offload_share" in options
    if is_silent and server.weights_bytes > _USUAL_FRACTION * server.device.memory_bytes:
        options["weights_offload_share"] = 1
        server, deployment = resolved()
    if has_implied_seats:  # nobody passed that flag, so what follows from it keeps its default
        server = replace(server, given_num_seqs=None)
    if not options["engine"]:
        server = replace(server, engine=replace(server.engine, name=row.text("engine") or ""))
    return ServingCase(
        server, deployment, workload, load, not row.number("input_tokens"), len(whole)
    )


def _usual_router(options: dict[str, Any], workload: Workload) -> str | None:
    """Whoever shares prefixes over replicas routes by them. The proxies of separate pools take
    their workers in turn."""
    if options.get("prefill_replicas"):
        return "round_robin"
    return "prefix_aware" if workload.traits.blocks else None


def _shortened(workload: Workload) -> Workload:
    """A long closed loop soon repeats itself, so its first waves stand for it."""
    if not workload.concurrency or workload.is_steady:
        return workload
    waves = max(_FEWEST_WAVES, -(-_FEWEST_REQUESTS // workload.concurrency))
    return workload.excerpt(0, waves * workload.concurrency)


def _load(row: Row) -> str:
    needs = {"concurrency": "concurrency", "rate": "request_rate_per_s", "offline": "requests"}
    load = (
        row.text("load") or next((k for k, c in needs.items() if row.number(c)), "static")
    ).lower()
    if load not in LOADS:
        raise InputError(f"load is {load[:40]!r}. Use one of: {', '.join(LOADS)}.")
    if load in needs and row.number(needs[load]) is None:
        raise InputError(f"load {load} needs {needs[load]}. Fill it in.")
    return load


def _length_cv(row: Row) -> float | None:
    """The row's own, or else that of its data set, unless it states a uniform spread."""
    stated = row.number("length_cv")
    if stated is not None or row.number("length_spread") is not None:
        return stated
    return _DATASET_LENGTH_CVS.get((row.text("dataset") or "").lower())


def read_workload(row: Row, sharing: Sharing | None = None) -> Workload:
    load = _load(row)
    inputs, outputs = row.number("input_tokens"), row.number("output_tokens")
    if outputs is None:
        raise InputError("output_tokens is empty. Fill it in.")
    inputs = ASSUMED_INPUT_TOKENS if inputs is None else inputs
    spread, requests, clients = (
        row.number("length_spread"),
        row.count("requests"),
        row.count("concurrency"),
    )
    sharing = sharing or build(Sharing, parse_options(read_design(row, Sharing)))
    if not sharing.shared_prefix_tokens:
        sharing = replace(sharing, prefix_groups=None)
    steady = requests is None  # a run of unstated length is taken to be long
    if load == "static":
        requests = clients if clients is not None else requests or 1
    elif requests is None and load == "concurrency":
        requests = (clients or 1) * max(_REQUESTS_PER_CLIENT, 200 // (clients or 1))
    traffic = Traffic(
        input_tokens=inputs,
        output_tokens=outputs,
        length_spread=spread,
        length_cv=_length_cv(row),
        rate=row.number("request_rate_per_s") if load == "rate" else None,
        concurrency=clients if load == "concurrency" else None,
        requests=_USUAL_OPEN_REQUESTS if requests is None else requests,
        sharing=sharing,
    )
    workload = build_workload(traffic, steady=steady)
    if load == "concurrency" and (ramp_per_s := row.number("request_rate_per_s")):
        return workload.ramped(ramp_per_s)
    return workload
