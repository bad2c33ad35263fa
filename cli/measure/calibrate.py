"""`roofcast calibrate`."""

from typing import Annotated

import typer

from .. import options as o
from ..output import call, show


def calibrate(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Tables, or tools' output.")
    ],
    out: Annotated[str, o.general("FILE", "Where to write the calibration.")],
    model: Annotated[str | None, o.design("MODEL", "The model that a tool's file is of.")] = None,
    gpu: o.Gpu = None,
    tp: o.Tp = None,
    pp: o.Pp = None,
    ep: o.Ep = None,
    engine: o.Engine = None,
    engine_version: o.EngineVersion = None,
    weight_dtype: o.WeightDtype = None,
    kv_dtype: o.KvDtype = None,
    max_num_seqs: o.MaxNumSeqs = None,
    max_batched_tokens: o.MaxBatchedTokens = None,
    op: Annotated[str | None, o.design("NAME", "The collective, if nccl-tests omits it.")] = None,
    calibration: o.Calibration = None,
    as_json: o.Json = False,
) -> None:
    """Fit to your own measurements; three rows are enough."""
    answer = call("calibrate", locals())
    from ...reports.text.fitting import calibrated_text

    show(answer, calibrated_text, as_json)
