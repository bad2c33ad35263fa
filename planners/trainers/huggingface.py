"""DeepSpeed and the Trainer of Transformers, which both train a model that Transformers loads.

Their rows are in `data/tools/`: `deepspeed.toml`, `transformers.toml`, and for the model's own code
`huggingface.toml` and `liger.toml`.
"""

import json
import math
from typing import Any, ClassVar

from ...models.llm.blocks import SINGLE_GPU, Mlp
from ...models.training.job import LORA_TARGETS
from ...models.training.rank_parameters import TRAINABLE_DTYPES
from ..engines.syntax import nested, read_config, read_python, with_arguments
from ..engines.table import ParsedSettings, Table, load_table
from .trainer import FrameworkSettings, Trainer

_ARGUMENTS = "TrainingArguments."
# The sections that read a job, in order. The later ones override the earlier.
_SECTIONS = (
    ("huggingface", "settings"),
    ("liger", "settings"),
    ("transformers", "settings"),
    ("deepspeed", "arguments"),
    ("deepspeed", "settings"),
)


class DeepSpeed(Trainer):
    """A job for DeepSpeed's own engine, in the user's training loop."""

    files: ClassVar[tuple[str, ...]] = ("trainers", "huggingface", "deepspeed")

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
        calls = {name.removeprefix(_ARGUMENTS): own for name, own in read_python(code).items()}
        unread = calls | read_config(settings)
        options: dict[str, Any] = {}
        for tool, section in _SECTIONS:
            own, unread = load_table(tool).read(section, unread)
            options |= own
        return ParsedSettings(options, unread)

    # DeepSpeed's config.

    @property
    def mixed_dtype(self) -> str | None:
        """The type of the 16-bit section that the config turns on, if any.

        That section makes DeepSpeed keep master weights, so a job sized without any has none.
        """
        is_pure = self.job.zero == 0 and self.job.master_weights == "none"
        return None if is_pure or self.autocasts else self.half_dtype

    @property
    def names_optimizer(self) -> bool:
        """Whether DeepSpeed builds the optimizer. The Trainer brings its own, but for the CPU."""
        return self.job.framework == "deepspeed" or self.job.updates_on_cpu

    @property
    def asks_optimizer_offload(self) -> bool:
        """Whether --offload names the optimizer. A paged one lies on the host without that."""
        return "optimizer" in self.job.offload

    @property
    def largest_shard_values(self) -> int:
        """The values in one rank's part of the model's largest parameter."""
        blocks = [self.model.embedding, *(block for block, _ in self.model.blocks)]
        matrices = [matrix for block in blocks for matrix in block.matrices(SINGLE_GPU)]
        largest = max(matrix.copies * matrix.inputs * matrix.outputs for matrix in matrices)
        return math.ceil(largest / self.job.dp)

    @property
    def splits_model(self) -> bool:
        """Whether the job has any parallelism but data parallelism."""
        return self.job.gpus > self.job.dp or self.job.ep > 1

    # The model's code.

    @property
    def imports(self) -> str:
        """The modules that DeepSpeed's code uses."""
        return ", ".join(load_table("deepspeed").texts("imports", self))

    @property
    def loading(self) -> str:
        """The statements that load the model and add its adapters, with their calls still empty."""
        return "\n".join(load_table("huggingface").texts("loading", self))

    @property
    def changes_format(self) -> bool:
        """Whether the weights are quantised or dequantised as they load."""
        return self.precision.quantised != self.model.precision.quantised

    @property
    def has_trainable_format(self) -> bool:
        """Whether the weights' kernels have a backward pass."""
        return self.precision.quantised in (None, *TRAINABLE_DTYPES)

    @property
    def torch_dtype(self) -> str:
        """PyTorch's name for the type of the activations."""
        return {"bf16": "bfloat16", "fp16": "float16", None: "float32"}[self.half_dtype]

    @property
    def adapts_everything(self) -> bool:
        """Whether every projection gets an adapter."""
        return set(self.job.lora_modules) == set(LORA_TARGETS)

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
    def uses_liger(self) -> bool:
        """Whether the job needs any of Liger's fused kernels."""
        return self.job.fused_ops or self.job.loss in ("fused", "fused_linear")

    @property
    def liger_kernels(self) -> object:
        """The kernels that differ from Liger's defaults, each with whether it is used."""
        return nested(load_table("liger").write("settings", self)).get("liger_kernel_config", {})


class Transformers(DeepSpeed):
    """A job for the Trainer: by itself, with FSDP, or around a DeepSpeed config."""

    files = ("trainers", "huggingface", "transformers")

    @property
    def tables(self) -> list[Table]:
        return super().tables + ([load_table("deepspeed")] if self.uses_deepspeed else [])

    def settings(self) -> FrameworkSettings:
        printed = super().settings()
        if printed.settings and self.uses_deepspeed:
            usage = load_table("transformers").facts["usage_with_deepspeed"]
            return printed._replace(settings_usage=usage)
        return printed

    def settings_text(self) -> str:
        return super().settings_text() if self.uses_deepspeed else json.dumps(self._arguments())

    def code(self) -> str:
        arguments = {_ARGUMENTS + name: value for name, value in self._arguments().items()}
        return self._code("transformers", arguments)

    def _arguments(self) -> dict[str, Any]:
        return nested(load_table("transformers").write("settings", self))

    @property
    def uses_fsdp(self) -> bool:
        """Whether only FSDP runs the job as it was sized: sharded, with no master copy."""
        job = self.job
        has_no_copy = job.master_weights == "none" or (self.autocasts and job.is_full)
        return job.zero >= 2 and has_no_copy and not (job.updates_on_cpu or self.tiers.weights)

    @property
    def uses_deepspeed(self) -> bool:
        """Whether the job shards, offloads or keeps master weights, which takes DeepSpeed."""
        needs_it = self.job.zero or self.job.updates_on_cpu or self.tiers.weights
        return bool(needs_it or self.dtypes.master != "none") and not self.uses_fsdp

    @property
    def trainer_dtype(self) -> str | None:
        """The Trainer's mixed precision, if any.

        Under FSDP it would widen 16-bit weights to fp32, and that of fp16 needs fp32 weights.
        """
        if self.uses_deepspeed:
            return self.mixed_dtype
        is_pure = self.dtypes.trained != "fp32"
        return (
            None if is_pure and (self.uses_fsdp or self.half_dtype == "fp16") else self.half_dtype
        )
