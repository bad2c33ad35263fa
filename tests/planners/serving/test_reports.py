"""Cases from other tools' public bug reports, each with the value that its report settles."""

import json
from functools import reduce
from operator import getitem

import pytest

# Under the default token budget, which this case only assumes, a full step is the same at 32 and
# at 64 clients, so nothing can give the 30% that the measured gap grew by. An H200 would come
# within the tolerance only by being slower at it than an H100.
UNEXPLAINED = "At 64 clients the measured gap grew by 30%"
# The features that some cases need, and that roofcast lacks.
LACKING = ("a training objective",)


def marked(case):
    is_known = case["fault"].startswith(UNEXPLAINED)
    miss = pytest.mark.xfail(is_known, reason="the run's token budget is not known", strict=True)
    return pytest.param(case, marks=miss, id=f"{case['report']}:{case['key']}")


def pytest_generate_tests(metafunc):
    """One test for each case that needs no feature which roofcast lacks."""
    file = metafunc.config.rootpath.parent / "shared" / "faults" / "reports.json"
    cases = json.loads(file.read_text()) if file.is_file() else []
    cases = [case for case in cases if not (case["needs"] or "").startswith(LACKING)]
    metafunc.parametrize("case", list(map(marked, cases)))


def test_a_reported_case_gives_its_right_value(case, shared, monkeypatch, run):
    monkeypatch.chdir(shared)
    answer = run(*case["args"], "--json").json
    keys = (int(key) if key.isdigit() else key for key in case["key"].split("."))
    value = reduce(getitem, keys, answer)
    assert value == pytest.approx(case["right"], rel=case["tolerance"])
