"""Lets the tests import the modules of oracles/ that generate cases and read answers."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "oracles"))
