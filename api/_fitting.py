"""Predicting measured runs, comparing with them, and fitting the calibration to them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Unpack

import roofcast
from roofcast._command import (
    CalibrationFile,
    Configs,
    MetricsWindow,
    Prices,
    Selector,
    command,
    command_text,
    configured,
    listed,
)
from roofcast._option_types import CalibrateOptions, CompareOptions
from roofcast.models.base.errors import InputError, flag
from roofcast.models.base.settings import Option, declared_options
from roofcast.models.files import StrPath, check_writable
from roofcast.models.metrics.options import METRICS_OPTIONS
from roofcast.models.records.calibration import load_calibration
from roofcast.models.records.measurements import misspelt_columns
from roofcast.models.records.results import make_record
from roofcast.models.scenarios.examples import scenario_path
from roofcast.models.scenarios.options import parse_options
from roofcast.models.scenarios.serving import SERVING_OPTIONS, Targets, overridden
from roofcast.models.scenarios.traced_batch import TracedBatch
from roofcast.models.scenarios.training import (
    TRAINING_OPTIONS,
    as_arguments,
    parse_training_options,
    read_training_scenario,
)
from roofcast.models.serving.deployment import Deployment
from roofcast.models.training.cluster import Cluster
from roofcast.models.training.job import Training
from roofcast.reports.progress import progress_bar

if TYPE_CHECKING:
    from roofcast.profilers.benchmarked import Benchmarked
    from roofcast.profilers.traces.gpu_trace import GpuTrace

_COLUMN_OPTIONS = {key: each for key, each in declared_options(Deployment).items() if each.help}
_TRACED_BATCH = declared_options(TracedBatch)
_OF_A_JOB = {*as_arguments(declared_options(Training, Cluster)), "gpus", "accumulation_steps"}
_TRAINING_ONLY = _OF_A_JOB - _COLUMN_OPTIONS.keys()
_TRACE_ONLY = _TRAINING_ONLY | _TRACED_BATCH.keys()
_CALIBRATE_OPTIONS = (
    _COLUMN_OPTIONS
    | _TRACED_BATCH
    | {
        key: option._replace(panel="A traced training job")
        for key, option in TRAINING_OPTIONS.items()
        if key in _TRAINING_ONLY
    }
)
_Out = Annotated[StrPath, Option("FILE", "Where to write the calibration.")]
_LOAD = {
    "rate": SERVING_OPTIONS["rate"]._replace(help="The load on scrapes, if they do not tell."),
    "concurrency": SERVING_OPTIONS["concurrency"]._replace(help="The same, as a count of clients."),
    **{key: SERVING_OPTIONS[key] for key in ("trace_columns", "peak_ratio")},
    **METRICS_OPTIONS,
}
_COMPARE_OPTIONS = {
    **{key: SERVING_OPTIONS[key] for key in ("model", "confidence", "calibration")},
    **declared_options(Targets, Deployment),
    **_LOAD,
    "replicas": SERVING_OPTIONS["replicas"]._replace(
        help="How many replicas a benchmark drove, or with metrics how many the service has."
    ),
}
_FITTED = "calibration.json"


@command()
def predict(
    kind: Annotated[str, Option("KIND", "kernels, serving, training or memory.")],
    cases: Annotated[StrPath, Option("CASES", "A CSV table, with one case in each row.")],
    *,
    calibration: CalibrationFile = None,
) -> "list[roofcast._types.Answer]":
    """Many cases at once: a row of figures and 90% intervals for each row of a table.

    A row that cannot be answered has its cause in the column `error`. A misspelt column gives a
    warning.
    """
    from roofcast.fitting.commands.predict import predict_table

    with progress_bar() as progress:
        return predict_table(kind, cases, load_calibration(calibration), progress)


@command(
    _COMPARE_OPTIONS, common=("config", "model", "gpu", "ttft", "tpot", "replicas", "calibration")
)
def compare(
    scenario: Annotated[
        StrPath | Sequence[StrPath] | None,
        Option("[SCENARIO.toml]", "The deployment that was run, unless --config or options say."),
    ] = None,
    result: Annotated[
        StrPath | Sequence[StrPath],
        Option(
            "RESULT...",
            "Benchmarks' results or their folder, a server's metrics or their URL, a log of "
            "requests, or a start-up log.",
            is_repeated=True,
        ),
    ] = (),
    *,
    config: Configs = (),
    prices: Prices = None,
    **options: Unpack[CompareOptions],
) -> "roofcast._types.Comparison":
    """A real run beside its prediction, and whether a running service has the right size.

    Given a service's metrics, it also says how much headroom is left and, with --ttft and --tpot,
    which count or flags would meet those targets for less.
    """
    from roofcast.planners.comparison.arguments import scenario_values, sort_arguments
    from roofcast.planners.comparison.compare import compare_runs

    typed: dict[str, Any] = dict(options)
    scenario_file, sources = sort_arguments([*listed(scenario or ()), *listed(result)], typed)
    given, read = configured("compare", config, typed, needs_model=False)
    values = overridden(scenario_values(scenario_file, _LOAD), parse_options(given))
    served_by = values["replicas"] if "replicas" in typed else None
    is_whole = bool(read and "replicas" in read.read)  # A manifest's replicas share one address.
    with progress_bar() as progress:
        found = compare_runs(sources, values, served_by, is_whole, prices, progress)
    if found._fit_options is not None:
        asked = typed | found._fit_options | {"config": listed(config) or None, "out": _FITTED}
        asked["files"] = [*filter(None, [scenario_file]), *sources]
        found = replace(found, calibrate_command=command_text(calibrate, asked))
        if sizing := found.sizing:
            asked = sizing._plan_options | {"prices": prices, "calibration": _FITTED}
            plan_command = command_text(roofcast.plan, asked) if sizing.targets_ms else None
            found = replace(found, sizing=replace(sizing, plan_command=plan_command))
    return replace(found, config=read)


@command(_CALIBRATE_OPTIONS, common=("out", "config", "calibration", "model", "gpu"))
def calibrate(
    files: Annotated[
        StrPath | Sequence[StrPath],
        Option(
            "FILE...",
            "Measurement tables; or benchmark tools' output, a server's metrics or PyTorch "
            "traces, and the scenario that they ran.",
            is_repeated=True,
        ),
    ],
    *,
    out: _Out,
    config: Configs = (),
    calibration: CalibrationFile = None,
    model: Annotated[StrPath | None, Option("MODEL", "The model that a tool measured.")] = None,
    replicas: Annotated[
        int | None,
        SERVING_OPTIONS["replicas"]._replace(help="How many replicas served the runs. Default: 1."),
    ] = None,
    op: Annotated[str | None, Option("NAME", "The collective, if nccl-tests omits it.")] = None,
    window: MetricsWindow = None,
    selector: Selector = None,
    rate: Annotated[
        str | float | None,
        SERVING_OPTIONS["rate"]._replace(help="The requests a second between saved scrapes."),
    ] = None,
    concurrency: Annotated[
        int | None,
        SERVING_OPTIONS["concurrency"]._replace(help="The number of clients between scrapes."),
    ] = None,
    **options: Unpack[CalibrateOptions],
) -> "roofcast._types.Calibrated":
    """Move the estimates towards your own measurements, and narrow them. Three runs are enough.

    A benchmark's output does not say what it ran on. Give the scenario that `plan` saved among the
    files, or --config, or --model, --gpu and the deployment's options, which override both. It
    starts from --calibration, or else from the scenario's or the shipped one.

    With a model, a trace of serving or training steps moves each kind of kernel and the host.
    """
    from roofcast.fitting.commands.calibrate import (
        Calibrated,
        Calibrating,
        calibrate_on_tables,
        traced_errors,
    )
    from roofcast.fitting.commands.calibrate_traces import calibrate_on_traces
    from roofcast.models.metrics.sources import is_metrics
    from roofcast.planners.comparison.arguments import take_model
    from roofcast.profilers.importers import import_measurements, take_traces

    own = {"model": model, **options, "replicas": replicas, "op": op}
    take_model(paths := listed(files), own)
    given, read = configured("calibrate", config, own, needs_model=False)
    conditions = {
        key: int(value) if isinstance(value, bool) else value
        for key, value in parse_options(given).items()
    }
    load = {"window": window, "selector": selector, "rate": rate, "concurrency": concurrency}
    load = {key: value for key, value in load.items() if value is not None}
    if rate and concurrency:
        raise InputError("--rate and --concurrency do not go together. Drop one.")
    check_writable(out)
    if any(Path(path).resolve() == Path(out).resolve() for path in paths):
        raise InputError(f"--out {out} is one of the measurement tables. Name another file.")
    scenarios = list(filter(None, map(scenario_path, paths)))
    measured = [path for path in paths if not scenario_path(path)]
    if len(scenarios) > 1:
        raise InputError(f"{scenarios[1]} is a second scenario. Calibrate one at a time.")
    if scenarios and not measured:
        raise InputError(f"{scenarios[0]} is only a scenario. Add the results of its benchmarks.")
    if read and not replicas and any(map(is_metrics, measured)):
        conditions.pop("replicas", None)  # Metrics tell how many replicas they are of.
    traces, others = take_traces(measured) if scenarios or "model" in given else ([], measured)
    scenario, described = _described(scenarios, given, conditions, traces)
    start = load_calibration(calibration or described.get("calibration"))
    fitted = Calibrating(start, [], [], [])
    notes: list[str] = []
    if others:
        columns = {key: value for key, value in conditions.items() if key not in _TRACE_ONLY}
        tables, notes = import_measurements(others, columns, scenario, load, bool(traces))
        with progress_bar() as progress:
            fitted = calibrate_on_tables(start, tables, progress)
        notes += misspelt_columns(row for rows in tables.values() for row in rows)
    traced = calibrate_on_traces(fitted.calibration, traces, described)
    traced.calibration.save(out)
    return Calibrated(
        str(out),
        fitted.errors + traced_errors(traced),
        fitted.intervals + traced.intervals,
        notes + fitted.warnings + traced.warnings,
        make_record(load_calibration(out)),
        traced.parts,
        config=read,
    )


def _described(
    scenarios: Sequence[StrPath],
    given: dict[str, Any],
    conditions: dict[str, Any],
    traces: "Sequence[GpuTrace]",
) -> "tuple[Benchmarked | None, dict[str, Any]]":
    """Return any serving scenario, and the parsed options of what the traces ran."""
    from roofcast.fitting.traces.steps import is_training
    from roofcast.profilers.benchmarked import Benchmarked

    trains = any(map(is_training, traces))
    unused = _TRACED_BATCH.keys() if trains else _TRAINING_ONLY if traces else _TRACE_ONLY
    if stray := given.keys() & unused:
        kind = "an engine" if min(stray) in _TRACED_BATCH else "training"
        raise InputError(f"{flag(min(stray))} describes a trace of {kind}, with --model. Drop it.")
    if trains and scenarios:
        return None, read_training_scenario(scenarios[0], given)
    if trains:
        return None, parse_training_options(given)
    if not scenarios:
        return None, parse_options(given)
    scenario = Benchmarked.read(scenarios[0], conditions.get("replicas"))
    if traces and not (scenario.model or "model" in given):
        raise InputError(f"{scenarios[0]} names no model. Add --model.")
    stated: dict[str, Any] = {"model": scenario.model, "calibration": scenario.calibration}
    stated |= scenario.deployment.given() | {"tp": scenario.deployment.tp}
    return scenario, stated | parse_options(given)


@command()
def refit(
    folder: Annotated[StrPath, Option("DIR", "A folder of measurement tables.")],
    *,
    out: _Out,
    without: Annotated[
        str | Sequence[str],
        Option("TABLE.COLUMN=A,B", "Leave out the rows that match. Repeat it.", is_repeated=True),
    ] = (),
) -> "roofcast._types.Refit":
    """Fit every constant afresh, from a folder of measurement tables."""
    from roofcast.fitting.commands.refit import Refit, refit_folder

    check_writable(out)
    rules = listed(without)
    with progress_bar() as progress:
        calibration, rows, skipped = refit_folder(folder, rules, progress)
    calibration.save(out)
    return Refit(str(out), rows, rules, skipped, make_record(load_calibration(out)))
