"""Exponential search for the first integer at which an expensive test passes."""

from collections.abc import Callable


def first_passing(
    passes: Callable[[int], bool],
    lowest: int,
    highest: int,
    guess: int,
    stride: int = 1,
    gap: int = 1,
) -> int | None:
    """Returns the smallest integer from `lowest` to `highest` that passes, or None if none does.

    The search moves away from `guess` in strides that double, and then bisects. A simulation is
    not perfectly monotone, so the guarantee is only this: the answer was seen to pass and, unless
    it is `lowest`, an integer at most `gap` below it was seen to fail.
    """
    failing = lowest - 1
    passing = highest + 1
    trial = min(max(guess, lowest), highest)
    stride = max(stride, gap)
    while passing - failing > (gap if lowest <= failing and passing <= highest else 1):
        if passes(trial):
            passing = trial
        else:
            failing = trial
        if failing < lowest:
            trial = max(passing - stride, lowest)
        elif passing > highest:
            trial = min(failing + stride, highest)
        else:
            trial = (failing + passing) // 2
        stride *= 2
    return passing if passing <= highest else None
