"""Measuring this machine, reading what other tools wrote, and bounding a list of operators."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Unpack

import roofcast
from roofcast._command import (
    CalibrationFile,
    GemmTile,
    Gpu,
    Report,
    command,
    is_module,
    listed,
    output_file,
)
from roofcast._option_types import InspectOptions
from roofcast.models.base.errors import InputError, check_positive, check_range
from roofcast.models.base.settings import Option, build, parse
from roofcast.models.base.units import count, number, seconds, tile
from roofcast.models.files import StrPath, check_writable
from roofcast.models.files.csv_tables import Table
from roofcast.models.hardware.devices import load_device
from roofcast.models.metrics.options import METRICS_OPTIONS, MetricsRange
from roofcast.models.records.calibration import load_calibration
from roofcast.models.replay.what_if import WHAT_IF_OPTIONS, WhatIf
from roofcast.models.scenarios.options import parse_options
from roofcast.models.scenarios.serving import SERVING_OPTIONS
from roofcast.profilers.live.sampler import Sampler, Samples
from roofcast.reports.progress import progress_bar


@command(
    {**WHAT_IF_OPTIONS, "trace_columns": SERVING_OPTIONS["trace_columns"], **METRICS_OPTIONS},
    common=("file", "gpu", "to_gpu", "top", "plot", "report", "calibration"),
)
def inspect(
    file: Annotated[
        StrPath | Sequence[StrPath],
        Option(
            "FILE...",
            "A run's traces, benchmarks' results, their folder, a log, or metrics or their URL.",
            is_repeated=True,
        ),
    ],
    *,
    gpu: Annotated[
        StrPath | None, Option("NAME", "The GPU that ran the trace, if the trace does not say.")
    ] = None,
    top: Annotated[
        int | None,
        Option(
            "N", "How many kernels and operators to list. Default: up to 10.", count, (1, 10_000)
        ),
    ] = None,
    columns: Annotated[
        str | Sequence[str], Option("A,B", "The columns of an nvidia-smi log that has no header.")
    ] = (),
    plot: Annotated[
        StrPath | None, output_file("Write a trace's diagnosis and roofline, as an image.")
    ] = None,
    timeline: Annotated[StrPath | None, output_file("Write a trace's replay for Perfetto.")] = None,
    calibration: CalibrationFile = None,
    report: Report = None,
    **options: Unpack[InspectOptions],
) -> "roofcast._types.Inspection":
    """What a profiler's trace, a log, a benchmark's result or a server's metrics show.

    The file's format is told from its content. A trace of PyTorch's profiler is replayed and
    diagnosed, after any what-ifs.
    """
    from roofcast.fitting.commands.inspect_sources import inspect_sources
    from roofcast.fitting.commands.inspection import inspect_file

    device = None if gpu is None else load_device(gpu)
    names = columns.split(",") if isinstance(columns, str) else columns
    what_if = build(WhatIf, parse(options, WHAT_IF_OPTIONS))
    values = parse_options({k: v for k, v in options.items() if k not in WHAT_IF_OPTIONS})
    length = top or 10
    constants = load_calibration(calibration)

    def diagnose(paths: Sequence[StrPath]) -> "roofcast._types.Inspection":
        from roofcast.planners.diagnosis.diagnose import diagnose_traces

        return diagnose_traces(paths, device, what_if, constants, length, not top)

    found = inspect_sources(
        listed(file),
        build(MetricsRange, values),
        values.get("trace_columns"),
        lambda path: inspect_file(path, device, constants, length, names),
        diagnose,
        what_if.given(),
    )
    if not (plot or timeline):
        return found
    from roofcast.planners.diagnosis.results import DiagnosedTrace

    if not (isinstance(found, DiagnosedTrace) and found.diagnosis.time_us):
        option = "--plot" if plot else "--timeline"
        raise InputError(
            f"{option} needs a trace of PyTorch's profiler in which work ran. Drop it."
        )
    if plot:
        from roofcast.reports.plots.replay import write_trace_plots

        write_trace_plots(plot, found)
    if timeline:
        found.save_timeline(timeline)
    return found


@command()
def bound(
    operators: Annotated[
        "StrPath | Sequence[Mapping[str, object]] | roofcast._types.Module",
        Option("FILE", "A table of kernels."),
    ],
    example_inputs: "roofcast._types.ExampleInputs | None" = None,
    *,
    gpu: Gpu,
    measured: Annotated[
        float | str | None, Option("TIME", "The measured time of the whole, like 3ms.")
    ] = None,
    baseline: Annotated[
        float | str | None, Option("TIME", "The time of the whole before your change.")
    ] = None,
    threshold: Annotated[
        float, Option("X", "Count the speed-ups above this factor. Default: 1.", number)
    ] = 1.0,
    gemm_tile: GemmTile = None,
    calibration: CalibrationFile = None,
) -> "roofcast._types.Bound":
    """The speed of light of a list of operators, fused and unfused, beside measured times.

    In Python, `operators` may also be a list of the table's rows as dicts, or a `torch.nn.Module`,
    whose forward pass on `example_inputs` is traced.
    """
    from roofcast.fitting.commands.bounds import (
        fused_traffic_bytes,
        read_listed_operator,
        speed_of_light,
        with_tile,
    )
    from roofcast.profilers.importers import rows_from_dicts

    times_us = (_microseconds("measured", measured), _microseconds("baseline", baseline))
    device = load_device(gpu)
    if is_module(operators, example_inputs):
        from roofcast.profilers.live.operators import trace_operators

        calls, traced_bytes = trace_operators(operators, example_inputs)
        cells = [dict(shape) | {"calls": n, "library": "torch"} for (shape, _), n in calls.items()]
        parsed = [
            read_listed_operator(row)._replace(bytes_moved=moved_bytes)
            for row, (_, moved_bytes) in zip(
                rows_from_dicts("the module", cells), calls, strict=True
            )
        ]
        outside_bytes = float(traced_bytes)
    else:
        is_file = isinstance(operators, str | os.PathLike)
        rows = Table(operators, ("op",)) if is_file else rows_from_dicts("operators", operators)  # type: ignore[arg-type]
        parsed = list(map(read_listed_operator, rows))
        outside_bytes = fused_traffic_bytes(parsed) if parsed else 0.0
    if not parsed:
        raise InputError("There is no operator to bound. Give at least one.")
    if gemm_tile is not None:
        parsed = with_tile(parsed, tile("gemm_tile", gemm_tile), device)
    constants = load_calibration(calibration)
    return speed_of_light(parsed, outside_bytes, device, constants, times_us, threshold)


def _microseconds(key: str, given: float | str | None) -> float | None:
    time_us = None if given is None else 1e6 * seconds(key, given)
    check_positive(key, time_us)
    return time_us


@command()
def profile(
    command: Annotated[
        Sequence[str], Option("[-- COMMAND...]", "A command to run and sample.", is_repeated=True)
    ] = (),
    *,
    out: Annotated[
        StrPath | None, Option("FILE", "The table of kernels to write, or to resume.")
    ] = None,
    device: Annotated[str | None, Option("NAME", "cuda, cuda:N, mps or cpu.")] = None,
    budget: Annotated[
        float | str, Option("TIME", "Stop timing kernels after this long. Default: 5min.")
    ] = "5min",
    interval: Annotated[
        float | str, Option("TIME", "The time between a command's samples. Default: 100ms.")
    ] = "100ms",
) -> "roofcast._types.Profile | Samples":
    """Time kernels on this machine, or sample its GPUs while a command runs."""
    if bool(command) == (out is not None) or isinstance(command, str):
        raise InputError("Give either --out FILE, to time kernels, or a command's words after --.")
    if out is None:
        with sample_gpus(interval) as sampler:
            try:  # the command's output goes to stderr, since stdout is for the result
                status = subprocess.run(command, stdout=2, check=False).returncode
            except OSError as error:
                raise InputError(f"{command[0]}: {error.strerror}. Check the command.") from None
        return replace(sampler.samples, exit_status=status)
    check_writable(out)
    budget_s = seconds("budget", budget)
    check_positive("budget", budget_s)
    if not os.fspath(out).lower().endswith(".csv"):
        raise InputError(f"--out {out} is to be a table. End its name in .csv.")
    if not find_spec("torch"):
        raise InputError(
            "torch is not installed, so no kernel can be timed. Install roofcast[torch]. Without "
            "it, `profile -- COMMAND`, `inspect` and `calibrate` still work."
        )
    from roofcast.profilers.live.machine import profile_machine

    with progress_bar() as progress:
        return profile_machine(Path(out).expanduser(), device, budget_s, progress)


def sample_gpus(interval: float | str = "100ms") -> Sampler:
    """A context manager that samples the visible NVIDIA GPUs. Afterwards, read its `samples`."""
    interval_s = seconds("interval", interval)
    check_range("interval", interval_s, 0.001, 3600)
    return Sampler(interval_s)
