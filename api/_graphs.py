"""Estimating an operator graph."""

from typing import Any

from roofcast.estimators.graphs.estimate import GraphRun, estimate_graph
from roofcast.models.base.settings import declared_options, taking, text
from roofcast.models.files import StrPath
from roofcast.models.graphs.catalogue import GraphJob
from roofcast.models.hardware.devices import load_device
from roofcast.models.records.calibration import load_calibration
from roofcast.models.scenarios.options import with_design


@taking(GraphJob)
def graph(
    model: str, *, gpu: StrPath, calibration: StrPath | None = None, **design: Any
) -> GraphRun:
    """One step of a vision or diffusion network, a search or a sort, operator by operator.

    `design` takes `batch`, `train` and the other options of docs/graphs.md.
    """
    known = declared_options(GraphJob)
    given = with_design({"design": design}, known)
    values = {key: known[key].parse(key, each) for key, each in given.items() if each is not None}
    job, device = GraphJob(**values), load_device(text("gpu", gpu))  # type: ignore[arg-type]
    return estimate_graph(text("model", model), job, device, load_calibration(calibration))
