"""The table of views names classes and functions in strings, which no type checker follows."""

import importlib
import pkgutil
import subprocess
import sys

import roofcast
from roofcast.models.records.results import Displayable
from roofcast.reports import display
from roofcast.reports.formatting import listing, table


def subclasses(kind):
    return {each for child in kind.__subclasses__() for each in {child} | subclasses(child)}


def test_every_result_has_a_view_and_every_view_exists():
    for folder in ("profilers", "estimators", "sim", "fitting", "planners"):
        package = importlib.import_module(f"{roofcast.__name__}.{folder}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    results = subclasses(Displayable)
    assert display.VIEWS.keys() <= {result.__name__ for result in results}
    for result in (result for result in results if not result.__subclasses__()):
        assert any(base.__name__ in display.VIEWS for base in result.__mro__), result
    for view in display.VIEWS.values():
        paths = [("text", view.text), ("plots", view.plots), ("text", view.headline)]
        assert all(display._function(f"{home}.{name}") for home, name in paths if name)


def test_printing_a_memory_estimate_loads_no_heavy_library():
    program = "import sys, roofcast; str(roofcast.memory('llama-3.1-8b', gpu='h100')); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"pandas", "scipy", "matplotlib", "simpy", "torch"}.isdisjoint(loaded)


def test_columns_of_figures_are_aligned_right_and_words_left():
    rows = [{"GPUs": "8 x l4", "limit": "host", "cost": "-"}, {"GPUs": "16 x l4", "limit": "compute", "cost": "12.50"}]  # fmt: skip
    assert table(rows).splitlines() == [
        "GPUs     limit     cost",
        "8 x l4   host         -",
        "16 x l4  compute  12.50",
    ]
    assert table([]) == listing([]) == ""


def test_a_column_with_nothing_in_it_is_left_out():
    rows = [{"n": 0, "none": None, "blank": "", "some": None}, {"n": 1234, "none": None, "blank": "", "some": True}]  # fmt: skip
    assert table(rows).split() == ["n", "some", "0", "-", "1,234", "yes"]
