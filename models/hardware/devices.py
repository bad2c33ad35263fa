"""GPUs and other devices: the shipped catalogue, and a user's own in a TOML file."""

import re
from dataclasses import asdict, dataclass, fields
from functools import cache, lru_cache
from pathlib import Path

from ..base.dtypes import DTYPES
from ..base.errors import InputError, error_context, nearest
from ..base.shipped import shipped_toml
from ..base.units import MIB
from ..base.validation import check_keys, validate
from ..files import StrPath, check_format, path_text, read_toml
from .gpu_names import MODULE, GpuName, agrees, contradicts, parse_name, size_error, squeezed

FORMAT = 1  # the version of device files
LINKS = ("nvlink", "xgmi", "pcie", "none")
_USUAL_RESERVE_MIB = 550  # the middle value of the five GPUs whose reserve is on record
_DESKTOP_BRANDS = re.compile("GeForce|Radeon RX")
_SAME_CARD_TOLERANCE = 0.15  # reserves and ECC move a card's reported memory by less than this
_NUMBER_RANGE = (1e-3, 1e9)


@dataclass(frozen=True)
class Device:
    """A GPU's datasheet. The fields have a datasheet's units, and the properties base units."""

    id: str
    sms: int  # streaming multiprocessors, AMD's compute units, or a CPU's threads
    memory_mib: int  # the driver's total, as nvidia-smi shows it
    bandwidth_gb_s: float  # of its memory
    fp16_tflops: float  # like every peak here it is dense, and so half of the sparse figure
    tdp_w: float
    names: tuple[str, ...] = ()  # other names for it, such as the driver's
    vendor: str = ""
    architecture: str = ""
    compute_capability: str = ""
    reserved_mib: int | None = None  # the memory that the driver hides from CUDA
    # Only where the CPU and the GPU have one pool of memory: the share that the system keeps.
    system_share: float | None = None
    inline_ecc: bool = False  # its GDDR6 runs with ECC, whose check bits share the data's bus
    l2_mib: float | None = None
    fp32_tflops: float | None = None
    tf32_tflops: float | None = None
    bf16_tflops: float | None = None
    fp8_tflops: float | None = None
    int8_tops: float | None = None
    fp4_tflops: float | None = None
    link: str = "pcie"  # one of `LINKS`, which joins the GPUs of a node
    # The speeds of the three links are per GPU and in one direction.
    link_gb_s: float | None = None
    host_link_gb_s: float = 32
    network_gb_s: float = 50
    gpus_per_node: int = 8
    link_domain_gpus: int | None = None  # the GPUs that NVLink joins, where it spans nodes
    boost_mhz: float | None = None
    mig_slices: int | None = None  # 7 or 4, if it has MIG
    plan_default: bool = False  # whether `plan` considers it when no GPU is named
    usd_per_hour: float | None = None
    sources: str = ""
    host_speed: float | None = None  # of its host's CPU, as --host-speed, where that is known

    def __post_init__(self) -> None:
        if not self.id.strip():
            raise InputError("id is empty. Give the device a name, or remove that line.")
        if self.link not in LINKS:
            raise InputError(f"link is {self.link!r}. Use one of: {', '.join(LINKS)}.")
        if self.link in ("nvlink", "xgmi") and self.link_gb_s is None:
            raise InputError(f"link {self.link!r} has no speed. Add link_gb_s, for one direction.")
        if (self.system_share or 0) >= 1:
            raise InputError(f"system_share is {self.system_share}. Give a share, like 0.25.")
        low, high = _NUMBER_RANGE
        for key, value in vars(self).items():
            if type(value) in (int, float) and not low <= value <= high:
                raise InputError(f"{key} is {value}. Give a value from {low} to {high:,.0f}.")

    @property
    def is_desktop(self) -> bool:
        """Whether it is sold for desktops, whose hosts have less memory than servers."""
        return self.gpus_per_node == 1 or any(map(_DESKTOP_BRANDS.search, self.names))

    @property
    def has_unified_memory(self) -> bool:
        """Whether its memory is also the host's, so that nothing can be offloaded there."""
        return self.system_share is not None

    @property
    def domain_gpus(self) -> int:
        """The GPUs that reach each other without the network: an NVLink domain, or else a node."""
        return self.link_domain_gpus or self.gpus_per_node

    @property
    def memory_bytes(self) -> float:
        """The memory that a job can have.

        It is the driver's total, less the driver's reserve or the system's share of a unified one.
        """
        if self.system_share:
            return (self.memory_mib - (self.reserved_mib or 0)) * MIB * (1 - self.system_share)
        return (self.memory_mib - (self.reserved_mib or _USUAL_RESERVE_MIB)) * MIB

    @property
    def total_bytes(self) -> float:
        """The memory of which engines take their fractions. CUDA counts the system's share too."""
        system_share = (self.cuda_capability and self.system_share) or 0
        return self.memory_bytes / (1 - system_share)

    @property
    def bytes_per_s(self) -> float:
        """The peak bandwidth of its memory."""
        return self.bandwidth_gb_s * 1e9

    @property
    def is_cpu(self) -> bool:
        """Whether it is a CPU that `profile` has described."""
        return self.vendor == "CPU"

    @property
    def l2_bytes(self) -> float:
        """The size of its L2 cache, or 0 if that is unknown."""
        return (self.l2_mib or 0) * MIB

    @property
    def cuda_capability(self) -> float | None:
        """The compute capability as a number, such as 9.0, or None if it is no CUDA GPU."""
        is_cuda = re.fullmatch(r"\d+\.\d", self.compute_capability)
        return float(self.compute_capability) if is_cuda else None

    def _tflops(self, dtype: str) -> float | None:
        return {
            "fp32": self.fp32_tflops,
            "tf32": self.tf32_tflops or self.fp32_tflops,
            "fp16": self.fp16_tflops,
            "bf16": self.bf16_tflops,
            "fp8": self.fp8_tflops,
            "int8": self.int8_tops,
            "fp4": self.fp4_tflops,
            "mxfp8": self.fp4_tflops and self.fp8_tflops,  # Block scaling came with fp4.
        }.get(DTYPES[dtype].math or "")

    def computes_in(self, dtype: str) -> bool:
        """Tell whether it has a peak for this type, and so multiplies in it natively."""
        return self._tflops(dtype) is not None

    def flops_per_s(self, dtype: str) -> float:
        """Return the peak for a type. One that has none is weight-only, and multiplies in fp16."""
        return (self._tflops(dtype) or self.fp16_tflops) * 1e12


@cache
def catalogue() -> dict[str, Device]:
    """Return the shipped GPUs by id."""
    return {
        name: Device(name, **entry | {"names": tuple(entry.get("names", ()))})
        for name, entry in shipped_toml("devices.toml").items()
    }


@cache
def _by_name() -> dict[str, Device]:
    """Index the catalogue by each name, in lower case and also without brand and punctuation.

    Where that makes two names alike, the GPU with the shorter one wins.
    """
    names = [(name, d) for d in catalogue().values() for name in (d.id, *d.names)]
    names.sort(key=lambda pair: -len(pair[0]))
    return {squeezed(name): d for name, d in names} | {name.lower(): d for name, d in names}


@cache
def _parsed_names(device: Device) -> list[GpuName]:
    return [parse_name(name) for name in (device.id, *device.names)]


def _form(device: Device) -> str:
    """Return the form factor, which the link implies."""
    return "pcie" if device.link == "pcie" else MODULE


def _candidates(name: str) -> list[Device]:
    """List the GPUs that agree with all that a name states, and of those the likeliest."""
    stated = parse_name(name)
    found = [
        device
        for device in catalogue().values()
        if agrees(stated, _parsed_names(device), _form(device), device.memory_mib / 1024)
        and not contradicts(name, device.vendor, device.architecture)
    ]
    # "H100 PCIe" is not the NVL card, though that is a PCIe card too.
    if stated.forms:
        named = [d for d in found if any(n.forms == stated.forms for n in _parsed_names(d))]
        found = named or found
    errors = {device: size_error(stated, device.memory_mib / 1024) for device in found}
    found = [device for device in found if errors[device] == min(errors.values())]
    # In whatever it leaves open, a name means the same GPU as the chip's name alone does.
    if usual := _by_name().get(stated.chip):
        if usual in found:
            return [usual]
        return [device for device in found if _form(device) == _form(usual)] or found
    return found


@lru_cache(maxsize=1024)
def find_device(name: str) -> Device | None:
    """Return the one GPU of the catalogue that a name can mean, or None."""
    if device := _by_name().get(name.lower()) or _by_name().get(squeezed(name)):
        return None if contradicts(name, device.vendor, device.architecture) else device
    found = _candidates(name)
    return found[0] if len(found) == 1 else None


def reported_device(name: str, memory_mib: float | None) -> Device | None:
    """Return the GPU for which a driver gives this name and this memory, or None.

    One name may cover two cards, as with the RTX 3060 of 8 and of 12 GB. A chip with unified memory
    is the same at every size.
    """
    device = find_device(name)
    if not (device and memory_mib) or device.has_unified_memory:
        return device
    return device if abs(memory_mib / device.memory_mib - 1) < _SAME_CARD_TOLERANCE else None


def devices_with_chip(name: str) -> list[Device]:
    """List the GPUs whose chip is the name or one of its words, as in NVIDIA A100-PG509-200."""
    words = {parse_name(name).chip, *re.split(r"[\W_]+", name.lower())}
    return [d for d in catalogue().values() if any(n.chip in words for n in _parsed_names(d))]


def devices_like(name: str, sms: int, memory_mib: float | None, capability: str) -> list[Device]:
    """List the GPUs that come nearest to what a driver reports, the likeliest first.

    `capability` is such as 8.0, or 9.4 for AMD's gfx942, or empty. A board that bears no product's
    name is mostly a module, so those lead unless the name says PCIe.
    """

    def is_near(value: float | None, own: float) -> bool:
        return value is None or abs(value / own - 1) < _SAME_CARD_TOLERANCE

    near = [
        device
        for device in catalogue().values()
        if device.compute_capability
        and capability in ("", re.sub(r"gfx(\d+)(\d)\w", r"\1.\2", device.compute_capability))
        and is_near(sms, device.sms)
        and is_near(memory_mib, device.memory_mib)
    ]
    least = min((abs(device.sms - sms) for device in near), default=0)
    form = "pcie" if "pcie" in name.lower() else MODULE
    return sorted(
        (device for device in near if abs(device.sms - sms) == least),
        key=lambda device: (_form(device) != form, not device.plan_default),
    )


def similar_devices(name: str) -> str:
    """For a message, list the GPUs with the same chip, or else those with the nearest names."""
    if same_chip := devices_with_chip(name):
        listed = _candidates(name) or same_chip
        return ", ".join(f"{d.id} ({d.memory_mib / 1024:.0f} GiB)" for d in listed)
    # A name without RTX is compared with all GPUs, and one with it only with RTX cards.
    series = {
        key: device.id
        for key, device in _by_name().items()
        if key == squeezed(key) and ("rtx" in device.id or "rtx" not in name.lower())
    }
    spellings = nearest(parse_name(name).chip, series).split(", ")
    return ", ".join(dict.fromkeys(series[spelling] for spelling in spellings))


def is_device_file(name: str) -> bool:
    """Tell whether a value of --gpu is a file's path, and not a name."""
    return name.lower().endswith(".toml")


def load_device(gpu: StrPath) -> Device:
    """Load the device that --gpu gives, from the catalogue or from a TOML file."""
    name = path_text(gpu)
    if is_device_file(name):
        return _read_device(name)
    from .mig import find_slice  # Slices are made from this module's devices.

    if device := find_device(name) or find_slice(name):
        return device
    cause = "may mean several GPUs" if _candidates(name) else "is not in the catalogue"
    raise InputError(
        f"--gpu {name!r} {cause}. The nearest names are {similar_devices(name)}. "
        "`roofcast gpus` lists all, or describe your own in a TOML file."
    )


def _read_device(path: str) -> Device:
    document = read_toml(path)
    with error_context(path):
        check_format(document, FORMAT)
        check_keys(document, ["format", "like", *(field.name for field in fields(Device))])
        inherited = {}
        if like := document.get("like"):
            if (model := find_device(str(like))) is None:
                raise InputError(f"like = {like!r} is not in the catalogue. See `roofcast gpus`.")
            inherited = asdict(model) | {"names": (), "sources": "", "plan_default": False}
        return validate(Device, inherited | {"id": Path(path).stem} | document)
