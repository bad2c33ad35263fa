"""Ideas that only studies need, built on the public functions and protocols.

A study names one as `command = "idea:MODULE"`. The module has a frozen `Setup`, whose fields are
the scenario's keys, and `run(setup)`, which returns figures by name.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import roofcast

from ..fitting.commands.bounds import Bound
from ..models.hardware.devices import Device, load_device


@dataclass(frozen=True, kw_only=True)
class OnGpu:
    """What every `Setup` starts from."""

    gpu: str
    calibration: str | None = None

    @property
    def gpu_options(self) -> dict[str, Any]:
        """The arguments to pass on to each public function."""
        return {"gpu": self.gpu, "calibration": self.calibration}

    @property
    def device(self) -> Device:
        return load_device(self.gpu)

    def bound(self, rows: Sequence[Mapping[str, object]]) -> Bound:
        return roofcast.bound(rows, **self.gpu_options)
