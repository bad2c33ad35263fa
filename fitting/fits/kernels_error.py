"""Measures the error of kernels' times and power, for `estimators/kernel/timer.py`.

A GPU that was measured misses by the noise of a new shape. Any other borrows its constants, so each
measured GPU is made to borrow in turn: from all the others, and from other microarchitectures.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ...estimators.kernel.constants import NEW_GPU, device_key, measured_devices
from ...estimators.kernel.pricer import Pricer
from ...estimators.kernel.relatives import microarchitecture
from ...estimators.kernel.timer import POWER, RESOURCES, KernelTimer
from ...estimators.posterior import END_CHANCE, quantile
from ...models.base.ops import Floats
from ...models.hardware.devices import Device
from ...models.records.calibration import Calibration
from ...models.records.error_model import ErrorModel, Evidence
from ..rows.kernels import Benchmark
from ..solvers.conditioning import Measurement
from ..solvers.error_model import HeldOut, with_conformal_scales

# How far two machines with one type of GPU differ. It is assumed, as no GPU was measured on two.
_SITE_SPREADS = {"compute": 0.03, "memory": 0.02, "link": 0.05, "launch": 0.05}
# These stand in for a GPU's and a microarchitecture's where the table has too few GPUs.
_ASSUMED_SPREADS = {"device": 0.1, "architecture": 0.3}
_FEWEST_ROWS = 300


def deviation_of(misses: Floats, weights: Floats | None = None) -> float:
    """Returns the deviation whose interval holds 90% of these logarithms."""
    size = np.quantile(np.abs(misses), 2 * END_CHANCE - 1, weights=weights, method="inverted_cdf")
    return max(float(size) / quantile(END_CHANCE), 0.001)


def kernel_error_model(
    calibration: Calibration, timed: Sequence[Benchmark], noise: dict[str, float]
) -> ErrorModel:
    """Returns the error of kernels' times. `noise` is each family's, on a new shape."""
    beside_kin = _borrowed(calibration, timed, device_key)
    alone = _borrowed(calibration, timed, _microarchitecture)
    own_errors = np.concatenate([_errors(calibration, each) for each in timed])
    has_kin = np.array([each.groups["architecture"] is None for each in beside_kin.measurements])
    has_others = len({_microarchitecture(each.device) for each in timed}) > 1
    spreads = {"site": _SITE_SPREADS}
    for level, fold, counted in (
        ("device", beside_kin, has_kin),
        ("architecture", alone, has_others),
    ):
        # A resource's spread comes from the rows that wait for it.
        spreads[level] = {
            name: deviation_of(fold.errors - own_errors, weights)
            if np.count_nonzero(weights) >= _FEWEST_ROWS
            else _ASSUMED_SPREADS[level]
            for name, weights in zip(RESOURCES, fold.slopes.T**2 * counted, strict=True)
        }
    # The trees correct no microarchitecture that they have not seen.
    figures = np.array([each.figure for each in alone.measurements])
    noise = noise | {str(name): deviation_of(own_errors[figures == name]) for name in set(figures)}
    model = ErrorModel(spreads, noise=noise)
    return with_conformal_scales(model, RESOURCES, [alone._replace(model=model)] * has_others)


def _microarchitecture(device: Device) -> str:
    return microarchitecture(device) or device_key(device)


def _errors(calibration: Calibration, timed: Benchmark) -> Floats:
    """Returns the log of the roofline's time over each measured one."""
    _, device, library, op, warm, measured_s = timed
    return np.log(Pricer(device, calibration, library).roofline_s(op, warm) / measured_s)


def _borrowed(
    calibration: Calibration, timed: Sequence[Benchmark], group: Callable[[Device], str]
) -> HeldOut:
    """Prices each row by the roofline, with the constants of GPUs outside its own GPU's group."""
    members = defaultdict(set)
    for each in timed:
        members[group(each.device)].add(device_key(each.device))
    others = {name: _without(calibration, gpus) for name, gpus in members.items()}
    measurements: list[Measurement] = []
    errors = []
    slopes = []
    for each in timed:
        name = group(each.device)
        errors.append(_errors(others[name], each))
        place = KernelTimer(others[name]).sensitivity(each.op, each.device, each.library, each.warm)
        slopes.append(np.broadcast_to(place.slopes, (len(each.rows), len(RESOURCES))))
        runs = range(len(measurements), len(measurements) + len(each.rows))
        measurements += [Measurement("", place.groups, run, place.figure) for run in runs]
    return HeldOut(ErrorModel(), measurements, np.concatenate(errors), np.concatenate(slopes))


def _without(calibration: Calibration, gpus: set[str]) -> Calibration:
    others = {
        entry: {gpu: kernel for gpu, kernel in by_device.items() if gpu not in gpus}
        for entry, by_device in calibration.kernels.items()
    }
    return Calibration(kernels={entry: found for entry, found in others.items() if found})


def with_power_noise(calibration: Calibration, timed: Sequence[Benchmark]) -> Calibration:
    """Adds the error of a kernel's power, whose constants come from serving runs alone."""
    timer = KernelTimer(calibration)
    ratios = []
    for rows, device, _, op, _, measured_s in timed:
        measured_w = np.array([row.number("measured_power_w") or 0.0 for row in rows])
        ratios += (measured_w / timer.power_w(op, device, measured_s))[measured_w > 0].tolist()
    if len(ratios) < _FEWEST_ROWS:
        return calibration
    model = calibration.errors["kernels"]
    model = replace(model, noise=model.noise | {POWER: deviation_of(np.log(ratios))})
    return replace(calibration, errors=calibration.errors | {"kernels": model})


def narrowed_by(calibration: Calibration, timed: Sequence[Benchmark]) -> ErrorModel:
    """Returns the error that is left once the constants have been moved to these rows.

    The rows then miss by nothing, so they only narrow the resources that they waited for.
    """
    timer = KernelTimer(calibration)
    known = measured_devices(calibration)
    sites = defaultdict(list)
    for rows, device, library, op, warm, _ in timed:
        figure, groups, slopes = timer.sensitivity(op, device, library, warm)
        new_gpu = None if device_key(device) in known else device_key(device)
        slopes = np.broadcast_to(slopes, (len(rows), len(RESOURCES)))
        sites[*groups.items(), (NEW_GPU, new_gpu)].append(slopes / timer.posterior.noise(figure))
    evidence = list(timer.posterior.model.evidence)
    for key, pieces in sites.items():
        equations = np.linalg.qr(slopes := np.concatenate(pieces)).R
        by_resource = dict(zip(RESOURCES, equations.T.tolist(), strict=True))
        evidence.append(Evidence(dict(key), by_resource, [0.0] * len(equations), len(slopes)))
    return replace(timer.posterior.model, evidence=evidence)
