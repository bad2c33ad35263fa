"""Estimating an operator graph."""

from typing import Annotated, Unpack

import roofcast
from roofcast._command import CalibrationFile, Gpu, command
from roofcast._option_types import GraphOptions
from roofcast.models.base.settings import Option, build, declared_options, parse, text
from roofcast.models.graphs.job import GraphJob
from roofcast.models.hardware.devices import load_device
from roofcast.models.hardware.edits import Hardware
from roofcast.models.records.calibration import load_calibration

_OPTIONS = declared_options(GraphJob) | {"host_speed": declared_options(Hardware)["host_speed"]}
_NAME_HELP = "Such as resnet50, vit_base_patch16_224, qwen_image, knn_sift1m or radix_sort32."


@command(_OPTIONS, common=("gpu", "batch", "dtype", "train"))
def graph(
    model: Annotated[str, Option("NAME", _NAME_HELP, text)],
    *,
    gpu: Gpu,
    calibration: CalibrationFile = None,
    **options: Unpack[GraphOptions],
) -> "roofcast._types.GraphRun":
    """One step of a vision or diffusion network, a search or a sort, operator by operator."""
    from roofcast.estimators.graphs.estimate import estimate_graph

    values = parse(options, _OPTIONS)
    device = build(Hardware, values).edited(load_device(gpu))
    return estimate_graph(model, build(GraphJob, values), device, load_calibration(calibration))
