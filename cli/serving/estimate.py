"""`roofcast estimate`."""

from .. import options as o
from ..output import call, show


def estimate(
    model: o.Model,
    gpu: o.Gpu,
    input_tokens: o.InputTokens,
    output_tokens: o.OutputTokens,
    batch: o.Batch = None,
    tp: o.Tp = None,
    pp: o.Pp = None,
    ep: o.Ep = None,
    engine: o.Engine = None,
    engine_version: o.EngineVersion = None,
    weight_dtype: o.WeightDtype = None,
    kv_dtype: o.KvDtype = None,
    cuda_graphs: o.CudaGraphs = None,
    power_limit_w: o.PowerLimitW = None,
    clock_mhz: o.ClockMhz = None,
    calibration: o.Calibration = None,
    as_json: o.Json = False,
) -> None:
    """One static batch, operator by operator."""
    answer = call("estimate", locals())
    from ...reports.text.serving import estimate_text

    show(answer, estimate_text, as_json, is_yes=answer.fits)
