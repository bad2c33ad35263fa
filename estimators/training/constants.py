"""The fitted constants of one job on one kind of GPU, as a vector of `TrainerConstants`."""

import numpy as np

from ...models.base.ops import Floats
from ...models.hardware.devices import Device
from ...models.records.calibration import Calibration, TrainerConstants, host_factors
from ...models.records.error_model import Groups, host_group
from ..kernel.constants import device_key, training_device_factors
from ..kernel.relatives import architecture_key
from ..posterior import Posterior, posterior_of

NAMES = TrainerConstants._fields
# The levels whose groups are keys of `Calibration.training`, beside the device's.
_STORED_LEVELS = ("all", "framework", "vendor", "architecture", "port")


def trainer_groups(calibration: Calibration, job_groups: Groups, device: Device) -> Groups:
    """Return a job's group at each level of `data/priors/training.toml`, on a device."""
    framework = job_groups["framework"]
    architecture = architecture_key(calibration.training, device)
    gpu = device_key(device)
    return {
        **job_groups,
        "vendor": None if device.vendor in ("NVIDIA", "") else device.vendor,
        "architecture": architecture or None,
        "device": gpu,
        "port": framework and f"{framework} on {architecture}",
        "machine": f"{job_groups['source']}; {gpu}",
        "site": f"{job_groups['site']}; {gpu}",
        **host_group(device.host_speed),
    }


def training_posterior(calibration: Calibration) -> Posterior:
    """Return the distribution of the constants `NAMES`."""
    return posterior_of(calibration.errors.get("training"), NAMES)


def fitted_constants(calibration: Calibration, job_groups: Groups, device: Device) -> Floats:
    """Return a job's constants on its host, before a user's runs move them."""
    values: Floats = TrainerConstants() * training_device_factors(calibration, device)
    values *= host_factors(NAMES, device.host_speed)
    groups = trainer_groups(calibration, job_groups, device)
    for level in _STORED_LEVELS:
        factors = calibration.training.get(groups[level] or "", {})
        values *= [factors.get(name, 1) for name in NAMES]
    return values


def trainer_constants(calibration: Calibration, job_groups: Groups, device: Device) -> Floats:
    """Return a job's likeliest constants on a device."""
    shift = training_posterior(calibration).shift(trainer_groups(calibration, job_groups, device))
    return fitted_constants(calibration, job_groups, device) * np.exp(shift)
