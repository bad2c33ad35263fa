"""TorchTitan's recipe, which is Python. Its settings are in `data/tools/torchtitan.toml`."""

import itertools
import math
import re
from functools import cache
from typing import NamedTuple

from ...models.checkpoints.catalogue import load_model
from ...models.llm.architecture import Architecture
from ...models.llm.blocks import Attention, Tower
from ...models.llm.recurrent import Recurrent
from ...models.training.stages import chunk_layers
from ..engines.syntax import Code, call, read_python, with_arguments
from ..engines.table import ParsedSettings, load_table
from .trainer import Trainer


class Flavor(NamedTuple):
    """Where a recipe finds a model's `build_model_config`, and the model's name there."""

    module: str
    name: str
    context: float  # the longest that it builds, in tokens


@cache
def _flavor(model: Architecture) -> Flavor:
    """A model that TorchTitan does not define must come from a module of the user's."""
    for package, entry in load_table("torchtitan").facts["models"].items():
        for name, built_in in entry["flavors"].items():
            known = load_model(built_in)
            if (known.shape, known.embedding) == (model.shape, model.embedding):
                return Flavor(f"torchtitan.models.{package}", name, entry["context"])
    return Flavor("my_model", model.name, math.inf)


class TorchTitan(Trainer):
    """A job for torchtitan.train."""

    files = ("trainers", "torchtitan")

    def settings_text(self) -> str:
        table = load_table("torchtitan")
        settings = table.write("settings", self)
        lines = table.texts("recipe", self)
        body = [with_arguments(line, settings) for line in lines]
        for transform in table.texts("transforms", self):
            arguments = Code("model"), with_arguments(transform, settings)
            body.append(Code(f"model = {call('transform_model_config_', *arguments)}"))
        body.append(with_arguments("return Trainer.Config()", settings))
        function = "\n".join(["def job():", *body]).replace("\n", "\n    ")

        words = set(re.findall(r"\w+", function))
        modules = table.facts["imports"] | {self.flavor.module: ["build_model_config"]}
        imports = [
            f"from {module} import {', '.join(sorted(used))}"
            for module, names in sorted(modules.items())
            if (used := words.intersection(names))
        ]
        return "\n".join([*imports, "", function])

    @classmethod
    def read(cls, settings: str, code: str) -> ParsedSettings:
        parsed = load_table("torchtitan").read("settings", read_python(settings))
        options = parsed.options
        if (
            options.pop("shard_degree", None) == options["cp"] == 1
            and options["shard_replicas"] > 1
        ):
            options["zero"] = 0
        if ends := options.pop("stage_ends", None):
            options["stage_layers"] = [end - start for start, end in itertools.pairwise(ends)]
        for batch, name in (("micro_batch", "packed_tokens"), ("global_batch", "step_tokens")):
            if name in options:
                options[batch] = options.pop(name) // options["seq_len"]
        return parsed

    @property
    def flavor(self) -> Flavor:
        """The model, as TorchTitan knows it."""
        return _flavor(self.model)

    @property
    def exceeds_context(self) -> bool:
        """Whether sequences are longer than any that TorchTitan builds this model for."""
        return self.job.context > self.flavor.context

    @property
    def assets_path(self) -> str:
        """The folder to which TorchTitan's script downloads the tokenizer."""
        return f"./assets/hf/{self.model.source.rpartition('/')[2]}"

    @property
    def packed_tokens(self) -> int:
        """The tokens of one micro-batch on one data-parallel rank, packed into a single row."""
        return self.job.batch * self.job.context

    @property
    def step_tokens(self) -> int:
        """The tokens of one optimizer step, over all ranks."""
        return self.job.micro_batches * self.job.dp * self.packed_tokens

    @property
    def ranks_leave_tokens(self) -> int:
        """The tokens left over when sequence parallelism splits a micro-batch, which is packed."""
        return self.packed_tokens % self.attention_ranks

    @property
    def stage_ends(self) -> list[int]:
        """The layer at which each chunk of the pipeline starts, and where the last one ends."""
        return [0, *(chunk.stop for chunk in chunk_layers(self.model, self.job))]

    @property
    def fills_pipeline(self) -> bool:
        """Whether there is a micro-batch for each stage."""
        return self.job.micro_batches >= self.job.pp

    @property
    def shard_degree(self) -> int:
        """The data-parallel ranks that share the weights. Context-parallel ones always do too."""
        return self.job.zero_group_size // self.job.cp if self.job.zero else 1

    @property
    def shards_over_cp(self) -> bool:
        """Whether the ranks that share the weights are whole context-parallel groups."""
        return self.job.zero_group_size % self.job.cp == 0

    @property
    def ep_divides_shards(self) -> bool:
        """Whether the GPUs that share the weights hold whole groups of experts."""
        return self.shard_degree * self.attention_ranks % self.job.ep == 0

    @property
    def splits_experts(self) -> bool:
        """Whether tensor parallelism would cut through an expert."""
        return self.job.ep < self.job.tp

    @property
    def tp_divides_kv_heads(self) -> bool:
        """Whether each tensor-parallel rank gets whole KV heads of its own."""
        return all(block.kv_heads % self.job.tp == 0 for block in self.blocks(Attention))

    @property
    def has_tower(self) -> bool:
        """Whether the model has a vision encoder, which goes on the first stage."""
        return any(isinstance(block, Tower) for block in self.model.outer)

    @property
    def has_recurrent_layers(self) -> bool:
        """Whether the model has linear attention."""
        return bool(self.blocks(Recurrent))

    @property
    def attention_kernels(self) -> dict[Code, Code]:
        """Each of the model's attention kernels, with its context-parallel replacement."""
        kernels = load_table("torchtitan").write("attention_kernels", self)
        return {Code(name): replacement for name, replacement in kernels.items()}

    @property
    def target_modules(self) -> list[str]:
        """The modules that get adapters."""
        return self.adapted_modules(load_table("torchtitan").facts, self.job.lora_modules)

    @property
    def casts_moments(self) -> bool:
        """Whether the optimizer's moments have another type than the trained weights."""
        return self.dtypes.moment != self.dtypes.trained

    @property
    def keeps_second_copy(self) -> bool:
        """Whether what is updated is not simply the stored weights, as FSDP needs it to be."""
        return self.dtypes.master != "none" or self.dtypes.trained != self.precision.base
