"""Carries kernel constants from measured GPUs to others, by physical scalings.

Between microarchitectures the constants go to the reference GPU. Within one they follow laws under
which more of any figure never makes a kernel slower.
"""

import math
from collections.abc import Mapping

import numpy as np

from ...models.base.ops import Floats
from ...models.hardware.devices import Device, catalogue
from ...models.records.calibration import POOLED, Constants, KernelConstants
from .relatives import boost_mhz, in_order, microarchitecture, reference

# For each constant, 1 if a higher value makes a kernel slower, and -1 if it makes it faster.
COST_SIGNS = np.array(KernelConstants(1, -1, -1, -1, 1, -1, -1))
LOWEST = KernelConstants(5e-7, 0.005, 0.02, 0.02, 1e-9, 0.5, 1.0)
HIGHEST = KernelConstants(2e-4, 1.0, 1.0, 4.0, 1e-4, 8.0, 8.0)
LINK_VARIANTS = ("nvlink", "xgmi", "network", "pcie", "host")
# The power that an SM needs at full load, for each GHz. Narrow SMs on 4 nm need less.
_FULL_LOAD_W = {POOLED: 2.2, "Ada": 1.5, "Blackwell": 1.5}
_UNCLOCKED_W = 35  # of that, what memory and leakage take at any clock
_KIN_DECAY = 1.5  # of a donor's weight, with its distance
_POWER_EXPONENT = 1 / 3  # voltage follows the clock, so a die's power goes as the clock cubed
_STREAMING_EXPONENT = 0.2  # an H200's SMs use a smaller share of its DRAM than an H100's do
# The type whose peak a variant of kernel runs at, where that is not a 16-bit one.
_PEAK_DTYPES = {"fp32": "fp32", "tf32": "tf32", "fp8": "fp8", "fp8_block": "fp8", "int8": "int8"}
_PEAK_DTYPES |= {"fp4": "nvfp4"}


def sm_clocks_per_s(device: Device) -> float:
    """The clock cycles of all the SMs together."""
    return device.sms * boost_mhz(device) * 1e6


def log_scalings(name: str, device: Device) -> Floats:
    """The logs of the factors by which a kernel's constants follow a GPU's figures.

    Only their differences between GPUs of one microarchitecture have a meaning. No exponent
    reaches 1, so a higher peak or bandwidth always gains more than its lower share loses.
    """
    variant = name.partition("/")[2]
    launch = boost_mhz(device) ** -0.5  # only part of a launch runs at the GPU's clock
    if variant in LINK_VARIANTS:
        return np.log(KernelConstants(launch, 1, 1, 1, 1, 1, 1))
    dtypes = [_PEAK_DTYPES[variant]] if variant in _PEAK_DTYPES else ["fp16", "bf16"]
    peak = min(map(device.flops_per_s, dtypes))
    if variant == "fp32":  # vector units draw the most, so the power limit alone sets their clock
        compute = math.sqrt(_clocked_w(device) / peak)
    else:
        compute = (device.tdp_w / peak) ** _POWER_EXPONENT
    clocks_per_byte = sm_clocks_per_s(device) / device.bytes_per_s
    streaming = clocks_per_byte**_STREAMING_EXPONENT
    cache = clocks_per_byte**0.5  # L2's speed follows the SMs; a kernel gains part of its lead
    return np.log(KernelConstants(launch, compute, streaming, streaming, 1, 1, cache))


def borrowed(
    name: str, by_device: Mapping[str, Constants], device: Device
) -> KernelConstants | None:
    """The constants of a GPU that has none of its own, or None if no GPU has any to lend."""
    donors = {key: KernelConstants(**own) for key, own in by_device.items() if key in catalogue()}
    if not donors:
        return None
    costs = {
        key: COST_SIGNS * (np.log(own) - log_scalings(name, catalogue()[key]))
        for key, own in donors.items()
        if microarchitecture(catalogue()[key]) == microarchitecture(device)
    }
    if costs:
        usual = np.mean(list(costs.values()), axis=0)
    else:
        stand_in = reference(device)
        usual = COST_SIGNS * (np.log(_from_afar(donors, stand_in)) - log_scalings(name, stand_in))
    logs = COST_SIGNS * in_order(usual, device, costs) + log_scalings(name, device)
    return KernelConstants(*np.clip(np.exp(logs), LOWEST, HIGHEST).tolist())


def _from_afar(donors: Mapping[str, KernelConstants], device: Device) -> KernelConstants:
    """A geometric mean over other microarchitectures, which leans to the nearest of them."""
    devices = [catalogue()[key] for key in donors]
    distances = np.array([_distance(device, donor) for donor in devices])
    weights = np.exp(-_KIN_DECAY * (distances - distances.min()))
    mean = np.exp(np.average(np.log(list(donors.values())), axis=0, weights=weights))
    theirs = np.average([_traits(donor) for donor in devices], axis=0, weights=weights)
    return KernelConstants(*np.clip(mean * _traits(device) / theirs, LOWEST, HIGHEST))


def _distance(a: Device, b: Device) -> float:
    """Kernels behave alike where the SMs, and the balance of compute and memory, are alike."""
    per_sm = (a.fp16_tflops / a.sms) / (b.fp16_tflops / b.sms)
    bandwidth = a.bandwidth_gb_s / b.bandwidth_gb_s
    kin = 0.5 * (a.architecture != b.architecture) + (a.vendor != b.vendor)
    return abs(math.log(per_sm)) + abs(math.log(bandwidth)) + kin


def _traits(device: Device) -> KernelConstants:
    """What each constant is proportional to, from one microarchitecture to another."""
    launch = boost_mhz(device) ** -0.5
    cache = math.sqrt(sm_clocks_per_s(device) / device.bytes_per_s)
    return KernelConstants(launch, _sustained_clock(device), 1, 1, 1, 1, cache)


def _sustained_clock(device: Device) -> float:
    """The share of the boost clock that the power limit allows. Power goes as its square."""
    per_ghz_w = _FULL_LOAD_W.get(device.architecture, _FULL_LOAD_W[POOLED])
    needed_w = per_ghz_w * sm_clocks_per_s(device) / 1e9
    if not device.boost_mhz or device.tdp_w >= needed_w:
        return 1.0
    return math.sqrt(_clocked_w(device) / (needed_w - device.tdp_w + _clocked_w(device)))


def _clocked_w(device: Device) -> float:
    """The part of the power limit that is left for what follows the clock."""
    return device.tdp_w - min(_UNCLOCKED_W, device.tdp_w / 2)
