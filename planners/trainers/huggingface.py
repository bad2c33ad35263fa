"""DeepSpeed and the Trainer of Transformers, which both train a model that Transformers loads.

Their rows are in `data/tools/`: `deepspeed.toml`, `transformers.toml`, and for the model's own code
`huggingface.toml` and `liger.toml`. `trl.toml` adds those of DPO and GRPO.
"""

import json
import math
import re
from typing import Any, ClassVar

from ...models.llm.blocks import SINGLE_GPU
from ...models.llm.feed_forward import Mlp
from ...models.llm.sparse import PooledAttention
from ...models.training.rank_parameters import TRAINABLE_DTYPES
from ...models.training.rollout import completion_cap
from ...models.training.spellings import LORA_TARGETS
from ..engines.syntax import nested, read_config, read_python, with_arguments
from ..engines.table import ParsedSettings, load_table
from .trainer import Trainer

_ARGUMENTS = re.compile(r"^(?:TrainingArguments|(?:SFT|DPO|GRPO)Config)\.")
_TORCH_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
# The Trainer has names for these optimizers with moments of few bits.
_LOW_BIT_OPTIMIZERS = (("paged_adamw", "int8"), ("lion", "int8"), ("adamw", "int4"))
# The sections that read a job, in order. The later ones override the earlier.
_SECTIONS = (
    ("huggingface", "settings"),
    ("liger", "settings"),
    ("transformers", "settings"),
    ("trl", "settings"),
    ("deepspeed", "arguments"),
    ("deepspeed", "settings"),
)


class DeepSpeed(Trainer):
    """A job for DeepSpeed's own engine, in the user's training loop."""

    files: ClassVar[tuple[str, ...]] = ("trainers", "huggingface", "deepspeed")

    def __post_init__(self) -> None:
        super().__post_init__()
        job = self.job
        # The type of the config's 16-bit section, if any. That section makes DeepSpeed keep master
        # weights, so a job that was sized without them has none.
        is_pure = job.zero == 0 and job.master_weights == "none"
        self.mixed_dtype = None if is_pure or self.autocasts else self.half_dtype
        # The config names an optimizer for DeepSpeed to build. The Trainer brings its own, except
        # for the CPU.
        self.names_optimizer = job.framework == "deepspeed" or job.updates_on_cpu
        # A paged optimizer lies on the host even though --offload does not name it.
        self.asks_optimizer_offload = "optimizer" in job.offload
        # The job has some parallelism other than data parallelism.
        self.splits_model = job.gpus > job.dp or job.ep > 1

        quantised = self.precision.quantised
        # The weights are quantised or dequantised as they load.
        self.changes_format = quantised != self.model.precision.quantised
        self.has_trainable_format = quantised in (None, *TRAINABLE_DTYPES)
        self.torch_dtype = _TORCH_DTYPES.get(self.half_dtype or "", "float32")
        # PEFT cannot adapt the grouped output layer of pooled attention, which all-linear includes.
        is_all = set(job.lora_modules) == set(LORA_TARGETS)
        self.adapts_everything = is_all and not self.blocks(PooledAttention)
        self.uses_liger = job.fused_ops or job.loss in ("fused", "fused_linear")

    def settings_text(self) -> str:
        return json.dumps(nested(load_table("deepspeed").write("settings", self)))

    def code(self) -> str:
        return self._code("deepspeed", load_table("deepspeed").write("arguments", self))

    def _code(self, tool: str, arguments: dict[str, Any]) -> str:
        source = "\n".join(load_table(tool).texts("code", self))
        loading = load_table("huggingface").write("settings", self)
        return str(with_arguments(source, loading | arguments))

    @classmethod
    def read(cls, settings: str, code: str) -> ParsedSettings:
        calls = {_ARGUMENTS.sub("", name): own for name, own in read_python(code).items()}
        unread = calls | read_config(settings)
        options: dict[str, Any] = {}
        for tool, section in _SECTIONS:
            own, unread = load_table(tool).read(section, unread)
            options |= own
        return ParsedSettings(options, unread)

    @property
    def largest_shard_values(self) -> int:
        """The values in one rank's part of the model's largest parameter."""
        blocks = [self.model.embedding, *(block for block, _ in self.model.blocks)]
        matrices = [matrix for block in blocks for matrix in block.matrices(SINGLE_GPU)]
        largest = max(matrix.weights for matrix in matrices)
        return math.ceil(largest / self.job.dp)

    @property
    def imports(self) -> str:
        """The modules that DeepSpeed's code uses."""
        return ", ".join(load_table("deepspeed").texts("imports", self))

    @property
    def loading(self) -> str:
        """The statements that load the model and add its adapters, with their calls still empty."""
        return "\n".join(load_table("huggingface").texts("loading", self))

    @property
    def target_modules(self) -> list[str]:
        """The linear layers that get adapters. A model may have experts in place of any MLP."""
        facts = load_table("huggingface").facts
        absent = () if self.blocks(Mlp) else facts["expert_parameters"]
        targets = [target for target in self.job.lora_modules if target not in absent]
        return self.adapted_modules(facts, targets)

    @property
    def target_parameters(self) -> list[str]:
        """The experts' parameters that get adapters."""
        names = load_table("huggingface").facts["expert_parameters"] if self.model.experts else {}
        return sorted({names[target] for target in self.job.lora_modules if target in names})

    @property
    def liger_kernels(self) -> object:
        """The kernels that differ from Liger's defaults, each with whether it is used."""
        return nested(load_table("liger").write("settings", self)).get("liger_kernel_config", {})


class Transformers(DeepSpeed):
    """A job for the Trainer: by itself, with FSDP, or around a DeepSpeed config."""

    files = ("trainers", "huggingface", "transformers")

    def __post_init__(self) -> None:
        super().__post_init__()
        job = self.job
        offloads = job.updates_on_cpu or self.tiers.weights
        # Only FSDP shards with no master copy. Otherwise it takes DeepSpeed to shard, to offload
        # or to keep master weights.
        has_no_copy = job.master_weights == "none" or (self.autocasts and job.is_full)
        self.uses_fsdp = job.zero >= 2 and has_no_copy and not offloads
        needs_deepspeed = job.zero or offloads or self.dtypes.master != "none"
        self.uses_deepspeed = needs_deepspeed and not self.uses_fsdp

        optimizer = (job.optimizer, job.optimizer_state)
        self.names_low_bit_optimizer = optimizer in _LOW_BIT_OPTIMIZERS and not job.updates_on_cpu

        # The other losses, and the output layer that works in tiles, are TRL's.
        self.uses_trl = job.objective != "sft" or job.loss == "tiled"
        is_fused = job.has_fused_optimizer if self.uses_trl else job.fused_optimizer
        self.declines_fused_optimizer = is_fused is False
        # TRL's file also says how to load the model, in the keys of its ModelConfig.
        self.file_has_model = self.uses_trl and not self.uses_deepspeed
        self.arguments_class = "transformers.TrainingArguments"
        if self.uses_trl:
            self.arguments_class = f"trl.{job.objective.upper()}Config"
            self.stored_torch_dtype = _TORCH_DTYPES.get(self.precision.base, "float32")
            self.computes_as_stored = self.stored_torch_dtype == self.torch_dtype
            # DPO with no reference model scores the data set once, with an engine of its own.
            engines = ("copy", "none") if job.objective == "dpo" else ("copy",)
            self.has_reference_engine = job.reference_model in engines
            self.completion_cap = completion_cap(job)
            self.tables.insert(-1, load_table("trl"))

        # The Trainer's own mixed precision, if any. Under FSDP it would widen 16-bit weights to
        # fp32, and that of fp16 needs fp32 weights.
        self.trainer_dtype = self.half_dtype
        if self.uses_deepspeed:
            self.trainer_dtype = self.mixed_dtype
            self.tables.append(load_table("deepspeed"))
            self.usage = load_table("transformers").facts["usage_with_deepspeed"]
        elif not job.autocast or (
            self.dtypes.trained != "fp32" and (self.uses_fsdp or self.half_dtype == "fp16")
        ):
            self.trainer_dtype = None

    def settings_text(self) -> str:
        if self.uses_deepspeed:
            return super().settings_text()
        loading = load_table("trl").write("model_settings", self) if self.file_has_model else {}
        return json.dumps(self._arguments() | loading)

    def code(self) -> str:
        callee = self.arguments_class.rpartition(".")[2]
        arguments = {f"{callee}.{name}": value for name, value in self._arguments().items()}
        if self.file_has_model:
            arguments |= load_table("trl").write("model_arguments", self)
        return self._code("transformers", arguments)

    def _arguments(self) -> dict[str, Any]:
        arguments = load_table("transformers").write("settings", self)
        for section in ["settings"] * self.uses_trl + ["generation"] * bool(self.rollout):
            arguments |= load_table("trl").write(section, self)
        return nested(arguments)

    def omissions(self) -> list[str]:
        generation = load_table("trl").texts("generation_omissions", self) if self.rollout else []
        return [*super().omissions(), *generation]
