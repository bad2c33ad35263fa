"""The first whole number at which a costly test starts to pass."""

from collections.abc import Callable


def first_passing(
    passes: Callable[[int], bool], lowest: int, highest: int, guess: int, stride: int = 1
) -> int | None:
    """Strides out from the guess, doubling, and then bisects. None if `highest` fails.

    The answer has always been seen to pass and, unless it is `lowest`, the one below it to fail.
    """
    failing, passing = lowest - 1, highest + 1
    trial = min(max(guess, lowest), highest)
    while passing - failing > 1:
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
