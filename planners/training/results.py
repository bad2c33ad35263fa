"""The answer of `train`."""

from dataclasses import dataclass, field

from ...estimators.intervals import Certainty
from ...estimators.training.campaign import WholeRun
from ...models.hardware.bills import Billed
from ...models.hardware.edits import RoofSensitivity
from ...models.records.results import Record, Result
from ...models.training.defaults import Options
from .candidate import Step


@dataclass(frozen=True)
class TrainingOption(Billed):
    """One layout that fits, with its step time, its memory and its framework's settings.

    `docs/training.md` explains each field.
    """

    dp: int
    tp: int
    pp: int
    cp: int
    ep: int
    micro_batch: int
    micro_batches: list[int]  # in a step, for each kind of data-parallel rank
    virtual_stages: int
    stage_layers: list[int]
    zero: int
    shard_group: int
    recompute: str
    offload: str
    sequence_parallel: bool
    method: str
    framework: str
    step_s: float
    step_s_low: float
    step_s_high: float
    tokens_per_s_per_gpu: float
    mfu: float
    time_s: dict[str, float]  # where the step's time goes
    bound_by: str
    peak_bytes: int
    at_peak: dict[str, int]  # the bytes of each part
    verdict: str
    oom_chance: float
    host_bytes: int
    cxl_bytes: int
    drive_bytes: int
    power_w: float
    usd_per_hour: float | None
    run: WholeRun | None
    certainty: Certainty
    settings: str
    settings_for: str
    settings_version: str
    settings_usage: str
    settings_env: dict[str, str]
    settings_code: str
    settings_omit: list[str]
    scenario: str
    _step: Step = field(repr=False, compare=False)  # for the plot of the pipeline


@dataclass(frozen=True)
class Remedy:
    """A change to the question with which a layout fits, or is much faster."""

    options: dict[str, object]  # as arguments of `train`
    text: str  # the same, as command-line flags
    step_s: float
    alters_results: bool  # whether it changes what is learned


@dataclass(frozen=True)
class TrainingPlan(Result):
    """The fastest layouts of a training job, or what would make one fit."""

    model: str
    gpu: str
    gpus: int
    other_gpu: str | None
    other_gpus: int
    seq_len: int
    global_batch: int
    options: list[TrainingOption]
    learning_changed_by: str | None  # the flags that `try_lossy` added
    message: str | None  # why there is no option
    changes: list[Remedy]
    sensitivity: list[RoofSensitivity] | None
    warnings: list[str]
    record: Record
    _values: Options = field(repr=False, compare=False)  # the question, with any instance it chose
