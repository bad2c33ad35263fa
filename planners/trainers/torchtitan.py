"""TorchTitan's recipe, which is Python. Its settings are in `data/tools/torchtitan.toml`."""

import itertools
import math
import re
from functools import cache
from typing import NamedTuple

from ...models.checkpoints.catalogue import load_model
from ...models.llm.architecture import Architecture
from ...models.llm.attention import Attention
from ...models.llm.blocks import Tower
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

    def __post_init__(self) -> None:
        super().__post_init__()
        job = self.job
        self.flavor = _flavor(self.model)
        self.exceeds_context = job.context > self.flavor.context
        # The folder to which TorchTitan's script downloads the tokenizer.
        self.assets_path = f"./assets/hf/{self.model.source.rpartition('/')[2]}"
        # A vision encoder goes on the first stage.
        self.has_tower = any(isinstance(block, Tower) for block in self.model.outer)
        self.has_recurrent_layers = bool(self.blocks(Recurrent))

        # A micro-batch is packed into a single row, which sequence parallelism splits as a whole.
        self.packed_tokens = job.batch * job.context
        self.ranks_leave_tokens = self.packed_tokens % self.attention_ranks
        self.step_tokens = job.micro_batches * job.dp * self.packed_tokens  # over all ranks
        self.fills_pipeline = job.micro_batches >= job.pp

        # The data-parallel ranks that share the weights. Context-parallel ones always do too.
        self.shard_degree = job.zero_group_size // job.cp if job.zero else 1
        self.shards_over_cp = job.zero_group_size % job.cp == 0
        # The GPUs that share the weights must hold whole groups of experts.
        self.ep_divides_shards = self.shard_degree * self.attention_ranks % job.ep == 0
        self.splits_experts = job.ep < job.tp
        attention = self.blocks(Attention)
        self.tp_divides_kv_heads = all(block.kv_heads % job.tp == 0 for block in attention)

        dtypes = self.dtypes
        self.casts_moments = dtypes.moment != dtypes.trained
        # FSDP can update only the stored weights themselves.
        self.keeps_second_copy = dtypes.master != "none" or dtypes.trained != self.precision.base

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
    def stage_ends(self) -> list[int]:
        """The layer at which each chunk of the pipeline starts, and where the last one ends."""
        return [0, *(chunk.stop for chunk in chunk_layers(self.model, self.job))]

    @property
    def attention_kernels(self) -> dict[Code, Code]:
        """Each of the model's attention kernels, with its context-parallel replacement."""
        kernels = load_table("torchtitan").write("attention_kernels", self)
        return {Code(name): replacement for name, replacement in kernels.items()}

    @property
    def target_modules(self) -> list[str]:
        """The modules that get adapters."""
        return self.adapted_modules(load_table("torchtitan").facts, self.job.lora_modules)
