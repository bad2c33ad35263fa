"""Lets the tests import the package benchmarks/, which makes small configs and compares models."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[4]))
