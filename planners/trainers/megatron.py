"""Megatron-LM's command line. Its flags and rules are in `data/tools/megatron.toml`."""

import itertools
import re

from ...estimators.training.activations import RESIDENT_LAYERS, stage_activations
from ...models.llm.blocks import Experts
from ...models.llm.recurrent import Recurrent
from ...models.training.stages import chunk_layers
from ..engines.syntax import command_line, read_flags, shell_words
from ..engines.table import ParsedSettings, load_table
from .trainer import Trainer

_LOW_BIT_ROWS = 32  # Transformer Engine's low-bit GEMMs take their rows in blocks of this size


class Megatron(Trainer):
    """A job for Megatron-LM's pretrain_gpt.py."""

    files = ("trainers", "megatron")

    def settings_text(self) -> str:
        return command_line([], load_table("megatron").write("settings", self))

    @classmethod
    def read(cls, settings: str, code: str) -> ParsedSettings:
        parsed = load_table("megatron").read("settings", read_flags(shell_words(settings)))
        if layout := parsed.options.pop("stage_layout", None):
            parsed.options["stage_layers"] = _layers_of_layout(layout)
        return parsed

    @property
    def stage_layout(self) -> str:
        """The pipeline's chunks in Megatron's notation, such as `Et*7|(t*8|)*6t*7,L`.

        E is the token table, t a layer and L the loss. A bar ends a chunk, and `*n` repeats.
        """
        counts = map(len, chunk_layers(self.model, self.job))
        first, *middle, last = ["t" * n if n < 3 else f"t*{n}" for n in counts]
        repeats = [(chunk, len(list(same))) for chunk, same in itertools.groupby(middle)]
        inner = "".join(f"({chunk}|)*{n}" if n > 2 else f"{chunk}|" * n for chunk, n in repeats)
        separator = "," if "*" in last else ""
        return f"E{first}|{inner}{last}{separator}L"

    @property
    def is_pipelined(self) -> bool:
        """Whether the layers are split into stages."""
        return self.job.pp > 1

    @property
    def recomputed_layers(self) -> int:
        """The layers that are recomputed together from one kept input."""
        return stage_activations(self._parameters, 0).recomputed_layers

    @property
    def offloaded_layers(self) -> int:
        """The layers whose activations leave the GPU. The last few are needed again too soon."""
        return max(self.model.layers - RESIDENT_LAYERS, 0)

    @property
    def has_narrow_moments(self) -> bool:
        """Whether Adam's moments have fewer than 32 bits."""
        is_adam = self.job.optimizer in ("adam", "adamw")
        return is_adam and self.dtypes.moment in ("bf16", "fp16", "fp8")

    @property
    def is_precision_aware(self) -> bool:
        """Whether the job needs the optimizer that can narrow or offload its state."""
        narrows_master = self.has_narrow_master and self.job.zero < 2  # FSDP has a flag of its own
        return self.has_narrow_moments or narrows_master or self.job.updates_on_cpu

    @property
    def tp_divides_experts(self) -> bool:
        """Whether every expert splits evenly over its ranks."""
        return all(block.width % self.job.expert_tp == 0 for block in self.blocks(Experts))

    @property
    def has_expert_biases(self) -> bool:
        """Whether the experts' projections add a bias."""
        return any(block.bias for block in self.blocks(Experts))

    @property
    def ep_aligns_with_tp(self) -> bool:
        """Whether one of the two degrees is a multiple of the other."""
        return self.job.ep % self.job.tp == 0 or self.job.tp % self.job.ep == 0

    @property
    def ep_divides_shards(self) -> bool:
        """Whether the GPUs that share one copy of the state hold whole groups of experts."""
        return self.job.zero_group_size * self.job.tp % self.job.ep == 0

    @property
    def ranks_leave_tokens(self) -> int:
        """The tokens left over when sequence parallelism splits each sequence."""
        return self.job.context % self.attention_ranks

    @property
    def ranks_divide_recurrent_heads(self) -> bool:
        """Whether each rank gets whole heads of linear attention."""
        return all(block.heads % self.attention_ranks == 0 for block in self.blocks(Recurrent))

    @property
    def fills_low_bit_blocks(self) -> bool:
        """Whether a rank's part of a micro-batch is a whole number of low-bit blocks."""
        return self.job.batch * self.job.context % (_LOW_BIT_ROWS * self.attention_ranks) == 0


def _layers_of_layout(layout: str) -> list[int]:
    """Invert `Megatron.stage_layout`, into the layers of each chunk."""
    expanded = re.sub(r"\(([^()]*)\)\*(\d{1,4})", lambda group: group[1] * int(group[2]), layout)
    return [
        sum(int(repeats or 1) for repeats in re.findall(r"t(?:\*(\d+))?", chunk))
        for chunk in expanded.split("|")
    ]
