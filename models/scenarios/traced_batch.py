"""What an engine's traced steps ran, for a trace whose annotations do not say."""

from ..base.settings import OptionGroup, ranged
from ..base.units import MOST_TOKENS, count, tokens


class TracedBatch(OptionGroup):
    """Each option holds for every step, and only where the trace is silent."""

    title = "A trace's steps"

    traced_batch: int | None = ranged(
        None, count, "N", 1, 2**16, "The sequences in each traced step of an engine."
    )
    traced_context: int | None = ranged(
        None, tokens, "N", 1, 2 * MOST_TOKENS, "Their mean length, with the step's own tokens."
    )
    traced_prompt_tokens: int | None = ranged(
        None, tokens, "N", 1, 2**20, "The prompt tokens of each step, if the steps prefill."
    )
