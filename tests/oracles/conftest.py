"""Lets the tests import the package oracles/, which generates cases and reads answers."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2]))
