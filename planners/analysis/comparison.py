"""A real run beside the prediction for its scenario, and why they may differ."""

import shlex
from dataclasses import dataclass, replace

import numpy as np

from ...estimators.serving.confidence import ServingConfidence
from ...estimators.serving.memory import logged_tokens, require_pool, server_memory
from ...fitting.rows.serving import read_workload
from ...models.base.errors import InputError, flag
from ...models.base.units import GIB
from ...models.checkpoints.catalogue import load_model
from ...models.files import StrPath
from ...models.records.calibration import Calibration, load_calibration
from ...models.records.results import Record, Result, make_record
from ...models.scenarios.serving import Scenario
from ...models.serving.deployment import resolve
from ...models.serving.engine_config import EngineConfig
from ...models.traffic.workloads import Traffic, build_workload
from ...profilers.logs import formats
from ...profilers.logs.importers import rows_from_dicts
from ...profilers.logs.server_logs import read_latencies_s
from ...sim.metrics.results import LATENCY_KEYS, Simulation, distribution
from ...sim.metrics.summary import run_scenario

_MEMORY_TOLERANCE = 0.05
_RANKS = ("mean", "p50", "p90", "p99")
_CONDITIONS = (
    "gpu",
    "tp",
    "pp",
    "ep",
    "weight_dtype",
    "kv_dtype",
    "max_num_seqs",
    "max_batched_tokens",
)
_PREFIX_HITS = (
    "First tokens come early: prompts probably hit the prefix cache. State what they share with "
    "shared_prefix_tokens in the scenario, or run again with --no-enable-prefix-caching."
)
_SLOW_STEPS = {
    "host": "the host's CPU is slower than usual, or CUDA graphs are off",
    "launch": "CUDA graphs are off, or this version fuses fewer kernels",
    "link": "the GPUs are wired less well than assumed; check `nvidia-smi topo -m`",
    "compute": "the GPU is throttled, or this version has a slow kernel for this type",
    "memory": "weights or cache are in a wider type than the scenario says, or a kernel is slow",
}


@dataclass(frozen=True)
class Figure:
    name: str
    measured: float
    predicted: float
    low: float
    high: float
    verdict: str  # below, inside or above the interval


@dataclass(frozen=True)
class Comparison(Result):
    """`docs/profiling.md` explains the fields."""

    figures: list[Figure]
    agrees: bool
    causes: list[str]
    calibrate_command: str | None
    warnings: list[str]
    record: Record


def _figure(name: str, measured: float, predicted: float, *reach: float) -> Figure:
    low, high = min(predicted, *reach), max(predicted, *reach)
    verdict = "below" if measured < low else "above" if measured > high else "inside"
    return Figure(name, measured, predicted, low, high, verdict)


def compare_run(
    scenario: Scenario, path: StrPath, replicas: int | None, columns: str | None
) -> Comparison:
    """The run's own traffic, on the scenario's deployment, at the middle estimate."""
    kind = formats.REQUEST_LOG if columns else formats.recognise(path)
    calibration = load_calibration(scenario.calibration)
    server, deployment = (
        resolve(load_model(scenario.model), scenario.deployment),
        scenario.deployment,
    )
    if kind == formats.VLLM_STARTUP:
        return _compare_memory(server, calibration, formats.VLLM_STARTUP.read(path).rows[0])
    if kind == formats.VLLM_BENCH:
        _, rows, notes = formats.VLLM_BENCH.read(path)
        if not rows:
            raise InputError(f"{path}: holds no finished run. {' '.join(notes)}")
        notes += ["Of several runs, this is the last."] * (len(rows) > 1)
        workload = read_workload(rows_from_dicts(path, rows)[-1], scenario.traffic.sharing)
        measured = {
            k.removeprefix("measured_"): v for k, v in rows[-1].items() if k.startswith("measured_")
        }
        if deployment.prefill:  # such pools are benchmarked together
            replicas = replicas or deployment.replicas - deployment.spare
        if not replicas and deployment.replicas > 1:
            notes.append("The benchmark is taken to be of one replica; --replicas says otherwise.")
        replicas = replicas or 1
    elif kind == formats.REQUEST_LOG:
        sharing = replace(scenario.traffic.sharing, turns=None, conversations=None)
        workload = build_workload(Traffic(str(path), columns, sharing=sharing))
        notes, measured = [], {}
        for name, values_s in read_latencies_s(path, columns).items():
            found = distribution(values_s * LATENCY_KEYS[name][1], 99)
            measured |= {_key(name, rank): found[rank] for rank in _RANKS}
    else:
        raise InputError(
            f"{path}: is not a result of `vllm bench serve`, vLLM's start-up log, or a CSV of "
            "arrived_at, input_tokens, output_tokens, measured_ttft_ms and measured_e2e_s. "
            "Give one, or name your log's columns with --trace-columns."
        )
    running = replace(
        deployment, spare=0, replicas=replicas or deployment.replicas - deployment.spare
    )
    run = run_scenario(
        replace(scenario, deployment=running, cautious=False), workload, interval=True
    )
    figures = _latencies(run, measured, ServingConfidence(server, calibration))
    agrees = all(figure.verdict == "inside" for figure in figures)
    causes = _causes(figures, run)
    can_fit = running.replicas == 1 and not running.prefill and _PREFIX_HITS not in causes
    command = _calibrate_command(scenario, server, path) if can_fit and not columns else None
    return Comparison(figures, agrees, causes, command, notes + run.warnings, run.record)


def _key(name: str, rank: str) -> str:
    """As in a measurement table: ttft_ms is the mean, and ttft_p99_ms a percentile."""
    return LATENCY_KEYS[name][0].replace("_", "_" if rank == "mean" else f"_{rank}_")


def _latencies(
    run: Simulation, measured: dict[str, float | None], sure: ServingConfidence
) -> list[Figure]:
    """An interval spans the figure's own, and the runs at both ends of the step costs'."""
    figures = []
    for name, (field, _) in LATENCY_KEYS.items():
        for rank in _RANKS:
            real, predicted = measured.get(_key(name, rank)), getattr(run, field)[rank]
            if real and predicted:
                ends = [end or predicted for end in (run.intervals or {})[field][rank]]
                own = np.multiply(predicted, sure.spread(name)).tolist()
                figures.append(_figure(_key(name, rank), real, predicted, *own, *ends))
    if real := measured.get("output_tokens_per_s"):
        own = np.multiply(run.output_tokens_per_s, sure.spread("throughput")).tolist()
        figures.append(_figure("output_tokens_per_s", real, run.output_tokens_per_s, *own))
    return figures


def _causes(figures: list[Figure], run: Simulation) -> list[str]:
    verdicts = {figure.name: figure.verdict for figure in figures}
    ratios = {figure.name: figure.measured / figure.predicted for figure in figures}
    ttft, tpot, causes = verdicts.get("ttft_ms"), verdicts.get("tpot_ms"), []
    if ratios.get("ttft_ms", 1) < 2 / 3 * ratios.get("tpot_ms", 1) or ttft == "below":
        causes.append(_PREFIX_HITS)
    if tpot == "above":
        largest = max(run.time_shares, key=run.time_shares.__getitem__)
        causes.append(f"Steps are slow. Probably {_SLOW_STEPS[largest]}.")
    elif tpot == "below" and not causes:
        causes.append("Steps are fast. Probably the server speculates, or uses a narrower type.")
    if ttft == "above" and tpot != "above":
        causes.append(
            "Requests wait, though steps keep pace. Probably the server's batch limits or KV pool "
            "are smaller than the scenario's, or its front end or the client is saturated."
        )
    elif verdicts.get("ttft_p99_ms") == "above" and ttft != "above":
        causes.append("Only the slowest first tokens are late. Probably the server was cold.")
    return causes


def _compare_memory(
    server: EngineConfig, calibration: Calibration, logged: dict[str, float]
) -> Comparison:
    pool = require_pool(server, calibration)
    predicted = {
        "weights_gib": server_memory(server, calibration).weights / GIB,
        "kv_pool_gib": pool.size_bytes / GIB,
        "kv_pool_tokens": logged_tokens(server, pool),
    }
    notes = []
    is_uncounted = server.architecture.window and not server.engine.counts_requests
    if is_uncounted and logged.pop("kv_pool_tokens", None):
        notes.append(
            "The logged tokens are left out: vLLM's count gives windowed layers no credit."
        )
    figures = [
        _figure(
            name,
            real,
            predicted[name],
            *(predicted[name] * (1 + side * _MEMORY_TOLERANCE) for side in (-1, 1)),
        )
        for name, real in logged.items()
    ]
    reasons = {
        "weights_gib": "The weights differ: check weight_dtype and tp.",
        "kv_pool_gib": "The pool differs: check memory_fraction, and other processes' memory.",
        "kv_pool_tokens": "The pool's tokens differ: check kv_dtype, or set kv_cache_tokens.",
    }
    causes = [reasons[figure.name] for figure in figures if figure.verdict != "inside"][:1]
    return Comparison(
        figures, not causes, causes, None, notes, make_record(calibration, server.engine)
    )


def _calibrate_command(scenario: Scenario, server: EngineConfig, path: StrPath) -> str:
    options = {key: getattr(scenario.deployment, key) for key in _CONDITIONS}
    options |= {
        "model": scenario.model,
        "engine": server.engine.name,
        "engine_version": server.engine.version,
    }
    options |= {"calibration": scenario.calibration, "out": "calibration.json"}
    given = [
        word
        for key, value in options.items()
        if value not in (None, 1)
        for word in (flag(key), str(value))
    ]
    return shlex.join(["roofcast", "calibrate", str(path), *given])
