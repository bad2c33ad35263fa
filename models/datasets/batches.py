"""The sequences that a trainer makes of a data set's examples, by padding or by packing them.

Memory is sized for the longest batch. Time follows the mean batch, which a job stands for with the
one length that takes as many FLOPs.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from ..base.errors import InputError
from ..base.ops import Floats
from ..base.settings import build, with_options
from ..files import path_text
from ..llm.architecture import Architecture
from ..training.campaign import Campaign
from ..training.defaults import Options
from ..training.job import Training
from ..training.passes import sequence_flops
from ..training.rollout import Rollout
from .examples import BYTES_PER_TOKEN, Examples, read_examples

_CONTEXT_MULTIPLE = 64  # so that the usual degrees of TP and CP divide a sequence
_DENSEST_BYTES_PER_TOKEN = 2  # of text that is mostly digits and symbols
_USUAL_PACKED_TOKENS = 2048  # the least that is packed, unless the job says
_USUAL_COMPLETION_TOKENS = 256  # TRL's default
_USUAL_SHARE = 0.99  # of the examples
_OUTLYING = 2  # times their longest, beyond which the rest are worth a warning
_MOST_PACKED = 20_000  # examples, spread evenly over the lengths, that stand for a larger data set
_TIMED_DIGITS = 6  # binary ones, so that layouts of nearly one length share their kernels' prices


@dataclass(frozen=True)
class DatasetSummary:
    """A data set as `train` reports it. Its tokens are those that are left after truncation."""

    examples: int
    epochs: float
    tokens: int  # in one epoch, without padding
    mean_tokens: float  # of an example's sequence
    longest_tokens: int
    truncated_share: float  # of the examples
    packed: bool
    sequences: int  # in one epoch: examples, pairs, completions, or packed sequences
    lengths_estimated: bool  # whether they come from the sizes of texts


def packed_sequences(lengths: Floats, capacity: int) -> float:
    """Return how many sequences best-fit-decreasing packing makes of these examples."""
    sample = np.sort(lengths)[:: -math.ceil(len(lengths) / _MOST_PACKED)]
    room: list[float] = []  # in each sequence, in rising order
    for length in sample.tolist():
        at = bisect_left(room, length)
        insort(room, (room.pop(at) if at < len(room) else capacity) - length)
    return float(len(room) * lengths.sum() / sample.sum())


def mean_of_longest(values: Floats, drawn: int) -> float:
    """Return the mean value of the longest of `drawn` examples. The values rise."""
    at_most = np.arange(len(values) + 1) / len(values)
    return float(np.diff(at_most**drawn) @ values)


class Batches:
    """A data set as the job with these parsed options goes through it.

    `context` is the length for which memory is sized. `sequence_tokens` is the mean of the real
    tokens in one of a batch's sequences or pairs, and `tokens` those of the whole run.
    """

    def __init__(self, model: Architecture, options: Options, examples: Examples) -> None:
        self._campaign = campaign = build(Campaign, options)
        self._name = path_text(options["dataset"])
        self._examples = examples
        objective = options.get("objective", "sft")
        if campaign.packing and objective != "sft":
            raise InputError(f"--packing does not go with --objective {objective}. Drop it.")
        self._objective = objective
        self.completion_tokens: int | None = None
        # The options that follow from the data set, unless the user gives them.
        self.implied: dict[str, object] = {}
        self._rollout = rollout = build(Rollout, options)
        lengths, copies, unused_tokens = examples.tokens, 1, 0
        if objective == "grpo":
            self.completion_tokens = options.get("completion_tokens") or (
                -(-options["context"] // 2) if "context" in options else _USUAL_COMPLETION_TOKENS
            )
            lengths = examples.prompt_tokens + self.completion_tokens
            copies = rollout.num_generations
            unused_tokens = self.completion_tokens - rollout.mean_under(self.completion_tokens)
            self.implied = {
                "completion_tokens": self.completion_tokens,
                "mean_prompt_tokens": max(round(float(examples.prompt_tokens.mean())), 1),
            }
        self.context = self._sized_context(model, options, lengths)
        self._usual_context = 0  # what holds nearly all the examples, unless the user chose
        if "context" not in options:
            usual = lengths[lengths <= np.quantile(lengths, _USUAL_SHARE)]
            self._usual_context = self._sized_context(model, options, usual)
        self._whole = lengths
        self._unused_tokens = unused_tokens  # of the limit, by a mean completion
        self._lengths = np.sort(np.minimum(lengths, self.context))
        is_uneven = self._lengths[0] < self._lengths[-1] or examples.has_pairs
        is_short = campaign.pad_to_seq_len and self._lengths[0] < self.context
        self.implied["padded"] = bool(is_uneven or is_short) and not campaign.packing
        epoch_tokens = np.maximum(self._lengths - unused_tokens, 1).sum() * copies
        if objective == "dpo":
            epoch_tokens += np.minimum(examples.shorter_tokens, self.context).sum()
        self._sequences = len(lengths) * copies
        if campaign.packing:
            self._sequences = math.ceil(packed_sequences(self._lengths, self.context))
        self._epoch_tokens = float(epoch_tokens)
        self.tokens = campaign.epochs * rollout.rollout_epochs * self._epoch_tokens
        self.sequence_tokens = self._epoch_tokens / self._sequences
        self._attention_growth = _attention_growth(model, self.context)
        self._work = self._work_of(self._lengths)
        self._longest_work = cache(lambda drawn: mean_of_longest(self._work, drawn))

    def _sized_context(self, model: Architecture, options: Options, lengths: Floats) -> int:
        """Return the length of the longest batch, which a text's size tells only roughly."""
        campaign = self._campaign
        limit: int | None = options.get("context")
        if limit and (campaign.packing or campaign.pad_to_seq_len):
            return limit
        longest = lengths.max()
        if self._examples.is_estimated:
            text_tokens = longest - (self.completion_tokens or 0)
            longest += text_tokens * (BYTES_PER_TOKEN / _DENSEST_BYTES_PER_TOKEN - 1)
        if campaign.packing:
            longest = max(longest, _USUAL_PACKED_TOKENS)
        multiple = math.lcm(_CONTEXT_MULTIPLE, 2 * options.get("tp", 1) * options.get("cp", 1))
        rounded = math.ceil(longest / multiple) * multiple
        return min(rounded, limit or model.context or rounded)

    def _work_of(self, lengths: Floats) -> Floats:
        """Return the FLOPs of sequences, in those of one token without attention."""
        return lengths * (1 + self._attention_growth * lengths)

    def _is_padded_whole(self, job: Training) -> bool:
        return self._campaign.pad_to_seq_len or job.traits.has_fixed_length

    def timed_context(self, job: Training) -> int:
        """Return the one length whose batches take as long as this job's do on average.

        A micro-batch is padded to its longest sequence, and a step waits for its slowest rank.
        Ranks meet once a step, or in every micro-batch if they shard their gradients.
        """
        if self._is_padded_whole(job) or self._objective == "grpo":  # its search draws lengths
            return self.context
        if self._campaign.packing:  # each example attends only to itself
            work = self._work.sum() / self._sequences
        else:
            work = self._longest_work(job.batch)
            passes = 1 if job.zero >= 2 or job.ep > 1 else job.micro_batches
            work += (self._longest_work(job.batch * job.dp) - work) / math.sqrt(passes)
        length = 2 * work / (1 + math.sqrt(1 + 4 * self._attention_growth * work))
        unit = 2 ** max(int(length).bit_length() - _TIMED_DIGITS, 0)
        return min(max(round(length / unit) * unit, 1), self.context)

    def timed(self, job: Training) -> Training:
        """Return the job whose step takes as long as this one's mean step."""
        return with_options(job, context=self.timed_context(job))

    def padding_share(self, job: Training) -> float:
        """Return the share of the computed tokens that is padding, or room left by packing."""
        if self._rollout.remove_padding:
            return 0
        padded = float(self.context)
        if not (self._campaign.packing or self._is_padded_whole(job)):
            padded = mean_of_longest(self._lengths, job.batch)
        return max(1 - self.sequence_tokens / (padded * job.example_sequences), 0)

    def steps(self, global_batch: int) -> int:
        """Return the steps of the whole run. An epoch's last batch may be short."""
        passes = self._campaign.epochs * self._rollout.rollout_epochs
        return math.ceil(passes * math.ceil(self._sequences / global_batch))

    def summary(self) -> DatasetSummary:
        """Describe the data set for the answer."""
        return DatasetSummary(
            examples=len(self._lengths),
            epochs=self._campaign.epochs,
            tokens=round(self._epoch_tokens),
            mean_tokens=float(np.maximum(self._lengths - self._unused_tokens, 1).mean()),
            longest_tokens=int(self._lengths[-1]),
            truncated_share=float(np.mean(self._whole > self.context)),
            packed=self._campaign.packing,
            sequences=self._sequences,
            lengths_estimated=self._examples.is_estimated,
        )

    def warnings(self) -> Iterator[str]:
        """Say what is assumed about the examples, and what is lost of them."""
        if self._examples.is_estimated:
            yield (
                f"{self._name} has texts, whose lengths are estimated at {BYTES_PER_TOKEN} bytes a "
                f"token, and for memory at {_DENSEST_BYTES_PER_TOKEN}. The run's time and cost are "
                "as uncertain as that, so give token counts or ids if you have them."
            )
        if guess := self._examples.guess:
            yield f"The field {guess[:40]!r} of {self._name} is taken for each example's tokens."
        if self._usual_context and self.context > _OUTLYING * self._usual_context:
            yield (
                f"Memory is sized for the longest example, at {self.context:,} tokens. If you can "
                f"cut the longest {1 - _USUAL_SHARE:.0%}, --seq-len {self._usual_context} needs "
                "much less."
            )
        lost_share = 1 - self._lengths.sum() / self._whole.sum()
        if (truncated := self.summary().truncated_share) and lost_share:
            yield (
                f"{truncated:.2%} of the examples are cut at {self.context:,} tokens, which loses "
                f"{lost_share:.2%} of the tokens. The longest has {self._whole.max():,.0f}."
            )
        if self._objective == "dpo" and not self._examples.has_pairs:
            yield f"{self._name} has no pairs, so both sequences of a pair get its one length."
        if self._objective == "sft" and self._examples.has_pairs:
            yield f"{self._name} has pairs, whose longer half counts. Add --objective dpo."


def _attention_growth(model: Architecture, context: int) -> float:
    """Return g, with which a sequence of n tokens takes FLOPs in proportion to n (1 + g n)."""
    short, long = (
        sum(sequence_flops(model, Training(context=tokens))) / tokens for tokens in (1, context)
    )
    return max(long / short - 1, 0) / context


def batches_of(model: Architecture, options: Options) -> Batches | None:
    """Return the batches of the data set that these parsed options name, if they name one."""
    if "dataset" not in options:
        return None
    return Batches(model, options, read_examples(options["dataset"]))
