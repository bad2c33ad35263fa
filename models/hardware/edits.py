"""Hypothetical GPUs and parts of GPUs, as edits to a real device."""

from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from ..base.errors import InputError
from ..base.settings import OptionGroup, chosen, ranged
from ..base.units import GIB, MIB, count, number, size_bytes
from .devices import Device

_PEAKS = tuple(f.name for f in fields(Device) if f.name.endswith(("_tflops", "_tops")))
# Each option that scales a GPU, with the fields of `Device` that it multiplies.
SCALED_FIELDS = {
    "scale_compute": _PEAKS,
    "scale_bandwidth": ("bandwidth_gb_s",),
    "scale_memory": ("memory_mib",),
    "scale_links": ("link_gb_s",),
    "scale_host_link": ("host_link_gb_s",),
    "scale_network": ("network_gb_s",),
}
# A part of a GPU gets a share of these fields.
ON_THE_DIE = (*_PEAKS, "sms", "tdp_w")
_OF_THE_MEMORY = ("memory_mib", "bandwidth_gb_s", "l2_mib")
_PORTS = ("link_gb_s", "host_link_gb_s", "network_gb_s")
_WHOLE_NUMBERS = ("sms", "memory_mib", "reserved_mib", "gpus_per_node", "link_domain_gpus")


@dataclass(frozen=True)
class EditedDevice(Device):
    """A device derived from the real GPU `base`, whose kernel efficiencies and price it keeps."""

    base: Device = field(kw_only=True)
    pieces: int = 1  # how many of these one `base`, or one of its slices, is cut into
    mig_profile: str | None = None  # such as 3g.40gb, if it is a MIG slice
    slices: int = 1  # of that profile, that one `base` holds


@dataclass(frozen=True)
class RoofSensitivity:
    """What multiplying one of a GPU's limits, such as its bandwidth, does to a result."""

    name: str
    factor: float
    changes: dict[str, float]  # each figure's relative change


def base_device(device: Device) -> Device:
    """Return the real GPU behind a device, which is the device itself unless it was edited."""
    return device.base if isinstance(device, EditedDevice) else device


def with_host_speed(device: Device, speed: float | None) -> Device:
    """Return the same GPU in a host of this speed. With None it keeps the host that it has."""
    if speed is None:
        return device
    same = device if isinstance(device, EditedDevice) else scaled_device(device, {})
    return replace(same, host_speed=speed)


def is_as_built(device: Device) -> bool:
    """Tell whether a device is a whole, real GPU, in whatever host."""
    return all(
        getattr(device, key) == value
        for key, value in vars(base_device(device)).items()
        if key != "host_speed"
    )


def scaled_device(
    device: Device, factors: dict[str, float], pieces: int = 1, **values: Any
) -> EditedDevice:
    """Copy a device with the fields in `values` set, and then those in `factors` multiplied."""
    own: dict[str, Any] = asdict(device) | {"base": base_device(device), "pieces": pieces} | values
    for key, factor in factors.items():
        if own[key] is not None:
            own[key] *= factor
    own |= {key: max(round(own[key]), 1) for key in _WHOLE_NUMBERS if own[key] is not None}
    return EditedDevice(**own)


def _factor(what: str) -> Any:
    return ranged(1, number, "X", 0.01, 100, f"Multiply {what} by this.")


class Hardware(OptionGroup):
    """The options that ask what a GPU would do if it were built otherwise, or in another host."""

    title = "Hardware what-ifs"

    scale_compute: float = _factor("the GPU's peak FLOPs")
    scale_bandwidth: float = _factor("the GPU's memory bandwidth")
    scale_memory: float = _factor("the GPU's memory size")
    scale_links: float = _factor("the speed of the links between GPUs")
    scale_host_link: float = _factor("the speed of the link to the host")
    scale_network: float = _factor("the speed of the network")
    split_gpu: int = ranged(1, count, "N", 1, 16, "Cut each GPU into N equal, smaller GPUs.")
    unified_memory: float | None = ranged(
        None, size_bytes, "SIZE", GIB, 2**48, "Give the GPU and its host one memory of this size."
    )
    gpu_link: str | None = chosen(
        None,
        ("nvlink", "xgmi", "pcie"),
        "Join the GPUs by nvlink (a switch), xgmi (a mesh) or pcie.",
    )
    gpu_link_gb_s: float | None = ranged(
        None,
        number,
        "GB_S",
        0.01,
        10**6,
        "The speed of the link between GPUs, per GPU and direction.",
    )
    link_domain_gpus: int | None = ranged(
        None, count, "N", 1, 1024, "How many GPUs the link between GPUs joins."
    )
    host_speed: float | None = ranged(
        None,
        number,
        "X",
        0.01,
        100,
        "The host's CPU is X times as fast as the reference, as `profile` measures it. In a "
        "replay, or with a calibration whose runs state no speed, X times as fast as their host.",
        also=("plan", "estimate", "fleet"),
    )

    def check(self) -> None:
        self.exclude("unified_memory", "scale_memory")

    @property
    def edits_gpu(self) -> bool:
        """Whether anything but the host is changed."""
        return bool(self.given().keys() - {"host_speed"})

    def edited(self, device: Device) -> Device:
        """Apply the edits. With none given, return the device itself."""
        device = with_host_speed(device, self.host_speed)
        if not self.edits_gpu:
            return device
        factors = {key: getattr(self, name) for name, keys in SCALED_FIELDS.items() for key in keys}
        for key in (*ON_THE_DIE, *_OF_THE_MEMORY, *_PORTS, "reserved_mib"):
            factors[key] = factors.get(key, 1) / self.split_gpu
        factors["gpus_per_node"] = factors["link_domain_gpus"] = self.split_gpu
        values = self._wiring(device)
        if self.unified_memory:  # what the host holds is then read at the memory's own speed
            values["memory_mib"] = self.unified_memory / MIB
            values["host_link_gb_s"] = device.bandwidth_gb_s * self.scale_bandwidth
        return scaled_device(device, factors, self.split_gpu, **values)

    def _wiring(self, device: Device) -> dict[str, Any]:
        """Return the fields of `Device` that describe the link between GPUs."""
        link = self.gpu_link or device.link
        # NVLink and xGMI may keep each other's speed, but PCIe's is no guide to either.
        own_gb_s = device.link_gb_s if (link == "pcie") == (device.link == "pcie") else None
        if link in ("nvlink", "xgmi") and not (self.gpu_link_gb_s or own_gb_s):
            raise InputError(f"{device.id} has no such link to go by. Add --gpu-link-gb-s.")
        values = {
            "link": link,
            "link_gb_s": self.gpu_link_gb_s or own_gb_s or device.host_link_gb_s,
        }
        if gpus := self.link_domain_gpus:  # `edited` multiplies these two by `split_gpu` again
            node_gpus = min(device.gpus_per_node * self.split_gpu, gpus) / self.split_gpu
            values |= {"link_domain_gpus": gpus / self.split_gpu, "gpus_per_node": node_gpus}
        return values
