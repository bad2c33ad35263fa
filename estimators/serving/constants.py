"""All the fitted constants of one deployment as one vector, and what a time makes of them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...models.base.ops import Floats
from ...models.hardware.devices import Device
from ...models.records.calibration import (
    POOLED,
    Calibration,
    DeviceFactors,
    EngineOverheads,
    PowerShares,
    host_factors,
)
from ...models.records.error_model import OWN_SOURCE, Groups, host_group
from ...models.serving.engine_config import EngineConfig
from ...models.serving.engines import UNKNOWN_VERSION, EngineSpec
from ..kernel import constants
from ..kernel.parts import RESOURCES, TIMES, by_kind, time_factors
from ..kernel.relatives import base_architecture
from ..posterior import Posterior, posterior_of
from .step_time import (
    FrontEndWork,
    StepClasses,
    StepTime,
    TimeBreakdown,
    active_energy,
    front_end_s,
    with_waits,
)

NAMES = (
    *EngineOverheads._fields,
    *(f"gpu_{name}" for name in DeviceFactors._fields),
    *(f"power_{name}" for name in PowerShares._fields),
)
OVERHEADS = slice(0, len(EngineOverheads._fields))
FACTORS = slice(OVERHEADS.stop, OVERHEADS.stop + len(DeviceFactors._fields))
POWER = slice(FACTORS.stop, None)
OVERALL = NAMES.index("overall")


class ServingConstants(NamedTuple):
    """The three groups of constants that `NAMES` lists. Each may be an array."""

    overheads: EngineOverheads
    device: DeviceFactors
    power: PowerShares

    @classmethod
    def of(cls, vector: Floats) -> "ServingConstants":
        """Split a vector in the order of `NAMES`, or a matrix with such a vector in each row."""
        values = vector.tolist() if vector.ndim == 1 else vector.T
        return cls(
            EngineOverheads(*values[OVERHEADS]),
            DeviceFactors(*values[FACTORS]),
            PowerShares(*values[POWER]),
        )


def serving_groups(config: EngineConfig, source: str = OWN_SOURCE) -> Groups:
    """Return a deployment's group at each level of `data/priors/serving.toml`."""
    engine = config.engine
    generation = f"{engine.name} {engine.generation}".strip()
    version = f"{generation} {engine.version}"
    device = constants.device_key(config.device)
    model = config.architecture
    shape = f"{model.layers} layers, {model.parameters:.2g} parameters"
    parallel = config.parallel
    # Calibrations store these names, so a further degree is named only where it is used.
    layout = f"{parallel.tp} {parallel.pp} {parallel.ep} {parallel.attention_dp}"
    layout += f" {parallel.dcp}" * (parallel.dcp > 1)
    precision = f"{config.precision.weight_dtype} {config.precision.kv}"
    port = constants.port_key(engine, config.device)
    machine = f"{source}; {device}"
    is_version_known = engine.version != UNKNOWN_VERSION
    return {
        "engines": POOLED,
        "engine": engine.name,
        "generation": generation if engine.generation else None,
        "version": version if is_version_known else None,
        "port": port,
        "devices": POOLED,
        "architecture": base_architecture(config.device) or None,
        "device": device,
        "source": source,
        "unknown_version": None if is_version_known else f"{source}; {engine.name}",
        "machine": machine,
        "superseded_engine": f"{machine}; {version}" if engine.is_superseded else None,
        "other_engine": None if engine.generation else f"{machine}; {engine.name}",
        "model": f"{source}; {engine.name}; {shape}",
        "ported_model": port and f"{machine}; {engine.name}; {shape}",
        "site": f"{machine}; {version}; {shape}; {precision}; {layout}",
        **host_group(config.device.host_speed),
    }


def figure_class(config: EngineConfig, figure: str) -> str:
    """Name the measurements that give a figure of this deployment its noise and its scales.

    Servers of an engine's current generation, which are what plans start, miss less wildly than
    other engines and than batches in a library. So does llama.cpp, whose own kernels are modelled.
    A step's time is checked by throughput, since clients in waves can move time from TPOT to TTFT.
    """
    figure = "throughput" if figure == "step" else figure
    if config.engine.backend:
        return f"{figure}, other engines, llama.cpp"
    is_current = config.engine.generation and not config.engine.is_superseded
    return figure if is_current and not config.offline else f"{figure}, other engines"


def serving_posterior(calibration: Calibration) -> Posterior:
    """Return the distribution of the constants `NAMES`."""
    return posterior_of(calibration.errors.get("serving"), NAMES)


def fitted_vector(calibration: Calibration, config: EngineConfig) -> Floats:
    """Return a deployment's constants on its host, before a user's runs move them."""
    return np.array(_fitted(calibration, config.engine.kernel_choices, config.device))


@lru_cache(maxsize=64)
def _fitted(calibration: Calibration, engine: EngineSpec, device: Device) -> tuple[float, ...]:
    values = (
        *constants.engine_overheads(calibration, engine, device),
        *constants.device_factors(calibration, device),
        *constants.power_shares(calibration, device),
    )
    return tuple(np.multiply(values, host_factors(NAMES, device.host_speed)).tolist())


def serving_vector(
    calibration: Calibration, config: EngineConfig, deviation: Floats | None = None
) -> Floats:
    """Return a deployment's likeliest constants, with `deviation` added to their logarithms."""
    posterior = serving_posterior(calibration)
    shift = posterior.shift(serving_groups(config)) if posterior.model.evidence else 0.0
    shift = shift if deviation is None else shift + deviation
    return fitted_vector(calibration, config) * np.exp(shift)


def serving_constants(
    calibration: Calibration, config: EngineConfig, deviation: Floats | None = None
) -> ServingConstants:
    """Return `serving_vector` by name."""
    return ServingConstants.of(serving_vector(calibration, config, deviation))


def log_figure(breakdown: TimeBreakdown, vectors: Floats, is_power: bool) -> Floats:
    """Return the logarithm of one time under each row of constants, or that of its mean power."""
    steps, counts, front_end = breakdown
    overheads, device, power = ServingConstants.of(vectors)
    # Each resource is a matrix product, of the factors as [row, kind] and the steps' times.
    factors = by_kind(time_factors(overheads, device)).transpose(2, 0, 1)
    gpu_s = (factors @ by_kind(steps.parts).T).transpose(1, 2, 0)
    in_columns = ServingConstants.of(vectors[None])
    time = with_waits(steps, in_columns.overheads, gpu_s)
    steps_s = time.total_s @ counts
    if is_power:
        return np.log(power.idle + active_energy(steps, time, in_columns.power) @ counts / steps_s)
    return np.log(steps_s + front_end_s(overheads, front_end))


class Breakdowns:
    """Times stacked into arrays, so that one call prices each with constants of its own.

    Where `is_power` holds, the figure is the mean share of the rated power during that time.
    """

    def __init__(self, breakdowns: Sequence[TimeBreakdown], is_power: Sequence[bool]) -> None:
        steps, counts, front_end = zip(*breakdowns, strict=True)
        self._is_power = np.array(is_power)
        self._steps = StepClasses(*map(np.concatenate, zip(*steps, strict=True)))
        self._counts = np.concatenate(counts)
        self._front_end = FrontEndWork(*np.transpose(front_end))
        # For each class of step, the index of its breakdown.
        self._owner = np.repeat(np.arange(len(counts)), list(map(len, counts)))
        self._metered = np.flatnonzero(self._is_power[self._owner])
        self._metered_steps = StepClasses(*(column[self._metered] for column in self._steps))
        # A step has few kinds of kernel, so only the parts that are not 0 are multiplied.
        times_s = self._steps.parts[:, TIMES]
        classes, entries = np.nonzero(times_s)
        self._parts_s = times_s[classes, entries]
        self._factor_of = self._owner[classes] * times_s.shape[1] + entries
        self._resource_of = classes * len(RESOURCES) + entries % len(RESOURCES)

    def log_figures(self, vectors: Floats) -> Floats:
        """Return the logarithm of each figure, given a row of constants for each."""
        overheads, device, power = ServingConstants.of(vectors)
        scaled_s = self._parts_s * time_factors(overheads, device).ravel()[self._factor_of]
        gpu_s = np.bincount(self._resource_of, scaled_s, len(self._owner) * len(RESOURCES))
        by_class = EngineOverheads(*np.take(overheads, self._owner, axis=1))
        time = with_waits(self._steps, by_class, gpu_s.astype(float).reshape(-1, len(RESOURCES)))
        steps_s = np.bincount(self._owner, self._counts * time.total_s)
        times_s = steps_s + front_end_s(overheads, self._front_end)

        owners = self._owner[self._metered]
        metered_time = StepTime(*(part_s[self._metered] for part_s in time))
        shares = PowerShares(*np.take(power, owners, axis=1))
        energy = active_energy(self._metered_steps, metered_time, shares)
        active_s = np.bincount(owners, self._counts[self._metered] * energy, len(vectors))
        return np.log(np.where(self._is_power, power.idle + active_s / steps_s, times_s))
