"""Kernel constants for each library and device, from a kernels table."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from ...estimators.kernel import constants
from ...estimators.kernel.borrowing import COST_SIGNS, HIGHEST, LOWEST, log_scalings
from ...estimators.kernel.constants import device_key
from ...estimators.kernel.cpus import kernel_work
from ...estimators.kernel.relatives import is_at_least, microarchitecture
from ...estimators.kernel.roofline import l2_hit_share, roofline_cost
from ...estimators.kernel.timer import KernelTimer, library_key
from ...estimators.kernel.work import Work
from ...models.base.errors import InputError
from ...models.base.ops import Collective, Floats
from ...models.files.csv_tables import Row
from ...models.hardware.devices import Device
from ...models.records.calibration import Calibration, Constants, KernelConstants, library_entry
from ..rows.kernels import Benchmark, read_benchmarks
from ..solvers.folds import ROWS_TO_KNOW

_FEWEST_ROWS = 10
_PRIOR_WEIGHT = 0.05  # holds a constant that the rows say nothing about
_ADJUSTING_PRIOR_WEIGHT = 0.15
_FIRST_GAIN = 0.02  # the solver moves slowly from a start that lies on a bound


class Timed(NamedTuple):
    benchmark: Benchmark
    measured_s: Floats


def read_timed_benchmarks(rows: Sequence[Row]) -> list[Timed]:
    benchmarks, faults = read_benchmarks(rows)
    for row, error in faults:
        raise InputError(f"{row.table.path}, line {row.line}: {error}")
    return [Timed(b, np.array([_measured_s(row) for row in b.rows])) for b in benchmarks]


def _measured_s(row: Row) -> float:
    try:
        if (time_us := row.number("measured_time_us") or 0) <= 0:
            raise InputError("measured_time_us is missing, or not above 0. Fill it in.")
    except InputError as error:
        raise InputError(f"{row.table.path}, line {row.line}: {error}") from None
    return time_us / 1e6


class Timings(NamedTuple):
    """Of one kind of kernel in one library on one device."""

    work: Work
    on_link: bool
    cached: Floats
    measured_s: Floats

    def errors(self, kernel: KernelConstants) -> Floats:
        """The log of predicted over measured time."""
        return np.log(
            roofline_cost(self.work, kernel, self.on_link, self.cached).total_s / self.measured_s
        )

    def adjusted(self, start: KernelConstants) -> KernelConstants:
        """The constants nearest to `start` that these rows allow."""
        lowest, highest = np.log(LOWEST), np.log(HIGHEST)
        prior = np.clip(np.log(start), lowest, highest)

        def residuals(logs: Floats) -> Floats:
            return np.concatenate(
                [
                    self.errors(KernelConstants(*np.exp(logs))),
                    _ADJUSTING_PRIOR_WEIGHT * (logs - prior),
                ]
            )

        best = least_squares(
            residuals, prior, bounds=(lowest, highest), loss="soft_l1", f_scale=0.1
        )
        return KernelConstants(*np.exp(best.x).tolist())


def gather(timed: Sequence[Timed]) -> dict[tuple[str, Device], dict[str, Timings]]:
    """By kernel and device, and then by library."""
    columns: dict[tuple[str, Device, str, bool], list[Floats]] = defaultdict(list)
    for (_, device, library, op, warm), measured_s in timed:
        name, *parts, _ = kernel_work(op, device)
        stacked = np.broadcast_arrays(*parts, l2_hit_share(op, device) * warm, measured_s)
        columns[name, device, library_key(library, op), isinstance(op, Collective)].append(
            np.array(stacked)
        )
    gathered: dict[tuple[str, Device], dict[str, Timings]] = defaultdict(dict)
    for (name, device, key, on_link), pieces in columns.items():
        tensor_s, memory_s, side_s, waves, cached, measured_s = np.concatenate(pieces, axis=1)
        demand = Work(name, tensor_s, memory_s, side_s, waves)
        gathered[name, device][key] = Timings(demand, on_link, cached, measured_s)
    return gathered


def fit_kernels(timed: Sequence[Timed]) -> Calibration:
    """Each library is fitted alone, on all GPUs of a microarchitecture at once.

    Engines are then fitted against the fastest. One library's version may have a very slow kernel,
    which says nothing about the device.
    """
    relatives: dict[tuple[str, str], dict[str, dict[Device, Timings]]] = defaultdict(dict)
    for (name, device), libraries in gather(timed).items():
        for key, timings in libraries.items():
            if len(timings.measured_s) >= _FEWEST_ROWS:
                kin = microarchitecture(device) or device_key(device)
                relatives[name, kin].setdefault(key, {})[device] = timings
    fitted: dict[str, dict[str, Constants]] = defaultdict(dict)
    for (name, _), by_library in relatives.items():
        kernels = {key: _fit_in_order(name, own) for key, own in by_library.items()}
        everywhere = [timings for own in by_library.values() for timings in own.items()]
        fastest = min(kernels, key=lambda key: _mean_error(kernels[key], everywhere))
        entries = {library_entry(name, key): own for key, own in kernels.items()}
        for entry, by_device in (entries | {name: kernels[fastest]}).items():
            fitted[entry] |= {device_key(d): kernel._asdict() for d, kernel in by_device.items()}
    return Calibration(kernels=dict(fitted))


def _mean_error(
    kernels: dict[Device, KernelConstants], rows: Sequence[tuple[Device, Timings]]
) -> float:
    """Of one library's constants on the rows of all libraries, on the GPUs that it has run on."""
    errors = [timings.errors(kernels[device]) for device, timings in rows if device in kernels]
    return float(np.concatenate(errors).mean())


def _fit_in_order(name: str, timings: dict[Device, Timings]) -> dict[Device, KernelConstants]:
    """Constants for GPUs of one microarchitecture, such that a better one is never slower.

    They share constants, which follow each GPU's figures. Beyond that, each GPU but the least may
    gain on each constant, and passes its gains on to every GPU that is at least its equal.
    """
    devices = list(timings)
    gaining = [d for d in devices if not all(is_at_least(other, d) for other in devices)]
    inherits = np.array([[is_at_least(device, d) for d in gaining] for device in devices], float)
    scaled = np.array([log_scalings(name, device) for device in devices])
    scaled -= scaled[inherits.sum(axis=1).argmin()]
    width = len(KernelConstants._fields)
    no_gains = np.zeros(len(gaining) * width)
    start = np.append(np.log(KernelConstants()), no_gains)

    def kernels(unknowns: Floats) -> dict[Device, KernelConstants]:
        gains = inherits @ unknowns[width:].reshape(-1, width)
        values = np.clip(np.exp(unknowns[:width] + scaled - COST_SIGNS * gains), LOWEST, HIGHEST)
        return {
            device: KernelConstants(*own)
            for device, own in zip(devices, values.tolist(), strict=True)
        }

    def residuals(unknowns: Floats) -> Floats:
        errors = [timings[device].errors(kernel) for device, kernel in kernels(unknowns).items()]
        return np.concatenate([*errors, _PRIOR_WEIGHT * (unknowns - start)])

    bounds = np.append(np.log(LOWEST), no_gains), np.append(np.log(HIGHEST), no_gains + np.inf)
    inside = np.append(start[:width], no_gains + _FIRST_GAIN)
    best = least_squares(residuals, inside, bounds=bounds, loss="soft_l1", f_scale=0.1, ftol=1e-5)
    return kernels(best.x)


def adjust_kernels(calibration: Calibration, timed: Sequence[Timed]) -> Calibration:
    """Moves the constants under the trees. Engines follow the rates, but not the launches."""
    kernels = {name: dict(by_device) for name, by_device in calibration.kernels.items()}
    timer, plain = KernelTimer(calibration), KernelTimer(replace(calibration, corrections={}))
    barely = defaultdict(set, {k: set(d) for k, d in calibration.barely_measured.items()})
    uncorrected = []
    for benchmark, measured_s in timed:
        asked = (benchmark.op, benchmark.device, benchmark.library, benchmark.warm)
        uncorrected.append(
            Timed(benchmark, measured_s * plain.time_s(*asked) / timer.time_s(*asked))
        )
    for (name, device), libraries in gather(uncorrected).items():
        fastest = []
        for key, timings in libraries.items():
            old = constants.kernel_constants(calibration, name, device, key)
            new = timings.adjusted(old)
            entry = library_entry(name, key)
            kernels.setdefault(entry, {})[device_key(device)] = new._asdict()
            if len(timings.measured_s) >= ROWS_TO_KNOW:
                barely[entry].discard(device_key(device))
            elif not constants.is_well_measured(calibration, entry, device):
                barely[entry].add(device_key(device))
            fastest.append((new.compute / old.compute, new.memory / old.memory))
        own, (compute, memory) = (
            constants.kernel_constants(calibration, name, device),
            np.max(fastest, axis=0),
        )
        own = own._replace(
            compute=min(own.compute * compute, 1), memory=min(own.memory * memory, 1)
        )
        kernels.setdefault(name, {})[device_key(device)] = own._asdict()
    listed = {entry: sorted(devices) for entry, devices in barely.items() if devices}
    return replace(calibration, kernels=kernels, barely_measured=listed)
