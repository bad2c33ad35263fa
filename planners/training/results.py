"""The answer of `train`."""

from dataclasses import dataclass, field

from ...estimators.intervals import Certainty
from ...estimators.training.campaign import WholeRun
from ...models.datasets.batches import DatasetSummary
from ...models.hardware.bills import Billed
from ...models.hardware.edits import RoofSensitivity
from ...models.records.results import Configurable, Record
from ...models.training.defaults import Options
from .candidate import Step


@dataclass(frozen=True)
class RolloutPlan:
    """How a GRPO job generates, and its iteration. `docs/post-training.md` explains each field."""

    place: str  # colocate, server or generate
    trainer_gpus: int
    gpus: int  # that generate, which are the trainer's own unless there is a server
    tp: int
    engine: str
    memory_fraction: float | None
    kv_pool_tokens: int | None
    sleeps: bool
    is_async: bool
    completions: int  # in an iteration
    mean_completion_tokens: int
    updates: float  # the optimizer steps of an iteration
    iteration_s: float
    phase_s: dict[str, float]
    phase_bytes: dict[str, int]  # the peak of a trainer's GPU
    command: str | None  # starts one replica of the engine


@dataclass(frozen=True)
class TrainingOption(Billed):
    """One layout that fits, with its step time, its memory and its framework's settings.

    `docs/training.md` explains each field.
    """

    gpu: str
    gpus: int
    usd: float | None  # of the run or, if none is given, of a million tokens
    usd_low: float | None
    usd_high: float | None
    run_s: float  # for the same work
    run_s_low: float
    run_s_high: float
    within_s: float  # by which it ends, at the plan's confidence
    global_batch: int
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
    padding_share: float | None  # of the tokens computed, for a data set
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
    rollout: RolloutPlan | None  # under GRPO
    _step: Step = field(repr=False, compare=False)  # for the plot of the pipeline
    diff: str | None = None  # what a --config must change to give this job
    note: str | None = None  # what the diff cannot do


@dataclass(frozen=True)
class Remedy:
    """A change to the question with which a layout fits, ends in time, or is much faster."""

    options: dict[str, object]  # as arguments of `train`
    text: str  # the same, as command-line flags
    step_s: float
    alters_results: bool  # whether it changes what is learned
    run_s: float | None = None  # These two are given for a change that meets a deadline.
    usd: float | None = None
    diff: str | None = None  # the same change, against the files of a --config
    note: str | None = None  # what the diff cannot do


@dataclass(frozen=True)
class GpuType:
    """How one type of GPU fared in a search over several."""

    gpu: str
    cost_ratio: float | None  # its cost, or a lower bound on it, over that of the first option
    reason: str


@dataclass(frozen=True, kw_only=True)
class TrainingPlan(Configurable):
    """The fastest layouts or the cheapest GPUs for a training job, or what must change."""

    model: str
    gpu: str  # of the first option, or of what came nearest to being one
    gpus: int
    other_gpu: str | None
    other_gpus: int
    seq_len: int
    global_batch: int
    searched: list[str]  # which of `gpu` and `gpus` were left open
    dataset: DatasetSummary | None
    deadline_s: float | None
    confidence: float  # in percent
    usd_for: str  # "the run" or "a million tokens"
    options: list[TrainingOption] = field(default_factory=list)
    # Those that end much sooner than the first option, and a tight one that costs less. With no
    # option, it has any layout that may run, though it more likely runs out of memory.
    alternatives: list[TrainingOption] = field(default_factory=list)
    soonest: TrainingOption | None = None  # if none meets the deadline
    gpu_types: list[GpuType]
    learning_changed_by: str | None = None  # the flags that `try_lossy` added
    message: str | None = None  # why there is no option
    changes: list[Remedy] = field(default_factory=list)
    sensitivity: list[RoofSensitivity] | None = None
    warnings: list[str]
    record: Record
    _values: Options = field(repr=False, compare=False)  # the question, with any instance it chose
