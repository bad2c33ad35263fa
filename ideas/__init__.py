"""Small models of systems that only one or two studies need, built on the public functions.

A study names one as `command = "idea:MODULE"`. A new idea is a module in `kernels/`, `training/` or
`systems/`. It has a `Setup`, which extends one of the classes here and whose fields are the
scenario's keys, and `run(setup)`, which returns figures by name. Its docstring names its study,
whose file in `data/studies/` lists the sources and the assumptions.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, dataclass_transform

from pydantic import PositiveInt

import roofcast

from ..fitting.commands.bounds import Bound
from ..models.checkpoints.catalogue import load_model
from ..models.hardware.devices import Device, load_device
from ..models.llm.architecture import Architecture
from ..planners.training.results import TrainingOption

Figures = Mapping[str, object]
"""What `run` returns. A study's `figure` is arithmetic on these names."""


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

    input_tokens: PositiveInt
    output_tokens: PositiveInt

    @property
    def request_options(self) -> dict[str, Any]:
        """The model, the GPU and the requests' size, as arguments for `estimate` or `simulate`."""
        return self.options | {
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
        }
