"""Runs the tests that are marked `gpu`. On the CPU they are collected, and skip."""

import os
from collections import Counter
from typing import Any

import pytest

from ..environment import ROOT
from .run import Run


class _Recorder:
    """A plugin that saves each test's outcome as it comes."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.outcomes = Counter[str]()

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self.outcomes[report.outcome] += 1
            self._run.results.save("tests", **{report.nodeid: report.outcome})
        if report.failed:  # The stage may be stopped before pytest prints its summary.
            print(report.longreprtext)


def run_tests(run: Run) -> None:
    """Fail if a test does, or if none ran on a GPU."""
    is_gpu = run.device == "cuda"
    os.environ["ROOFCAST_TEST_GPU"] = "1" * is_gpu
    # With several GPUs, Transformers' Trainer would split each batch between them.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    # Other files import packages that this machine may lack.
    files = sorted(ROOT.glob("tests/**/test_*.py"))
    marked = [str(path) for path in files if b"@pytest.mark.gpu" in path.read_bytes()]
    recorder = _Recorder(run)
    options = ["-m", "gpu", "-v", "--tb=short", "-p", "no:cacheprovider"]
    status = pytest.main([*options, "--continue-on-collection-errors", *marked], [recorder])
    if status or (is_gpu and not recorder.outcomes["passed"]):
        run.failures.append("pytest -m gpu")
