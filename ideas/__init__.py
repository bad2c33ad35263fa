"""Small models of systems that only one or two studies need, built on the public functions.

A study names one as `command = "idea:MODULE"`. A new idea is a module in `kernels/`, `training/` or
`systems/`. It has a `Setup`, which extends one of the classes here and whose fields are the
scenario's keys, and `run(setup)`, which returns figures by name. Its docstring names its study,
whose file in `data/studies/` lists the sources and the assumptions. An idea holds only the keys
and the figures that its study needs, so they are no promised interface.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, dataclass_transform

from pydantic import Field

import roofcast

from ..fitting.commands.bounds import Bound
from ..models.checkpoints.catalogue import load_model
from ..models.hardware.devices import Device, load_device
from ..models.llm.architecture import Architecture
from ..models.records.calibration import Calibration, load_calibration
from ..planners.training.results import TrainingOption

Figures = Mapping[str, object]
"""What `run` returns. A study's `figure` is arithmetic on these names."""
KernelRow = dict[str, int | str]
"""A row of the table of kernels that `roofcast.bound` takes."""
Count = Annotated[int, Field(gt=0, le=2**40)]  # A key that lengthens a run has a tighter limit.
Share = Annotated[float, Field(ge=0, le=1)]
PositiveShare = Annotated[Share, Field(gt=0)]


@dataclass_transform(kw_only_default=True, frozen_default=True)
@dataclass(frozen=True, kw_only=True)
class GpuSetup:
    """The base of every `Setup`. Each subclass is a frozen dataclass that takes only keywords."""

    gpu: str
    calibration: str | None = None

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)

    @property
    def gpu_options(self) -> dict[str, Any]:
        """These keys, as arguments for a public function."""
        return {"gpu": self.gpu, "calibration": self.calibration}

    @property
    def device(self) -> Device:
        """The GPU's specification."""
        return load_device(self.gpu)

    @property
    def constants(self) -> Calibration:
        """The calibration's fitted constants."""
        return load_calibration(self.calibration)

    def bound(self, rows: Sequence[Mapping[str, object]]) -> Bound:
        """Return the estimated time of a table of kernels, and its bound, on this GPU."""
        return roofcast.bound(rows, **self.gpu_options)


class ModelSetup(GpuSetup):
    """The base of a `Setup` that runs a model."""

    model: str

    @property
    def options(self) -> dict[str, Any]:
        """The model and the GPU, as arguments for a public function."""
        return self.gpu_options | {"model": self.model}

    @property
    def architecture(self) -> Architecture:
        """The shape of the language model."""
        return load_model(self.model)

    def train(self, advice: str, **options: Any) -> TrainingOption:
        """Return the fastest layout that trains the model, or else refuse with `advice`."""
        plan = roofcast.train(**self.options, **options)
        if not plan.options:
            raise roofcast.InputError(f"{plan.message} {advice}")
        return plan.options[0]


class ServingSetup(ModelSetup):
    """The base of a `Setup` that serves requests of one size."""

    input_tokens: Count
    output_tokens: Count

    @property
    def request_options(self) -> dict[str, Any]:
        """The model, the GPU and the requests' size, as arguments for `estimate` or `simulate`."""
        return self.options | {
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
        }


def gemm_row(m: int, k: int, n: int, batch: int = 1, calls: int = 1) -> KernelRow:
    """Return a row for fp32 GEMMs of an m x k by a k x n matrix, `batch` of them in each call."""
    return {"op": "gemm", "dtype": "fp32", "m": m, "k": k, "n": n, "batch": batch, "calls": calls}


def rowwise_row(op: str, m: int, n: int, calls: int = 1) -> KernelRow:
    """Return a row for an fp32 kernel such as "add" or "softmax", with m x n outputs."""
    return {"op": op, "dtype": "fp32", "m": m, "n": n, "calls": calls}


def bottleneck(parts: Mapping[str, float]) -> str:
    """Return the name of the largest part."""
    return max(parts, key=parts.__getitem__)


def speed_of_light(roofs_s: Mapping[str, float]) -> dict[str, float | str]:
    """Return the least time of a kernel that works on all its roofs at once, and the slowest."""
    return {"bound_us": 1e6 * max(roofs_s.values()), "bound_by": bottleneck(roofs_s)}


def clock_hz(device: Device) -> float:
    """Return the GPU's boost clock."""
    if device.boost_mhz is None:
        raise roofcast.InputError(f"{device.id} has no clock. Add boost_mhz to a device file.")
    return 1e6 * device.boost_mhz
