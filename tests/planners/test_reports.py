"""Cases from other tools' public bug reports, each with the value that its report settles."""

import json
from functools import reduce

import pytest


def pytest_generate_tests(metafunc):
    """One test for each case that needs no feature which roofcast lacks."""
    file = metafunc.config.rootpath.parent / "shared" / "faults" / "reports.json"
    cases = json.loads(file.read_text()) if file.is_file() else []
    cases = [case for case in cases if case["needs"] is None]
    metafunc.parametrize("case", cases, ids=lambda case: f"{case['report']}:{case['key']}")


def test_a_reported_case_gives_its_right_value(case, shared, monkeypatch, run):
    monkeypatch.chdir(shared)
    answer = run(*case["args"], "--json").json
    value = reduce(dict.__getitem__, case["key"].split("."), answer)
    assert value == pytest.approx(case["right"], rel=case["tolerance"])
