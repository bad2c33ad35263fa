"""How many operators a CPU-second a vectorised sweep prices.

python benchmarks/speed/kernel_sweep.py
"""

import time

import numpy as np

from roofcast.estimators.kernel.constants import Library
from roofcast.estimators.kernel.timer import KernelTimer
from roofcast.estimators.serving.pricing import EnginePricer
from roofcast.models.base.ops import Gemm
from roofcast.models.hardware.devices import load_device
from roofcast.models.records.calibration import load_calibration
from roofcast.models.serving.engines import load_engine


def main() -> None:
    calibration, device = load_calibration(), load_device("h100")
    widths = np.arange(1024.0, 8193, 1024)
    sweep = Gemm(
        "", "bf16", *(axis.ravel() for axis in np.meshgrid(np.arange(1.0, 4097), widths, widths))
    )
    timer = KernelTimer(calibration)
    for name, price in {
        "analytic": EnginePricer(device, calibration, load_engine()).one,
        "corrected": lambda op: timer.time_s(op, device, Library("vllm", "0.24.0")),
    }.items():
        start_s = time.process_time()
        count = len(price(sweep))
        print(f"{count / (time.process_time() - start_s):10,.0f} a CPU-second, {name}")


if __name__ == "__main__":
    main()
