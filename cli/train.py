"""`roofcast train`."""

from typing import Annotated

from ..models.base.settings import taking
from ..models.scenarios.options import TRAINING_GROUPS
from . import options as o
from .output import call, show


@taking(*TRAINING_GROUPS, annotate=o.as_option)
def train(
    model: o.Model,
    gpu: o.Gpu = None,
    gpus: Annotated[str | None, o.design("N", "How many GPUs the job has.")] = None,
    seq_len: Annotated[str | None, o.training("N", "The tokens of a sequence.")] = None,
    micro_batch: Annotated[str | None, o.training("N", "Sequences in a pass on one rank.")] = None,
    method: Annotated[str | None, o.training("NAME", "full, lora, qlora or dora.")] = None,
    tp: o.Tp = None,
    pp: o.Pp = None,
    ep: Annotated[str | None, o.design("N", "Spread the experts over so many GPUs.")] = None,
    weight_dtype: o.WeightDtype = None,
    try_lossy: Annotated[
        bool, o.general(None, "If nothing else fits, change what is learned.", "--try-lossy")
    ] = False,
    sensitivity: o.Sensitivity = False,
    top: Annotated[str | None, o.general("N", "How many options to list: 3.")] = None,
    prices: o.Prices = None,
    calibration: o.Calibration = None,
    save: Annotated[str | None, o.general("FILE", "Write the first option's scenario.")] = None,
    report: o.Report = None,
    as_json: o.Json = False,
    **design: object,
) -> None:
    """The fastest training layouts that fit. What you give is fixed, and the rest is searched.

    It needs --gpu, --gpus, --seq-len and --global-batch. MODEL may be a scenario file or
    example:NAME.
    """
    answer = call("train", locals())
    from ..reports.text.training import training_text

    show(answer, training_text, as_json, is_yes=bool(answer.options))
