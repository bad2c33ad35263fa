"""The `profile` command, which times kernels on this machine into a kernels table."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import tomli_w
import torch

from ...models.base.errors import InputError
from ...models.base.progress import Progress
from ...models.files import write_text
from ...models.files.csv_tables import as_csv
from ...models.hardware.devices import FORMAT, reported_device
from ...models.records.measurements import read_cases
from ...models.records.results import Result
from ..logs.imported import Cells
from . import transfers
from .backend import Backend
from .host import measured_host_speed
from .microbenchmarks import ColdWeights, cases, prepared
from .nvml import visible_gpus
from .sampler import Sampler, Samples

_COLUMNS = [
    *("id", "source", "gpu", "library", "library_version", "op", "dtype", "batch", "m", "n", "k"),
    *("seq_len", "heads", "kv_heads", "head_dim", "image_size", "kernel_size", "stride", "padding"),
    *("gpus", "bytes", "cold", "measured_time_us", "notes"),
]
_HEADROOM = 1.15  # a peak lies above the best that a kernel was seen to reach
_ASSUMED_TDP_W = 300


@dataclass(frozen=True)
class Profile(Result):
    """What a profile measured beside its table. docs/profiling.md explains the fields."""

    out: str
    device: str
    gpu: str
    torch_version: str
    rows: int
    resumed_rows: int
    rows_left: int
    peaks: dict[str, float]
    launch_us: float
    host_speed: float
    copies_gb_s: dict[str, float]
    drive_gb_s: float | None
    samples: Samples | None
    warnings: list[str]


def _earlier_rows(out: Path, device_name: str) -> dict[str, Cells]:
    """Return by id the rows that an earlier profile of this device left in the table."""
    if not out.exists():
        return {}
    rows = read_cases(out, "kernels")
    if any(row.text("notes") != device_name for row in rows) or rows[0].table.columns != _COLUMNS:
        raise InputError(
            f"{out}: is not a profile of {device_name}, so cannot be resumed. Name another --out."
        )
    # A device file lies beside the table, which names it without its folder.
    return {
        row.text("id") or "": {key: row.text(key) for key in _COLUMNS}
        | {"gpu": Path(row.text("gpu") or "").name}
        for row in rows
    }


def _write_device(path: Path, backend: Backend, peaks: dict[str, float]) -> None:
    """Write a device file for a device that the catalogue lacks."""
    facts = {
        "format": FORMAT,
        "id": re.sub(r"\W+", "-", backend.name).strip("-").lower(),
        **backend.facts,
        **{key: float(f"{max(_HEADROOM * rate, 1e-3):.3g}") for key, rate in peaks.items()},
        "tdp_w": _ASSUMED_TDP_W,
        "sources": f"The peaks are {_HEADROOM} times the best measured rates. tdp_w is assumed.",
    }
    write_text(path, tomli_w.dumps(facts))


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Run fp32 rows in fp32. Convolutions default to TF32, as do GEMMs in NVIDIA's containers."""
    matmul = torch.backends.cuda.matmul
    # From torch 2.9, the older switch cannot be read once the newer one has been set.
    had_tf32 = getattr(matmul, "fp32_precision", None) == "tf32" or matmul.allow_tf32
    matmul.allow_tf32 = False
    try:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield
    finally:
        matmul.allow_tf32 = had_tf32


def profile_machine(out: Path, device: str | None, budget_s: float, progress: Progress) -> Profile:
    """Time the kernels that the table `out` still lacks, for about `budget_s` at most.

    Each row is saved as it is measured, so that a later run can go on from there.
    """
    start_s = time.monotonic()
    backend = Backend(device)
    rows = _earlier_rows(out, backend.name)
    resumed_rows = len(rows)
    warnings = []
    known = reported_device(backend.name, backend.facts.get("memory_mib"))
    gpu = known.id if known else str(out.with_suffix(".toml"))
    todo = {str(n): case for n, case in enumerate(cases(backend), 1) if str(n) not in rows}
    common = {
        "source": "profile",
        "gpu": Path(gpu).name,
        "library": "torch",
        "library_version": str(torch.__version__),
        "notes": backend.name,
    }
    host_speed = measured_host_speed()  # before any other thread of ours starts
    sampler = Sampler(0.1) if backend.kind == "cuda" and visible_gpus() else None
    with torch.inference_mode(), _without_tf32(), sampler or nullcontext():
        progress("Measuring peaks and copies", 0)
        peaks = transfers.peaks(backend)
        launch_us = transfers.launch_us(backend)
        copies_gb_s = transfers.copies_gb_s(backend)
        drive_gb_s = transfers.drive_gb_s(out.parent)
        if not known and not Path(gpu).exists():  # its owner may have mended one that is there
            _write_device(Path(gpu), backend, peaks)
        weights = ColdWeights(backend.cache_bytes) if backend.kind == "cpu" else None
        for done, (name, case) in enumerate(todo.items()):
            spent_share = (time.monotonic() - start_s) / budget_s
            if spent_share >= 1 and done:
                break
            progress("Timing kernels", min(max(spent_share, done / len(todo)), 1))
            flush = bool(case["cold"]) and not (weights and case["op"] in weights.OPS)
            try:
                time_s = backend.time_s(prepared(case, backend.device, weights), flush)
            except RuntimeError as error:  # the device lacks the memory or the kernel
                warnings.append(f"Row {name}, {case['op']}, did not run: {str(error)[:100]}")
                continue
            rows[name] = {"id": name, **common, **case, "measured_time_us": f"{time_s * 1e6:.5g}"}
            write_text(out, as_csv([_COLUMNS, *(map(row.get, _COLUMNS) for row in rows.values())]))
    if backend.kind == "cpu" and device is None:
        warnings.append("torch finds no GPU or no driver, so this is the CPU's profile.")
    return Profile(
        out=str(out),
        device=backend.name,
        gpu=gpu,
        torch_version=common["library_version"],
        rows=len(rows),
        resumed_rows=resumed_rows,
        rows_left=resumed_rows + len(todo) - len(rows),
        peaks=peaks,
        launch_us=launch_us,
        host_speed=host_speed,
        copies_gb_s=copies_gb_s,
        drive_gb_s=drive_gb_s,
        samples=sampler.samples if sampler else None,
        warnings=warnings,
    )
