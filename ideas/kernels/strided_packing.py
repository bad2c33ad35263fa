"""Strided blocks in a GPU's memory, packed into one dense message.

The study `tempi` uses it.
"""

from typing import Annotated, get_args

from pydantic import Field

from ...estimators.graphs.input_pipeline import pack_s
from ...models.base.errors import InputError
from ...models.graphs.input_pipeline import Packing, Rows
from ...models.records.calibration import load_calibration
from .. import Figures, GpuSetup

_Bytes = Annotated[int, Field(gt=0, le=2**40)]


class Setup(GpuSetup):
    """A message made of blocks that start `pitch_bytes` apart."""

    message_bytes: _Bytes
    block_bytes: _Bytes
    pitch_bytes: _Bytes
    packing: Packing = "on_gpu"


def run(setup: Setup) -> Figures:
    """Return the seconds of every way of packing, and the speed of the chosen one."""
    if setup.block_bytes > min(setup.pitch_bytes, setup.message_bytes):
        raise InputError("block_bytes exceeds pitch_bytes or message_bytes. Lower it.")
    rows = Rows(setup.message_bytes / setup.block_bytes, setup.block_bytes, setup.pitch_bytes)
    device = setup.device
    calibration = load_calibration(setup.calibration)
    times_s = {f"{each}_s": pack_s(rows, each, device, calibration) for each in get_args(Packing)}
    return times_s | {"bytes_per_s": setup.message_bytes / times_s[f"{setup.packing}_s"]}
