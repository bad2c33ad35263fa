"""A training job as one framework runs it, with the facts that the rows of several tools name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple, TypeVar

from ...models.hardware.devices import Device
from ...models.llm.architecture import Architecture
from ...models.llm.attention import Attention
from ...models.llm.blocks import Block
from ...models.llm.feed_forward import Mlp
from ...models.llm.sparse import PooledAttention
from ...models.scenarios.training import TRAINING_ALIASES
from ...models.training.job import OFFLOAD_PARTS, Training
from ...models.training.rank_parameters import RankParameters
from ...models.training.rollout import Rollout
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


@dataclass
class Trainer:
    """A job on a model. This base class stands for a framework that roofcast has no table for."""

    model: Architecture
    job: Training
    device: Device | None = None
    rollout: Rollout | None = None  # how a GRPO job generates

    # The files of data/tools/ whose rows apply, from the most general to the tool's own.
    files: ClassVar[tuple[str, ...]] = ()
    usage = ""  # what to do with the settings, where that is not what the tool's table says

    def __post_init__(self) -> None:
        """Work out the facts that the rows of several tools name."""
        job = self.job
        device = self.device
        # The tables that judge this job. The last one names the tool.
        self.tables = list(map(load_table, self.files))

        # The types in which the trained state and the model's own weights were sized.
        self._rank = RankParameters(self.model, job)
        self.dtypes = self._rank.dtypes
        self.precision = self._rank.precision
        # The 16-bit type of the activations, or None for a job that computes at 32 bits.
        self.half_dtype = {"fp32": None, "tf32": None, "fp16": "fp16"}.get(job.dtype, "bf16")
        # Autocast casts fp32 weights to 16 bits for each GEMM.
        self.autocasts = self.precision.base == "fp32" and self.half_dtype is not None
        self.casts_gradients = self.dtypes.gradient != self.dtypes.trained
        self.has_narrow_master = self.dtypes.master in ("bf16", "fp16")

        # The GPU. Its CUDA compute capability is 0 for another vendor's.
        self.capability = (device and device.cuda_capability) or 0
        self.has_nvlink = device and device.link == "nvlink"
        self.has_block_scaling = device and device.computes_in("mxfp4")

        # How many groups of ranks each hold a whole copy of the weights and their state.
        self.shard_replicas = max(job.data_ranks // (job.zero_group_size if job.zero else 1), 1)
        # The tier to which each part is offloaded, or None for a part that stays on the GPU.
        self.tiers = SimpleNamespace(**dict.fromkeys(OFFLOAD_PARTS) | job.offloaded)
        self.offloads_to_drive = "nvme" in job.offloaded.values()
        self.cpu_update_share = round(1 - job.gpu_update_share, 6)

        attention = self.blocks(Attention)
        self.has_sinks = any(block.sinks for block in attention)
        self.has_windows = any(block.window for block in attention)
        # Context parallelism either deals out the heads, or passes keys and values around a ring.
        self.exchanges_heads = job.cp > 1 and job.cp_exchange == "all_to_all"
        self.is_ring = job.cp > 1 and job.cp_exchange == "ring"
        # To balance a ring, a sequence is cut in two parts a rank. These tokens are left over.
        self.ring_leaves_tokens = job.context % (2 * job.cp)
        # The ranks that share one sequence's attention.
        self.attention_ranks = ranks = job.tp * job.cp
        self.ranks_divide_kv_heads = all(block.kv_heads % ranks == 0 for block in attention)
        self.tp_divides_mlps = all(block.width % job.tp == 0 for block in self.blocks(Mlp))

    def __getitem__(self, name: str) -> Any:
        """Return what a row names: an option or property of the job, or else a fact of its own."""
        name = TRAINING_ALIASES.get(name, name)
        return attrgetter(name)(self.job if hasattr(self.job, name) else self)

    def refusals(self) -> list[str]:
        """Return a message for each reason why the framework cannot run the job.

        With a device, these include what only that GPU or the printed release cannot start.
        """
        if self.job.patched:
            return []
        sections = ("refusals", "start_refusals") if self.device else ("refusals",)
        return self._texts(self.tables[::-1], *sections)

    def omissions(self) -> list[str]:
        """Return what the job assumes and its framework has no setting for."""
        return self._texts(self.tables, "omissions")

    def _texts(self, tables: list[Table], *sections: str) -> list[str]:
        """Return the distinct texts of these sections that apply to the job."""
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
            settings_usage=self.usage or table.facts["usage"],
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
        if self.blocks(PooledAttention):
            modules = modules | facts.get("pooled_lora_modules", {})
        return list(dict.fromkeys(name for target in targets for name in modules[target]))
