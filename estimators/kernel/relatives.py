"""Which GPUs share constants, and which of those may never be estimated to be slower than which."""

from collections.abc import Iterable, Mapping
from functools import cache

import numpy as np

from ...models.base.ops import Floats
from ...models.hardware.devices import Device, catalogue
from ...models.hardware.edits import base_device

# Graphics dies bear their architecture's name, but have other SMs than its data-centre die.
_GRAPHICS_CAPABILITIES = {"8.6": "8.6", "12.0": "12.0", "12.1": "12.0"}
# These GPUs stand for their microarchitectures. The trees of a calibration are fitted to them.
_REFERENCES = ("a100-sxm-80gb", "a40", "l40s", "h100-sxm", "b200", "rtx-pro-6000-server", "mi300x")
_DEFAULT_REFERENCE = "h100-sxm"
_DEFAULT_BOOST_MHZ = 1900
# The order goes by these figures alone, so it also holds wherever all the others agree with them.
_RANKED_BY = ("sms", "bandwidth_gb_s", "fp16_tflops", "tdp_w")


def catalogued(keys: Iterable[str]) -> list[Device]:
    """Return the shipped GPUs among the keys of a calibration's table."""
    return [catalogue()[key] for key in keys if key in catalogue()]


def base_architecture(device: Device) -> str:
    """Name the architecture, with a refresh such as Blackwell Ultra counted as its original."""
    return device.architecture.removesuffix(" Ultra")


def architecture_key(table: Mapping[str, object], device: Device) -> str:
    """Return the key of this architecture in a calibration's table. A refresh may have its own."""
    return device.architecture if device.architecture in table else base_architecture(device)


def microarchitecture(device: Device) -> str:
    """Return a name that is shared by the GPUs which are built from the same SM."""
    if device.compute_capability in _GRAPHICS_CAPABILITIES:
        return f"{base_architecture(device)} {_GRAPHICS_CAPABILITIES[device.compute_capability]}"
    return base_architecture(device)


@cache
def _members(name: str) -> list[Device]:
    """Return the shipped GPUs of a microarchitecture, with its reference first."""
    members = [device for device in catalogue().values() if microarchitecture(device) == name]
    return sorted(members, key=lambda device: device.id not in _REFERENCES)


def reference(device: Device) -> Device:
    """Return the GPU that stands for this one's microarchitecture. A CPU stands for itself."""
    if device.is_cpu:
        return base_device(device)
    members = _members(microarchitecture(device))
    return members[0] if members else catalogue()[_DEFAULT_REFERENCE]


def boost_mhz(device: Device) -> float:
    """Return the boost clock. If no datasheet states one, its microarchitecture's highest does."""
    if device.boost_mhz:
        return device.boost_mhz
    clocks_mhz = (member.boost_mhz for member in _members(microarchitecture(device)))
    return max(filter(None, clocks_mhz), default=_DEFAULT_BOOST_MHZ)


def sm_clocks_per_s(device: Device) -> float:
    """Return the clock cycles a second of all the SMs together."""
    return device.sms * boost_mhz(device) * 1e6


def is_at_least(device: Device, other: Device) -> bool:
    """Tell whether `device` has the SM of `other`, and no less of any figure that ranks GPUs."""
    if microarchitecture(device) != microarchitecture(other):
        return False
    return all(getattr(device, name) >= getattr(other, name) for name in _RANKED_BY)


def in_order(usual: Floats, device: Device, measured: Mapping[Device, Floats]) -> Floats:
    """Return the costs of an unmeasured GPU, given those of the measured ones.

    They are the usual costs, but no higher than a lesser GPU's and no lower than a greater one's.
    Both limits can only fall as a GPU improves, so all GPUs are in order if the measured ones are.
    """
    device = base_device(device)
    greater = [costs for other, costs in measured.items() if is_at_least(other, device)]
    lesser = [costs for other, costs in measured.items() if is_at_least(device, other)]
    raised = np.max([usual, *greater], axis=0)
    return np.asarray(np.min([raised, *lesser], axis=0))
