"""Reads a row of a training or a memory table as the job that it describes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from ...estimators.memory.overhead import Count
from ...estimators.training.count import stage_count
from ...estimators.training.memory import stage_memories
from ...estimators.training.step_builder import StepPlanner
from ...estimators.training.step_plan import StepPlan
from ...models.base.ops import Floats
from ...models.base.settings import build
from ...models.files.csv_tables import Row
from ...models.hardware.devices import Device, load_device
from ...models.hardware.edits import Hardware, with_host_speed
from ...models.llm.architecture import Architecture
from ...models.records.calibration import Calibration
from ...models.scenarios.options import parse_options, read_columns
from ...models.training.cluster import Cluster
from ...models.training.defaults import training_job
from ...models.training.job import GENERIC, Training, frameworks
from ...models.training.stages import check_stages
from ...sim.training.placement import data_parallel_groups
from ...sim.training.ranks import simulate_step
from .typed import ModelLoader, read_row

# The figures of each table. A measurement's column has the prefix `measured_`.
STEP_COLUMNS = ("step_s", "tokens_per_s_per_gpu")
PEAK_COLUMNS = {level: f"peak_{level}_gib" for level in ("allocated", "reserved", "device")}
_MOST_VIRTUAL_STAGES = 8  # that are assumed, where a row leaves the interleaving unstated


@dataclass(frozen=True)
class JobRow:
    """The columns that are not plain options, and those from which unstated options follow."""

    model: str
    gpu: str
    gpus: int | None = None
    framework: str = GENERIC
    method: str = "full"
    seq_len: int | None = None
    micro_batch: int | None = None
    global_batch: int | None = None
    dp: int | None = None
    tp: int = 1
    pp: int = 1
    cp: int = 1
    virtual_stages: int | None = None

    def options(self, layers: int) -> dict[str, object]:
        """Returns what these columns imply for a model of so many layers. None is the default."""
        dp = self.dp
        if dp is None and self.gpus:
            dp = self.gpus // max(self.tp * self.pp * self.cp, 1)
        batch = self.micro_batch
        virtual_stages = self.virtual_stages if self.pp > 1 else None
        if batch is None and self.global_batch:
            rank_batch = max(self.global_batch // max(dp or 1, 1), 1)
            batch = max(rank_batch // max(self.pp, 1), 1)  # one micro-batch for each stage
            if self.pp > 1 and virtual_stages is None:  # an unstated schedule is taken to be tuned
                batch = 1
                if rank_batch % self.pp == 0:
                    virtual_stages = min(max(layers // self.pp // 2, 1), _MOST_VIRTUAL_STAGES)
        return {
            "framework": self.framework if self.framework.lower() in frameworks() else GENERIC,
            "train": self.method,
            "context": self.seq_len,
            "batch": batch,
            "dp": dp,
            "virtual_stages": virtual_stages,
        }


def read_job(row: Row, models: ModelLoader) -> tuple[Architecture, Training, Device]:
    """Reads a row's model, job and GPU, and checks that they go together."""
    columns = read_row(JobRow, row)
    model = models(columns.model)
    host_speed = build(Hardware, read_columns(row, Hardware)).host_speed
    device = with_host_speed(load_device(columns.gpu), host_speed)
    implied = columns.options(model.layers)
    options = read_columns(row, Training, skip=implied) | parse_options(implied)
    if options["train"] == "full":
        options = {key: value for key, value in options.items() if not key.startswith("lora_")}
    if options.get("objective") == "grpo":  # such a row is the policy's update alone
        options.setdefault("reference", "none")
    if "weight_dtype" in options:  # a table records how all weights were stored, experts included
        options.setdefault("quantised_experts", True)
    if options.get("objective", "sft") != "sft":  # The runs that were measured kept whole logits.
        options = {"loss": "plain", **options}
    job = training_job(options, device)
    model.check_parallel(replace(job.parallel, tp=1))
    check_stages(model, job)
    return model, job, device


class MemoryCase(NamedTuple):
    """A job's counted tensors at their peak, in bytes on one GPU."""

    model: Architecture
    job: Training
    device: Device
    stages: list[Count]  # The first is the rank that trainers log.


def read_memory_case(row: Row, models: ModelLoader) -> MemoryCase:
    """Reads a row of a memory table, and counts its job's tensors."""
    model, job, device = read_job(row, models)
    is_unknown = row.table.index("grad_dtype") is not None and job.grad_dtype is None
    if is_unknown and job.traits.accumulates_in_fp32 and job.dtype != "fp16":
        job = replace(job, grad_dtype="fp32")  # a run that does not say had the tool's own default
    counts = [stage_count(model, job, stage) for stage in stage_memories(model, job)]
    return MemoryCase(model, job, device, counts)


class CriticalPath(NamedTuple):
    """The longest chain of tasks in a step, whose times add up to the step's."""

    step_s: float
    plan: StepPlan
    counts: Floats  # how often each of its tasks is on the path


class TrainingCase(NamedTuple):
    """A job whose step is planned, so that it can be timed with any constants."""

    model: Architecture
    job: Training
    device: Device
    plans: list[StepPlan]  # one for each kind of data-parallel group

    @property
    def tokens_per_gpu(self) -> float:
        """The tokens of one step, divided by the job's GPUs."""
        job = self.job
        return job.step_examples * job.context / job.gpus

    def critical_path(self, calibration: Calibration) -> CriticalPath:
        """Simulates a step of each data-parallel group, and returns the slowest one's path."""
        paths = []
        for plan in self.plans:
            times_s = plan.spent_s(calibration)
            outcome = simulate_step(plan, times_s.sum(axis=1))
            paths.append(CriticalPath(float(outcome.step_s), plan, outcome.critical_path))
        return max(paths, key=lambda path: path.step_s)


def case_reader(models: ModelLoader, calibration: Calibration) -> Callable[[Row], TrainingCase]:
    """Returns a reader of a training table's rows, which prices each model's kernels only once."""
    planners = cache(lambda model: StepPlanner(model, calibration))

    def read(row: Row) -> TrainingCase:
        model, job, device = read_job(row, models)
        is_fused = job.fused_ops or job.compile
        if job.traits.hugging_face_models and not (is_fused or row.text("looped_experts")):
            job = replace(job, looped_experts=True)  # unless the row says, as before Transformers 5
        if job.micro_batches % job.pp:  # interleaving needs whole rounds of micro-batches
            job = replace(job, virtual_stages=1)
        options = read_columns(row, Cluster)
        if gigabits_per_s := row.number("network_gbps_per_gpu"):
            options.setdefault("network_gb_s", gigabits_per_s / 8)
        cluster = build(Cluster, options)
        planner = planners(model)
        groups = data_parallel_groups(planner, job, cluster, cluster.node_groups(device, job.gpus))
        return TrainingCase(model, job, device, [planner.plan(job, group) for group in groups])

    return read
