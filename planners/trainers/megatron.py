"""Megatron-LM's command line. Its flags and rules are in `data/tools/megatron.toml`."""

import itertools
import re

from ...estimators.training.activations import RESIDENT_LAYERS, stage_activations
from ...models.llm.feed_forward import Experts
from ...models.llm.recurrent import Recurrent
from ...models.training.stages import chunk_layers
from ..engines.syntax import command_line, read_flags, shell_words
from ..engines.table import ParsedSettings, load_table
from .trainer import Trainer

_LOW_BIT_ROWS = 32  # Transformer Engine's low-bit GEMMs take their rows in blocks of this size


class Megatron(Trainer):
    """A job for Megatron-LM's pretrain_gpt.py."""

    files = ("trainers", "megatron")

    def __post_init__(self) -> None:
        super().__post_init__()
        job = self.job
        self.is_pipelined = job.pp > 1
        # The activations of the last few layers are needed again too soon to leave the GPU.
        self.offloaded_layers = max(self.model.layers - RESIDENT_LAYERS, 0)

        is_adam = job.optimizer in ("adam", "adamw")
        self.has_narrow_moments = is_adam and self.dtypes.moment in ("bf16", "fp16", "fp8")
        narrows_master = self.has_narrow_master and job.zero < 2  # FSDP has a flag of its own
        # Only the precision-aware optimizer can narrow or offload its state.
        self.is_precision_aware = self.has_narrow_moments or narrows_master or job.updates_on_cpu

        experts = self.blocks(Experts)
        self.tp_divides_experts = all(block.width % job.expert_tp == 0 for block in experts)
        self.has_expert_biases = any(block.bias for block in experts)
        self.ep_aligns_with_tp = job.ep % job.tp == 0 or job.tp % job.ep == 0
        # The GPUs that share one copy of the state must hold whole groups of experts.
        self.ep_divides_shards = job.zero_group_size * job.tp % job.ep == 0

        ranks = self.attention_ranks
        # The tokens that are left over when sequence parallelism splits each sequence.
        self.ranks_leave_tokens = job.context % ranks
        recurrent = self.blocks(Recurrent)
        self.ranks_divide_recurrent_heads = all(block.heads % ranks == 0 for block in recurrent)
        # A rank's part of a micro-batch must be a whole number of low-bit blocks.
        self.fills_low_bit_blocks = job.batch * job.context % (_LOW_BIT_ROWS * ranks) == 0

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
    def recomputed_layers(self) -> int:
        """The layers that are recomputed together from one kept input."""
        return stage_activations(self._rank, 0).recomputed_layers


def _layers_of_layout(layout: str) -> list[int]:
    """Invert `Megatron.stage_layout`, into the layers of each chunk."""
    expanded = re.sub(r"\(([^()]*)\)\*(\d{1,4})", lambda group: group[1] * int(group[2]), layout)
    return [
        sum(int(repeats or 1) for repeats in re.findall(r"t(?:\*(\d+))?", chunk))
        for chunk in expanded.split("|")
    ]
