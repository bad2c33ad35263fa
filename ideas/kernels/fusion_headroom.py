"""How much faster than PyTorch any kernel could do each task of a suite.

The studies `concur`, `kernel-agents`, `makora` and `mtmc` use it.
"""

import statistics
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from roofcast import InputError

from ...fitting.commands.bounds import Bound
from .. import Figures, GpuSetup, rowwise_row

_PRODUCTS = ("gemm", "conv2d")


@dataclass(frozen=True, kw_only=True)
class Task:
    """A GEMM or convolution, as a row of a kernels table, and the element-wise kernels after it."""

    product: dict[str, Any]
    then: Annotated[list[Literal["relu", "gelu", "add", "mul"]], Field(max_length=32)]


class Setup(GpuSetup):
    """A suite of fp32 tasks, and what the baseline and the tuned kernel may each do."""

    tasks: Annotated[list[Task], Field(min_length=1, max_length=64)]
    tuned_dtype: str = "tf32"  # The tuned kernel may multiply in this type.
    fused: bool = True  # The tuned kernel does the element-wise work in its epilogue.
    compiled: bool = False  # The baseline does all of that in one further kernel.


def _output_shape(product: dict[str, Any]) -> tuple[int, int]:
    """Return the rows and columns of a product's output. An image has a row for each channel."""
    size = {"batch": 1, "stride": 1, "padding": 0} | product
    if size["op"] == "gemm":
        return size["batch"] * size["m"], size["n"]
    span = size["image_size"] + 2 * size["padding"] - size["kernel_size"]
    return size["batch"] * size["n"], (span // size["stride"] + 1) ** 2


def _priced(task: Task, setup: Setup) -> tuple[Bound, float]:
    """Return the baseline's estimate, and the tuned kernel's least time in microseconds."""
    if task.product.get("op") not in _PRODUCTS:
        raise InputError(f"a task's product needs an op. Use one of: {', '.join(_PRODUCTS)}.")
    least_us = setup.bound([task.product | {"dtype": setup.tuned_dtype}]).fused_us
    if any(isinstance(value, str) for key, value in task.product.items() if key != "op"):
        raise InputError("a task's product has text beside its op. Give only its sizes.")
    passes = [rowwise_row(op, *_output_shape(task.product)) for op in task.then]
    if passes and not setup.fused:
        least_us += setup.bound(passes).unfused_us
    baseline = [task.product, *(passes[:1] if setup.compiled else passes)]
    return setup.bound([row | {"dtype": "fp32", "library": "torch"} for row in baseline]), least_us


def run(setup: Setup) -> Figures:
    """Return the suite's speedups, if every tuned kernel reached its datasheet bound."""
    priced = [_priced(task, setup) for task in setup.tasks]
    speedups = [baseline.estimated_us / least_us for baseline, least_us in priced]
    return {
        "mean_speedup": statistics.fmean(speedups),
        "geometric_mean_speedup": statistics.geometric_mean(speedups),
        "least_speedup": min(speedups),
        "most_speedup": max(speedups),
        "baseline_us": sum(baseline.estimated_us for baseline, _ in priced),
        "baseline_moved_bytes": sum(baseline.bytes_moved for baseline, _ in priced),
        "baseline_energy_j": sum(baseline.energy_j for baseline, _ in priced),
    }
