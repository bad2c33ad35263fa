"""How GRPO generates the completions that it learns from, which trainers call the rollout.

One iteration generates a batch of completions, scores their tokens without gradients, updates the
policy on them, and copies the new weights to the engine.
"""

from collections.abc import Mapping
from typing import Any

from ..base.errors import InputError, flag
from ..base.settings import (
    OptionGroup,
    build,
    chosen,
    declared_options,
    freeform,
    ranged,
    text,
    toggle,
)
from ..base.units import MOST_TOKENS, count, number, tokens
from .job import Training

COLOCATE = "colocate"  # an inference engine shares the trainer's GPUs
SERVER = "server"  # an inference engine has GPUs of its own
GENERATE = "generate"  # the trainer's own model generates, as with Transformers' `generate`
# What TRL gives to vLLM by default, beside the trainer and on its own.
_USUAL_FRACTIONS = {COLOCATE: 0.3, SERVER: 0.9}
_ENGINE_KEYS = (
    "rollout_tp",
    "rollout_engine",
    "rollout_memory_fraction",
    "rollout_max_num_seqs",
    "rollout_cuda_graphs",
)
# The options that only some places of generation have.
_ONLY_FOR = {
    **dict.fromkeys(_ENGINE_KEYS, (COLOCATE, SERVER)),
    "rollout_sleep": (COLOCATE,),
    "rollout_offload": (COLOCATE,),
    "rollout_gpus": (SERVER,),
    "rollout_async": (SERVER,),
}


class Rollout(OptionGroup):
    """The options of GRPO's generation. `train` searches those that are None.

    Make a user's with `rollout_of`, which checks them against the job.
    """

    title = "Generation for GRPO"

    num_generations: int = ranged(8, count, "N", 1, 2**16, "Completions for each prompt: 8.")
    mean_completion_tokens: int | None = ranged(
        None, tokens, "N", 1, MOST_TOKENS, "A completion's mean length: half --completion-tokens."
    )
    mean_prompt_tokens: int | None = ranged(
        None, tokens, "N", 1, MOST_TOKENS, "A prompt's mean length: the rest of the sequence."
    )
    rollout: str | None = chosen(
        None,
        (COLOCATE, SERVER, GENERATE),
        "Where completions come from: colocate, an engine on the trainer's GPUs; server, one on "
        "its own GPUs; or generate, the trainer's model with no engine.",
    )
    rollout_batch: int | None = ranged(
        None, count, "N", 1, 10**6, "Completions generated at once; by default --global-batch."
    )
    rollout_epochs: int = ranged(1, count, "N", 1, 1000, "Passes over each generated batch: 1.")
    old_log_probs: bool = toggle(
        True, "The trainer scores each generated batch before it updates. Default: on."
    )
    remove_padding: bool = toggle(
        False, "The trainer computes no padding. Otherwise it pads to the longest completion."
    )
    rollout_gpus: int | None = ranged(
        None, count, "N", 1, 10**6, "How many of the GPUs only generate."
    )
    rollout_async: bool | None = toggle(
        None, "The server generates the next batch during the update, one step off policy."
    )
    rollout_tp: int | None = ranged(None, count, "N", 1, 1024, "The engine's --tp.")
    rollout_engine: str | None = freeform(None, text, "NAME", "The engine: vllm or sglang.")
    rollout_memory_fraction: float | None = ranged(
        None, number, "SHARE", 0.01, 1, "The engine's share of a GPU: 0.3 colocated, else 0.9."
    )
    rollout_max_num_seqs: int | None = ranged(
        None, count, "N", 1, 2**16, "The engine's --max-num-seqs."
    )
    rollout_cuda_graphs: bool | None = toggle(None, "The engine uses CUDA graphs. Default: on.")
    rollout_sleep: bool | None = toggle(
        None, "A colocated engine frees its weights and cache during the update."
    )
    rollout_offload: str | None = chosen(
        None,
        ("none", "optimizer", "weights", "optimizer+weights"),
        "What the trainer moves to the host while a colocated engine generates: none, optimizer, "
        "weights or optimizer+weights.",
    )

    def check(self) -> None:
        if not self.places:
            stray = " and ".join(flag(key) for key in self._placing_keys)
            where = f"--rollout {self.rollout}" if self.rollout else "one --rollout"
            raise InputError(f"{stray} cannot go with {where}. Drop one of them.")

    @property
    def _placing_keys(self) -> list[str]:
        return [key for key in _ONLY_FOR if getattr(self, key) not in (None, False, "none")]

    @property
    def places(self) -> list[str]:
        """The values of `rollout` that these options allow.

        The first is the default. As in TRL, that has no engine unless an option asks for one.
        """
        named = [self.rollout] if self.rollout else [GENERATE, COLOCATE, SERVER]
        return [each for each in named if all(each in _ONLY_FOR[k] for k in self._placing_keys)]

    @property
    def place(self) -> str:
        """Where generation runs, unless a search finds a better place."""
        return self.places[0]

    @property
    def memory_fraction(self) -> float:
        """The share of each of its GPUs that an engine takes."""
        return self.rollout_memory_fraction or _USUAL_FRACTIONS.get(self.place, 1)

    @property
    def offloaded(self) -> list[str]:
        """The parts of the trainer that wait on the host while the engine generates."""
        return [part for part in (self.rollout_offload or "none").split("+") if part != "none"]

    def completions(self, job: Training) -> int:
        """Return the completions of one iteration."""
        return self.rollout_batch or job.step_examples

    def updates(self, job: Training) -> float:
        """Return the optimizer steps of one iteration."""
        return self.rollout_epochs * self.completions(job) / job.step_examples

    def mean_prompt(self, job: Training) -> int:
        """Return the mean length of a prompt."""
        return min(self.mean_prompt_tokens or job.context, prompt_tokens(job))

    def mean_tokens(self, job: Training) -> int:
        """Return the mean length of a completion."""
        return self.mean_under(completion_cap(job))

    def mean_under(self, cap_tokens: int) -> int:
        """Return the mean length of completions that are cut off at this one."""
        return min(self.mean_completion_tokens or -(-cap_tokens // 2), cap_tokens)


ROLLOUT_OPTIONS = declared_options(Rollout)


def completion_cap(job: Training) -> int:
    """Return the most tokens of a completion. Unless the job says, that is half its sequence."""
    return max(min(job.completion_tokens or job.context // 2, job.context - 1), 1)


def prompt_tokens(job: Training) -> int:
    """Return the length of a prompt, which takes the rest of the sequence."""
    return max(job.context - completion_cap(job), 1)


def rollout_of(options: Mapping[str, Any], job: Training) -> Rollout | None:
    """Return the generation that these parsed options describe, or None for a job without any."""
    if job.objective != "grpo":
        if stray := options.keys() & ROLLOUT_OPTIONS:
            raise InputError(f"{flag(min(stray))} is for --objective grpo. Add that, or drop it.")
        return None
    rollout = build(Rollout, options)
    if (rollout.mean_completion_tokens or 0) > (job.completion_tokens or 0):
        raise InputError(
            f"--mean-completion-tokens {rollout.mean_completion_tokens} needs a "
            "--completion-tokens that is no less. Give that, or drop it."
        )
    if job.global_batch and rollout.completions(job) < job.global_batch:
        raise InputError(
            f"--rollout-batch {rollout.rollout_batch} is less than the --global-batch of "
            f"{job.global_batch}, and both count completions. Raise it, or drop it."
        )
    is_sized = job.global_batch or rollout.rollout_batch
    if is_sized and rollout.completions(job) % options.get("num_generations", 1):
        raise InputError(
            f"--num-generations {rollout.num_generations} does not divide the "
            f"{rollout.completions(job)} completions of an iteration. Batches count completions, "
            "so multiply the prompts by it."
        )
    return rollout


def length_warnings(job: Training) -> list[str]:
    """Say how a sequence was divided into a prompt and a completion, unless the user did."""
    if job.completion_tokens and job.completion_tokens >= job.context:
        return [
            f"--seq-len counts a prompt and its completion, so --completion-tokens is cut to "
            f"{completion_cap(job):,}. Raise --seq-len to their sum."
        ]
    if job.completion_tokens:
        return []
    return [
        f"A completion is taken to have up to {completion_cap(job):,} of a sequence's "
        f"{job.context:,} tokens. Give your own limit with --completion-tokens."
    ]
