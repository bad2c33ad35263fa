"""A training job as one framework runs it, with the facts that the rows of several tools name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple, TypeVar

from ...models.base.dtypes import Precision
from ...models.hardware.devices import Device
from ...models.llm.architecture import Architecture
from ...models.llm.blocks import Attention, Block, Mlp
from ...models.scenarios.training import TRAINING_ALIASES
from ...models.training.job import OFFLOAD_PARTS, Training
from ...models.training.rank_parameters import RankParameters, StateDtypes
from ..engines.table import ParsedSettings, Table, load_table

B = TypeVar("B", bound=Block)

_LOSSES_LEANEST_FIRST = ("fused_linear", "chunked", "fused")


class FrameworkSettings(NamedTuple):
    """`docs/training.md` explains the fields. All are empty where roofcast prints no settings."""

    settings: str
    settings_for: str
    settings_version: str
    settings_usage: str
    settings_env: dict[str, str]
    settings_code: str
    settings_omit: list[str]  # what was sized, and must be set up in another way


@dataclass(frozen=True)
class Trainer:
    """A job on a model. This base class stands for a framework that roofcast has no table for."""

    model: Architecture
    job: Training
    device: Device | None = None

    # The files of data/tools/ whose rows apply, from the most general to the tool's own.
    files: ClassVar[tuple[str, ...]] = ()

    def __getitem__(self, name: str) -> Any:
        """Return what a row names: an option or property of the job, or else of this class."""
        name = TRAINING_ALIASES.get(name, name)
        return attrgetter(name)(self.job if hasattr(self.job, name) else self)

    @property
    def tables(self) -> list[Table]:
        """The tables that judge this job. The last one names the tool."""
        return list(map(load_table, self.files))

    def refusals(self) -> list[str]:
        """Return a message for each reason why the framework cannot run the job.

        With a device, these include what only that GPU or the printed release cannot start.
        """
        if self.job.patched:
            return []
        sections = ("refusals", "start_refusals") if self.device else ("refusals",)
        return self._texts(sections, self.tables[::-1])

    def omissions(self) -> list[str]:
        """Return what the job assumes and its framework has no setting for."""
        return self._texts(("omissions",), self.tables)

    def _texts(self, sections: Sequence[str], tables: Sequence[Table]) -> list[str]:
        texts = (text for name in sections for table in tables for text in table.texts(name, self))
        return list(dict.fromkeys(texts))

    def leaner_loss(self) -> str | None:
        """Return the leanest loss that the framework has a setting for, if it beats the job's."""
        for loss in _LOSSES_LEANEST_FIRST:
            if loss == self.job.loss or self.job.is_contrastive:
                break
            leaner = replace(self, job=replace(self.job, loss=loss))
            if set(leaner.omissions()) <= set(self.omissions()):
                return loss
        return None

    @property
    def overlaps_tp(self) -> bool:
        """Whether the framework can overlap tensor parallelism's collectives with GEMMs here."""
        return any(table.applies("overlaps_tp", self) for table in self.tables)

    def settings(self) -> FrameworkSettings:
        """Return the settings that start this job as it was sized."""
        if not self.files or self.job.patched:
            return FrameworkSettings("", "", "", "", {}, "", [])
        table = self.tables[-1]
        return FrameworkSettings(
            settings=self.settings_text(),
            settings_for=table.facts["title"],
            settings_version=table.facts["version"],
            settings_usage=table.facts["usage"],
            settings_env=table.write("environment", self),
            settings_code=self.code(),
            settings_omit=self.omissions(),
        )

    def settings_text(self) -> str:
        """Return the tool's command line, config or recipe."""
        raise NotImplementedError

    def code(self) -> str:
        """Return Python that turns on what the settings cannot."""
        return ""

    @classmethod
    def read(cls, settings: str, code: str) -> ParsedSettings:
        """Invert `settings_text` and `code`. `read_settings` then converts what tools share."""
        raise NotImplementedError

    def blocks(self, kind: type[B]) -> list[B]:
        """Return the model's distinct blocks of this kind."""
        return [block for block, _ in self.model.blocks if isinstance(block, kind)]

    def adapted_modules(self, facts: Mapping[str, Any], targets: Sequence[str]) -> list[str]:
        """Return the tool's names for the modules of these LoRA targets, from its table's facts."""
        modules = facts["lora_modules"]
        if self.model.has_latent_attention and not self.blocks(Attention):
            modules = modules | facts["latent_lora_modules"]
        return list(dict.fromkeys(name for target in targets for name in modules[target]))

    # Number formats.

    @cached_property
    def _parameters(self) -> RankParameters:
        return RankParameters(self.model, self.job)

    @property
    def dtypes(self) -> StateDtypes:
        """The types in which the trained state was sized."""
        return self._parameters.dtypes

    @property
    def precision(self) -> Precision:
        """The types in which the model's own weights were sized."""
        return self._parameters.precision

    @property
    def half_dtype(self) -> str | None:
        """The 16-bit type of the activations, or None for a job that computes at 32 bits."""
        by_compute = {"fp32": None, "tf32": None, "fp16": "fp16"}
        return by_compute.get(self.job.dtype, "bf16")

    @property
    def autocasts(self) -> bool:
        """Whether fp32 weights are cast to 16 bits for each GEMM."""
        return self.precision.base == "fp32" and self.half_dtype is not None

    @property
    def casts_gradients(self) -> bool:
        """Whether gradients accumulate in another type than that of the trained weights."""
        return self.dtypes.gradient != self.dtypes.trained

    @property
    def has_narrow_master(self) -> bool:
        """Whether the master copy of the weights has 16 bits."""
        return self.dtypes.master in ("bf16", "fp16")

    # The GPU.

    @property
    def capability(self) -> float:
        """The GPU's CUDA compute capability, or 0 for another vendor's."""
        return (self.device and self.device.cuda_capability) or 0

    @property
    def has_nvlink(self) -> bool:
        """Whether the GPUs of a node reach each other's memory over NVLink."""
        return self.device is not None and self.device.link == "nvlink"

    @property
    def has_block_scaling(self) -> bool:
        """Whether the GPU has GEMMs for the MX formats."""
        return self.device is not None and self.device.computes_in("mxfp4")

    # Sharding and offload.

    @property
    def shard_replicas(self) -> int:
        """How many groups of ranks each hold a whole copy of the weights and their state."""
        ranks = self.job.data_ranks
        return max(ranks // self.job.zero_group_size, 1) if self.job.zero else ranks

    @cached_property
    def tiers(self) -> SimpleNamespace:
        """The tier to which each part is offloaded, or None for a part that stays on the GPU."""
        return SimpleNamespace(**dict.fromkeys(OFFLOAD_PARTS) | self.job.offloaded)

    @property
    def offloads_to_drive(self) -> bool:
        """Whether any part lies on an NVMe drive."""
        return "nvme" in self.job.offloaded.values()

    @property
    def cpu_update_share(self) -> float:
        """The share of an offloaded optimizer that the CPU updates."""
        return round(1 - self.job.gpu_update_share, 6)

    # Splitting attention and the MLPs.

    @property
    def has_sinks(self) -> bool:
        """Whether attention has learned sinks, which few kernels support."""
        return any(block.sinks for block in self.blocks(Attention))

    @property
    def has_windows(self) -> bool:
        """Whether any layer attends to a sliding window."""
        return any(block.window for block in self.blocks(Attention))

    @property
    def exchanges_heads(self) -> bool:
        """Whether context parallelism splits the heads, with an all-to-all."""
        return self.job.cp > 1 and self.job.cp_exchange == "all_to_all"

    @property
    def is_ring(self) -> bool:
        """Whether context parallelism passes keys and values around a ring."""
        return self.job.cp > 1 and not self.exchanges_heads

    @property
    def ring_leaves_tokens(self) -> int:
        """The tokens left over when a sequence is cut in two parts a rank, to balance a ring."""
        return self.job.context % (2 * self.job.cp)

    @property
    def attention_ranks(self) -> int:
        """The ranks that share one sequence's attention."""
        return self.job.tp * self.job.cp

    @property
    def ranks_divide_kv_heads(self) -> bool:
        """Whether each of those ranks can have whole KV heads of its own."""
        return all(block.kv_heads % self.attention_ranks == 0 for block in self.blocks(Attention))

    @property
    def tp_divides_mlps(self) -> bool:
        """Whether every MLP splits evenly over the tensor-parallel ranks."""
        return all(block.width % self.job.tp == 0 for block in self.blocks(Mlp))
