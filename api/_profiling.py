"""Measuring this machine, reading what other tools wrote, and bounding it."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from roofcast._reporting import reporting
from roofcast.fitting.commands.bounds import (
    Bound,
    fused_traffic_bytes,
    read_listed_operator,
    speed_of_light,
)
from roofcast.fitting.commands.inspection import Inspection, inspect_file
from roofcast.models.base import units
from roofcast.models.base.errors import InputError, check_positive, check_range
from roofcast.models.files import StrPath, check_writable
from roofcast.models.files.csv_tables import Table
from roofcast.models.hardware.devices import load_device
from roofcast.models.records.calibration import load_calibration
from roofcast.models.scenarios.examples import scenario_path
from roofcast.models.scenarios.serving import read_scenario
from roofcast.models.serving.mechanisms import MAX_REPLICAS
from roofcast.models.traffic.request_logs import parse_trace_columns
from roofcast.planners.analysis.comparison import Comparison, compare_run
from roofcast.profilers.live.sampler import Sampler, Samples
from roofcast.profilers.logs.importers import rows_from_dicts
from roofcast.reports.progress import progress_bar

if TYPE_CHECKING:  # it needs torch
    from roofcast.profilers.live.machine import Profile


@reporting
def inspect(
    file: StrPath,
    *,
    gpu: StrPath | None = None,
    top: int = 10,
    columns: str | Sequence[str] = (),
    plot: StrPath | None = None,
    report: StrPath | None = None,
    calibration: StrPath | None = None,
) -> Inspection:
    """What a trace, a log or a benchmark's result shows. Its format is told from its content.

    `columns` names those of an `nvidia-smi` log with no header. `plot` writes a trace's roofline.
    """
    check_range("top", top := units.count("top", top), 1, 10_000)
    device = None if gpu is None else load_device(gpu)
    names = columns.split(",") if isinstance(columns, str) else columns
    found = inspect_file(file, device, load_calibration(calibration), top, names)
    if plot is not None:
        from roofcast.reports.plots.measured import write_roofline

        write_roofline(plot, found)
    return found


def bound(
    operators: Any,
    example_inputs: Any = None,
    *,
    gpu: StrPath,
    measured: float | str | None = None,
    baseline: float | str | None = None,
    threshold: float = 1.0,
    calibration: StrPath | None = None,
) -> Bound:
    """The least time that some work can take on a GPU, fused and unfused, and an estimate of it.

    `operators` is a kernels table, a list of its rows as dicts, or a `torch.nn.Module`, whose
    forward pass on `example_inputs` is traced. `measured` and `baseline` are times of the whole.
    """
    times_us = []
    for key, given in (("measured", measured), ("baseline", baseline)):
        times_us.append(None if given is None else 1e6 * units.seconds(key, given))
        check_positive(key, times_us[-1])
    device, constants = load_device(gpu), load_calibration(calibration)
    if hasattr(operators, "named_parameters"):
        if example_inputs is None:
            raise InputError("A module needs example_inputs: a tensor, a tuple or a dict of them.")
        from roofcast.profilers.live.operators import trace_operators

        calls, traced_bytes = trace_operators(operators, example_inputs)
        cells = [dict(shape) | {"calls": n, "library": "torch"} for (shape, _), n in calls.items()]
        listed = [
            read_listed_operator(row)._replace(bytes_moved=moved_bytes)
            for row, (_, moved_bytes) in zip(
                rows_from_dicts("the module", cells), calls, strict=True
            )
        ]
        outside_bytes = float(traced_bytes)
    else:
        is_file = isinstance(operators, str | os.PathLike)
        rows = Table(operators, ("op",)) if is_file else rows_from_dicts("operators", operators)
        listed = list(map(read_listed_operator, rows))
        outside_bytes = fused_traffic_bytes(listed) if listed else 0.0
    if not listed:
        raise InputError("There is no operator to bound. Give at least one.")
    threshold = units.number("threshold", threshold)
    return speed_of_light(
        listed, outside_bytes, device, constants, (times_us[0], times_us[1]), threshold
    )


def profile(
    command: Sequence[str] = (),
    *,
    out: StrPath | None = None,
    device: str | None = None,
    budget: float | str = "5min",
    interval: float | str = "100ms",
) -> "Profile | Samples":
    """Time kernels on this machine into the table `out`, or sample its GPUs while `command` runs.

    A profile stops after `budget`, and resumes from an `out` that exists.
    """
    if bool(command) == (out is not None) or isinstance(command, str):
        raise InputError("Give either --out FILE, to time kernels, or a command's words after --.")
    if out is None:
        with sample_gpus(interval) as sampler:
            try:  # its output goes to stderr, since stdout is the result's
                status = subprocess.run(command, stdout=2, check=False).returncode
            except OSError as error:
                raise InputError(f"{command[0]}: {error.strerror}. Check the command.") from None
        return replace(sampler.samples, exit_status=status)
    check_writable(out)
    check_positive("budget", budget_s := units.seconds("budget", budget))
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
    check_range("interval", interval_s := units.seconds("interval", interval), 0.001, 3600)
    return Sampler(interval_s)


def compare(
    scenario: StrPath,
    result: StrPath,
    *,
    replicas: int | None = None,
    trace_columns: str | Mapping[str, str] | None = None,
    calibration: StrPath | None = None,
) -> Comparison:
    """A `vllm bench` result, a log of requests or vLLM's start-up log, beside its prediction."""
    # The run brings its own traffic, so the scenario need have none.
    path = scenario_path(os.fspath(scenario)) or scenario
    deployed = read_scenario(path, {"calibration": calibration, "trace": result})
    count = None if replicas is None else units.count("replicas", replicas)
    check_range("replicas", count, 1, MAX_REPLICAS)
    columns = parse_trace_columns("trace_columns", trace_columns) if trace_columns else None
    return compare_run(deployed, result, count, columns)
