"""Shipped facts, as files: GPUs, prices, models, engines, workloads, examples and studies.

Each TOML file opens with a comment on its keys. `tools/` has other programs' settings as tables,
and `calibration.json` has the constants that `roofcast refit` fitted.
"""

from pathlib import Path

FOLDER = Path(__file__).parent
