"""The tables that describe a training tool: its settings, what it refuses, and what it lacks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

from ...estimators.training.memory import StageMemory
from ...models.base.dtypes import Precision
from ...models.hardware.devices import Device
from ...models.llm.architecture import Architecture
from ...models.llm.blocks import Attention, Block
from ...models.training.job import Training
from ...models.training.rank_parameters import RankParameters, StateDtypes

B = TypeVar("B", bound=Block)


@dataclass(frozen=True)
class Run:
    """A job on a model, with the facts that the rows of several tools read."""

    model: Architecture
    job: Training
    device: Device | None = None

    @cached_property
    def _holdings(self) -> RankParameters:
        return RankParameters(self.model, self.job)

    @property
    def dtypes(self) -> StateDtypes:
        """The types in which the trained state was sized."""
        return self._holdings.dtypes

    @property
    def precision(self) -> Precision:
        """The types in which the model's own weights were sized."""
        return self._holdings.precision

    @property
    def half_dtype(self) -> str | None:
        """The 16-bit type of the activations, or None for a job that computes at 32 bits."""
        by_compute = {"fp32": None, "tf32": None, "fp16": "fp16"}
        return by_compute.get(self.job.dtype, "bf16")

    @property
    def autocasts(self) -> bool:
        """Whether fp32 weights are cast to 16 bits for each product."""
        return self.precision.base == "fp32" and self.half_dtype is not None

    @property
    def capability(self) -> float:
        """The GPU's CUDA compute capability, or 0 for another vendor's."""
        return (self.device and self.device.cuda_capability) or 0

    @property
    def has_nvlink(self) -> bool:
        """Whether the GPUs of a node reach each other's memory over NVLink."""
        return self.device is not None and self.device.link == "nvlink"

    @property
    def replicas(self) -> int:
        """How many groups of ranks each hold a whole copy of the sharded state."""
        return self.job.dp * self.job.cp // self.job.zero_group_size

    @property
    def recomputed_layers(self) -> int:
        """The layers that are recomputed together from one kept input."""
        return StageMemory(self.model, self.job, 0).recomputed_layers

    @property
    def has_sinks(self) -> bool:
        """Whether attention has learned sinks, which few kernels support."""
        return any(block.sinks for block in self.blocks(Attention))

    @property
    def exchanges_heads(self) -> bool:
        """Whether context parallelism deals out the heads with an all-to-all."""
        return self.job.cp > 1 and self.job.cp_exchange == "all_to_all"

    def blocks(self, kind: type[B]) -> list[B]:
        """Return the model's distinct blocks of this kind."""
        return [block for block, _ in self.model.blocks if isinstance(block, kind)]

    def divides_kv_heads(self, ranks: int) -> bool:
        """Whether each of so many ranks gets whole KV heads of its own."""
        return all(block.kv_heads % ranks == 0 for block in self.blocks(Attention))


Rows = Mapping[str, Callable[[Run], Any]]
"""For each name, a function that gives its value for a run, or None or False to leave it out."""


def filled(rows: Rows, run: Run) -> dict[str, Any]:
    """Return the value of each row that applies to this run."""
    values = {name: value_of(run) for name, value_of in rows.items()}
    return {
        name: value for name, value in values.items() if value is not None and value is not False
    }


def applying(rows: Rows, run: Run) -> list[str]:
    """Return the texts of the rows that hold for this run, with `{job}` and `{model}` filled in."""
    return [text.format(job=run.job, model=run.model) for text, holds in rows.items() if holds(run)]


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn dotted names into tables inside tables."""
    document: dict[str, Any] = {}
    for name, value in values.items():
        *sections, key = name.split(".")
        table = document
        for section in sections:
            table = table.setdefault(section, {})
        table[key] = value
    return document


class Tool(NamedTuple):
    """One release of a training tool."""

    name: str
    version: str
    usage: str  # where the settings go, in a sentence
    settings: Callable[[Run], str]
    rules: Rows  # messages for the combinations that the tool cannot run
    omissions: Rows  # what was sized, and has no setting in this tool
    start_rules: Rows  # messages for what only this release or this GPU cannot start
    environment: Rows = MappingProxyType({})
    code: Callable[[Run], str] = lambda run: ""  # Python that turns on what the settings cannot
    overlaps_tp: Callable[[Run], bool] = lambda run: False


# Mechanisms from research, for which no tool has a setting.
OWN_CODE: Rows = {
    "--optimizer-rank": lambda r: r.job.optimizer_rank,
    "--trained-share": lambda r: r.job.trained_share < 1,
    "--optimizer-in-backward": lambda r: r.job.optimizer_in_backward,
    "--factor-rank": lambda r: r.job.factor_rank,
    "--saved-rank-share": lambda r: r.job.saved_rank_share < 1,
    "--local-losses": lambda r: r.job.local_losses > 1,
    "--swapped-share": lambda r: r.job.swapped_share < 1,
    "--adapter-sharing": lambda r: r.job.adapter_sharing > 1,
    "--quantised-experts": lambda r: r.job.quantised_experts and r.model.experts,
    "the {job.loss} loss": lambda r: r.job.is_contrastive,
    "CXL": lambda r: "cxl" in r.job.offloaded.values(),
}
