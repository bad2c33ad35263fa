"""`roofcast graph`."""

from typing import Annotated, Any

import typer

from ..models.base.settings import taking
from ..models.graphs.catalogue import GraphJob
from . import options as o
from .output import call, show

_NAME_HELP = "Such as resnet50, vit_base_patch16_224, qwen_image, knn_sift1m or radix_sort32."


@taking(GraphJob, annotate=o.as_option)
def graph(
    model: Annotated[str, typer.Argument(metavar="NAME", help=_NAME_HELP)],
    gpu: o.Gpu,
    calibration: o.Calibration = None,
    as_json: o.Json = False,
    **design: Any,
) -> None:
    """One step of a vision or diffusion network, a search or a sort."""
    answer = call("graph", locals())
    from ..reports.text.graphs import graph_text

    show(answer, graph_text, as_json, is_yes=answer.fits)
