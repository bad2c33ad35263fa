"""Which GPUs share constants, and which of those may never be slower than which."""

from collections.abc import Mapping
from functools import cache

import numpy as np

from ...models.base.ops import Floats
from ...models.hardware.devices import Device, catalogue
from ...models.hardware.edits import base_device

# Graphics dies bear their architecture's name, but have other SMs than its data-centre die.
_GRAPHICS_CAPABILITIES = ("8.6", "12.0")
# The GPUs that stand for their microarchitectures. The trees of a calibration are fitted to them.
_REFERENCES = ("a100-sxm-80gb", "a40", "l40s", "h100-sxm", "b200", "rtx-pro-6000-server", "mi300x")
_USUAL_REFERENCE = "h100-sxm"
_USUAL_BOOST_MHZ = 1900
# The order goes by these figures alone, so it also holds wherever all the others agree with them.
_RANKED_BY = ("sms", "bandwidth_gb_s", "fp16_tflops", "tdp_w")


def base_architecture(device: Device) -> str:
    """The device's architecture, with a refresh such as Blackwell Ultra counted as its original."""
    return device.architecture.removesuffix(" Ultra")


def architecture_key(table: Mapping[str, object], device: Device) -> str:
    """The entry of a calibration's table for this architecture. A refresh may have its own."""
    return device.architecture if device.architecture in table else base_architecture(device)


def microarchitecture(device: Device) -> str:
    """A name that is shared by the GPUs which are built from the same SM."""
    if device.compute_capability in _GRAPHICS_CAPABILITIES:
        return f"{base_architecture(device)} {device.compute_capability}"
    return base_architecture(device)


@cache
def _members(name: str) -> list[Device]:
    members = [device for device in catalogue().values() if microarchitecture(device) == name]
    return sorted(members, key=lambda device: device.id not in _REFERENCES)


def reference(device: Device) -> Device:
    """The GPU that stands for this one's microarchitecture, whatever this one's own figures are."""
    if device.is_cpu:
        return base_device(device)
    members = _members(microarchitecture(device))
    return members[0] if members else catalogue()[_USUAL_REFERENCE]


@cache
def _highest_boost_mhz(name: str) -> float:
    return max((device.boost_mhz or 0 for device in _members(name)), default=0) or _USUAL_BOOST_MHZ


def boost_mhz(device: Device) -> float:
    """The boost clock. Where no datasheet states one, the microarchitecture's highest stands in."""
    return device.boost_mhz or _highest_boost_mhz(microarchitecture(device))


def is_at_least(device: Device, other: Device) -> bool:
    """Whether `device` has the SM of `other`, and no less of any figure that ranks GPUs."""
    if microarchitecture(device) != microarchitecture(other):
        return False
    return all(getattr(device, name) >= getattr(other, name) for name in _RANKED_BY)


def in_order(usual: Floats, device: Device, measured: Mapping[str, Floats]) -> Floats:
    """The costs of an unmeasured GPU, given those of the catalogue's measured ones.

    They are the usual costs, but no higher than a lesser GPU's and no lower than a greater one's.
    Both limits can only fall as a GPU improves, so all GPUs are in order if the measured ones are.
    """
    device = base_device(device)
    greater = [own for name, own in measured.items() if is_at_least(catalogue()[name], device)]
    lesser = [own for name, own in measured.items() if is_at_least(device, catalogue()[name])]
    raised = np.max([usual, *greater], axis=0)
    return np.asarray(np.min([raised, *lesser], axis=0))
